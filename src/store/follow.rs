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
        let (next, pending) = with_pool!(self, read, |pool| pool.next_and_pending_writes().await)?;
        Ok(FollowCursor { listed: WriteSnapshot { next, pending }, partly_listed: None })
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
