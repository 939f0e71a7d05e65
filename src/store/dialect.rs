//! The few statements that differ between Postgres and SQLite.

use std::sync::LazyLock;

use serde_json::Value;
use sqlx::{PgPool, Postgres, QueryBuilder, Sqlite, SqlitePool, Transaction};

use super::storable;

/// Columns that are known when a call starts.
const FIXED: &str = "id, started_at, skill, version, revision, caller, project, on_behalf_of, conversation_id, \
                     parent_id, request_id, replica, idempotency_key, reason, replay_of, key_id, business_key_id";

/// Columns that a later write of the same record replaces.
const OUTCOME: &str = "status, executed, cached, in_doubt, attempts, duration_ms, result, result_is_digest, extra, error, approval, resolution, logs";

pub trait Dialect {
    type Database: sqlx::Database;
    /// A record's start, in Unix milliseconds.
    fn started_ms(&self) -> &'static str;

    /// A table of the texts in the JSON array that is bound between the two halves, in a column `value`.
    fn each_text(&self) -> [&'static str; 2];

    /// After a column, it keeps the planner from an index that is known to be the worse one.
    fn no_index(&self) -> &'static str;

    async fn transaction(&self) -> sqlx::Result<Transaction<'static, Self::Database>>;

    /// For a group of calls: it soon gives up on a row that another replica holds, and finds rows by their keys.
    async fn impatient_transaction(&self) -> sqlx::Result<Transaction<'static, Self::Database>> {
        self.transaction().await
    }

    /// For a search, whose best plan depends on its values, such as how rare a skill is. It only reads.
    async fn planning_afresh(&self) -> sqlx::Result<Transaction<'static, Self::Database>>;

    /// Inserts the rows of the JSON array `$1`. A record that exists gets the new outcome, unless it was resolved.
    fn write_records(&self) -> &'static str;

    /// Up to and including `WHERE`.
    fn select_records(&self) -> QueryBuilder<Self::Database>;

    /// A record's normalized arguments, equal whatever the order of their names.
    fn comparable_arguments(&self) -> &'static str;

    /// A condition: the field `name` of the JSON `column` is `text`, be it a string, a number or a boolean.
    fn push_field_is(&self, query: &mut QueryBuilder<Self::Database>, column: &str, name: &str, text: &str);
}

impl Dialect for PgPool {
    type Database = Postgres;

    fn started_ms(&self) -> &'static str {
        "CAST(date_part('epoch', started_at) * 1000 AS bigint)"
    }

    fn each_text(&self) -> [&'static str; 2] {
        ["jsonb_array_elements_text(CAST(", " AS jsonb))"]
    }

    fn no_index(&self) -> &'static str {
        ""
    }

    async fn transaction(&self) -> sqlx::Result<Transaction<'static, Postgres>> {
        // A gateway that freezes inside a transaction must not keep other replicas from its rows.
        self.begin_with("BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = 5000")
            .await
    }

    async fn impatient_transaction(&self) -> sqlx::Result<Transaction<'static, Postgres>> {
        // A plan that was cached while a table was small would otherwise go on reading all of it.
        let begin = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = 5000;
            SET LOCAL lock_timeout = 100; SET LOCAL jit = off;
            SET LOCAL enable_seqscan = off; SET LOCAL enable_hashjoin = off; SET LOCAL enable_mergejoin = off";
        self.begin_with(begin).await
    }

    async fn planning_afresh(&self) -> sqlx::Result<Transaction<'static, Postgres>> {
        self.begin_with("BEGIN READ ONLY; SET LOCAL plan_cache_mode = force_custom_plan; SET LOCAL jit = off").await
    }

    fn write_records(&self) -> &'static str {
        static SQL: LazyLock<String> = LazyLock::new(|| {
            let update = update(&format!("{OUTCOME}, result_exact"));
            format!(
                "INSERT INTO invocations SELECT * FROM jsonb_populate_recordset(NULL::invocations, $1::jsonb) {update}"
            )
        });
        &SQL
    }

    fn select_records(&self) -> QueryBuilder<Postgres> {
        QueryBuilder::new(format!(
            "SELECT {FIXED}, status, executed, cached, in_doubt, attempts, duration_ms, result_is_digest, logs,
                    arguments_exact AS arguments, result_exact AS result,
                    repairs::text, normalized::text, extra::text, error::text, approval::text, resolution::text
             FROM invocations WHERE "
        ))
    }

    fn comparable_arguments(&self) -> &'static str {
        "coalesce(normalized, arguments)"
    }

    fn push_field_is(&self, query: &mut QueryBuilder<Postgres>, column: &str, name: &str, text: &str) {
        query.push(column).push(" ->> ").push_bind(storable(name)).push(" = ").push_bind(storable(text));
    }
}

impl Dialect for SqlitePool {
    type Database = Sqlite;

    fn started_ms(&self) -> &'static str {
        "CAST(unixepoch(started_at, 'subsec') * 1000 AS integer)"
    }

    fn each_text(&self) -> [&'static str; 2] {
        ["json_each(", ")"]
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

    fn write_records(&self) -> &'static str {
        static SQL: LazyLock<String> = LazyLock::new(|| {
            let columns = format!("{FIXED}, arguments, repairs, normalized, {OUTCOME}");
            let values = each(&columns, |column| format!("value ->> '$.{column}'"));
            format!(
                "INSERT INTO invocations ({columns}) SELECT {values} FROM jsonb_each($1) WHERE TRUE {}",
                update(OUTCOME)
            )
        });
        &SQL
    }

    fn select_records(&self) -> QueryBuilder<Sqlite> {
        QueryBuilder::new("SELECT * FROM invocations WHERE ")
    }

    fn comparable_arguments(&self) -> &'static str {
        "(SELECT json_group_array(json_array(key, value) ORDER BY key) FROM json_each(coalesce(normalized, arguments)))"
    }

    fn push_field_is(&self, query: &mut QueryBuilder<Sqlite>, column: &str, name: &str, text: &str) {
        query.push(column).push(" -> ").push_bind(format!("$.{}", Value::from(name)));
        query.push(" IN (").push_bind(text.to_owned()).push(", ").push_bind(Value::from(text).to_string()).push(")");
    }
}

fn update(columns: &str) -> String {
    let assignments = each(columns, |column| format!("{column} = excluded.{column}"));
    format!("ON CONFLICT (id) DO UPDATE SET {assignments} WHERE invocations.resolution IS NULL")
}

fn each(columns: &str, sql: impl Fn(&str) -> String) -> String {
    columns.split(", ").map(sql).collect::<Vec<_>>().join(", ")
}
