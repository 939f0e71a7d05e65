//! Records to and from rows.

use std::borrow::Cow;

use chrono::{DateTime, SecondsFormat, Utc};
use serde::{Serialize, Serializer, de::DeserializeOwned, ser::SerializeMap};
use serde_json::{Map, Value, value::RawValue};

use super::{Record, storable};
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

#[derive(Serialize)]
#[serde(untagged)]
pub enum Cell {
    Null,
    Flag(bool),
    Integer(i64),
    Real(f64),
    Text(String),
    Json(Box<RawValue>),
}

impl Cell {
    pub fn text(text: Option<&str>) -> Self {
        text.map_or(Self::Null, |text| Self::Text(storable(text)))
    }

    fn json(value: Option<&impl Serialize>) -> Self {
        value.map_or(Self::Null, |value| Self::Json(raw(value)))
    }

    fn value(value: &Value) -> Self {
        Self::json(Some(value).filter(|value| !value.is_null()))
    }

    fn bytes(&self) -> usize {
        match self {
            Self::Text(text) => text.len(),
            Self::Json(json) => json.get().len(),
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
                attachments.push(Attachment {
                    name: WHOLE_RESULT.into(),
                    content: Box::<str>::from(whole).into_boxed_bytes().into(),
                });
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

/// As Postgres reads it: an object, with `jsonb` where it can be searched and with the exact text beside it.
impl Serialize for Encoded {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut object = serializer.serialize_map(None)?;
        for (column, cell) in &self.cells {
            match cell {
                Cell::Null => {}
                Cell::Json(json) => {
                    object.serialize_entry(column, &searchable(json))?;
                    if let Some((_, exact)) = EXACT.iter().find(|(searched, _)| searched == column) {
                        object.serialize_entry(exact, json.get())?;
                    }
                }
                plain => object.serialize_entry(column, plain)?,
            }
        }
        object.end()
    }
}

fn raw(value: &impl Serialize) -> Box<RawValue> {
    serde_json::value::to_raw_value(value).expect("a record's fields are JSON")
}

/// The nearest value that `jsonb` takes: it refuses NUL, and numbers beyond the range of `numeric`.
fn searchable(json: &RawValue) -> Cow<'_, RawValue> {
    fn mend(value: Value) -> Value {
        match value {
            Value::String(text) => storable(&text).into(),
            Value::Number(number) if may_overflow(number.as_str()) => number.to_string().into(),
            Value::Array(items) => items.into_iter().map(mend).collect(),
            Value::Object(fields) => fields.into_iter().map(|(key, value)| (storable(&key), mend(value))).collect(),
            other => other,
        }
    }
    if !json.get().contains("\\u0000") && !may_overflow(json.get()) {
        return Cow::Borrowed(json);
    }
    Cow::Owned(raw(&mend(read_value(json.get()))))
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

#[derive(sqlx::FromRow)]
pub struct Row {
    id: String,
    started_at: DateTime<Utc>,
    skill: Option<String>,
    version: Option<String>,
    revision: Option<String>,
    caller: String,
    project: String,
    on_behalf_of: Option<String>,
    conversation_id: Option<String>,
    parent_id: Option<String>,
    request_id: Option<String>,
    replica: String,
    idempotency_key: Option<String>,
    forwarded_key: Option<String>,
    reason: Option<String>,
    status: String,
    executed: bool,
    cached: bool,
    in_doubt: bool,
    replay_of: Option<String>,
    attempts: i64,
    duration_ms: Option<f64>,
    arguments: Option<String>,
    repairs: Option<String>,
    normalized: Option<String>,
    result: Option<String>,
    result_is_digest: bool,
    result_is_masked: bool,
    extra: Option<String>,
    error: Option<String>,
    approval: Option<String>,
    resolution: Option<String>,
    logs: Option<String>,
    key_id: Option<String>,
    business_key_id: Option<String>,
}

impl Row {
    /// The bytes of the columns that can be large.
    pub fn weight(&self) -> usize {
        let columns =
            [&self.arguments, &self.repairs, &self.normalized, &self.result, &self.extra, &self.error, &self.logs];
        columns.into_iter().flatten().map(String::len).sum()
    }

    pub fn decode(self) -> sqlx::Result<Record> {
        let value = |column: Option<String>| column.as_deref().map(read_value).unwrap_or_default();
        Ok(Record {
            id: self.id,
            started_at: self.started_at,
            skill: self.skill,
            version: self.version,
            revision: self.revision,
            caller: self.caller,
            project: self.project,
            on_behalf_of: self.on_behalf_of,
            conversation_id: self.conversation_id,
            parent_id: self.parent_id,
            request_id: self.request_id,
            replica: self.replica,
            idempotency_key: self.idempotency_key,
            forwarded_key: self.forwarded_key,
            reason: self.reason,
            status: self.status,
            executed: self.executed,
            cached: self.cached,
            in_doubt: self.in_doubt,
            replay_of: self.replay_of,
            attempts: self.attempts.try_into().unwrap_or(u32::MAX),
            duration_ms: self.duration_ms,
            arguments: value(self.arguments),
            repairs: parse(self.repairs).unwrap_or_default(),
            normalized: value(self.normalized),
            result: value(self.result),
            result_is_digest: self.result_is_digest,
            result_is_masked: self.result_is_masked,
            extra: self.extra.as_deref().map(read_extra),
            error: self.error.as_deref().map(read_failure),
            approval: parse(self.approval).unwrap_or_default(),
            resolution: parse(self.resolution).unwrap_or_default(),
            logs: self.logs,
            key_id: self.key_id,
            derived_key_id: self.business_key_id,
        })
    }
}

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
            assert_eq!(searchable(&RawValue::from_string(json.into()).unwrap()).get(), expected);
        };
        check(r#"{"a\u0000":"b\u0000😀"}"#, "{\"a\u{FFFD}\":\"b\u{FFFD}😀\"}");
        check(r#"["\\u0000",18446744073709551617,1.50]"#, r#"["\\u0000",18446744073709551617,1.50]"#);
        check(r#"[1e+999999,-2e-400000,"e1234"]"#, r#"["1e+999999","-2e-400000","e1234"]"#);
    }
}
