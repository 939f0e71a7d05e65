//! A manifest's keys, gathered from its files, and readers for their values.

use std::collections::HashMap;

use serde_json::Value;

use super::{
    Diagnostic, Severity,
    document::Sheet,
    keys::{self, Key},
};
use crate::text::clip;

/// Past this many, a manifest's warnings say nothing new.
const MAX_WARNINGS: usize = 50;

/// One top-level entry.
#[derive(Clone, Copy)]
pub struct Field<'a> {
    pub sheet: &'a Sheet,
    pub spelled: &'a str,
    pub value: &'a Value,
}

impl Field<'_> {
    /// Points a diagnostic at this entry, or at a path below it.
    pub fn place(&self, diagnostic: Diagnostic, below: &[&str]) -> Diagnostic {
        diagnostic.at(&self.sheet.file, self.sheet.document.line(&[&[self.spelled], below].concat()))
    }

    /// A scalar as it was typed.
    pub fn source(&self) -> Option<String> {
        let typed = self.sheet.document.source(&[self.spelled]).map(str::to_owned);
        Some(typed.filter(|_| !self.value.is_null()).or_else(|| scalar(self.value))?.trim().into())
    }

    pub fn is_front_matter(&self) -> bool {
        self.sheet.body.is_some()
    }
}

pub struct Fields<'a> {
    known: HashMap<Key, Field<'a>>,
    unknown: Vec<Field<'a>>,
    /// Whether the skill runs nothing of its own. Packages written for other tools use some of our keys in other
    /// senses, and most guards have nothing to guard there.
    pub is_instructions: bool,
    pub notes: Vec<Diagnostic>,
}

impl<'a> Fields<'a> {
    /// A later sheet wins.
    pub fn gather(sheets: &'a [Sheet], notes: Vec<Diagnostic>) -> Self {
        let mut fields = Self { known: HashMap::new(), unknown: Vec::new(), is_instructions: false, notes };
        for sheet in sheets {
            for (spelled, value) in sheet.document.value.as_object().into_iter().flatten() {
                let field = Field { sheet, spelled, value };
                let Some(key) = Key::of(spelled) else {
                    fields.unknown.push(field);
                    continue;
                };
                let earlier = fields.known.insert(key, field);
                if let Some(twin) = earlier.filter(|twin| twin.sheet.file == sheet.file && twin.value != value) {
                    let message = format!("`{}` and `{}` are the same key", clip(twin.spelled, 80), clip(spelled, 80));
                    fields.note(field.place(Diagnostic::error("duplicate-key", message), &[]).hint("keep one of them"));
                }
            }
        }
        fields
    }

    pub fn get(&self, key: Key) -> Option<Field<'a>> {
        self.known.get(&key).copied()
    }

    /// A key that has a value.
    pub fn stated(&self, key: Key) -> Option<Field<'a>> {
        self.get(key).filter(|field| !field.value.is_null())
    }

    pub fn note(&mut self, diagnostic: Diagnostic) {
        let alike = self.notes.iter().filter(|note| note.severity == diagnostic.severity);
        if alike.count() < MAX_WARNINGS {
            self.notes.push(diagnostic);
        }
    }

    /// Whether a mistake in this key must keep the skill from serving.
    pub fn severity(&self, key: Key, field: &Field) -> Severity {
        let binds = match key {
            Key::ConfirmationRequired => true,
            Key::Risk => self.get(Key::ConfirmationRequired).is_some_and(|field| flag(field.value) != Some(false)),
            _ if self.is_instructions && field.is_front_matter() => false,
            _ => key.is_guard() || matches!(key, Key::Run | Key::Output),
        };
        if binds { Severity::Error } else { Severity::Warning }
    }

    /// The key's value, if `reader` can make sense of it. `accepted` completes "it must be".
    pub fn read<T>(&mut self, key: Key, accepted: &str, reader: impl FnOnce(&Value) -> Option<T>) -> Option<T> {
        // A guard with nothing after its colon may be half written.
        let field = self.get(key).filter(|field| key.is_guard() || !field.value.is_null())?;
        let value = reader(field.value);
        if value.is_none() {
            self.refuse(key, &field, &[], field.value, accepted);
        }
        value
    }

    /// Reports a value that cannot be read, at `below` in the key's entry.
    pub fn refuse(&mut self, key: Key, field: &Field, below: &[&str], value: &Value, accepted: &str) {
        let name = [&[key.as_str()], below].concat().join(".");
        let found = if value.is_null() { "empty".into() } else { value.to_string() };
        let severity = self.severity(key, field);
        let outcome = if severity == Severity::Warning { ", so it is ignored" } else { "" };
        let message = format!("`{}` must be {accepted}; it is {}{outcome}", clip(&name, 80), clip(&found, 80));
        let diagnostic = Diagnostic { severity, ..Diagnostic::error("invalid-value", message) };
        self.note(field.place(diagnostic, below).hint(format!("make it {accepted}, or remove it")));
    }

    /// Reports the keys that nothing reads. One that may have been meant as a guard is an error.
    pub fn report_unknown(&mut self) {
        for field in std::mem::take(&mut self.unknown) {
            self.report_buried_guards(&field, true);
            let spelled = clip(field.spelled, 80);
            let guard = Key::guard_near(field.spelled).filter(|guard| {
                let is_waived = *guard == Key::ConfirmationRequired && flag(field.value) == Some(false);
                !is_waived && self.severity(*guard, &field) == Severity::Error
            });
            let diagnostic = if let Some(guard) = guard.map(Key::as_str) {
                Diagnostic::error("misspelled-guard", format!("`{spelled}` is not a key, but looks like `{guard}`"))
                    .hint(format!("write `{guard}`, or remove it: a skill never loads with a guard dropped"))
            } else if keys::is_descriptive(field.spelled) || field.spelled.starts_with("x-") {
                continue;
            } else {
                let hint = Key::near(field.spelled)
                    .map_or("put `x-` before a key of your own".into(), |near| format!("did you mean `{near}`?"));
                Diagnostic::warning("unknown-key", format!("`{spelled}` is not a key, and has no effect")).hint(hint)
            };
            self.note(field.place(diagnostic, &[]));
        }
        for key in [Key::Parameters, Key::Output, Key::Description, Key::Tags, Key::Cache] {
            if let Some(field) = self.get(key) {
                self.report_buried_guards(&field, false);
            }
        }
    }

    /// Finds a guard that was indented under the key before it, or put in `metadata`.
    fn report_buried_guards(&mut self, field: &Field, is_foreign: bool) {
        // An `x-` key may hold defaults that a merge brings to the top.
        for (spelled, value) in
            field.value.as_object().into_iter().flatten().filter(|_| !field.spelled.starts_with("x-"))
        {
            let Some(key) = Key::of(spelled).filter(|key| self.get(*key).is_none()) else { continue };
            let is_buried = match key {
                Key::ConfirmationRequired => flag(value) == Some(true),
                // `readOnly` is also a word of JSON Schema.
                Key::Readonly => flag(value) == Some(false) && (is_foreign || spelled != "readOnly"),
                Key::Idempotency => value == "required" || value.get("by").is_some(),
                Key::Permissions => value.get("network").and_then(flag) == Some(false),
                _ => false,
            };
            if is_buried && self.severity(key, field) == Severity::Error {
                let message = format!("`{}` has no effect under `{}`", key.as_str(), clip(field.spelled, 80));
                let diagnostic = Diagnostic::error("misplaced-guard", message).hint("move it to the top level");
                self.note(field.place(diagnostic, &[spelled]));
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

pub fn word(value: &Value) -> Option<String> {
    Some(scalar(value)?.trim().to_lowercase())
}

pub fn flag(value: &Value) -> Option<bool> {
    match word(value)?.as_str() {
        "true" | "yes" | "on" => Some(true),
        "false" | "no" | "off" => Some(false),
        _ => None,
    }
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
