//! Masks `x-sensitive` values. The arguments may be invalid here, so wherever their shape is unclear, more is masked.
//!
//! Each public function returns the text of the strings and numbers that it replaced, so that callers can mask those in
//! logs and errors too.

use std::{collections::BTreeSet, sync::LazyLock};

use regex::Regex;
use serde_json::Value;

use super::{
    graph::{Graph, NodeId, ROOT},
    types::Types,
};
use crate::{json, text::MASK};

/// Masks the parts of `value` that the schema marks as sensitive.
pub fn mask(graph: &Graph, value: &mut Value) -> Vec<String> {
    let mut masker = Masker { graph, found: Vec::new(), text_depth: 0 };
    if graph[ROOT].holds_sensitive {
        masker.visit(value, &graph.possibly_applied(vec![ROOT]));
    }
    masker.found
}

/// Masks without a schema: the fields that have one of these lower-case names, and any text that may be JSON with such
/// a field. Such text is replaced whole and is not returned.
pub fn mask_by_name(value: &mut Value, names: &BTreeSet<String>) -> Vec<String> {
    let is_key = |after: &str| after.trim_start_matches(['"', '\'', '\\', ' ']).starts_with(':');
    let mentions = |text: &str| names.iter().any(|name| text.split(name.as_str()).skip(1).any(is_key));
    let mut found = Vec::new();
    match value {
        Value::String(text) if text.contains('{') && mentions(&text.to_lowercase()) => *value = MASK.into(),
        Value::Array(items) => found.extend(items.iter_mut().flat_map(|item| mask_by_name(item, names))),
        Value::Object(fields) => {
            for (name, field) in fields {
                if names.contains(&name.to_lowercase()) {
                    collect_texts(std::mem::replace(field, MASK.into()), &mut found);
                } else {
                    found.extend(mask_by_name(field, names));
                }
            }
        }
        _ => {}
    }
    found
}

/// Masks a value and all that is inside it.
pub fn mask_whole(value: &mut Value) -> Vec<String> {
    let mut found = Vec::new();
    if !value.is_null() {
        collect_texts(std::mem::replace(value, MASK.into()), &mut found);
    }
    found
}

/// Masks one field in text that may be JSON, whole or broken. The rest of the text stays, or a model could use the
/// field to hide it from an approver.
pub fn mask_in_text(text: &mut String, name: &str) -> Vec<String> {
    /// Matches the value after a key. An object or a list is taken to run to the end of the text.
    static VALUE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#"(?s)^\s*:\s*(?:"((?:[^"\\]|\\.)*)|([{\[].*|[^,}\s]+))"#).unwrap());
    let (key, mut found) = (format!("\"{name}\""), Vec::new());
    if !text.contains('{') || !text.contains(&key) {
        return found;
    }
    let (mut masked, mut rest) = (String::new(), &text[..]);
    while let Some((before, after)) = rest.split_once(&key) {
        masked.extend([before, &key]);
        rest = after;
        if let Some(value) = VALUE.captures(after).and_then(|it| it.get(1).or(it.get(2))) {
            masked.extend([&after[..value.start()], MASK]);
            found.push(value.as_str().into());
            rest = &after[value.end()..];
        }
    }
    *text = masked + rest;
    found
}

struct Masker<'a> {
    graph: &'a Graph,
    found: Vec<String>,
    /// How many strings of JSON text are open around the current value.
    text_depth: usize,
}

impl Masker<'_> {
    /// Masks `value`, to which any of `ids` may apply. `ids` is empty where the schema says nothing.
    fn visit(&mut self, value: &mut Value, ids: &[NodeId]) {
        let graph = self.graph;
        let nodes = || ids.iter().map(|&id| &graph[id]);
        if nodes().any(|node| node.sensitive) {
            return self.replace(value);
        }
        let holds_sensitive = nodes().any(|node| node.holds_sensitive);
        if holds_sensitive && !self.is_laid_out_as_declared(value, ids) {
            // The value is masked whole. If it is JSON text, the skill will see the values inside and may log them, so
            // they are collected too.
            if self.text_depth < 2
                && let Some(mut decoded) =
                    value.as_str().and_then(|text| json::parse(text.as_bytes(), json::MAX_NESTING).ok())
            {
                self.text_depth += 1;
                self.visit(&mut decoded, ids);
                self.text_depth -= 1;
            }
            return self.replace(value);
        }
        match value {
            Value::Object(fields) => {
                for (key, field) in fields {
                    let is_declared = nodes().any(|node| node.properties.contains_key(key));
                    // A model may put a value at the wrong level, or change the letter case of its key.
                    if !is_declared && graph.sensitive_names.iter().any(|name| name.eq_ignore_ascii_case(key)) {
                        self.replace(field);
                    } else {
                        self.visit(field, &graph.possibly_applied_to_field(ids, key));
                    }
                }
            }
            Value::Array(items) => {
                for (index, item) in items.iter_mut().enumerate() {
                    self.visit(item, &graph.possibly_applied_to_item(ids, index));
                }
            }
            Value::String(text) if ids.is_empty() => {
                self.found.extend(graph.sensitive_names.iter().flat_map(|name| mask_in_text(text, name)));
            }
            _ => {}
        }
    }

    /// Whether the schema tells which parts of `value` are the sensitive ones.
    fn is_laid_out_as_declared(&self, value: &Value, ids: &[NodeId]) -> bool {
        let is_json_text = value.as_str().is_some_and(|text| text.contains(['{', '[']));
        let typed = || ids.iter().map(|&id| self.graph[id].types).filter(|types| *types != Types::ANY);
        !is_json_text && (typed().any(|types| types.admits(value)) || value.is_object() && typed().next().is_none())
    }

    fn replace(&mut self, value: &mut Value) {
        self.found.extend(mask_whole(value));
    }
}

/// Adds the text of every number and non-empty string in `value` to `found`.
fn collect_texts(value: Value, found: &mut Vec<String>) {
    match value {
        Value::String(text) if !text.is_empty() => found.push(text),
        Value::Number(number) => found.push(number.to_string()),
        Value::Array(items) => items.into_iter().for_each(|item| collect_texts(item, found)),
        Value::Object(fields) => fields.into_iter().for_each(|(_, field)| collect_texts(field, found)),
        _ => {}
    }
}
