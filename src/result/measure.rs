//! Measures values as JSON, and describes their sizes in words.

use crate::json::{JsonKind, JsonView};

/// The length of `value` as JSON.
pub fn chars(value: JsonView) -> usize {
    value.json().chars().count()
}

/// The length of `value` as JSON, or `None` if it passes `limit`. A very long value is not read.
pub fn chars_within(value: JsonView, limit: usize) -> Option<usize> {
    (value.json().len() / char::MAX_LEN_UTF8 <= limit).then(|| chars(value)).filter(|chars| *chars <= limit)
}

/// The length of `text` as a JSON string.
pub fn quoted_chars(text: &str) -> usize {
    text.chars().map(escaped_chars).sum::<usize>() + 2
}

fn escaped_chars(character: char) -> usize {
    match character {
        '"' | '\\' | '\n' | '\r' | '\t' | '\u{8}' | '\u{c}' => 2,
        ..' ' => r"\u0000".len(),
        _ => 1,
    }
}

/// The longest start of `text` that takes at most `room` characters between the quotes of a JSON string.
pub fn prefix(text: &str, room: usize) -> &str {
    let mut used = 0;
    let end = text.char_indices().find(|(_, character)| {
        used += escaped_chars(*character);
        used > room
    });
    end.map_or(text, |(end, _)| &text[..end])
}

/// Describes a value by its type and size, such as `array of 3 items`.
pub fn shape(value: JsonView) -> String {
    match (value.kind(), value.as_text()) {
        (_, Some(text)) => format!("string of {}", count(text.chars().count(), "character")),
        (JsonKind::Array, _) => format!("array of {}", count(value.items().count(), "item")),
        (JsonKind::Object, _) => format!("object with {}", count(value.written_entries().count(), "key")),
        _ => value.type_name().into(),
    }
}

/// Writes a number with its noun, such as `1 item` or `3 items`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
