//! A few hundred characters that tell a model what a large result holds and how to read it.

use serde_json::{Map, Value, json};

use super::measure::{chars, chars_within, count, prefix};
use crate::{json::join, text::clip};

const MAX_CHARS: usize = 500;
/// What each value of an object gets before any of them gets more.
const FIRST_SHARE: usize = 24;
const MAX_KEY_CHARS: usize = 32;
const MAX_POINTER_CHARS: usize = 80;
/// Bounds the passes over the data.
const MAX_POINTER_DEPTH: usize = 4;

/// At most 500 characters on the shape of `data`, including how to read the rest.
pub fn digest(data: &Value, invocation_id: &str) -> String {
    let total = chars(data);
    let arguments = json!({"invocation_id": invocation_id, "pointer": bulk(data, total), "offset": 0});
    let head = format!("Large result ({total} characters), in outline: ");
    let tail = format!("\nTo read it, call skillgate_read_result with {arguments} or any other JSON pointer.");
    let room = MAX_CHARS.saturating_sub(width(&head) + width(&tail));
    format!("{head}{}{tail}", clip(&outline(data, room), room))
}

/// The pointer of the field that holds most of the data, which saves the model a step down to it.
fn bulk(mut value: &Value, total: usize) -> String {
    let mut found = String::new();
    for _ in 0..MAX_POINTER_DEPTH {
        let largest = value.as_object().and_then(|entries| entries.iter().find(|(_, child)| chars(child) > total / 2));
        let Some((key, child)) = largest else { break };
        let deeper = join(&found, key);
        if chars_within(&deeper, MAX_POINTER_CHARS).is_none() {
            break;
        }
        (found, value) = (deeper, child);
    }
    found
}

/// `value` in about `room` characters. Its type and size are always given, even where they take a few more.
fn outline(value: &Value, room: usize) -> String {
    if chars_within(value, room).is_some() {
        return value.to_string();
    }
    match value {
        Value::String(text) => {
            let size = format!(" ({})", count(text.chars().count(), "char"));
            format!("{}{size}", quote(text, room.saturating_sub(size.len())))
        }
        Value::Array(items) => outline_array(items, room),
        Value::Object(entries) => outline_object(entries, room),
        scalar => clip(&scalar.to_string(), room.max(FIRST_SHARE)).into(),
    }
}

/// The first item in as much detail as fits, since the others are usually like it, and then whole items.
fn outline_array(items: &[Value], room: usize) -> String {
    let mut text = format!("[{}", count(items.len(), "item"));
    let mut room = room.saturating_sub(text.len() + width(", …]"));
    let mut shown = 0;
    for item in items {
        let Some(left) = room.checked_sub(2) else { break };
        let detailed = shown == 0 && left >= FIRST_SHARE;
        if !detailed && chars_within(item, left).is_none() {
            break;
        }
        let item = outline(item, left);
        room = left.saturating_sub(width(&item));
        text += if shown == 0 { ": " } else { ", " };
        text += &item;
        shown += 1;
    }
    text + if (1..items.len()).contains(&shown) { ", …]" } else { "]" }
}

/// As many keys as fit, each with a short value. What room is left goes to the values that were cut.
fn outline_object(entries: &Map<String, Value>, room: usize) -> String {
    let size = count(entries.len(), "key");
    let mut room = room.saturating_sub(size.len() + width("{, … }"));
    let mut shown = Vec::new();
    for (key, value) in entries.iter().take(if room > FIRST_SHARE { usize::MAX } else { 0 }) {
        let (key, short) = (quote(key, MAX_KEY_CHARS), outline(value, FIRST_SHARE));
        let Some(left) = room.checked_sub(width(&key) + width(&short) + width(", : ")) else { break };
        room = left;
        shown.push((key, short, chars_within(value, FIRST_SHARE).is_none().then_some(value)));
    }
    if shown.is_empty() {
        return format!("{{{size}}}");
    }
    let mut waiting = shown.iter().filter(|(.., cut)| cut.is_some()).count();
    let mut parts = Vec::new();
    for (key, mut text, cut) in shown {
        if let Some(value) = cut {
            let longer = outline(value, width(&text) + room / waiting);
            waiting -= 1;
            if let Some(left) = (room + width(&text)).checked_sub(width(&longer)) {
                (text, room) = (longer, left);
            }
        }
        parts.push(format!("{key}: {text}"));
    }
    if parts.len() < entries.len() {
        parts.push(format!("… {size}"));
    }
    format!("{{{}}}", parts.join(", "))
}

/// `text` as a JSON string of about `room` characters, with an ellipsis where it was cut.
fn quote(text: &str, room: usize) -> String {
    let start = prefix(text, room.saturating_sub(width("\"…\"")));
    if start.len() == text.len() { json!(text) } else { json!(format!("{start}…")) }.to_string()
}

fn width(text: &str) -> usize {
    text.chars().count()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{result::tests::awkward_json, testing::seeded};

    const ID: &str = "019b55d0-7c3e-7a41-9f0e-5d2c8a61b7e4";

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
            prop_assert!(width(&text) <= MAX_CHARS, "{text}");
            let (_, call) = text.split_once("\nTo read it, call skillgate_read_result with ").unwrap();
            let arguments: Value = call.strip_suffix(" or any other JSON pointer.").unwrap().parse().unwrap();
            prop_assert_eq!(&arguments["invocation_id"], ID);
            prop_assert!(data.pointer(arguments["pointer"].as_str().unwrap()).is_some());
        }
    }
}
