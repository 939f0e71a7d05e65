//! Prepares a call's arguments for display to the person who must judge them. A model wrote the call, and may have
//! written it to mislead.
//!
//! No value can push a shorter one out of sight, hide a character, or change the order in which digits are drawn.

use std::{cmp::Reverse, sync::LazyLock};

use regex::Regex;
use serde::Serialize;
use serde_json::Value;

use crate::{json::JsonView, text::pattern};

/// A row that takes more characters than this to draw comes after all the shorter ones.
const LONG_CHARS: usize = 200;

// An object or a list is split into rows only within these limits, and is otherwise one row of JSON. Every row repeats
// the names above it, so without them a small request could make an enormous page.
const MAX_ROWS: usize = 2000;
const MAX_PREFIX_BYTES: usize = 100;
const MAX_LIST_ROWS: usize = 50;

/// The blocks that Unicode reserves for scripts that are written from right to left.
const RIGHT_TO_LEFT: &str = r"[\u0590-\u08FF\uFB1D-\uFDFF\uFE70-\uFEFF\u{10800}-\u{10FFF}\u{1E800}-\u{1EFFF}]";

/// Matches either characters that must be escaped (the first group), or a phrase of right-to-left words.
static SPECIAL_TEXT: LazyLock<Regex> = LazyLock::new(|| {
    // These are control, format and unassigned characters, every space but the plain one, the blank Braille pattern and
    // the object replacement character.
    let invisible = r"[[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}\u2800\uFFFC]--\x20]+";
    // A tall stack of combining accents would be drawn over the neighbouring rows.
    let stacked_marks = r"\p{M}{5,}";
    let letter = format!(r"[{RIGHT_TO_LEFT}&&\p{{L}}][{RIGHT_TO_LEFT}&&\p{{M}}]{{0,4}}");
    let between = format!(r"[\x20,.'\-[{RIGHT_TO_LEFT}&&\p{{P}}]]*");
    pattern(&format!("({invisible}|{stacked_marks})|{letter}(?:{between}{letter})*"))
});

static RIGHT_TO_LEFT_RUN: LazyLock<Regex> = LazyLock::new(|| pattern(&format!("{RIGHT_TO_LEFT}+")));

/// One argument, or one part of a nested argument.
#[derive(Debug, Serialize)]
pub struct ArgumentRow {
    /// A path such as `lines[0].sku`. A name that is not a plain ASCII word is in quotes.
    pub name: String,
    /// The value as JSON, so that `"5"` differs from `5`, and the ends of a text can be seen.
    pub value: String,
    /// Whether the name and the value take more than [`LONG_CHARS`] characters to draw.
    pub is_long: bool,
}

/// A stretch of a text that is all drawn in the same way.
pub enum TextSegment<'a> {
    /// Text that must be drawn from left to right in the order in which it is stored, whatever stands around it.
    Plain(&'a str),
    /// Words that read from right to left. They hold no digit.
    RightToLeft(&'a str),
    /// Characters that are invisible or would cover others, written as JSON escapes.
    Escaped(String),
}

impl TextSegment<'_> {
    fn text(&self) -> &str {
        match self {
            Self::Plain(text) | Self::RightToLeft(text) => text,
            Self::Escaped(text) => text,
        }
    }
}

/// Flattens the arguments into rows, with the short rows first. Nothing is left out.
pub fn rows(arguments: JsonView) -> Vec<ArgumentRow> {
    let (mut rows, mut rows_left) = (Vec::new(), MAX_ROWS);
    if arguments.json() != "{}" {
        add_rows(String::new(), arguments, &mut rows_left, &mut rows);
    }
    rows.sort_by_key(|row| row.is_long);
    rows
}

/// Adds a value as one row, or as the rows of its parts. `name` is the value's path, which is empty at the root.
fn add_rows(name: String, value: JsonView, rows_left: &mut usize, rows: &mut Vec<ArgumentRow>) {
    let max_parts = if name.len() > MAX_PREFIX_BYTES { 0 } else { *rows_left };
    let mut parts = Vec::new();
    if value.written_entries().nth(max_parts).is_none() {
        parts.extend(value.entries().map(|(key, field)| (field_name(&name, &key), field)));
        // Small fields go first, so that a large one cannot use up the rows before them.
        parts.sort_by_cached_key(|(_, field)| count_values(*field));
    }
    if value.items().nth(max_parts.min(MAX_LIST_ROWS)).is_none() {
        parts.extend(value.items().enumerate().map(|(index, item)| (format!("{name}[{index}]"), item)));
    }
    if parts.is_empty() {
        let (name, value) = (if name.is_empty() { "(all)".into() } else { name }, value.json().to_owned());
        let is_long = is_long(&format!("{name}{value}"));
        return rows.push(ArgumentRow { name, value, is_long });
    }
    *rows_left -= parts.len();
    for (name, part) in parts {
        add_rows(name, part, rows_left, rows);
    }
}

fn is_long(text: &str) -> bool {
    let exceeds = |count: usize| count > LONG_CHARS;
    // Escapes only lengthen a text, so one that is long already need not be searched.
    exceeds(text.chars().count()) || exceeds(segments(text).map(|segment| segment.text().chars().count()).sum())
}

fn field_name(parent: &str, key: &str) -> String {
    let is_word = !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
    let own = if is_word { key.into() } else { Value::from(key).to_string() };
    if parent.is_empty() { own } else { format!("{parent}.{own}") }
}

fn count_values(value: JsonView) -> usize {
    value.scalars().filter(|scalar| !scalar.is_key).count().max(1)
}

/// Moves the long fields of every object to its start, because a terminal keeps the end of its output in sight.
pub fn put_long_fields_first(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            let mut sorted: Vec<_> = std::mem::take(fields).into_iter().collect();
            sorted.iter_mut().for_each(|(_, field)| put_long_fields_first(field));
            sorted.sort_by_cached_key(|(key, field)| Reverse((key.len() + field.to_string().len()).max(LONG_CHARS)));
            fields.extend(sorted);
        }
        Value::Array(items) => items.iter_mut().for_each(put_long_fields_first),
        _ => {}
    }
}

/// Splits a text into segments, by how each must be drawn.
pub fn segments(mut text: &str) -> impl Iterator<Item = TextSegment<'_>> {
    let next = move || {
        let found = SPECIAL_TEXT.captures(text);
        let span = found.as_ref().map_or(text.len()..text.len(), |found| found.get_match().range());
        let (plain, special) = (&text[..span.start], &text[span.clone()]);
        text = &text[span.end..];
        let must_escape = found.is_some_and(|found| found.get(1).is_some());
        let special =
            if must_escape { TextSegment::Escaped(escape(special)) } else { TextSegment::RightToLeft(special) };
        (span.end > 0).then_some([TextSegment::Plain(plain), special])
    };
    std::iter::from_fn(next).flatten().filter(|segment| !segment.text().is_empty())
}

/// Escapes the characters that are invisible or would end a line. A line of JSON keeps its meaning.
pub fn escape_invisible(line: &str) -> String {
    segments(line).fold(String::new(), |escaped, segment| escaped + segment.text())
}

/// Makes one line safe to print in a terminal. A line of JSON keeps its meaning.
///
/// Terminals differ in whether they reorder right-to-left text, and cannot be told not to. So such text is left
/// readable only where reordering could move nothing else: when it is the line's only such phrase, and no digit follows
/// it. Otherwise it is escaped.
pub fn for_terminal(line: &str) -> String {
    let segments: Vec<_> = segments(line).collect();
    let line: String = segments.iter().map(TextSegment::text).collect();
    let Some(first) = RIGHT_TO_LEFT_RUN.find(&line) else { return line };
    let phrase = segments.iter().find(|segment| matches!(segment, TextSegment::RightToLeft(_)));
    let after_phrase = phrase.and_then(|phrase| line[first.start()..].strip_prefix(phrase.text()));
    if after_phrase.is_some_and(|rest| !rest.contains(char::is_numeric) && !RIGHT_TO_LEFT_RUN.is_match(rest)) {
        return line;
    }
    RIGHT_TO_LEFT_RUN.replace_all(&line, |run: &regex::Captures| escape(&run[0])).into()
}

fn escape(text: &str) -> String {
    text.encode_utf16().map(|unit| if unit == 0x0A { r"\n".into() } else { format!(r"\u{unit:04x}") }).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn listed(arguments: &Value) -> Vec<String> {
        rows(crate::json::JsonText::of(arguments).view())
            .iter()
            .map(|row| format!("{}: {}", row.name, row.value))
            .collect()
    }

    #[test]
    fn different_paths_have_different_names() {
        assert_eq!(
            listed(&json!({"l": [1, "1"], "a": {"b": null}, "a.b": {}, "": [], "l[0]": 2, "\u{430}": 3})),
            ["a.b: null", r#""a.b": {}"#, r#""": []"#, r#""l[0]": 2"#, "\"\u{430}\": 3", "l[0]: 1", r#"l[1]: "1""#]
        );
    }

    #[test]
    fn rows_stay_in_proportion_to_the_request() {
        let wide = vec![vec![vec![0; 50]; 50]; 50];
        let arguments = json!({"n".repeat(10_000): wide, "wide": wide, "amount": 5});
        let listed = listed(&arguments);
        assert_eq!(listed[0], "amount: 5");
        assert!(listed.len() <= MAX_ROWS && listed.concat().len() < 2 * arguments.to_string().len());
    }

    #[test]
    fn a_terminal_keeps_right_to_left_words_only_where_they_move_nothing() {
        for line in ["to: \"שלום, עולם!\"", "line2: \"مرحبا\"", "café 库存 😀 e\u{301}"] {
            assert_eq!(for_terminal(line), line);
        }
        assert_eq!(for_terminal("\"א\": \"ב\""), r#""\u05d0": "\u05d1""#);
        assert_eq!(for_terminal("א 1 2"), r"\u05d0 1 2");
        assert_eq!(for_terminal("١ ٢"), r"\u0661 \u0662");
        assert_eq!(for_terminal("\u{378}\u{e000}\u{a0}\u{7f}\u{fe0f}\n"), r"\u0378\ue000\u00a0\u007f\ufe0f\n");
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn json_for_a_terminal_keeps_its_value_and_hides_nothing(
            text in r"(?s:.|[\\u 1א-ת\u0301\u200b\u202e\u{e0041}]){0,24}",
        ) {
            let value = json!({&text: [&text]});
            let line = for_terminal(&value.to_string());
            prop_assert_eq!(serde_json::from_str::<Value>(&line).unwrap(), value);
            prop_assert!(!line.contains(|c: char| c.is_control() || "\u{200b}\u{202e}\u{e0041}".contains(c)), "{}", line);
        }
    }
}
