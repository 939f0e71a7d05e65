//! A manifest's keys, gathered from its files, and readers for their values.

use std::collections::HashMap;

use serde_json::Value;

use super::{
    Diagnostic, Severity,
    keys::{self, ManifestKey},
    manifest_file::ManifestFile,
};
use crate::{config::parse_flag, text::clip};

/// The most errors, and the most warnings, that are reported for one manifest.
pub const MAX_PER_SEVERITY: usize = 50;

/// One key of a manifest, or of an entry of its `expose`.
#[derive(Clone, Copy)]
pub struct Field<'a> {
    pub manifest: &'a ManifestFile,
    /// The path of the entry of `expose` that holds the key, unless it is at the top level.
    pub entry: Option<[&'a str; 2]>,
    /// The key as the author wrote it.
    pub spelled: &'a str,
    pub value: &'a Value,
}

impl Field<'_> {
    fn path(&self) -> Vec<&str> {
        self.entry.into_iter().flatten().chain([self.spelled]).collect()
    }

    /// Points a diagnostic at this entry, or at a path below it.
    pub fn locate(&self, diagnostic: Diagnostic, below: &[&str]) -> Diagnostic {
        diagnostic.at(&self.manifest.file, self.line(below))
    }

    /// The line of this entry, or of as much of a path below it as exists.
    pub fn line(&self, below: &[&str]) -> Option<usize> {
        self.manifest.document.line(&[&self.path(), below].concat())
    }

    /// A scalar as it was typed, so that `1.10` is not taken for a number.
    pub fn as_typed(&self) -> Option<String> {
        let typed = self.manifest.document.source(&self.path()).map(str::to_owned);
        Some(typed.filter(|_| !self.value.is_null()).or_else(|| scalar(self.value))?.trim().into())
    }

    pub fn is_front_matter(&self) -> bool {
        self.manifest.body.is_some()
    }
}

/// The entries of all of a manifest's files, and the diagnostics that reading them has given so far.
pub struct ManifestFields<'a> {
    known: HashMap<ManifestKey, Field<'a>>,
    unknown: Vec<Field<'a>>,
    /// The `permissions` that entries of `expose` have been laid over, in order. What those leave unsaid still holds.
    pub earlier_permissions: Vec<Field<'a>>,
    /// Whether the skill runs nothing of its own. Packages written for other tools use some of our keys in other
    /// senses, and most guards have nothing to guard there.
    pub is_instructions: bool,
    pub diagnostics: Vec<Diagnostic>,
}

impl<'a> ManifestFields<'a> {
    /// Merges the files' entries. Where two files have the same key, the later one wins.
    pub fn gather(manifests: &'a [ManifestFile], diagnostics: Vec<Diagnostic>) -> Self {
        let mut fields = Self {
            known: HashMap::new(),
            unknown: Vec::new(),
            earlier_permissions: Vec::new(),
            is_instructions: false,
            diagnostics,
        };
        manifests.iter().for_each(|manifest| fields.overlay(manifest, None, &manifest.document.value));
        fields
    }

    /// Adds the keys of a file, or those of an `entry` of its `expose`. They win over the keys so far.
    pub fn overlay(&mut self, manifest: &'a ManifestFile, entry: Option<[&'a str; 2]>, keys: &'a Value) {
        for (spelled, value) in keys.as_object().into_iter().flatten() {
            let field = Field { manifest, entry, spelled, value };
            let Some(key) = ManifestKey::of(spelled) else {
                self.unknown.push(field);
                continue;
            };
            let Some(earlier) = self.known.insert(key, field) else { continue };
            if (&earlier.manifest.file, earlier.entry) == (&manifest.file, entry) && earlier.value != value {
                let message = format!("`{}` and `{}` are the same key", clip(earlier.spelled, 80), clip(spelled, 80));
                self.report(field.locate(Diagnostic::error("duplicate-key", message), &[]).hint("keep one of them"));
            } else if key == ManifestKey::Permissions && entry.is_some() {
                self.earlier_permissions.push(earlier);
            }
        }
    }

    pub fn remove(&mut self, key: ManifestKey) -> Option<Field<'a>> {
        self.known.remove(&key)
    }

    pub fn get(&self, key: ManifestKey) -> Option<Field<'a>> {
        self.known.get(&key).copied()
    }

    /// The key's entry, unless it is absent or its value is empty.
    pub fn stated(&self, key: ManifestKey) -> Option<Field<'a>> {
        self.get(key).filter(|field| !field.value.is_null())
    }

    pub fn report(&mut self, diagnostic: Diagnostic) {
        if self.has_room_for(diagnostic.severity) {
            self.diagnostics.push(diagnostic);
        }
    }

    fn has_room_for(&self, severity: Severity) -> bool {
        self.diagnostics.iter().filter(|it| it.severity == severity).count() < MAX_PER_SEVERITY
    }

    /// The severity of a mistake in this key. An error keeps the skill from serving.
    pub fn severity(&self, key: ManifestKey, field: &Field) -> Severity {
        let is_fatal = match key {
            ManifestKey::ConfirmationRequired => true,
            ManifestKey::Risk => {
                self.get(ManifestKey::ConfirmationRequired).is_some_and(|field| flag(field.value) != Some(false))
            }
            _ if self.is_instructions && field.is_front_matter() => false,
            _ => key.is_guard() || matches!(key, ManifestKey::Run | ManifestKey::Output),
        };
        if is_fatal { Severity::Error } else { Severity::Warning }
    }

    /// The key's value, if `reader` can make sense of it. Otherwise it reports that the value must be `accepted`.
    pub fn read<T>(&mut self, key: ManifestKey, accepted: &str, reader: impl FnOnce(&Value) -> Option<T>) -> Option<T> {
        // A guard with nothing after its colon may be half written.
        let field = self.get(key).filter(|field| key.is_guard() || !field.value.is_null())?;
        let value = reader(field.value);
        if value.is_none() {
            self.refuse(key, &field, &[], field.value, accepted);
        }
        value
    }

    /// Reports a value that cannot be read, at `below` in the key's entry.
    pub fn refuse(&mut self, key: ManifestKey, field: &Field, below: &[&str], value: &Value, accepted: &str) {
        let name = [&[key.as_str()], below].concat().join(".");
        let found = if value.is_null() { "empty".into() } else { value.to_string() };
        let severity = self.severity(key, field);
        let outcome = if severity == Severity::Warning { ", so it is ignored" } else { "" };
        let message = format!("`{}` must be {accepted}; it is {}{outcome}", clip(&name, 80), clip(&found, 80));
        let diagnostic = Diagnostic { severity, ..Diagnostic::error("invalid-value", message) };
        self.report(field.locate(diagnostic, below).hint(format!("make it {accepted}, or remove it")));
    }

    /// Reports the keys that nothing reads. One that may have been meant as a guard is an error.
    pub fn report_unknown(&mut self, is_read_elsewhere: fn(&Field) -> bool) {
        for field in std::mem::take(&mut self.unknown) {
            self.report_nested_guards(&field, true);
            let spelled = clip(field.spelled, 80);
            let guard = ManifestKey::guard_near(field.spelled).filter(|guard| {
                let is_waived = *guard == ManifestKey::ConfirmationRequired && flag(field.value) == Some(false);
                !is_waived && self.severity(*guard, &field) == Severity::Error
            });
            let diagnostic = if let Some(guard) = guard.map(ManifestKey::as_str) {
                Diagnostic::error("misspelled-guard", format!("`{spelled}` is not a key, but looks like `{guard}`"))
                    .hint(format!("write `{guard}`, or remove it: a skill never loads with a guard dropped"))
            } else if keys::is_descriptive(field.spelled)
                || field.spelled.starts_with("x-")
                || is_read_elsewhere(&field)
            {
                continue;
            } else if !self.has_room_for(Severity::Warning) {
                // Finding the nearest key is slow, and this warning would not be shown.
                continue;
            } else {
                let hint = ManifestKey::near(field.spelled)
                    .map_or("put `x-` before a key of your own".into(), |near| format!("did you mean `{near}`?"));
                Diagnostic::warning("unknown-key", format!("`{spelled}` is not a key, and has no effect")).hint(hint)
            };
            self.report(field.locate(diagnostic, &[]));
        }
        for key in [
            ManifestKey::Parameters,
            ManifestKey::Output,
            ManifestKey::Description,
            ManifestKey::Tags,
            ManifestKey::Cache,
        ] {
            if let Some(field) = self.get(key) {
                self.report_nested_guards(&field, false);
            }
        }
    }

    /// Finds a guard that was indented under the key before it, or put in `metadata`.
    fn report_nested_guards(&mut self, field: &Field, is_unknown_key: bool) {
        // An `x-` key may hold defaults that a merge brings to the top.
        for (spelled, value) in
            field.value.as_object().into_iter().flatten().filter(|_| !field.spelled.starts_with("x-"))
        {
            let Some(key) = ManifestKey::of(spelled).filter(|key| self.get(*key).is_none()) else { continue };
            // `readOnly` is also a word of JSON Schema.
            let may_be_schema = spelled == "readOnly" && !is_unknown_key;
            if restricts(key, value) && !may_be_schema && self.severity(key, field) == Severity::Error {
                let message = format!("`{}` has no effect under `{}`", key.as_str(), clip(field.spelled, 80));
                let diagnostic = Diagnostic::error("misplaced-guard", message).hint("move it to the top level");
                self.report(field.locate(diagnostic, &[spelled]));
            }
        }
    }
}

/// Text, or a number or boolean that was meant as text.
pub fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

/// A scalar as trimmed lower-case text.
pub fn word(value: &Value) -> Option<String> {
    Some(scalar(value)?.trim().to_lowercase())
}

pub fn flag(value: &Value) -> Option<bool> {
    parse_flag(&scalar(value)?)
}

/// Whether a guard has a value that can only be meant to hold calls back, whichever tool it was written for.
pub fn restricts(key: ManifestKey, value: &Value) -> bool {
    match key {
        ManifestKey::ConfirmationRequired => asks_for_approval(value),
        ManifestKey::Readonly => flag(value) == Some(false),
        ManifestKey::Idempotency => value == "required" || value.get("by").is_some(),
        ManifestKey::Permissions => value.get("network").and_then(flag) == Some(false),
        _ => false,
    }
}

/// Whether a value of `confirmation_required` is a yes or a condition, where it could also be meant for another tool.
fn asks_for_approval(value: &Value) -> bool {
    let reads_a_call = |text: &str| ["params", "context.", "settings."].iter().any(|name| text.contains(name));
    flag(value) == Some(true) || value.as_str().is_some_and(reads_a_call)
}

pub fn count<T: std::str::FromStr>(value: &Value) -> Option<T> {
    word(value)?.parse().ok()
}

/// A list of texts, or one text.
pub fn sentences(value: &Value) -> Option<Vec<String>> {
    let items = match value {
        Value::Null => &[],
        Value::Array(items) => items.as_slice(),
        one => std::slice::from_ref(one),
    };
    let texts: Option<Vec<_>> = items.iter().filter(|item| !item.is_null()).map(scalar).collect();
    Some(texts?.iter().map(|text| text.trim().to_owned()).filter(|text| !text.is_empty()).collect())
}

/// A list of texts, or one text with commas between them.
pub fn words(value: &Value) -> Option<Vec<String>> {
    match value {
        Value::String(text) => sentences(&text.split([',', '，', '、']).collect()),
        list => sentences(list),
    }
}
