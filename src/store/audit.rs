//! Reads records and their attachments from the audit log.

use super::{
    Result, Store,
    dialect::Dialect,
    filter::RecordFilter,
    record::Record,
    row::{self, DecodedRecord, WHOLE_RESULT},
    sizes::{READ_COPIES, SMALL_ROW_BYTES},
    values::storable,
};
use crate::memory::Reservation;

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
            let $crate::store::row::DecodedRecord(record) = sqlx::FromRow::from_row(&columns)?;
            bytes += record.size();
            page.records.push(record);
            page.last_write_number = sqlx::Row::try_get(&columns, "write_number").unwrap_or_default();
        }
        Ok(page)
    }};
}
pub(super) use read_page;

impl Store {
    /// Returns up to `limit` records that fit the filter, and whether more follow.
    pub async fn search(&self, filter: &RecordFilter, limit: usize) -> Result<(Vec<Record>, bool)> {
        let reserved = self.reserve_record_page().await?;
        let mut page = with_pool!(self, read, |pool| {
            let mut query = pool.select_records();
            filter.push(pool, &mut query);
            query.push(if filter.oldest_first { " ORDER BY id ASC" } else { " ORDER BY id DESC" });
            read_page!(pool, query, limit)
        })?;
        self.charge_records(&mut page.records, reserved);
        Ok((page.records, page.has_more))
    }

    pub(super) async fn reserve_record_page(&self) -> Result<Reservation> {
        // A record has its arguments as they were sent, and may have them normalized too.
        self.reserve_page(PAGE_BYTES, 2 * self.0.max_argument_bytes).await
    }

    /// Gives each record what it really takes, in place of what was `reserved` for reading them.
    pub(super) fn charge_records(&self, records: &mut [Record], reserved: Reservation) {
        records.iter_mut().for_each(|record| record.memory = self.0.memory.charge(record.size()));
        drop(reserved);
    }

    pub async fn find(&self, id: &str) -> Result<Option<Record>> {
        let (mut found, mut reserved) = (self.find_within(id, SMALL_ROW_BYTES).await?, Reservation::default());
        if found.is_none() {
            let bytes: Option<i64> = with_pool!(self, lookup, |pool| {
                let mut query = sqlx::QueryBuilder::new("SELECT ");
                query.push(pool.record_bytes()).push(" FROM invocations WHERE id = ").push_bind(storable(id));
                query.build_query_scalar().fetch_optional(pool).await
            })?;
            let Some(bytes) = bytes else { return Ok(None) };
            reserved = self.0.memory.reserve(bytes as usize * READ_COPIES).await?;
            found = self.find_within(id, usize::MAX).await?;
        }
        self.charge_records(found.as_mut_slice(), reserved);
        Ok(found)
    }

    async fn find_within(&self, id: &str, max_bytes: usize) -> Result<Option<Record>> {
        with_pool!(self, lookup, |pool| {
            let mut query = pool.select_records();
            query.push("id = ").push_bind(storable(id));
            query
                .push(" AND ")
                .push(pool.record_bytes())
                .push(" <= ")
                .push_bind(i64::try_from(max_bytes).unwrap_or(i64::MAX));
            Ok(query.build_query_as().fetch_optional(pool).await?.map(|DecodedRecord(record)| record))
        })
    }

    /// Puts a large result in place of its digest, unless retention has deleted it.
    pub async fn restore_result(&self, record: &mut Record) -> Result<()> {
        if record.result_is_digest
            && let Some(whole) = self.attachment(record, WHOLE_RESULT).await?
        {
            record.result = row::read_value(&String::from_utf8_lossy(&whole));
            record.result_is_digest = false;
            drop(whole);
            record.memory.shrink_to(record.size());
        }
        Ok(())
    }

    /// A file that the record's script produced. The memory for it is added to the record's.
    pub async fn file(&self, record: &mut Record, name: &str) -> Result<Option<Vec<u8>>> {
        if name == WHOLE_RESULT { Ok(None) } else { self.attachment(record, name).await }
    }

    async fn attachment(&self, record: &mut Record, name: &str) -> Result<Option<Vec<u8>>> {
        // A replay has no attachments of its own, and shares those of the call that it replays.
        let holder = record.result_of.as_ref().filter(|_| name == WHOLE_RESULT).or(record.replay_of.as_ref());
        let (holder, name) = (holder.unwrap_or(&record.id), storable(name));
        let sql = "SELECT CAST(length(content) AS bigint) FROM attachments WHERE invocation_id = $1 AND name = $2";
        let bytes: Option<i64> =
            with_pool!(self, read, |pool| sqlx::query_scalar(sql).bind(holder).bind(&name).fetch_optional(pool).await)?;
        let Some(bytes) = bytes.map(|bytes| bytes as usize * READ_COPIES) else { return Ok(None) };
        if record.memory.bytes() > SMALL_ROW_BYTES {
            // Large records that each waited for more could keep each other waiting, unless they grow.
            self.0.memory.grow(&mut record.memory, bytes).await;
        } else {
            record.memory.absorb(self.0.memory.reserve(bytes).await?);
        }
        let sql = "SELECT content FROM attachments WHERE invocation_id = $1 AND name = $2";
        with_pool!(self, read, |pool| sqlx::query_scalar(sql).bind(holder).bind(&name).fetch_optional(pool).await)
    }
}
