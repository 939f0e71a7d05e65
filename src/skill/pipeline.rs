//! Reads a `pipeline`, and checks all that can be known without the skills that it names.

use std::{collections::BTreeSet, sync::LazyLock};

use regex::Regex;
use serde_json::Value;

use super::{
    Diagnostic, INPUT, Pipeline, Skill, Step,
    fields::{Field, ManifestFields},
    keys::{self, ManifestKey},
    run_rules,
};
use crate::{
    principal::CONTEXT_FIELDS,
    template::JsonTemplate,
    text::{clip, did_you_mean, pattern},
};

/// The names that templates already have, which therefore cannot be a step's alias.
const RESERVED: [&str; 5] = ["params", "input", "item", "index", "error"];
/// The name under which templates learn who is asking. It is not reserved, because older pipelines use it as an alias.
const CONTEXT: &str = "context";
const STEP_KEYS: [&str; 6] = ["skill_id", "output_alias", "input_template", "when", "for_each", "error_branch"];
const ENVELOPE_FIELDS: [&str; 5] = ["success", "data", "error", "files", "meta"];
/// The most steps in one pipeline, counting those of its error branches.
const MAX_STEPS: usize = 200;

/// Reads the `pipeline` and `returns` keys. Each mistake is reported to `fields`, and reading goes on.
pub fn read(fields: &mut ManifestFields, field: &Field) -> Pipeline {
    let (mut reader, mut known) = (StepReader { fields, steps: 0 }, INPUT.map(String::from).to_vec());
    let has_context = !has_alias(field.value, CONTEXT);
    if has_context {
        known.extend(CONTEXT_FIELDS.map(|name| format!("{CONTEXT}.{name}")));
    }
    let steps = reader.steps(field, field.value, &[], "", &mut known);
    let returns = fields.stated(ManifestKey::Returns).and_then(|field| {
        let name = |error: Diagnostic| Diagnostic { message: format!("`returns`: {}", error.message), ..error };
        template(field.value, &known).map_err(|error| fields.report(field.locate(name(error), &[]))).ok()
    });
    let states_idempotency = fields.stated(ManifestKey::Idempotency).is_some();
    let mut pipeline = Pipeline { steps, returns, states_idempotency, reads_context: false };
    let of_returns = pipeline.returns.iter().flat_map(JsonTemplate::variables);
    let mut paths = pipeline.all_steps().into_iter().flat_map(|step| step.variables.clone()).chain(of_returns);
    let reads_context = has_context && paths.any(|path| path.split('.').next() == Some(CONTEXT));
    drop(paths);
    pipeline.reads_context = reads_context;
    pipeline
}

/// Whether a step in this list, or in one of its error branches, has this alias.
fn has_alias(steps: &Value, alias: &str) -> bool {
    let mut entries = steps.as_array().into_iter().flatten().filter_map(Value::as_object).flatten();
    entries.any(|(spelled, value)| match step_key(spelled).map(|key| STEP_KEYS[key]) {
        Some("output_alias") => value.as_str().map(str::trim) == Some(alias),
        Some("error_branch") => has_alias(value, alias),
        _ => false,
    })
}

/// Makes the checks on a pipeline that need the rest of its manifest, such as its `parameters`.
pub fn check(fields: &mut ManifestFields, skill: &Skill) {
    let Some(pipeline) = skill.pipeline() else { return };
    run_rules::no_effect(fields, ManifestKey::Retries, "each step is retried by its own rule");
    let has_parameters = skill.parameters.visible_names().next().is_some();
    let undeclared = |paths: &BTreeSet<String>| {
        let is_unknown = |path: &&String| {
            has_parameters && Pipeline::parameter(path).is_some_and(|name| !skill.parameters.declares(name))
        };
        let message = format!("`{}` is not a parameter of the pipeline", paths.iter().find(is_unknown)?);
        Some(Diagnostic::error("unknown-alias", message).hint("declare it under `parameters`"))
    };
    let of_steps = pipeline.all_steps().into_iter().filter_map(|step| Some(step.blame(undeclared(&step.variables)?)));
    let of_returns = pipeline
        .returns
        .as_ref()
        .and_then(|returns| Some(fields.get(ManifestKey::Returns)?.locate(undeclared(&returns.variables())?, &[])));
    of_steps.chain(of_returns).for_each(|diagnostic| fields.report(diagnostic));
}

struct StepReader<'a, 'b> {
    fields: &'a mut ManifestFields<'b>,
    /// How many steps have been read, at any depth.
    steps: usize,
}

impl StepReader<'_, '_> {
    /// Reads a list of steps, which is at the path `at` below `field`. `known` holds the names that templates may use,
    /// and gains each step's alias. `prefix` starts each step's number.
    fn steps(&mut self, field: &Field, list: &Value, at: &[&str], prefix: &str, known: &mut Vec<String>) -> Vec<Step> {
        let list = list.as_array().map_or(&[][..], Vec::as_slice);
        self.steps += list.len();
        if list.is_empty() || self.steps > MAX_STEPS {
            let diagnostic =
                invalid(format!("a pipeline is a list of 1 to {MAX_STEPS} steps, and so is an error branch"));
            self.fields.report(field.locate(diagnostic.hint("start each step with `- skill_id: NAME`"), at));
            return Vec::new();
        }
        let step = |(position, value): (usize, &Value)| {
            let number = format!("{prefix}{}", position + 1);
            self.step(field, value, &[at, &[&position.to_string()]].concat(), number, known)
        };
        list.iter().enumerate().map(step).collect()
    }

    fn step(&mut self, field: &Field, value: &Value, at: &[&str], number: String, known: &mut Vec<String>) -> Step {
        let line = field.line(at);
        let mut step = Step { number, file: field.manifest.file.clone(), line, ..Step::default() };
        let mut errors = Vec::new();
        let mut entries = [None; STEP_KEYS.len()];
        for (spelled, value) in value.as_object().into_iter().flatten() {
            match step_key(spelled) {
                Some(key) if entries[key].replace((spelled.as_str(), value)).is_none() => {}
                Some(key) => errors.push((spelled.as_str(), invalid(format!("`{}` is given twice", STEP_KEYS[key])))),
                None if spelled.starts_with("x-") || keys::fold(spelled) == "description" => {}
                // A step must never run with its `when` dropped.
                None => {
                    let diagnostic = invalid(format!("`{}` is not a key of a step", clip(spelled, 80)));
                    errors.push((spelled, diagnostic.hint(format!("its keys are {}", STEP_KEYS.join(", ")))));
                }
            }
        }
        let [skill, alias, input, when, for_each, error_branch] = entries;
        match skill.and_then(|(_, name)| name.as_str()).map(str::trim).filter(|name| !name.is_empty()) {
            Some(name) => step.skill = name.into(),
            None => errors.push(("", invalid("it names no skill").hint("write `skill_id: NAME`"))),
        }

        step.when = keep_if_valid(when.map(|(key, value)| (key, expression(value, known))), &mut errors);
        step.for_each = keep_if_valid(for_each.map(|(key, value)| (key, list(value, known))), &mut errors);
        let mut inside = known.clone();
        inside.extend(for_each.iter().flat_map(|_| ["item", "index"].map(String::from)));
        step.input = keep_if_valid(input.map(|(key, value)| (key, arguments(value, &inside))), &mut errors);
        step.variables =
            [&step.when, &step.for_each, &step.input].into_iter().flatten().flat_map(JsonTemplate::variables).collect();
        step.alias = keep_if_valid(alias.map(|(key, value)| (key, new_alias(value, known))), &mut errors);
        known.extend(step.alias.clone());

        for (key, error) in errors {
            self.fields.report(field.locate(step.blame(error), &[at, &[key]].concat()));
        }
        if let Some((key, list)) = error_branch {
            let mut known = [known, &["error".into()][..]].concat();
            step.error_branch =
                self.steps(field, list, &[at, &[key]].concat(), &format!("{}.", step.number), &mut known);
        }
        step
    }
}

/// Returns the value that was read for a step's key, or moves its error to `errors`.
fn keep_if_valid<'a, T>(
    entry: Option<(&'a str, Result<T, Diagnostic>)>,
    errors: &mut Vec<(&'a str, Diagnostic)>,
) -> Option<T> {
    let (key, read) = entry?;
    read.map_err(|error| errors.push((key, error))).ok()
}

/// The position in `STEP_KEYS` of a step's key, however it is spelled.
fn step_key(spelled: &str) -> Option<usize> {
    let folded = match keys::fold(spelled).as_str() {
        "skill" => "skillid".into(),
        "alias" => "outputalias".into(),
        "input" | "arguments" => "inputtemplate".into(),
        other => other.to_owned(),
    };
    STEP_KEYS.iter().position(|key| keys::fold(key) == folded)
}

fn new_alias(value: &Value, known: &[String]) -> Result<String, Diagnostic> {
    static NAME: LazyLock<Regex> = LazyLock::new(|| pattern("^[A-Za-z_][A-Za-z0-9_]*$"));
    let alias = value.as_str().map(str::trim).filter(|alias| NAME.is_match(alias));
    let alias = alias.ok_or_else(|| invalid("an alias has only ASCII letters, digits and `_`").hint("rename it"))?;
    // The template engine has names of its own, such as `range` and `true`.
    let is_free =
        JsonTemplate::compile(&format!("{{{{ {alias} }}}}").into()).is_ok_and(|tree| !tree.variables().is_empty());
    if !is_free || RESERVED.contains(&alias) || known.iter().any(|name| name == alias) {
        return Err(invalid(format!("the name `{alias}` is taken")).hint("give this step another `output_alias`"));
    }
    Ok(alias.into())
}

/// Compiles one expression, which may be written with or without `{{ }}` around it.
fn expression(value: &Value, known: &[String]) -> Result<JsonTemplate, Diagnostic> {
    let tree = match value.as_str().map(str::trim) {
        Some(bare) if !bare.contains("{{") => template(&format!("{{{{ {bare} }}}}").into(), known)?,
        Some(wrapped) => template(&wrapped.into(), known)?,
        None => template(value, known)?,
    };
    match &tree {
        JsonTemplate::Literal(literal) if literal.view().as_bool().is_some() => Ok(tree),
        JsonTemplate::Template(template) if template.whole_expression().is_some() => Ok(tree),
        _ => Err(invalid("this must be one expression").hint("write it as in \"{{ cart.data.skus | length > 0 }}\"")),
    }
}

fn list(value: &Value, known: &[String]) -> Result<JsonTemplate, Diagnostic> {
    if value.is_array() { template(value, known) } else { expression(value, known) }
}

fn arguments(value: &Value, known: &[String]) -> Result<JsonTemplate, Diagnostic> {
    let tree = template(value, known)?;
    match &tree {
        JsonTemplate::Object(_) => Ok(tree),
        JsonTemplate::Template(template) if template.whole_expression().is_some() => Ok(tree),
        _ => Err(invalid("`input_template` must be a mapping, or one expression").hint("write {sku: \"{{ item }}\"}")),
    }
}

/// Compiles a template, and checks that it reads only `known` names and real fields of an envelope or of the context.
fn template(value: &Value, known: &[String]) -> Result<JsonTemplate, Diagnostic> {
    let tree = JsonTemplate::compile(value).map_err(|error| {
        Diagnostic::error("invalid-template", error.to_string()).hint("templates are Jinja, as in \"{{ params.sku }}\"")
    })?;
    for path in tree.variables() {
        let mut names = path.split('.');
        let (root, field) = (names.next().unwrap_or_default(), names.next());
        if root == CONTEXT && known.iter().any(|name| name.starts_with("context.")) {
            let Some(field) = field.filter(|field| !CONTEXT_FIELDS.contains(field)) else { continue };
            let error = Diagnostic::error("unknown-alias", format!("a pipeline's `context` has no `{field}`"));
            return Err(error.hint(format!("its fields are {}", CONTEXT_FIELDS.join(", "))));
        } else if !known.iter().any(|name| name == root) {
            let hint = did_you_mean(root, known.iter().map(String::as_str))
                .unwrap_or_else(|| format!("an argument is `params.{root}`; the names here are {}", known.join(", ")));
            let message = format!("`{root}` is not the alias of an earlier step");
            return Err(Diagnostic::error("unknown-alias", message).hint(hint));
        }
        if let Some(field) = field.filter(|field| !RESERVED.contains(&root) && !ENVELOPE_FIELDS.contains(field)) {
            let message = format!("`{root}` is an envelope, which has no `{field}`");
            return Err(Diagnostic::error("unknown-alias", message).hint(format!("write `{root}.data.{field}`")));
        }
    }
    Ok(tree)
}

fn invalid(message: impl Into<String>) -> Diagnostic {
    Diagnostic::error("invalid-pipeline", message)
}
