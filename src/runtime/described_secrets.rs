//! Keeps the secrets that a source was described with out of what every caller may then read.

use serde_json::Value;

use crate::{
    skill::{Diagnostic, Skill},
    trust::{Grants, Mask},
};

/// A secret of at most this many letters, such as the password `postgres`, may be among a parameter's values by chance.
const MAX_WORD_LETTERS: usize = 12;

/// Takes the secrets out of what is said of one function, tool or operation, which the gateway would show to every project.
/// A rule cannot be taken out without changing which calls pass, so a secret in one keeps the member from serving.
pub fn remove_secrets(described: &mut Value, mask: &Mask) {
    let is_word = |value: &&String| value.len() <= MAX_WORD_LETTERS && value.chars().all(char::is_alphabetic);
    let in_rules = Mask::new(mask.values().filter(|value| !is_word(value)).cloned());
    if remove_from(described, mask, &in_rules) {
        described["problem"] = "a rule of its schema holds a secret, which every agent would see".into();
    }
}

/// Returns whether it has removed a rule.
fn remove_from(described: &mut Value, mask: &Mask, in_rules: &Mask) -> bool {
    let holds = |mask: &Mask, value: &Value| {
        let mut masked = value.clone();
        mask.value(&mut masked);
        masked != *value
    };
    let mut has_removed_rule = false;
    match described {
        Value::Array(items) => items.iter_mut().for_each(|it| has_removed_rule |= remove_from(it, mask, in_rules)),
        Value::Object(fields) => fields.retain(|key, field| {
            match (key.as_str(), &mut *field) {
                ("description" | "summary" | "title" | "problem", Value::String(text)) => mask.text(text),
                // The keys here are names, so a parameter that is called `default` stays.
                ("properties" | "$defs" | "definitions" | "schemas", Value::Object(named)) => {
                    named.values_mut().for_each(|it| has_removed_rule |= remove_from(it, mask, in_rules));
                }
                ("default" | "example" | "examples" | "$comment", value) => return !holds(mask, value),
                ("const" | "enum" | "pattern", rule) if holds(in_rules, rule) => {
                    has_removed_rule = true;
                    return false;
                }
                (_, inner) => has_removed_rule |= remove_from(inner, mask, in_rules),
            }
            true
        }),
        _ => {}
    }
    has_removed_rule
}

/// The diagnostics for a source that could not be described. A secret that is missing is the likely cause, and its file
/// may be about to appear.
pub fn explain_failure(mut failure: Diagnostic, skill: &Skill, grants: &Grants, mask: &Mask) -> Vec<Diagnostic> {
    failure.hint.iter_mut().chain([&mut failure.message]).for_each(|text| mask.excerpt(text));
    let missing = grants.check(skill).into_iter().filter(Diagnostic::is_error).map(Diagnostic::transient);
    missing.chain([failure]).collect()
}
