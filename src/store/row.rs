//! Records to and from rows. A row travels to the database as one JSON object, so a batch is one parameter.

use std::borrow::Cow;

use chrono::{DateTime, SecondsFormat, Utc};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, value::RawValue};

use super::{Record, storable};
use crate::result;

/// A longer result becomes an attachment, which keeps searches fast and can expire before its record.
const INLINE_RESULT_BYTES: usize = 64 * 1024;

/// The attachment that holds a large result. No file has this name.
pub const WHOLE_RESULT: &str = "";

pub struct Attachment {
    pub name: String,
    pub content: Vec<u8>,
}

/// A record, ready to write.
pub struct Encoded {
    pub row: String,
    pub attachments: Vec<Attachment>,
}

impl Encoded {
    pub fn new(record: &Record, mut attachments: Vec<Attachment>, for_postgres: bool) -> Self {
        let mut row = Writer { json: Vec::with_capacity(1024), for_postgres };
        row.field("id", &record.id);
        row.field("started_at", &record.started_at.to_rfc3339_opts(SecondsFormat::Millis, true));
        for (column, text) in [
            ("skill", record.skill.as_deref()),
            ("version", record.version.as_deref()),
            ("revision", record.revision.as_deref()),
            ("caller", Some(&record.caller)),
            ("project", Some(&record.project)),
            ("on_behalf_of", record.on_behalf_of.as_deref()),
            ("conversation_id", record.conversation_id.as_deref()),
            ("parent_id", record.parent_id.as_deref()),
            ("request_id", record.request_id.as_deref()),
            ("replica", Some(&record.replica)),
            ("idempotency_key", record.idempotency_key.as_deref()),
            ("reason", record.reason.as_deref()),
            ("status", Some(&record.status)),
            ("replay_of", record.replay_of.as_deref()),
            ("logs", record.logs.as_deref()),
            ("key_id", record.key_id.as_deref()),
            ("business_key_id", record.business_key_id.as_deref()),
        ] {
            match text {
                Some(text) if text.contains('\0') => row.field(column, &storable(text)),
                Some(text) => row.field(column, &text),
                None => {}
            }
        }
        row.field("executed", &record.executed);
        row.field("cached", &record.cached);
        row.field("in_doubt", &record.in_doubt);
        row.field("attempts", &record.attempts);
        row.field("duration_ms", &record.duration_ms);

        let mut result = raw(&record.result);
        let is_large = result.get().len() > INLINE_RESULT_BYTES;
        if is_large {
            let holder = record.replay_of.as_ref().unwrap_or(&record.id);
            let whole = std::mem::replace(&mut result, raw(&result::digest(&record.result, holder)));
            if record.replay_of.is_none() {
                let content = Box::<str>::from(whole).into_string().into_bytes();
                attachments.push(Attachment { name: WHOLE_RESULT.into(), content });
            }
        }
        row.field("result_is_digest", &(is_large || record.result_is_digest));
        row.exact_json("result", "result_exact", &result);
        row.exact_json("arguments", "arguments_exact", &raw(&record.arguments));
        row.json("repairs", Some(&record.repairs).filter(|repairs| !repairs.is_empty()));
        row.json("normalized", Some(&record.normalized).filter(|normalized| !normalized.is_null()));
        row.json("extra", record.extra.as_ref());
        row.json("error", record.error.as_ref());
        row.json("approval", record.approval.as_ref());
        row.json("resolution", record.resolution.as_ref());
        row.json.push(b'}');
        Self { row: String::from_utf8(row.json).expect("JSON is UTF-8"), attachments }
    }

    pub fn as_batch(&self) -> String {
        format!("[{}]", self.row)
    }
}

struct Writer {
    json: Vec<u8>,
    for_postgres: bool,
}

impl Writer {
    fn field(&mut self, column: &str, value: &impl Serialize) {
        self.json.push(if self.json.is_empty() { b'{' } else { b',' });
        self.json.extend([b"\"", column.as_bytes(), b"\":"].into_iter().flatten());
        serde_json::to_writer(&mut self.json, value).expect("a record's fields are JSON");
    }

    fn json(&mut self, column: &str, value: Option<&impl Serialize>) {
        match value.map(raw) {
            Some(json) if self.for_postgres => self.field(column, &searchable(&json)),
            Some(json) => self.field(column, &json.get()),
            None => {}
        }
    }

    fn exact_json(&mut self, column: &str, exact_column: &str, json: &RawValue) {
        if json.get() == "null" {
            return;
        }
        if self.for_postgres {
            self.field(column, &searchable(json));
        }
        self.field(if self.for_postgres { exact_column } else { column }, &json.get());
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
    Cow::Owned(raw(&mend(serde_json::from_str(json.get()).unwrap_or_default())))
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
            reason: self.reason,
            status: self.status,
            executed: self.executed,
            cached: self.cached,
            in_doubt: self.in_doubt,
            replay_of: self.replay_of,
            attempts: self.attempts.try_into().unwrap_or(u32::MAX),
            duration_ms: self.duration_ms,
            arguments: parse(self.arguments)?,
            repairs: parse(self.repairs)?,
            normalized: parse(self.normalized)?,
            result: parse(self.result)?,
            result_is_digest: self.result_is_digest,
            extra: parse(self.extra)?,
            error: parse(self.error)?,
            approval: parse(self.approval)?,
            resolution: parse(self.resolution)?,
            logs: self.logs,
            key_id: self.key_id,
            business_key_id: self.business_key_id,
        })
    }
}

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
