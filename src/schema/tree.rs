//! Helpers for the JSON of a draft 2020-12 schema whose references are all `#/$defs/NAME`.

use std::collections::HashSet;

use serde_json::{Map, Value};

use super::number;
use crate::{hash, json};

pub const DEFS_PREFIX: &str = "#/$defs/";
/// At the root, it says that the arguments go on to a service that has defaults of its own, and may tell null from
/// absent. The default of an optional property is not filled in, since that would overwrite a field which an update was to leave alone.
pub const AS_SENT_KEYWORD: &str = "x-as-sent";

/// How a keyword's value holds subschemas: as a single one, as a list, or by name.
#[derive(Clone, Copy, PartialEq)]
pub enum SubschemaLayout {
    One,
    List,
    Named,
}

/// Returns `None` for a keyword that holds data, even if the data looks like a schema.
pub fn subschema_layout(keyword: &str) -> Option<SubschemaLayout> {
    match keyword {
        "items"
        | "contains"
        | "additionalProperties"
        | "propertyNames"
        | "not"
        | "if"
        | "then"
        | "else"
        | "unevaluatedItems"
        | "unevaluatedProperties"
        | "contentSchema" => Some(SubschemaLayout::One),
        "allOf" | "anyOf" | "oneOf" | "prefixItems" => Some(SubschemaLayout::List),
        "properties" | "patternProperties" | "dependentSchemas" | "$defs" => Some(SubschemaLayout::Named),
        _ => None,
    }
}

/// The schemas directly inside `schema`.
pub fn children(schema: &Value) -> Vec<&Value> {
    let mut found = Vec::new();
    for (keyword, value) in schema.as_object().into_iter().flatten() {
        match (subschema_layout(keyword), value) {
            (Some(SubschemaLayout::One), _) => found.push(value),
            (Some(SubschemaLayout::List), Value::Array(list)) => found.extend(list),
            (Some(SubschemaLayout::Named), Value::Object(named)) => found.extend(named.values()),
            _ => {}
        }
    }
    found
}

/// `schema` and every schema that is written inside it, at any depth.
pub fn descendants(schema: &Value) -> Vec<&Value> {
    let (mut found, mut done) = (vec![schema], 0);
    while let Some(next) = found.get(done) {
        found.extend(children(next));
        done += 1;
    }
    found
}

pub fn children_mut(schema: &mut Map<String, Value>) -> Vec<&mut Value> {
    let mut found = Vec::new();
    for (keyword, value) in schema {
        match (subschema_layout(keyword), value) {
            (Some(SubschemaLayout::One), value) => found.push(value),
            (Some(SubschemaLayout::List), Value::Array(list)) => found.extend(list),
            (Some(SubschemaLayout::Named), Value::Object(named)) => found.extend(named.values_mut()),
            _ => {}
        }
    }
    found
}

/// The name of the member of `$defs` that `schema` refers to.
pub fn referenced(schema: &Value) -> Option<&str> {
    schema.get("$ref")?.as_str()?.strip_prefix(DEFS_PREFIX)
}

/// Sets the `$defs` of `schema` to exactly those of `defs` that it refers to, directly or through others.
pub fn with_defs(mut schema: Value, defs: &Value) -> Value {
    if let Some(keywords) = schema.as_object_mut() {
        keywords.shift_remove("$defs");
    }
    let (mut needed, mut seen) = (Map::new(), HashSet::new());
    let mut pending = vec![&schema];
    while let Some(next) = pending.pop() {
        pending.extend(children(next).into_iter().rev());
        if let Some(name) = referenced(next).filter(|name| seen.insert(*name))
            && let Some(target) = defs.get(name)
        {
            needed.insert(name.into(), target.clone());
            pending.push(target);
        }
    }
    if !needed.is_empty() {
        schema["$defs"] = needed.into();
    }
    schema
}

pub fn is_key_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || matches!(character, '_' | '.' | '-')
}

/// Returns a substitute for a property key that does not match `^[a-zA-Z0-9_.-]{1,64}$`, which some providers demand.
/// The alias depends on the key alone, so arguments map back without knowing which provider they came from.
pub fn key_alias(key: &str) -> Option<String> {
    if (1..=64).contains(&key.len()) && key.chars().all(is_key_character) {
        return None;
    }
    let words: Vec<_> = key.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let stem = if words.is_empty() { "key".into() } else { words.join("_") };
    Some(format!("{stem:.55}_{}", hash::short(key, 4)))
}

/// The narrowest `type` that holds `value` as it is written.
pub fn type_of(value: &Value) -> &'static str {
    if value.as_number().is_some_and(|it| number::is_written_as_integer(it.as_str())) {
        "integer"
    } else {
        json::type_name(value)
    }
}

/// The `type` that people mean by a name in any letter case, such as Python's `dict`.
pub fn type_named(name: &str) -> Option<&'static str> {
    Some(match name.to_lowercase().as_str() {
        "string" | "str" | "text" => "string",
        "integer" | "int" | "long" => "integer",
        "number" | "float" | "double" => "number",
        "boolean" | "bool" => "boolean",
        "array" | "list" | "tuple" => "array",
        "object" | "dict" | "map" => "object",
        _ => return None,
    })
}
