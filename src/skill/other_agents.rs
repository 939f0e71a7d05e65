//! The keys that packages written for other agents use: their ways to declare secrets, and their lists of tools.

use serde_json::Value;

use super::{
    Diagnostic, Skill,
    fields::{self, Field, ManifestFields},
    keys,
    manifest_file::ManifestFile,
};
use crate::{
    text::{clip, is_in},
    yaml,
};

/// The keys, folded, that limit which of an agent's own tools its model may use.
const TOOL_LISTS: &str = "allowedtools allowtools disallowedtools deniedtools denytools blockedtools tools";
/// The keys, folded, under which variables are named.
const VARIABLE_LISTS: &str = "requiredenvironmentvariables requiredenv requiredenvvars envvars primaryenv env";
/// The keys, folded, whose value may hold one of the `VARIABLE_LISTS`.
const REQUIREMENT_BLOCKS: &str = "requires prerequisites";
const MAX_SECRETS: usize = 64;
/// JSON in a string is read only this deep, which is more than any of these forms needs.
const MAX_NESTING: usize = 16;

/// Whether a top-level entry is read here, so that it must not be reported as unknown.
pub fn reads(field: &Field) -> bool {
    let key = keys::fold(field.spelled);
    is_in(TOOL_LISTS, &key) || key == "requiredenvironmentvariables" || !variables(&key, field.value).is_empty()
}

/// Adds the secrets that the manifest declares in another agent's way, and warns of its lists of tools.
pub fn apply(fields: &mut ManifestFields, manifests: &[ManifestFile], skill: &mut Skill) {
    for manifest in manifests {
        for (spelled, value) in manifest.document.value.as_object().into_iter().flatten() {
            let field = Field { manifest, entry: None, spelled, value };
            let entries = match keys::fold(spelled).as_str() {
                "metadata" => metadata_entries(value),
                _ if spelled.starts_with("x-") => continue,
                _ => vec![(spelled.clone(), value.clone())],
            };
            for (spelled, value) in entries {
                let key = keys::fold(&spelled);
                // Under `metadata`, `tools` is more often a description than a limit.
                if is_in(TOOL_LISTS, &key) && (key != "tools" || spelled == field.spelled) {
                    fields.report(field.locate(not_enforced(&spelled), &[&spelled]));
                }
                variables(&key, &value).into_iter().for_each(|variable| add_secret(skill, variable));
            }
        }
    }
}

fn not_enforced(key: &str) -> Diagnostic {
    let message = format!(
        "`{}` is not enforced: the gateway limits neither the tools that a model uses nor what scripts run",
        clip(key, 80)
    );
    Diagnostic::warning("not-enforced", message)
        .hint("limit the skill's code with `permissions`, and a caller's tools with its key's `--allow` list")
}

/// The entries of `metadata`, and those of each agent's block in it, such as `openclaw` or `clawdbot`. Agents are
/// renamed and forked, so a block may have any name.
fn metadata_entries(metadata: &Value) -> Vec<(String, Value)> {
    let outer = entries(metadata);
    let inner: Vec<_> = outer.iter().flat_map(|(_, block)| entries(block)).collect();
    [outer, inner].concat()
}

/// A mapping's entries. The Agent Skills format allows only text under `metadata`, so a mapping may be JSON in a
/// string.
fn entries(value: &Value) -> Vec<(String, Value)> {
    let parsed = match value {
        Value::String(text) if text.trim_start().starts_with('{') => yaml::parse(text, MAX_NESTING).unwrap_or_default(),
        other => other.clone(),
    };
    if let Value::Object(entries) = parsed { entries.into_iter().collect() } else { Vec::new() }
}

/// An environment variable that a package asks for.
struct Variable {
    name: String,
    is_required: bool,
}

/// The variables that one entry declares. `key` is folded.
fn variables(key: &str, value: &Value) -> Vec<Variable> {
    if is_in(REQUIREMENT_BLOCKS, key) {
        return entries(value).iter().flat_map(|(key, value)| variables(&keys::fold(key), value)).collect();
    }
    if !is_in(VARIABLE_LISTS, key) {
        return Vec::new();
    }
    let variable = |name: &str, details: &Value| Variable {
        name: name.into(),
        is_required: fields::flag(&details["optional"]) != Some(true)
            && fields::flag(&details["required"]) != Some(false),
    };
    let listed = |item: &Value| match item {
        Value::String(names) => names.split([',', ' ']).map(|name| variable(name, &Value::Null)).collect(),
        _ => Vec::from_iter(item["name"].as_str().map(|name| variable(name, item))),
    };
    let mut found: Vec<_> = match value {
        Value::Array(items) => items.iter().flat_map(listed).collect(),
        Value::Object(named) if !named.contains_key("name") => {
            named.iter().map(|(name, it)| variable(name, it)).collect()
        }
        one => listed(one),
    };
    // A bare `env` may also hold a word such as `production`, while a variable's name has capitals.
    found.retain(|Variable { name, .. }| is_variable_name(name) && (key != "env" || name.contains(char::is_uppercase)));
    found
}

fn is_variable_name(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.len() <= 200
        && name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_')
}

/// A name that `secrets` lists too stays a secret without which the skill does not serve.
fn add_secret(skill: &mut Skill, Variable { name, is_required }: Variable) {
    if !skill.secrets.contains(&name) && skill.optional_secrets.len() < MAX_SECRETS {
        skill.secrets.push(name.clone());
        skill.optional_secrets.push(super::OptionalSecret { name, warns_if_missing: is_required });
    }
}
