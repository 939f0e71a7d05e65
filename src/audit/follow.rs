//! Follows the audit log: a client polls with a cursor, and gets the records written since its last poll.

use serde::Serialize;

use super::{AuditLog, AuditResult, search::FollowFrom};
use crate::store::{Record, RecordFilter};

/// The records that were written after a cursor, in the order of their writes.
#[derive(Serialize)]
pub struct FollowPage {
    items: Vec<Record>,
    next_cursor: String,
    /// Whether the next page is ready already, so that the client should ask for it without a pause.
    has_more: bool,
}

impl AuditLog<'_> {
    /// Starting from `Now` returns no records, only the cursor of the end of the log. So does a filter for records that
    /// the caller may not see.
    pub async fn follow(self, filter: &RecordFilter, from: FollowFrom, limit: usize) -> AuditResult<FollowPage> {
        let store = &self.gateway.store;
        let (mut items, cursor) = match (from, self.restrict_to_caller(filter)) {
            (FollowFrom::After(cursor), Some(filter)) => store.follow(&filter, cursor, limit).await?,
            _ => (Vec::new(), store.end_of_log().await?),
        };
        items.retain(|record| self.may_read(record));
        Ok(FollowPage { items, next_cursor: cursor.to_string(), has_more: cursor.has_more() })
    }
}
