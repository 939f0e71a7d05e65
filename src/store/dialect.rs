//! The few statements that differ between Postgres and SQLite.

use serde_json::Value;
use sqlx::{PgPool, Postgres, QueryBuilder, Sqlite, SqlitePool, Transaction};

use super::{
    IDENTITY, Identity,
    row::{Cell, EXACT, Encoded, LEASE, as_recordset},
    sqlite_files::database_id_since,
    storable,
};

/// Columns that are known when a call starts.
const FIXED: &str = "id, started_at, skill, version, revision, caller, project, on_behalf_of, conversation_id, \
                     parent_id, request_id, replica, idempotency_key, forwarded_key, reason, replay_of, key_id, business_key_id";

/// Columns that a later write of the same record replaces.
const OUTCOME: &str = "status, executed, cached, in_doubt, attempts, duration_ms, result, result_is_digest, result_is_masked, extra, error, approval, resolution, logs";

/// Columns that can hold a sensitive value.
const CONTENT: &str = "arguments, normalized, reason, result, result_is_digest, result_is_masked, extra, error, logs";

/// What becomes of a record that is there already.
#[derive(Clone, Copy, PartialEq)]
pub enum Existing {
    /// The statement fails.
    Refused,
    /// It gets the new outcome, unless it was resolved.
    Updated,
    /// It gets the new content, unless its outcome has changed since it was read.
    Redacted,
}

/// Builds a statement that ends in a `WHERE` clause and what follows that, and takes a further condition for it.
pub type Conditional<'a, Database> = &'a (dyn Fn(&mut QueryBuilder<Database>, &str) + Sync);

pub trait Dialect {
    type Database: sqlx::Database;
    /// A record's start, in Unix milliseconds.
    fn started_ms(&self) -> &'static str;

    /// A table of the lists in the JSON list `rows`. Their items are `value ->> 0` and so on.
    fn push_table(&self, query: &mut QueryBuilder<Self::Database>, rows: &Value);

    /// After a column, it keeps the planner from an index that is known to be the worse one.
    fn no_index(&self) -> &'static str;

    async fn transaction(&self) -> sqlx::Result<Transaction<'static, Self::Database>>;

    /// For a search, whose best plan depends on its values, such as how rare a skill is. It only reads.
    async fn planning_afresh(&self) -> sqlx::Result<Transaction<'static, Self::Database>>;

    /// A statement that writes these records.
    fn push_records(&self, query: &mut QueryBuilder<Self::Database>, rows: &[&Encoded], existing: Existing);

    /// Writes the records and, if all of them were written, runs `keys`, in one commit. True if they all were.
    async fn write_with_keys(
        &self,
        rows: &[&Encoded],
        existing: Existing,
        keys: Conditional<'_, Self::Database>,
    ) -> sqlx::Result<bool>;

    /// The `write_number` below which every write has ended, except the ones in the list.
    async fn next_and_pending_writes(&self) -> sqlx::Result<(i64, Vec<i64>)>;

    /// A condition: a record's `write_number` was given by this server, and did not come with a restored dump.
    fn is_numbered_here(&self) -> &'static str;

    /// Up to and including `WHERE`.
    fn select_records(&self) -> QueryBuilder<Self::Database>;

    /// A record's normalized arguments, equal whatever the order of their names.
    fn comparable_arguments(&self) -> String;

    /// An expression that holds JSON, as null where the engine cannot read it, since that would fail the whole query.
    fn readable(&self, json: &str) -> String;

    /// A condition: the field `name` of the JSON `column` is `text`, be it a string, a number or a boolean.
    fn push_field_is(&self, query: &mut QueryBuilder<Self::Database>, column: &str, name: &str, text: &str);
}

impl Dialect for PgPool {
    type Database = Postgres;

    fn started_ms(&self) -> &'static str {
        "CAST(date_part('epoch', started_at) * 1000 AS bigint)"
    }

    fn push_table(&self, query: &mut QueryBuilder<Postgres>, rows: &Value) {
        query.push("jsonb_array_elements(CAST(").push_bind(rows.to_string()).push(" AS jsonb))");
    }

    fn no_index(&self) -> &'static str {
        ""
    }

    async fn transaction(&self) -> sqlx::Result<Transaction<'static, Postgres>> {
        // A gateway that freezes inside a transaction must not keep other replicas from its rows.
        self.begin_with("BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = 5000")
            .await
    }

    async fn planning_afresh(&self) -> sqlx::Result<Transaction<'static, Postgres>> {
        self.begin_with("BEGIN READ ONLY; SET LOCAL plan_cache_mode = force_custom_plan; SET LOCAL jit = off").await
    }

    fn push_records(&self, query: &mut QueryBuilder<Postgres>, rows: &[&Encoded], existing: Existing) {
        let columns = || rows[0].cells.iter().map(|(column, _)| *column).chain(EXACT.map(|(_, exact)| exact));
        push_insert(query, columns(), clock!(Postgres), "txid_current()", database_id!(Postgres));
        query.push("jsonb_populate_recordset(NULL::invocations, ");
        query.push_bind(as_recordset(rows)).push("::jsonb)");
        push_update(query, &EXACT, existing);
    }

    /// As one statement, since a round trip costs as much as ten rows.
    async fn write_with_keys(
        &self,
        rows: &[&Encoded],
        existing: Existing,
        keys: Conditional<'_, Postgres>,
    ) -> sqlx::Result<bool> {
        let mut query = QueryBuilder::new("WITH written AS (");
        self.push_records(&mut query, rows, existing);
        query.push(" RETURNING 1), whole AS (SELECT count(*) = ").push_bind(rows.len() as i64);
        query.push(" AS is_whole FROM written), keyed AS (");
        keys(&mut query, "(SELECT is_whole FROM whole)");
        // The keys are written last. The others of a group must not wait long for one that another replica holds.
        query.push(") SELECT is_whole, set_config('lock_timeout', '100', TRUE) FROM whole");
        Ok(query.build_query_scalar::<bool>().fetch_all(self).await? == [true])
    }

    async fn next_and_pending_writes(&self) -> sqlx::Result<(i64, Vec<i64>)> {
        let sql =
            "SELECT txid_snapshot_xmax(now), ARRAY(SELECT txid_snapshot_xip(now)) FROM txid_current_snapshot() now";
        sqlx::query_as(sql).fetch_one(self).await
    }

    /// A restored row is older than the transaction of this server that happens to have its number.
    fn is_numbered_here(&self) -> &'static str {
        "age(xmin) <= age(CAST(CAST(write_number % 4294967296 AS text) AS xid))"
    }

    fn select_records(&self) -> QueryBuilder<Postgres> {
        QueryBuilder::new(format!(
            "SELECT {FIXED}, status, executed, cached, in_doubt, attempts, duration_ms, result_is_digest,
                    result_is_masked, logs, write_number, arguments_exact AS arguments, result_exact AS result,
                    repairs::text, normalized::text, extra::text, error::text, approval::text, resolution::text
             FROM invocations WHERE "
        ))
    }

    fn comparable_arguments(&self) -> String {
        "coalesce(normalized, arguments)".into()
    }

    fn readable(&self, json: &str) -> String {
        json.into()
    }

    fn push_field_is(&self, query: &mut QueryBuilder<Postgres>, column: &str, name: &str, text: &str) {
        query.push(column).push(" ->> ").push_bind(storable(name)).push(" = ").push_bind(storable(text));
    }
}

/// SQL for one more than the highest `write_number`. Its condition is the partial index's.
macro_rules! next_sqlite_write {
    () => {
        "coalesce((SELECT max(write_number) FROM invocations WHERE write_number IS NOT NULL), 0) + 1"
    };
}

impl Dialect for SqlitePool {
    type Database = Sqlite;

    fn started_ms(&self) -> &'static str {
        "CAST(unixepoch(started_at, 'subsec') * 1000 AS integer)"
    }

    fn push_table(&self, query: &mut QueryBuilder<Sqlite>, rows: &Value) {
        query.push("json_each(").push_bind(rows.to_string()).push(")");
    }

    /// Without statistics, it would pick any.
    fn no_index(&self) -> &'static str {
        " || ''"
    }

    async fn transaction(&self) -> sqlx::Result<Transaction<'static, Sqlite>> {
        self.begin_with("BEGIN IMMEDIATE").await
    }

    async fn planning_afresh(&self) -> sqlx::Result<Transaction<'static, Sqlite>> {
        self.begin().await
    }

    fn push_records(&self, query: &mut QueryBuilder<Sqlite>, rows: &[&Encoded], existing: Existing) {
        let columns = || rows[0].cells.iter().map(|(column, _)| *column);
        push_list(query.push("WITH sent ("), columns());
        query.push(") AS (VALUES ");
        for (number, row) in rows.iter().enumerate() {
            let mut cells = query.push(if number == 0 { "(" } else { "), (" }).separated(",");
            for (_, cell) in &row.cells {
                match cell {
                    Cell::Null => cells.push_bind(None::<bool>),
                    Cell::Flag(flag) => cells.push_bind(flag),
                    Cell::Integer(integer) => cells.push_bind(integer),
                    Cell::Real(real) => cells.push_bind(real),
                    Cell::Text(text) | Cell::Json(text) => cells.push_bind(text),
                };
            }
        }
        // Unbound rows are null. They keep the prepared statements few.
        let unbound = format!("), (?{}", ",?".repeat(rows[0].cells.len() - 1));
        query.push(unbound.repeat(rows.len().next_power_of_two() - rows.len())).push(")) ");
        // The clock keeps a number from coming round again after retention has deleted the newest record.
        let number = concat!("(SELECT max(", next_sqlite_write!(), ", 1000 * ", clock!(Sqlite), "))");
        push_insert(query, columns(), clock!(Sqlite), number, &database_id_since(IDENTITY.with(|it| it.mark)));
        push_update(query.push("sent WHERE id IS NOT NULL"), &[], existing);
    }

    async fn write_with_keys(
        &self,
        rows: &[&Encoded],
        existing: Existing,
        keys: Conditional<'_, Sqlite>,
    ) -> sqlx::Result<bool> {
        let (mut records, mut then) = (QueryBuilder::new(""), QueryBuilder::new(""));
        self.push_records(&mut records, rows, existing);
        keys(&mut then, "TRUE");
        let mut transaction = self.transaction().await?;
        let is_whole = records.build().execute(&mut *transaction).await?.rows_affected() == rows.len() as u64;
        if is_whole {
            then.build().execute(&mut *transaction).await?;
        }
        transaction.commit().await.map(|()| is_whole)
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

    fn push_field_is(&self, query: &mut QueryBuilder<Sqlite>, column: &str, name: &str, text: &str) {
        query.push(self.readable(column)).push(" -> ").push_bind(format!("$.{}", Value::from(name)));
        query.push(" IN (").push_bind(text.to_owned()).push(", ").push_bind(Value::from(text).to_string()).push(")");
    }
}

/// Up to and including `FROM`. The last three arguments are the engine's SQL for those values.
fn push_insert<'a, D: sqlx::Database>(
    query: &mut QueryBuilder<D>,
    columns: impl Iterator<Item = &'a str> + Clone,
    now: &str,
    write_number: &str,
    database_id: &str,
) {
    let others = columns.filter(|column| !["id", LEASE].contains(column));
    push_list(
        query.push(format_args!("INSERT INTO invocations (id, write_number, lease_ms, {LEASE}, ")),
        others.clone(),
    );
    // In any database but the one that was opened, the id is null, which fails the statement and costs no round trip.
    IDENTITY.with(|Identity { id, .. }| _ = query.push(format_args!(") SELECT CASE WHEN {database_id} = '{id}'")));
    push_list(query.push(format_args!(" THEN id END, {write_number}, {LEASE}, {LEASE} + {now}, ")), others);
    query.push(" FROM ");
}

/// `copies` pairs columns with those that hold a second form of them.
fn push_update<D: sqlx::Database>(query: &mut QueryBuilder<D>, copies: &[(&str, &str)], existing: Existing) {
    let (columns, condition) = match existing {
        Existing::Refused => return,
        Existing::Updated => (OUTCOME, "invocations.resolution IS NULL"),
        Existing::Redacted => {
            (CONTENT, "invocations.status = excluded.status AND invocations.in_doubt = excluded.in_doubt")
        }
    };
    let copies = copies.iter().filter(|(column, _)| columns.split(", ").any(|it| it == *column));
    let columns = columns.split(", ").chain(copies.map(|(_, copy)| *copy));
    // Those who follow the log get a record again with its outcome, but not when it is only masked.
    let columns = columns.chain((existing == Existing::Updated).then_some("write_number"));
    push_list(query.push(" ON CONFLICT (id) DO UPDATE SET "), columns.map(|it| format!("{it} = excluded.{it}")));
    query.push(" WHERE ").push(condition);
}

fn push_list<D: sqlx::Database>(query: &mut QueryBuilder<D>, items: impl Iterator<Item = impl std::fmt::Display>) {
    let mut list = query.separated(", ");
    items.for_each(|item| _ = list.push(item));
}
