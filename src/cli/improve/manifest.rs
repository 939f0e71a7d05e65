//! Writes a change into the text of a manifest or of a file of cases.

use std::ops::Range;

use serde_json::{Value, json};

use super::proposal::Change;
use crate::{
    skill::{ManifestKey, Skill, fold_key, manifest::is_yaml_name, markdown},
    yaml::{self, edit},
};

/// The YAML of one file, while it is edited.
struct Document {
    text: String,
    nesting: usize,
}

/// Returns the text of `file` with the change. The error says why that cannot be written.
pub fn write(change: &Change, skill: &Skill, file: &str, text: &str, nesting: usize) -> Result<String, String> {
    let part = if is_yaml_name(file) { 0..text.len() } else { front_matter(text).ok_or("it has no front matter")? };
    let mut document = Document { text: text[part.clone()].into(), nesting };
    match change {
        Change::Case(case) => {
            let path = if document.value_at(&[])?.is_array() { Vec::new() } else { vec!["cases".into()] };
            document.append(&path, case.clone())?;
        }
        Change::Description(description) => {
            let path = document.key_of(skill, ManifestKey::Description)?;
            document.set(&path, json!(description))?;
        }
        Change::Scene(scene) => {
            document.add_to(skill, ManifestKey::ApplicableScenes, &skill.applicable_scenes, scene)?
        }
        Change::NegativeExample(example) => {
            document.add_to(skill, ManifestKey::NegativeExamples, &skill.negative_examples, example)?;
        }
        Change::ParameterExample { parameter, example } => {
            let path = document.keyword_of(skill, parameter, "examples")?;
            document.append(&path, example.clone())?;
        }
        Change::ParameterDescription { parameter, description } => {
            let path = document.keyword_of(skill, parameter, "description")?;
            document.set(&path, json!(description))?;
        }
    }
    Ok([&text[..part.start], &document.text, &text[part.end..]].concat())
}

/// The bytes between the two rules of a `SKILL.md`, in its text as it was saved.
fn front_matter(text: &str) -> Option<Range<usize>> {
    let unmarked = text.trim_start_matches('\u{feff}');
    let (found, mark_bytes) = (markdown::split(unmarked).ok()?.front_matter?, text.len() - unmarked.len());
    Some(found.start + mark_bytes..found.end + mark_bytes)
}

impl Document {
    fn value_at(&self, path: &[String]) -> Result<Value, String> {
        let whole = yaml::parse(&yaml::normalize(&self.text), self.nesting);
        let mut whole = whole.map_err(|error| format!("it is not strictly YAML: {}", error.message))?;
        let pointer = path.iter().fold(String::new(), |pointer, step| crate::json::join_pointer(&pointer, step));
        Ok(whole.pointer_mut(&pointer).map(Value::take).unwrap_or_default())
    }

    fn set(&mut self, path: &[String], value: Value) -> Result<(), String> {
        self.apply(edit::set, path, value)
    }

    fn append(&mut self, path: &[String], item: Value) -> Result<(), String> {
        self.apply(edit::append, path, item)
    }

    fn apply(
        &mut self,
        edit: fn(&str, &[&str], Value, usize) -> Result<String, yaml::Error>,
        path: &[String],
        value: Value,
    ) -> Result<(), String> {
        let path: Vec<_> = path.iter().map(String::as_str).collect();
        self.text = edit(&self.text, &path, value, self.nesting).map_err(|error| error.message)?;
        Ok(())
    }

    /// The path of the key in the mapping at `path` that `is_wanted`, or of a new one with the usual spelling.
    fn key_in(&self, path: &[String], usual: &str, is_wanted: impl Fn(&str) -> bool) -> Result<Vec<String>, String> {
        let mapping = self.value_at(path)?;
        let spelled = mapping.as_object().and_then(|entries| entries.keys().find(|key| is_wanted(key)));
        Ok([path, &[spelled.map_or(usual, String::as_str).into()]].concat())
    }

    /// The path of one of a skill's keys. A member's are in the entry of `expose` that has its exact name.
    fn key_of(&mut self, skill: &Skill, key: ManifestKey) -> Result<Vec<String>, String> {
        let is = |key: ManifestKey| move |spelled: &str| ManifestKey::of(spelled) == Some(key);
        let mut path = Vec::new();
        if let Some(function) = &skill.function {
            path = self.key_in(&[], ManifestKey::Expose.as_str(), is(ManifestKey::Expose))?;
            if !self.value_at(&path)?.is_object() {
                return Err("its `expose` only lists names; write it as a mapping, such as `{book: {}}`".into());
            }
            path = self.key_in(&path, &function.name, |pattern| pattern.trim() == function.name)?;
            // An entry may say no more than `true`.
            if !matches!(self.value_at(&path)?, Value::Object(_) | Value::Null) {
                self.set(&path, json!({}))?;
            }
        }
        self.key_in(&path, key.as_str(), is(key))
    }

    /// A member's own list replaces the one that it has `inherited`, so it starts with that one's items.
    fn add_to(&mut self, skill: &Skill, key: ManifestKey, inherited: &[String], item: &str) -> Result<(), String> {
        let path = self.key_of(skill, key)?;
        if self.value_at(&path)?.is_null() && !inherited.is_empty() {
            self.set(&path, json!(inherited))?;
        }
        self.append(&path, json!(item))
    }

    /// The path of a keyword of one parameter, in any of the styles of `parameters`.
    fn keyword_of(&mut self, skill: &Skill, parameter: &str, keyword: &str) -> Result<Vec<String>, String> {
        let mut path = self.key_of(skill, ManifestKey::Parameters)?;
        let is_named = |spec: &Value| {
            spec.as_object().into_iter().flatten().any(|(key, it)| fold_key(key) == "name" && it == parameter)
        };
        let below = match self.value_at(&path)? {
            Value::Array(list) => list.iter().position(is_named).map(|position| vec![position.to_string()]),
            schema if schema["properties"].get(parameter).is_some() => {
                Some(vec!["properties".into(), parameter.into()])
            }
            by_name => by_name.get(parameter).map(|_| vec![parameter.into()]),
        };
        let elsewhere = if skill.function.is_some() { "; make the edit in the code or the service" } else { "" };
        path.extend(below.ok_or_else(|| format!("`{parameter}` is not declared there{elsewhere}"))?);
        if let short @ Value::String(_) = self.value_at(&path)? {
            self.set(&path, json!({"type": short}))?;
        }
        self.key_in(&path, keyword, |spelled| fold_key(spelled) == keyword)
    }
}
