//! The statements in SQLite's own SQL.

use chrono::SecondsFormat;
use serde_json::Value;
use sqlx::{QueryBuilder, Sqlite, SqlitePool, Transaction};

use super::{
    engine::Dialect,
    upsert::{IfRecorded, push_insert, push_list, push_update},
};
use crate::store::{
    DATABASE_IDENTITY,
    row::{Cell, EncodedRecord},
    sqlite_files::database_id_since,
};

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
