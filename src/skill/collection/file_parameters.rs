//! Declares some of a function's parameters as files or as sensitive from the manifest, and leaves the others as the
//! code has them.

use serde_json::{Map, Value, json};

use crate::{
    schema::{is_file_type, tree},
    skill::{
        Diagnostic,
        fields::{Field, ManifestFields},
        parameters,
    },
    text::{clip, did_you_mean},
};

pub const PATH_RULE: &str = "path-parameter";
/// The formats that pydantic gives to `Path` and its kin.
const PATH_FORMATS: [&str; 3] = ["path", "file-path", "directory-path"];

/// The function's own schema with the manifest's `stated` parameters laid over it. It is `None` if those replace the
/// function's, which they do unless they are in a short style and have a file or a sensitive one among them.
///
/// `is_for_this_function` is false for a glob, which may well name a parameter that only some functions have.
pub fn amend(fields: &mut ManifestFields, stated: &Field, own: &Value, is_for_this_function: bool) -> Option<Value> {
    // Mistakes in the short style are reported when the manifest is read in the usual way.
    let short = parameters::from_short_style(&mut ManifestFields::gather(&[], Vec::new()), stated)?;
    if !tree::descendants(&short).into_iter().any(|it| is_file(it) || it["x-sensitive"] == true) {
        return None;
    }
    let mut schema = own.clone();
    let properties = schema.get_mut("properties")?.as_object_mut()?;
    for (name, declared) in short["properties"].as_object()? {
        match properties.get_mut(name) {
            Some(property) => *property = amend_property(property, declared),
            None if is_for_this_function => {
                let message = format!("the function has no parameter `{}`", clip(name, 80));
                let hint = did_you_mean(name, properties.keys().map(String::as_str))
                    .unwrap_or("correct the name, or remove it".into());
                fields.report(stated.locate(Diagnostic::error("invalid-expose", message).hint(hint), &[name]));
            }
            None => {}
        }
    }
    let mut required = own["required"].as_array().cloned().unwrap_or_default();
    for name in short["required"].as_array().into_iter().flatten() {
        if !required.contains(name) && name.as_str().is_some_and(|name| properties.contains_key(name)) {
            required.push(name.clone());
        }
    }
    schema["required"] = required.into();
    Some(schema)
}

fn amend_property(own: &Value, declared: &Value) -> Value {
    let mut amended = own.as_object().cloned().unwrap_or_default();
    let mut declared = declared.as_object().cloned().unwrap_or_default();
    if declared.contains_key("type") {
        // The rest of what the code says is about the old type. A default path, too, is left to the function.
        amended.retain(|keyword, _| matches!(&**keyword, "description" | "x-sensitive"));
    }
    if declared.get("type").is_some_and(is_file_type) {
        declared.shift_remove("type");
        amended.extend(file_in_shape_of(own));
    }
    amended.extend(declared);
    amended.into()
}

/// A file, or a list or a mapping of them if the code takes only that. It may be null if the code's type may.
fn file_in_shape_of(own: &Value) -> Map<String, Value> {
    let choices = own["anyOf"].as_array().map_or(std::slice::from_ref(own), Vec::as_slice);
    let has_type = |choice: &Value, name: &str| {
        choice["type"] == name || choice["type"].as_array().is_some_and(|names| names.contains(&name.into()))
    };
    let is_list = choices.iter().all(|choice| has_type(choice, "array") || choice["type"] == "null");
    let is_mapping = choices.iter().all(|choice| has_type(choice, "object") || choice["type"] == "null");
    let name = if is_list {
        "array"
    } else if is_mapping {
        "object"
    } else {
        "file"
    };
    let is_nullable = choices.iter().any(|it| has_type(it, "null"));
    let mut schema = Map::from_iter([("type".into(), if is_nullable { json!([name, "null"]) } else { json!(name) })]);
    if let Some(list) = choices.iter().find(|choice| is_list && has_type(choice, "array")) {
        let bounds = ["minItems", "maxItems"].into_iter().filter_map(|key| Some((key.into(), list.get(key)?.clone())));
        schema.extend(bounds.chain([("items".into(), json!({"type": "file"}))]));
    } else if is_mapping {
        schema.insert("additionalProperties".into(), json!({"type": "file"}));
    }
    schema
}

fn is_file(schema: &Value) -> bool {
    is_file_type(&schema["type"]) || schema["type"].as_array().is_some_and(|names| names.iter().any(is_file_type))
}

/// Warns of each parameter in which a model can send a path of its own choice.
pub fn warn_of_paths(schema: &Value) -> Vec<Diagnostic> {
    let has_path = |property: &Value| {
        let parts = tree::descendants(property);
        let named = parts.iter().filter_map(|part| schema["$defs"].get(tree::referenced(part)?));
        let mut all = named.flat_map(tree::descendants).chain(parts.iter().copied());
        all.any(|part| PATH_FORMATS.iter().any(|format| part["format"] == *format))
    };
    let warn = |(name, _): (&String, _)| {
        let name = clip(name, 80);
        let message = format!("`{name}` takes a path, so a model can name any file that the function can reach");
        Diagnostic::warning(PATH_RULE, message).hint(format!(
            "to take an uploaded file, add `parameters: {{{name}: {{type: file}}}}` to its entry in `expose`; \
             to keep the path, add `lint: {{ignore: [{PATH_RULE}]}}`"
        ))
    };
    schema["properties"].as_object().into_iter().flatten().filter(|(_, it)| has_path(it)).map(warn).collect()
}
