//! Finds the line of a loaded skill's key, for findings that come after loading.

use super::{Diagnostic, Key, Skill, document::Sheet, fields::Fields, manifest, parameters};
use crate::{config::Limits, json::join};

/// Read again on demand, since a catalog would otherwise keep every manifest in memory.
pub struct Places(Vec<Sheet>);

impl Places {
    /// Blocking.
    pub fn of(skill: &Skill, limits: &Limits) -> Self {
        Self(manifest::read_sheets(&skill.snapshot, limits, &mut Vec::new()).unwrap_or_default())
    }

    /// At the top of the manifest, if it lacks the key.
    pub fn key(&self, diagnostic: Diagnostic, key: Key) -> Diagnostic {
        match (Fields::gather(&self.0, Vec::new()).get(key), self.0.last()) {
            (Some(field), _) => field.place(diagnostic, &[]),
            (None, Some(sheet)) => diagnostic.at(&sheet.file, Some(1)),
            (None, None) => diagnostic,
        }
    }

    pub fn parameter(&self, diagnostic: Diagnostic, name: &str) -> Diagnostic {
        match Fields::gather(&self.0, Vec::new()).get(Key::Parameters) {
            Some(field) => parameters::place(&field, diagnostic, &join("/properties", name)),
            None => self.key(diagnostic, Key::Parameters),
        }
    }
}
