//! JSON pointers into a result, with errors that say what is there instead.
//!
//! A key can be too long to write in a pointer. `~k3` and `~v3`, which RFC 6901 leaves unused, name the key and the
//! value of an object's entry by its position.

use std::borrow::Cow;

use serde_json::{Map, Value, json};

use super::measure::shape;
use crate::{
    envelope::{Code, Failure},
    json::{join_pointer, unescape},
    text::{clip, nearest},
};

const LISTED_KEYS: usize = 20;
const QUOTED_CHARS: usize = 60;

/// The pointers of the key and of the value at `position` in an object.
pub fn entry(parent: &str, position: usize) -> (String, String) {
    (format!("{parent}/~k{position}"), format!("{parent}/~v{position}"))
}

/// Finds the value at `pointer`. The result is owned only when the pointer names a key by its position.
pub fn resolve<'a>(data: &'a Value, pointer: &str) -> Result<Cow<'a, Value>, Failure> {
    if !pointer.is_empty() && !pointer.starts_with('/') {
        return Err(refusal(format!(
            "`pointer` must be a JSON pointer, such as \"/rows/0/name\", or \"\" for the whole result; got {}.",
            quote(pointer)
        )));
    }
    let (mut value, mut walked) = (data, 0);
    for token in pointer.split('/').skip(1) {
        let parent = &pointer[..walked];
        walked += 1 + token.len();
        let found = match value {
            Value::Array(items) => token.parse().ok().and_then(|index: usize| items.get(index)),
            Value::Object(entries) => {
                if let Some((key, _)) = by_position(entries, token, "~k").filter(|_| walked == pointer.len()) {
                    return Ok(Cow::Owned(key.as_str().into()));
                }
                let by_name = || entries.get(&unescape(token));
                by_position(entries, token, "~v").map(|(_, value)| value).or_else(by_name)
            }
            _ => None,
        };
        value = found.ok_or_else(|| missing(value, parent, token))?;
    }
    Ok(Cow::Borrowed(value))
}

fn by_position<'a>(entries: &'a Map<String, Value>, token: &str, prefix: &str) -> Option<(&'a String, &'a Value)> {
    entries.iter().nth(token.strip_prefix(prefix)?.parse().ok()?)
}

/// The failure for a step that `parent` does not have, with advice on what to read instead.
fn missing(parent: &Value, at: &str, token: &str) -> Failure {
    let advice = match parent {
        _ if token.is_empty() => format!("Leave out the trailing slash: {}.", quote(at)),
        Value::Array(items) if !items.is_empty() => format!("Use an index from 0 to {}.", items.len() - 1),
        Value::Object(entries) if !entries.is_empty() => {
            let mut keys = nearest(&unescape(token), entries.keys().map(String::as_str), 3);
            let others: Vec<_> =
                entries.keys().map(String::as_str).filter(|key| !keys.contains(key)).take(LISTED_KEYS).collect();
            keys.extend(others);
            let pointers: Vec<_> = keys.iter().map(|key| quote(&join_pointer(at, key))).collect();
            format!("Try {}{}.", pointers.join(", "), if keys.len() < entries.len() { ", …" } else { "" })
        }
        _ => format!("Read {} itself, with `offset` to go further.", quote(at)),
    };
    let place = if at.is_empty() { "The result".into() } else { format!("The value at {}", quote(at)) };
    refusal(format!("{place} ({}) has no {}. {advice}", shape(parent), quote(token)))
}

fn refusal(message: String) -> Failure {
    let violations = json!([{"path": "/pointer", "message": message}]);
    Failure::new(Code::InvalidArguments, message).with("violations", violations).with("missing", json!([]))
}

fn quote(text: &str) -> String {
    json!(clip(text, QUOTED_CHARS)).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(pointer: &str, expected: &str) {
        let data = json!({"count": 2, "rows": [{"a/b": "x"}, {"~": null}]});
        let outcome = resolve(&data, pointer).map_or_else(|failure| failure.message, |value| value.to_string());
        assert_eq!(outcome, expected);
    }

    #[test]
    fn follows_escapes_and_positions() {
        check("/rows/0/a~1b", r#""x""#);
        check("/rows/1/~0", "null");
        check("/~v1/0/~k0", r#""a/b""#);
    }

    #[test]
    fn a_wrong_pointer_is_told_what_is_there() {
        check("/row", r#"The result (object with 2 keys) has no "row". Try "/rows", "/count"."#);
        check("/rows/2", r#"The value at "/rows" (array of 2 items) has no "2". Use an index from 0 to 1."#);
        check("/rows/", r#"The value at "/rows" (array of 2 items) has no "". Leave out the trailing slash: "/rows"."#);
        check(
            "/count/0",
            r#"The value at "/count" (number) has no "0". Read "/count" itself, with `offset` to go further."#,
        );
        check(
            "rows[0]",
            r#"`pointer` must be a JSON pointer, such as "/rows/0/name", or "" for the whole result; got "rows[0]"."#,
        );
    }
}
