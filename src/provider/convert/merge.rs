//! Combines flattened schemas. Where two rules cannot be written as one, the looser reading is kept.

use serde_json::{Value, json};

use super::keywords::{Keywords, append_to_description, listed_names, type_keyword};
use crate::text::is_in;

/// Whether a keyword only describes a value, and does not constrain it.
pub fn is_annotation(keyword: &str) -> bool {
    is_in("description title default examples deprecated", keyword)
}

/// Adds the rules of `other` to `node`, as `allOf` would. Where both have a keyword that cannot be combined, the one in
/// `node` stays.
pub fn intersect(node: &mut Keywords, other: Keywords) {
    if node.contains_key("$ref") {
        return;
    } else if other.contains_key("$ref") {
        if node.keys().all(|keyword| is_annotation(keyword)) {
            *node = other;
        }
        return;
    }
    if node.contains_key("type") && other.contains_key("type") {
        let (ours, theirs) = (listed_names(node, "type"), listed_names(&other, "type"));
        let admits = |types: &[&str], name| types.contains(&name) || name == "integer" && types.contains(&"number");
        let all = ["string", "number", "integer", "boolean", "array", "object", "null"];
        let mut shared: Vec<_> = all.into_iter().filter(|name| admits(&ours, name) && admits(&theirs, name)).collect();
        if shared.contains(&"number") {
            shared.retain(|name| *name != "integer");
        }
        if !shared.is_empty() {
            node["type"] = type_keyword(shared);
        }
    }
    for (keyword, theirs) in other {
        match (keyword.as_str(), node.get_mut(&keyword), theirs) {
            (_, None, theirs) => _ = node.insert(keyword, theirs),
            ("properties", Some(Value::Object(ours)), Value::Object(theirs)) => {
                for (name, property) in theirs {
                    match (ours.get_mut(&name), property) {
                        (Some(Value::Object(ours)), Value::Object(property)) => intersect(ours, property),
                        (_, property) => _ = ours.insert(name, property),
                    }
                }
            }
            ("items", Some(Value::Object(ours)), Value::Object(theirs)) => intersect(ours, theirs),
            ("required", Some(Value::Array(ours)), Value::Array(theirs)) => extend_unique(ours, theirs),
            ("enum", Some(Value::Array(ours)), Value::Array(theirs)) if ours.iter().any(|it| theirs.contains(it)) => {
                ours.retain(|option| theirs.contains(option));
            }
            _ => {}
        }
    }
    if let Some(branches) = take_branches(node) {
        if node.contains_key("properties") { into_object(node, branches) } else { into_union(node, branches) }
    }
}

/// Removes a node's `anyOf`, and returns its branches.
pub fn take_branches(node: &mut Keywords) -> Option<Vec<Keywords>> {
    serde_json::from_value(node.shift_remove("anyOf")?).ok()
}

/// Adds, as optional, the properties of a schema that only sometimes applies.
pub fn add_optional_properties(node: &mut Keywords, mut other: Keywords) {
    let Some(Value::Object(offered)) = other.shift_remove("properties") else { return };
    let properties = node.entry("properties").or_insert(json!({}));
    for (name, property) in offered {
        if properties.get(&name).is_none() {
            properties[name] = property;
        }
    }
}

/// Merges a union into `node` as one object, which has every branch's properties and requires what all of them require.
pub fn into_object(node: &mut Keywords, branches: Vec<Keywords>) {
    let may_be_object =
        |branch: &Keywords| !branch.contains_key("type") || listed_names(branch, "type").contains(&"object");
    let branches =
        branches.into_iter().flat_map(|mut branch| take_branches(&mut branch).unwrap_or_else(|| vec![branch]));
    let branches: Vec<_> = branches.filter(may_be_object).collect();
    let required: Vec<_> = branches.iter().map(|branch| listed_names(branch, "required")).collect();
    let always = |name: &&str| required.iter().all(|names| names.contains(name));

    let mut variants = Keywords::new();
    for (name, property) in branches.iter().filter_map(|branch| branch.get("properties")?.as_object()).flatten() {
        if let Value::Array(known) = variants.entry(name).or_insert(json!([])) {
            extend_unique(known, vec![property.clone()]);
        }
    }
    let properties: Keywords = variants.into_iter().map(|(name, variants)| (name, any_of(variants))).collect();
    add_optional_properties(node, Keywords::from_iter([("properties".into(), properties.into())]));

    let shared: Vec<_> = required.first().into_iter().flatten().copied().filter(always).map(Value::from).collect();
    if !shared.is_empty() {
        intersect(node, Keywords::from_iter([("required".into(), shared.into())]));
    }
    let sets: Vec<_> = required.iter().map(|names| names.join(" and ")).collect();
    if !required.iter().flatten().all(always) && !sets.contains(&String::new()) {
        append_to_description(node, &format!("Give {}.", sets.join(", or ")));
    }
}

/// Returns a schema that allows any of `variants`. Plain choices, such as a discriminator's, become one `enum`.
fn any_of(variants: Value) -> Value {
    let Value::Array(mut variants) = variants else { return variants };
    if variants.iter().all(|variant| variant["enum"].is_array() && variant["type"] == variants[0]["type"]) {
        let mut options = Vec::new();
        variants
            .iter()
            .filter_map(|it| it["enum"].as_array())
            .for_each(|more| extend_unique(&mut options, more.clone()));
        variants.truncate(1);
        variants[0]["enum"] = options.into();
    }
    if variants.len() == 1 { variants.remove(0) } else { json!({"anyOf": variants}) }
}

/// Turns `node` into an `anyOf` that has only annotations beside it. The node's other rules are repeated in each
/// branch.
pub fn into_union(node: &mut Keywords, branches: Vec<Keywords>) {
    let (annotations, rules): (Keywords, Keywords) =
        std::mem::take(node).into_iter().partition(|(it, _)| is_annotation(it));
    let with_rules = |mut branch: Keywords| {
        if !rules.is_empty() {
            intersect(&mut branch, rules.clone());
        }
        Value::from(branch)
    };
    *node = annotations;
    if branches.is_empty() {
        node.extend(rules);
    } else {
        node.insert("anyOf".into(), branches.into_iter().map(with_rules).collect());
    }
}

fn extend_unique(list: &mut Vec<Value>, more: Vec<Value>) {
    for value in more {
        if !list.contains(&value) {
            list.push(value);
        }
    }
}
