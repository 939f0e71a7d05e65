//! Following the log: the records in the order in which they were written, with none left out.
//!
//! Neither ids nor times give that order, since a call can run or wait for its commit for any length of time. So each
//! write stamps its records with a number, and a cursor says which numbers had been committed at some moment.

use std::{fmt, str::FromStr};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use serde::{Deserialize, Serialize};

use super::{Filter, Record, Result, Store, audit::read_page, dialect::Dialect, storable};

/// The writes that had been committed at some moment: those below `next`, except the `pending` ones.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Snapshot {
    next: i64,
    pending: Vec<i64>,
}

/// A place in the order of writes.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FollowCursor {
    /// Everything in this snapshot has been listed.
    pub(super) listed: Snapshot,
    /// Set while the writes up to a later snapshot take several pages.
    partly_listed: Option<PartlyListed>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
struct PartlyListed {
    snapshot: Snapshot,
    last_write_number: i64,
    last_id: String,
}

impl Snapshot {
    /// SQL for whether a record's last write is missing from this snapshot.
    pub(super) fn lacks(&self, pool: &impl Dialect) -> String {
        // With no `OR` in its way, SQLite sees a range of the index.
        let or_pending = if self.pending.is_empty() { String::new() } else { format!(" OR {}", self.is_pending()) };
        format!("((write_number >= {}{or_pending}) AND {})", self.next, pool.is_numbered_here())
    }

    /// SQL for whether a record's last write was pending.
    fn is_pending(&self) -> String {
        let numbers: Vec<_> = self.pending.iter().map(i64::to_string).collect();
        if numbers.is_empty() { "0 = 1".into() } else { format!("write_number IN ({})", numbers.join(", ")) }
    }
}

impl FollowCursor {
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

impl Store {
    /// The cursor after everything that has been written so far.
    pub async fn end_of_log(&self) -> Result<FollowCursor> {
        let (next, pending) = with_pool!(self, read, |pool| pool.next_and_pending_writes().await)?;
        Ok(FollowCursor { listed: Snapshot { next, pending }, partly_listed: None })
    }

    /// The records that were written after the cursor, and the cursor after them.
    pub async fn follow(
        &self,
        filter: &Filter,
        cursor: FollowCursor,
        limit: usize,
    ) -> Result<(Vec<Record>, FollowCursor)> {
        let snapshot = match &cursor.partly_listed {
            Some(partly) => partly.snapshot.clone(),
            None => self.end_of_log().await?.listed,
        };
        let page = with_pool!(self, read, |pool| {
            let mut query = pool.select_records();
            filter.push_conditions(pool, &mut query, false);
            query.push(format_args!(" AND {} AND write_number < {}", cursor.listed.lacks(pool), snapshot.next));
            query.push(format_args!(" AND NOT ({})", snapshot.is_pending()));
            if let Some(PartlyListed { last_write_number: last, last_id, .. }) = &cursor.partly_listed {
                query.push(format_args!(" AND write_number >= {last} AND (write_number > {last} OR id > "));
                query.push_bind(storable(last_id)).push(")");
            }
            query.push(" ORDER BY write_number, id");
            read_page!(pool, query, limit)
        })?;
        let next = match page.records.last().zip(page.last_write_number).filter(|_| page.has_more) {
            Some((last, last_write_number)) => FollowCursor {
                partly_listed: Some(PartlyListed { snapshot, last_write_number, last_id: last.id.clone() }),
                ..cursor
            },
            None => FollowCursor { listed: snapshot, partly_listed: None },
        };
        Ok((page.records, next))
    }
}
