//! Finds the line of a loaded skill's key, for findings that come after loading.

use std::collections::HashMap;

use strum::VariantArray;

use super::{Diagnostic, ManifestKey, Skill, collection, fields::ManifestFields, manifest, parameters};
use crate::config::Limits;

/// Where a skill's manifest states each key and each parameter. The manifest is read again on demand, so that a catalog
/// need not keep this in memory.
pub struct ManifestLines {
    /// The file and the line of each key.
    keys: HashMap<ManifestKey, (String, Option<usize>)>,
    /// The line of each parameter, in the file that has `parameters`.
    parameters: HashMap<String, usize>,
    /// The file in which a missing key belongs.
    main_file: Option<String>,
}

impl ManifestLines {
    /// Reads the manifest from the skill's snapshot, and so blocks.
    pub fn of(skill: &Skill, limits: &Limits) -> Self {
        let manifests = manifest::read_files(&skill.snapshot, limits, &mut Vec::new()).unwrap_or_default();
        let mut fields = ManifestFields::gather(&manifests, Vec::new());
        skill.function.iter().for_each(|function| collection::overlay_member_keys(&mut fields, &function.name));
        let stated = ManifestKey::VARIANTS.iter().filter_map(|&key| Some((key, fields.get(key)?)));
        // A member has these keys from its function, unless the manifest states them.
        let in_code = [ManifestKey::Name, ManifestKey::Description, ManifestKey::Parameters, ManifestKey::Output];
        let in_code = skill.function.iter().flat_map(|function| in_code.map(|key| (key, function.location.clone())));
        Self {
            keys: in_code.chain(stated.map(|(key, it)| (key, (it.manifest.file.clone(), it.line(&[]))))).collect(),
            parameters: fields.get(ManifestKey::Parameters).as_ref().map(parameters::lines).unwrap_or_default(),
            main_file: manifests.last().map(|manifest| manifest.file.clone()),
        }
    }

    pub fn states(&self, key: ManifestKey) -> bool {
        self.keys.contains_key(&key)
    }

    /// Points a diagnostic at a key's line, or at the top of the manifest if it lacks the key.
    pub fn key(&self, diagnostic: Diagnostic, key: ManifestKey) -> Diagnostic {
        match (self.keys.get(&key), &self.main_file) {
            (Some((file, line)), _) => diagnostic.at(file, *line),
            (None, Some(file)) => diagnostic.at(file, Some(1)),
            (None, None) => diagnostic,
        }
    }

    /// Points a diagnostic at the line that declares a parameter.
    pub fn parameter(&self, diagnostic: Diagnostic, name: &str) -> Diagnostic {
        let located = self.key(diagnostic, ManifestKey::Parameters);
        Diagnostic { line: self.parameters.get(name).copied().or(located.line), ..located }
    }
}
