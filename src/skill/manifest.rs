//! Loads a snapshot's manifest into a skill. The manifest is a `SKILL.md`, a `skill.yaml`, or a YAML file on its own.

use std::{io, path::Path, sync::Arc};

pub use super::files::{is_manifest_name, is_yaml_name, read_text};
use super::{
    Diagnostic, Level, Run, Skill, Snapshot,
    fields::{self, ManifestFields},
    files::read_limited,
    keys::ManifestKey,
    libraries,
    manifest_file::ManifestFile,
    near_miss, other_agents, parameters, pipeline, prompt, run, run_rules,
};
use crate::{
    config::{Limits, parse_flag},
    hash,
    text::clip,
    yaml,
};

pub(super) const NAME_KEYS: [ManifestKey; 3] = [ManifestKey::Name, ManifestKey::SkillId, ManifestKey::Id];
const MAX_NAME_CHARS: usize = 200;

pub struct LoadedManifest {
    /// The skill's name. It is `None` only if the manifest could not be parsed at all.
    pub name: Option<String>,
    /// This is `None` if a diagnostic is an error, other than that there is nothing to run.
    pub skill: Option<Skill>,
    pub diagnostics: Vec<Diagnostic>,
    /// Whether the manifest is a collection's. Nothing else is set then, and `collection` loads it.
    pub is_collection: bool,
}

/// The files that a skill is built from. `digest` is their hash.
pub(super) struct SourceFiles<'a> {
    pub manifests: &'a [ManifestFile],
    pub snapshot: &'a Arc<Snapshot>,
    pub digest: &'a str,
    pub limits: &'a Limits,
}

/// The rule of the one diagnostic that a manifest with `enabled: false` loads as.
pub const DISABLED: &str = "disabled";

/// Whether a YAML file outside any skill's directory is meant as a skill, rather than for some other tool.
pub fn is_single_file_skill(path: &Path, limits: &Limits) -> io::Result<bool> {
    let bytes = read_limited(path, limits)?;
    let parsed = yaml::decode(bytes.clone()).and_then(|text| yaml::parse(&text, limits.nesting));
    let keys: Vec<_> = match &parsed {
        Ok(value) => {
            let entries = || value.as_object().into_iter().flatten();
            let is_code = |key: &str| matches!(ManifestKey::of(key), Some(ManifestKey::Run | ManifestKey::From));
            if entries().any(|(key, value)| is_code(key) && run::is_block(value)) {
                return Ok(true);
            }
            entries().filter_map(|(key, _)| ManifestKey::of(key)).collect()
        }
        // A broken skill must be listed with its error, so the keys are guessed from the file's lines.
        Err(_) => String::from_utf8_lossy(&bytes)
            .lines()
            .filter_map(|line| ManifestKey::of(line.split_once(':')?.0))
            .collect(),
    };
    let has = |wanted: &[ManifestKey]| keys.iter().any(|key| wanted.contains(key));
    Ok(has(&[ManifestKey::Description])
        && has(&[ManifestKey::Run, ManifestKey::Pipeline, ManifestKey::ApplicableScenes, ManifestKey::TriggerKeywords])
        || has(&[ManifestKey::From]) && has(&[ManifestKey::Expose]) && parsed.is_err()
        || parsed.is_ok() && has(&[ManifestKey::Description]) && has(&[ManifestKey::Parameters]))
}

/// Reads the manifest from disk, and so blocks. `digest` is the hash of the snapshot's content, and `default_name` is
/// the name of the directory or file.
pub fn load(snapshot: Arc<Snapshot>, digest: &str, default_name: &str, limits: &Limits) -> LoadedManifest {
    let mut diagnostics = Vec::new();
    let manifests = match read_files(&snapshot, limits, &mut diagnostics) {
        Ok(manifests) => manifests,
        Err(error) => {
            let notice = says_disabled(&snapshot, limits).then(disabled_notice);
            let diagnostics = [error].into_iter().chain(notice).collect();
            return LoadedManifest { name: None, skill: None, diagnostics, is_collection: false };
        }
    };
    let mut fields = ManifestFields::gather(&manifests, diagnostics);
    if is_collection(&fields) && !is_disabled(&fields) {
        return LoadedManifest { name: None, skill: None, diagnostics: Vec::new(), is_collection: true };
    }
    let name = name(&mut fields, default_name);
    let run = run::run(&mut fields, &manifests, &snapshot, limits);
    let description = description(&mut fields, &manifests);
    build(fields, name, &description, run, SourceFiles { manifests: &manifests, snapshot: &snapshot, digest, limits })
}

/// `from` is an everyday word, which a manifest may use in a sense of its own.
fn is_collection(fields: &ManifestFields) -> bool {
    let has_expose = fields.get(ManifestKey::Expose).is_some();
    fields.stated(ManifestKey::From).is_some_and(|from| run::is_block(from.value) || has_expose)
}

fn is_disabled(fields: &ManifestFields) -> bool {
    fields.get(ManifestKey::Enabled).is_some_and(|field| fields::flag(field.value) == Some(false))
}

/// Finds the line `enabled: false` in a manifest that cannot be parsed, so that a typo elsewhere does not undo it.
fn says_disabled(snapshot: &Snapshot, limits: &Limits) -> bool {
    let is_off = |line: &str| {
        let value = line.strip_prefix("enabled:").and_then(|rest| rest.split_whitespace().next());
        value.is_some_and(|value| parse_flag(value.trim_matches(['"', '\''])) == Some(false))
    };
    manifest_names(snapshot).any(|file| {
        let text = read_text(&snapshot.dir.join(file), file, limits).unwrap_or_default();
        // What follows the front matter of a `SKILL.md` is prose.
        text.trim_start().trim_start_matches("---").lines().take_while(|line| line.trim_end() != "---").any(is_off)
    })
}

fn disabled_notice() -> Diagnostic {
    Diagnostic::warning(DISABLED, "its manifest says `enabled: false`").hint("remove that line to serve the skill")
}

fn manifest_names(snapshot: &Snapshot) -> impl Iterator<Item = &String> {
    snapshot.files.iter().filter(|file| snapshot.files.len() == 1 || is_manifest_name(file))
}

/// Reads the keys that a skill and a collection's member have alike.
pub(super) fn build(
    mut fields: ManifestFields,
    name: String,
    description: &str,
    run: Option<Run>,
    SourceFiles { manifests, snapshot, digest, limits }: SourceFiles,
) -> LoadedManifest {
    // No mistake in the other keys may count, because after an error the last good revision would go on serving.
    if let Some(field) = fields.get(ManifestKey::Enabled).filter(|_| is_disabled(&fields)) {
        let diagnostics = vec![field.locate(disabled_notice(), &[])];
        return LoadedManifest { name: Some(name), skill: None, diagnostics, is_collection: false };
    }
    fields.read(ManifestKey::Enabled, "true or false", fields::flag);
    let parameters = parameters::parameters(&mut fields);

    // The rest is read even with nothing to run, so that the author sees every mistake at once.
    let is_runnable = run.is_some();
    let mut skill = Skill::new(&name, description, parameters, run.unwrap_or(Run::NoCode));
    skill.output = parameters::output(&mut fields).map(Arc::new);
    run_rules::apply(&mut fields, &mut skill);
    pipeline::check(&mut fields, &skill);
    prompt::check(&mut fields, &skill);
    read_descriptive_keys(&mut fields, &mut skill);
    other_agents::apply(&mut fields, manifests, &mut skill);
    libraries::check(&mut fields);
    near_miss::check_beside(&mut fields, snapshot, limits);
    fields.report_unknown(other_agents::reads);
    skill.revision = revision(digest, &name);
    skill.snapshot = snapshot.clone();

    let mut diagnostics = fields.diagnostics;
    diagnostics.sort_by_key(|it| (!it.is_error(), it.file.clone(), it.line));
    let is_valid = is_runnable && !diagnostics.iter().any(|it| it.is_error() && it.rule != run::NOTHING_TO_RUN);
    LoadedManifest { name: Some(name), skill: is_valid.then_some(skill), diagnostics, is_collection: false }
}

/// Two directories with the same files and no `name` are two skills, which must not share workers or approvals.
pub(super) fn revision(digest: &str, name: &str) -> String {
    hash::short(format!("{digest} {name}"), 8)
}

/// Parses the manifest's files. `SKILL.md` comes first, so that the keys of `skill.yaml` win.
pub(super) fn read_files(
    snapshot: &Snapshot,
    limits: &Limits,
    diagnostics: &mut Vec<Diagnostic>,
) -> Result<Vec<ManifestFile>, Diagnostic> {
    let (yamls, markdowns): (Vec<_>, Vec<_>) = manifest_names(snapshot).partition(|file| is_yaml_name(file));
    if let ([first, second, ..], _) | (_, [first, second, ..]) = (&yamls[..], &markdowns[..]) {
        let message = format!("`{first}` and `{second}` are both manifests of this skill");
        return Err(Diagnostic::error("invalid-manifest", message).at(*second, None).hint("keep one of them"));
    }
    let read = |file: &String| {
        let text = read_text(&snapshot.dir.join(file), file, limits)?;
        let parse = if is_yaml_name(file) { ManifestFile::yaml } else { ManifestFile::markdown };
        parse(file, &text, limits.nesting, diagnostics)
    };
    markdowns.into_iter().chain(yamls).map(read).collect()
}

/// The skill's name. An invalid one is reported, and comes back in a form that is safe to list.
pub(super) fn name(fields: &mut ManifestFields, default: &str) -> String {
    let mut stated: Vec<_> = NAME_KEYS.into_iter().filter_map(|key| Some((key, fields.stated(key)?))).collect();
    stated.sort_by_key(|(_, field)| field.is_front_matter());
    let mut chosen: Option<(String, _)> = None;
    for (key, field) in stated {
        match (field.as_typed().filter(|name| !name.is_empty()), &chosen) {
            (None, _) => fields.refuse(key, &field, &[], field.value, "text"),
            (Some(name), None) => chosen = Some((name, field)),
            (Some(name), Some((first, _))) if name != *first => {
                run_rules::no_effect(fields, key, &format!("the skill's name is `{}`", clip(first, 80)));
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
    fields.report(match &chosen {
        Some((_, field)) => field.locate(problem, &[]),
        None => problem,
    });
    clip(name, MAX_NAME_CHARS).replace(char::is_control, " ")
}

/// `description: [Finds stock]` is a list to YAML, and text to its author.
pub(super) fn description_text(value: &serde_json::Value) -> Option<String> {
    Some(fields::sentences(value)?.join(", "))
}

fn description(fields: &mut ManifestFields, manifests: &[ManifestFile]) -> String {
    if let Some(description) =
        fields.read(ManifestKey::Description, "text", description_text).filter(|it| !it.is_empty())
    {
        return description;
    }
    let summary = manifests.iter().find_map(ManifestFile::summary);
    let missing = match summary {
        Some(_) => Diagnostic::warning("no-description", "there is no `description`, so the first paragraph is used"),
        None => Diagnostic::error("no-description", "there is no `description`"),
    };
    let file = manifests.last().map_or("skill.yaml", |manifest| &manifest.file);
    fields.report(missing.at(file, Some(1)).hint("add `description:` with what the skill does and when to use it"));
    summary.unwrap_or_default()
}

/// Reads the keys that describe the skill rather than guard it, such as those that help a model choose it.
fn read_descriptive_keys(fields: &mut ManifestFields, skill: &mut Skill) {
    let typed = fields.get(ManifestKey::Version).and_then(|field| field.as_typed());
    skill.version = fields.read(ManifestKey::Version, "text such as 1.2.0", |_| typed.filter(|text| text.len() <= 100));
    skill.version.take_if(|version| version.is_empty());
    skill.cost = fields.read(ManifestKey::Cost, "low, medium or high", run_rules::level).unwrap_or(Level::Low);
    skill.result_chars = fields.read(ManifestKey::ResultChars, "a whole number above zero", |value| {
        fields::count(value).filter(|count| *count > 0)
    });
    let mut words = |key| fields.read(key, "a list of words", fields::words).unwrap_or_default();
    skill.tags = words(ManifestKey::Tags);
    skill.trigger_keywords = words(ManifestKey::TriggerKeywords);
    skill.requires_entities = words(ManifestKey::RequiresEntities);
    skill.requires_state = words(ManifestKey::RequiresState);
    let ignored =
        |value: &serde_json::Value| fields::words(if value.is_object() { value.get("ignore")? } else { value });
    skill.ignored_lints = fields.read(ManifestKey::Lint, "{ignore: [rule, ...]}", ignored).unwrap_or_default();
    let mut sentences = |key| fields.read(key, "a list of sentences", fields::sentences).unwrap_or_default();
    skill.applicable_scenes = sentences(ManifestKey::ApplicableScenes);
    skill.negative_examples = sentences(ManifestKey::NegativeExamples);
}
