//! Reads records and their attachments from the audit log.

use super::{
    Result, Store,
    dialect::Dialect,
    filter::RecordFilter,
    record::Record,
    row::{self, DecodedRecord, WHOLE_RESULT},
    values::storable,
};

/// A page ends early once its records are this large, whatever its limit.
pub(super) const PAGE_BYTES: usize = 8 << 20;

#[derive(Default)]
pub(super) struct RecordPage {
    pub records: Vec<Record>,
    pub has_more: bool,
    pub last_write_number: Option<i64>,
}

/// Adds the `LIMIT` to a query for records, runs it inside `with_pool!`, and gives a [`RecordPage`].
macro_rules! read_page {
    ($pool:ident, $query:ident, $limit:ident) => {{
        $query.push(format_args!(" LIMIT {}", $limit + 1));
        let mut connection = $pool.search_transaction().await?;
        let mut rows = $query.build().fetch(&mut *connection);
        let (mut page, mut bytes) = ($crate::store::audit::RecordPage::default(), 0);
        while let Some(columns) = futures_util::TryStreamExt::try_next(&mut rows).await? {
            page.has_more = page.records.len() == $limit || bytes > $crate::store::audit::PAGE_BYTES;
            if page.has_more {
                break;
            }
            let row: $crate::store::row::DecodedRecord = sqlx::FromRow::from_row(&columns)?;
            bytes += row.bytes;
            page.records.push(row.record);
            page.last_write_number = sqlx::Row::try_get(&columns, "write_number").unwrap_or_default();
        }
        Ok(page)
    }};
}
pub(super) use read_page;

impl Store {
    /// Returns up to `limit` records that fit the filter, and whether more follow.
    pub async fn search(&self, filter: &RecordFilter, limit: usize) -> Result<(Vec<Record>, bool)> {
        let page = with_pool!(self, read, |pool| {
            let mut query = pool.select_records();
            filter.push(pool, &mut query);
            query.push(if filter.oldest_first { " ORDER BY id ASC" } else { " ORDER BY id DESC" });
            read_page!(pool, query, limit)
        })?;
        Ok((page.records, page.has_more))
    }

    pub async fn find(&self, id: &str) -> Result<Option<Record>> {
        with_pool!(self, lookup, |pool| {
            let mut query = pool.select_records();
            query.push("id = ").push_bind(storable(id));
            Ok(query.build_query_as::<DecodedRecord>().fetch_optional(pool).await?.map(|row| row.record))
        })
    }

    /// Puts a large result in place of its digest, unless retention has deleted it.
    pub async fn restore_result(&self, record: &mut Record) -> Result<()> {
        if record.result_is_digest
            && let Some(whole) = self.attachment(record, WHOLE_RESULT).await?
        {
            record.result = row::read_value(&String::from_utf8_lossy(&whole));
            record.result_is_digest = false;
        }
        Ok(())
    }

    /// A file that the record's script produced.
    pub async fn file(&self, record: &Record, name: &str) -> Result<Option<Vec<u8>>> {
        if name == WHOLE_RESULT { Ok(None) } else { self.attachment(record, name).await }
    }

    async fn attachment(&self, record: &Record, name: &str) -> Result<Option<Vec<u8>>> {
        // A replay has no attachments of its own, and shares those of the call that it replays.
        let holder = record.replay_of.as_ref().unwrap_or(&record.id);
        let sql = "SELECT content FROM attachments WHERE invocation_id = $1 AND name = $2";
        with_pool!(self, read, |pool| sqlx::query_scalar(sql)
            .bind(holder)
            .bind(storable(name))
            .fetch_optional(pool)
            .await)
    }
}
