//! The packages that the gateway's runners need for some skills: those that describe functions, and one that runs
//! TypeScript.
//!
//! They get an environment of their own. Added to a skill's, they would break its lock file, its hashes or its offline
//! install, and skills with no dependencies would lose sight of what is installed in the gateway's own Python.

use std::{
    fs,
    path::{Path, PathBuf},
};

use serde_json::{Map, Value, json};

use super::{
    declared::{Dependencies, Ecosystem, Package},
    python::{CONSTRAINTS, INDEXES, REQUIREMENTS},
};
use crate::skill::{Language, Run, Skill};

const PYDANTIC: (&str, &str) = ("pydantic", ">=2.10,<3");
const DOCSTRING_PARSER: (&str, &str) = ("docstring_parser", ">=0.16,<1");
const TSX: (&str, &str) = ("tsx", "^4.20");
/// zod 4 gives its own JSON Schema, and zod 3 needs this.
const ZOD_3_CONVERTER: (&str, &str) = ("zod-to-json-schema", "^3.24");

/// Where the process that runs `file` finds its packages without any help.
pub struct Available<'a> {
    pub venv: Option<&'a Path>,
    pub node_modules: Option<&'a Path>,
    /// The import path of the gateway's Python, which a skill with a virtual environment does not have.
    pub python_paths: &'a [PathBuf],
}

/// What a process needs in order to run `file`, which is the skill's entry or one of its scripts. This blocks.
pub fn needed(skill: &Skill, file: &str, available: &Available) -> Option<Dependencies> {
    let is_collection = skill.function.is_some();
    let (ecosystem, packages) = if is_collection && matches!(skill.run, Run::Python(_)) {
        let folders = available.venv.map_or_else(|| available.python_paths.to_vec(), site_packages);
        let has = |(name, _): &(&str, &str)| folders.iter().any(|folder| folder.join(name).is_dir());
        (Ecosystem::Python, [PYDANTIC, DOCSTRING_PARSER].into_iter().filter(|it| !has(it)).collect::<Vec<_>>())
    } else {
        let converter = (is_collection && available.node_modules.is_some_and(has_zod_3)).then_some(ZOD_3_CONVERTER);
        (Ecosystem::Node, Language::is_typescript(file).then_some(TSX).into_iter().chain(converter).collect())
    };
    let inputs = match ecosystem {
        Ecosystem::Python => {
            let lines = packages.iter().map(|(name, versions)| format!("{name}{versions}\n")).collect();
            vec![(REQUIREMENTS, lines), (CONSTRAINTS, String::new()), (INDEXES, String::new())]
        }
        Ecosystem::Node => {
            let versions: Map<_, _> = packages.iter().map(|(name, it)| ((*name).to_owned(), json!(it))).collect();
            vec![("package.json", json!({"dependencies": versions}).to_string())]
        }
    };
    let package = |(name, _): &(&str, &str)| Package { name: (*name).into(), file: file.into(), line: None };
    let packages: Vec<_> = packages.iter().map(package).collect();
    (!packages.is_empty()).then(|| Dependencies { packages, inputs, ..Dependencies::new(ecosystem) })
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
