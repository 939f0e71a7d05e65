//! Decides what a skill runs: its `run` block, an entry point by its usual name, or nothing but its instructions.

use std::{fs, sync::LazyLock};

use regex::bytes::Regex;
use serde_json::{Map, Value};

use super::{
    Diagnostic, HttpRequest, Language, Run, Snapshot,
    fields::{self, Field, ManifestFields},
    files::bundled,
    keys::{self, ManifestKey},
    manifest_file::ManifestFile,
    pipeline, prompt, run_rules,
};
use crate::{config::Limits, text::clip};

pub const NOTHING_TO_RUN: &str = "nothing-to-run";
pub const ENTRY_POINTS: [&str; 7] = ["run.py", "run.js", "run.mjs", "run.cjs", "run.ts", "run.mts", "run.cts"];
const RUNTIMES: [&str; 5] = ["python", "node", "command", "http", "prompt"];

/// Whether a value has the shape of our `run` or `from` block, rather than another tool's.
pub fn is_block(value: &Value) -> bool {
    let is_ours = |key: &str| RUNTIMES.contains(&key) || matches!(key, "mcp" | "openapi");
    value.as_object().is_some_and(|block| block.keys().any(|key| is_ours(&keys::fold(key))))
}

/// Decides what the skill runs. It returns `None` only after it has reported an error.
pub fn run(
    fields: &mut ManifestFields,
    manifests: &[ManifestFile],
    snapshot: &Snapshot,
    limits: &Limits,
) -> Option<Run> {
    run_rules::no_effect(fields, ManifestKey::From, "a collection has `from: {python: FILE}` and an `expose`");
    run_rules::no_effect(fields, ManifestKey::Expose, "only a manifest with `from` has one");
    let is_ours = |field: &Field, has_shape: bool| has_shape || !field.is_front_matter();
    if let Some(field) = fields.stated(ManifestKey::Pipeline).filter(|field| is_ours(field, field.value[0].is_object()))
    {
        if let Some(block) = fields.stated(ManifestKey::Run) {
            let diagnostic = Diagnostic::error("invalid-run", "a skill has either `run` or `pipeline`, not both");
            fields
                .report(block.locate(diagnostic.hint("make the code a skill of its own, and call it as a step"), &[]));
        }
        return Some(Run::Pipeline(pipeline::read(fields, &field).into()));
    }
    run_rules::no_effect(fields, ManifestKey::Returns, "only a pipeline has one");
    let block = fields.stated(ManifestKey::Run);
    let names_code = |value: &Value| value.is_object() || value.as_str().is_some_and(is_entry_point);
    if let Some(field) = block.filter(|field| is_ours(field, names_code(field.value))) {
        let run = match prompt::is_block(field.value) {
            true => prompt::read(&field, snapshot, limits).map(|prompt| Some(Run::Prompt(prompt.into()))),
            false => read_block(fields, &field, snapshot),
        };
        return run.map_err(|diagnostic| fields.report(diagnostic)).ok().flatten();
    }

    let body = manifests.iter().find_map(|manifest| manifest.body.as_ref());
    let expects_code =
        manifests.iter().any(|manifest| manifest.body.is_none()) || fields.stated(ManifestKey::Parameters).is_some();
    for file in ENTRY_POINTS.into_iter().filter(|file| snapshot.file(file).is_some()) {
        // A package's `run.ts` is usually a script, so even beside a `skill.yaml` it must look like an entry point.
        let is_expected = expects_code && !(body.is_some() && Language::is_typescript(file));
        if is_expected || defines_run(snapshot, file) {
            return Some(entry_point(file));
        }
        fields.report(
            Diagnostic::warning("not-an-entry-point", "this is taken for a script, as it defines no `run(params)`")
                .at(file, None)
                .hint("to have calls run it, name it in a `run` block"),
        );
    }
    let Some(body) = body else {
        fields.report(
            Diagnostic::error(NOTHING_TO_RUN, "the skill has nothing to run")
                .at(&manifests.last()?.file, None)
                .hint("add a `run.py` that defines `run(params)`, a `run.js`, or a `run` block"),
        );
        return Some(Run::NoCode);
    };
    fields.is_instructions = true;
    fields.read(ManifestKey::Run, "a block such as {python: run.py}", |_| None::<()>);
    fields.read(ManifestKey::Pipeline, "a list of steps", |_| None::<()>);
    Some(Run::Instructions(body.clone()))
}

fn is_entry_point(file: &str) -> bool {
    !file.contains(' ') && matches!(Language::of(file), Some(Language::Python | Language::Node))
}

fn entry_point(file: &str) -> Run {
    if Language::of(file) == Some(Language::Python) { Run::Python(file.into()) } else { Run::Node(file.into()) }
}

/// Tells an entry point from a command-line script that happens to have its name.
fn defines_run(snapshot: &Snapshot, file: &str) -> bool {
    static PATTERNS: LazyLock<[Regex; 3]> = LazyLock::new(|| {
        [
            r"(?m)\b(def|function) run\(\s*params\b",
            r"(?m)^(async )?def run\(\s*\w|\bexports?\b[^\n(]*\brun\b",
            r"__main__|\bsys\.argv|\bprocess\.argv|\brequire\.main",
        ]
        .map(|pattern| Regex::new(pattern).expect("the pattern is valid"))
    });
    let [certain, likely, script] = &*PATTERNS;
    let code = fs::read(snapshot.dir.join(file)).unwrap_or_default();
    // An empty file is an entry point that is still being written.
    code.is_empty() || certain.is_match(&code) || (likely.is_match(&code) && !script.is_match(&code))
}

/// `Ok(None)` means that the reason has already been reported.
fn read_block(fields: &mut ManifestFields, field: &Field, snapshot: &Snapshot) -> Result<Option<Run>, Diagnostic> {
    if let Some(file) = field.value.as_str().filter(|file| is_entry_point(file)) {
        return Ok(Some(entry_point(&bundled(snapshot, file).map_err(|missing| field.locate(missing, &[]))?)));
    }
    let entries: Vec<_> = field.value.as_object().into_iter().flatten().collect();
    let stray = entries.iter().find(|(key, _)| !RUNTIMES.contains(&keys::fold(key).as_str()));
    if let Some((key, _)) = stray {
        let hint = match ManifestKey::of(key) {
            Some(key) => format!("move `{}` to the top level", key.as_str()),
            None => "use one of `python`, `node`, `command`, `http` and `prompt`".into(),
        };
        let diagnostic = Diagnostic::error("invalid-run", format!("`{}` is not a key of `run`", clip(key, 80)));
        return Err(field.locate(diagnostic.hint(hint), &[key]));
    }
    let [(key, value)] = entries[..] else {
        let diagnostic =
            Diagnostic::error("invalid-run", "`run` takes one of `python`, `node`, `command`, `http` and `prompt`");
        return Err(field.locate(diagnostic.hint("write it as in `run: {python: run.py}`"), &[]));
    };
    let find = |file: &str| bundled(snapshot, file).map_err(|missing| field.locate(missing, &[key]));
    let (run, accepted) = match keys::fold(key).as_str() {
        "python" => (value.as_str().map(find).transpose()?.map(|file| Run::Python(file.into())), "a file's name"),
        "node" => (value.as_str().map(find).transpose()?.map(|file| Run::Node(file.into())), "a file's name"),
        "command" => {
            let command = command(value);
            if let Some(program) = command.as_ref().map(|words| &words[0]).filter(|word| word.starts_with("./")) {
                find(program)?;
            }
            (command.map(Run::Command), "a list of words such as [./lookup, --json], since no shell splits it")
        }
        "http" => return http(field, key, value).map(|request| Some(Run::Http(Box::new(request)))),
        other => unreachable!("`{other}` is in `RUNTIMES`, but is not read here"),
    };
    if run.is_none() {
        fields.refuse(ManifestKey::Run, field, &[key], value, accepted);
    }
    Ok(run)
}

pub fn command(value: &Value) -> Option<Vec<String>> {
    let words: Vec<_> = match value {
        Value::Array(words) => words.iter().map(fields::scalar).collect::<Option<_>>()?,
        Value::String(line) if !line.contains(|c| "\"'\\$`|&;<>*?(){}~\n".contains(c)) => {
            line.split_whitespace().map(str::to_owned).collect()
        }
        _ => return None,
    };
    words.first().is_some_and(|program| !program.is_empty()).then_some(words)
}

fn http(field: &Field, spelled: &str, value: &Value) -> Result<HttpRequest, Diagnostic> {
    let invalid = |message: String, below: &[&str]| {
        let hint =
            r#"write it as in `http: {method: GET, url: "https://host/path", headers: {}, query: {}, body: {}}`"#;
        field.locate(Diagnostic::error("invalid-run", message).hint(hint), &[&[spelled], below].concat())
    };
    let mut request =
        HttpRequest { method: String::new(), url: String::new(), headers: Map::new(), query: Map::new(), body: None };
    for (key, value) in value.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
        match (keys::fold(key).as_str(), value) {
            ("method", Value::String(method)) => request.method = method.trim().to_uppercase(),
            ("url", Value::String(url)) => request.url = url.trim().into(),
            ("headers", Value::Object(headers)) => request.headers = headers.clone(),
            ("query", Value::Object(query)) => request.query = query.clone(),
            ("body", body) => request.body = Some(body.clone()),
            ("method" | "url", _) => return Err(invalid(format!("`{key}` must be text"), &[key])),
            ("headers" | "query", _) => return Err(invalid(format!("`{key}` must be a mapping"), &[key])),
            _ => return Err(invalid(format!("`{}` is not a key of `run.http`", clip(key, 80)), &[key])),
        }
    }
    if request.url.is_empty() {
        return Err(invalid("`run.http` needs a `url`".into(), &[]));
    }
    if request.method.is_empty() {
        request.method = if request.body.is_some() { "POST" } else { "GET" }.into();
    }
    Ok(request)
}
