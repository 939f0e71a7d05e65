//! The forms that OpenAI and Anthropic can enforce while the model writes. Their rules differ: OpenAI wants every
//! property required and an optional one nullable, while Anthropic counts each nullable against a small budget.

use serde_json::{Value, json};

use super::{Node, STRUCTURE, Target, is_in, move_to_description, names};
use crate::schema::tree;

const FORMATS: &str = "date-time time date duration email hostname ipv4 ipv6 uuid";
const OPENAI_BOUNDS: &str = "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf minItems maxItems";

/// What a tool takes of Anthropic's limits on one request.
#[derive(Debug, Clone, Copy, Default)]
pub struct Usage {
    pub tools: usize,
    pub optionals: usize,
    pub unions: usize,
}

#[derive(Default)]
struct Tally {
    usage: Usage,
    properties: usize,
    options: usize,
    /// In property names and options.
    characters: usize,
}

/// `None` if the schema has free-form values, or is past the provider's limits. `schema` is a loose form.
pub fn strict(schema: &Value, target: Target) -> Option<(Value, Usage)> {
    let (mut schema, mut tally) = (schema.clone(), Tally::default());
    if target == Target::Gemini {
        return None;
    }
    close(schema.as_object_mut()?, target, 1, &mut tally)?;
    let fits =
        target != Target::Openai || tally.properties <= 5000 && tally.options <= 1000 && tally.characters <= 120_000;
    fits.then_some((schema, Usage { tools: 1, ..tally.usage }))
}

fn close(node: &mut Node, target: Target, depth: usize, tally: &mut Tally) -> Option<()> {
    let is_openai = target == Target::Openai;
    if node.contains_key("$ref") {
        return is_openai.then_some(());
    }
    let (types, is_union) = (names(node, "type"), node.contains_key("anyOf"));
    let (is_object, is_array) = (types.contains(&"object"), types.contains(&"array"));
    tally.usage.unions += usize::from(is_union || types.len() > 1);
    let options = node.get("enum").and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
    let option_characters: usize = options.iter().map(|option| option.to_string().chars().count()).sum();
    (tally.options, tally.characters) =
        (tally.options + options.len() + 1.min(options.len()), tally.characters + option_characters);
    let is_free =
        types.is_empty() && !is_union || node.contains_key("prefixItems") || node.contains_key("patternProperties");
    let is_too_large = is_openai && (depth > 10 || options.len() > 250 && option_characters > 15_000);
    if is_free || is_too_large || options.iter().any(|option| option.is_object() || option.is_array()) {
        return None;
    }

    move_to_description(node, |keyword, value| !is_in(STRUCTURE, keyword) && !is_enforced(keyword, value, target));
    if is_object {
        let is_empty = node.get("properties").and_then(Value::as_object).is_none_or(Node::is_empty);
        match node.insert("additionalProperties".into(), false.into()) {
            Some(Value::Bool(false)) => {}
            // A tool that lists no parameters takes none, but a nested object that lists none is a map.
            None if !is_empty || depth == 1 => {}
            _ => return None,
        }
        node.entry("properties").or_insert(json!({}));
    } else {
        node.retain(|keyword, _| !is_in("properties additionalProperties required", keyword));
    }
    if !is_array {
        node.shift_remove("items");
    }
    for child in tree::children_mut(node).into_iter().filter_map(Value::as_object_mut) {
        close(child, target, depth + usize::from(!is_union), tally)?;
    }

    let required: Vec<_> = names(node, "required").into_iter().map(String::from).collect();
    if let Some(Value::Object(properties)) = node.get_mut("properties") {
        tally.properties += properties.len();
        tally.characters += properties.keys().map(|name| name.chars().count()).sum::<usize>();
        for (_, property) in properties.iter_mut().filter(|(name, _)| !required.contains(name)) {
            tally.usage.optionals += 1;
            if is_openai {
                allow_null(property);
            }
        }
        if is_openai {
            let all = properties.keys().cloned().collect();
            node.insert("required".into(), all);
        }
    }
    Some(())
}

fn is_enforced(keyword: &str, value: &Value, target: Target) -> bool {
    let text = value.as_str().unwrap_or_default();
    match (keyword, target) {
        ("format", _) => is_in(FORMATS, text) || text == "uri" && target == Target::Anthropic,
        ("pattern", _) => is_simple(text),
        (_, Target::Openai) => is_in(OPENAI_BOUNDS, keyword),
        ("minItems", _) => *value == 0 || *value == 1,
        _ => keyword == "default",
    }
}

/// With no look-around, back-reference or word boundary.
fn is_simple(pattern: &str) -> bool {
    let is_special = |after: &str| after.starts_with(|next: char| next.is_ascii_digit() || "bBkpP".contains(next));
    !pattern.replace("(?:", "").contains("(?") && !pattern.split('\\').skip(1).any(is_special)
}

/// Normalization drops the null again, unless the original allows it.
fn allow_null(property: &mut Value) {
    let add = |list: &mut Value, null: Value| {
        if !list.is_array() {
            *list = json!([list.take()]);
        }
        list.as_array_mut().filter(|list| !list.contains(&null)).into_iter().for_each(|list| list.push(null.clone()));
    };
    if property.get("$ref").is_some() {
        *property = json!({"anyOf": [property.take()]});
    }
    for (keyword, null) in [("anyOf", json!({"type": "null"})), ("type", "null".into()), ("enum", Value::Null)] {
        if let Some(list) = property.get_mut(keyword) {
            add(list, null);
        }
    }
}
