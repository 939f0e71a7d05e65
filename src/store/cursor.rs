//! A position in the order in which records were written.
//!
//! Neither ids nor times give that order, since a call can run or wait for its commit for any length of time. So each
//! write stamps its records with a number, and a cursor says which numbers had been committed at some moment.
//!
//! Clients hold cursors as JSON in base64, so the names of the fields here must not change.

use std::{fmt, str::FromStr};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use serde::{Deserialize, Serialize};

use super::dialect::Dialect;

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
        // With no `OR` in its way, SQLite sees a range of the index.
        let or_pending = if self.pending.is_empty() { String::new() } else { format!(" OR {}", self.is_pending()) };
        format!("((write_number >= {}{or_pending}) AND {})", self.next, pool.is_numbered_here())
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
}

impl fmt::Display for FollowCursor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&BASE64_URL_SAFE_NO_PAD.encode(serde_json::to_vec(self).expect("a cursor is JSON")))
    }
}

impl FromStr for FollowCursor {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        Ok(serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(text)?)?)
    }
}
