//! JSON pointers into a result, with errors that say what is there instead.
//!
//! A key can be too long to write in a pointer. `~k3` and `~v3`, which RFC 6901 leaves unused, name the key and the
//! value of an object's entry by its position.

use serde_json::json;

use super::measure::shape;
use crate::{
    envelope::{Code, Failure},
    json::{JsonKind, JsonView, join_pointer, unescape},
    text::{clip, nearest},
};

/// A wrong key is compared with this many of an object's keys.
const COMPARED_KEYS: usize = 2000;
const LISTED_KEYS: usize = 20;
const QUOTED_CHARS: usize = 60;

/// The pointers of the key and of the value at `position` in an object.
pub fn entry(parent: &str, position: usize) -> (String, String) {
    (format!("{parent}/~k{position}"), format!("{parent}/~v{position}"))
}

/// Finds the value at `pointer`.
pub fn resolve<'a>(data: JsonView<'a>, pointer: &str) -> Result<JsonView<'a>, Failure> {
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
        let found = match by_position(value, token, "~k").filter(|_| walked == pointer.len()) {
            Some((key, _)) => Some(key),
            None if value.is_object() => {
                by_position(value, token, "~v").map(|(_, value)| value).or_else(|| value.get(&unescape(token)))
            }
            None => token.parse().ok().and_then(|index| value.items().nth(index)),
        };
        value = found.ok_or_else(|| missing(value, parent, token))?;
    }
    Ok(value)
}

fn by_position<'a>(object: JsonView<'a>, token: &str, prefix: &str) -> Option<(JsonView<'a>, JsonView<'a>)> {
    object.written_entries().nth(token.strip_prefix(prefix)?.parse().ok()?)
}

/// The failure for a step that `parent` does not have, with advice on what to read instead.
fn missing(parent: JsonView, at: &str, token: &str) -> Failure {
    let is_empty = parent.json().len() == "[]".len();
    let advice = match parent.kind() {
        _ if token.is_empty() => format!("Leave out the trailing slash: {}.", quote(at)),
        JsonKind::Array if !is_empty => format!("Use an index from 0 to {}.", parent.items().count() - 1),
        JsonKind::Object if !is_empty => {
            let all: Vec<_> = parent.entries().map(|(key, _)| key).take(COMPARED_KEYS).collect();
            let mut keys = nearest(&unescape(token), all.iter().map(AsRef::as_ref), 3);
            let others: Vec<_> =
                all.iter().map(AsRef::as_ref).filter(|key| !keys.contains(key)).take(LISTED_KEYS).collect();
            keys.extend(others);
            let pointers: Vec<_> = keys.iter().map(|key| quote(&join_pointer(at, key))).collect();
            format!("Try {}{}.", pointers.join(", "), if keys.len() < all.len() { ", …" } else { "" })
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
        let data = crate::json::JsonText::of(&data);
        let outcome = resolve(data.view(), pointer).map_or_else(|failure| failure.message, |value| value.json().into());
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
