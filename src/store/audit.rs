//! Reading the audit log.

use chrono::{DateTime, Utc};
use sqlx::QueryBuilder;

use super::{
    DEFAULT_PROJECT, FollowCursor, Record, Result, SUCCESS, Store,
    dialect::Dialect,
    record::first_id_at,
    row::{self, Row, WHOLE_RESULT},
    storable,
};

/// A page ends early once its records are this large, whatever its limit.
pub(super) const PAGE_BYTES: usize = 8 << 20;

#[derive(Default)]
pub(super) struct Page {
    pub records: Vec<Record>,
    pub has_more: bool,
    pub last_write_number: Option<i64>,
}

/// Runs a query for records, which lacks only its `LIMIT`, inside `with_pool!`.
macro_rules! read_page {
    ($pool:ident, $query:ident, $limit:ident) => {{
        $query.push(format_args!(" LIMIT {}", $limit + 1));
        let mut connection = $pool.planning_afresh().await?;
        let mut rows = $query.build().fetch(&mut *connection);
        let (mut page, mut bytes) = ($crate::store::audit::Page::default(), 0);
        while let Some(columns) = futures_util::TryStreamExt::try_next(&mut rows).await? {
            page.has_more = page.records.len() == $limit || bytes > $crate::store::audit::PAGE_BYTES;
            if page.has_more {
                break;
            }
            let row: $crate::store::row::Row = sqlx::FromRow::from_row(&columns)?;
            bytes += row.weight;
            page.records.push(row.record);
            page.last_write_number = sqlx::Row::try_get(&columns, "write_number").unwrap_or_default();
        }
        Ok(page)
    }};
}
pub(super) use read_page;

/// Every condition that is set must hold.
#[derive(Debug, Default, Clone)]
pub struct Filter {
    pub skill: Option<String>,
    pub version: Option<String>,
    pub caller: Option<String>,
    pub project: Option<String>,
    pub on_behalf_of: Option<String>,
    pub status: Option<String>,
    pub conversation_id: Option<String>,
    pub parent_id: Option<String>,
    pub idempotency_key: Option<String>,
    pub executed: Option<bool>,
    pub in_doubt: Option<bool>,
    pub arguments: Vec<(String, String)>,
    /// Inclusive.
    pub since: Option<DateTime<Utc>>,
    /// Exclusive.
    pub until: Option<DateTime<Utc>>,
    /// For a running call, its start counts.
    pub ended_since: Option<DateTime<Utc>>,
    /// Only records that were last written before this place.
    pub as_of: Option<FollowCursor>,
    pub oldest_first: bool,
    /// The last id of the page before.
    pub cursor: Option<String>,
}

impl Filter {
    /// Adds its conditions, after a `WHERE`.
    pub(super) fn push<D: Dialect>(&self, pool: &D, query: &mut QueryBuilder<D::Database>)
    where
        for<'a> String: sqlx::Encode<'a, D::Database> + sqlx::Type<D::Database>,
    {
        self.push_conditions(pool, query, true);
    }

    /// Without `picks_index`, the query has a better index than any that the conditions could use.
    pub(super) fn push_conditions<D: Dialect>(&self, pool: &D, query: &mut QueryBuilder<D::Database>, picks_index: bool)
    where
        for<'a> String: sqlx::Encode<'a, D::Database> + sqlx::Type<D::Database>,
    {
        // Spelled as the partial indexes spell them, or the planner would not use those.
        let failed = self.status.as_ref().filter(|status| *status != SUCCESS);
        let conditions = [
            failed.map(|_| "status <> 'success'"),
            self.project.as_ref().filter(|project| *project != DEFAULT_PROJECT).map(|_| "project <> 'default'"),
            self.executed.map(|executed| if executed { "executed" } else { "NOT executed" }),
            self.in_doubt.map(|in_doubt| if in_doubt { "in_doubt" } else { "NOT in_doubt" }),
        ];
        query.push("TRUE");
        for condition in conditions.into_iter().flatten() {
            query.push(" AND ").push(condition);
        }
        // The one that is likely to hold for the fewest records comes first.
        let equalities = [
            ("parent_id", self.parent_id.as_ref()),
            ("idempotency_key", self.idempotency_key.as_ref()),
            ("conversation_id", self.conversation_id.as_ref()),
            ("status", failed),
            ("skill", self.skill.as_ref()),
            ("caller", self.caller.as_ref()),
            ("project", self.project.as_ref()),
            ("status", self.status.as_ref().filter(|_| failed.is_none())),
            ("version", self.version.as_ref()),
            ("on_behalf_of", self.on_behalf_of.as_ref()),
        ];
        for (nth, (column, value)) in
            equalities.into_iter().filter_map(|(column, value)| Some((column, value?))).enumerate()
        {
            let demoted = if !picks_index || nth > 0 || self.in_doubt == Some(true) { pool.no_index() } else { "" };
            query.push(format_args!(" AND {column}{demoted} = ")).push_bind(storable(value));
        }
        // One bound on each side, since SQLite seeks to only one.
        let (cursor, since, until) = (self.cursor.clone(), self.since.map(first_id_at), self.until.map(first_id_at));
        let (after, before) =
            if self.oldest_first { (cursor.max(since), until) } else { (since, cursor.into_iter().chain(until).min()) };
        for (comparison, id) in [(" AND id > ", after), (" AND id < ", before)] {
            id.into_iter().for_each(|id| _ = query.push(comparison).push_bind(id));
        }
        if let Some(time) = self.ended_since {
            query.push(format_args!(
                " AND {} + coalesce(duration_ms, 0) >= {}",
                pool.started_ms(),
                time.timestamp_millis()
            ));
        }
        if let Some(cursor) = &self.as_of {
            query.push(format_args!(" AND (write_number IS NULL OR NOT {})", cursor.listed.lacks(pool)));
        }
        for (name, text) in &self.arguments {
            pool.push_field_is(query.push(" AND ("), "arguments", name, text);
            pool.push_field_is(query.push(" OR "), "normalized", name, text);
            query.push(")");
        }
    }
}

impl Store {
    /// With whether more records follow.
    pub async fn search(&self, filter: &Filter, limit: usize) -> Result<(Vec<Record>, bool)> {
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
            Ok(query.build_query_as::<Row>().fetch_optional(pool).await?.map(|row| row.record))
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
        let holder = record.replay_of.as_ref().unwrap_or(&record.id);
        let sql = "SELECT content FROM attachments WHERE invocation_id = $1 AND name = $2";
        with_pool!(self, read, |pool| sqlx::query_scalar(sql)
            .bind(holder)
            .bind(storable(name))
            .fetch_optional(pool)
            .await)
    }
}
