//! The packages that the gateway's runners need for some skills: those that describe functions, and one that runs
//! TypeScript.
//!
//! They get an environment of their own. Added to a skill's, they would break its lock file, its hashes or its offline
//! install, and skills with no dependencies would lose sight of what is installed in the gateway's own Python.

use std::{
    fs,
    path::{Path, PathBuf},
};

use serde_json::Value;

use super::{declared::Dependencies, node, python};
use crate::skill::{Language, Run, Skill};

/// The libraries that describe Python functions, each with the name of its directory.
const DESCRIBERS: [(&str, &str); 2] =
    [("pydantic", "pydantic>=2.10,<3"), ("docstring_parser", "docstring-parser>=0.16,<1")];
const TSX: &str = "tsx@^4.20";
/// zod 4 gives its own JSON Schema, and zod 3 needs this.
const ZOD_3_CONVERTER: &str = "zod-to-json-schema@^3.24";
const ORIGIN: &str = "the list of what the gateway needs for collections and TypeScript";

/// What a skill's worker needs beside its own `venv` and `node_modules`. `python_paths` is the import path of the
/// gateway's Python, which a skill has only if it has no virtual environment.
pub fn for_worker(
    skill: &Skill,
    venv: Option<&Path>,
    node_modules: Option<&Path>,
    python_paths: &[PathBuf],
) -> Option<Dependencies> {
    let is_collection = skill.function.is_some();
    match &skill.run {
        Run::Python(_) if is_collection => {
            let folders = venv.map_or_else(|| python_paths.to_vec(), site_packages);
            let missing =
                DESCRIBERS.iter().filter(|(name, _)| !folders.iter().any(|folder| folder.join(name).is_dir()));
            Some(python::from_list(&Vec::from_iter(missing.map(|(_, requirement)| requirement)), ORIGIN))
        }
        Run::Node(entry) => {
            let tsx = Language::is_typescript(&entry.to_string_lossy()).then_some(TSX);
            let converter = (is_collection && node_modules.is_some_and(has_zod_3)).then_some(ZOD_3_CONVERTER);
            Some(node::from_list(&Vec::from_iter(tsx.into_iter().chain(converter)), ORIGIN))
        }
        _ => None,
    }
}

pub fn for_typescript_script() -> Dependencies {
    node::from_list(&[TSX], ORIGIN)
}

fn site_packages(venv: &Path) -> Vec<PathBuf> {
    let versions = fs::read_dir(venv.join("lib")).into_iter().flatten().flatten();
    versions.map(|version| version.path().join("site-packages")).collect()
}

fn has_zod_3(node_modules: &Path) -> bool {
    let manifest = fs::read(node_modules.join("zod/package.json")).unwrap_or_default();
    let manifest: Value = serde_json::from_slice(&manifest).unwrap_or_default();
    manifest["version"].as_str().is_some_and(|version| version.starts_with("3."))
}
