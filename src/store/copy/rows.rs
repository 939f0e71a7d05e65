//! Streams a table's rows out of either engine, and writes batches of rows into either.

use anyhow::Result;
use chrono::{DateTime, Utc};
use futures_util::{StreamExt, stream::BoxStream};
use sqlx::{
    AssertSqlSafe, PgConnection, QueryBuilder, Row, SqliteConnection, TypeInfo, ValueRef, postgres::PgRow,
    sqlite::SqliteRow,
};

use super::{
    database::{Database, Engine, quote},
    schema::Column,
    value::{Kind, Value},
};
use crate::store::row::read_value;

/// SQLite's limit on a statement's parameters is far above this many rows of the widest table.
const ROWS_PER_INSERT: usize = 64;
/// Postgres counts its times from the year 2000.
const POSTGRES_EPOCH_MICROS: i64 = 946_684_800_000_000;
/// The signature, the flags and the empty extension of the binary format of `COPY`, and the word that ends it.
const COPY_HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";
const COPY_TRAILER: [u8; 2] = (-1i16).to_be_bytes();
const JSONB_VERSION: u8 = 1;

pub fn read<'a>(
    database: &'a mut Database,
    table: &str,
    columns: &'a [&Column],
) -> BoxStream<'a, sqlx::Result<Vec<Value>>> {
    let selected = Vec::from_iter(columns.iter().map(|column| &*column.selected));
    let sql = AssertSqlSafe(format!("SELECT {} FROM {}", selected.join(", "), quote(table)));
    match &mut database.engine {
        Engine::Postgres(connection) => {
            let decode =
                |row: PgRow| columns.iter().enumerate().map(|(at, it)| from_postgres(&row, at, it.kind)).collect();
            sqlx::query(sql).fetch(connection).map(move |row| decode(row?)).boxed()
        }
        Engine::Sqlite(connection) => {
            let decode = |row: SqliteRow| (0..row.len()).map(|at| from_sqlite(&row, at)).collect();
            sqlx::query(sql).fetch(connection).map(move |row| decode(row?)).boxed()
        }
    }
}

fn from_postgres(row: &PgRow, at: usize, kind: Kind) -> sqlx::Result<Value> {
    if row.try_get_raw(at)?.is_null() {
        return Ok(Value::Null);
    }
    Ok(match kind {
        Kind::Flag => Value::Integer(row.try_get::<bool, _>(at)?.into()),
        Kind::ShortInteger => Value::Integer(row.try_get::<i32, _>(at)?.into()),
        Kind::Integer => Value::Integer(row.try_get(at)?),
        Kind::Real => Value::Real(row.try_get(at)?),
        Kind::Time => Value::Time(row.try_get::<DateTime<Utc>, _>(at)?),
        Kind::Text => Value::Text(row.try_get(at)?),
        Kind::Json => Value::Json(read_value(row.try_get(at)?)),
        Kind::Bytes => Value::Bytes(row.try_get(at)?),
    })
}

/// SQLite's types belong to values and not to columns. Text that is not UTF-8 is read as bytes.
fn from_sqlite(row: &SqliteRow, at: usize) -> sqlx::Result<Value> {
    let raw = row.try_get_raw(at)?;
    if raw.is_null() {
        return Ok(Value::Null);
    }
    Ok(match raw.type_info().name() {
        "INTEGER" => Value::Integer(row.try_get_unchecked(at)?),
        "REAL" => Value::Real(row.try_get_unchecked(at)?),
        "BLOB" => Value::Bytes(row.try_get_unchecked(at)?),
        _ => String::from_utf8(row.try_get_unchecked(at)?).map_or_else(|it| Value::Bytes(it.into_bytes()), Value::Text),
    })
}

/// Each value must have been converted to its column's kind.
pub async fn write(database: &mut Database, table: &str, columns: &[&Column], rows: Vec<Vec<Value>>) -> Result<()> {
    let names = Vec::from_iter(columns.iter().map(|column| quote(&column.name)));
    let into = format!("{} ({})", quote(table), names.join(", "));
    match &mut database.engine {
        Engine::Postgres(connection) => copy_into_postgres(connection, &into, columns, rows).await,
        Engine::Sqlite(connection) => insert_into_sqlite(connection, &into, rows).await,
    }
}

async fn copy_into_postgres(
    connection: &mut PgConnection,
    into: &str,
    columns: &[&Column],
    rows: Vec<Vec<Value>>,
) -> Result<()> {
    let mut data = COPY_HEADER.to_vec();
    for row in rows {
        data.extend_from_slice(&i16::try_from(row.len())?.to_be_bytes());
        for (value, column) in row.into_iter().zip(columns) {
            let mut push_field = |parts: &[&[u8]]| {
                let length = i32::try_from(parts.iter().map(|part| part.len()).sum::<usize>())?;
                data.extend_from_slice(&length.to_be_bytes());
                parts.iter().for_each(|part| data.extend_from_slice(part));
                anyhow::Ok(())
            };
            match value {
                Value::Null => data.extend_from_slice(&(-1i32).to_be_bytes()),
                Value::Integer(flag) if column.kind == Kind::Flag => push_field(&[&[u8::try_from(flag)?]])?,
                Value::Integer(short) if column.kind == Kind::ShortInteger => {
                    push_field(&[&i32::try_from(short)?.to_be_bytes()])?
                }
                Value::Integer(integer) => push_field(&[&integer.to_be_bytes()])?,
                Value::Real(real) => push_field(&[&real.to_be_bytes()])?,
                Value::Time(time) => push_field(&[&(time.timestamp_micros() - POSTGRES_EPOCH_MICROS).to_be_bytes()])?,
                Value::Text(text) => push_field(&[text.as_bytes()])?,
                Value::Json(json) => push_field(&[&[JSONB_VERSION], json.json().as_bytes()])?,
                Value::Bytes(bytes) => push_field(&[&bytes])?,
            }
        }
    }
    data.extend_from_slice(&COPY_TRAILER);
    let mut copy = connection.copy_in_raw(&format!("COPY {into} FROM STDIN (FORMAT binary)")).await?;
    // The connection copies what it sends, so a large row goes in pieces.
    for piece in data.chunks(1 << 20) {
        copy.send(piece).await?;
    }
    copy.finish().await?;
    Ok(())
}

async fn insert_into_sqlite(connection: &mut SqliteConnection, into: &str, rows: Vec<Vec<Value>>) -> Result<()> {
    let mut rows = rows.into_iter();
    while rows.len() > 0 {
        // Two sizes of statement serve every batch, so few have to be prepared.
        let count = if rows.len() >= ROWS_PER_INSERT { ROWS_PER_INSERT } else { 1 };
        let mut insert = QueryBuilder::new(format!("INSERT INTO {into} "));
        insert.push_values(rows.by_ref().take(count), |mut cells, row| {
            for value in row {
                match value {
                    Value::Null => cells.push_bind(None::<i64>),
                    Value::Integer(integer) => cells.push_bind(integer),
                    Value::Real(real) => cells.push_bind(real),
                    Value::Text(text) => cells.push_bind(text),
                    Value::Bytes(bytes) => cells.push_bind(bytes),
                    Value::Time(_) | Value::Json(_) => unreachable!("SQLite has no column of that kind"),
                };
            }
        });
        insert.build().execute(&mut *connection).await?;
    }
    Ok(())
}
