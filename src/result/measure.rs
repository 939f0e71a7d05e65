//! Measures values as JSON, and describes their sizes in words.

use std::io;

use serde::Serialize;
use serde_json::Value;

use crate::json::type_name;

/// The length of `value` as JSON.
pub fn chars(value: &(impl Serialize + ?Sized)) -> usize {
    chars_within(value, usize::MAX).unwrap_or(usize::MAX)
}

/// The length of `value` as JSON, or `None` as soon as it is known to pass `limit`.
pub fn chars_within(value: &(impl Serialize + ?Sized), limit: usize) -> Option<usize> {
    let mut counter = CharCounter { chars: 0, limit };
    serde_json::to_writer(&mut counter, value).ok().map(|()| counter.chars)
}

/// A writer that only counts UTF-8 characters, and fails once they pass `limit`.
struct CharCounter {
    chars: usize,
    limit: usize,
}

impl io::Write for CharCounter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let starts_a_character = |byte: &&u8| **byte & 0xC0 != 0x80;
        self.chars += bytes.iter().filter(starts_a_character).count();
        if self.chars > self.limit { Err(io::ErrorKind::FileTooLarge.into()) } else { Ok(bytes.len()) }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The longest start of `text` that takes at most `room` characters between the quotes of a JSON string.
pub fn prefix(text: &str, room: usize) -> &str {
    let mut used = 0;
    let end = text.char_indices().find(|(_, character)| {
        used += chars(character) - 2;
        used > room
    });
    end.map_or(text, |(end, _)| &text[..end])
}

/// Describes a value by its type and size, such as `array of 3 items`.
pub fn shape(value: &Value) -> String {
    match value {
        Value::String(text) => format!("string of {}", count(text.chars().count(), "character")),
        Value::Array(items) => format!("array of {}", count(items.len(), "item")),
        Value::Object(entries) => format!("object with {}", count(entries.len(), "key")),
        scalar => type_name(scalar).into(),
    }
}

/// Writes a number with its noun, such as `1 item` or `3 items`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
