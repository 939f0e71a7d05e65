//! Reads records and their attachments from the audit log.

use std::collections::HashMap;

use super::{
    Result, Store,
    dialect::Dialect,
    filter::RecordFilter,
    record::{Record, RequestedApproval},
    row::{self, DecodedRecord, WHOLE_RESULT},
    sizes::{SMALL_ROW_BYTES, WhenFull},
    values::{from_unix_ms, storable},
};
use crate::{envelope::Code, memory::Reservation, principal::Principal};

#[derive(sqlx::FromRow)]
struct RequestedApprovalRow {
    id: String,
    caller: String,
    project: String,
    on_behalf_of: Option<String>,
    status: String,
    has_expired: bool,
    decided_by: Option<String>,
    decided_at_ms: Option<i64>,
    note: Option<String>,
    invocation_id: Option<String>,
}

impl RequestedApprovalRow {
    fn principal(&self) -> Principal<'_> {
        Principal { caller: &self.caller, project: &self.project, on_behalf_of: self.on_behalf_of.as_deref() }
    }

    fn approval(&self) -> RequestedApproval {
        RequestedApproval {
            id: self.id.clone(),
            status: if self.has_expired { "expired".into() } else { self.status.clone() },
            decided_by: self.decided_by.clone(),
            decided_at: self.decided_at_ms.map(from_unix_ms),
            note: self.note.clone(),
            invocation_id: self.invocation_id.clone(),
        }
    }
}

#[derive(Default)]
pub(super) struct RecordPage {
    pub records: Vec<Record>,
    pub has_more: bool,
    pub last_write_number: Option<i64>,
}

/// Reads up to `$limit` records, and gives a [`RecordPage`]. `$finish` adds the conditions and the order to a query.
macro_rules! read_page {
    ($store:ident, $limit:ident, |$pool:ident, $query:ident| $finish:block) => {{
        // A record has its arguments as they were sent, and may have them normalized too.
        let reserved = match $store.try_reserve_any_page(2 * $store.0.max_argument_bytes) {
            Some(reserved) => reserved,
            None => {
                let sizes: Vec<i64> = with_pool!($store, read, |$pool| {
                    let select = format!("SELECT {} FROM invocations WHERE ", $pool.record_bytes());
                    let mut $query = sqlx::QueryBuilder::new(select);
                    $finish
                    $query.push(format_args!(" LIMIT {}", $limit + 1));
                    $query.build_query_scalar().fetch_all(&mut *$pool.search_transaction().await?).await
                })?;
                $store.reserve_page(&sizes).await?
            }
        };
        let mut page = with_pool!($store, read, |$pool| {
            let mut $query = $pool.select_records();
            $finish
            $query.push(format_args!(" LIMIT {}", $limit + 1));
            let mut connection = $pool.search_transaction().await?;
            let mut rows = $query.build().fetch(&mut *connection);
            let (mut page, mut bytes) = ($crate::store::audit::RecordPage::default(), 0);
            while let Some(columns) = futures_util::TryStreamExt::try_next(&mut rows).await? {
                page.has_more = page.records.len() == $limit || bytes > $crate::store::sizes::PAGE_BYTES;
                if page.has_more {
                    break;
                }
                let $crate::store::row::DecodedRecord(record) = sqlx::FromRow::from_row(&columns)?;
                bytes += record.size();
                page.records.push(record);
                page.last_write_number = sqlx::Row::try_get(&columns, "write_number").unwrap_or_default();
            }
            Ok(page)
        })?;
        $store.charge_records(&mut page.records, reserved);
        page
    }};
}
pub(super) use read_page;

impl Record {
    /// The id of the approval that the call was told to wait for.
    pub fn requested_approval_id(&self) -> Option<&str> {
        let failure = self.error.as_ref().filter(|failure| failure.code == Code::ConfirmationRequired)?;
        failure.approval_id()
    }
}

impl Store {
    /// Returns up to `limit` records that fit the filter, and whether more follow.
    pub async fn search(&self, filter: &RecordFilter, limit: usize) -> Result<(Vec<Record>, bool)> {
        let page = read_page!(self, limit, |pool, query| {
            filter.push(pool, &mut query);
            query.push(if filter.oldest_first { " ORDER BY id ASC" } else { " ORDER BY id DESC" });
        });
        Ok((page.records, page.has_more))
    }

    /// Sets `requested_approval` in the records of calls that were told to wait for one, unless it has been deleted.
    pub async fn add_requested_approvals(&self, records: &mut [Record]) -> Result<()> {
        let ids: Vec<_> = records.iter().filter_map(Record::requested_approval_id).map(storable).collect();
        if ids.is_empty() {
            return Ok(());
        }
        let rows: Vec<RequestedApprovalRow> = with_pool!(self, read, |pool| {
            let mut query = sqlx::QueryBuilder::new(concat!(
                "SELECT id, caller, project, on_behalf_of, status, decided_by, decided_at_ms, note, invocation_id,
                   status IN ('pending', 'approved') AND expires_at_ms <= ",
                now_ms!(),
                " AS has_expired FROM approvals WHERE id IN (SELECT wanted FROM "
            ));
            pool.push_list_table(&mut query, "wanted", &ids);
            query.push(" asked)").build_query_as().fetch_all(pool).await
        })?;
        let rows: HashMap<_, _> = rows.iter().map(|row| (row.id.as_str(), row)).collect();
        for record in records {
            // A skill can write an error's details, and must not get another's approval shown by naming it there.
            let row = record.requested_approval_id().and_then(|id| rows.get(id));
            let row = row.filter(|row| row.principal() == record.principal());
            record.requested_approval = row.map(|row| Box::new(row.approval()));
        }
        Ok(())
    }

    /// Gives each record what it really takes, in place of what was `reserved` for reading them.
    pub(super) fn charge_records(&self, records: &mut [Record], reserved: Reservation) {
        records.iter_mut().for_each(|record| record.memory = self.0.memory.charge(record.size()));
        drop(reserved);
    }

    pub async fn find(&self, id: &str) -> Result<Option<Record>> {
        let mut reserved = Reservation::default();
        let mut found = self.find_with(id, &mut reserved, WhenFull::Refuse).await?;
        self.charge_records(found.as_mut_slice(), reserved);
        Ok(found)
    }

    /// A record with its whole result, which a caller is waiting for. It waits for the memory however long that takes.
    pub async fn find_with_result(&self, id: &str) -> Result<Option<Record>> {
        let mut memory = Reservation::default();
        let Some(mut record) = self.find_with(id, &mut memory, WhenFull::Wait).await? else { return Ok(None) };
        self.restore_with(&mut record, &mut memory, WhenFull::Wait).await?;
        memory.shrink_to(record.size());
        Ok(Some(Record { memory, ..record }))
    }

    /// Adds to `memory` what a large record takes.
    pub(super) async fn find_with(
        &self,
        id: &str,
        memory: &mut Reservation,
        when_full: WhenFull,
    ) -> Result<Option<Record>> {
        if let Some(small) = self.find_within(id, SMALL_ROW_BYTES).await? {
            return Ok(Some(small));
        }
        let bytes: Option<i64> = with_pool!(self, lookup, |pool| {
            let mut query = sqlx::QueryBuilder::new("SELECT ");
            query.push(pool.record_bytes()).push(" FROM invocations WHERE id = ").push_bind(storable(id));
            query.build_query_scalar().fetch_optional(pool).await
        })?;
        let Some(bytes) = bytes else { return Ok(None) };
        self.make_room(memory, bytes, when_full).await?;
        self.find_within(id, usize::MAX).await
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

    /// Puts a large result in place of its digest, and whole extra fields in place of cut ones, unless retention has
    /// deleted them.
    pub async fn restore_result(&self, record: &mut Record) -> Result<()> {
        let mut memory = std::mem::take(&mut record.memory);
        let restored = self.restore_with(record, &mut memory, WhenFull::Refuse).await;
        memory.shrink_to(record.size());
        record.memory = memory;
        restored
    }

    pub(super) async fn restore_with(
        &self,
        record: &mut Record,
        memory: &mut Reservation,
        when_full: WhenFull,
    ) -> Result<()> {
        let holder = record.result_holder().unwrap_or(&record.id).clone();
        if record.result_is_digest
            && let Some(whole) = self.attachment(&holder, WHOLE_RESULT, memory, when_full).await?
        {
            (record.result, record.result_is_digest) = (row::read_value(&String::from_utf8_lossy(&whole)), false);
        }
        if record.extra_is_cut
            && let Some(whole) = self.find_with(&holder, memory, when_full).await?
        {
            (record.extra, record.extra_is_cut) = (whole.extra, whole.extra_is_cut);
        }
        Ok(())
    }

    /// Any attachment of the call `holder`, with the memory for it. This checks nobody's right to it.
    pub async fn read_attachment(&self, holder: &str, name: &str) -> Result<Option<(Vec<u8>, Reservation)>> {
        let mut memory = Reservation::default();
        Ok(self.attachment(holder, name, &mut memory, WhenFull::Refuse).await?.map(|content| (content, memory)))
    }

    pub async fn delete_attachment(&self, holder: &str, name: &str) -> Result<()> {
        let sql = "DELETE FROM attachments WHERE invocation_id = $1 AND name = $2";
        with_pool!(self, write, |pool| sqlx::query(sql).bind(holder).bind(storable(name)).execute(pool).await.map(drop))
    }

    async fn attachment(
        &self,
        holder: &str,
        name: &str,
        memory: &mut Reservation,
        when_full: WhenFull,
    ) -> Result<Option<Vec<u8>>> {
        let name = storable(name);
        let sql = "SELECT CAST(length(content) AS bigint) FROM attachments WHERE invocation_id = $1 AND name = $2";
        let bytes: Option<i64> =
            with_pool!(self, read, |pool| sqlx::query_scalar(sql).bind(holder).bind(&name).fetch_optional(pool).await)?;
        let Some(bytes) = bytes else { return Ok(None) };
        self.make_room(memory, bytes, when_full).await?;
        let sql = "SELECT content FROM attachments WHERE invocation_id = $1 AND name = $2";
        with_pool!(self, read, |pool| sqlx::query_scalar(sql).bind(holder).bind(&name).fetch_optional(pool).await)
    }
}
