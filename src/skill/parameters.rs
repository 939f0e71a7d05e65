//! Turns each style of `parameters` into a compiled JSON Schema.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::{
    Diagnostic, Severity,
    fields::{self, Field, MAX_PER_SEVERITY, ManifestFields},
    keys::{self, ManifestKey},
};
use crate::schema::{OutputSchema, Parameters, SchemaProblem, is_file_type, tree::type_named};

/// The compiled `parameters`. If they are absent or invalid, the result is a schema that takes any object.
pub fn parameters(fields: &mut ManifestFields) -> Parameters {
    declared(fields).unwrap_or_else(any_object)
}

pub fn any_object() -> Parameters {
    Parameters::compile(json!({"type": "object", "properties": {}})).expect("the empty schema is valid").0
}

pub fn output(fields: &mut ManifestFields) -> Option<OutputSchema> {
    let field = fields.stated(ManifestKey::Output)?;
    if fields.is_instructions {
        let message = "`output` has no effect on a skill that only returns its instructions";
        fields.report(field.locate(Diagnostic::warning("no-effect", message), &[]).hint("remove it"));
        return None;
    }
    let schema = fields.read(ManifestKey::Output, "a JSON Schema", |value| value.is_object().then(|| value.clone()))?;
    OutputSchema::compile(schema).map_err(|flaw| fields.report(flaw_diagnostic(&field, flaw, Severity::Error))).ok()
}

fn declared(fields: &mut ManifestFields) -> Option<Parameters> {
    let field = fields.stated(ManifestKey::Parameters)?;
    let schema = match field.value {
        Value::Object(schema) if !is_by_name(schema) => field.value.clone(),
        Value::Array(_) | Value::Object(_) => from_short_style(fields, &field)?,
        other => {
            fields.refuse(ManifestKey::Parameters, &field, &[], other, "a JSON Schema or a list of parameters");
            return None;
        }
    };
    match Parameters::compile(schema) {
        Ok((parameters, flaws)) => {
            // Locating a flaw searches the list of parameters, so only those that can be shown are located.
            let flaws = flaws.into_iter().take(MAX_PER_SEVERITY);
            flaws.for_each(|flaw| fields.report(flaw_diagnostic(&field, flaw, Severity::Warning)));
            Some(parameters)
        }
        Err(flaw) => {
            fields.report(flaw_diagnostic(&field, flaw, fields.severity(ManifestKey::Parameters, &field)));
            None
        }
    }
}

/// The schema for a list or a mapping of parameters. It is `None` for any other style, and after a mistake.
pub fn from_short_style(fields: &mut ManifestFields, field: &Field) -> Option<Value> {
    match field.value {
        Value::Array(list) => {
            let entries = list.iter().enumerate().map(|(position, spec)| (position.to_string(), name_in(spec), spec));
            from_entries(fields, field, entries)
        }
        Value::Object(named) if is_by_name(named) => {
            from_entries(fields, field, named.iter().map(|(name, spec)| (name.clone(), Some(name.clone()), spec)))
        }
        _ => None,
    }
}

/// Whether a mapping is `name: {type: ..}` entries. Read as a schema, it would check nothing.
fn is_by_name(mapping: &Map<String, Value>) -> bool {
    let is_keyword = |key: &str| {
        key.starts_with('$') || key.ends_with("Properties") || key == "not" || keys::is_typo_of(key, "properties")
    };
    let is_spec = |key: &str, spec: &Value| match spec {
        Value::String(name) => key != "type" && (type_named(name).is_some() || is_file_type(spec)),
        _ => spec.is_object(),
    };
    !mapping.is_empty() && mapping.iter().all(|(key, spec)| !is_keyword(key) && is_spec(key, spec))
}

fn name_in(spec: &Value) -> Option<String> {
    let name = spec.as_object()?.iter().find(|(key, _)| keys::fold(key) == "name")?.1;
    fields::scalar(name).filter(|name| !name.is_empty())
}

/// Builds a schema from a list or a mapping of parameters. Each entry is its index or key in the manifest, the
/// parameter's name, and its definition.
fn from_entries<'a>(
    fields: &mut ManifestFields,
    field: &Field,
    entries: impl Iterator<Item = (String, Option<String>, &'a Value)>,
) -> Option<Value> {
    let (mut properties, mut required) = (Map::new(), Vec::new());
    for (entry, name, spec) in entries {
        let Some(name) = name.filter(|name| !properties.contains_key(name)) else {
            fields.refuse(
                ManifestKey::Parameters,
                field,
                &[&entry],
                spec,
                "a mapping with a `name` that no other parameter has",
            );
            return None;
        };
        let mut property = Map::new();
        let shorthand = Map::from_iter([("type".to_owned(), spec.clone())]);
        for (key, value) in spec.as_object().unwrap_or(&shorthand) {
            let (key, value) = match keys::fold(key).as_str() {
                "name" => continue,
                // A list names the required properties of an object parameter.
                "required" if value.is_array() => ("required", value.clone()),
                folded if keys::is_typo_of(folded, "required") => {
                    let Some(is_required) = fields::flag(value).filter(|_| folded == "required") else {
                        let accepted = "`required: true` or `required: false`";
                        fields.refuse(ManifestKey::Parameters, field, &[&entry, key], value, accepted);
                        return None;
                    };
                    required.extend(is_required.then(|| name.clone()));
                    continue;
                }
                "type" => ("type", value.as_str().and_then(type_named).map_or_else(|| value.clone(), Value::from)),
                "description" => ("description", value.clone()),
                "default" => ("default", value.clone()),
                "enum" => ("enum", value.clone()),
                "sensitive" | "xsensitive" => ("x-sensitive", fields::flag(value).map_or(value.clone(), Value::from)),
                "hidden" | "xhidden" => ("x-hidden", fields::flag(value).map_or(value.clone(), Value::from)),
                _ => (key.as_str(), value.clone()),
            };
            property.insert(key.into(), value);
        }
        properties.insert(name, property.into());
    }
    let mut schema = json!({"type": "object", "properties": properties});
    if !required.is_empty() {
        schema["required"] = required.into();
    }
    // The skill would ignore any other argument, and the model would believe that it was honoured.
    schema["additionalProperties"] = false.into();
    Some(schema)
}

fn flaw_diagnostic(field: &Field, flaw: SchemaProblem, severity: Severity) -> Diagnostic {
    let message = format!("in `{}{}`: {}", field.spelled, flaw.pointer, flaw.message);
    let diagnostic = Diagnostic { severity, ..Diagnostic::error("invalid-schema", message) }.hint(flaw.hint);
    locate(field, diagnostic, &flaw.pointer)
}

/// The line that declares each top-level parameter.
pub fn lines(field: &Field) -> HashMap<String, usize> {
    let by_name = |named: &Value, below: &[&str]| {
        let names = named.as_object().into_iter().flat_map(Map::keys);
        names.filter_map(|name| Some((name.clone(), field.line(&[below, &[name]].concat())?))).collect()
    };
    match (field.value, field.value.get("properties")) {
        (Value::Array(list), _) => (list.iter().enumerate())
            .filter_map(|(position, spec)| name_in(spec).zip(field.line(&[&position.to_string()])))
            .collect(),
        (_, Some(properties)) => by_name(properties, &["properties"]),
        (named, None) => by_name(named, &[]),
    }
}

/// Puts a diagnostic on the line that a part of the compiled schema came from.
fn locate(field: &Field, diagnostic: Diagnostic, pointer: &str) -> Diagnostic {
    let mut path: Vec<_> = pointer.split('/').skip(1).map(crate::json::unescape).collect();
    if path.len() > 1 && path[0] == "properties" && field.value.get("properties").is_none() {
        path.remove(0);
        let mut names = field.value.as_array().into_iter().flatten().map(name_in);
        if let Some(position) = names.position(|name| name.as_ref() == Some(&path[0])) {
            path[0] = position.to_string();
        }
    }
    field.locate(diagnostic, &path.iter().map(String::as_str).collect::<Vec<_>>())
}
