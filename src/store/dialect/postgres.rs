//! The statements in Postgres's own SQL.

use sqlx::{Encode, PgPool, Postgres, QueryBuilder, Transaction, Type, postgres::PgHasArrayType};

use super::{
    engine::Dialect,
    upsert::{IfRecorded, push_insert, push_update},
};
use crate::store::{
    row::{Cell, EXACT_COLUMNS, EncodedRecord, searchable},
    values::storable,
};

/// Columns that are known when a call starts.
const FIXED_COLUMNS: &str = "id, started_at, skill, version, revision, caller, project, on_behalf_of, conversation_id, \
                     parent_id, request_id, replica, idempotency_key, forwarded_key, reason, replay_of, key_id, business_key_id, \
                     arguments_are_cut";

/// A restored row is older than the transaction of this server that happens to have its number. A negative number has
/// been lowered to fit this server.
pub const IS_NUMBERED_BY_THIS_POSTGRES: &str = "CASE WHEN write_number < 0 THEN TRUE
    ELSE age(xmin) <= age(CAST(CAST(write_number % 4294967296 AS text) AS xid)) END";

/// A gateway that freezes inside a transaction must not keep other replicas from its rows.
macro_rules! begin_writing {
    () => {
        "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = 5000"
    };
}

impl Dialect for PgPool {
    type Database = Postgres;

    const NOW_MS: &str = wall_clock_ms!(Postgres);

    fn record_bytes(&self) -> &'static str {
        "CAST(coalesce(octet_length(arguments_exact), 0) + coalesce(octet_length(normalized::text), 0)
              + coalesce(octet_length(extra::text), 0) + coalesce(octet_length(error::text), 0)
              + coalesce(octet_length(result_exact), 0) + coalesce(octet_length(logs), 0)
              + coalesce(octet_length(files::text), 0) AS bigint)"
    }

    fn started_ms(&self) -> &'static str {
        "CAST(date_part('epoch', started_at) * 1000 AS bigint)"
    }

    fn whole_duration_ms(&self) -> &'static str {
        "CAST(floor(coalesce(duration_ms, 0)) AS bigint)"
    }

    fn push_table<const N: usize>(
        &self,
        query: &mut QueryBuilder<Postgres>,
        columns: [&str; N],
        rows: &[[Option<&str>; N]],
    ) {
        for (at, column) in columns.iter().enumerate() {
            // The inner `SELECT` hides the array's length. The planner would otherwise find a plan for few rows cheaper
            // than the prepared one, and so plan the statement anew each time.
            query.push(if at == 0 { "(SELECT " } else { ", " }).push("unnest((SELECT ");
            query.push_bind(Vec::from_iter(rows.iter().map(|row| row[at])));
            query.push(")) AS ").push(column);
        }
        query.push(")");
    }

    fn index_suppressor(&self) -> &'static str {
        ""
    }

    async fn transaction(&self) -> sqlx::Result<Transaction<'static, Postgres>> {
        self.begin_with(begin_writing!()).await
    }

    async fn impatient_transaction(&self) -> sqlx::Result<Transaction<'static, Postgres>> {
        self.begin_with(concat!(begin_writing!(), "; SET LOCAL lock_timeout = 100")).await
    }

    fn row_lock(&self) -> &'static str {
        " FOR NO KEY UPDATE"
    }

    fn user_locks(&self) -> Option<[&'static str; 2]> {
        Some([
            "SELECT pg_advisory_xact_lock_shared(user_lock($1, $2))",
            "SELECT pg_advisory_xact_lock(user_lock($1, $2))",
        ])
    }

    async fn search_transaction(&self) -> sqlx::Result<Transaction<'static, Postgres>> {
        self.begin_with("BEGIN READ ONLY; SET LOCAL plan_cache_mode = force_custom_plan; SET LOCAL jit = off").await
    }

    /// Each column is sent as one array, so one prepared statement serves any number of records.
    fn push_records(
        &self,
        query: &mut QueryBuilder<Postgres>,
        rows: &[&EncodedRecord],
        condition: &str,
        if_recorded: IfRecorded,
    ) {
        let columns = || rows[0].cells.iter().map(|(column, _)| *column).chain(EXACT_COLUMNS.map(|(_, exact)| exact));
        push_insert(query, columns(), wall_clock_ms!(Postgres), new_write_number!(Postgres), database_id!(Postgres));
        for (at, (column, first)) in rows[0].cells.iter().enumerate() {
            let cells = || rows.iter().map(|row| &row.cells[at].1);
            macro_rules! values {
                ($variant:ident) => {
                    cells().map(|cell| if let Cell::$variant(value) = cell { Option::from(*value) } else { None })
                };
            }
            query.push(if at == 0 { "(SELECT " } else { ", " });
            match first {
                Cell::Flag(_) => push_unnest::<bool>(query, values!(Flag)),
                Cell::Integer(_) => push_unnest::<i64>(query, values!(Integer)),
                Cell::Real(_) => push_unnest::<f64>(query, values!(Real)),
                Cell::Time(_) => push_unnest::<chrono::DateTime<chrono::Utc>>(query, values!(Time)),
                Cell::Text(_) => push_unnest(query, cells().map(Cell::as_str)),
                Cell::Json(_) => {
                    if let Some((_, exact)) = EXACT_COLUMNS.iter().find(|(searched, _)| searched == column) {
                        push_unnest(query, cells().map(Cell::as_str));
                        query.push(" AS ").push(exact).push(", ");
                    }
                    let json: Vec<_> = cells().map(|cell| cell.as_json().map(searchable)).collect();
                    push_unnest(query, json.iter().map(Option::as_deref));
                    query.push("::jsonb");
                }
            }
            query.push(" AS ").push(column);
        }
        push_update(query.push(") sent WHERE ").push(condition), &EXACT_COLUMNS, if_recorded);
    }

    async fn next_and_pending_writes(&self) -> sqlx::Result<(i64, Vec<i64>)> {
        let sql =
            "SELECT txid_snapshot_xmax(now), ARRAY(SELECT txid_snapshot_xip(now)) FROM txid_current_snapshot() now";
        sqlx::query_as(sql).fetch_one(self).await
    }

    fn is_numbered_here(&self) -> &'static str {
        IS_NUMBERED_BY_THIS_POSTGRES
    }

    fn transaction_names(&self) -> Option<[&'static str; 2]> {
        Some(["CAST(txid_current() % 4294967296 AS text)", "CAST(shared_values.xmin AS text)"])
    }

    fn select_records(&self) -> QueryBuilder<Postgres> {
        QueryBuilder::new(format!(
            "SELECT {FIXED_COLUMNS}, status, executed, cached, in_doubt, attempts, duration_ms, result_is_digest,
                    result_is_masked, result_of, extra_is_cut, progress, policies, budgets, logs, write_number, erased,
                    arguments_exact AS arguments, result_exact AS result,
                    repairs::text, normalized::text, extra::text, error::text, files::text, approval::text, resolution::text,
                    usage::text
             FROM invocations WHERE "
        ))
    }

    fn comparable_arguments(&self) -> String {
        "coalesce(normalized, arguments)".into()
    }

    fn readable(&self, json: &str) -> String {
        json.into()
    }

    fn array_items(&self, json: &str) -> String {
        format!("jsonb_array_elements(CASE WHEN jsonb_typeof({json}) = 'array' THEN {json} END)")
    }

    fn push_field_is(&self, query: &mut QueryBuilder<Postgres>, column: &str, name: &str, text: &str) {
        query.push(column).push(" ->> ").push_bind(storable(name)).push(" = ").push_bind(storable(text));
    }
}

/// Adds the values of one column. Postgres pads a shorter column with nulls, so one that has only nulls is not sent.
fn push_unnest<'a, T>(query: &mut QueryBuilder<Postgres>, values: impl Iterator<Item = Option<T>> + Clone)
where
    T: Encode<'a, Postgres> + Type<Postgres> + PgHasArrayType + 'a,
{
    let array = values.clone().any(|value| value.is_some()).then(|| Vec::from_iter(values));
    query.push("unnest(").push_bind(array).push(")");
}
