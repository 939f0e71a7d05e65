//! Writes new values in the manner of the document that gets them.

use serde_json::Value;

use super::spans::{Shape, Span};
use crate::text::is_in;

/// Words that some reader of YAML takes for something other than text.
const SPECIAL_WORDS: &str = "y n yes no on off true false null";

pub struct Style {
    pub newline: &'static str,
    /// How much further a nested mapping is indented than its key.
    mapping_indent: usize,
    /// The same for the dashes of a sequence. It may be zero.
    sequence_indent: usize,
    /// Whether the document is written as JSON is, which it should then remain.
    quotes_keys: bool,
}

impl Style {
    pub fn of(text: &str, root: &Span) -> Self {
        let all = root.descendants();
        let indent_of = |shape: Shape| {
            let blocks = all.iter().filter(|span| span.shape == Shape::Mapping { is_flow: false });
            let entry = blocks.flat_map(|block| block.children.chunks(2)).find(|entry| entry[1].shape == shape)?;
            indentation(text, entry[1].children[0].bytes.start).checked_sub(column(text, entry[0].bytes.start))
        };
        let mapping_indent = indent_of(Shape::Mapping { is_flow: false }).filter(|indent| *indent > 0);
        let sequence_indent = indent_of(Shape::Sequence { is_flow: false });
        Self {
            newline: if text.split('\n').next().is_some_and(|line| line.ends_with('\r')) { "\r\n" } else { "\n" },
            mapping_indent: mapping_indent.or(sequence_indent.filter(|indent| *indent > 0)).unwrap_or(2),
            sequence_indent: sequence_indent.or(mapping_indent).unwrap_or(2),
            quotes_keys: root.is_flow()
                && root.children.iter().take(1).any(|key| text[key.bytes.clone()].starts_with('"')),
        }
    }

    /// A line break, and the spaces up to `column`.
    pub fn next_line(&self, column: usize) -> String {
        format!("{}{:column$}", self.newline, "")
    }

    /// A value on one line. Text is always quoted, so that nothing in it can be read as YAML.
    pub fn flow(&self, value: &Value) -> String {
        match value {
            Value::String(text) => quoted(text),
            Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(|it| self.flow(it))).join(", ")),
            Value::Object(entries) => {
                format!("{{{}}}", Vec::from_iter(entries.iter().map(|(key, it)| self.flow_entry(key, it))).join(", "))
            }
            other => other.to_string(),
        }
    }

    pub fn flow_entry(&self, key: &str, value: &Value) -> String {
        format!("{}: {}", self.key(key), self.flow(value))
    }

    /// An entry of a block mapping whose keys are at `column`.
    pub fn block_entry(&self, key: &str, value: &Value, column: usize) -> String {
        match self.block_lines(value, column) {
            Some(lines) => format!("{}:{lines}", self.key(key)),
            None => self.flow_entry(key, value),
        }
    }

    /// The lines of a collection below a key at `column`, each after its line break. Any other value has none.
    pub fn block_lines(&self, value: &Value, column: usize) -> Option<String> {
        let (dashes, keys) = (column + self.sequence_indent, column + self.mapping_indent);
        let lines: String = match value {
            Value::Array(items) => items.iter().map(|it| self.next_line(dashes) + "- " + &self.flow(it)).collect(),
            Value::Object(entries) => {
                entries.iter().map(|(key, it)| self.next_line(keys) + &self.block_entry(key, it, keys)).collect()
            }
            _ => String::new(),
        };
        (!lines.is_empty()).then_some(lines)
    }

    fn key(&self, key: &str) -> String {
        let is_word = key.starts_with(|c: char| c.is_ascii_alphabetic())
            && key.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '_' | '-'))
            && !is_in(SPECIAL_WORDS, &key.to_lowercase());
        if is_word && !self.quotes_keys { key.into() } else { quoted(key) }
    }
}

fn quoted(text: &str) -> String {
    crate::yaml::one_line(&text.into())
}

/// The start of the line that holds the byte at `offset`.
pub fn line_start(text: &str, offset: usize) -> usize {
    text[..offset].rfind('\n').map_or(0, |at| at + 1)
}

pub fn column(text: &str, offset: usize) -> usize {
    text[line_start(text, offset)..offset].chars().count()
}

/// The spaces at the start of the line that holds the byte at `offset`.
pub fn indentation(text: &str, offset: usize) -> usize {
    text[line_start(text, offset)..].bytes().take_while(|byte| *byte == b' ').count()
}
