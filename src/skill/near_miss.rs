//! Recognizes a file that was meant as a manifest, and is not read because of its name.
//!
//! Ordinary repositories have a `SKILLS.md` that lists their skills, and a `manifest.yaml` for some other tool. So a
//! name is enough only if it can mean nothing else, and otherwise the file's keys decide.

use std::path::Path;

use serde_json::{Map, Value};

use super::{
    Diagnostic, Snapshot,
    fields::{self, ManifestFields},
    files,
    keys::{self, ManifestKey},
    markdown,
    run::ENTRY_POINTS,
};
use crate::{
    config::Limits,
    text::{clip, is_in},
    yaml,
};

/// The names that other tools give to such a file.
const OTHER_STEMS: &str = "manifest tool meta metadata";
/// These are one letter away from `skill`, and no misspelling of it.
const OTHER_WORDS: &str = "kill still spill skull shill swill sill";

/// How close a file's name is to a manifest's.
#[derive(Clone, Copy, PartialEq)]
enum Likeness {
    /// It is a manifest's name with something added, such as `SKILL.md.txt` or `Skill .md`.
    Certain,
    /// It is such a name as `skil.yaml`, `SKILL.txt` or `skill.json`.
    Close,
    /// It is the plural, which may also be a list of skills.
    Plural,
    /// It is such a name as `manifest.yaml`.
    OtherTool,
    /// It is any other YAML file.
    None,
}

#[derive(Clone, Copy, PartialEq)]
enum Format {
    Markdown,
    Yaml,
    /// JSON, TOML, or text whose name does not say what it holds.
    Other,
}

/// A file whose name is close enough to a manifest's for its content to be looked at.
pub struct Candidate {
    likeness: Likeness,
    format: Format,
    /// Whether the name is in capitals, as `SKILL.md` is and as pages and slash commands are not.
    is_in_capitals: bool,
}

/// What a candidate's content shows.
#[derive(Clone, Copy)]
pub struct Content {
    has_front_matter: bool,
    has_description: bool,
    has_name: bool,
    /// Whether it has a key that few other formats have, such as `readonly`.
    has_own_key: bool,
    /// Whether it says what to run, as a single-file skill does.
    has_run: bool,
}

pub fn is_entry_point(file: &str) -> bool {
    ENTRY_POINTS.contains(&file)
}

impl Candidate {
    /// Returns `None` for a real manifest, for an unrelated name, and for a copy that was set aside on purpose, such as
    /// `skill.yaml.bak` or `SKILL.md.template`.
    pub fn named(file: &str) -> Option<Self> {
        let lower = file.to_lowercase();
        let parts: Vec<_> = lower.trim_start_matches('.').split('.').map(keys::fold).collect();
        // In `pdf.skill.md`, the part that counts is the second.
        let start = usize::from(parts.len() == 3 && parts[1] == "skill" && parts[2] == "md");
        let (stem, extensions) = parts[start..].split_first()?;
        let format_of = |extension: &String| match extension.as_str() {
            "md" | "markdown" | "mdx" | "mkd" | "dm" => Some(Format::Markdown),
            "yml" | "ylm" => Some(Format::Yaml),
            "json" | "jsonc" | "json5" | "toml" | "txt" | "text" | "" => Some(Format::Other),
            other => keys::is_typo_of(other, "yaml").then_some(Format::Yaml),
        };
        let formats: Vec<_> = extensions.iter().map(format_of).collect::<Option<_>>()?;
        let format = formats.first().copied().unwrap_or(Format::Other);
        // A download or a copy gets a name such as `SKILL (1).md` or `skill copy.yaml`.
        let is_numbered = stem.ends_with(|last: char| last.is_ascii_digit()) && !lower.contains(['(', ' ']);
        let is_own_extension = format == Format::Yaml || extensions.first().is_some_and(|first| first == "md");
        let likeness = match stem.trim_end_matches(|last: char| last.is_ascii_digit()).trim_end_matches("copy") {
            _ if files::is_manifest_name(file) => return None,
            "skill" if start == 0 && is_own_extension && !is_numbered && lower.starts_with('s') => Likeness::Certain,
            "skills" => Likeness::Plural,
            "skillmd" | "skillyaml" | "skillyml" => Likeness::Close,
            stem if keys::is_typo_of(stem, "skill") && !is_in(OTHER_WORDS, stem) => Likeness::Close,
            stem if is_in(OTHER_STEMS, stem) && format != Format::Markdown && !formats.is_empty() => {
                Likeness::OtherTool
            }
            _ if format == Format::Yaml && !file.starts_with('.') => Likeness::None,
            _ => return None,
        };
        Some(Self { likeness, format, is_in_capitals: !file.chars().take(4).any(char::is_lowercase) })
    }

    /// Whether the file could be a misnamed manifest in a directory that has, or lacks, an entry point such as
    /// `run.py`.
    pub fn is_worth_reading(&self, has_entry_point: bool) -> bool {
        has_entry_point || !matches!(self.likeness, Likeness::OtherTool | Likeness::None)
    }

    /// Whether the file is more likely a list of skills, if there are any in the directories below it.
    pub fn may_be_index(&self) -> bool {
        self.likeness == Likeness::Plural
    }

    /// Whether the file was meant as the manifest of a directory that has none.
    pub fn is_manifest(&self, content: Content, has_entry_point: bool) -> bool {
        let is_page = self.format == Format::Markdown && !self.is_in_capitals && !content.has_name;
        match self.likeness {
            Likeness::Certain => true,
            Likeness::Close if self.is_in_capitals && self.format == Format::Markdown => true,
            Likeness::Close | Likeness::Plural => {
                has_entry_point || content.has_own_key || content.has_description && !is_page
            }
            Likeness::OtherTool => has_entry_point && (content.has_description || content.has_own_key),
            Likeness::None => has_entry_point && content.has_description && content.has_own_key && !content.has_run,
        }
    }

    /// The name that the file must have to be read.
    pub fn right_name(&self, content: Content) -> &'static str {
        if self.format == Format::Markdown || content.has_front_matter { "SKILL.md" } else { "skill.yaml" }
    }

    /// Reads the file, and so blocks.
    pub fn read(&self, path: &Path, limits: &Limits) -> Content {
        let (entries, has_front_matter) = self.entries(path, limits);
        let has = |wanted: &[ManifestKey]| {
            entries.keys().filter_map(|key| ManifestKey::of(key)).any(|key| wanted.contains(&key))
        };
        Content {
            has_front_matter,
            has_description: has(&[ManifestKey::Description]),
            has_name: has(&[ManifestKey::Name]),
            has_own_key: has(&[ManifestKey::Readonly, ManifestKey::Parameters, ManifestKey::ConfirmationRequired]),
            has_run: has(&[ManifestKey::Run, ManifestKey::Pipeline, ManifestKey::From]),
        }
    }

    /// The top-level entries of the file, and whether they are in front matter.
    fn entries(&self, path: &Path, limits: &Limits) -> (Map<String, Value>, bool) {
        // Notepad, which adds the `.txt`, may also save as UTF-16.
        let bytes = files::read_limited(path, limits).unwrap_or_default();
        let text = yaml::normalize(&encoding_rs::UTF_8.decode(&bytes).0);
        let front_matter = markdown::split(&text).ok().and_then(|parts| parts.front_matter);
        let (keys, has_front_matter) = match (self.format, front_matter) {
            (Format::Markdown | Format::Other, Some(front)) => (&text[front], true),
            (Format::Markdown, None) => ("", false),
            _ => (text.as_str(), false),
        };
        if let Ok(Value::Object(entries)) = yaml::parse(keys, limits.nesting) {
            return (entries, has_front_matter);
        }
        // Broken YAML and TOML are read line by line.
        let entry = |line: &str| {
            let (key, value) = line.split_once([':', '=']).filter(|_| !line.starts_with([' ', '\t', '#']))?;
            Some((key.trim().into(), value.trim().trim_matches('"').into()))
        };
        (keys.lines().filter_map(entry).collect(), has_front_matter)
    }
}

/// Reports the files beside the real manifest that were meant as a part of it. One with a guard that the skill would
/// lack is an error. This blocks.
pub(super) fn check_beside(fields: &mut ManifestFields, snapshot: &Snapshot, limits: &Limits) {
    // A single-file skill has nothing beside it.
    for file in snapshot.files.iter().filter(|file| !file.contains('/') && snapshot.files.len() > 1) {
        let Some(candidate) = Candidate::named(file).filter(|it| it.likeness != Likeness::None) else { continue };
        let (entries, has_front_matter) = candidate.entries(&snapshot.dir.join(file), limits);
        let right_name = if has_front_matter { "SKILL.md" } else { "skill.yaml" };
        let is_taken = |real: &String| files::is_manifest_name(real) && files::is_yaml_name(real) != has_front_matter;
        // Registries put a `skill.json` or a `manifest.yaml` of their own into packages, and an old copy may lie beside
        // the real file. Their `parameters` or `timeout` say nothing of what the author wants from this gateway.
        let is_ours = candidate.likeness != Likeness::OtherTool
            && (candidate.format == Format::Yaml || has_front_matter)
            && !snapshot.files.iter().any(is_taken);
        let dropped = entries.iter().find_map(|(spelled, value)| {
            let key =
                ManifestKey::of(spelled).or_else(|| ManifestKey::guard_near(spelled)).filter(|key| key.is_guard())?;
            let stated = fields.get(key).map(|field| field.value);
            let is_dropped = is_ours && stated.is_none()
                || fields::restricts(key, value) && !stated.is_some_and(|it| fields::restricts(key, it));
            is_dropped.then_some(key)
        });
        let hint = format!("rename it to `{right_name}`, or move its keys to the manifest");
        if let Some(key) = dropped {
            let message = format!("`{}` would have no effect, because a file of this name is not read", key.as_str());
            fields.report(Diagnostic::error("misplaced-guard", message).at(file, None).hint(hint));
        } else if is_ours && entries.keys().any(|key| ManifestKey::of(key).is_some()) {
            let message = format!("`{}` is not read, because it is not named `{right_name}`", clip(file, 80));
            fields.report(Diagnostic::warning("misnamed-manifest", message).at(file, None).hint(hint));
        }
    }
}
