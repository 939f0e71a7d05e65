//! Instruction skills, whose call returns their text.

use serde_json::{Value, json};

use crate::{
    executor::Outcome,
    skill::{Skill, manifest::is_manifest_name},
};

/// What a call of an instruction skill returns.
pub fn run(skill: &Skill, body: &str, arguments: &Value) -> Outcome {
    let (files, scripts): (Vec<_>, Vec<_>) = (bundled_files(skill).collect(), skill.snapshot.scripts().collect());
    let data = json!({"instructions": body, "arguments": arguments, "files": files, "scripts": scripts});
    Outcome::success(data)
}

/// The bundled files, without the manifests: the model has the body, and the rest is not meant for it.
pub fn bundled_files(skill: &Skill) -> impl Iterator<Item = &str> {
    skill.snapshot.files.iter().map(String::as_str).filter(|file| !is_manifest_name(file))
}
