//! Reduces a schema to the shapes that every provider reads: no `allOf`, `oneOf`, `const` or conditional, a union only
//! where it stands alone, a reference only where it must stay, and a plain object at the root.

use serde_json::{Map, Value, json};

use super::{
    keywords::{Keywords, append_to_description, listed_names, type_keyword},
    merge,
};
use crate::{
    schema::tree::{self, DEFS_PREFIX, SubschemaLayout},
    text::is_in,
};

/// How many subschemas are written before references stop being inlined. Inlining can otherwise double the schema at
/// each level.
const MAX_INLINED_NODES: usize = 2000;
/// How many references may be inlined inside each other.
const MAX_INLINED_DEPTH: usize = 16;
const MAX_BYTES: usize = 256 * 1024;
/// Flattening stops after this many subschemas, and the schema counts as too large.
const MAX_NODES: usize = MAX_BYTES / 8;
/// Flattening also stops after copying this much, since each reference may copy the same long description or `enum`.
const MAX_COPIED_BYTES: usize = 16 * MAX_BYTES;

struct Flattener<'a> {
    defs: &'a Value,
    /// Whether the target follows references. If not, one that cannot be inlined becomes a loose type.
    keeps_refs: bool,
    /// The definitions that are being inlined, outermost first.
    inlining: Vec<&'a str>,
    /// The definitions that the result still refers to.
    kept: Vec<&'a str>,
    /// How many subschemas have been written. Rules that are repeated in a union's branches count by their size.
    nodes: usize,
    copied_bytes: usize,
}

/// How a flattened subschema will be used.
#[derive(Clone, Copy, PartialEq)]
enum Position {
    Root,
    /// Its keywords will be merged with others, so it cannot be a reference.
    Merged,
    /// It stands alone, as a property's schema does, so it may stay a reference.
    Standalone,
}

/// Flattens a schema, or fails if the result is too large. `keeps_refs` says whether the target follows references.
pub fn flatten(schema: &Value, keeps_refs: bool) -> Result<Value, String> {
    let mut flattener = Flattener {
        defs: &schema["$defs"],
        keeps_refs,
        inlining: Vec::new(),
        kept: Vec::new(),
        nodes: 0,
        copied_bytes: 0,
    };
    let mut root = flattener.flatten(schema, Position::Root);
    root.shift_remove("enum");
    root.insert("type".into(), "object".into());
    root.entry("properties").or_insert(json!({}));
    let mut defs = Map::new();
    while let Some(&name) = flattener.kept.get(defs.len()) {
        flattener.inlining = vec![name];
        defs.insert(name.into(), flattener.flatten(&schema["$defs"][name], Position::Merged).into());
    }
    let mut root = tree::with_defs(root.into(), &defs.into());
    make_explicit(&mut root);
    if root.to_string().len() > MAX_BYTES || flattener.is_too_large() {
        return Err("its schema is larger than 256 KiB once it is written out".into());
    }
    Ok(root)
}

impl<'a> Flattener<'a> {
    fn flatten(&mut self, schema: &'a Value, position: Position) -> Keywords {
        self.nodes += 1;
        let Some(keywords) = schema.as_object().filter(|_| !self.is_too_large()) else { return Keywords::new() };
        let mut node = self.own_keywords(keywords);
        let mut parts: Vec<_> = list(schema, "allOf").iter().collect();
        let stands_alone = position == Position::Standalone && node.keys().all(|keyword| merge::is_annotation(keyword));
        if let Some(name) = tree::referenced(schema) {
            match self.inline(name, position) {
                Some(target) => merge::intersect(&mut node, target),
                None if self.keeps_refs && stands_alone && parts.is_empty() => return self.keep_reference(name),
                None => merge::intersect(&mut node, self.loosened(name)),
            }
        } else if let ([only], true) = (&parts[..], stands_alone) {
            let only = self.flatten(only, Position::Standalone);
            if only.contains_key("$ref") {
                return only;
            }
            merge::intersect(&mut node, only);
            parts.clear();
        }
        for part in parts {
            merge::intersect(&mut node, self.flatten(part, Position::Merged));
        }
        let dependent = schema["dependentSchemas"].as_object().into_iter().flat_map(Map::values);
        // A `then` or an `else` that can never apply is skipped. The validator never reads it, so nothing has checked
        // that it is a valid schema.
        let applies = |outcome: bool| schema.get("if").is_some_and(|condition| *condition != !outcome);
        let applicable = [("then", true), ("else", false)].into_iter().filter(|(_, outcome)| applies(*outcome));
        for branch in applicable.map(|(keyword, _)| &schema[keyword]).chain(dependent).filter(|it| it.is_object()) {
            merge::add_optional_properties(&mut node, self.flatten(branch, Position::Merged));
        }

        let is_object = position == Position::Root || node.contains_key("properties");
        // A reference or an `allOf` that was merged above may have brought a union with it.
        let mut unions: Vec<Vec<Keywords>> = merge::take_branches(&mut node).into_iter().collect();
        let is_bare = !is_object && unions.is_empty() && node.keys().all(|it| merge::is_annotation(it));
        for branches in [list(schema, "anyOf"), list(schema, "oneOf")].into_iter().filter(|it| !it.is_empty()) {
            let position =
                if is_bare && position == Position::Standalone { Position::Standalone } else { Position::Merged };
            unions.push(branches.iter().filter(|it| **it != false).map(|it| self.flatten(it, position)).collect());
        }
        for branches in unions {
            if is_object {
                merge::into_object(&mut node, branches);
            } else if !node.contains_key("anyOf") {
                self.nodes += branches.len() * (Value::from(node.clone()).to_string().len() / 64);
                if self.nodes <= MAX_NODES {
                    merge::into_union(&mut node, branches);
                }
            }
        }
        node
    }

    fn is_too_large(&self) -> bool {
        self.nodes > MAX_NODES || self.copied_bytes > MAX_COPIED_BYTES
    }

    fn copy(&mut self, value: &Value) -> Value {
        self.copied_bytes += value.to_string().len();
        value.clone()
    }

    /// Copies a schema's keywords and flattens its members' schemas. References and combinators are left to the caller.
    fn own_keywords(&mut self, keywords: &'a Keywords) -> Keywords {
        let mut node = Keywords::new();
        for (keyword, value) in keywords {
            let value = match (keyword.as_str(), tree::subschema_layout(keyword)) {
                ("$ref" | "$defs" | "allOf" | "anyOf" | "oneOf", _) => continue,
                ("enum", _) if keywords.contains_key("const") => continue,
                ("const", _) => {
                    node.insert("enum".into(), vec![self.copy(value)].into());
                    continue;
                }
                ("items", _) if *value == false => {
                    let most = keywords.get("prefixItems").and_then(Value::as_array).map_or(0, Vec::len);
                    node.insert("maxItems".into(), most.into());
                    continue;
                }
                ("additionalProperties", _) if value.is_boolean() => value.clone(),
                ("items" | "additionalProperties", _) => self.flatten(value, Position::Standalone).into(),
                ("prefixItems", _) => {
                    value.as_array().into_iter().flatten().map(|it| self.flatten(it, Position::Standalone)).collect()
                }
                ("properties" | "patternProperties", Some(SubschemaLayout::Named)) => {
                    let named = value.as_object().into_iter().flatten().filter(|(_, schema)| **schema != false);
                    named.map(|(name, schema)| (name, self.flatten(schema, Position::Standalone))).collect()
                }
                // Any other subschema ends up as text in the description, where a reference would say nothing.
                (_, Some(SubschemaLayout::One)) => {
                    self.copy(tree::referenced(value).map_or(value, |name| &self.defs[name]))
                }
                _ => self.copy(value),
            };
            node.entry(keyword).or_insert(value);
        }
        node
    }

    /// Flattens the definition `name`, or returns `None` if it is recursive or the limits on inlining are reached.
    fn inline(&mut self, name: &'a str, position: Position) -> Option<Keywords> {
        let is_past_limit = self.inlining.len() >= MAX_INLINED_DEPTH
            || self.nodes > MAX_INLINED_NODES && position == Position::Standalone;
        if is_past_limit || self.inlining.contains(&name) {
            return None;
        }
        self.inlining.push(name);
        let target = self.flatten(&self.defs[name], Position::Merged);
        self.inlining.pop();
        Some(target)
    }

    /// Returns a bare reference to `name`, since providers refuse keywords beside a reference.
    fn keep_reference(&mut self, name: &'a str) -> Keywords {
        if !self.kept.contains(&name) {
            self.kept.push(name);
        }
        Keywords::from_iter([("$ref".into(), format!("{DEFS_PREFIX}{name}").into())])
    }

    /// Stands in for a definition that can be neither inlined nor referred to, with only its type and description.
    fn loosened(&mut self, name: &str) -> Keywords {
        let target = self.defs[name].as_object().into_iter().flatten();
        let kept = target.filter(|(keyword, _)| matches!(keyword.as_str(), "type" | "description"));
        let mut node: Keywords = kept.map(|(keyword, value)| (keyword.clone(), self.copy(value))).collect();
        append_to_description(&mut node, "It nests the same shape as above.");
        node
    }
}

fn list<'a>(schema: &'a Value, keyword: &str) -> &'a [Value] {
    schema[keyword].as_array().map_or(&[], Vec::as_slice)
}

/// States what providers will not infer: a type, an array's items, and a property for each required name.
fn make_explicit(schema: &mut Value) {
    let Value::Object(node) = schema else { return };
    if !node.contains_key("type") {
        let mut types: Vec<_> =
            node.get("enum").and_then(Value::as_array).into_iter().flatten().map(tree::type_of).collect();
        let hints = [("properties", "object"), ("items", "array"), ("prefixItems", "array")];
        types.extend(hints.iter().filter(|(keyword, _)| node.contains_key(*keyword)).map(|(_, name)| *name));
        types.sort_unstable();
        types.dedup();
        if !types.is_empty() {
            node.shift_insert(0, "type".into(), type_keyword(types));
        }
    }
    if listed_names(node, "type").contains(&"array") {
        node.entry("items").or_insert(json!({}));
    }
    for name in listed_names(node, "required").into_iter().map(String::from).collect::<Vec<_>>() {
        let properties = node.entry("properties").or_insert(json!({}));
        if properties.get(&name).is_none() {
            properties[name] = json!({});
        }
    }
    let is_converted = |keyword: &str| !is_in("not if then else contains propertyNames dependentSchemas", keyword);
    for (keyword, value) in node.iter_mut().filter(|(keyword, _)| is_converted(keyword)) {
        match (tree::subschema_layout(keyword), value) {
            (Some(SubschemaLayout::One), one) => make_explicit(one),
            (Some(SubschemaLayout::List), Value::Array(list)) => list.iter_mut().for_each(make_explicit),
            (Some(SubschemaLayout::Named), Value::Object(named)) => named.values_mut().for_each(make_explicit),
            _ => {}
        }
    }
}
