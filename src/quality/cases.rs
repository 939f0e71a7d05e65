//! Reads the test cases of an `evals.yaml`.

use std::{path::Path, sync::Arc};

use serde_json::Value;

use crate::{
    config::Limits,
    skill::{Diagnostic, Function, Skill, fold_key, manifest, tool_name},
    text::{clip, nearest},
    yaml::YamlDocument,
};

/// The keys that a case may have, besides those that start with `x-`.
const CASE_KEYS: [&str; 9] = [
    "question",
    "arguments",
    "skill",
    "expect_skill",
    "reject_skill",
    "expect_arguments",
    "expect_data",
    "expect_error",
    "note",
];

/// One input, and what is expected of it.
#[derive(Debug, Clone)]
pub struct Case {
    pub file: String,
    pub line: Option<usize>,
    pub input: CaseInput,
    pub expect: Expect,
    /// The skills that must not be chosen.
    pub reject: Vec<String>,
    /// What the arguments that a model writes for the question must include.
    pub expect_arguments: Option<Value>,
    /// What the skill's result must include.
    pub expect_data: Option<Value>,
    /// The code with which the call must fail: one of the gateway's, or the skill's own.
    pub expect_error: Option<String>,
}

#[derive(Debug, Clone)]
pub enum CaseInput {
    /// A request in a user's words, for the router or a model to choose a skill for.
    Question(String),
    /// Arguments that go straight to the expected skill.
    Arguments(Value),
}

/// Which skill a case expects to be chosen.
#[derive(Debug, Clone, PartialEq)]
pub enum Expect {
    Skill(String),
    /// No skill may be chosen.
    Nothing,
    /// Any skill but the rejected ones may be chosen, or none.
    AnyButRejected,
}

/// Reads the cases in the file beside a skill's manifest, if there is one. Blocks on file I/O.
pub fn read_for_skill(skill: &Skill, limits: &Limits) -> Result<Vec<Case>, Diagnostic> {
    let Some(file) = skill.cases_file() else { return Ok(Vec::new()) };
    let path = skill.snapshot.dir.join(file);
    let Some(Function { collection, .. }) = &skill.function else {
        return read(&path, file, Some(&skill.name), limits);
    };
    // A collection's members share one file, in which each may go by its short name.
    let members = &collection.members;
    let mut cases = read(&path, file, (members.len() == 1).then_some(&skill.name), limits)?;
    for case in &mut cases {
        let expected = if let Expect::Skill(name) = &mut case.expect { Some(name) } else { None };
        for name in expected.into_iter().chain(&mut case.reject) {
            let full_name = format!("{}:{name}", collection.name);
            if members.contains(&full_name) {
                *name = full_name;
            }
        }
    }
    // A case that names no member, such as a question that none must get, concerns them all.
    let names = |case: &Case, member: &str| case.expects(member) || case.rejects(member);
    cases.retain(|case| names(case, &skill.name) || !members.iter().any(|member| names(case, member)));
    Ok(cases)
}

/// Returns a warning for each case that names a skill which does not exist.
pub fn unknown_names(cases: &[Case], is_known: impl Fn(&str) -> bool) -> Vec<Diagnostic> {
    let unknown = |case: &Case| {
        let name =
            case.skill().into_iter().chain(case.reject.iter().map(String::as_str)).find(|name| !is_known(name))?;
        let message = format!("the case names `{}`, which is no skill here", clip(name, 80));
        Some(Diagnostic::warning("unknown-skill-in-case", message).at(&case.file, case.line).hint("correct the name"))
    };
    cases.iter().filter_map(unknown).collect()
}

/// Reads a file of cases, which diagnostics call `file`. A case that names no skill expects the `owner`. Blocks on file
/// I/O.
pub fn read(path: &Path, file: &str, owner: Option<&str>, limits: &Limits) -> Result<Vec<Case>, Diagnostic> {
    let text = manifest::read_text(path, file, limits)?;
    let document =
        YamlDocument::parse(&text, limits.nesting).map_err(|error| invalid(error.message).at(file, error.line))?;
    let (list, at) = match &document.value {
        Value::Object(fields) if fields.contains_key("cases") => (&fields["cases"], &["cases"][..]),
        other => (other, &[][..]),
    };
    if !list.is_array() && !list.is_null() {
        return Err(invalid("the file must be `cases:` and a list of them").at(file, Some(1)));
    }
    let mut cases = Vec::new();
    for (position, entry) in list.as_array().into_iter().flatten().enumerate() {
        let position = position.to_string();
        let line = document.line(&[at, &[&position]].concat());
        // The question is also taken as it was typed, so that one such as 1.10 is not read as the number 1.1.
        let question = document.source(&[at, &[&position, "question"]].concat());
        cases.extend(
            parse_entry(entry, question, owner, file, line).map_err(|problem| invalid(problem).at(file, line))?,
        );
    }
    Ok(cases)
}

fn invalid(message: impl Into<String>) -> Diagnostic {
    Diagnostic::error("invalid-cases", message)
        .hint("write each case like {question: Is it in stock?, expect_skill: stock}")
}

/// Parses one entry of the file. An entry with both a question and arguments gives two cases.
fn parse_entry(
    entry: &Value,
    question_source: Option<&str>,
    owner: Option<&str>,
    file: &str,
    line: Option<usize>,
) -> Result<Vec<Case>, String> {
    let canonical_key = |key: &String| {
        CASE_KEYS.into_iter().find(|known| fold_key(known) == fold_key(key)).map_or(key.clone(), String::from)
    };
    let fields = entry
        .as_object()
        .ok_or("a case must be a mapping")?
        .iter()
        .map(|(key, value)| (canonical_key(key), value.clone()));
    let fields: serde_json::Map<_, _> = fields.collect();
    if let Some(key) = fields.keys().find(|key| !CASE_KEYS.contains(&key.as_str()) && !key.starts_with("x-")) {
        let advice = match nearest(key, CASE_KEYS, 1).first() {
            Some(near) => format!("did you mean `{near}`?"),
            None => "if it is the rest of a question with a comma, put quotes around the question".into(),
        };
        return Err(format!("`{}` is not a key of a case; {advice}", clip(key, 60)));
    }
    let name = |value: &Value| value.as_str().map(|name| name.trim().to_owned()).ok_or("a skill's name must be text");
    let reject: Vec<_> = match fields.get("reject_skill").unwrap_or(&Value::Null) {
        Value::Null => Vec::new(),
        Value::Array(names) => names.iter().map(name).collect::<Result<_, _>>()?,
        one => vec![name(one)?],
    };
    let expect = match (fields.get("expect_skill").or(fields.get("skill")), owner) {
        (Some(Value::Null), _) => Expect::Nothing,
        (Some(skill), _) => Expect::Skill(name(skill)?),
        (None, _) if !reject.is_empty() => Expect::AnyButRejected,
        (None, Some(owner)) => Expect::Skill(owner.into()),
        (None, None) => return Err("a case in this file needs `expect_skill` or `reject_skill`".into()),
    };
    let object = |key: &str| match fields.get(key) {
        Some(value) if !value.is_object() => Err(format!("`{key}` must be a mapping")),
        value => Ok(value.cloned()),
    };
    let question = match fields.get("question") {
        Some(value) => {
            let text =
                value.as_str().or(question_source.filter(|_| !value.is_null())).filter(|text| !text.trim().is_empty());
            Some(CaseInput::Question(text.ok_or("`question` must be text")?.trim().into()))
        }
        None => None,
    };
    let (arguments, expect_arguments) = (object("arguments")?.map(CaseInput::Arguments), object("expect_arguments")?);
    let expect_data = fields.get("expect_data").cloned();
    let expect_error = fields
        .get("expect_error")
        .filter(|code| !code.is_null())
        .map(|code| code.as_str().map_or_else(|| code.to_string(), String::from));
    let is_about_a_call =
        arguments.is_some() || expect_arguments.is_some() || expect_data.is_some() || expect_error.is_some();
    if question.is_none() && arguments.is_none() {
        return Err("a case needs a `question` or `arguments`".into());
    } else if question.is_none() && expect_arguments.is_some() {
        return Err("`expect_arguments` needs a `question`".into());
    } else if is_about_a_call && !matches!(expect, Expect::Skill(_)) {
        return Err("a case about arguments or data needs the skill that gets them".into());
    }
    let case = |input| Case {
        file: file.into(),
        line,
        input,
        expect: expect.clone(),
        reject: reject.clone(),
        expect_arguments: expect_arguments.clone(),
        expect_data: expect_data.clone(),
        expect_error: expect_error.clone(),
    };
    Ok(question.into_iter().chain(arguments).map(case).collect())
}

impl Case {
    pub fn question(&self) -> Option<&str> {
        if let CaseInput::Question(question) = &self.input { Some(question) } else { None }
    }

    /// Returns the question, or the arguments as JSON.
    pub fn text(&self) -> String {
        match &self.input {
            CaseInput::Question(question) => question.clone(),
            CaseInput::Arguments(arguments) => arguments.to_string(),
        }
    }

    /// Returns [`Self::text`] with the skill's sensitive arguments masked.
    pub fn masked_text(&self, skill: Option<&Arc<Skill>>) -> String {
        let (CaseInput::Arguments(mut arguments), Some(skill)) = (self.input.clone(), skill) else {
            return self.text();
        };
        skill.mask(&mut arguments);
        arguments.to_string()
    }

    /// Whether the case can only be judged by running the skill.
    pub fn needs_a_result(&self) -> bool {
        self.expect_data.is_some() || self.expect_error.is_some()
    }

    /// The name of the expected skill, if the case expects one.
    pub fn skill(&self) -> Option<&str> {
        if let Expect::Skill(name) = &self.expect { Some(name) } else { None }
    }

    pub fn expects(&self, skill: &str) -> bool {
        self.skill().is_some_and(|name| tool_name(name) == tool_name(skill))
    }

    pub fn rejects(&self, skill: &str) -> bool {
        self.reject.iter().any(|name| tool_name(name) == tool_name(skill))
    }
}
