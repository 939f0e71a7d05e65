//! Reads both databases' schemas, and works out what to copy where. No table is listed here, so a new migration needs no
//! change to the copy.

use anyhow::{Context, Result};

use super::{
    database::{Database, Engine, quote, with_connection},
    value::Kind,
    write_numbers,
};
use crate::store::row::EXACT_COLUMNS;

/// Each database keeps its own list of applied migrations.
pub const MIGRATIONS_TABLE: &str = "_sqlx_migrations";

pub struct CopyPlan {
    /// A table comes after those that it refers to.
    pub tables: Vec<TablePlan>,
    /// The source's tables and columns that the gateway's schema lacks, which someone else has added.
    pub left_behind: Vec<String>,
}

pub struct TablePlan {
    pub name: String,
    pub columns: Vec<ColumnPlan>,
}

pub struct ColumnPlan {
    pub from: Column,
    pub to: Column,
    /// Whether the column only serves searches, because another has the exact text.
    pub has_exact_twin: bool,
}

pub struct Column {
    pub name: String,
    pub kind: Kind,
    /// The SQL that reads it.
    pub selected: String,
}

/// A column's name and its declared type.
type DeclaredColumn = (String, String);

impl CopyPlan {
    /// Both databases must have had all the migrations.
    pub async fn new(source: &mut Database, target: &mut Database) -> Result<Self> {
        let (in_source, in_target) = (source.table_names().await?, parents_first(target).await?);
        let mut left_behind = Vec::from_iter(in_source.iter().filter(|name| !in_target.contains(name)).cloned());
        let mut tables = Vec::new();
        for name in in_target.into_iter().filter(|name| name != MIGRATIONS_TABLE && in_source.contains(name)) {
            let (from, to) = (declared_columns(source, &name).await?, declared_columns(target, &name).await?);
            let mut columns = Vec::new();
            for column in &to {
                let Some(origin) = origin_of(&column.0, &from, &to) else { continue };
                let mut origin = typed(source, &name, origin)?;
                if origin.name == "write_number" {
                    origin.selected = write_numbers::select(source, target, &name);
                }
                columns.push(ColumnPlan {
                    from: origin,
                    to: typed(target, &name, column)?,
                    has_exact_twin: exact_twin(&column.0, &to).is_some(),
                });
            }
            let is_read =
                |name: &String| columns.iter().any(|column| [&column.from.name, &column.to.name].contains(&name));
            left_behind
                .extend(from.iter().filter(|(it, _)| !is_read(it)).map(|(column, _)| format!("{name}.{column}")));
            tables.push(TablePlan { name, columns });
        }
        Ok(Self { tables, left_behind })
    }
}

/// The source's column that fills the target's column `name`. Where Postgres has a column of `jsonb` and a twin with
/// the exact text, SQLite has one column with the exact text.
fn origin_of<'a>(name: &str, from: &'a [DeclaredColumn], to: &[DeclaredColumn]) -> Option<&'a DeclaredColumn> {
    let exact = exact_twin(name, from).filter(|_| exact_twin(name, to).is_none());
    let searched = || find(from, EXACT_COLUMNS.iter().find(|(_, exact)| *exact == name)?.0);
    exact.or_else(|| find(from, name)).or_else(searched)
}

fn exact_twin<'a>(name: &str, columns: &'a [DeclaredColumn]) -> Option<&'a DeclaredColumn> {
    find(columns, EXACT_COLUMNS.iter().find(|(searched, _)| *searched == name)?.1)
}

fn find<'a>(columns: &'a [DeclaredColumn], name: &str) -> Option<&'a DeclaredColumn> {
    columns.iter().find(|(it, _)| it == name)
}

fn typed(database: &Database, table: &str, (name, declared): &DeclaredColumn) -> Result<Column> {
    let kind = match &*declared.to_lowercase() {
        "boolean" => Some(Kind::Flag),
        "integer" if database.is_postgres() => Some(Kind::ShortInteger),
        "integer" | "bigint" => Some(Kind::Integer),
        "real" if !database.is_postgres() => Some(Kind::Real),
        "double precision" => Some(Kind::Real),
        "timestamp with time zone" => Some(Kind::Time),
        "text" => Some(Kind::Text),
        "jsonb" => Some(Kind::Json),
        "bytea" | "blob" => Some(Kind::Bytes),
        _ => None,
    };
    let kind = kind.with_context(|| format!("`{table}.{name}` has the type {declared}, which cannot be copied"))?;
    let selected = if kind == Kind::Json { format!("CAST({} AS text)", quote(name)) } else { quote(name) };
    Ok(Column { name: name.clone(), kind, selected })
}

async fn declared_columns(database: &mut Database, table: &str) -> Result<Vec<DeclaredColumn>> {
    let sql = match database.engine {
        Engine::Postgres(_) => {
            "SELECT CAST(attname AS text), format_type(atttypid, NULL) FROM pg_attribute
             WHERE attrelid = to_regclass(quote_ident($1)) AND attnum > 0 AND NOT attisdropped AND attgenerated = ''
             ORDER BY attnum"
        }
        Engine::Sqlite(_) => "SELECT name, type FROM pragma_table_info($1) ORDER BY cid",
    };
    Ok(with_connection!(database, |connection| sqlx::query_as(sql).bind(table).fetch_all(connection).await)?)
}

/// The tables, each after those that its foreign keys refer to.
async fn parents_first(database: &mut Database) -> Result<Vec<String>> {
    let sql = match database.engine {
        Engine::Postgres(_) => {
            "SELECT CAST(child.relname AS text), CAST(parent.relname AS text) FROM pg_constraint
             JOIN pg_class child ON child.oid = conrelid JOIN pg_class parent ON parent.oid = confrelid WHERE contype = 'f'"
        }
        Engine::Sqlite(_) => "SELECT t.name, k.\"table\" FROM sqlite_schema t, pragma_foreign_key_list(t.name) k",
    };
    let references: Vec<(String, String)> =
        with_connection!(database, |connection| sqlx::query_as(sql).fetch_all(connection).await)?;
    let (mut waiting, mut ordered) = (database.table_names().await?, Vec::new());
    while !waiting.is_empty() {
        let waits = |table| {
            references.iter().any(|(child, parent)| child == table && parent != table && waiting.contains(parent))
        };
        let next = waiting.iter().position(|table| !waits(table)).context("its foreign keys form a cycle")?;
        ordered.push(waiting.remove(next));
    }
    Ok(ordered)
}
