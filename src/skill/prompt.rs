//! Reads the `run` block of a prompt skill, and checks its template against the skill's parameters.

use serde_json::Value;

use super::{
    Diagnostic, Prompt, Skill, Snapshot,
    fields::{self, Field, ManifestFields},
    files::{bundled, read_text},
    keys::{self, ManifestKey},
    run_rules::no_effect,
};
use crate::{
    config::Limits,
    template::{PROMPT_VARIABLES, PromptError, PromptTemplate},
    text::{clip, nearest},
};

const RULE: &str = "invalid-prompt";

/// Whether a `run` block is meant as a prompt skill's.
pub fn is_block(block: &Value) -> bool {
    block.as_object().is_some_and(|block| block.keys().any(|key| keys::fold(key) == "prompt"))
}

pub fn read(field: &Field, snapshot: &Snapshot, limits: &Limits) -> Result<Prompt, Diagnostic> {
    let invalid = |key: &str, problem: &str| {
        let error = Diagnostic::error("invalid-run", format!("`{}` {problem}", clip(key, 80)));
        field.locate(error.hint("write it as in `run: {prompt: prompt.md, model: small}`"), &[key])
    };
    let (mut written, mut model) = (String::new(), None);
    for (key, value) in field.value.as_object().into_iter().flatten() {
        let text =
            || fields::scalar(value).filter(|it| !it.trim().is_empty()).ok_or_else(|| invalid(key, "must be text"));
        match keys::fold(key).as_str() {
            "prompt" => written = text()?,
            "model" => model = Some(text()?.trim().into()),
            _ if ManifestKey::of(key).is_some() => return Err(invalid(key, "belongs at the top level, not in `run`")),
            _ => return Err(invalid(key, "is not a key of a prompt's `run`")),
        }
    }
    let in_manifest = |diagnostic| field.locate(diagnostic, &["prompt"]);
    let is_inline = written.contains("{{") || written.trim().contains('\n');
    let file = (!is_inline).then(|| bundled(snapshot, written.trim())).transpose().map_err(in_manifest)?;
    let source = file.as_ref().map_or(Ok(written), |file| read_text(&snapshot.dir.join(file), file, limits))?;
    let locate = |diagnostic: Diagnostic, line| match &file {
        Some(file) => diagnostic.at(file, line),
        None => in_manifest(diagnostic),
    };
    if source.trim().is_empty() {
        return Err(locate(Diagnostic::error(RULE, "the prompt is empty").hint("write what the model is to do"), None));
    }
    let template = PromptTemplate::compile(&source).map_err(|PromptError { error, line }| {
        let error = Diagnostic::error(RULE, format!("the prompt is not a valid template: {error}"));
        locate(error.hint("put `{% raw %}` and `{% endraw %}` around braces that are meant as text"), line)
    })?;
    Ok(Prompt { template, file, model })
}

/// Reports the variables that a prompt can never have, and the keys that mean nothing to it.
pub fn check(fields: &mut ManifestFields, skill: &Skill) {
    let Some((prompt, field)) = skill.prompt().zip(fields.stated(ManifestKey::Run)) else { return };
    for problem in prompt.template.variables().iter().filter_map(|path| check_variable(skill, path)) {
        fields.report(match &prompt.file {
            Some(file) => problem.at(file, None),
            None => field.locate(problem, &["prompt"]),
        });
    }
    no_effect(fields, ManifestKey::Secrets, "a prompt sees no secrets");
}

fn check_variable(skill: &Skill, path: &str) -> Option<Diagnostic> {
    let (names, parameters) = (Vec::from_iter(path.split('.')), &skill.parameters);
    match names[..] {
        [root, ..] if !PROMPT_VARIABLES.contains(&root) => {
            let hint = match parameters.declares(root) {
                true => format!("write `params.{path}`"),
                false => "a prompt sees `params` and `settings`, and nothing else".into(),
            };
            Some(Diagnostic::error(RULE, format!("the prompt uses `{path}`, which is not defined")).hint(hint))
        }
        // This is only a warning, since a schema may accept more than it lists.
        ["params", name, ..] if !parameters.declares(name) => {
            let near = nearest(name, parameters.visible_names(), 1).pop();
            let message = format!("the prompt uses `{path}`, which `parameters` does not list");
            let hint = near.map_or("add it there".into(), |near| format!("did you mean `params.{near}`?"));
            Some(Diagnostic::warning("unknown-parameter", message).hint(hint))
        }
        ["params", ref file @ .., _] if !file.is_empty() && parameters.takes_file_at(file.iter().copied()) => {
            let message = format!("the prompt uses `{path}`, but in a prompt a file is its text");
            Some(Diagnostic::error(RULE, message).hint(format!("write `params.{}`", file.join("."))))
        }
        _ => None,
    }
}
