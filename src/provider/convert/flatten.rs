//! Reduces a schema to the shapes that every provider reads: no `allOf`, `oneOf`, `const` or conditional, a union only
//! where it stands alone, a reference only where it must stay, and a plain object at the root.

use serde_json::{Map, Value, json};

use super::{Node, merge, names, note, one_or_list};
use crate::schema::tree::{self, DEFS_PREFIX, Holds};

/// Subschemas that are written before references stop being inlined, which can otherwise double at each level.
const INLINED_NODES: usize = 2000;
const INLINED_DEPTH: usize = 16;
const MAX_BYTES: usize = 256 * 1024;

struct Flattener<'a> {
    defs: &'a Value,
    /// Whether the target follows references. If not, one that cannot be inlined becomes a loose type.
    keeps_refs: bool,
    inlining: Vec<&'a str>,
    kept: Vec<&'a str>,
    nodes: usize,
}

/// Where a subschema stands.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Root,
    /// Its keywords will be merged with others, so it cannot be a reference.
    Part,
    Whole,
}

pub fn flatten(schema: &Value, keeps_refs: bool) -> Result<Value, String> {
    let mut flattener =
        Flattener { defs: &schema["$defs"], keeps_refs, inlining: Vec::new(), kept: Vec::new(), nodes: 0 };
    let mut root = flattener.node(schema, Role::Root);
    root.shift_remove("enum");
    root.insert("type".into(), "object".into());
    root.entry("properties").or_insert(json!({}));
    let mut defs = Map::new();
    while let Some(&name) = flattener.kept.get(defs.len()) {
        flattener.inlining = vec![name];
        defs.insert(name.into(), flattener.node(&schema["$defs"][name], Role::Part).into());
    }
    let mut root = tree::with_defs(root.into(), &defs.into());
    complete(&mut root);
    if root.to_string().len() > MAX_BYTES || flattener.nodes > MAX_BYTES / 8 {
        return Err("its schema is larger than 256 KiB once it is written out".into());
    }
    Ok(root)
}

impl<'a> Flattener<'a> {
    fn node(&mut self, schema: &'a Value, role: Role) -> Node {
        self.nodes += 1;
        let Some(keywords) = schema.as_object().filter(|_| self.nodes <= MAX_BYTES / 8) else { return Node::new() };
        let mut node = self.own_keywords(keywords);
        let mut parts: Vec<_> = list(schema, "allOf").iter().collect();
        let stands_alone = role == Role::Whole && node.keys().all(|keyword| merge::is_annotation(keyword));
        if let Some(name) = tree::referenced(schema) {
            match self.inline(name, role) {
                Some(target) => merge::both(&mut node, target),
                None if self.keeps_refs && stands_alone && parts.is_empty() => return self.keep(name),
                None => merge::both(&mut node, self.loosened(name)),
            }
        } else if let ([only], true) = (&parts[..], stands_alone) {
            let only = self.node(only, Role::Whole);
            if only.contains_key("$ref") {
                return only;
            }
            merge::both(&mut node, only);
            parts.clear();
        }
        for part in parts {
            merge::both(&mut node, self.node(part, Role::Part));
        }
        let dependent = schema["dependentSchemas"].as_object().into_iter().flat_map(Map::values);
        // The validator never reads an outcome that cannot apply, so nothing has checked it.
        let applies = |outcome: bool| schema.get("if").is_some_and(|condition| *condition != !outcome);
        let outcomes = [("then", true), ("else", false)].into_iter().filter(|(_, outcome)| applies(*outcome));
        for branch in outcomes.map(|(keyword, _)| &schema[keyword]).chain(dependent).filter(|it| it.is_object()) {
            merge::offer_properties(&mut node, self.node(branch, Role::Part));
        }

        let is_object = role == Role::Root || node.contains_key("properties");
        // Union members that a part brought along.
        let mut unions: Vec<Vec<Node>> = merge::take_branches(&mut node).into_iter().collect();
        let is_bare = !is_object && unions.is_empty() && node.keys().all(|it| merge::is_annotation(it));
        for branches in [list(schema, "anyOf"), list(schema, "oneOf")].into_iter().filter(|it| !it.is_empty()) {
            let role = if is_bare && role == Role::Whole { Role::Whole } else { Role::Part };
            unions.push(branches.iter().filter(|it| **it != false).map(|it| self.node(it, role)).collect());
        }
        for branches in unions {
            if is_object {
                merge::into_object(&mut node, branches);
            } else if !node.contains_key("anyOf") {
                self.nodes += branches.len() * (Value::from(node.clone()).to_string().len() / 64);
                if self.nodes <= MAX_BYTES / 8 {
                    merge::into_union(&mut node, branches);
                }
            }
        }
        node
    }

    fn own_keywords(&mut self, keywords: &'a Node) -> Node {
        let mut node = Node::new();
        for (keyword, value) in keywords {
            let value = match (keyword.as_str(), tree::holds(keyword)) {
                ("$ref" | "$defs" | "allOf" | "anyOf" | "oneOf", _) => continue,
                ("enum", _) if keywords.contains_key("const") => continue,
                ("const", _) => {
                    node.insert("enum".into(), json!([value]));
                    continue;
                }
                ("items", _) if *value == false => {
                    let most = keywords.get("prefixItems").and_then(Value::as_array).map_or(0, Vec::len);
                    node.insert("maxItems".into(), most.into());
                    continue;
                }
                ("additionalProperties", _) if value.is_boolean() => value.clone(),
                ("items" | "additionalProperties", _) => self.node(value, Role::Whole).into(),
                ("prefixItems", _) => {
                    value.as_array().into_iter().flatten().map(|it| self.node(it, Role::Whole)).collect()
                }
                ("properties" | "patternProperties", Some(Holds::Named)) => {
                    let named = value.as_object().into_iter().flatten().filter(|(_, schema)| **schema != false);
                    named.map(|(name, schema)| (name, self.node(schema, Role::Whole))).collect()
                }
                // Other subschemas only ever reach the description, where a reference would say nothing.
                (_, Some(Holds::One)) => tree::referenced(value).map_or(value, |name| &self.defs[name]).clone(),
                _ => value.clone(),
            };
            node.entry(keyword).or_insert(value);
        }
        node
    }

    fn inline(&mut self, name: &'a str, role: Role) -> Option<Node> {
        let is_spent = self.inlining.len() >= INLINED_DEPTH || self.nodes > INLINED_NODES && role == Role::Whole;
        if is_spent || self.inlining.contains(&name) {
            return None;
        }
        self.inlining.push(name);
        let target = self.node(&self.defs[name], Role::Part);
        self.inlining.pop();
        Some(target)
    }

    /// Providers refuse keywords beside a reference.
    fn keep(&mut self, name: &'a str) -> Node {
        if !self.kept.contains(&name) {
            self.kept.push(name);
        }
        Node::from_iter([("$ref".into(), format!("{DEFS_PREFIX}{name}").into())])
    }

    fn loosened(&self, name: &str) -> Node {
        let target = self.defs[name].as_object().into_iter().flatten();
        let kept = target.filter(|(keyword, _)| matches!(keyword.as_str(), "type" | "description"));
        let mut node: Node = kept.map(|(keyword, value)| (keyword.clone(), value.clone())).collect();
        note(&mut node, "It nests the same shape as above.");
        node
    }
}

fn list<'a>(schema: &'a Value, keyword: &str) -> &'a [Value] {
    schema[keyword].as_array().map_or(&[], Vec::as_slice)
}

/// States what providers will not infer: a type, an array's items, and a property for each required name.
fn complete(schema: &mut Value) {
    let Value::Object(node) = schema else { return };
    if !node.contains_key("type") {
        let mut types: Vec<_> =
            node.get("enum").and_then(Value::as_array).into_iter().flatten().map(tree::type_of).collect();
        let hints = [("properties", "object"), ("items", "array"), ("prefixItems", "array")];
        types.extend(hints.iter().filter(|(keyword, _)| node.contains_key(*keyword)).map(|(_, name)| *name));
        types.sort_unstable();
        types.dedup();
        if !types.is_empty() {
            node.shift_insert(0, "type".into(), one_or_list(types));
        }
    }
    if names(node, "type").contains(&"array") {
        node.entry("items").or_insert(json!({}));
    }
    for name in names(node, "required").into_iter().map(String::from).collect::<Vec<_>>() {
        let properties = node.entry("properties").or_insert(json!({}));
        if properties.get(&name).is_none() {
            properties[name] = json!({});
        }
    }
    let is_converted =
        |keyword: &str| !super::is_in("not if then else contains propertyNames dependentSchemas", keyword);
    for (keyword, value) in node.iter_mut().filter(|(keyword, _)| is_converted(keyword)) {
        match (tree::holds(keyword), value) {
            (Some(Holds::One), one) => complete(one),
            (Some(Holds::List), Value::Array(list)) => list.iter_mut().for_each(complete),
            (Some(Holds::Named), Value::Object(named)) => named.values_mut().for_each(complete),
            _ => {}
        }
    }
}
