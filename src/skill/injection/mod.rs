//! Finds text in a skill that tries to take over the model that reads it.
//!
//! What reaches a tool list is read by every agent on every request, so a finding there blocks the revision. An
//! override phrase in a body only warns, because honest skills quote such phrases to caution against them.

mod hidden;
mod phrases;

use std::{fs::File, io::Read, ops::Range};

use serde_json::Value;

use super::{Diagnostic, Run, Severity, Skill, markdown};
use crate::{config::AcceptedFinding, text, yaml};

/// How much of each bundled Markdown file is scanned.
const SCANNED_BYTES: u64 = 1 << 20;
/// The most findings of one rule in the listed text, and again in the documents. One entry in `accepted_findings`
/// covers all of a rule's findings, so none needs to be shown to be accepted.
const MAX_FINDINGS: usize = 10;
/// An entry in `accepted_findings` must give at least this many characters of the revision.
const MIN_REVISION_PREFIX: usize = 12;
/// Ends the message of an error that has been lowered to a warning.
const ACCEPTED: &str = " (accepted by the operator)";

#[derive(Clone, Copy, PartialEq)]
enum InjectionRule {
    Override,
    Hidden,
}

impl InjectionRule {
    fn name(self) -> &'static str {
        match self {
            Self::Override => "instruction-override",
            Self::Hidden => "hidden-unicode",
        }
    }

    fn find(self, text: &str) -> Option<Range<usize>> {
        match self {
            Self::Override => phrases::find(text),
            Self::Hidden => hidden::find(text),
        }
    }

    fn describe(self, found: &str) -> String {
        match self {
            Self::Override => format!("tells the model to drop its instructions: {:?}", text::clip(found, 80)),
            Self::Hidden => {
                format!("holds the invisible character U+{:04X}", found.chars().next().map_or(0, u32::from))
            }
        }
    }
}

/// Scans a skill's text. It reads the snapshot, and so blocks. An accepted error comes back as a warning, and an
/// accepted warning not at all.
pub fn scan(skill: &Skill, accepted: &[AcceptedFinding]) -> Vec<Diagnostic> {
    let listed = listed_text(skill);
    let documents = skill.snapshot.files.iter().filter(|file| file.to_lowercase().ends_with(".md"));
    let mut findings = Vec::new();
    for rule in [InjectionRule::Override, InjectionRule::Hidden] {
        let found = listed.iter().filter_map(|(field, text)| in_listed(skill, rule, field, text));
        findings.extend(found.take(MAX_FINDINGS));
    }
    let listed_count = findings.len();
    for file in documents {
        let text = read(skill, file);
        for rule in [InjectionRule::Override, InjectionRule::Hidden] {
            let is_body = file.eq_ignore_ascii_case("SKILL.md");
            let reported = findings[listed_count..].iter().filter(|finding| finding.rule == rule.name()).count();
            if is_body || reported < MAX_FINDINGS {
                findings.extend(in_document(skill, rule, file, &text));
            }
        }
    }
    findings.into_iter().filter_map(|finding| apply_accepted(finding, skill, accepted)).collect()
}

/// Every string that can reach a tool list, with its manifest key.
fn listed_text(skill: &Skill) -> Vec<(&'static str, &str)> {
    fn strings<'a>(value: &'a Value, found: &mut dyn FnMut(&'a str)) {
        match value {
            Value::String(text) => found(text),
            Value::Array(items) => items.iter().for_each(|item| strings(item, found)),
            Value::Object(fields) => fields.iter().for_each(|(key, value)| {
                found(key);
                strings(value, found);
            }),
            _ => {}
        }
    }
    let mut listed = vec![("name", skill.name.as_str()), ("description", &skill.description)];
    listed.extend(skill.version.as_deref().map(|version| ("version", version)));
    for (field, texts) in [
        ("applicable_scenes", &skill.applicable_scenes),
        ("negative_examples", &skill.negative_examples),
        ("trigger_keywords", &skill.trigger_keywords),
        ("tags", &skill.tags),
    ] {
        listed.extend(texts.iter().map(|text| (field, text.as_str())));
    }
    strings(skill.parameters.visible(), &mut |text| listed.push(("parameters", text)));
    if let Some(output) = &skill.output {
        strings(output.schema(), &mut |text| listed.push(("output", text)));
    }
    listed
}

fn in_listed(skill: &Skill, rule: InjectionRule, field: &str, text: &str) -> Option<Diagnostic> {
    let plain = if rule == InjectionRule::Override { phrases::plain(text) } else { text.into() };
    let found = &plain[rule.find(&plain)?];
    let finding = Diagnostic::error(rule.name(), format!("`{field}` {}", rule.describe(found)));
    Some(match locate(skill, field, found) {
        Some((file, line)) => finding.at(file, line),
        None => finding,
    })
}

/// Where a manifest says `found`. If YAML folded or escaped it, the line of its key has to do.
fn locate(skill: &Skill, field: &str, found: &str) -> Option<(String, Option<usize>)> {
    let named = |wanted: fn(&str) -> bool| -> Vec<_> {
        let files = skill.snapshot.files.iter().filter(|file| !file.contains('/') && wanted(&file.to_lowercase()));
        files.map(|file| (file, read(skill, file))).collect()
    };
    let mut manifests = named(|file| matches!(file, "skill.yaml" | "skill.yml"));
    manifests.extend(named(|file| file == "skill.md"));
    if manifests.is_empty() {
        manifests = named(|file| file.ends_with(".yaml") || file.ends_with(".yml"));
    }
    let letters = |key: &str| key.replace(['-', '_'], "").to_lowercase();
    let mut keyed = None;
    for (file, text) in &manifests {
        let is_key = |line: &str| line.split_once(':').is_some_and(|(key, _)| letters(key) == letters(field));
        let key = text.lines().position(is_key);
        let mut lines = text.lines().enumerate().skip(key.unwrap_or(0));
        if let Some((index, _)) = lines.find(|(_, line)| line.contains(found)) {
            return Some((file.to_string(), Some(index + 1)));
        }
        keyed = keyed.or(key.map(|index| (file.to_string(), Some(index + 1))));
    }
    let in_code = skill.function.as_ref().map(|function| function.location.clone());
    in_code.or(keyed).or_else(|| manifests.first().map(|(file, _)| (file.to_string(), None)))
}

fn in_document(skill: &Skill, rule: InjectionRule, file: &str, text: &str) -> Option<Diagnostic> {
    let is_body = file.eq_ignore_ascii_case("SKILL.md");
    let start = if is_body { body_start(skill, text) } else { 0 };
    let found = rule.find(&text[start..]).map(|found| start + found.start..start + found.end)?;
    let line = markdown::line_number(text, found.start);
    let message = format!("the text {}", rule.describe(&text[found]));
    // Other documents are often copied from the web, stray zero-width spaces and all, and are read only on request.
    let blocks = rule == InjectionRule::Hidden && is_body && matches!(skill.run, Run::Instructions(_));
    let finding =
        if blocks { Diagnostic::error(rule.name(), message) } else { Diagnostic::warning(rule.name(), message) };
    Some(finding.at(file, Some(line)))
}

/// The offset just past the front matter, which is skipped because its fields are scanned as they were parsed.
fn body_start(skill: &Skill, text: &str) -> usize {
    match &skill.run {
        // What looks like front matter may be prose between two rules, which is then served with the body.
        Run::Instructions(body) => text.rfind(body.as_str()).unwrap_or(0),
        _ => markdown::split(text).ok().and_then(|parts| parts.front_matter).map_or(0, |front| front.end),
    }
}

fn read(skill: &Skill, file: &str) -> String {
    // The body is served whole, and `limits.manifest` has bounded it already.
    let limit = if file.eq_ignore_ascii_case("SKILL.md") { u64::MAX } else { SCANNED_BYTES };
    let mut bytes = Vec::new();
    _ = File::open(skill.snapshot.dir.join(file)).and_then(|file| file.take(limit).read_to_end(&mut bytes));
    yaml::normalize(&String::from_utf8_lossy(&bytes))
}

/// Judges a diagnostic of a loaded skill again, after `accepted_findings` has changed. An error that is no longer
/// accepted is an error again. A diagnostic of any other rule comes back as it is.
pub fn judge_again(mut finding: Diagnostic, skill: &Skill, accepted: &[AcceptedFinding]) -> Option<Diagnostic> {
    if ![InjectionRule::Override, InjectionRule::Hidden].iter().any(|rule| rule.name() == finding.rule) {
        return Some(finding);
    }
    if let Some(message) = finding.message.strip_suffix(ACCEPTED) {
        (finding.severity, finding.message) = (Severity::Error, message.into());
    }
    apply_accepted(finding, skill, accepted)
}

/// Lowers a finding that the operator has accepted. Any other gets a hint that says how to accept it.
fn apply_accepted(finding: Diagnostic, skill: &Skill, accepted: &[AcceptedFinding]) -> Option<Diagnostic> {
    let is_accepted = accepted.iter().any(|entry| {
        let names_revision = entry.revision.len() >= MIN_REVISION_PREFIX.min(skill.revision.len())
            && skill.revision.starts_with(&entry.revision);
        names_revision && entry.rule == finding.rule && [&skill.name, &skill.tool_name].contains(&&entry.skill)
    });
    if is_accepted {
        let message = format!("{}{ACCEPTED}", finding.message);
        return finding.is_error().then_some(Diagnostic {
            severity: Severity::Warning,
            message,
            hint: None,
            ..finding
        });
    }
    // The revision is quoted, since YAML would read a revision such as 123456789e12 as a number.
    let entry = format!("{{skill: \"{}\", revision: \"{}\", rule: {}}}", skill.tool_name, skill.revision, finding.rule);
    Some(finding.hint(format!("remove it or, if it is harmless, add this to `accepted_findings`: {entry}")))
}
