//! The strict forms of a schema, which OpenAI and Anthropic can enforce while the model writes. Their rules differ:
//! OpenAI wants every property required and an optional one nullable, while Anthropic counts each nullable against a
//! small budget.

use serde_json::{Value, json};

use super::{
    SchemaTarget,
    keywords::{Keywords, STRUCTURAL_KEYWORDS, listed_names, move_to_description},
    pattern,
};
use crate::{schema::tree, text::is_in};

/// The formats that both providers enforce.
const ENFORCED_FORMATS: &str = "date-time time date duration email hostname ipv4 ipv6 uuid";
const OPENAI_BOUNDS: &str = "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf minItems maxItems";

/// How much a strict tool takes of Anthropic's limits on one request.
#[derive(Debug, Clone, Copy, Default)]
pub struct StrictUsage {
    pub tools: usize,
    pub optionals: usize,
    pub unions: usize,
}

/// What a schema holds of the things that providers limit in strict mode.
#[derive(Default)]
struct SchemaCounts {
    usage: StrictUsage,
    properties: usize,
    options: usize,
    /// The total length of the property names and the `enum` options.
    characters: usize,
}

/// Converts a loose form to the strict form. Returns `None` if the target has no strict mode, or if the schema has
/// free-form values or is past the target's limits. `is_as_sent` says that the arguments go on to another service.
pub fn strict(schema: &Value, target: SchemaTarget, is_as_sent: bool) -> Option<(Value, StrictUsage)> {
    let (mut schema, mut counts) = (schema.clone(), SchemaCounts::default());
    let mut objects = tree::descendants(&schema).into_iter().filter_map(Value::as_object);
    if target == SchemaTarget::Gemini
        || target.is_openai() && is_as_sent && objects.any(|it| tells_null_from_absent(it, true))
    {
        return None;
    }
    make_strict(schema.as_object_mut()?, target, 1, &mut counts)?;
    let fits =
        !target.is_openai() || counts.properties <= 5000 && counts.options <= 1000 && counts.characters <= 120_000;
    fits.then_some((schema, StrictUsage { tools: 1, ..counts.usage }))
}

/// Makes `node` and its subschemas strict, and adds them to `counts`. Returns `None` if one cannot be made strict.
fn make_strict(node: &mut Keywords, target: SchemaTarget, depth: usize, counts: &mut SchemaCounts) -> Option<()> {
    let is_openai = target.is_openai();
    if node.contains_key("$ref") {
        return is_openai.then_some(());
    }
    if target.is_anthropic() {
        split_enum_by_type(node)?;
    }
    let (types, is_union) = (listed_names(node, "type"), node.contains_key("anyOf"));
    let (is_object, is_array) = (types.contains(&"object"), types.contains(&"array"));
    counts.usage.unions += usize::from(is_union || types.len() > 1);
    let options = node.get("enum").and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
    let option_characters: usize = options.iter().map(|option| option.to_string().chars().count()).sum();
    (counts.options, counts.characters) =
        (counts.options + options.len() + 1.min(options.len()), counts.characters + option_characters);
    let is_free_form =
        types.is_empty() && !is_union || node.contains_key("prefixItems") || node.contains_key("patternProperties");
    let is_too_large = is_openai && (depth > 10 || options.len() > 250 && option_characters > 15_000);
    if is_free_form || is_too_large || options.iter().any(|option| option.is_object() || option.is_array()) {
        return None;
    }
    if is_openai && tells_null_from_absent(node, depth > 1 && listed_names(node, "required").is_empty()) {
        return None;
    }

    move_to_description(node, |keyword, value| {
        !is_in(STRUCTURAL_KEYWORDS, keyword) && !is_enforced(keyword, value, target)
    });
    if is_object {
        let is_empty = node.get("properties").and_then(Value::as_object).is_none_or(Keywords::is_empty);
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
        make_strict(child, target, depth + usize::from(!is_union), counts)?;
    }

    let required: Vec<_> = listed_names(node, "required").into_iter().map(String::from).collect();
    if let Some(Value::Object(properties)) = node.get_mut("properties") {
        counts.properties += properties.len();
        counts.characters += properties.keys().map(|name| name.chars().count()).sum::<usize>();
        for (_, property) in properties.iter_mut().filter(|(name, _)| !required.contains(name)) {
            counts.usage.optionals += 1;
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

/// Anthropic checks each option of an `enum` against one type, and refuses a list of types such as that of a nullable
/// enum. So each type gets a branch with its own options. Returns `None` if no option has one of the types.
fn split_enum_by_type(node: &mut Keywords) -> Option<()> {
    let Some(Value::Array(options)) = node.get("enum") else { return Some(()) };
    let branch = |name: &str| {
        let has_type = |option: &&Value| match (name, tree::type_of(option)) {
            ("number", "integer") => true,
            ("integer", "number") => option.as_f64().is_some_and(|number| number.fract() == 0.0),
            (name, own) => name == own,
        };
        let own: Vec<_> = options.iter().filter(has_type).collect();
        let branch = if name == "null" { json!({"type": name}) } else { json!({"type": name, "enum": own}) };
        (!own.is_empty()).then_some(branch)
    };
    let branches: Vec<_> = listed_names(node, "type").into_iter().filter_map(branch).collect();
    match &branches[..] {
        [] => return None,
        [only] => {
            node.retain(|keyword, _| keyword != "enum" || only.get("enum").is_some());
            node.extend(only.as_object()?.clone());
        }
        _ => {
            // A union may have only annotations beside it, and the options already say all that a value may be.
            node.retain(|keyword, _| is_in("description default", keyword));
            node.insert("anyOf".into(), branches.into());
        }
    }
    Some(())
}

/// In OpenAI's strict mode a model sends null for what it would leave out. That null would override a default, or erase
/// a field in an object of changes. That is a nested one with no required properties, or any that a service gets as
/// sent.
fn tells_null_from_absent(object: &Keywords, holds_changes: bool) -> bool {
    let required = listed_names(object, "required");
    let takes_null = |schema: &Value| {
        let choices = [schema].into_iter().chain(schema["anyOf"].as_array().into_iter().flatten());
        choices.filter_map(Value::as_object).any(|choice| listed_names(choice, "type").contains(&"null"))
    };
    let properties = object.get("properties").and_then(Value::as_object).into_iter().flatten();
    let mut optional = properties.filter(|(name, schema)| !required.contains(&name.as_str()) && takes_null(schema));
    optional.any(|(_, schema)| schema.get("default").map_or(holds_changes, |default| !default.is_null()))
}

/// Whether the target accepts a keyword with this value in a strict schema.
fn is_enforced(keyword: &str, value: &Value, target: SchemaTarget) -> bool {
    let text = value.as_str().unwrap_or_default();
    match keyword {
        "format" => is_in(ENFORCED_FORMATS, text) || text == "uri" && target.is_anthropic(),
        "pattern" => target.is_openai() || pattern::suits_anthropic_strict(text),
        _ if target.is_openai() => is_in(OPENAI_BOUNDS, keyword),
        "minItems" => *value == 0 || *value == 1,
        _ => keyword == "default",
    }
}

/// Lets a property be null, which is how a model omits it under OpenAI's rules. Normalization drops the null again,
/// unless the original schema allows it.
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
