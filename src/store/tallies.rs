//! Counts over the audit log, a slice at a time, so that no one query runs for long.

use chrono::{DateTime, Utc};
use serde::Serialize;
use sqlx::QueryBuilder;
use strum::VariantArray;
use utoipa::ToSchema;

use super::{
    Result, Store,
    clock::time_of_id,
    dialect::Dialect,
    filter::{CallOutcome, RecordFilter, may_be_repeat, repeat_identity},
    values::storable,
};

const RECORDS_PER_SLICE: usize = 100_000;
/// The most entries that any list in the statistics has.
pub const MAX_ENTRIES: usize = 200;
/// SQL for a call's duration in hundredths of a millisecond. It is rounded to about two significant digits, so that
/// similar durations can be counted together.
const ROUNDED_DURATION: &str = "CAST(CASE WHEN NOT executed OR status = 'outcome_unknown' THEN NULL
    WHEN duration_ms < 1 THEN round(duration_ms * 100) WHEN duration_ms < 10 THEN round(duration_ms * 10) * 10
    WHEN duration_ms < 100 THEN round(duration_ms) * 100 WHEN duration_ms < 1000 THEN round(duration_ms / 10) * 1000
    WHEN duration_ms < 10000 THEN round(duration_ms / 100) * 10000 ELSE round(duration_ms / 1000) * 100000 END AS bigint)";

/// The number of calls, and of their retries and tokens, among the records that agree in all the other fields.
#[derive(sqlx::FromRow)]
pub struct CallTally {
    pub skill: Option<String>,
    pub version: Option<String>,
    pub caller: String,
    /// The start of their period, in Unix milliseconds.
    pub period: i64,
    pub status: String,
    pub cached: bool,
    /// Their rounded duration, in hundredths of a millisecond. Calls that did not run to an end have none.
    pub duration: Option<i64>,
    /// The repairs to their arguments, as JSON. Only calls with no parent have it.
    pub repaired: Option<String>,
    /// The details of their `invalid_arguments` error, as JSON. Only calls with no parent have it.
    pub refused: Option<String>,
    pub calls: i64,
    pub retries: i64,
    pub input_tokens: i64,
    pub output_tokens: i64,
}

/// One call that was made several times in a conversation.
#[derive(Serialize, ToSchema, sqlx::FromRow)]
pub struct Repeat {
    pub conversation_id: String,
    pub skill: String,
    pub calls: i64,
    /// How many of them ran.
    pub executed: i64,
    /// The last of them.
    pub invocation_id: String,
}

/// The counts over one slice of the records.
pub struct StatsSlice {
    pub tallies: Vec<CallTally>,
    pub repeats: Vec<Repeat>,
    /// The cursor of the older records, if there may be any.
    pub next: Option<String>,
}

/// The number of one skill's calls that have one outcome.
#[derive(sqlx::FromRow)]
pub struct OutcomeTally {
    pub skill: Option<String>,
    /// Their caller, if they are refusals as `forbidden`.
    pub forbidden_to: Option<String>,
    /// The name of a [`CallOutcome`].
    pub outcome: String,
    pub calls: i64,
}

/// The outcomes in one slice of the records.
pub struct OutcomeSlice {
    pub tallies: Vec<OutcomeTally>,
    /// The cursor of the older records, if there may be any, and the time from which on this slice has counted.
    pub next: Option<(String, DateTime<Utc>)>,
}

/// Runs a query over the records that fit `$filter`, back to the id `$oldest` if there is one.
macro_rules! within_slice {
    ($pool:ident, $filter:ident, $oldest:ident, $start:expr, $end:expr) => {{
        let mut query = QueryBuilder::new($start);
        // The slice's own bound replaces the filter's, since SQLite seeks to only one.
        RecordFilter { since: $filter.since.filter(|_| $oldest.is_none()), ..$filter.clone() }.push($pool, &mut query);
        $oldest.iter().for_each(|oldest| _ = query.push(" AND id >= ").push_bind(oldest));
        query.push($end).build_query_as().fetch_all(&mut *$pool.search_transaction().await?).await
    }};
}

impl Store {
    /// Counts outcomes in the newest slice of the log. It looks at a bounded number of records, however few of them fit.
    pub async fn count_outcomes(&self, filter: &RecordFilter) -> Result<OutcomeSlice> {
        let oldest: Option<String> = with_pool!(self, read, |pool| {
            let mut query = QueryBuilder::new("SELECT id FROM invocations WHERE ");
            filter.push_index_range(&mut query);
            query.push(format_args!(" ORDER BY id DESC LIMIT 1 OFFSET {RECORDS_PER_SLICE}"));
            query.build_query_scalar().fetch_optional(&mut *pool.search_transaction().await?).await
        })?;
        let cases = CallOutcome::VARIANTS.iter().map(|it| format!(" WHEN {} THEN '{it}'", it.condition()));
        let start = format!(
            "SELECT skill, CASE WHEN status = 'forbidden' THEN caller END AS forbidden_to, CASE{} END AS outcome,
               count(*) AS calls FROM invocations WHERE ",
            cases.collect::<String>()
        );
        let tallies = with_pool!(self, read, |pool| within_slice!(pool, filter, oldest, &start, " GROUP BY 1, 2, 3"))?;
        Ok(OutcomeSlice { tallies, next: oldest.map(|id| (id.clone(), time_of_id(&id))) })
    }

    /// Counts the newest slice of the records that fit the filter, in periods of `period_ms`.
    pub async fn tally(&self, filter: &RecordFilter, period_ms: i64) -> Result<StatsSlice> {
        let next: Option<String> = with_pool!(self, read, |pool| {
            let mut query = QueryBuilder::new("SELECT id FROM invocations WHERE ");
            filter.push(pool, &mut query);
            query.push(format_args!(" ORDER BY id DESC LIMIT 1 OFFSET {RECORDS_PER_SLICE}"));
            query.build_query_scalar().fetch_optional(&mut *pool.search_transaction().await?).await
        })?;
        let tallies = with_pool!(self, read, |pool| {
            let tokens = ["input_tokens", "output_tokens"].map(|name| {
                let usage = pool.readable("usage");
                format!("CAST(coalesce(sum(CAST({usage} ->> '{name}' AS bigint)), 0) AS bigint) AS {name}")
            });
            let start = format!(
                "SELECT skill, version, caller, coalesce({}, 0) / {period_ms} * {period_ms} AS period, status, cached,
                   {ROUNDED_DURATION} AS duration,
                   CASE WHEN parent_id IS NULL THEN CAST(repairs AS text) END AS repaired,
                   CASE WHEN parent_id IS NULL AND status = 'invalid_arguments' THEN {} ->> 'details' END AS refused,
                   count(*) AS calls, CAST(sum(CASE WHEN attempts > 1 THEN attempts - 1 ELSE 0 END) AS bigint) AS retries,
                   {} FROM invocations WHERE ",
                pool.started_ms(),
                pool.readable("error"),
                tokens.join(", "),
            );
            within_slice!(pool, filter, next, start, " GROUP BY 1, 2, 3, 4, 5, 6, 7, 8, 9")
        })?;
        let repeats = with_pool!(self, read, |pool| {
            let start =
                "SELECT conversation_id, skill, count(*) AS calls, count(*) FILTER (WHERE executed) AS executed,
                         max(id) AS invocation_id FROM invocations WHERE ";
            let end = format!(
                " AND {} GROUP BY conversation_id || '', {} HAVING count(*) > 1
                  ORDER BY 3 DESC, 5 DESC LIMIT {MAX_ENTRIES}",
                may_be_repeat(),
                repeat_identity(pool)
            );
            within_slice!(pool, filter, next, start, end)
        })?;
        Ok(StatsSlice { tallies, repeats, next })
    }

    /// Returns those of `skills` that have no record from the filter's caller, project and end user.
    pub async fn never_called(&self, skills: &[&str], filter: &RecordFilter) -> Result<Vec<String>> {
        with_pool!(self, read, |pool| {
            let (mut query, index_suppressor) = (QueryBuilder::new("SELECT name FROM "), pool.index_suppressor());
            pool.push_list_table(&mut query, "name", skills);
            // A subquery with a limit makes each skill a single lookup in the index.
            query.push(" asked WHERE (SELECT id FROM invocations WHERE skill = asked.name");
            for (column, own) in
                [("caller", &filter.caller), ("project", &filter.project), ("on_behalf_of", &filter.on_behalf_of)]
            {
                own.iter().for_each(|own| {
                    _ = query.push(format_args!(" AND {column}{index_suppressor} = ")).push_bind(storable(own))
                });
            }
            query.push(" ORDER BY id DESC LIMIT 1) IS NULL").build_query_scalar().fetch_all(pool).await
        })
    }

    /// Counts the writes that are in doubt, and the approvals that are pending.
    pub async fn backlog(&self) -> Result<(i64, i64)> {
        with_pool!(self, read, |pool| {
            let sql = concat!(
                "SELECT (SELECT count(*) FROM invocations WHERE in_doubt),
                        (SELECT count(*) FROM approvals WHERE status = 'pending' AND expires_at_ms > ",
                now_ms!(),
                ")"
            );
            sqlx::query_as(sql).fetch_one(pool).await
        })
    }
}
