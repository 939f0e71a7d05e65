//! Reads YAML into JSON values, and edits it in place. This is the only module that knows the YAML library.

pub mod edit;
mod error;
mod events;
mod fence;
mod outline;
#[cfg(test)]
mod tests;

pub use error::Error;
pub use fence::Fence;
use outline::{OutlineNode, outline};
use serde::Deserialize;
use serde_json::Value;

/// Decodes a file as UTF-8, and [normalizes](normalize) it.
pub fn decode(bytes: Vec<u8>) -> Result<String, Error> {
    match String::from_utf8(bytes) {
        Ok(text) if !text.contains('\0') => Ok(normalize(&text)),
        // UTF-16 without a byte-order mark is valid UTF-8 too, but it is full of NULs.
        Ok(text) if text.matches('\0').count() < text.len() / 4 => {
            let line = text.lines().take_while(|line| !line.contains('\0')).count() + 1;
            Err(Error::at(line, "the file holds a NUL character; remove it, and save the file as UTF-8"))
        }
        _ => Err(Error {
            line: None,
            message: "the file is in UTF-16 or another encoding that is not UTF-8; save it as UTF-8".into(),
        }),
    }
}

/// Removes a text's byte-order mark, and turns its line ends into `\n`.
pub fn normalize(text: &str) -> String {
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n")
}

/// Parses a text as [`YamlDocument::parse`] does, and keeps only its value.
pub fn parse(text: &str, max_nesting: usize) -> Result<Value, Error> {
    YamlDocument::parse(text, max_nesting).map(|document| document.value)
}

/// Writes a value as one line of YAML. JSON is YAML too, once the characters that YAML refuses or takes for line breaks
/// are escaped.
pub fn one_line(value: &Value) -> String {
    let is_unsafe =
        |c: char| c.is_control() || matches!(c, '\u{2028}' | '\u{2029}' | '\u{FEFF}' | '\u{FFFE}' | '\u{FFFF}');
    let escape = |c: char| if is_unsafe(c) { format!("\\u{:04x}", c as u32) } else { c.into() };
    value.to_string().chars().map(escape).collect()
}

/// A parsed value, with the line and the spelling of each of its parts.
#[derive(Debug, Default)]
pub struct YamlDocument {
    pub value: Value,
    outline: OutlineNode,
}

impl YamlDocument {
    /// A document that was never text, and so has no lines.
    pub fn of(value: Value) -> Self {
        Self { value, outline: OutlineNode::default() }
    }

    /// Parses one document. It refuses duplicate keys, applies `<<` merges, and keeps every digit of a number. A
    /// Markdown fence around the document is ignored.
    pub fn parse(text: &str, max_nesting: usize) -> Result<Self, Error> {
        let text = fence::without_fence(text.trim_start_matches('\u{feff}'));
        Self::parse_unfenced(&text, max_nesting).map_err(|error| {
            // With other text beside a fence, nothing says which part is meant as the file.
            let message = "this Markdown fence has text on both sides; keep only the YAML, without the fence";
            match fence::first_fence_line(&text).filter(|line| Some(*line) <= error.line) {
                Some(line) => Error::at(line, message),
                None => error,
            }
        })
    }

    fn parse_unfenced(text: &str, max_nesting: usize) -> Result<Self, Error> {
        let outline = outline(text, max_nesting)?;
        let mut documents = serde_yaml::Deserializer::from_str(text).map(Value::deserialize);
        let mut value = documents.next().transpose().map_err(|error| explain(&error, text))?.unwrap_or_default();
        if let Some(error) = documents.find_map(Result::err) {
            return Err(explain(&error, text));
        }
        restore_digits_and_merge(&mut value, Some(&outline))?;
        Ok(Self { value, outline })
    }

    /// The line of the value at a path of keys and positions, or of the nearest value around it.
    pub fn line(&self, path: &[&str]) -> Option<usize> {
        let steps = path.iter().scan(&self.outline, |node, step| {
            *node = node.child(step)?;
            Some(node.line)
        });
        steps.last()
    }

    /// A scalar as it was typed, so that `1.10` and `0x1F` are not taken for numbers.
    pub fn source(&self, path: &[&str]) -> Option<&str> {
        path.iter().try_fold(&self.outline, |node, step| node.child(step))?.text()
    }
}

/// Restores the digits that a float lost, and applies merges.
fn restore_digits_and_merge(value: &mut Value, node: Option<&OutlineNode>) -> Result<(), Error> {
    let child = |step: &str| node?.child(step);
    match value {
        Value::Number(number) => {
            if let Some(exact) = node.and_then(|node| node.text()?.parse().ok()) {
                *number = exact;
            }
        }
        Value::Array(items) => {
            // A list has room for four items from the start, which adds up in a file of many short ones.
            items.shrink_to_fit();
            for (position, item) in items.iter_mut().enumerate() {
                restore_digits_and_merge(item, child(&position.to_string()))?;
            }
        }
        Value::Object(entries) => {
            entries.iter_mut().try_for_each(|(key, value)| restore_digits_and_merge(value, child(key)))?;
            let merged = match entries.shift_remove("<<") {
                Some(Value::Array(several)) => several,
                one => Vec::from_iter(one),
            };
            for mapping in merged {
                let Value::Object(mapping) = mapping else {
                    let message = "`<<` takes a mapping or a list of mappings, as in `<<: *defaults`".into();
                    return Err(Error { line: child("<<").map(|node| node.line), message });
                };
                for (key, value) in mapping {
                    entries.entry(key).or_insert(value);
                }
            }
        }
        _ => {}
    }
    Ok(())
}

/// Reports an error in the parser's own words, and adds the likely cause where the line shows one.
fn explain(error: &serde_yaml::Error, text: &str) -> Error {
    let line = error.location().map(|at| at.line());
    let words = error.to_string();
    // The parser often notices a mistake only on the line after it.
    let near: Vec<_> = text.lines().take(line.unwrap_or(0)).skip(line.unwrap_or(0).saturating_sub(2)).collect();
    let shows = |test: fn(&str) -> bool| near.iter().any(|line| test(line));
    let cause = if shows(|line| line.trim_start_matches(' ').starts_with('\t')) {
        "; indent with spaces, not tabs"
    } else if shows(|line| line.starts_with("<<<<<<<")) {
        "; the file holds an unresolved merge conflict"
    } else if shows(|line| line.contains('：') && !line.contains(": ")) {
        "; write `: ` after a key, not the full-width `：`"
    } else if shows(|line| line.contains(":\u{a0}") || line.starts_with('\u{a0}')) {
        "; use ordinary spaces, not no-break spaces"
    } else if words.contains("scanning an alias") {
        "; put quotes around a key or a value that starts with `*`"
    } else if words.contains("invalid type: enum") {
        "; tags are not supported, so put quotes around a value that starts with `!`"
    } else if words.contains("mapping values are not allowed") {
        "; check the indentation, and put quotes around a value that contains `: `"
    } else {
        ""
    };
    Error { line, message: format!("{}{cause}", crate::text::clip(&words, 300)) }
}
