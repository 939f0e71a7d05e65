//! Rewrites the schemas of an excerpt as those of a tool's arguments.
//!
//! Real documents are full of small mistakes, and the service checks each request itself. So a keyword that cannot be
//! used is left out, and does not keep its operation from serving.

use std::collections::{BTreeSet, HashMap, HashSet};

use serde_json::{Map, Value, json};

use super::excerpt::{SCHEMAS_PREFIX, referenced};
use crate::{
    json::one_or_many,
    schema::{
        is_valid_pattern,
        tree::{self, DEFS_PREFIX, SubschemaLayout},
    },
    text::is_in,
};

/// Added to a schema's name for its form without its choices.
const AS_PARENT: &str = ".parent";
/// No more schemas than this are followed through `$ref` and `allOf` from one.
const MAX_APPLIED: usize = 128;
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
    pub required: BTreeSet<&'a str>,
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
        while let Some(next) = pending.pop().filter(|_| found.len() + seen.len() < MAX_APPLIED) {
            let name = referenced(next);
            if name.is_none() || self.is_json_schema {
                found.push(next);
                pending.extend(next["allOf"].as_array().into_iter().flatten().rev());
            }
            pending.extend(name.filter(|name| seen.insert(*name)).map(|name| &self.excerpt["schemas"][name]));
        }
        found
    }

    /// The name of the schema that `part` refers to, if that is a choice of schemas which each extend it. A child must
    /// take such a parent without its choices, or the two would refer to each other for ever.
    fn parent_in(self, part: &'a Value) -> Option<&'a str> {
        let name = referenced(part)?;
        let extends = |child: &Value| {
            child["allOf"].as_array().is_some_and(|it| it.iter().any(|it| referenced(it) == Some(name)))
        };
        let mut children = choices_of(&self.excerpt["schemas"][name])
            .map(|it| referenced(it).map_or(it, |it| &self.excerpt["schemas"][it]));
        children.any(extends).then_some(name)
    }

    /// The one real choice of a schema that is otherwise only null, which is how FastAPI writes an optional body.
    pub fn without_null(self, schema: &'a Value) -> &'a Value {
        let choices: Vec<_> = choices_of(schema).filter(|choice| choice["type"] != "null").collect();
        if let ([only], None) = (&choices[..], schema.get("properties")) { only } else { schema }
    }

    /// The first value that the schema, or one that must hold with it, has for a keyword.
    pub fn keyword(self, schema: &'a Value, keyword: &str) -> &'a Value {
        schema
            .get(keyword)
            .or_else(|| self.applied(schema).into_iter().find_map(|it| it.get(keyword)))
            .unwrap_or(&Value::Null)
    }

    /// The schemas of which a value of this one must fit one.
    pub fn choices(self, schema: &'a Value) -> Vec<&'a Value> {
        self.applied(schema).into_iter().flat_map(choices_of).filter(|choice| !is_rule(choice)).collect()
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
        let mut positions = HashMap::new();
        let applied = self.applied(schema);
        let parents =
            applied.iter().filter_map(|it| it["allOf"].as_array()).flatten().filter_map(|it| self.parent_in(it));
        let parents: Vec<_> = parents.map(|name| &self.excerpt["schemas"][name]).collect();
        for part in applied.iter().copied() {
            for (name, property) in part["properties"].as_object().into_iter().flatten() {
                if self.is_json_schema || !read_only.contains(name.as_str()) {
                    let position = *positions.entry(name.as_str()).or_insert(shape.properties.len());
                    shape.properties.extend((position == shape.properties.len()).then(|| (name.as_str(), Vec::new())));
                    shape.properties[position].1.push(property);
                }
            }
            shape.required.extend(required_names(part).filter(|name| !read_only.contains(name)));
            shape.others =
                shape.others.or(part.get("additionalProperties").filter(|it| it.is_object() || **it == true));
            let is_parent = parents.iter().any(|parent| std::ptr::eq(*parent, part));
            shape.has_variants |=
                !is_parent && choices_of(part).any(|it| !is_rule(it)) || part.get("patternProperties").is_some();
        }
        // The subtypes of a base with a discriminator have properties that it does not know.
        if applied.first().is_some_and(|own| own.get("discriminator").is_some()) {
            shape.others = shape.others.or(Some(&Value::Bool(true)));
        }
        // A document may require a property that it does not describe.
        shape.properties.extend(
            shape.required.iter().filter(|name| !positions.contains_key(*name)).map(|name| (*name, Vec::new())),
        );
        shape
    }

    /// Gives a converted schema the `$defs` that it needs.
    pub fn with_defs(self, schema: Value) -> Value {
        let mut defs = Map::new();
        for (name, written) in self.excerpt["schemas"].as_object().into_iter().flatten() {
            let converted = self.convert(written);
            if let (Some(_), Value::Object(keywords)) = (choices_of(written).next(), &converted) {
                let without_choices = keywords.iter().filter(|(keyword, _)| !is_in("oneOf anyOf", keyword));
                defs.insert(format!("{name}{AS_PARENT}"), without_choices.map(|(key, it)| (key, it.clone())).collect());
            }
            defs.insert(name.clone(), converted);
        }
        tree::with_defs(schema, &defs.into())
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
                let convert = |part| match self.parent_in(part) {
                    Some(name) => json!({"$ref": format!("{DEFS_PREFIX}{name}{AS_PARENT}")}),
                    None => self.convert_without(part, read_only),
                };
                return Some((keyword, parts.iter().map(convert).collect()));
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
            // A pattern between slashes, as JavaScript writes one, would match nothing.
            ("pattern", Value::String(pattern)) => !pattern.starts_with("/^") && is_valid_pattern(pattern),
            ("description" | "format" | "contentEncoding" | "contentMediaType", Value::String(_)) => true,
            (
                "nullable" | "uniqueItems" | "deprecated" | "readOnly" | "x-sensitive" | "x-offset-optional",
                Value::Bool(_),
            ) => true,
            ("exclusiveMinimum" | "exclusiveMaximum", Value::Bool(_) | Value::Number(_)) => true,
            ("multipleOf", _) => value.as_f64().is_some_and(|divisor| divisor > 0.0),
            // YAML reads `[1, 2]` as numbers, also where the type says that they are text.
            ("enum", Value::Array(options)) if schema["type"] == "string" && !options.is_empty() => {
                let as_text =
                    |it: &Value| if it.is_number() || it.is_boolean() { it.to_string().into() } else { it.clone() };
                return Some((keyword, options.iter().map(as_text).collect()));
            }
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

fn choices_of(schema: &Value) -> impl Iterator<Item = &Value> {
    ["oneOf", "anyOf"].into_iter().filter_map(|keyword| schema[keyword].as_array()).flatten()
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
