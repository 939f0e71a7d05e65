//! Follows the audit log: lists the records in the order in which they were written, with none left out.

use super::{
    Result, Store,
    audit::read_page,
    cursor::{FollowCursor, PartlyListed, WriteSnapshot},
    dialect::Dialect,
    filter::RecordFilter,
    record::Record,
    values::storable,
};

impl Store {
    /// The cursor after everything that has been written so far.
    pub async fn end_of_log(&self) -> Result<FollowCursor> {
        Ok(FollowCursor { listed: self.committed_writes().await?.0, partly_listed: None })
    }

    /// The writes that have been committed, and a number that the database has not got to yet.
    pub(super) async fn committed_writes(&self) -> Result<(WriteSnapshot, i64)> {
        let (unused, mut pending) = with_pool!(self, read, |pool| pool.next_and_pending_writes().await)?;
        if self.is_sqlite() {
            return Ok((WriteSnapshot { next: unused, pending }, unused));
        }
        // After a crash, Postgres gives out again the numbers of the transactions that were rolled back just before it.
        // A cursor that had passed those would skip what gets them then, so it stops at the last number that is stored.
        let sql = concat!(
            "SELECT (SELECT max(write_number) FROM invocations WHERE write_number IS NOT NULL),
                    (SELECT max(write_number) FROM events), ",
            shared_number!("feed_purged_number")
        );
        let (record, event, purged): (Option<i64>, Option<i64>, Option<i64>) =
            with_pool!(self, read, |pool| sqlx::query_as(sql).fetch_one(pool).await)?;
        let last = record.max(event).max(purged);
        let next = unused.min(last.unwrap_or(0) + 1);
        pending.retain(|number| *number < next);
        Ok((WriteSnapshot { next, pending }, unused))
    }

    /// The records that were written after the cursor, and the cursor after them.
    pub async fn follow(
        &self,
        filter: &RecordFilter,
        cursor: FollowCursor,
        limit: usize,
    ) -> Result<(Vec<Record>, FollowCursor)> {
        let cursor = self.adopt_cursor(cursor);
        let snapshot = match &cursor.partly_listed {
            Some(partly) => partly.snapshot.clone(),
            None => self.end_of_log().await?.listed,
        };
        let page = read_page!(self, limit, |pool, query| {
            filter.push_conditions(pool, &mut query, false);
            query.push(format_args!(" AND {} AND write_number < {}", cursor.listed.lacks(pool), snapshot.next));
            query.push(format_args!(" AND NOT ({})", snapshot.is_pending()));
            if let Some(PartlyListed { last_write_number: last, last_id, .. }) = &cursor.partly_listed {
                query.push(format_args!(" AND write_number >= {last} AND (write_number > {last} OR id > "));
                query.push_bind(storable(last_id)).push(")");
            }
            query.push(" ORDER BY write_number, id");
        });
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
