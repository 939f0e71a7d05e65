//! Reads the `libraries` key, which names code elsewhere on the mount that the skill imports.

use std::path::Path;

use serde_json::Value;

use super::{
    fields::{self, ManifestFields},
    files,
    keys::ManifestKey,
    manifest_file::ManifestFile,
};
use crate::config::Limits;

/// The paths under one file's `libraries`, as they were written.
#[derive(Debug, Clone)]
pub struct DeclaredLibraries {
    pub paths: Vec<String>,
    pub line: Option<usize>,
}

/// Reads the key from a manifest on the mount, because the libraries must be known before the snapshot is taken. A
/// mistake gives `None` here, and is reported when the snapshot is loaded. This blocks.
pub fn declared(path: &Path, file: &str, limits: &Limits) -> Option<DeclaredLibraries> {
    let text = files::read_text(path, file, limits).ok()?;
    // Few manifests have the key, and the others need not be parsed.
    if !text.as_bytes().windows("libraries".len()).any(|word| word.eq_ignore_ascii_case(b"libraries")) {
        return None;
    }
    let parse = if files::is_yaml_name(file) { ManifestFile::yaml } else { ManifestFile::markdown };
    let manifests = [parse(file, &text, limits.nesting, &mut Vec::new()).ok()?];
    let field = ManifestFields::gather(&manifests, Vec::new()).stated(ManifestKey::Libraries)?;
    Some(DeclaredLibraries { paths: paths(field.value)?, line: field.line(&[]) })
}

/// Warns of a value that is not a list of paths. Packages written for other tools list `pandas` under this key.
pub(super) fn check(fields: &mut ManifestFields) {
    fields.read(ManifestKey::Libraries, "a list of paths that start with `../` or `./`", paths);
}

fn paths(value: &Value) -> Option<Vec<String>> {
    let paths: Vec<_> = fields::words(value)?.iter().map(|path| path.replace('\\', "/")).collect();
    paths.iter().all(|path| matches!(path.split('/').next(), Some("." | ".."))).then_some(paths)
}
