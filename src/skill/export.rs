//! Writes an instruction skill's `SKILL.md` for another agent, which may be stricter than the gateway about its form.

use std::{collections::HashMap, sync::LazyLock};

use regex::Regex;
use serde_json::{Map, Value};

use super::{Skill, manifest_file::ManifestFile};
use crate::{
    hash,
    text::{clip, pattern},
    yaml::{self, YamlDocument},
};

/// The limits of the Agent Skills specification.
const MAX_NAME_CHARS: usize = 64;
const MAX_DESCRIPTION_CHARS: usize = 1024;
const MAX_COMPATIBILITY_CHARS: usize = 500;

/// Finds the YAML on which parsers and their versions differ: anchors, aliases, tags and merges, and a value without
/// quotes that may be a number, a date or a boolean of YAML 1.1. It errs towards finding too much.
static READ_DIFFERENTLY: LazyLock<Regex> = LazyLock::new(|| {
    let (start, end) = (r"(?:^\s*-?|: |[\[{,])\s*", r"\s*(?:$|[,\]}#]|:\s|:$)");
    let value = format!(r"[&*!]|<<|[-+.]?\d[\d\s:._a-fotxz+-]*{end}|(?:y|n|yes|no|on|off|[-+]?\.inf|\.nan){end}");
    pattern(&format!("(?mi){start}(?:{value})"))
});

pub struct ExportedManifest {
    pub front_matter: Map<String, Value>,
    pub text: String,
}

/// Gives each of these tool names a different name of lowercase letters, digits and single inner hyphens. One that has
/// that form keeps it. Another gets a hash only where it would be too long, or the same as a third.
pub fn package_names(tool_names: &[&str]) -> Vec<String> {
    let plain = |tool_name: &&str| {
        let words = tool_name.split(|it: char| !it.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
        words.collect::<Vec<_>>().join("-").to_ascii_lowercase()
    };
    let (names, mut uses): (Vec<_>, HashMap<&str, usize>) = (tool_names.iter().map(plain).collect(), HashMap::new());
    names.iter().for_each(|name| *uses.entry(name).or_default() += 1);
    let distinct = |(name, tool_name): (&String, &&str)| {
        if (1..=MAX_NAME_CHARS).contains(&name.len()) && (name == tool_name || uses[name.as_str()] == 1) {
            return name.clone();
        }
        let hash = hash::short(tool_name, 4);
        let stem = &name[..name.len().min(MAX_NAME_CHARS - hash.len() - 1)];
        format!("{}-{hash}", stem.trim_end_matches('-')).trim_start_matches('-').into()
    };
    names.iter().zip(tool_names).map(distinct).collect()
}

impl ExportedManifest {
    /// Returns the `written` file as it is if any agent reads it alike, and it has this name. Otherwise its front
    /// matter is written anew, with all of its other keys.
    pub fn new(skill: &Skill, name: &str, body: &str, written: &str, max_nesting: usize) -> Self {
        let (normalized, mut repairs) = (yaml::normalize(written), Vec::new());
        let parsed = ManifestFile::markdown("SKILL.md", &normalized, max_nesting, &mut repairs);
        let own = parsed.map(|file| with_specified_types(&file.document)).unwrap_or_default();
        let description = own.get("description").and_then(Value::as_str).filter(|text| !text.trim().is_empty());
        let description = clip(description.unwrap_or(&skill.description), MAX_DESCRIPTION_CHARS);
        let mut front_matter =
            Map::from_iter([("name".into(), name.into()), ("description".into(), description.into())]);
        own.iter().for_each(|(key, value)| _ = front_matter.entry(key).or_insert_with(|| value.clone()));

        let strictly_read = written.strip_prefix("---\n").and_then(|rest| rest.split_once("\n---\n"));
        let strictly_read = strictly_read.filter(|(front, _)| !READ_DIFFERENTLY.is_match(front));
        let strictly_read = strictly_read.and_then(|(front, _)| yaml::parse(&format!("{front}\n"), max_nesting).ok());
        if written == normalized
            && repairs.is_empty()
            && strictly_read.as_ref().and_then(Value::as_object) == Some(&front_matter)
        {
            return Self { front_matter, text: normalized };
        }
        let lines: String = front_matter.iter().map(|(key, value)| yaml_line(key, value)).collect();
        Self { front_matter, text: format!("---\n{lines}---\n\n{body}\n") }
    }
}

/// The front matter, with text wherever the specification wants it. A client refuses a whole list for one package that
/// has anything else there.
fn with_specified_types(document: &YamlDocument) -> Map<String, Value> {
    let as_text = |path: &[&str], value: &Value| match value {
        Value::Null => None,
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => {
            Some(document.source(path).map_or_else(|| value.to_string(), String::from))
        }
        Value::Array(words) if path.len() == 1 && words.iter().all(Value::is_string) => {
            Some(words.iter().filter_map(Value::as_str).collect::<Vec<_>>().join(" "))
        }
        Value::Array(_) | Value::Object(_) => Some(value.to_string()),
    };
    let convert = |(key, value): (&String, &Value)| {
        let converted = match key.as_str() {
            "metadata" => {
                let entries = value.as_object()?.iter();
                entries.filter_map(|(name, it)| Some((name.clone(), as_text(&[key, name], it)?))).collect()
            }
            "compatibility" => {
                clip(&as_text(&[key], value).filter(|it| !it.is_empty())?, MAX_COMPATIBILITY_CHARS).into()
            }
            "license" | "allowed-tools" => as_text(&[key], value)?.into(),
            _ => value.clone(),
        };
        Some((key.clone(), converted))
    };
    document.value.as_object().into_iter().flatten().filter_map(convert).collect()
}

/// Writes a key and its value in the form of JSON, which every YAML parser reads alike.
fn yaml_line(key: &str, value: &Value) -> String {
    let is_word = key.len() > "false".len() || key == "name";
    let is_plain = is_word
        && key.starts_with(char::is_lowercase)
        && key.bytes().all(|it| it.is_ascii_lowercase() || b"-_".contains(&it));
    format!("{}: {}\n", if is_plain { key.into() } else { yaml::one_line(&key.into()) }, yaml::one_line(value))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn every_package_gets_a_valid_name_of_its_own(tool_names in prop::collection::btree_set("[aB1_-]{1,4}|[aB_]{60,64}", 0..20)) {
            let tool_names: Vec<_> = tool_names.iter().map(String::as_str).collect();
            let (names, valid) = (package_names(&tool_names), regex::Regex::new("^[a-z0-9]+(-[a-z0-9]+)*$").unwrap());
            prop_assert_eq!(BTreeSet::from_iter(&names).len(), names.len());
            for (name, tool_name) in names.iter().zip(tool_names) {
                prop_assert!(valid.is_match(name) && name.len() <= MAX_NAME_CHARS, "{}", name);
                prop_assert!(name == tool_name || !valid.is_match(tool_name));
            }
        }

        #[test]
        fn a_written_line_reads_back_as_its_value(key in "true|no|null|[a-z_-]{1,9}|.{1,5}", text in r"(?s:.|[:#\u{85}\u{2028}\x7f\u{feff}-]){0,12}") {
            let value = json!([text, {"a": null, "b": true}]);
            prop_assert_eq!(yaml::parse(&yaml_line(&key, &value), 9).unwrap(), json!({key: value}));
        }
    }
}
