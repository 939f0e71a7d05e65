//! Converts a record to the cells of its row, and a row back to a record.

use std::borrow::Cow;

use chrono::{DateTime, Utc};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Map, Value};
use sqlx::{FromRow, Row as _, postgres::PgRow, sqlite::SqliteRow};

use super::{clock::time_of, record::Record, values::storable};
use crate::{
    envelope::{Code, Failure},
    json, result,
};

/// A longer result becomes an attachment, which keeps searches fast and can expire before its record.
const INLINE_RESULT_BYTES: usize = 64 * 1024;

/// The name of the attachment that holds a large result. No file has this name.
pub const WHOLE_RESULT: &str = "";

/// The field that holds the text of a damaged column, where an object is expected.
const UNREADABLE: &str = "unreadable";

/// The column for the end of a lease. Its cell holds the lease's length, to which the `INSERT` adds the database's
/// time.
pub const LEASE_COLUMN: &str = "lease_ends_ms";

/// Postgres's `jsonb` reorders keys and respells numbers, so each of these columns has a second one with the exact
/// text.
pub const EXACT_COLUMNS: [(&str, &str); 2] = [("arguments", "arguments_exact"), ("result", "result_exact")];

/// Content that is stored beside a record: a file that a script produced, or a large result.
pub struct Attachment {
    pub name: String,
    pub content: Vec<u8>,
}

/// A record, ready to write.
pub struct EncodedRecord {
    /// Each column's name and value. Every record has the same columns, in the same order.
    pub cells: Vec<(&'static str, Cell)>,
}

/// The value of one column. A column has the same variant in every record.
pub enum Cell {
    Flag(Option<bool>),
    Integer(Option<i64>),
    Real(Option<f64>),
    Time(DateTime<Utc>),
    Text(Option<String>),
    /// JSON text. A `RawValue` would not do, because it refuses an object key that serde_json reserves.
    Json(Option<String>),
}

impl Cell {
    pub fn flag(flag: bool) -> Self {
        Self::Flag(Some(flag))
    }

    pub fn text(text: Option<&str>) -> Self {
        Self::Text(text.map(storable))
    }

    fn json(value: Option<&impl Serialize>) -> Self {
        Self::Json(value.map(|value| serde_json::to_string(value).expect("a record's fields are JSON")))
    }

    fn value(value: &Value) -> Self {
        Self::json(Some(value).filter(|value| !value.is_null()))
    }

    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::Text(text) | Self::Json(text) => text.as_deref(),
            _ => None,
        }
    }

    fn bytes(&self) -> usize {
        self.as_str().map_or(0, str::len)
    }
}

impl EncodedRecord {
    /// Encodes the record. A large result is replaced by its digest, and is added to `attachments` unless it is a
    /// replay.
    pub fn new(record: &Record, attachments: &mut Vec<Attachment>) -> Self {
        let mut result = Cell::value(&record.result);
        let is_large = result.bytes() > INLINE_RESULT_BYTES;
        if is_large {
            let digest = result::digest(&record.result, record.replay_of.as_ref().unwrap_or(&record.id));
            if let (Cell::Json(Some(whole)), None) =
                (std::mem::replace(&mut result, Cell::json(Some(&digest))), &record.replay_of)
            {
                attachments.push(Attachment { name: WHOLE_RESULT.into(), content: whole.into() });
            }
        }
        let cells = vec![
            ("id", Cell::text(Some(&record.id))),
            ("started_at", Cell::Time(record.started_at)),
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
            ("executed", Cell::flag(record.executed)),
            ("cached", Cell::flag(record.cached)),
            ("in_doubt", Cell::flag(record.in_doubt)),
            ("replay_of", Cell::text(record.replay_of.as_deref())),
            ("attempts", Cell::Integer(Some(record.attempts.into()))),
            ("duration_ms", Cell::Real(record.duration_ms)),
            ("arguments", Cell::value(&record.arguments)),
            ("repairs", Cell::json(Some(&record.repairs).filter(|repairs| !repairs.is_empty()))),
            ("normalized", Cell::value(&record.normalized)),
            ("result", result),
            ("result_is_digest", Cell::flag(is_large || record.result_is_digest)),
            ("result_is_masked", Cell::flag(record.result_is_masked)),
            ("extra", Cell::json(record.extra.as_ref())),
            ("error", Cell::json(record.error.as_ref())),
            ("approval", Cell::json(record.approval.as_ref())),
            ("resolution", Cell::json(record.resolution.as_ref())),
            ("logs", Cell::text(record.logs.as_deref())),
            ("key_id", Cell::text(record.key_id.as_deref())),
            ("business_key_id", Cell::text(record.derived_key_id.as_deref())),
            ("possible_write", Cell::Flag(None)),
            (LEASE_COLUMN, Cell::Integer(None)),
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

/// The nearest value that `jsonb` takes: it refuses NUL, and numbers beyond the range of `numeric`.
pub fn searchable(json: &str) -> Cow<'_, str> {
    fn make_storable(value: Value) -> Value {
        match value {
            Value::String(text) => storable(&text).into(),
            Value::Number(number) if may_overflow(number.as_str()) => number.to_string().into(),
            Value::Array(items) => items.into_iter().map(make_storable).collect(),
            Value::Object(fields) => {
                fields.into_iter().map(|(key, value)| (storable(&key), make_storable(value))).collect()
            }
            other => other,
        }
    }
    if !json.contains("\\u0000") && !may_overflow(json) {
        return Cow::Borrowed(json);
    }
    Cow::Owned(make_storable(read_value(json)).to_string())
}

/// Whether the text has a thousand digits in a row, or an exponent of three digits, which `jsonb` would write out in
/// full.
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

/// A record as it was read.
pub struct DecodedRecord {
    pub record: Record,
    /// The total size of the columns that can be large.
    pub bytes: usize,
}

/// Each column is read by itself, and one that is damaged gets a default, so that one row never fails a page.
macro_rules! read_rows_of {
    ($engine:ty) => {
        impl FromRow<'_, $engine> for DecodedRecord {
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
                    error: text("error").map(|stored| read_failure(stored).with_stored_flags()),
                    approval: parse(text("approval")).unwrap_or_default(),
                    resolution: parse(text("resolution")).unwrap_or_default(),
                    logs: owned("logs"),
                    key_id: owned("key_id"),
                    derived_key_id: owned("business_key_id"),
                };
                let large = ["arguments", "repairs", "normalized", "result", "extra", "error", "logs"];
                Ok(Self { record, bytes: large.into_iter().filter_map(text).map(str::len).sum() })
            }
        }
    };
}
read_rows_of!(PgRow);
read_rows_of!(SqliteRow);

/// Parses stored JSON. What cannot be read is given as text, so that one damaged row fails no page and loses nothing.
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

/// Parses a column that holds one of the gateway's own types. A null column gives the default.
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
