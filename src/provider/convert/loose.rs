//! The loose form of a schema, which is sent when a request does not ask for `strict`.

use serde_json::Value;

use super::{
    SchemaTarget, flatten,
    keywords::{Keywords, STRUCTURAL_KEYWORDS, append_to_description, move_to_description, without_extensions},
};
use crate::{
    schema::{is_portable_pattern, key_alias, tree},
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

/// Converts a schema to its loose form, or fails with the reason why it has none.
pub fn loose(schema: &Value, target: SchemaTarget) -> Result<Value, String> {
    let mut schema = flatten::flatten(&without_extensions(schema), target != SchemaTarget::Gemini)?;
    fit_to_target(&mut schema, target);
    Ok(schema)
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
    describe_unportable_patterns(node);
    node.retain(|keyword, _| !is_in(DROPPED_KEYWORDS, keyword));
    let accepted = if target == SchemaTarget::Gemini { GEMINI_KEYWORDS } else { DEFAULT_KEYWORDS };
    move_to_description(node, |keyword, _| !is_in(STRUCTURAL_KEYWORDS, keyword) && !is_in(accepted, keyword));
    if target == SchemaTarget::Anthropic {
        rename_keys(node);
    }
    tree::children_mut(node).into_iter().for_each(|child| fit_to_target(child, target));
}

/// Moves to the description the patterns that only JavaScript's engine reads. A provider that cannot compile one
/// pattern refuses the whole request.
fn describe_unportable_patterns(node: &mut Keywords) {
    if node.get("pattern").and_then(Value::as_str).is_some_and(|pattern| !is_portable_pattern(pattern)) {
        move_to_description(node, |keyword, _| keyword == "pattern");
    }
    let key_patterns = node.get("patternProperties").and_then(Value::as_object);
    if key_patterns.is_some_and(|patterns| !patterns.keys().all(|pattern| is_portable_pattern(pattern))) {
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
