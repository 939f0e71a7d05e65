//! One page of an array, an object or a string inside a result.
//!
//! Following `next_offset` and the pointers under `too_large` reaches every character of the result exactly once.

use std::borrow::Cow;

use serde_json::{Value, json};

use super::{
    measure::{chars, chars_within, prefix, quoted_chars, shape},
    pointer,
};
use crate::{
    envelope::{Code, Failure},
    json::{JsonKind, JsonText, JsonView, join_pointer, json_text},
};

/// The fewest characters that a page has for content beside its own fields, so that paging advances under any limit.
const MIN_ROOM: usize = 400;
/// The longest key that is written in the pointer to an oversized item. Under a longer key, its position is used.
const MAX_KEY_CHARS: usize = 100;
/// The text that stands in for an item that must be read through its own pointer.
const PLACEHOLDER: &str = "(see too_large)";

/// Returns a page of the value at `pointer`, starting at `offset`, whose JSON takes at most `max_chars` characters.
/// `offset` counts items, keys or characters. A limit of a few hundred characters is raised to fit [`MIN_ROOM`].
pub fn page(data: JsonView, pointer: &str, offset: usize, max_chars: usize) -> Result<JsonText, Failure> {
    // Models write "/" for the root, though it names the empty key.
    let pointer = if pointer == "/" && data.get("").is_none() { "" } else { pointer };
    let value = pointer::resolve(data, pointer)?;
    let long_number = value.as_number().filter(|digits| digits.len() > MIN_ROOM);
    let text = value.as_text().or(long_number.map(Cow::Borrowed));
    let total = match (value.kind(), &text) {
        (_, Some(text)) => text.chars().count(),
        (JsonKind::Array, _) => value.items().count(),
        (JsonKind::Object, _) => value.written_entries().count(),
        _ => 1,
    };
    if offset >= total.max(1) {
        return Err(past_the_end(value, offset, total));
    }

    let write = |next_offset: Option<usize>, part: &JsonText, too_large: &[Value]| {
        json_text!({
            "pointer": pointer, "type": value.type_name(), "total": total, "offset": offset,
            "next_offset": next_offset, "value": part, "too_large": too_large,
        })
    };
    // The page's own fields are measured at their widest, so that what is left of the limit is the room for the content.
    let widest = write(Some(total.max(1000)), &JsonText::array([]), &[]);
    let room = max_chars.saturating_sub(chars(widest.view())).max(MIN_ROOM);
    let part = match (value.kind(), text) {
        (_, Some(text)) => PageContent::of_text(&text, offset, room),
        (JsonKind::Array | JsonKind::Object, _) => PageContent::of_members(value, pointer, offset, room),
        _ => PageContent { value: value.into(), taken: 1, too_large: Vec::new() },
    };
    Ok(write(Some(offset + part.taken).filter(|next| *next < total), &part.value, &part.too_large))
}

fn past_the_end(value: JsonView, offset: usize, total: usize) -> Failure {
    let message = format!(
        "`offset` {offset} is past the end of this {}; the last offset is {}. There is no more to read once \
         `next_offset` is null.",
        shape(value),
        total.saturating_sub(1),
    );
    let violations = json!([{"path": "/offset", "message": message}]);
    Failure::new(Code::InvalidArguments, message).with("violations", violations).with("missing", json!([]))
}

/// The part of a value that one page holds.
struct PageContent {
    value: JsonText,
    /// How many items, keys or characters the page advances by.
    taken: usize,
    /// Where to read each item that was too large to include.
    too_large: Vec<Value>,
}

impl PageContent {
    fn of_text(text: &str, offset: usize, room: usize) -> Self {
        let start = text.char_indices().nth(offset).map_or(text.len(), |(start, _)| start);
        let part = prefix(&text[start..], room);
        Self { value: JsonText::of(part), taken: part.chars().count(), too_large: Vec::new() }
    }

    /// Takes the items or the entries from `offset` that fit in `room`, and at least one.
    fn of_members(container: JsonView, parent: &str, offset: usize, room: usize) -> Self {
        let items = container.items().map(|item| (None, item));
        let members = items.chain(container.written_entries().map(|(key, item)| (Some(key), item)));
        let (placeholder, mut shown_members, mut too_large) = (JsonText::of(PLACEHOLDER), Vec::new(), Vec::new());
        let (mut used, mut taken) = (0, 0);
        for (position, (key, item)) in members.enumerate().skip(offset) {
            let (overhead, key) = (key.map_or(1, |key| chars(key) + 2), key.and_then(JsonView::as_text));
            let (shown, reference, cost) = match room.checked_sub(overhead).and_then(|left| chars_within(item, left)) {
                Some(size) => (Some(item), None, overhead + size),
                None => {
                    let key_fits = overhead <= MAX_KEY_CHARS;
                    let reference = reference(parent, position, key.as_deref(), key_fits, item);
                    let in_place = if key_fits { overhead + quoted_chars(PLACEHOLDER) } else { 0 };
                    let cost = chars(JsonText::of(&reference).view()) + 1 + in_place;
                    (key_fits.then(|| placeholder.view()), Some(reference), cost)
                }
            };
            if taken > 0 && used + cost > room {
                break;
            }
            (used, taken) = (used + cost, taken + 1);
            too_large.extend(reference);
            shown_members.extend(shown.map(|shown| (key.unwrap_or_default(), shown)));
        }
        let value = match container.is_object() {
            true => JsonText::object(shown_members),
            false => JsonText::array(shown_members.into_iter().map(|(_, item)| item)),
        };
        Self { value, taken, too_large }
    }
}

/// Says where to read an item that no page of its parent can hold.
fn reference(parent: &str, position: usize, key: Option<&str>, key_fits: bool, item: JsonView) -> Value {
    match key {
        None => json!({"pointer": format!("{parent}/{position}"), "shape": shape(item)}),
        Some(key) if key_fits => json!({"pointer": join_pointer(parent, key), "shape": shape(item)}),
        Some(_) => {
            let (key_pointer, pointer) = pointer::entry(parent, position);
            json!({"pointer": pointer, "shape": shape(item), "key_pointer": key_pointer})
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use serde_json::Map;

    use super::*;
    use crate::{result::tests::awkward_json, testing::seeded};

    /// Rebuilds the value at `pointer` from pages alone, checking each page's size.
    fn read(data: &Value, pointer: &str, max_chars: usize) -> Value {
        let (mut text, mut array, mut object) = (String::new(), Vec::new(), Map::new());
        let mut offset = 0;
        loop {
            let page = page(data, pointer, offset, max_chars).unwrap();
            let size = page.to_string().chars().count();
            assert!(size <= max_chars.max(MIN_ROOM + 200 + 2 * quoted_chars(pointer)), "{size} characters: {page}");
            match &page["value"] {
                Value::String(part) => text += part,
                Value::Array(part) => array.extend(part.clone()),
                Value::Object(part) => object.extend(part.clone()),
                scalar => return scalar.clone(),
            }
            for reference in page["too_large"].as_array().unwrap() {
                let pointer = reference["pointer"].as_str().unwrap();
                let (item, token) = (read(data, pointer, max_chars), pointer.rsplit('/').next().unwrap());
                if let Some(key_pointer) = reference["key_pointer"].as_str() {
                    object.insert(read(data, key_pointer, max_chars).as_str().unwrap().into(), item);
                } else if page["type"] == "array" {
                    array[token.parse::<usize>().unwrap()] = item;
                } else {
                    object[&token.replace("~1", "/").replace("~0", "~")] = item;
                }
            }
            let Some(next) = page["next_offset"].as_u64() else {
                return match page["type"].as_str().unwrap() {
                    "array" => array.into(),
                    "object" => object.into(),
                    "number" => text.parse().unwrap(),
                    _ => text.into(),
                };
            };
            assert!(next as usize > offset);
            offset = next as usize;
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn pages_reassemble_to_the_whole(data in awkward_json(), max_chars in 0..3000usize) {
            prop_assert_eq!(read(&data, "", max_chars), data);
        }
    }

    #[test]
    fn a_page_is_filled_with_whole_items() {
        let data = json!({"rows": (1000..9000).collect::<Vec<_>>()});
        let page = page(&data, "/rows", 10, 1000).unwrap();
        assert!((995..=1000).contains(&page.to_string().chars().count()), "{}", page.to_string().chars().count());
        assert_eq!((&page["total"], &page["value"][0]), (&json!(8000), &json!(1010)));
        assert_eq!(page["next_offset"], 10 + page["value"].as_array().unwrap().len());
    }

    #[test]
    fn an_oversized_item_is_pointed_to_and_its_neighbours_are_shown() {
        let data = json!({"count": 1, "a/b": "x".repeat(5000), "done": true});
        let expected = json!({
            "pointer": "", "type": "object", "total": 3, "offset": 0, "next_offset": null,
            "value": {"count": 1, "a/b": PLACEHOLDER, "done": true},
            "too_large": [{"pointer": "/a~1b", "shape": "string of 5000 characters"}],
        });
        assert_eq!(page(&data, "/", 0, 1000).unwrap(), expected);
    }

    #[test]
    fn an_offset_past_the_end_names_the_last() {
        let failure = page(&json!([1, 2, 3]), "", usize::MAX, 1000).unwrap_err();
        assert!(failure.message.contains("past the end of this array of 3 items; the last offset is 2"));
        assert_eq!(page(&json!([]), "", 0, 1000).unwrap()["value"], json!([]));
    }

    fn page(data: &Value, pointer: &str, offset: usize, max_chars: usize) -> Result<Value, Failure> {
        super::page(JsonText::of(data).view(), pointer, offset, max_chars).map(|page| page.view().to_value())
    }
}
