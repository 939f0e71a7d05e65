//! Rewrites a skill's schema as one that a provider accepts. The result only guides the model: arguments are always
//! validated against the original, so a rewrite may loosen a rule, and says in the description what it took out.

mod flatten;
mod merge;
mod strict;
#[cfg(test)]
mod tests;

use serde_json::{Map, Value};
pub use strict::{Usage, strict};

use crate::{
    json::one_or_many,
    schema::{key_alias, tree},
    text::{clip, is_in},
};

type Node = Map<String, Value>;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Target {
    Openai,
    /// Bedrock too.
    Anthropic,
    Gemini,
}

const STRUCTURE: &str = "type description enum items anyOf properties additionalProperties required $ref $defs";
const GEMINI: &str = "prefixItems minItems maxItems minimum maximum";
const ORDINARY: &str = "prefixItems minItems maxItems uniqueItems minimum maximum exclusiveMinimum exclusiveMaximum \
    multipleOf minLength maxLength pattern format default examples minProperties maxProperties patternProperties";
/// Annotations that tell a model nothing.
const SILENT: &str = "title readOnly writeOnly discriminator contentSchema unevaluatedItems unevaluatedProperties";

/// The form for a request without `strict`. Fails with the reason why there is none.
pub fn loose(schema: &Value, target: Target) -> Result<Value, String> {
    let mut schema = flatten::flatten(&without_extensions(schema), target != Target::Gemini)?;
    fit(&mut schema, target);
    Ok(schema)
}

/// Without `x-*` keywords, which are the gateway's business.
pub fn without_extensions(schema: &Value) -> Value {
    let mut schema = schema.clone();
    let mut pending = vec![&mut schema];
    while let Some(next) = pending.pop() {
        if let Value::Object(node) = next {
            node.retain(|keyword, _| !keyword.starts_with("x-") && !is_in("$comment $anchor $schema $id", keyword));
            pending.extend(tree::children_mut(node));
        }
    }
    schema
}

fn fit(schema: &mut Value, target: Target) {
    let Value::Object(node) = schema else { return };
    if target == Target::Gemini {
        if node.contains_key("patternProperties") {
            node.shift_remove("additionalProperties");
        }
        let is_plain = |option: &Value| option.is_string() || option.is_number();
        if node.get("enum").and_then(Value::as_array).is_some_and(|options| !options.iter().all(is_plain)) {
            move_to_description(node, |keyword, _| keyword == "enum");
        }
    }
    node.retain(|keyword, _| !is_in(SILENT, keyword));
    let accepted = if target == Target::Gemini { GEMINI } else { ORDINARY };
    move_to_description(node, |keyword, _| !is_in(STRUCTURE, keyword) && !is_in(accepted, keyword));
    if target == Target::Anthropic {
        rename_keys(node);
    }
    tree::children_mut(node).into_iter().for_each(|child| fit(child, target));
}

/// Normalization restores the real keys.
fn rename_keys(node: &mut Node) {
    if let Some(Value::Object(properties)) = node.get_mut("properties") {
        let rename = |(key, mut property): (String, Value)| {
            let Some(alias) = key_alias(&key) else { return (key, property) };
            if let Some(node) = property.as_object_mut().filter(|node| !node.contains_key("$ref")) {
                note(node, &format!("Stands for `{key}`."));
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

fn move_to_description(node: &mut Node, is_moved: impl Fn(&str, &Value) -> bool) {
    let mut moved = Vec::new();
    node.retain(|keyword, value| {
        let stays = !is_moved(keyword, value);
        if !stays && !value.is_null() {
            moved.push(format!("{keyword}: {}", clip(&value.to_string(), 200)));
        }
        stays
    });
    if !moved.is_empty() {
        note(node, &format!("({})", moved.join(", ")));
    }
}

fn note(node: &mut Node, text: &str) {
    let said = node.get("description").and_then(Value::as_str).unwrap_or_default();
    node.insert("description".into(), format!("{said} {text}").trim().into());
}

/// The names in a `type` or a `required`.
fn names<'a>(node: &'a Node, keyword: &str) -> Vec<&'a str> {
    let listed = node.get(keyword).map_or(&[][..], one_or_many);
    listed.iter().filter_map(Value::as_str).collect()
}

fn one_or_list(names: Vec<&str>) -> Value {
    if let [only] = names[..] { only.into() } else { names.into() }
}
