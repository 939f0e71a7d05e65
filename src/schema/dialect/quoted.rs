//! Reads the numbers and booleans that an author put in quotes, as in `{type: integer, default: "10"}`.

use std::{collections::HashMap, ptr};

use serde_json::Value;

use crate::{
    config::parse_flag,
    json,
    schema::{
        number,
        tree::{self, SubschemaLayout},
        types::Types,
    },
};

/// How many schemas and options one pass may look at, since references can multiply them. Text that is left after that
/// stays text, and a default is then reported like any other that breaks its schema.
const MAX_STEPS: usize = 4_000_000;
/// How deep one look may go. References that go round in a circle are refused only when the graph is built.
const MAX_DEPTH: usize = 200;
/// The levels that a list or an object in quotes may have.
const MAX_QUOTED_NESTING: usize = 8;

/// A boolean, with or without quotes.
pub fn flag(value: &Value) -> Option<bool> {
    value.as_bool().or_else(|| parse_flag(value.as_str()?))
}

/// The value that a text spells, unless that is text again.
pub fn spelled_by(text: &str) -> Option<Value> {
    let as_json = || json::parse(text.as_bytes(), MAX_QUOTED_NESTING).ok();
    parse_flag(text).map(Value::from).or_else(as_json).filter(|value| !value.is_string() && number::all_in_range(value))
}

/// Replaces each text in an `enum`, a `const`, a `default` or an example with the value that it spells, if the schema
/// rules out the text and allows that value. `root` is draft 2020-12, with its references in the form `#/$defs/NAME`.
pub fn unquote_values(root: &mut Value) {
    // The options come first, because they decide which defaults are allowed.
    for (keywords, checks_options) in [(["enum", "const"], false), (["default", "examples"], true)] {
        let replacements = HashMap::new();
        let mut pass = UnquotingPass { root, keywords, checks_options, steps_left: MAX_STEPS, replacements };
        pass.visit(root, root);
        let mut replacements = pass.replacements;
        if !replacements.is_empty() {
            replace(root, &mut replacements);
        }
    }
}

/// The new value for each text, by the text's address. A pass reads the whole schema, so it cannot change it as it goes.
type Replacements = HashMap<*const Value, Value>;

fn replace(value: &mut Value, replacements: &mut Replacements) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| replace(item, replacements)),
        Value::Object(fields) => fields.values_mut().for_each(|field| replace(field, replacements)),
        _ => {
            if let Some(unquoted) = replacements.remove(&ptr::from_ref(value)) {
                *value = unquoted;
            }
        }
    }
}

/// One step from a list or an object to a value in it.
#[derive(Clone, Copy)]
enum Member<'a> {
    Key(&'a str),
    Index(usize),
}

struct UnquotingPass<'a> {
    root: &'a Value,
    /// The keywords whose values this pass reads.
    keywords: [&'static str; 2],
    /// Whether `enum` and `const` rule values out, as `type` always does.
    checks_options: bool,
    steps_left: usize,
    replacements: Replacements,
}

impl UnquotingPass<'_> {
    /// Visits `schema` and its subschemas. `outer` is the outermost schema for the same value, which may be the one that
    /// states the type, as in `{type: integer, oneOf: [{const: "1"}, {const: "2"}]}`.
    fn visit(&mut self, schema: &Value, outer: &Value) {
        for (keyword, value) in schema.as_object().into_iter().flatten() {
            let keyword = keyword.as_str();
            match (tree::subschema_layout(keyword), value) {
                (Some(SubschemaLayout::One), _) => self.visit(value, value),
                (Some(SubschemaLayout::Named), Value::Object(named)) => {
                    named.values().for_each(|it| self.visit(it, it))
                }
                (Some(SubschemaLayout::List), Value::Array(list)) => {
                    list.iter().for_each(|it| self.visit(it, if keyword == "prefixItems" { it } else { outer }));
                }
                _ if !self.keywords.contains(&keyword) => {}
                (_, Value::Array(list)) if matches!(keyword, "enum" | "examples") => {
                    list.iter().for_each(|it| self.unquote(it, [schema, outer], &[]));
                }
                _ => self.unquote(value, [schema, outer], &[]),
            }
        }
    }

    /// Finds the replacements for `value`, which is at `path` inside a value that both `schemas` describe.
    fn unquote(&mut self, value: &Value, schemas: [&Value; 2], path: &[Member]) {
        let mut below = |member, value| self.unquote(value, schemas, &[path, &[member]].concat());
        match value {
            Value::Array(items) => items.iter().enumerate().for_each(|(index, item)| below(Member::Index(index), item)),
            Value::Object(fields) => fields.iter().for_each(|(key, field)| below(Member::Key(key), field)),
            Value::String(text) => {
                let Some(spelled) = spelled_by(text) else { return };
                let mut allows = |value| schemas.iter().all(|schema| self.may_allow(schema, path, value, 0));
                if !allows(value) && allows(&spelled) {
                    self.replacements.insert(value, spelled);
                }
            }
            _ => {}
        }
    }

    /// Whether `schema` may allow `value` at `path`, judging only by types and options.
    fn may_allow(&mut self, schema: &Value, path: &[Member], value: &Value, depth: usize) -> bool {
        let options = schema["enum"].as_array().filter(|_| self.checks_options && path.is_empty());
        // Looking a key up hashes all of it, so a long key counts as several steps.
        let key_steps = if let [Member::Key(key), ..] = path { key.len() / 64 } else { 0 };
        self.steps_left = self.steps_left.saturating_sub(1 + key_steps + options.map_or(0, Vec::len));
        if self.steps_left == 0 || depth > MAX_DEPTH || !schema.is_object() {
            return schema != false;
        }
        let (root, types) = (self.root, Types::named(&schema["type"]));
        let checks_const = self.checks_options;
        let mut inside = |schema: &Value, path: &[Member]| self.may_allow(schema, path, value, depth + 1);
        let own_keywords_allow = match path {
            [] => {
                types.admits(value)
                    && options.is_none_or(|options| options.contains(value))
                    && schema.get("const").is_none_or(|only| !checks_const || only == value)
            }
            [Member::Key(key), rest @ ..] => {
                let additional = schema.get("additionalProperties").filter(|_| schema["patternProperties"].is_null());
                types.overlaps(Types::OBJECT)
                    && schema["properties"].get(key).or(additional).is_none_or(|field| inside(field, rest))
            }
            [Member::Index(index), rest @ ..] => {
                types.overlaps(Types::ARRAY)
                    && schema["prefixItems"].get(index).or(schema.get("items")).is_none_or(|item| inside(item, rest))
            }
        };
        let list = |keyword: &str| schema[keyword].as_array();
        let referenced = tree::referenced(schema).map(|name| &root["$defs"][name]);
        own_keywords_allow
            && referenced.into_iter().chain(list("allOf").into_iter().flatten()).all(|it| inside(it, path))
            && ["anyOf", "oneOf"].into_iter().filter_map(list).all(|union| union.iter().any(|it| inside(it, path)))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::schema::dialect::upgrade;

    /// Puts quotes around every number and boolean, except in the keywords of other tools.
    fn quote(value: &Value) -> Value {
        match value {
            Value::Number(_) | Value::Bool(_) => value.to_string().into(),
            Value::Array(items) => items.iter().map(quote).collect(),
            Value::Object(fields) => {
                // With no `type` beside it, a `const` in quotes is simply text.
                let is_kept = |key: &str| matches!(key, "x-own" | "const");
                fields
                    .iter()
                    .map(|(key, it)| (key.clone(), if is_kept(key) { it.clone() } else { quote(it) }))
                    .collect()
            }
            _ => value.clone(),
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn quotes_change_nothing_in_a_schema_or_its_default((mut schema, value) in crate::testing::object_with_instance()) {
            schema["default"] = value.clone();
            let clean = upgrade(&schema).unwrap().schema;
            prop_assert_eq!(&clean["default"], &value);
            // A list with no `items` allows text, so the number in it would rightly stay in quotes.
            prop_assume!(!value.to_string().contains(r#"[1,"a"]"#));
            prop_assert_eq!(upgrade(&quote(&schema)).unwrap().schema, clean);
        }
    }

    #[test]
    fn references_that_circle_or_multiply_leave_the_text() {
        let twice = json!({"allOf": [{"$ref": "#/$defs/a"}, {"$ref": "#/$defs/a"}]});
        let mut schema = json!({"$ref": "#/$defs/a", "default": "1", "$defs": {"a": twice}});
        unquote_values(&mut schema);
        assert_eq!(schema["default"], "1");
    }
}
