//! Reading the audit log.

use chrono::{DateTime, Utc};
use futures_util::TryStreamExt;

use super::{
    Record, Result, SUCCESS, Store,
    dialect::Dialect,
    record::first_id_at,
    row::{self, Row, WHOLE_RESULT},
    storable,
};

/// A page ends early once its records are this large, whatever its limit.
const PAGE_BYTES: usize = 8 << 20;

/// Every condition that is set must hold.
#[derive(Debug, Default)]
pub struct Filter {
    pub skill: Option<String>,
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
    /// The last id of the page before.
    pub before_id: Option<String>,
}

impl Store {
    /// Newest first, with whether more records follow.
    pub async fn search(&self, filter: &Filter, limit: usize) -> Result<(Vec<Record>, bool)> {
        let comparisons = [
            ("skill = ", &filter.skill),
            ("caller = ", &filter.caller),
            ("project = ", &filter.project),
            ("on_behalf_of = ", &filter.on_behalf_of),
            ("status = ", &filter.status),
            ("conversation_id = ", &filter.conversation_id),
            ("parent_id = ", &filter.parent_id),
            ("idempotency_key = ", &filter.idempotency_key),
            ("id >= ", &filter.since.map(first_id_at)),
            ("id < ", &filter.until.map(first_id_at)),
            ("id < ", &filter.before_id),
        ];
        // Spelled as the partial indexes spell them, or the planner would not use those.
        let conditions = [
            filter.status.as_ref().filter(|status| *status != SUCCESS).map(|_| "status <> 'success'"),
            filter.executed.map(|executed| if executed { "executed" } else { "NOT executed" }),
            filter.in_doubt.map(|in_doubt| if in_doubt { "in_doubt" } else { "NOT in_doubt" }),
        ];
        with_pool!(self, read, |pool| {
            let mut query = pool.select_records();
            query.push("TRUE");
            for (comparison, value) in comparisons {
                if let Some(value) = value {
                    query.push(" AND ").push(comparison).push_bind(storable(value));
                }
            }
            for condition in conditions.into_iter().flatten() {
                query.push(" AND ").push(condition);
            }
            for (name, text) in &filter.arguments {
                pool.push_argument_is(query.push(" AND "), name, text);
            }
            query.push(" ORDER BY id DESC LIMIT ").push_bind(limit as i64 + 1);

            let mut rows = query.build_query_as::<Row>().fetch(pool);
            let (mut records, mut bytes) = (Vec::new(), 0);
            while let Some(row) = rows.try_next().await? {
                if records.len() == limit || bytes > PAGE_BYTES {
                    return Ok((records, true));
                }
                bytes += row.weight();
                records.push(row.decode()?);
            }
            Ok((records, false))
        })
    }

    pub async fn find(&self, id: &str) -> Result<Option<Record>> {
        with_pool!(self, lookup, |pool| {
            let mut query = pool.select_records();
            query.push("id = ").push_bind(storable(id));
            query.build_query_as::<Row>().fetch_optional(pool).await?.map(Row::decode).transpose()
        })
    }

    /// Puts a large result in place of its digest, unless retention has deleted it.
    pub async fn restore_result(&self, record: &mut Record) -> Result<()> {
        if record.result_is_digest
            && let Some(whole) = self.attachment(record, WHOLE_RESULT).await?
        {
            record.result = row::parse(Some(whole))?;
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
