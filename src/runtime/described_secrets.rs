//! Keeps the secrets that a source was described with out of what every caller may then read.

use serde_json::Value;

use crate::{
    skill::{Diagnostic, Skill},
    trust::{Grants, Mask},
};

/// A source may have made a secret a parameter's default or its only value, which the gateway would show and send to other projects.
pub fn remove_secrets(described: &mut Value, mask: &Mask) {
    match described {
        Value::Array(items) => items.iter_mut().for_each(|item| remove_secrets(item, mask)),
        Value::Object(fields) => fields.retain(|key, field| {
            match (key.as_str(), &mut *field) {
                ("description" | "summary" | "title" | "problem", Value::String(text)) => mask.text(text),
                // The keys here are names, so a parameter that is called `default` stays.
                ("properties" | "$defs" | "definitions" | "schemas", Value::Object(named)) => {
                    named.values_mut().for_each(|schema| remove_secrets(schema, mask));
                }
                ("default" | "example" | "examples" | "const" | "enum" | "pattern" | "$comment", value) => {
                    let mut masked = value.clone();
                    mask.value(&mut masked);
                    return masked == *value;
                }
                (_, inner) => remove_secrets(inner, mask),
            }
            true
        }),
        _ => {}
    }
}

/// The diagnostics for a source that could not be described. A secret that is missing is the likely cause, and its file
/// may be about to appear.
pub fn explain_failure(mut failure: Diagnostic, skill: &Skill, grants: &Grants, mask: &Mask) -> Vec<Diagnostic> {
    failure.hint.iter_mut().chain([&mut failure.message]).for_each(|text| mask.excerpt(text));
    let missing = grants.check(skill).into_iter().filter(Diagnostic::is_error).map(Diagnostic::transient);
    missing.chain([failure]).collect()
}
