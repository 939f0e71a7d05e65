//! The few statements that differ between Postgres and SQLite.

use chrono::SecondsFormat;
use serde_json::Value;
use sqlx::{Encode, PgPool, Postgres, QueryBuilder, Sqlite, SqlitePool, Transaction, Type, postgres::PgHasArrayType};

use super::{
    DATABASE_IDENTITY, DatabaseIdentity,
    row::{Cell, EXACT_COLUMNS, EncodedRecord, LEASE_COLUMN, searchable},
    sqlite_files::database_id_since,
    values::storable,
};

/// Columns that are known when a call starts.
const FIXED_COLUMNS: &str = "id, started_at, skill, version, revision, caller, project, on_behalf_of, conversation_id, \
                     parent_id, request_id, replica, idempotency_key, forwarded_key, reason, replay_of, key_id, business_key_id, \
                     arguments_are_cut";

/// Columns that a later write of the same record replaces.
const OUTCOME_COLUMNS: &str = "status, executed, cached, in_doubt, attempts, duration_ms, result, result_is_digest, result_is_masked, result_of, extra, extra_is_cut, error, files, progress, usage, policies, budgets, approval, resolution, logs";

/// Columns that can hold a sensitive value.
const CONTENT_COLUMNS: &str = "arguments, normalized, reason, result, result_is_digest, result_is_masked, result_of, extra, extra_is_cut, error, progress, logs";

/// Columns that a call only settles once it has stopped waiting, beside those of its outcome. A replay takes the
/// arguments of its first call, which may have more of them masked.
const AFTER_WAITING_COLUMNS: &str = "version, revision, forwarded_key, replay_of, key_id, business_key_id, arguments, \
                                     normalized, arguments_are_cut, possible_write, lease_ms, lease_ends_ms";

/// A restored row is older than the transaction of this server that happens to have its number. A negative number has
/// been lowered to fit this server.
pub(super) const IS_NUMBERED_BY_THIS_POSTGRES: &str = "CASE WHEN write_number < 0 THEN TRUE
    ELSE age(xmin) <= age(CAST(CAST(write_number % 4294967296 AS text) AS xid)) END";

/// What writing a record does when one with the same id is there already.
#[derive(Clone, Copy, PartialEq)]
pub enum IfRecorded {
    /// The statement fails.
    Fail,
    /// The stored record gets the new outcome, unless an admin has resolved it.
    UpdateOutcome,
    /// The stored record gets the new outcome. The statement fails if an admin has resolved it, or if the new record
    /// has no outcome, as with a claim that arrives after its own completion.
    CompleteOrFail,
    /// The stored record gets the new, redacted content, unless its outcome has changed since it was read.
    UpdateContent,
    /// The record of a call that was waiting gets the call's claim or its outcome. It gets no claim once its lease has
    /// been ended, because its caller may have been told to call again.
    EndWaiting,
}

/// What a statement needs from the engine that it runs on. Each engine's pool implements it.
pub trait Dialect {
    type Database: sqlx::Database;

    /// `now_ms!()`, for statements that are built outside `with_pool!`.
    const NOW_MS: &str;

    /// SQL for the size of those of a record's columns that can be large.
    fn record_bytes(&self) -> &'static str;

    /// SQL for a record's start, in Unix milliseconds.
    fn started_ms(&self) -> &'static str;

    /// SQL for a record's duration in whole milliseconds. Postgres's cast would round it, where SQLite's cuts it off.
    fn whole_duration_ms(&self) -> &'static str;

    /// Adds a table of texts, in parentheses. Its SQL is the same for any number of rows, and a name has to follow it.
    fn push_table<const N: usize>(
        &self,
        query: &mut QueryBuilder<Self::Database>,
        columns: [&str; N],
        rows: &[[Option<&str>; N]],
    );

    /// Adds such a table with a single column.
    fn push_list_table(&self, query: &mut QueryBuilder<Self::Database>, column: &str, values: &[impl AsRef<str>]) {
        self.push_table(query, [column], &Vec::from_iter(values.iter().map(|value| [Some(value.as_ref())])));
    }

    /// SQL to put after a text column's name, to keep the planner from that column's index when a better one is known.
    fn index_suppressor(&self) -> &'static str;

    /// Begins a transaction that writes.
    async fn transaction(&self) -> sqlx::Result<Transaction<'static, Self::Database>>;

    /// The same for a group, which gives up on a row that another transaction holds for long.
    async fn impatient_transaction(&self) -> sqlx::Result<Transaction<'static, Self::Database>> {
        self.transaction().await
    }

    /// The statements that lock the end user `$2` of the project `$1` until the transaction ends: shared, and then
    /// exclusive. An engine with one writer needs none.
    fn user_locks(&self) -> Option<[&'static str; 2]> {
        None
    }

    /// SQL to end a `SELECT` with, so that it locks its rows until the transaction ends. One writer needs none.
    fn row_lock(&self) -> &'static str {
        ""
    }

    /// Begins a transaction that only reads, and in which no cached plan is used. A search's best plan depends on its
    /// values, such as how rare a skill is.
    async fn search_transaction(&self) -> sqlx::Result<Transaction<'static, Self::Database>>;

    /// Adds a statement that writes those of these records that meet a condition in SQL.
    fn push_records(
        &self,
        query: &mut QueryBuilder<Self::Database>,
        rows: &[&EncodedRecord],
        condition: &str,
        if_recorded: IfRecorded,
    );

    /// Returns a `write_number` below which every write has ended, and the list of the exceptions that are still
    /// pending.
    async fn next_and_pending_writes(&self) -> sqlx::Result<(i64, Vec<i64>)>;

    /// SQL for whether a record's `write_number` was given by this server, and did not come with a restored dump.
    fn is_numbered_here(&self) -> &'static str;

    /// SQL for a text that names this transaction, and then for the one that names the transaction which wrote a row
    /// of `shared_values`. An engine whose write numbers hold on any server needs none.
    fn transaction_names(&self) -> Option<[&'static str; 2]> {
        None
    }

    /// Starts a query for whole records. It ends in `WHERE`, so a condition has to follow.
    fn select_records(&self) -> QueryBuilder<Self::Database>;

    /// SQL for a record's normalized arguments, in a form that compares equal whatever the order of their names.
    fn comparable_arguments(&self) -> String;

    /// Wraps an expression that holds JSON, so that JSON which the engine cannot read is null and does not fail the
    /// query.
    fn readable(&self, json: &str) -> String;

    /// SQL for a table whose column `value` has the items of a JSON array. A name has to follow it.
    fn array_items(&self, json: &str) -> String;

    /// Adds the condition that the field `name` of the JSON `column` is `text`, be it a string, a number or a boolean.
    fn push_field_is(&self, query: &mut QueryBuilder<Self::Database>, column: &str, name: &str, text: &str);
}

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

impl Dialect for SqlitePool {
    type Database = Sqlite;

    const NOW_MS: &str = wall_clock_ms!(Sqlite);

    fn record_bytes(&self) -> &'static str {
        "(coalesce(octet_length(arguments), 0) + coalesce(octet_length(normalized), 0)
          + coalesce(octet_length(extra), 0) + coalesce(octet_length(error), 0)
          + coalesce(octet_length(result), 0) + coalesce(octet_length(logs), 0) + coalesce(octet_length(files), 0))"
    }

    fn started_ms(&self) -> &'static str {
        "CAST(unixepoch(started_at, 'subsec') * 1000 AS integer)"
    }

    fn whole_duration_ms(&self) -> &'static str {
        "CAST(coalesce(duration_ms, 0) AS integer)"
    }

    fn push_table<const N: usize>(
        &self,
        query: &mut QueryBuilder<Sqlite>,
        columns: [&str; N],
        rows: &[[Option<&str>; N]],
    ) {
        let fields = columns.iter().enumerate().map(|(at, column)| format!("value ->> {at} AS {column}"));
        push_list(query.push("(SELECT "), fields);
        let json = serde_json::to_string(&Vec::from_iter(rows.iter().map(|row| &row[..]))).expect("texts are JSON");
        query.push(" FROM json_each(").push_bind(json).push("))");
    }

    /// SQLite has no statistics here, so it would pick any of the indexes that fit.
    fn index_suppressor(&self) -> &'static str {
        " || ''"
    }

    async fn transaction(&self) -> sqlx::Result<Transaction<'static, Sqlite>> {
        self.begin_with("BEGIN IMMEDIATE").await
    }

    async fn search_transaction(&self) -> sqlx::Result<Transaction<'static, Sqlite>> {
        self.begin().await
    }

    fn push_records(
        &self,
        query: &mut QueryBuilder<Sqlite>,
        rows: &[&EncodedRecord],
        condition: &str,
        if_recorded: IfRecorded,
    ) {
        let columns = || rows[0].cells.iter().map(|(column, _)| *column);
        push_list(query.push("WITH sent ("), columns());
        query.push(") AS (VALUES ");
        for (number, row) in rows.iter().enumerate() {
            let mut cells = query.push(if number == 0 { "(" } else { "), (" }).separated(",");
            for (_, cell) in &row.cells {
                match cell {
                    Cell::Time(time) => cells.push_bind(time.to_rfc3339_opts(SecondsFormat::Millis, true)),
                    Cell::Flag(flag) => cells.push_bind(flag),
                    Cell::Integer(integer) => cells.push_bind(integer),
                    Cell::Real(real) => cells.push_bind(real),
                    Cell::Text(_) | Cell::Json(_) => cells.push_bind(cell.as_str()),
                };
            }
        }
        // Rows of unbound parameters, which are null, pad the list to a power of two. That keeps the prepared
        // statements few.
        let unbound = format!("), (?{}", ",?".repeat(rows[0].cells.len() - 1));
        query.push(unbound.repeat(rows.len().next_power_of_two() - rows.len())).push(")) ");
        push_insert(
            query,
            columns(),
            wall_clock_ms!(Sqlite),
            new_write_number!(Sqlite),
            &database_id_since(DATABASE_IDENTITY.with(|it| it.mark)),
        );
        push_update(query.push("sent WHERE id IS NOT NULL AND ").push(condition), &[], if_recorded);
    }

    /// There is one writer, so no write with a lower number can be pending.
    async fn next_and_pending_writes(&self) -> sqlx::Result<(i64, Vec<i64>)> {
        Ok((sqlx::query_scalar(concat!("SELECT ", next_sqlite_write!())).fetch_one(self).await?, Vec::new()))
    }

    fn is_numbered_here(&self) -> &'static str {
        "TRUE"
    }

    fn select_records(&self) -> QueryBuilder<Sqlite> {
        QueryBuilder::new("SELECT * FROM invocations WHERE ")
    }

    fn comparable_arguments(&self) -> String {
        let arguments = self.readable("coalesce(normalized, arguments)");
        format!("(SELECT json_group_array(json_array(key, value) ORDER BY key) FROM json_each({arguments}))")
    }

    fn readable(&self, json: &str) -> String {
        format!("CASE WHEN json_valid({json}) THEN {json} END")
    }

    fn array_items(&self, json: &str) -> String {
        format!("json_each({json})")
    }

    fn push_field_is(&self, query: &mut QueryBuilder<Sqlite>, column: &str, name: &str, text: &str) {
        query.push(self.readable(column)).push(" -> ").push_bind(format!("$.{}", Value::from(name)));
        query.push(" IN (").push_bind(text.to_owned()).push(", ").push_bind(Value::from(text).to_string()).push(")");
    }
}

/// Adds the `INSERT` of records, up to and including `FROM`. The last three arguments are the engine's SQL for those
/// values.
fn push_insert<'a, D: sqlx::Database>(
    query: &mut QueryBuilder<D>,
    columns: impl Iterator<Item = &'a str> + Clone,
    now: &str,
    write_number: &str,
    database_id: &str,
) {
    let others = columns.filter(|column| !["id", LEASE_COLUMN].contains(column));
    push_list(
        query.push(format_args!("INSERT INTO invocations (id, write_number, lease_ms, {LEASE_COLUMN}, ")),
        others.clone(),
    );
    // In any database but the one that was opened, the id is null, which fails the statement and costs no round trip.
    DATABASE_IDENTITY
        .with(|DatabaseIdentity { id, .. }| _ = query.push(format_args!(") SELECT CASE WHEN {database_id} = '{id}'")));
    push_list(
        query.push(format_args!(" THEN id END, {write_number}, {LEASE_COLUMN}, {LEASE_COLUMN} + {now}, ")),
        others,
    );
    query.push(" FROM ");
}

/// Adds the `ON CONFLICT` clause. `copies` pairs columns with those that hold a second form of the same value.
fn push_update<D: sqlx::Database>(query: &mut QueryBuilder<D>, copies: &[(&str, &str)], if_recorded: IfRecorded) {
    let (columns, condition) = match if_recorded {
        IfRecorded::Fail => return,
        IfRecorded::UpdateOutcome => (OUTCOME_COLUMNS, "invocations.resolution IS NULL"),
        IfRecorded::CompleteOrFail => (OUTCOME_COLUMNS, "TRUE"),
        IfRecorded::EndWaiting => (OUTCOME_COLUMNS, "invocations.status = 'running' OR excluded.status <> 'running'"),
        IfRecorded::UpdateContent => {
            (CONTENT_COLUMNS, "invocations.status = excluded.status AND invocations.in_doubt = excluded.in_doubt")
        }
    };
    let after_waiting = AFTER_WAITING_COLUMNS.split(", ").filter(|_| if_recorded == IfRecorded::EndWaiting);
    let columns = columns.split(", ").chain(after_waiting);
    let copies = copies.iter().filter(|(column, _)| columns.clone().any(|it| it == *column));
    let columns = columns.clone().chain(copies.map(|(_, copy)| *copy));
    // Those who follow the log get a record again with its outcome, but not when it is only masked.
    let columns = columns.chain((if_recorded != IfRecorded::UpdateContent).then_some("write_number"));
    let assignments = columns.map(|column| match (column, if_recorded) {
        // The column allows no null, which is what fails the statement.
        ("status", IfRecorded::CompleteOrFail) => {
            "status = CASE WHEN invocations.resolution IS NULL THEN nullif(excluded.status, 'running') END".into()
        }
        _ => format!("{column} = excluded.{column}"),
    });
    push_list(query.push(" ON CONFLICT (id) DO UPDATE SET "), assignments);
    query.push(" WHERE ").push(condition);
}

fn push_list<D: sqlx::Database>(query: &mut QueryBuilder<D>, items: impl Iterator<Item = impl std::fmt::Display>) {
    let mut list = query.separated(", ");
    items.for_each(|item| _ = list.push(item));
}
