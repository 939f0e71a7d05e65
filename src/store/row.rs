//! Records to and from rows.

use std::{
    borrow::Cow,
    io::{self, Write},
};

use chrono::SecondsFormat;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Map, Value};
use sqlx::{FromRow, Row as _, postgres::PgRow, sqlite::SqliteRow};

use super::{Record, record::time_of, storable};
use crate::{
    envelope::{Code, Failure},
    json, result,
};

/// A longer result becomes an attachment, which keeps searches fast and can expire before its record.
const INLINE_RESULT_BYTES: usize = 64 * 1024;

/// The attachment that holds a large result. No file has this name.
pub const WHOLE_RESULT: &str = "";

/// The field that holds the text of a damaged column, where an object is expected.
const UNREADABLE: &str = "unreadable";

/// It is encoded as a length, and the database adds its own clock.
pub const LEASE: &str = "lease_ends_ms";

/// On Postgres, the `jsonb` columns whose text is kept too.
pub const EXACT: [(&str, &str); 2] = [("arguments", "arguments_exact"), ("result", "result_exact")];

pub struct Attachment {
    pub name: String,
    pub content: Vec<u8>,
}

/// A record, ready to write.
pub struct Encoded {
    /// Every row has the same columns, in the same order.
    pub cells: Vec<(&'static str, Cell)>,
}

pub enum Cell {
    Null,
    Flag(bool),
    Integer(i64),
    Real(f64),
    Text(String),
    /// JSON text. It is no `RawValue`, which refuses a key that serde_json reserves.
    Json(String),
}

impl Cell {
    pub fn text(text: Option<&str>) -> Self {
        text.map_or(Self::Null, |text| Self::Text(storable(text)))
    }

    fn json(value: Option<&impl Serialize>) -> Self {
        value.map_or(Self::Null, |value| Self::Json(serde_json::to_string(value).expect("a record's fields are JSON")))
    }

    fn value(value: &Value) -> Self {
        Self::json(Some(value).filter(|value| !value.is_null()))
    }

    fn bytes(&self) -> usize {
        match self {
            Self::Text(text) | Self::Json(text) => text.len(),
            _ => 0,
        }
    }
}

impl Encoded {
    /// A large result joins the attachments.
    pub fn new(record: &Record, attachments: &mut Vec<Attachment>) -> Self {
        let mut result = Cell::value(&record.result);
        let is_large = result.bytes() > INLINE_RESULT_BYTES;
        if is_large {
            let digest = result::digest(&record.result, record.replay_of.as_ref().unwrap_or(&record.id));
            if let (Cell::Json(whole), None) =
                (std::mem::replace(&mut result, Cell::json(Some(&digest))), &record.replay_of)
            {
                attachments.push(Attachment { name: WHOLE_RESULT.into(), content: whole.into() });
            }
        }
        let cells = vec![
            ("id", Cell::text(Some(&record.id))),
            ("started_at", Cell::Text(record.started_at.to_rfc3339_opts(SecondsFormat::Millis, true))),
            ("skill", Cell::text(record.skill.as_deref())),
            ("version", Cell::text(record.version.as_deref())),
            ("revision", Cell::text(record.revision.as_deref())),
            ("caller", Cell::text(Some(&record.caller))),
            ("project", Cell::text(Some(&record.project))),
            ("on_behalf_of", Cell::text(record.on_behalf_of.as_deref())),
            ("conversation_id", Cell::text(record.conversation_id.as_deref())),
            ("parent_id", Cell::text(record.parent_id.as_deref())),
            ("request_id", Cell::text(record.request_id.as_deref())),
            ("replica", Cell::text(Some(&record.replica))),
            ("idempotency_key", Cell::text(record.idempotency_key.as_deref())),
            ("forwarded_key", Cell::text(record.forwarded_key.as_deref())),
            ("reason", Cell::text(record.reason.as_deref())),
            ("status", Cell::text(Some(&record.status))),
            ("executed", Cell::Flag(record.executed)),
            ("cached", Cell::Flag(record.cached)),
            ("in_doubt", Cell::Flag(record.in_doubt)),
            ("replay_of", Cell::text(record.replay_of.as_deref())),
            ("attempts", Cell::Integer(record.attempts.into())),
            ("duration_ms", record.duration_ms.map_or(Cell::Null, Cell::Real)),
            ("arguments", Cell::value(&record.arguments)),
            ("repairs", Cell::json(Some(&record.repairs).filter(|repairs| !repairs.is_empty()))),
            ("normalized", Cell::value(&record.normalized)),
            ("result", result),
            ("result_is_digest", Cell::Flag(is_large || record.result_is_digest)),
            ("result_is_masked", Cell::Flag(record.result_is_masked)),
            ("extra", Cell::json(record.extra.as_ref())),
            ("error", Cell::json(record.error.as_ref())),
            ("approval", Cell::json(record.approval.as_ref())),
            ("resolution", Cell::json(record.resolution.as_ref())),
            ("logs", Cell::text(record.logs.as_deref())),
            ("key_id", Cell::text(record.key_id.as_deref())),
            ("business_key_id", Cell::text(record.derived_key_id.as_deref())),
            ("possible_write", Cell::Null),
            (LEASE, Cell::Null),
        ];
        Self { cells }
    }

    pub fn set(&mut self, column: &str, cell: Cell) {
        self.cells.iter_mut().find(|(name, _)| *name == column).expect("it is a column").1 = cell;
    }

    pub fn bytes(&self) -> usize {
        self.cells.iter().map(|(_, cell)| cell.bytes()).sum()
    }
}

/// As Postgres reads rows: a list of objects, with `jsonb` where it can be searched and the exact text beside it.
pub fn as_recordset(rows: &[&Encoded]) -> String {
    let mut list = Vec::with_capacity(rows.iter().map(|row| 2 * row.bytes() + 1024).sum());
    write_recordset(&mut list, rows).expect("memory takes every row");
    String::from_utf8(list).expect("JSON is UTF-8")
}

fn write_recordset(out: &mut Vec<u8>, rows: &[&Encoded]) -> io::Result<()> {
    out.push(b'[');
    for (number, row) in rows.iter().enumerate() {
        out.extend((number > 0).then_some(b','));
        let filled = row.cells.iter().filter(|(_, cell)| !matches!(cell, Cell::Null));
        for (position, (column, cell)) in filled.enumerate() {
            write!(out, "{}\"{column}\":", if position == 0 { '{' } else { ',' })?;
            match cell {
                Cell::Null => {}
                Cell::Flag(flag) => serde_json::to_writer(&mut *out, flag)?,
                Cell::Integer(integer) => serde_json::to_writer(&mut *out, integer)?,
                Cell::Real(real) => serde_json::to_writer(&mut *out, real)?,
                Cell::Text(text) => serde_json::to_writer(&mut *out, text)?,
                Cell::Json(json) => {
                    out.extend_from_slice(searchable(json).as_bytes());
                    if let Some((_, exact)) = EXACT.iter().find(|(searched, _)| searched == column) {
                        write!(out, ",\"{exact}\":")?;
                        serde_json::to_writer(&mut *out, json)?;
                    }
                }
            }
        }
        out.push(b'}');
    }
    out.write_all(b"]")
}

/// The nearest value that `jsonb` takes: it refuses NUL, and numbers beyond the range of `numeric`.
fn searchable(json: &str) -> Cow<'_, str> {
    fn mend(value: Value) -> Value {
        match value {
            Value::String(text) => storable(&text).into(),
            Value::Number(number) if may_overflow(number.as_str()) => number.to_string().into(),
            Value::Array(items) => items.into_iter().map(mend).collect(),
            Value::Object(fields) => fields.into_iter().map(|(key, value)| (storable(&key), mend(value))).collect(),
            other => other,
        }
    }
    if !json.contains("\\u0000") && !may_overflow(json) {
        return Cow::Borrowed(json);
    }
    Cow::Owned(mend(read_value(json)).to_string())
}

/// Whether the text has a thousand digits in a row, or an exponent of three, which `jsonb` would write out in full.
fn may_overflow(text: &str) -> bool {
    let (mut digits, mut in_exponent) = (0, false);
    text.bytes().any(|byte| {
        match byte {
            b'0'..=b'9' => digits += 1,
            b'+' | b'-' if digits == 0 => {}
            _ => (digits, in_exponent) = (0, byte.eq_ignore_ascii_case(&b'e')),
        }
        digits >= if in_exponent { 3 } else { 1000 }
    })
}

/// A record as it was read, with the bytes of the columns that can be large.
pub struct Row {
    pub record: Record,
    pub weight: usize,
}

/// Each column is read by itself, and one that is damaged gets a default, so that one row never fails a page.
macro_rules! read_rows_of {
    ($engine:ty) => {
        impl FromRow<'_, $engine> for Row {
            fn from_row(row: &$engine) -> sqlx::Result<Self> {
                let id: String = row.try_get("id")?;
                let text = |column: &str| row.try_get::<Option<&str>, _>(column).ok().flatten();
                let owned = |column: &str| text(column).map(String::from);
                let value = |column: &str| text(column).map(read_value).unwrap_or_default();
                let flag = |column: &str| row.try_get::<bool, _>(column).unwrap_or_default();
                let record = Record {
                    started_at: row.try_get("started_at").unwrap_or_else(|_| time_of(id.parse().unwrap_or_default())),
                    id,
                    skill: owned("skill"),
                    version: owned("version"),
                    revision: owned("revision"),
                    caller: owned("caller").unwrap_or_default(),
                    project: owned("project").unwrap_or_default(),
                    on_behalf_of: owned("on_behalf_of"),
                    conversation_id: owned("conversation_id"),
                    parent_id: owned("parent_id"),
                    request_id: owned("request_id"),
                    replica: owned("replica").unwrap_or_default(),
                    idempotency_key: owned("idempotency_key"),
                    forwarded_key: owned("forwarded_key"),
                    reason: owned("reason"),
                    status: owned("status").unwrap_or_default(),
                    executed: flag("executed"),
                    cached: flag("cached"),
                    in_doubt: flag("in_doubt"),
                    replay_of: owned("replay_of"),
                    attempts: row.try_get::<i64, _>("attempts").ok().and_then(|it| it.try_into().ok()).unwrap_or(0),
                    duration_ms: row.try_get("duration_ms").unwrap_or_default(),
                    arguments: value("arguments"),
                    repairs: parse(text("repairs")).unwrap_or_default(),
                    normalized: value("normalized"),
                    result: value("result"),
                    result_is_digest: flag("result_is_digest"),
                    result_is_masked: flag("result_is_masked"),
                    extra: text("extra").map(read_extra),
                    error: text("error").map(read_failure),
                    approval: parse(text("approval")).unwrap_or_default(),
                    resolution: parse(text("resolution")).unwrap_or_default(),
                    logs: owned("logs"),
                    key_id: owned("key_id"),
                    derived_key_id: owned("business_key_id"),
                };
                let large = ["arguments", "repairs", "normalized", "result", "extra", "error", "logs"];
                Ok(Self { record, weight: large.into_iter().filter_map(text).map(str::len).sum() })
            }
        }
    };
}
read_rows_of!(PgRow);
read_rows_of!(SqliteRow);

/// JSON that cannot be read is given as its text, so that one damaged row fails no page and loses nothing.
pub fn read_value(stored: &str) -> Value {
    json::parse(stored.as_bytes(), json::MAX_NESTING).unwrap_or_else(|_| stored.into())
}

fn read_extra(stored: &str) -> Map<String, Value> {
    match read_value(stored) {
        Value::Object(fields) => fields,
        other => Map::from_iter([(UNREADABLE.into(), other)]),
    }
}

fn read_failure(stored: &str) -> Failure {
    json::parse_into(stored.as_bytes(), json::MAX_NESTING).unwrap_or_else(|_| {
        Failure::new(Code::InternalError, "The stored error cannot be read.").with(UNREADABLE, stored)
    })
}

/// For columns that hold only the gateway's own types.
pub fn parse<T: DeserializeOwned + Default>(json: Option<impl AsRef<[u8]>>) -> sqlx::Result<T> {
    let parsed = json.map_or_else(|| Ok(T::default()), |json| serde_json::from_slice(json.as_ref()));
    parsed.map_err(|error| sqlx::Error::Decode(error.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn searchable_copies_change_only_what_jsonb_refuses() {
        let check = |json: &str, expected: &str| {
            assert_eq!(searchable(json), expected);
        };
        check(r#"{"a\u0000":"b\u0000😀"}"#, "{\"a\u{FFFD}\":\"b\u{FFFD}😀\"}");
        check(r#"["\\u0000",18446744073709551617,1.50]"#, r#"["\\u0000",18446744073709551617,1.50]"#);
        check(r#"[1e+999999,-2e-400000,"e1234"]"#, r#"["1e+999999","-2e-400000","e1234"]"#);
    }
}
