//! Converts a record to the cells of its row, and a row back to a record.

use std::borrow::Cow;

use bytes::Bytes;
use chrono::{DateTime, Utc};
use serde::{Serialize, de::DeserializeOwned};
use sqlx::{FromRow, Row as _, postgres::PgRow, sqlite::SqliteRow};

use super::{
    clock::time_of_id,
    record::{INLINE_RESULT_BYTES, Record},
    values::{json_list, storable},
};
use crate::{
    envelope::{Code, Failure},
    json::{self, JsonText, JsonView},
    result,
    task::off_async_threads,
};

/// A cache hit or a replay keeps this much of extra fields that are longer than `INLINE_RESULT_BYTES`.
const CUT_EXTRA_BYTES: usize = 8 * 1024;

/// The name of the attachment that holds a large result. No file has this name.
pub const WHOLE_RESULT: &str = "";

/// The start of the names of the attachments that are not for callers. Format 1 also has scripts' files as attachments,
/// under their relative paths.
pub const INTERNAL_PREFIX: &str = "/";

/// The field that holds the text of a damaged column, where an object is expected.
const UNREADABLE: &str = "unreadable";

/// The column for the end of a lease. Its cell holds the lease's length, to which the `INSERT` adds the database's
/// time.
pub const LEASE_COLUMN: &str = "lease_ends_ms";

/// Postgres's `jsonb` reorders keys and respells numbers, so each of these columns has a second one with the exact
/// text.
pub const EXACT_COLUMNS: [(&str, &str); 2] = [("arguments", "arguments_exact"), ("result", "result_exact")];

/// Content that is stored beside a record: a large result, or what a later script needs in order to continue.
pub struct Attachment {
    pub name: String,
    pub content: Bytes,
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
    Json(Option<JsonText>),
}

impl Cell {
    pub fn flag(flag: bool) -> Self {
        Self::Flag(Some(flag))
    }

    pub fn text(text: Option<&str>) -> Self {
        Self::Text(text.map(storable))
    }

    fn json(value: Option<&impl Serialize>) -> Self {
        Self::Json(value.map(JsonText::of))
    }

    fn value(value: &JsonText) -> Self {
        Self::Json(Some(value.clone()).filter(|value| !value.is_null()))
    }

    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::Text(text) => text.as_deref(),
            Self::Json(json) => json.as_ref().map(JsonText::json),
            _ => None,
        }
    }

    pub fn as_json(&self) -> Option<&JsonText> {
        if let Self::Json(json) = self { json.as_ref() } else { None }
    }

    fn bytes(&self) -> usize {
        self.as_str().map_or(0, str::len)
    }
}

impl EncodedRecord {
    /// Encodes the record. A large result is replaced by its digest, and is added to `attachments` unless another
    /// record holds it.
    pub fn new(record: &Record, attachments: &mut Vec<Attachment>) -> Self {
        let mut result = Cell::value(&record.result);
        let is_large = result.bytes() > INLINE_RESULT_BYTES;
        if is_large {
            let digest = result::digest(record.result.view(), record.original_id());
            result = Cell::json(Some(&digest));
            if record.result_holder().is_none() {
                attachments.push(Attachment { name: WHOLE_RESULT.into(), content: record.result.clone().into_bytes() });
            }
        }
        let is_held_elsewhere = |bytes: usize| bytes > INLINE_RESULT_BYTES && record.result_holder().is_some();
        let cut_extra = record.extra.as_ref().filter(|extra| is_held_elsewhere(extra.size()));
        let cut_extra =
            cut_extra.map(|it| off_async_threads(it.size(), || result::shorten(it.view(), CUT_EXTRA_BYTES)));
        let mut error = record.error.as_ref().map(Cow::Borrowed);
        error.iter_mut().filter(|it| is_held_elsewhere(it.size())).for_each(|it| it.to_mut().drop_skills_output());
        let cells = vec![
            ("id", Cell::text(Some(&record.id))),
            ("started_at", Cell::Time(record.started_at)),
            (
                "asked_at_ms",
                Cell::Integer(record.on_behalf_of.as_ref().and(record.asked_at).map(|at| at.timestamp_millis())),
            ),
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
            ("arguments_are_cut", Cell::Flag(record.arguments_are_cut.then_some(true))),
            ("repairs", Cell::json(Some(&record.repairs).filter(|repairs| !repairs.is_empty()))),
            ("normalized", Cell::value(&record.normalized)),
            ("result", result),
            ("result_is_digest", Cell::flag(is_large || record.result_is_digest)),
            ("result_is_masked", Cell::flag(record.result_is_masked)),
            ("result_of", Cell::text(record.result_of.as_deref())),
            ("extra_is_cut", Cell::Flag((record.extra_is_cut || cut_extra.is_some()).then_some(true))),
            ("extra", Cell::Json(cut_extra.or(record.extra.clone()))),
            ("error", Cell::json(error.as_ref())),
            ("files", Cell::json(Some(&record.files).filter(|files| !files.is_empty()))),
            ("progress", Cell::Text(record.progress.as_ref().map(|progress| JsonText::of(progress).json().into()))),
            ("usage", Cell::json(record.usage.as_ref())),
            ("policies", Cell::Text(json_list(&record.policies))),
            ("budgets", Cell::Text(json_list(&record.budgets))),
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

    pub fn bytes_with(&self, attachments: &[Attachment]) -> usize {
        self.bytes() + attachments.iter().map(|attachment| attachment.content.len()).sum::<usize>()
    }
}

/// The nearest value that `jsonb` takes: it refuses NUL, and numbers beyond the range of `numeric`.
pub fn searchable(json: &JsonText) -> Cow<'_, str> {
    let storable_form = |scalar: JsonView| match scalar.as_number() {
        Some(digits) => may_overflow(digits).then(|| digits.into()),
        None => scalar.as_text().filter(|text| text.contains('\0')).map(|text| storable(&text)),
    };
    let changed = off_async_threads(json.size(), || {
        let may_be_refused = json.json().contains("\\u0000") || may_overflow(json.json());
        may_be_refused.then(|| json.view().replace_scalars(|scalar| storable_form(scalar.value)))?
    });
    changed.map_or(json.json().into(), Cow::Owned)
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
pub struct DecodedRecord(pub Record);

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
                    started_at: row.try_get("started_at").unwrap_or_else(|_| time_of_id(&id)),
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
                    arguments_are_cut: flag("arguments_are_cut"),
                    repairs: parse_or_default(text("repairs")),
                    normalized: value("normalized"),
                    result: value("result"),
                    result_is_digest: flag("result_is_digest"),
                    result_is_masked: flag("result_is_masked"),
                    extra: text("extra").map(read_extra),
                    extra_is_cut: flag("extra_is_cut"),
                    error: text("error").map(|stored| read_failure(stored).with_stored_flags()),
                    files: parse_or_default(text("files")),
                    progress: parse_or_default(text("progress")),
                    usage: parse_or_default(text("usage")),
                    policies: parse_or_default(text("policies")),
                    budgets: parse_or_default(text("budgets")),
                    approval: parse_or_default(text("approval")),
                    requested_approval: None,
                    resolution: parse_or_default(text("resolution")),
                    logs: owned("logs"),
                    erased: flag("erased"),
                    asked_at: None,
                    key_id: owned("key_id"),
                    derived_key_id: owned("business_key_id"),
                    result_of: owned("result_of"),
                    memory: Default::default(),
                };
                Ok(Self(record))
            }
        }
    };
}
read_rows_of!(PgRow);
read_rows_of!(SqliteRow);

/// Parses stored JSON. What cannot be read is given as text, so that one damaged row fails no page and loses nothing.
pub fn read_value(stored: &str) -> JsonText {
    let read = || JsonText::read(stored.as_bytes(), json::MAX_NESTING).unwrap_or_else(|_| JsonText::of(stored));
    off_async_threads(stored.len(), read)
}

fn read_extra(stored: &str) -> JsonText {
    match read_value(stored) {
        fields if fields.view().is_object() => fields,
        other => JsonText::object([(UNREADABLE, other.view())]),
    }
}

fn read_failure(stored: &str) -> Failure {
    json::parse_into(stored.as_bytes(), json::MAX_NESTING).unwrap_or_else(|_| {
        Failure::new(Code::InternalError, "The stored error cannot be read.").with(UNREADABLE, stored)
    })
}

/// Parses a column that holds one of the gateway's own types. A null or damaged column gives the default.
pub fn parse_or_default<T: DeserializeOwned + Default>(json: Option<impl AsRef<[u8]>>) -> T {
    json.and_then(|json| serde_json::from_slice(json.as_ref()).ok()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn searchable_copies_change_only_what_jsonb_refuses() {
        let check = |json: &str, expected: &str| {
            assert_eq!(searchable(&read_value(json)), expected);
        };
        check(r#"{"a\u0000":"b\u0000😀"}"#, "{\"a\u{FFFD}\":\"b\u{FFFD}😀\"}");
        check(r#"["\\u0000",18446744073709551617,1.50]"#, r#"["\\u0000",18446744073709551617,1.50]"#);
        check(r#"[1e+999999,-2e-400000,"e1234"]"#, r#"["1e+999999","-2e-400000","e1234"]"#);
    }
}
