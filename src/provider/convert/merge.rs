//! Combines flattened schemas. Where two rules cannot be written as one, the looser reading is kept.

use serde_json::{Value, json};

use super::{Node, is_in, names, note, one_or_list};

pub fn is_annotation(keyword: &str) -> bool {
    is_in("description title default examples deprecated", keyword)
}

/// Makes `node` say what both say.
pub fn both(node: &mut Node, other: Node) {
    if node.contains_key("$ref") {
        return;
    } else if other.contains_key("$ref") {
        if node.keys().all(|keyword| is_annotation(keyword)) {
            *node = other;
        }
        return;
    }
    if node.contains_key("type") && other.contains_key("type") {
        let (ours, theirs) = (names(node, "type"), names(&other, "type"));
        let admits = |types: &[&str], name| types.contains(&name) || name == "integer" && types.contains(&"number");
        let all = ["string", "number", "integer", "boolean", "array", "object", "null"];
        let mut shared: Vec<_> = all.into_iter().filter(|name| admits(&ours, name) && admits(&theirs, name)).collect();
        if shared.contains(&"number") {
            shared.retain(|name| *name != "integer");
        }
        if !shared.is_empty() {
            node["type"] = one_or_list(shared);
        }
    }
    for (keyword, theirs) in other {
        match (keyword.as_str(), node.get_mut(&keyword), theirs) {
            (_, None, theirs) => _ = node.insert(keyword, theirs),
            ("properties", Some(Value::Object(ours)), Value::Object(theirs)) => {
                for (name, property) in theirs {
                    match (ours.get_mut(&name), property) {
                        (Some(Value::Object(ours)), Value::Object(property)) => both(ours, property),
                        (_, property) => _ = ours.insert(name, property),
                    }
                }
            }
            ("items", Some(Value::Object(ours)), Value::Object(theirs)) => both(ours, theirs),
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

pub fn take_branches(node: &mut Node) -> Option<Vec<Node>> {
    serde_json::from_value(node.shift_remove("anyOf")?).ok()
}

/// Adds, as optional, the properties of a schema that only sometimes applies.
pub fn offer_properties(node: &mut Node, mut other: Node) {
    let Some(Value::Object(offered)) = other.shift_remove("properties") else { return };
    let properties = node.entry("properties").or_insert(json!({}));
    for (name, property) in offered {
        if properties.get(&name).is_none() {
            properties[name] = property;
        }
    }
}

/// One object with every branch's properties, requiring what all of them require.
pub fn into_object(node: &mut Node, branches: Vec<Node>) {
    let may_be_object = |branch: &Node| !branch.contains_key("type") || names(branch, "type").contains(&"object");
    let branches =
        branches.into_iter().flat_map(|mut branch| take_branches(&mut branch).unwrap_or_else(|| vec![branch]));
    let branches: Vec<_> = branches.filter(may_be_object).collect();
    let required: Vec<_> = branches.iter().map(|branch| names(branch, "required")).collect();
    let always = |name: &&str| required.iter().all(|names| names.contains(name));

    let mut variants = Node::new();
    for (name, property) in branches.iter().filter_map(|branch| branch.get("properties")?.as_object()).flatten() {
        if let Value::Array(known) = variants.entry(name).or_insert(json!([])) {
            extend_unique(known, vec![property.clone()]);
        }
    }
    let properties: Node = variants.into_iter().map(|(name, variants)| (name, either(variants))).collect();
    offer_properties(node, Node::from_iter([("properties".into(), properties.into())]));

    let shared: Vec<_> = required.first().into_iter().flatten().copied().filter(always).map(Value::from).collect();
    if !shared.is_empty() {
        both(node, Node::from_iter([("required".into(), shared.into())]));
    }
    let sets: Vec<_> = required.iter().map(|names| names.join(" and ")).collect();
    if !required.iter().flatten().all(always) && !sets.contains(&String::new()) {
        note(node, &format!("Give {}.", sets.join(", or ")));
    }
}

/// A schema for any of `variants`. Plain choices, such as a discriminator's, become one `enum`.
fn either(variants: Value) -> Value {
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

/// A union that stands alone, with the node's other rules repeated in each branch.
pub fn into_union(node: &mut Node, branches: Vec<Node>) {
    let (annotations, rules): (Node, Node) = std::mem::take(node).into_iter().partition(|(it, _)| is_annotation(it));
    let with_rules = |mut branch: Node| {
        if !rules.is_empty() {
            both(&mut branch, rules.clone());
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
