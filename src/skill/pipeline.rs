//! Reads a `pipeline`, and checks all that can be known without the skills that it names.

use std::{collections::BTreeSet, fmt, sync::LazyLock};

use regex::Regex;
use serde_json::Value;

use super::{
    Diagnostic, Skill,
    fields::{Field, Fields},
    guards,
    keys::{self, Key},
};
use crate::{
    template::Tree,
    text::{clip, nearest},
};

/// The names of a pipeline's input in its templates.
pub const INPUT: [&str; 2] = ["params", "input"];
const RESERVED: [&str; 5] = ["params", "input", "item", "index", "error"];
const STEP_KEYS: [&str; 6] = ["skill_id", "output_alias", "input_template", "when", "for_each", "error_branch"];
const ENVELOPE: [&str; 4] = ["success", "data", "error", "meta"];
/// With those of error branches.
const MAX_STEPS: usize = 200;

pub struct Pipeline {
    pub steps: Vec<Step>,
    pub returns: Option<Tree>,
    pub states_idempotency: bool,
}

#[derive(Default)]
pub struct Step {
    /// `2`, or `2.1` for the first of the second step's error branch.
    pub number: String,
    pub skill: String,
    pub alias: Option<String>,
    pub when: Option<Tree>,
    pub for_each: Option<Tree>,
    pub input: Option<Tree>,
    pub error_branch: Vec<Step>,
    /// The dotted paths that its templates read.
    pub variables: BTreeSet<String>,
    file: String,
    line: Option<usize>,
}

impl fmt::Debug for Pipeline {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_list().entries(self.all_steps().iter().map(|step| &step.skill)).finish()
    }
}

impl Pipeline {
    /// With those of error branches.
    pub fn all_steps(&self) -> Vec<&Step> {
        fn gather<'a>(steps: &'a [Step], all: &mut Vec<&'a Step>) {
            for step in steps {
                all.push(step);
                gather(&step.error_branch, all);
            }
        }
        let mut all = Vec::new();
        gather(&self.steps, &mut all);
        all
    }
}

impl Step {
    pub fn reads(&self, name: &str) -> bool {
        self.variables.iter().any(|path| path.split('.').next() == Some(name))
    }

    /// Names this step in a diagnostic, and points it at its line.
    pub fn blame(&self, diagnostic: Diagnostic) -> Diagnostic {
        let message = format!("step {} (`{}`): {}", self.number, clip(&self.skill, 80), diagnostic.message);
        Diagnostic { message, ..diagnostic }.at(&self.file, self.line)
    }
}

/// Mistakes go to the notes.
pub fn read(fields: &mut Fields, field: &Field) -> Pipeline {
    let (mut reader, mut known) = (Reader { fields, steps: 0 }, INPUT.map(String::from).to_vec());
    let steps = reader.steps(field, field.value, &[], "", &mut known);
    let returns = fields.stated(Key::Returns).and_then(|field| {
        let name = |error: Diagnostic| Diagnostic { message: format!("`returns`: {}", error.message), ..error };
        template(field.value, &known).map_err(|error| fields.note(field.place(name(error), &[]))).ok()
    });
    Pipeline { steps, returns, states_idempotency: fields.stated(Key::Idempotency).is_some() }
}

/// What needs the rest of the manifest.
pub fn check(fields: &mut Fields, skill: &Skill) {
    let Some(pipeline) = skill.pipeline() else { return };
    guards::no_effect(fields, Key::Retries, "each step is retried by its own rule");
    let has_parameters = skill.parameters.visible()["properties"].as_object().is_some_and(|named| !named.is_empty());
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
        .and_then(|returns| Some(fields.get(Key::Returns)?.place(undeclared(&returns.variables())?, &[])));
    of_steps.chain(of_returns).for_each(|diagnostic| fields.note(diagnostic));
}

impl Pipeline {
    /// The parameter that a path such as `params.user.name` starts at.
    pub fn parameter(path: &str) -> Option<&str> {
        let mut names = path.split('.');
        names.next().filter(|root| INPUT.contains(root)).and(names.next())
    }
}

struct Reader<'a, 'b> {
    fields: &'a mut Fields<'b>,
    steps: usize,
}

impl Reader<'_, '_> {
    /// `at` is where the list is in the manifest. `known` gains its aliases.
    fn steps(&mut self, field: &Field, list: &Value, at: &[&str], prefix: &str, known: &mut Vec<String>) -> Vec<Step> {
        let list = list.as_array().map_or(&[][..], Vec::as_slice);
        self.steps += list.len();
        if list.is_empty() || self.steps > MAX_STEPS {
            let diagnostic =
                invalid(format!("a pipeline is a list of 1 to {MAX_STEPS} steps, and so is an error branch"));
            self.fields.note(field.place(diagnostic.hint("start each step with `- skill_id: NAME`"), at));
            return Vec::new();
        }
        let step = |(position, value): (usize, &Value)| {
            let number = format!("{prefix}{}", position + 1);
            self.step(field, value, &[at, &[&position.to_string()]].concat(), number, known)
        };
        list.iter().enumerate().map(step).collect()
    }

    fn step(&mut self, field: &Field, value: &Value, at: &[&str], number: String, known: &mut Vec<String>) -> Step {
        let line = field.place(invalid(""), at).line;
        let mut step = Step { number, file: field.sheet.file.clone(), line, ..Step::default() };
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

        step.when = gather(when.map(|(key, value)| (key, expression(value, known))), &mut errors);
        step.for_each = gather(for_each.map(|(key, value)| (key, list(value, known))), &mut errors);
        let mut inside = known.clone();
        inside.extend(for_each.iter().flat_map(|_| ["item", "index"].map(String::from)));
        step.input = gather(input.map(|(key, value)| (key, arguments(value, &inside))), &mut errors);
        step.variables =
            [&step.when, &step.for_each, &step.input].into_iter().flatten().flat_map(Tree::variables).collect();
        step.alias = gather(alias.map(|(key, value)| (key, new_alias(value, known))), &mut errors);
        known.extend(step.alias.clone());

        for (key, error) in errors {
            self.fields.note(field.place(step.blame(error), &[at, &[key]].concat()));
        }
        if let Some((key, list)) = error_branch {
            let mut known = [known, &["error".into()][..]].concat();
            step.error_branch =
                self.steps(field, list, &[at, &[key]].concat(), &format!("{}.", step.number), &mut known);
        }
        step
    }
}

fn gather<'a, T>(
    entry: Option<(&'a str, Result<T, Diagnostic>)>,
    errors: &mut Vec<(&'a str, Diagnostic)>,
) -> Option<T> {
    let (key, read) = entry?;
    read.map_err(|error| errors.push((key, error))).ok()
}

/// Its place in `STEP_KEYS`.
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
    static NAME: LazyLock<Regex> = LazyLock::new(|| Regex::new("^[A-Za-z_][A-Za-z0-9_]*$").unwrap());
    let alias = value.as_str().map(str::trim).filter(|alias| NAME.is_match(alias));
    let alias = alias.ok_or_else(|| invalid("an alias has only ASCII letters, digits and `_`").hint("rename it"))?;
    // The engine has names of its own, such as `range` and `true`.
    let is_free = Tree::compile(&format!("{{{{ {alias} }}}}").into()).is_ok_and(|tree| !tree.variables().is_empty());
    if !is_free || RESERVED.contains(&alias) || known.iter().any(|name| name == alias) {
        return Err(invalid(format!("the name `{alias}` is taken")).hint("give this step another `output_alias`"));
    }
    Ok(alias.into())
}

/// With or without `{{ }}` around it.
fn expression(value: &Value, known: &[String]) -> Result<Tree, Diagnostic> {
    let tree = match value.as_str().map(str::trim) {
        Some(bare) if !bare.contains("{{") => template(&format!("{{{{ {bare} }}}}").into(), known)?,
        Some(wrapped) => template(&wrapped.into(), known)?,
        None => template(value, known)?,
    };
    match &tree {
        Tree::Literal(Value::Bool(_)) => Ok(tree),
        Tree::Template(template) if template.whole().is_some() => Ok(tree),
        _ => Err(invalid("this must be one expression").hint("write it as in \"{{ cart.data.skus | length > 0 }}\"")),
    }
}

fn list(value: &Value, known: &[String]) -> Result<Tree, Diagnostic> {
    if value.is_array() { template(value, known) } else { expression(value, known) }
}

fn arguments(value: &Value, known: &[String]) -> Result<Tree, Diagnostic> {
    let tree = template(value, known)?;
    match &tree {
        Tree::Object(_) => Ok(tree),
        Tree::Template(template) if template.whole().is_some() => Ok(tree),
        _ => Err(invalid("`input_template` must be a mapping, or one expression").hint("write {sku: \"{{ item }}\"}")),
    }
}

fn template(value: &Value, known: &[String]) -> Result<Tree, Diagnostic> {
    let tree = Tree::compile(value).map_err(|error| {
        Diagnostic::error("invalid-template", error.to_string()).hint("templates are Jinja, as in \"{{ params.sku }}\"")
    })?;
    for path in tree.variables() {
        let mut names = path.split('.');
        let (root, field) = (names.next().unwrap_or_default(), names.next());
        if !known.iter().any(|name| name == root) {
            let hint = match nearest(root, known.iter().map(String::as_str), 1).first() {
                Some(near) => format!("did you mean `{near}`?"),
                None => format!("an argument is `params.{root}`; the names here are {}", known.join(", ")),
            };
            let message = format!("`{root}` is not the alias of an earlier step");
            return Err(Diagnostic::error("unknown-alias", message).hint(hint));
        }
        if let Some(field) = field.filter(|field| !RESERVED.contains(&root) && !ENVELOPE.contains(field)) {
            let message = format!("`{root}` is an envelope, which has no `{field}`");
            return Err(Diagnostic::error("unknown-alias", message).hint(format!("write `{root}.data.{field}`")));
        }
    }
    Ok(tree)
}

fn invalid(message: impl Into<String>) -> Diagnostic {
    Diagnostic::error("invalid-pipeline", message)
}
