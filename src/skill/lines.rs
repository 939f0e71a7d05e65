//! Finds the line of a loaded skill's key, for findings that come after loading.

use super::{
    Diagnostic, ManifestKey, Skill, fields::ManifestFields, manifest, manifest_file::ManifestFile, parameters,
};
use crate::{config::Limits, json::join_pointer};

/// A skill's manifest files. They are read again on demand, so that a catalog need not keep them in memory.
pub struct ManifestLines(Vec<ManifestFile>);

impl ManifestLines {
    /// Reads the manifest from the skill's snapshot, and so blocks.
    pub fn of(skill: &Skill, limits: &Limits) -> Self {
        Self(manifest::read_files(&skill.snapshot, limits, &mut Vec::new()).unwrap_or_default())
    }

    pub fn states(&self, key: ManifestKey) -> bool {
        ManifestFields::gather(&self.0, Vec::new()).get(key).is_some()
    }

    /// Points a diagnostic at a key's line, or at the top of the manifest if it lacks the key.
    pub fn key(&self, diagnostic: Diagnostic, key: ManifestKey) -> Diagnostic {
        match (ManifestFields::gather(&self.0, Vec::new()).get(key), self.0.last()) {
            (Some(field), _) => field.locate(diagnostic, &[]),
            (None, Some(manifest)) => diagnostic.at(&manifest.file, Some(1)),
            (None, None) => diagnostic,
        }
    }

    /// Points a diagnostic at the line that declares a parameter.
    pub fn parameter(&self, diagnostic: Diagnostic, name: &str) -> Diagnostic {
        match ManifestFields::gather(&self.0, Vec::new()).get(ManifestKey::Parameters) {
            Some(field) => parameters::locate(&field, diagnostic, &join_pointer("/properties", name)),
            None => self.key(diagnostic, ManifestKey::Parameters),
        }
    }
}
