//! Reading untrusted JSON within the nesting limit, as text or as a tree, and small operations on its values.

mod compact;
pub mod exact;
mod pretty;
mod text;
mod tree;
mod view;

use std::{borrow::Cow, sync::LazyLock};

pub use pretty::pretty;
use regex::bytes::{Captures, Regex};
use serde::de::DeserializeOwned;
use serde_json::Value;
pub use text::JsonText;
pub use tree::TreeSize;
pub use view::{JsonKind, JsonView, Scalar};

/// Builds an object as a `JsonText`. Use it in place of `json!` where a field holds a `JsonText`, which `json!` would
/// parse into a tree.
macro_rules! json_text {
    ({ $($key:literal: $value:expr),* $(,)? }) => {
        $crate::json::JsonText::object([$(($key, $crate::json::JsonText::of(&$value).view())),*])
    };
}
pub(crate) use json_text;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it is nested more than {0} levels deep (the `limits.nesting` setting)")]
    TooDeep(usize),
    #[error(transparent)]
    Invalid(#[from] serde_json::Error),
}

/// The nesting limit where `limits.nesting` does not apply, as in the command line or for JSON that the gateway wrote.
/// It leaves room to wrap the value and stay within the 128 levels that serde_json reads.
pub const MAX_NESTING: usize = 120;

pub fn parse(bytes: &[u8], max_nesting: usize) -> Result<Value, Error> {
    parse_into(bytes, max_nesting).map(|exact::Exact(value)| value)
}

/// Parses JSON into a type. Fields of `T` that hold arbitrary JSON must be deserialized with [`exact`].
pub fn parse_into<T: DeserializeOwned>(bytes: &[u8], max_nesting: usize) -> Result<T, Error> {
    if nests_deeper_than(bytes, max_nesting) {
        return Err(Error::TooDeep(max_nesting));
    }
    Ok(serde_json::from_slice(bytes).or_else(|error| match without_lone_surrogates(bytes) {
        Cow::Owned(repaired) => serde_json::from_slice(&repaired),
        Cow::Borrowed(_) => Err(error),
    })?)
}

/// Replaces each escape of half a surrogate pair with U+FFFD, so that an emoji that was cut in two does not fail a
/// whole turn.
fn without_lone_surrogates(bytes: &[u8]) -> Cow<'_, [u8]> {
    static ESCAPE: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?-u)\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})|(\\u(?i:d[89a-f][0-9a-f]{2}))|\\\\")
            .expect("the pattern is valid")
    });
    ESCAPE.replace_all(bytes, |found: &Captures| if found.get(1).is_some() { br"\ufffd" } else { &found[0] }.to_vec())
}

fn nests_deeper_than(bytes: &[u8], limit: usize) -> bool {
    let (mut depth, mut in_string) = (0usize, false);
    let mut bytes = bytes.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' if in_string => _ = bytes.next(),
            b'[' | b'{' if !in_string && depth == limit => return true,
            b'[' | b'{' if !in_string => depth += 1,
            b']' | b'}' if !in_string => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    false
}

/// The items of a list, or a single value as the only item.
pub fn one_or_many(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// The first field among `keys` that is not null, or null if there is none.
pub fn first_non_null<'a>(object: &'a Value, keys: &[&str]) -> &'a Value {
    keys.iter().map(|key| &object[key]).find(|value| !value.is_null()).unwrap_or(&Value::Null)
}

/// Appends a key to a JSON pointer, with the escapes that it needs.
pub fn join_pointer(pointer: &str, step: &str) -> String {
    format!("{pointer}/{}", step.replace('~', "~0").replace('/', "~1"))
}

/// The key that a step of a JSON pointer names.
pub fn unescape(step: &str) -> String {
    step.replace("~1", "/").replace("~0", "~")
}

/// About how much memory a tree takes.
pub fn tree_bytes(value: &Value) -> usize {
    size_of::<Value>()
        + match value {
            Value::String(text) => text.len(),
            Value::Array(items) => items.iter().map(tree_bytes).sum(),
            Value::Object(fields) => {
                fields.iter().map(|(key, field)| size_of::<Value>() + key.len() + tree_bytes(field)).sum()
            }
            _ => 0,
        }
}

pub fn type_name(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_levels_but_not_brackets_in_strings() {
        assert!(parse(br#"[{"a": "\"[[[[\\"}, []]"#, 2).is_ok());
        assert!(matches!(parse(br#"["\\", [[]]]"#, 2), Err(Error::TooDeep(2))));
    }

    #[test]
    fn half_a_surrogate_pair_is_repaired_but_an_escape_that_is_not_hexadecimal_is_refused() {
        assert_eq!(parse(br#""\uD83D\uDE00 \uD83d""#, 1).ok(), Some("😀 \u{FFFD}".into()));
        for malformed in [r#""\ud8Md""#, r#""\udc_0""#, r#""\ud83d\udeZZ""#] {
            assert!(parse(malformed.as_bytes(), 1).is_err(), "{malformed}");
        }
    }
}
