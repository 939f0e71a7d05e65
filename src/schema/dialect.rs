//! Rewrites a schema as people write it (older drafts, OpenAPI, Python's type names) as draft 2020-12.
//!
//! Whatever a `$ref` names is copied into the root's `$defs`, so that no later step needs to resolve a URI.

mod extensions;
mod quoted;
mod references;

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value, json};

use self::extensions::PROTECTIVE_KEYWORDS;
use super::{
    SchemaProblem,
    file::{self, FILE_KEYWORD},
    number,
    tree::{self, SubschemaLayout},
    types::Types,
};
use crate::{
    json::{join_pointer, one_or_many},
    text::{clip, is_in},
};

/// Keywords that hold data and pass through as they are.
const PLAIN_KEYWORDS: &str = "type enum const default examples title description format pattern required minimum \
    maximum exclusiveMinimum exclusiveMaximum multipleOf minLength maxLength minItems maxItems uniqueItems minContains \
    maxContains minProperties maxProperties dependentRequired deprecated readOnly writeOnly contentEncoding \
    contentMediaType discriminator $anchor $comment";
/// The keywords whose value is a number, which may be in quotes.
const NUMBER_KEYWORDS: &str = "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf minLength maxLength minItems \
    maxItems minContains maxContains minProperties maxProperties";
/// The keywords whose value may be a boolean, which may be in quotes.
const FLAG_KEYWORDS: &str =
    "uniqueItems deprecated readOnly writeOnly nullable optional exclusiveMinimum exclusiveMaximum";
/// The most bytes that the pointers of all a schema's values may have together. Compiling builds each pointer, so a
/// long key above many values would cost their product.
const MAX_POINTER_BYTES: usize = 64 << 20;

/// A schema that has been rewritten as draft 2020-12.
pub struct UpgradedSchema {
    pub schema: Value,
    pub warnings: Vec<SchemaProblem>,
    /// For each member of `$defs`, the pointer at which the author wrote it.
    origins: HashMap<String, String>,
}

impl UpgradedSchema {
    /// Makes a problem's pointer lead into the schema as the author wrote it, rather than into the rewritten one.
    pub fn locate(&self, mut problem: SchemaProblem) -> SchemaProblem {
        if let Some(inside) = problem.pointer.strip_prefix("/$defs/") {
            let (name, rest) = inside.split_at(inside.find('/').unwrap_or(inside.len()));
            if let Some(origin) = self.origins.get(name) {
                problem.pointer = format!("{origin}{rest}");
            }
        }
        problem
    }

    /// Sets the root's `type` to `object`, and fails if the author ruled objects out.
    pub fn require_object_root(&mut self) -> Result<(), SchemaProblem> {
        let hint = "write `type: object`, and put each parameter under `properties`";
        if self.schema == true {
            self.schema = json!({});
        }
        match &mut self.schema {
            Value::Object(root) if root.get("type").is_none_or(|named| Types::named(named).overlaps(Types::OBJECT)) => {
                if root.insert("type".into(), "object".into()).is_none() {
                    root.shift_insert(0, "type".into(), "object".into());
                }
                Ok(())
            }
            _ => Err(SchemaProblem::new("/type", "the parameters must describe an object", hint)),
        }
    }
}

/// Rewrites `source` as draft 2020-12, with every reference in the form `#/$defs/NAME`.
pub fn upgrade(source: &Value) -> Result<UpgradedSchema, SchemaProblem> {
    if !number::all_in_range(source) {
        let hint =
            format!("use at most {} digits and an exponent within ±{}", number::MAX_DIGITS, number::MAX_EXPONENT);
        return Err(SchemaProblem::new("", "the schema holds a number that is too large to compare", hint));
    }
    if pointer_bytes(source, 0) > MAX_POINTER_BYTES {
        let message = "the schema has too many values under long or deeply nested names";
        return Err(SchemaProblem::new("", message, "shorten the names, or move the large parts to `$defs`"));
    }
    let mut upgrader = Upgrader { source, ..Upgrader::default() };
    upgrader.index_labels(source, "");
    let mut schema = upgrader.schema(source, "")?;
    let (mut defs, mut origins) = (Map::new(), HashMap::new());
    while let Some((name, pointer, target)) = upgrader.targets.get(defs.len()).cloned() {
        defs.insert(name.clone(), upgrader.schema(target, &pointer)?);
        origins.insert(name, pointer);
    }
    if !defs.is_empty() {
        schema["$defs"] = defs.into();
    }
    quoted::unquote_values(&mut schema);
    let mut seen = HashSet::new();
    upgrader.warnings.retain(|problem| seen.insert(problem.pointer.clone()));
    Ok(UpgradedSchema { schema, warnings: upgrader.warnings, origins })
}

/// The total length of the pointers of `value` and of everything in it. `own` is the length of its own pointer.
fn pointer_bytes(value: &Value, own: usize) -> usize {
    own + match value {
        Value::Object(fields) => fields.iter().map(|(key, field)| pointer_bytes(field, own + 1 + key.len())).sum(),
        Value::Array(items) => items.iter().map(|item| pointer_bytes(item, own + 2)).sum(),
        _ => 0,
    }
}

#[derive(Default)]
struct Upgrader<'a> {
    source: &'a Value,
    /// The pointer of each `$id`, and of each anchor as `#name`.
    labels: HashMap<String, String>,
    /// The subschemas that references lead to, in the order found. Each has its name in `$defs`, its pointer and its
    /// source.
    targets: Vec<(String, String, &'a Value)>,
    names_by_pointer: HashMap<String, String>,
    /// The names in `$defs` that are taken.
    names: HashSet<String>,
    warnings: Vec<SchemaProblem>,
}

impl Upgrader<'_> {
    /// Rewrites the subschema at the pointer `at`.
    fn schema(&mut self, source: &Value, at: &str) -> Result<Value, SchemaProblem> {
        let keywords = match source {
            Value::Object(keywords) => keywords,
            _ if let Some(allows_all) = quoted::flag(source) => return Ok(allows_all.into()),
            Value::Null => return Ok(json!({})),
            Value::String(_) => return self.schema(&json!({"type": source}), at),
            _ => {
                return Err(SchemaProblem::new(
                    at,
                    "this is not a schema",
                    "write a mapping, such as `{type: string}`",
                ));
            }
        };
        let mut schema = Map::new();
        for (keyword, value) in keywords {
            // YAML reads a key with nothing after it as null.
            if !value.is_null() || matches!(keyword.as_str(), "default" | "const" | "type") {
                let unquoted = unquote_keyword(keyword, value, keywords);
                let value = unquoted.as_ref().unwrap_or(value);
                self.keyword(keyword, value, keywords, &join_pointer(at, keyword), &mut schema)?;
            }
        }
        if keywords.get("type").is_some_and(|names| one_or_many(names).iter().any(file::is_file_type))
            || keywords.get(FILE_KEYWORD).is_some_and(|mark| mark == true)
        {
            file::mark(&mut schema);
        }
        gather_required(keywords, &mut schema);
        for (exclusive, inclusive) in [("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")] {
            if keywords.get(exclusive).and_then(quoted::flag) == Some(true)
                && let Some(limit) = schema.shift_remove(inclusive)
            {
                schema.insert(exclusive.into(), limit);
            }
        }
        if keywords.get("nullable").and_then(quoted::flag) == Some(true) && !at.is_empty() {
            allow_null(&mut schema);
        }
        Ok(schema.into())
    }

    /// Rewrites one keyword into `schema`, or drops it.
    fn keyword(
        &mut self,
        keyword: &str,
        value: &Value,
        siblings: &Map<String, Value>,
        at: &str,
        schema: &mut Map<String, Value>,
    ) -> Result<(), SchemaProblem> {
        let (keyword, value) = match (keyword, value) {
            ("$schema", Value::String(uri)) if at == "/$schema" && uri.contains("/2020-12/") => {
                (keyword, "https://json-schema.org/draft/2020-12/schema".into())
            }
            (
                "$schema" | "$id" | "$defs" | "definitions" | "$dynamicAnchor" | "$recursiveAnchor" | "$vocabulary",
                _,
            )
            | ("id", Value::String(_))
            | ("nullable" | "required" | "optional" | "exclusiveMinimum" | "exclusiveMaximum", Value::Bool(_)) => {
                return Ok(());
            }
            ("$ref" | "$dynamicRef" | "$recursiveRef", Value::String(uri)) => ("$ref", self.reference(uri, at)?.into()),
            ("type", _) => match type_names(value, at)? {
                Some(names) => (keyword, names),
                None => return Ok(()),
            },
            ("items", Value::Array(_)) => ("prefixItems", self.subschemas(SubschemaLayout::List, value, at)?),
            ("additionalItems", _) if siblings.get("items").is_some_and(Value::is_array) => {
                ("items", self.schema(value, at)?)
            }
            ("additionalItems", _) => return Ok(()),
            ("dependencies", Value::Object(dependencies)) => {
                for (name, needs) in dependencies {
                    let (keyword, needs) = match needs {
                        Value::Array(_) => ("dependentRequired", needs.clone()),
                        Value::String(_) => ("dependentRequired", json!([needs])),
                        _ => ("dependentSchemas", self.schema(needs, &join_pointer(at, name))?),
                    };
                    if let Value::Object(named) = schema.entry(keyword).or_insert_with(|| json!({})) {
                        named.insert(name.clone(), needs);
                    }
                }
                return Ok(());
            }
            ("required", Value::String(_)) => (keyword, json!([value])),
            ("examples", Value::Array(_)) => (keyword, value.clone()),
            ("example" | "examples", _) => ("examples", json!([value])),
            ("title" | "description", Value::Number(_) | Value::Bool(_)) => (keyword, value.to_string().into()),
            _ => match tree::subschema_layout(keyword) {
                Some(layout) => (keyword, self.subschemas(layout, value, at)?),
                None if is_in(PLAIN_KEYWORDS, keyword) => (keyword, value.clone()),
                None => match self.extension(keyword, value, siblings.contains_key("properties"), at)? {
                    Some(keyword) if PROTECTIVE_KEYWORDS.contains(&keyword) => (keyword, quoted::flag(value).into()),
                    Some(keyword) => (keyword, value.clone()),
                    None => return Ok(()),
                },
            },
        };
        schema.insert(keyword.into(), value);
        Ok(())
    }

    fn subschemas(&mut self, layout: SubschemaLayout, value: &Value, at: &str) -> Result<Value, SchemaProblem> {
        match (layout, value) {
            (SubschemaLayout::One, _) => self.schema(value, at),
            (SubschemaLayout::List, Value::Array(list)) => {
                list.iter().enumerate().map(|(i, item)| self.schema(item, &format!("{at}/{i}"))).collect()
            }
            (SubschemaLayout::Named, Value::Object(named)) => named
                .iter()
                .map(|(name, item)| Ok((name.clone(), self.schema(item, &join_pointer(at, name))?)))
                .collect(),
            (SubschemaLayout::List, _) => {
                Err(SchemaProblem::new(at, "this must be a list of schemas", "write `[{type: string}, ...]`"))
            }
            (SubschemaLayout::Named, _) => {
                Err(SchemaProblem::new(at, "this must map names to schemas", "write `NAME: {type: string}`"))
            }
        }
    }
}

/// The number or the boolean that a keyword's text stands for, if the keyword takes one.
fn unquote_keyword(keyword: &str, value: &Value, siblings: &Map<String, Value>) -> Option<Value> {
    let text = value.as_str()?;
    match keyword {
        // `required: on` may also name a property.
        "required" if siblings.get("properties").is_some_and(|named| named.get(text).is_some()) => None,
        "required" => quoted::flag(value).map(Value::from),
        _ => {
            let (takes_number, takes_flag) = (is_in(NUMBER_KEYWORDS, keyword), is_in(FLAG_KEYWORDS, keyword));
            let spelled = (takes_number || takes_flag).then(|| quoted::spelled_by(text))??;
            (takes_number && spelled.is_number() || takes_flag && spelled.is_boolean()).then_some(spelled)
        }
    }
}

/// Rewrites a `type` keyword with JSON Schema's own names. Returns `None` when it allows any type.
fn type_names(written: &Value, at: &str) -> Result<Option<Value>, SchemaProblem> {
    let mut names = Vec::new();
    for name in one_or_many(written) {
        let name = match name.as_str().map_or_else(|| name.to_string(), str::to_lowercase).as_str() {
            "null" | "none" => "null",
            "any" => return Ok(None),
            "file"
                if one_or_many(written).iter().any(|it| it.as_str().and_then(tree::type_named) == Some("string")) =>
            {
                let hint = "use `anyOf`, or two parameters";
                return Err(SchemaProblem::new(at, "a value cannot be both a file and any string", hint));
            }
            "file" => "string",
            other => tree::type_named(other).ok_or_else(|| {
                let hint = "use string, integer, number, boolean, array, object, file or null";
                SchemaProblem::new(at, format!("`{}` is not a type", clip(other, 64)), hint)
            })?,
        };
        if !names.contains(&name) {
            names.push(name);
        }
    }
    Ok(Some(if let [name] = names[..] { name.into() } else { names.into() }))
}

/// Adds to `required` the properties that say `required: true` themselves, as in draft 3 and OpenAPI parameters.
fn gather_required(source: &Map<String, Value>, schema: &mut Map<String, Value>) {
    let properties = source.get("properties").and_then(Value::as_object).into_iter().flatten();
    let is_marked = |property: &Map<String, Value>| {
        property
            .get("required")
            .is_some_and(|it| unquote_keyword("required", it, property).as_ref().unwrap_or(it) == true)
    };
    let marked =
        properties.filter(|(_, property)| property.as_object().is_some_and(is_marked)).map(|(name, _)| json!(name));
    let mut names = match schema.get("required") {
        Some(Value::Array(names)) => names.clone(),
        Some(_) => return,
        None => Vec::new(),
    };
    names.extend(marked);
    let mut seen = HashSet::new();
    names.retain(|name| seen.insert(name.to_string()));
    if !names.is_empty() {
        schema.insert("required".into(), names.into());
    }
}

/// Rewrites OpenAPI's `nullable: true` by making the schema accept null.
fn allow_null(schema: &mut Map<String, Value>) {
    let applied = ["$ref", "allOf", "anyOf", "oneOf", "const"];
    let inner: Map<_, _> = applied.into_iter().filter_map(|keyword| schema.shift_remove_entry(keyword)).collect();
    if !inner.is_empty() {
        schema.insert("anyOf".into(), json!([inner, {"type": "null"}]));
    }
    for (keyword, nothing) in [("type", json!("null")), ("enum", Value::Null)] {
        match schema.get_mut(keyword) {
            Some(Value::Array(allowed)) if !allowed.contains(&nothing) => allowed.push(nothing),
            Some(name @ Value::String(_)) if *name != nothing => *name = json!([name, nothing]),
            _ => {}
        }
    }
}
