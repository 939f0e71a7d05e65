//! Loads a snapshot's manifest, in any of the three layouts, into a skill.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
    sync::Arc,
};

use sha2::{Digest, Sha256};

use super::{
    Diagnostic, Level, Run, Skill, Snapshot,
    document::Sheet,
    fields::{self, Fields},
    guards,
    keys::Key,
    parameters, pipeline, run,
};
use crate::{config::Limits, text::clip, yaml};

const MAX_NAME_CHARS: usize = 200;

pub struct Loaded {
    /// The name that the manifest gives, where it could be read that far.
    pub name: Option<String>,
    /// `None` if a diagnostic is an error, other than that there is nothing to run.
    pub skill: Option<Skill>,
    pub diagnostics: Vec<Diagnostic>,
}

/// Whether a file of this name makes its directory a skill.
pub fn is_manifest_name(file: &str) -> bool {
    ["skill.md", "skill.yaml", "skill.yml"].iter().any(|name| file.eq_ignore_ascii_case(name))
}

pub fn is_yaml_name(file: &str) -> bool {
    let extension = Path::new(file).extension().unwrap_or_default();
    extension.eq_ignore_ascii_case("yaml") || extension.eq_ignore_ascii_case("yml")
}

/// Whether a YAML file outside any skill's directory is meant as a skill, rather than for some other tool.
pub fn is_single_file_skill(path: &Path, limits: &Limits) -> io::Result<bool> {
    let bytes = read_limited(path, limits)?;
    let parsed = yaml::decode(bytes.clone()).and_then(|text| yaml::parse(&text, limits.nesting));
    let keys: Vec<_> = match &parsed {
        Ok(value) => {
            let entries = || value.as_object().into_iter().flatten();
            if entries().any(|(key, value)| Key::of(key) == Some(Key::Run) && run::is_block(value)) {
                return Ok(true);
            }
            entries().filter_map(|(key, _)| Key::of(key)).collect()
        }
        // A broken skill must be listed with its error, so its lines have to tell.
        Err(_) => String::from_utf8_lossy(&bytes).lines().filter_map(|line| Key::of(line.split_once(':')?.0)).collect(),
    };
    let has = |wanted: &[Key]| keys.iter().any(|key| wanted.contains(key));
    Ok(has(&[Key::Description]) && has(&[Key::Run, Key::Pipeline, Key::ApplicableScenes, Key::TriggerKeywords])
        || parsed.is_ok() && has(&[Key::Description]) && has(&[Key::Parameters]))
}

/// Blocking. `digest` is the hash of the snapshot's content, and `default_name` that of the directory or file.
pub fn load(snapshot: Arc<Snapshot>, digest: &str, default_name: &str, limits: &Limits) -> Loaded {
    let mut notes = Vec::new();
    let sheets = match read_sheets(&snapshot, limits, &mut notes) {
        Ok(sheets) => sheets,
        Err(error) => return Loaded { name: None, skill: None, diagnostics: vec![error] },
    };
    let mut fields = Fields::gather(&sheets, notes);
    let name = name(&mut fields, default_name);
    let run = run::run(&mut fields, &sheets, &snapshot);
    let description = description(&mut fields, &sheets);
    let parameters = parameters::parameters(&mut fields);

    // The rest is read even with nothing to run, so that the author sees every mistake at once.
    let is_runnable = run.is_some();
    let mut skill = Skill::new(&name, &description, parameters, run.unwrap_or(Run::Builtin));
    skill.output = parameters::output(&mut fields).map(Arc::new);
    guards::apply(&mut fields, &mut skill);
    pipeline::check(&mut fields, &skill);
    describe(&mut fields, &mut skill);
    fields.report_unknown();
    // Two directories with the same files and no `name` are two skills, which must not share workers or approvals.
    skill.revision = hex::encode(&Sha256::digest(format!("{digest} {name}"))[..8]);
    skill.snapshot = snapshot;

    let mut diagnostics = fields.notes;
    diagnostics.sort_by_key(|note| (!note.is_error(), note.file.clone(), note.line));
    let is_whole = is_runnable && !diagnostics.iter().any(|note| note.is_error() && note.rule != run::NOTHING_TO_RUN);
    Loaded { name: Some(name), skill: is_whole.then_some(skill), diagnostics }
}

/// Reads one byte past the limit, so that the caller can tell.
fn read_limited(path: &Path, limits: &Limits) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(limits.manifest.as_u64().saturating_add(1)).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Blocking. `file` is what a diagnostic calls it.
pub fn read_text(path: &Path, file: &str, limits: &Limits) -> Result<String, Diagnostic> {
    let bytes = read_limited(path, limits).map_err(|error| {
        Diagnostic::error("unreadable", format!("cannot read it: {error}")).at(file, None).transient()
    })?;
    if bytes.len() as u64 > limits.manifest.as_u64() {
        let message = format!("the file is larger than {} (the `limits.manifest` setting)", limits.manifest);
        return Err(Diagnostic::error("too-large", message).at(file, None).hint("move long text to other files"));
    }
    yaml::decode(bytes).map_err(|error| {
        Diagnostic::error("encoding", error.message).at(file, error.line).hint("choose UTF-8 in the editor")
    })
}

/// `SKILL.md` first, so that `skill.yaml` wins.
pub(super) fn read_sheets(
    snapshot: &Snapshot,
    limits: &Limits,
    notes: &mut Vec<Diagnostic>,
) -> Result<Vec<Sheet>, Diagnostic> {
    let is_single_file = snapshot.files.len() == 1;
    let manifests = snapshot.files.iter().filter(|file| is_single_file || is_manifest_name(file));
    let (yamls, markdowns): (Vec<_>, Vec<_>) = manifests.partition(|file| is_yaml_name(file));
    if let ([first, second, ..], _) | (_, [first, second, ..]) = (&yamls[..], &markdowns[..]) {
        let message = format!("`{first}` and `{second}` are both manifests of this skill");
        return Err(Diagnostic::error("invalid-manifest", message).at(*second, None).hint("keep one of them"));
    }
    let read = |file: &String| {
        let text = read_text(&snapshot.dir.join(file), file, limits)?;
        let parse = if is_yaml_name(file) { Sheet::yaml } else { Sheet::markdown };
        parse(file, &text, limits.nesting, notes)
    };
    markdowns.into_iter().chain(yamls).map(read).collect()
}

fn name(fields: &mut Fields, default: &str) -> String {
    let mut stated: Vec<_> =
        [Key::Name, Key::SkillId, Key::Id].into_iter().filter_map(|key| Some((key, fields.stated(key)?))).collect();
    stated.sort_by_key(|(_, field)| field.is_front_matter());
    let mut chosen: Option<(String, _)> = None;
    for (key, field) in stated {
        match (field.source().filter(|name| !name.is_empty()), &chosen) {
            (None, _) => fields.refuse(key, &field, &[], field.value, "text"),
            (Some(name), None) => chosen = Some((name, field)),
            (Some(name), Some((first, _))) if name != *first => {
                guards::no_effect(fields, key, &format!("the skill's name is `{}`", clip(first, 80)));
            }
            _ => {}
        }
    }
    let name = chosen.as_ref().map_or(default, |(name, _)| name);
    let problem = if name.to_lowercase().starts_with("skillgate") {
        Diagnostic::error("reserved-name", "names that start with `skillgate` belong to the gateway's own tools")
    } else if name.is_empty() || name.chars().count() > MAX_NAME_CHARS || name.contains(char::is_control) {
        Diagnostic::error("invalid-name", format!("a name is one line of 1 to {MAX_NAME_CHARS} characters"))
    } else {
        return name.into();
    };
    let problem = problem.hint("give the skill another `name`");
    fields.note(match &chosen {
        Some((_, field)) => field.place(problem, &[]),
        None => problem,
    });
    clip(name, MAX_NAME_CHARS).replace(char::is_control, " ")
}

fn description(fields: &mut Fields, sheets: &[Sheet]) -> String {
    // `description: [Finds stock]` is a list to YAML, and text to its author.
    let stated = fields.read(Key::Description, "text", |value| Some(fields::sentences(value)?.join(", ")));
    if let Some(description) = stated.filter(|text| !text.is_empty()) {
        return description;
    }
    let summary = sheets.iter().find_map(Sheet::summary);
    let missing = match summary {
        Some(_) => Diagnostic::warning("no-description", "there is no `description`, so the first paragraph is used"),
        None => Diagnostic::error("no-description", "there is no `description`"),
    };
    let file = sheets.last().map_or("skill.yaml", |sheet| &sheet.file);
    fields.note(missing.at(file, Some(1)).hint("add `description:` with what the skill does and when to use it"));
    summary.unwrap_or_default()
}

/// The keys that help a model choose the skill.
fn describe(fields: &mut Fields, skill: &mut Skill) {
    let typed = fields.get(Key::Version).and_then(|field| field.source());
    skill.version = fields.read(Key::Version, "text such as 1.2.0", |_| typed.filter(|text| text.len() <= 100));
    skill.version.take_if(|version| version.is_empty());
    skill.cost = fields.read(Key::Cost, "low, medium or high", guards::level).unwrap_or(Level::Low);
    skill.result_chars = fields
        .read(Key::ResultChars, "a whole number above zero", |value| fields::count(value).filter(|count| *count > 0));
    let mut words = |key| fields.read(key, "a list of words", fields::words).unwrap_or_default();
    skill.tags = words(Key::Tags);
    skill.trigger_keywords = words(Key::TriggerKeywords);
    skill.requires_entities = words(Key::RequiresEntities);
    skill.requires_state = words(Key::RequiresState);
    let ignored =
        |value: &serde_json::Value| fields::words(if value.is_object() { value.get("ignore")? } else { value });
    skill.ignored_lints = fields.read(Key::Lint, "{ignore: [rule, ...]}", ignored).unwrap_or_default();
    let mut sentences = |key| fields.read(key, "a list of sentences", fields::sentences).unwrap_or_default();
    skill.applicable_scenes = sentences(Key::ApplicableScenes);
    skill.negative_examples = sentences(Key::NegativeExamples);
}
