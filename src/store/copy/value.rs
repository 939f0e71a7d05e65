//! A column's value in a form that belongs to neither engine, and its conversion to another column's type.

use std::borrow::Cow;

use anyhow::{Context, Result, bail};
use chrono::{DateTime, SecondsFormat, SubsecRound, Utc};

use crate::{
    json::JsonText,
    store::{
        row::{read_value, searchable},
        values::storable,
    },
};

/// A column's type. Only Postgres has `ShortInteger`, `Time` and `Json`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    Flag,
    ShortInteger,
    Integer,
    Real,
    Time,
    Text,
    Json,
    Bytes,
}

#[derive(Debug, Clone)]
pub enum Value {
    Null,
    /// A flag is 0 or 1.
    Integer(i64),
    Real(f64),
    Time(DateTime<Utc>),
    Text(String),
    Json(JsonText),
    Bytes(Vec<u8>),
}

impl Value {
    pub fn size(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::Text(text) => text.len(),
                Self::Json(json) => json.size(),
                Self::Bytes(bytes) => bytes.len(),
                _ => 0,
            }
    }

    /// The value as a gateway would have written it to a column of this kind, and whether that has altered its meaning.
    /// SQLite lets any column hold anything, so this fails for a value that only an edit can have put there.
    pub fn convert(self, kind: Kind) -> Result<(Self, bool)> {
        let kept = match (self, kind) {
            (Self::Text(text), Kind::Text) if text.contains('\0') => return Ok((Self::Text(storable(&text)), true)),
            (Self::Text(text), Kind::Json) => return Ok(as_jsonb(&text)),
            (Self::Bytes(bytes), Kind::Text | Kind::Json) => {
                let text = String::from_utf8_lossy(&bytes);
                let is_damaged = matches!(text, Cow::Owned(_));
                return Self::Text(text.into()).convert(kind).map(|(value, altered)| (value, altered || is_damaged));
            }
            (Self::Text(text), Kind::Time) => {
                let time =
                    DateTime::parse_from_rfc3339(&text).ok().context("it is not a time like 2026-01-31T09:30:00Z")?;
                Self::Time(time.to_utc().trunc_subsecs(6))
            }
            (Self::Text(text), Kind::Bytes) => Self::Bytes(text.into()),
            (Self::Time(time), Kind::Text) => {
                let digits = if time == time.trunc_subsecs(3) { SecondsFormat::Millis } else { SecondsFormat::Micros };
                Self::Text(time.to_rfc3339_opts(digits, true))
            }
            (Self::Json(json), Kind::Text) => Self::Text(json.json().into()),
            (Self::Integer(integer), Kind::ShortInteger) if i32::try_from(integer).is_ok() => Self::Integer(integer),
            (value @ Self::Null, _)
            | (value @ Self::Integer(0 | 1), Kind::Flag)
            | (value @ Self::Integer(_), Kind::Integer)
            | (value @ Self::Real(_), Kind::Real)
            | (value @ Self::Time(_), Kind::Time)
            | (value @ Self::Text(_), Kind::Text)
            | (value @ Self::Json(_), Kind::Json)
            | (value @ Self::Bytes(_), Kind::Bytes) => value,
            _ => bail!("its value is not of the column's type"),
        };
        Ok((kept, false))
    }
}

/// Text that is no JSON becomes a JSON string, which is also how the gateway reads it.
fn as_jsonb(text: &str) -> (Value, bool) {
    let json = read_value(text);
    let is_damaged = json.view().as_text().is_some_and(|read| read == text);
    match searchable(&json) {
        Cow::Owned(nearest) => (Value::Json(read_value(&nearest)), true),
        Cow::Borrowed(_) => (Value::Json(json), is_damaged),
    }
}
