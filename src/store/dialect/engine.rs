//! What a statement can ask of the engine that it runs on.

use sqlx::{QueryBuilder, Transaction};

use super::upsert::IfRecorded;
use crate::store::row::EncodedRecord;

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
