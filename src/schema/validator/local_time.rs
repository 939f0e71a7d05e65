//! `x-offset-optional`, with which a `date-time` may also be a local time, as most Python code writes it.

use std::borrow::Cow;

use chrono::{DateTime, NaiveDateTime};
use serde_json::Value;

use crate::schema::tree;

const KEYWORD: &str = "x-offset-optional";
/// The format that the validator is given in place of `date-time`.
pub const FORMAT: &str = "date-time, with or without an offset";

/// The schema with [`FORMAT`] wherever the keyword is set. `subschemas` are all of its parts.
pub fn apply<'a>(schema: &'a Value, subschemas: &[&Value]) -> Cow<'a, Value> {
    if subschemas.iter().all(|subschema| subschema.get(KEYWORD).is_none()) {
        return Cow::Borrowed(schema);
    }
    let mut schema = schema.clone();
    let mut pending = vec![&mut schema];
    while let Some(next) = pending.pop() {
        if next.get(KEYWORD) == Some(&true.into()) && next.get("format") == Some(&"date-time".into()) {
            next["format"] = FORMAT.into();
        }
        pending.extend(next.as_object_mut().into_iter().flat_map(tree::children_mut));
    }
    Cow::Owned(schema)
}

pub fn is_valid(text: &str) -> bool {
    DateTime::parse_from_rfc3339(text).is_ok() || NaiveDateTime::parse_from_str(text, "%Y-%m-%dT%H:%M:%S%.f").is_ok()
}
