//! The loose form of a schema, which is sent when a request does not ask for `strict`.

use serde_json::Value;

use super::{
    SchemaTarget, flatten,
    keywords::{Keywords, STRUCTURAL_KEYWORDS, append_to_description, move_to_description, without_extensions},
    pattern,
};
use crate::{
    schema::{key_alias, tree},
    text::is_in,
};

/// The keywords that Gemini accepts besides `STRUCTURAL_KEYWORDS`.
const GEMINI_KEYWORDS: &str = "prefixItems minItems maxItems minimum maximum";
/// The keywords that the other targets accept in a loose form, besides `STRUCTURAL_KEYWORDS`.
const DEFAULT_KEYWORDS: &str = "prefixItems minItems maxItems uniqueItems minimum maximum exclusiveMinimum \
    exclusiveMaximum multipleOf minLength maxLength pattern format default examples minProperties maxProperties \
    patternProperties";
/// The keywords that tell a model nothing, and so are dropped without a note in the description.
const DROPPED_KEYWORDS: &str =
    "title readOnly writeOnly discriminator contentSchema unevaluatedItems unevaluatedProperties";
/// The only keywords that Amazon Nova takes at the root of a schema.
const NOVA_ROOT_KEYWORDS: &str = "type properties required";
/// The keywords that a server which writes a grammar turns into that many repetitions.
const COUNT_KEYWORDS: &str = "minLength maxLength minItems maxItems";
/// OpenAI and Anthropic refuse numbers near the limits of 64 bits, which generated schemas often have as bounds. Up to
/// this size, an integer also survives a JavaScript client.
const MAX_NUMBER: f64 = 9_007_199_254_740_991.0;

/// Converts a schema to its loose form, or fails with the reason why it has none.
pub fn loose(schema: &Value, target: SchemaTarget) -> Result<Value, String> {
    let mut schema = flatten::flatten(&without_extensions(schema), target.follows_references())?;
    fit_to_target(&mut schema, target);
    Ok(schema)
}

/// Leaves only what Amazon Nova takes at the root of a loose form. Returns what else the root said, as text for the
/// tool's description.
pub fn reduce_root(schema: &mut Value) -> Option<String> {
    let root = schema.as_object_mut()?;
    // A model sends no other arguments than the listed ones unless it is told that it may.
    root.retain(|keyword, value| keyword != "additionalProperties" || *value != false);
    move_to_description(root, |keyword, _| keyword != "description" && !is_in(NOVA_ROOT_KEYWORDS, keyword));
    root.shift_remove("description")?.as_str().map(String::from)
}

/// Leaves only the keywords and property keys that the target accepts, in `schema` and below it.
fn fit_to_target(schema: &mut Value, target: SchemaTarget) {
    let Value::Object(node) = schema else { return };
    if target == SchemaTarget::Gemini {
        if node.contains_key("patternProperties") {
            node.shift_remove("additionalProperties");
        }
        let is_plain = |option: &Value| option.is_string() || option.is_number();
        if node.get("enum").and_then(Value::as_array).is_some_and(|options| !options.iter().all(is_plain)) {
            move_to_description(node, |keyword, _| keyword == "enum");
        }
    }
    describe_refused_patterns(node, target);
    node.retain(|keyword, _| !is_in(DROPPED_KEYWORDS, keyword));
    let accepted = if target == SchemaTarget::Gemini { GEMINI_KEYWORDS } else { DEFAULT_KEYWORDS };
    move_to_description(node, |keyword, value| {
        !is_in(STRUCTURAL_KEYWORDS, keyword) && !is_in(accepted, keyword) || is_too_large(keyword, value, target)
    });
    if target.is_anthropic() {
        rename_keys(node);
    }
    tree::children_mut(node).into_iter().for_each(|child| fit_to_target(child, target));
}

/// Whether a keyword's own value has a number that the target may refuse.
fn is_too_large(keyword: &str, value: &Value, target: SchemaTarget) -> bool {
    let is_count = target == SchemaTarget::OpenaiChat && is_in(COUNT_KEYWORDS, keyword);
    let limit = if is_count { pattern::MAX_REPEATS.into() } else { MAX_NUMBER };
    tree::subschema_layout(keyword).is_none() && has_number_past(value, limit)
}

fn has_number_past(value: &Value, limit: f64) -> bool {
    match value {
        Value::Number(number) => number.as_f64().is_none_or(|number| number.abs() > limit),
        Value::Array(items) => items.iter().any(|item| has_number_past(item, limit)),
        Value::Object(fields) => fields.values().any(|field| has_number_past(field, limit)),
        Value::Null | Value::Bool(_) | Value::String(_) => false,
    }
}

/// Moves to the description the patterns that the target's engine may not compile.
fn describe_refused_patterns(node: &mut Keywords, target: SchemaTarget) {
    if node.get("pattern").and_then(Value::as_str).is_some_and(|source| !pattern::is_accepted(source, target)) {
        move_to_description(node, |keyword, _| keyword == "pattern");
    }
    let key_patterns = node.get("patternProperties").and_then(Value::as_object);
    if key_patterns.is_some_and(|patterns| !patterns.keys().all(|source| pattern::is_accepted(source, target))) {
        node.shift_remove("additionalProperties");
        move_to_description(node, |keyword, _| keyword == "patternProperties");
    }
}

/// Replaces each property key that Anthropic refuses with its alias. Normalization restores the real keys.
fn rename_keys(node: &mut Keywords) {
    if let Some(Value::Object(properties)) = node.get_mut("properties") {
        let rename = |(key, mut property): (String, Value)| {
            let Some(alias) = key_alias(&key) else { return (key, property) };
            if let Some(node) = property.as_object_mut().filter(|node| !node.contains_key("$ref")) {
                append_to_description(node, &format!("Stands for `{key}`."));
            }
            (alias, property)
        };
        *properties = std::mem::take(properties).into_iter().map(rename).collect();
    }
    for name in node.get_mut("required").and_then(Value::as_array_mut).into_iter().flatten() {
        if let Some(alias) = name.as_str().and_then(key_alias) {
            *name = alias.into();
        }
    }
}
