//! A position in the order in which records were written.
//!
//! Neither ids nor times give that order, since a call can run or wait for its commit for any length of time. So each
//! write stamps its records with a number, and a cursor says which numbers had been committed at some moment.
//!
//! Clients hold cursors as JSON in base64, so the names of the fields here must not change.

use std::{fmt, str::FromStr};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{Store, dialect::Dialect};

/// SQLite's write numbers come from its clock and are at least this. Postgres's never get there.
const FIRST_SQLITE_NUMBER: i64 = 1_000_000_000_000_000;
/// Rows that move to another server have their numbers lowered by this. They keep their order, and become negative, so
/// that they come before all that is written there.
pub(super) const RENUMBERED_BY: i64 = 1 << 53;

/// The writes that had been committed at some moment: those below `next`, except the `pending` ones.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct WriteSnapshot {
    pub(super) next: i64,
    pub(super) pending: Vec<i64>,
}

/// How far a client has followed the log.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FollowCursor {
    /// Everything in this snapshot has been listed.
    pub(super) listed: WriteSnapshot,
    /// The progress towards a later snapshot, while the writes up to it take several pages.
    pub(super) partly_listed: Option<PartlyListed>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct PartlyListed {
    pub snapshot: WriteSnapshot,
    pub last_write_number: i64,
    pub last_id: String,
}

impl WriteSnapshot {
    /// SQL for whether a record's last write is missing from this snapshot.
    pub(super) fn lacks(&self, pool: &impl Dialect) -> String {
        format!("({} AND {})", self.lacks_number(), pool.is_numbered_here())
    }

    /// The same for a row that is known to have been numbered by this server.
    pub(super) fn lacks_number(&self) -> String {
        // With no `OR` in its way, SQLite sees a range of the index.
        let or_pending = if self.pending.is_empty() { String::new() } else { format!(" OR {}", self.is_pending()) };
        format!("(write_number >= {}{or_pending})", self.next)
    }

    /// The lowest number that this snapshot lacks, and that is not still pending in a later one.
    pub(super) fn first_lacking(&self, later: &Self) -> i64 {
        self.pending.iter().copied().filter(|number| !later.pending.contains(number)).fold(self.next, i64::min)
    }

    /// SQL for whether a record's last write was pending.
    pub(super) fn is_pending(&self) -> String {
        let numbers: Vec<_> = self.pending.iter().map(i64::to_string).collect();
        if numbers.is_empty() { "0 = 1".into() } else { format!("write_number IN ({})", numbers.join(", ")) }
    }
}

impl FollowCursor {
    /// Whether the next page is ready at once, without waiting for new writes.
    pub fn has_more(&self) -> bool {
        self.partly_listed.is_some()
    }

    pub(super) fn renumbered(mut self, renumber: impl Fn(i64) -> i64) -> Self {
        let partly = self.partly_listed.as_mut().map(|it| (&mut it.snapshot, &mut it.last_write_number));
        let (later, last) = partly.unzip();
        let snapshots = [&mut self.listed].into_iter().chain(later);
        let numbers = snapshots.flat_map(|it| it.pending.iter_mut().chain([&mut it.next])).chain(last);
        numbers.for_each(|number| *number = renumber(*number));
        self
    }
}

impl Store {
    /// A cursor that may date from before the store was copied from SQLite, with the numbers that the rows have now.
    pub(super) fn adopt_cursor(&self, cursor: FollowCursor) -> FollowCursor {
        let was_lowered = |number| number >= FIRST_SQLITE_NUMBER && !self.is_sqlite();
        cursor.renumbered(|number| if was_lowered(number) { number - RENUMBERED_BY } else { number })
    }
}

/// A position as a client holds it.
pub(super) fn encode(position: &impl Serialize) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(serde_json::to_vec(position).expect("a position is JSON"))
}

pub(super) fn decode<T: DeserializeOwned>(text: &str) -> anyhow::Result<T> {
    Ok(serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(text)?)?)
}

impl fmt::Display for FollowCursor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&encode(self))
    }
}

impl FromStr for FollowCursor {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        decode(text)
    }
}
