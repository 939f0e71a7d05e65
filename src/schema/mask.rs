//! Masks `x-sensitive` values. The arguments may be invalid here, so wherever their shape is unclear, more is masked.
//!
//! Each public function returns the text of the strings and numbers that it replaced, so that callers can mask those in
//! logs and errors too.

use std::{collections::BTreeSet, sync::LazyLock};

use regex::Regex;
use serde_json::Value;

use super::{
    graph::{Graph, NodeId, ROOT},
    instance::Instance,
    types::Types,
};
use crate::{
    json::{self, JsonKind, JsonText},
    text::{MASK, pattern},
};

/// How many strings of JSON text, one inside the other, are searched for sensitive values.
const MAX_TEXT_DEPTH: usize = 2;

/// Masks the parts of `value` that the schema marks as sensitive.
pub fn mask(graph: &Graph, value: &mut Value) -> Vec<String> {
    let mut masker = Masker { graph, found: Vec::new() };
    masker.visit(value, &Sensitivity::of_root(graph, Instance::Tree(value)));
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
        LazyLock::new(|| pattern(r#"(?s)^\s*:\s*(?:"((?:[^"\\]|\\.)*)|([{\[].*|[^,}\s]+))"#));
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

/// How much of one part of a value is masked. It lets a walk know that without making a masked copy.
#[derive(Clone)]
pub enum Sensitivity {
    /// The schema has nothing sensitive.
    None,
    /// Some members may be masked. Any of these schemas may apply, and there are none where the schema says nothing.
    Members(Vec<NodeId>),
    /// The value is masked whole, because it is not laid out as these schemas declare and one holds something sensitive.
    Unclear(Vec<NodeId>),
    Whole,
}

impl Sensitivity {
    pub fn of_root(graph: &Graph, value: Instance) -> Self {
        if graph[ROOT].holds_sensitive {
            Self::of(graph, value, graph.possibly_applied(vec![ROOT]))
        } else {
            Self::None
        }
    }

    pub fn of_field(&self, graph: &Graph, key: &str, field: Instance) -> Self {
        let Self::Members(ids) = self else { return self.inherited() };
        let is_declared = ids.iter().any(|&id| graph[id].properties.contains_key(key));
        // A model may put a value at the wrong level, or change the letter case of its key.
        if !is_declared && graph.sensitive_names.iter().any(|name| name.eq_ignore_ascii_case(key)) {
            return Self::Whole;
        }
        Self::of(graph, field, graph.possibly_applied_to_field(ids, key))
    }

    pub fn of_item(&self, graph: &Graph, index: usize, item: Instance) -> Self {
        let Self::Members(ids) = self else { return self.inherited() };
        Self::of(graph, item, graph.possibly_applied_to_item(ids, index))
    }

    pub fn is_masked(&self) -> bool {
        matches!(self, Self::Unclear(_) | Self::Whole)
    }

    fn inherited(&self) -> Self {
        if self.is_masked() { Self::Whole } else { Self::None }
    }

    fn of(graph: &Graph, value: Instance, ids: Vec<NodeId>) -> Self {
        let nodes = || ids.iter().map(|&id| &graph[id]);
        if value.kind() == JsonKind::Null {
            Self::Members(ids)
        } else if nodes().any(|node| node.sensitive) {
            Self::Whole
        } else if nodes().any(|node| node.holds_sensitive) && !is_laid_out_as_declared(graph, value, &ids) {
            Self::Unclear(ids)
        } else {
            Self::Members(ids)
        }
    }
}

/// Whether the schema tells which parts of `value` are the sensitive ones.
fn is_laid_out_as_declared(graph: &Graph, value: Instance, ids: &[NodeId]) -> bool {
    let is_json_text = value.as_text().is_some_and(|text| text.contains(['{', '[']));
    let own = Types::of_instance(value);
    let typed = || ids.iter().map(|&id| graph[id].types).filter(|types| *types != Types::ANY);
    !is_json_text && (typed().any(|types| types.overlaps(own)) || own == Types::OBJECT && typed().next().is_none())
}

struct Masker<'a> {
    graph: &'a Graph,
    found: Vec<String>,
}

impl Masker<'_> {
    fn visit(&mut self, value: &mut Value, sensitivity: &Sensitivity) {
        let graph = self.graph;
        match (sensitivity, value) {
            (Sensitivity::None, _) => {}
            (Sensitivity::Whole, value) => self.found.extend(mask_whole(value)),
            (Sensitivity::Unclear(ids), value) => {
                let mut inside = BTreeSet::new();
                search_text(graph, Instance::Tree(value), ids, 0, &mut inside);
                self.found.extend(inside.into_iter().chain(mask_whole(value)));
            }
            (_, Value::Object(fields)) => {
                for (key, field) in fields {
                    self.visit(field, &sensitivity.of_field(graph, key, Instance::Tree(field)));
                }
            }
            (_, Value::Array(items)) => {
                for (index, item) in items.iter_mut().enumerate() {
                    self.visit(item, &sensitivity.of_item(graph, index, Instance::Tree(item)));
                }
            }
            (Sensitivity::Members(ids), Value::String(text)) if ids.is_empty() => {
                self.found.extend(graph.sensitive_names.iter().flat_map(|name| mask_in_text(text, name)));
            }
            _ => {}
        }
    }
}

/// Collects the sensitive values inside a string of JSON, since the skill will see them and may log them. No limit
/// counts the values inside a string, so it is read without a tree.
fn search_text(graph: &Graph, value: Instance, ids: &[NodeId], text_depth: usize, found: &mut BTreeSet<String>) {
    if text_depth < MAX_TEXT_DEPTH
        && let Some(decoded) = value.as_text().and_then(|text| JsonText::read(text.as_bytes(), json::MAX_NESTING).ok())
    {
        let decoded = Instance::Text(decoded.view());
        search(graph, decoded, &Sensitivity::of(graph, decoded, ids.to_vec()), text_depth + 1, found);
    }
}

/// Collects the texts that masking `value` would replace.
fn search(graph: &Graph, value: Instance, sensitivity: &Sensitivity, text_depth: usize, found: &mut BTreeSet<String>) {
    if let Sensitivity::Unclear(ids) = sensitivity {
        search_text(graph, value, ids, text_depth, found);
    }
    match (value.kind(), sensitivity) {
        (JsonKind::Object, _) => value.entries().for_each(|(key, field)| {
            search(graph, field, &sensitivity.of_field(graph, &key, field), text_depth, found);
        }),
        (JsonKind::Array, _) => value.items().enumerate().for_each(|(index, item)| {
            search(graph, item, &sensitivity.of_item(graph, index, item), text_depth, found);
        }),
        _ if sensitivity.is_masked() => {
            let text = value.as_text().or_else(|| value.as_number().map(Into::into));
            found.extend(text.filter(|text| !text.is_empty()).map(String::from));
        }
        (JsonKind::String, Sensitivity::Members(ids)) if ids.is_empty() => {
            let mut text = value.as_text().unwrap_or_default().into_owned();
            found.extend(graph.sensitive_names.iter().flat_map(|name| mask_in_text(&mut text, name)));
        }
        _ => {}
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
