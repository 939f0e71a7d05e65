//! Rewrites the schemas of an excerpt as those of a tool's arguments.
//!
//! Real documents are full of small mistakes, and the service checks each request itself. So a keyword that cannot be
//! used is left out, and does not keep its operation from serving.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use super::excerpt::SCHEMAS_PREFIX;
use crate::{
    json::one_or_many,
    schema::{
        is_valid_pattern,
        tree::{self, DEFS_PREFIX, SubschemaLayout},
    },
    text::is_in,
};

const NUMBER_KEYWORDS: &str = "minimum maximum";
const COUNT_KEYWORDS: &str = "minLength maxLength minItems maxItems minProperties maxProperties";

/// The schemas of one excerpt.
#[derive(Clone, Copy)]
pub struct Schemas<'a> {
    excerpt: &'a Value,
    /// From 3.1 on, a reference's siblings count, and `readOnly` is only a note.
    pub is_json_schema: bool,
}

/// What a schema says of an object, together with all that it takes in through `$ref` and `allOf`.
#[derive(Default)]
pub struct ObjectShape<'a> {
    /// Each property that can be sent, with every schema that it has.
    pub properties: Vec<(&'a str, Vec<&'a Value>)>,
    pub required: Vec<&'a str>,
    /// The schema of other properties, if the document provides for any.
    pub others: Option<&'a Value>,
    /// Whether a choice of schemas brings properties of its own, so that no one list has them all.
    pub has_variants: bool,
}

impl<'a> Schemas<'a> {
    pub fn of(excerpt: &'a Value) -> Self {
        Self { excerpt, is_json_schema: excerpt["version"] == "3.1" }
    }

    /// The schema, and all the others that must hold with it.
    fn applied(self, schema: &'a Value) -> Vec<&'a Value> {
        let (mut found, mut pending, mut seen) = (Vec::new(), vec![schema], HashSet::new());
        while let Some(next) = pending.pop() {
            let name = next["$ref"].as_str().and_then(|uri| uri.strip_prefix(SCHEMAS_PREFIX));
            if name.is_none() || self.is_json_schema {
                found.push(next);
                pending.extend(next["allOf"].as_array().into_iter().flatten().rev());
            }
            pending.extend(name.filter(|name| seen.insert(*name)).map(|name| &self.excerpt["schemas"][name]));
        }
        found
    }

    /// The first value that the schema, or one that must hold with it, has for a keyword.
    pub fn keyword(self, schema: &'a Value, keyword: &str) -> &'a Value {
        schema
            .get(keyword)
            .or_else(|| self.applied(schema).into_iter().find_map(|it| it.get(keyword)))
            .unwrap_or(&Value::Null)
    }

    pub fn has_type(self, schema: &'a Value, name: &str) -> bool {
        one_or_many(self.keyword(schema, "type")).iter().any(|stated| stated == name)
    }

    /// Whether the schema stands for the raw content of a file, in the words of any version.
    pub fn is_file(self, schema: &'a Value) -> bool {
        let (encoding, media_type) =
            (self.keyword(schema, "contentEncoding"), self.keyword(schema, "contentMediaType"));
        self.has_type(schema, "file")
            || self.keyword(schema, "format") == "binary"
            || encoding == "binary"
            || encoding.is_null() && media_type.as_str().is_some_and(|it| !it.contains("json") && it != "text/plain")
    }

    /// The names of the properties that only the service sets.
    fn read_only_names(self, schema: &'a Value) -> HashSet<&'a str> {
        let properties = self.applied(schema).into_iter().filter_map(|it| it["properties"].as_object()).flatten();
        properties.filter(|(_, it)| self.keyword(it, "readOnly") == true).map(|(name, _)| name.as_str()).collect()
    }

    pub fn object_shape(self, schema: &'a Value) -> ObjectShape<'a> {
        let (mut shape, read_only) = (ObjectShape::default(), self.read_only_names(schema));
        let mut positions = std::collections::HashMap::new();
        for part in self.applied(schema) {
            for (name, property) in part["properties"].as_object().into_iter().flatten() {
                if self.is_json_schema || !read_only.contains(name.as_str()) {
                    let position = *positions.entry(name).or_insert(shape.properties.len());
                    shape.properties.extend((position == shape.properties.len()).then(|| (name.as_str(), Vec::new())));
                    shape.properties[position].1.push(property);
                }
            }
            shape.required.extend(required_names(part).filter(|name| !read_only.contains(name)));
            shape.others =
                shape.others.or(part.get("additionalProperties").filter(|it| it.is_object() || **it == true));
            let mut choices = ["oneOf", "anyOf"].iter().filter_map(|it| part[it].as_array()).flatten();
            shape.has_variants |= choices.any(|choice| !is_rule(choice)) || part.get("patternProperties").is_some();
        }
        // A document may require a property that it does not describe.
        for name in &shape.required {
            if !shape.properties.iter().any(|(described, _)| described == name) {
                shape.properties.push((name, Vec::new()));
            }
        }
        shape
    }

    /// Gives a converted schema the `$defs` that it needs.
    pub fn with_defs(self, schema: Value) -> Value {
        let defs = self.excerpt["schemas"].as_object().into_iter().flatten();
        tree::with_defs(schema, &defs.map(|(name, it)| (name.clone(), self.convert(it))).collect())
    }

    pub fn convert(self, schema: &'a Value) -> Value {
        self.convert_without(schema, &HashSet::new())
    }

    /// `read_only` has the names that a schema around this one, in an `allOf`, has marked so.
    fn convert_without(self, schema: &'a Value, read_only: &HashSet<&'a str>) -> Value {
        let Value::Object(keywords) = schema else { return schema.as_bool().map_or_else(|| json!({}), Value::from) };
        let read_only = read_only | &self.read_only_names(schema);
        let ignores_siblings = keywords.contains_key("$ref") && !self.is_json_schema;
        let mut converted = Map::new();
        for (keyword, value) in keywords {
            if !ignores_siblings || is_in("$ref description nullable x-nullable", keyword) {
                converted
                    .extend(self.convert_keyword(keyword, value, schema, &read_only).map(|(key, it)| (key.into(), it)));
            }
        }
        let required = required_names(schema).filter(|name| !ignores_siblings && !read_only.contains(name));
        converted.extend(
            Some(Value::from_iter(required)).filter(|names| names[0].is_string()).map(|it| ("required".into(), it)),
        );
        if schema["format"] == "password" {
            converted.insert("x-sensitive".into(), true.into());
        }
        converted.into()
    }

    fn convert_keyword(
        self,
        keyword: &'a str,
        value: &'a Value,
        schema: &'a Value,
        read_only: &HashSet<&'a str>,
    ) -> Option<(&'a str, Value)> {
        let is_usable = match (keyword, value) {
            ("$ref", Value::String(uri)) => {
                return Some((keyword, uri.replacen(SCHEMAS_PREFIX, DEFS_PREFIX, 1).into()));
            }
            ("type", _) => return Some((keyword, type_names(value)?)),
            ("x-nullable", Value::Bool(_)) => return Some(("nullable", value.clone())),
            ("allOf", Value::Array(parts)) if !parts.is_empty() => {
                return Some((keyword, parts.iter().map(|part| self.convert_without(part, read_only)).collect()));
            }
            // The choices of real documents overlap, and `oneOf` would then refuse every value that fits two of them.
            ("oneOf", Value::Array(choices)) if !choices.iter().all(is_rule) && schema["anyOf"].is_null() => {
                return self.convert_keyword("anyOf", value, schema, read_only);
            }
            ("properties", Value::Object(properties)) => {
                let sent =
                    properties.iter().filter(|(name, _)| self.is_json_schema || !read_only.contains(name.as_str()));
                return Some((keyword, sent.map(|(name, it)| (name.clone(), self.convert(it))).collect()));
            }
            // A shortened schema takes more than it should, so its negation would take too little.
            ("not" | "if", _) if self.excerpt["isShortened"] == true => false,
            ("patternProperties", Value::Object(named)) if !named.keys().all(|it| is_valid_pattern(it)) => false,
            _ if let Some(layout) = tree::subschema_layout(keyword) => {
                return Some((keyword, self.convert_subschemas(layout, value)?));
            }
            ("pattern", Value::String(pattern)) => is_valid_pattern(pattern),
            ("description" | "format" | "contentEncoding" | "contentMediaType", Value::String(_)) => true,
            ("nullable" | "uniqueItems" | "deprecated" | "readOnly" | "x-sensitive", Value::Bool(_)) => true,
            ("exclusiveMinimum" | "exclusiveMaximum", Value::Bool(_) | Value::Number(_)) => true,
            ("multipleOf", _) => value.as_f64().is_some_and(|divisor| divisor > 0.0),
            ("enum", Value::Array(options)) => {
                !options.is_empty() && !self.has_type(schema, "array") || options.iter().any(Value::is_array)
            }
            ("default" | "example", _) => !value.is_null(),
            ("const", _) | ("dependentRequired", Value::Object(_)) => true,
            _ => {
                is_in(NUMBER_KEYWORDS, keyword) && value.is_number() || is_in(COUNT_KEYWORDS, keyword) && value.is_u64()
            }
        };
        is_usable.then(|| (keyword, value.clone()))
    }

    fn convert_subschemas(self, layout: SubschemaLayout, value: &'a Value) -> Option<Value> {
        match (layout, value) {
            (SubschemaLayout::One, Value::Object(_) | Value::Bool(_)) => Some(self.convert(value)),
            (SubschemaLayout::List, Value::Array(list)) if !list.is_empty() => {
                Some(list.iter().map(|it| self.convert(it)).collect())
            }
            (SubschemaLayout::Named, Value::Object(named)) => {
                Some(named.iter().map(|(name, it)| (name.clone(), self.convert(it))).collect())
            }
            _ => None,
        }
    }
}

/// Whether a choice only says which properties go together, and is no schema in its own right.
fn is_rule(choice: &Value) -> bool {
    choice["required"].is_array()
        && ["$ref", "properties", "allOf", "anyOf", "oneOf"].iter().all(|it| choice.get(it).is_none())
}

/// Many documents put `required: true` on the property itself.
fn required_names(schema: &Value) -> impl Iterator<Item = &str> {
    let listed = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let properties = schema["properties"].as_object().into_iter().flatten();
    listed.chain(properties.filter(|(_, property)| property["required"] == true).map(|(name, _)| name.as_str()))
}

/// It is `None` if a name is no type, and the value may then be anything. A file inside JSON can only be text.
fn type_names(stated: &Value) -> Option<Value> {
    let name = |name: &Value| match name.as_str()? {
        "null" => Some("null"),
        "file" => Some("string"),
        name => tree::type_named(name),
    };
    let names: Vec<_> = one_or_many(stated).iter().map(name).collect::<Option<_>>()?;
    (!names.is_empty()).then(|| if let [only] = names[..] { only.into() } else { names.into() })
}
