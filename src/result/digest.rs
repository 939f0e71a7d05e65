//! Writes a digest: a few hundred characters that tell a model what a large result holds and how to read it.

use serde_json::json;

use super::measure::{chars, chars_within, count, prefix, quoted_chars};
use crate::{
    json::{JsonKind, JsonView, join_pointer},
    task::off_async_threads,
    text::clip,
};

const MAX_CHARS: usize = 500;
const BEFORE_OUTLINE: &str = "in outline: ";
/// The characters that each value of an object gets before any of them gets more.
const SHORT_VALUE_CHARS: usize = 24;
const MAX_KEY_CHARS: usize = 32;
const MAX_POINTER_CHARS: usize = 80;
/// The most steps in the suggested pointer. Each step costs a pass over the data.
const MAX_POINTER_DEPTH: usize = 4;

/// Describes the shape of `data`, and how to read the rest, in at most 500 characters.
pub fn digest(data: JsonView, invocation_id: &str) -> String {
    off_async_threads(data.json().len(), || write_digest(data, invocation_id))
}

fn write_digest(data: JsonView, invocation_id: &str) -> String {
    let total = chars(data);
    let arguments =
        json!({"invocation_id": invocation_id, "pointer": pointer_to_largest_field(data, total), "offset": 0});
    let head = format!("Large result ({total} characters), {BEFORE_OUTLINE}");
    let tail = format!("\nTo read it, call skillgate_read_result with {arguments} or any other JSON pointer.");
    let room = MAX_CHARS.saturating_sub(char_count(&head) + char_count(&tail));
    format!("{head}{}{tail}", clip(&outline(data, room), room))
}

/// The outline of the data that a digest has, without the words around it.
pub fn outline_in_digest(digest: &str) -> &str {
    let first_line = digest.lines().next().unwrap_or_default();
    first_line.split_once(BEFORE_OUTLINE).map_or(first_line, |(_, outline)| outline)
}

/// The pointer of the field that holds most of the data, which saves the model a step down to it.
fn pointer_to_largest_field(mut value: JsonView, total: usize) -> String {
    let mut found = String::new();
    for _ in 0..MAX_POINTER_DEPTH {
        let largest = value.entries().find(|(_, child)| chars(*child) > total / 2);
        let Some((key, child)) = largest else { break };
        let deeper = join_pointer(&found, &key);
        if quoted_chars(&deeper) > MAX_POINTER_CHARS {
            break;
        }
        (found, value) = (deeper, child);
    }
    found
}

/// Writes `value` in about `room` characters. If it is cut, its type and size are given even where they take a few
/// more.
pub fn outline(value: JsonView, room: usize) -> String {
    if chars_within(value, room).is_some() {
        return value.json().into();
    }
    match (value.kind(), value.as_text()) {
        (_, Some(text)) => {
            let size = format!(" ({})", count(text.chars().count(), "char"));
            format!("{}{size}", quote(&text, room.saturating_sub(size.len())))
        }
        (JsonKind::Array, _) => outline_array(value, room),
        (JsonKind::Object, _) => outline_object(value, room),
        _ => clip(value.json(), room.max(SHORT_VALUE_CHARS)).into(),
    }
}

/// Writes the first item in as much detail as fits, since the others are usually like it, and then whole items.
fn outline_array(array: JsonView, room: usize) -> String {
    let length = array.items().count();
    let mut text = format!("[{}", count(length, "item"));
    let mut room = room.saturating_sub(text.len() + char_count(", …]"));
    let mut shown = 0;
    for item in array.items() {
        let Some(left) = room.checked_sub(2) else { break };
        let detailed = shown == 0 && left >= SHORT_VALUE_CHARS;
        if !detailed && chars_within(item, left).is_none() {
            break;
        }
        let item = outline(item, left);
        room = left.saturating_sub(char_count(&item));
        text += if shown == 0 { ": " } else { ", " };
        text += &item;
        shown += 1;
    }
    text + if (1..length).contains(&shown) { ", …]" } else { "]" }
}

/// Writes as many keys as fit, each with a short value. The room that is left goes to the values that were cut.
fn outline_object(object: JsonView, room: usize) -> String {
    let length = object.written_entries().count();
    let size = count(length, "key");
    let mut room = room.saturating_sub(size.len() + char_count("{, … }"));
    let mut shown = Vec::new();
    for (key, value) in object.entries().take(if room > SHORT_VALUE_CHARS { usize::MAX } else { 0 }) {
        let (key, short) = (quote(&key, MAX_KEY_CHARS), outline(value, SHORT_VALUE_CHARS));
        let Some(left) = room.checked_sub(char_count(&key) + char_count(&short) + char_count(", : ")) else { break };
        room = left;
        shown.push((key, short, chars_within(value, SHORT_VALUE_CHARS).is_none().then_some(value)));
    }
    if shown.is_empty() {
        return format!("{{{size}}}");
    }
    let mut cut_values_left = shown.iter().filter(|(.., cut)| cut.is_some()).count();
    let mut parts = Vec::new();
    for (key, mut text, cut) in shown {
        if let Some(value) = cut {
            let longer = outline(value, char_count(&text) + room / cut_values_left);
            cut_values_left -= 1;
            if let Some(left) = (room + char_count(&text)).checked_sub(char_count(&longer)) {
                (text, room) = (longer, left);
            }
        }
        parts.push(format!("{key}: {text}"));
    }
    if parts.len() < length {
        parts.push(format!("… {size}"));
    }
    format!("{{{}}}", parts.join(", "))
}

/// Writes `text` as a JSON string of about `room` characters, with an ellipsis where it was cut.
fn quote(text: &str, room: usize) -> String {
    let start = prefix(text, room.saturating_sub(char_count("\"…\"")));
    if start.len() == text.len() { json!(text) } else { json!(format!("{start}…")) }.to_string()
}

fn char_count(text: &str) -> usize {
    text.chars().count()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use serde_json::Value;

    use super::*;
    use crate::json::JsonText;
    use crate::{result::tests::awkward_json, testing::seeded};

    const ID: &str = "019b55d0-7c3e-7a41-9f0e-5d2c8a61b7e4";

    fn digest(data: &Value, id: &str) -> String {
        write_digest(JsonText::of(data).view(), id)
    }

    #[test]
    fn gives_shape_counts_first_values_and_the_way_to_the_bulk() {
        let rows: Vec<_> = (0..5000).map(|id| json!({"id": id, "city": "上海", "paid": id % 2 == 0})).collect();
        let text = digest(&json!({"query": "orders", "rows": rows, "truncated": false}), ID);
        assert!(
            text.contains(r#"{"query": "orders", "rows": [5000 items: {"id":0,"city":"上海","paid":true}, "#),
            "{text}"
        );
        assert!(text.contains(r#", …], "truncated": false}"#), "{text}");
        assert!(text.contains(&format!(r#"{{"invocation_id":"{ID}","pointer":"/rows","offset":0}}"#)), "{text}");
    }

    #[test]
    fn a_long_first_field_does_not_hide_the_others() {
        let text = digest(&json!([{"body": "lorem ".repeat(9000), "title": "Minutes", "tags": ["a", "b"]}, {}]), ID);
        assert!(text.contains(r#"[2 items: {"body": "lorem lorem "#), "{text}");
        assert!(text.contains(r#"…" (54000 chars), "title": "Minutes", "tags": ["a","b"]}"#), "{text}");
    }

    #[test]
    fn counts_the_keys_that_it_cannot_show() {
        let text = digest(&Value::from_iter((0..3000).map(|n| (format!("sku-{n}"), n))), ID);
        assert!(text.contains(r#"{"sku-0": 0, "sku-1": 1, "#) && text.contains(", … 3000 keys}"), "{text}");
    }

    #[test]
    fn outlines_the_deepest_nesting() {
        let data = (0..100).fold(json!("x".repeat(30_000)), |inner, _| json!({"a": [inner], "b": 1}));
        assert!(digest(&data, ID).contains(r#"{"a": [1 item: {"a": "#));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn is_short_and_names_a_pointer_that_exists(data in awkward_json()) {
            let text = digest(&data, ID);
            prop_assert!(char_count(&text) <= MAX_CHARS, "{text}");
            let (_, call) = text.split_once("\nTo read it, call skillgate_read_result with ").unwrap();
            let arguments: Value = call.strip_suffix(" or any other JSON pointer.").unwrap().parse().unwrap();
            prop_assert_eq!(&arguments["invocation_id"], ID);
            prop_assert!(data.pointer(arguments["pointer"].as_str().unwrap()).is_some());
        }
    }
}
