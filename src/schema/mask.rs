//! Masks `x-sensitive` values. Arguments may be invalid here, so in doubt it masks more.

use std::{collections::BTreeSet, sync::LazyLock};

use regex::Regex;
use serde_json::Value;

use super::{
    graph::{Graph, Id, ROOT},
    types::Types,
};
use crate::{json, text::MASK};

pub fn mask(graph: &Graph, value: &mut Value) -> Vec<String> {
    let mut masker = Masker { graph, found: Vec::new(), inside_text: 0 };
    if graph[ROOT].holds_sensitive {
        masker.visit(value, &graph.possible(vec![ROOT]));
    }
    masker.found
}

/// With no schema: masks the fields with one of these lower-case names, and text that may be JSON with such a field.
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
                    collect(std::mem::replace(field, MASK.into()), &mut found);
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
        collect(std::mem::replace(value, MASK.into()), &mut found);
    }
    found
}

/// Masks a field in text that may be JSON, whole or broken. The rest stays, or a model could hide it from an approver.
pub fn mask_in_text(text: &mut String, name: &str) -> Vec<String> {
    /// The end of an object or a list is not looked for.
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
    inside_text: usize,
}

impl Masker<'_> {
    /// `ids` is empty where the schema says nothing.
    fn visit(&mut self, value: &mut Value, ids: &[Id]) {
        let graph = self.graph;
        let nodes = || ids.iter().map(|&id| &graph[id]);
        if nodes().any(|node| node.sensitive) {
            return self.replace(value);
        }
        let holds_sensitive = nodes().any(|node| node.holds_sensitive);
        if holds_sensitive && !self.is_laid_out_as_declared(value, ids) {
            // The skill will see the values inside the text, and may log them.
            if self.inside_text < 2
                && let Some(mut decoded) =
                    value.as_str().and_then(|text| json::parse(text.as_bytes(), json::MAX_NESTING).ok())
            {
                self.inside_text += 1;
                self.visit(&mut decoded, ids);
                self.inside_text -= 1;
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
                        self.visit(field, &graph.possible_field(ids, key));
                    }
                }
            }
            Value::Array(items) => {
                for (index, item) in items.iter_mut().enumerate() {
                    self.visit(item, &graph.possible_item(ids, index));
                }
            }
            Value::String(text) if ids.is_empty() => {
                self.found.extend(graph.sensitive_names.iter().flat_map(|name| mask_in_text(text, name)));
            }
            _ => {}
        }
    }

    /// Whether the schema tells which parts of `value` are the sensitive ones.
    fn is_laid_out_as_declared(&self, value: &Value, ids: &[Id]) -> bool {
        let is_json_text = value.as_str().is_some_and(|text| text.contains(['{', '[']));
        let typed = || ids.iter().map(|&id| self.graph[id].types).filter(|types| *types != Types::ANY);
        !is_json_text && (typed().any(|types| types.admits(value)) || value.is_object() && typed().next().is_none())
    }

    fn replace(&mut self, value: &mut Value) {
        self.found.extend(mask_whole(value));
    }
}

fn collect(value: Value, found: &mut Vec<String>) {
    match value {
        Value::String(text) if !text.is_empty() => found.push(text),
        Value::Number(number) => found.push(number.to_string()),
        Value::Array(items) => items.into_iter().for_each(|item| collect(item, found)),
        Value::Object(fields) => fields.into_iter().for_each(|(_, field)| collect(field, found)),
        _ => {}
    }
}
