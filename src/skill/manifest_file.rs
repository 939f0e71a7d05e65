//! Parses one `skill.yaml` or `SKILL.md`, and repairs the YAML mistakes whose meaning is certain.

use serde_json::Value;

use super::{
    Diagnostic,
    keys::ManifestKey,
    markdown::{self, UnclosedFrontMatter},
};
use crate::{
    text::clip,
    yaml::{self, Fence, YamlDocument},
};

/// Only this many of a manifest's entries are examined for repair.
const MAX_REPAIRED_ENTRIES: usize = 200;
/// A guard that is outside the front matter is looked for in this many lines.
const GUARD_SEARCH_LINES: usize = 60;

/// One parsed file of a manifest. A skill may have a `SKILL.md`, a YAML file, or both.
#[derive(Debug)]
pub struct ManifestFile {
    pub file: String,
    pub document: YamlDocument,
    /// The text after the front matter. `None` for a YAML file.
    pub body: Option<String>,
}

impl ManifestFile {
    pub fn yaml(
        file: &str,
        text: &str,
        max_nesting: usize,
        diagnostics: &mut Vec<Diagnostic>,
    ) -> Result<Self, Diagnostic> {
        let document = parse(file, text, max_nesting, |key| key == Some(ManifestKey::Description), diagnostics)?;
        match document.value {
            Value::Object(_) => Ok(Self { file: file.into(), document, body: None }),
            Value::Null => Err(empty(file)),
            _ => Err(Diagnostic::error("invalid-manifest", "the manifest is not made of `key: value` lines")
                .at(file, Some(1))
                .hint("write one skill to a file, with a space after each colon")),
        }
    }

    pub fn markdown(
        file: &str,
        text: &str,
        max_nesting: usize,
        diagnostics: &mut Vec<Diagnostic>,
    ) -> Result<Self, Diagnostic> {
        if text.trim().is_empty() {
            return Err(empty(file));
        }
        let manifest = |document, body: &str| Self { file: file.into(), document, body: Some(body.trim().into()) };
        let parts = markdown::split(text).map_err(|UnclosedFrontMatter(line)| {
            Diagnostic::error("invalid-manifest", "the front matter never ends")
                .at(file, Some(line))
                .hint("close it with a line that holds only `---`")
        })?;
        if let Some(front) = parts.front_matter {
            // The front matter is padded so that it keeps its line numbers.
            let front = "\n".repeat(markdown::line_number(text, front.start) - 1) + &text[front];
            let is_prose = |key: Option<ManifestKey>| {
                !key.is_some_and(|key| key.is_guard() || matches!(key, ManifestKey::Name | ManifestKey::Run))
            };
            let document = parse(file, &front, max_nesting, is_prose, diagnostics)?;
            // Anything else is text between two horizontal rules.
            if document.value.is_object() || document.value.is_null() {
                return Ok(manifest(document, &text[parts.body]));
            }
        }
        if let Some((line, key)) = guard_outside_front_matter(&text[parts.whole.clone()]) {
            let line = line + markdown::line_number(text, parts.whole.start) - 1;
            let message = format!("`{}` would have no effect, because it is not in front matter", key.as_str());
            return Err(Diagnostic::error("misplaced-guard", message)
                .at(file, Some(line))
                .hint("start the file with a `---` line, then the keys, then another `---` line"));
        }
        diagnostics.push(
            Diagnostic::warning("no-front-matter", "the file has no front matter")
                .at(file, Some(1))
                .hint("start it with `name` and `description` between two `---` lines"),
        );
        Ok(manifest(YamlDocument::default(), &text[parts.whole]))
    }

    /// The first paragraph of the body, or else its first heading.
    pub fn summary(&self) -> Option<String> {
        let lines = || outside_code(self.body.as_deref().unwrap_or_default()).map(|(_, line)| line.trim());
        let is_prose = |line: &&str| {
            line.contains(char::is_alphanumeric) && !["#", "<", "|", "![", "[!["].iter().any(|m| line.starts_with(m))
        };
        let paragraph = lines().skip_while(|line| !is_prose(line)).take_while(is_prose);
        let words: Vec<_> = paragraph.map(|line| line.trim_start_matches(['>', ' '])).collect();
        let heading = || lines().filter_map(|line| line.strip_prefix('#')).map(|l| l.trim_matches(['#', ' '])).next();
        let summary = if words.is_empty() { heading()?.into() } else { words.join(" ") };
        (!summary.is_empty()).then(|| clip(&summary, 300).into())
    }
}

fn empty(file: &str) -> Diagnostic {
    Diagnostic::error("empty-manifest", "the file is empty").at(file, Some(1)).hint("give it at least a `description`")
}

/// The numbered lines of Markdown, with those of code blocks made empty.
fn outside_code(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let mut open = None;
    (1..).zip(text.lines()).map(move |(number, line)| {
        let (was_open, fence) = (open.is_some(), Fence::parse(line));
        open = match open {
            Some(opening) => Some(opening).filter(|opening| !fence.is_some_and(|fence| fence.closes(*opening))),
            None => fence,
        };
        (number, if was_open || open.is_some() { "" } else { line })
    })
}

/// Finds a guard near the top of a file whose front matter has lost its dashes, or does not come first.
fn guard_outside_front_matter(text: &str) -> Option<(usize, ManifestKey)> {
    // A code block is usually an example. One with a `description` is more likely the pasted front matter.
    let has_keys = text.lines().take(GUARD_SEARCH_LINES).any(|line| line.starts_with("description:"));
    text.lines().zip(outside_code(text)).take(GUARD_SEARCH_LINES).find_map(|(line, (number, prose))| {
        let line = if has_keys { line } else { prose };
        let (spelled, _) = line.split_once(':')?;
        let key = ManifestKey::of(spelled).filter(|key| key.is_guard())?;
        // Prose has such lines too, but capitalizes them: "Parameters:".
        (key == ManifestKey::ConfirmationRequired || spelled.starts_with(char::is_lowercase)).then_some((number, key))
    })
}

/// Parses YAML. If that fails, it tries again with quotes around the broken values of the keys that `is_prose` accepts.
fn parse(
    file: &str,
    text: &str,
    max_nesting: usize,
    is_prose: impl Fn(Option<ManifestKey>) -> bool,
    diagnostics: &mut Vec<Diagnostic>,
) -> Result<YamlDocument, Diagnostic> {
    let error = match YamlDocument::parse(text, max_nesting) {
        Ok(document) => return Ok(document),
        Err(error) => error,
    };
    let lines: Vec<_> = text.lines().collect();
    let (mut repaired, mut warnings) = (String::new(), Vec::new());
    let mut number = 1;
    for (count, entry) in lines.chunk_by(|_, next| next.trim().is_empty() || next.starts_with(' ')).enumerate() {
        let whole = entry.join("\n");
        match prose(entry).filter(|(key, _)| count < MAX_REPAIRED_ENTRIES && is_prose(ManifestKey::of(key))) {
            Some((key, value)) if yaml::parse(&whole, max_nesting).is_err_and(|e| !e.message.contains("limits.")) => {
                repaired += &format!("{key}: {}{}", Value::from(value), "\n".repeat(entry.len()));
                let message = format!("`{}` is not valid YAML, and was read as plain text", clip(key, 80));
                warnings.push(
                    Diagnostic::warning("unquoted-value", message).at(file, Some(number)).hint("put quotes around it"),
                );
            }
            _ => repaired.extend([&whole, "\n"]),
        }
        number += entry.len();
    }
    let retried = if warnings.is_empty() { Err(error) } else { YamlDocument::parse(&repaired, max_nesting) };
    let document = retried.map_err(|error| {
        Diagnostic::error("invalid-yaml", error.message)
            .at(file, error.line)
            .hint("correct the YAML at or before this line")
    })?;
    diagnostics.extend(warnings);
    Ok(document)
}

/// An entry's key and its value as one line, if the value can only have been meant as text.
fn prose<'a>(entry: &[&'a str]) -> Option<(&'a str, String)> {
    let (key, first) = entry[0].split_once(": ").or_else(|| Some((entry[0].strip_suffix(':')?, "")))?;
    let rest = entry[1..].iter().map(|line| line.trim()).filter(|line| !line.is_empty());
    // Quoting must not swallow a key that was indented by mistake.
    let is_key = |line: &str| {
        line.split_once([':', '：'])
            .is_some_and(|(key, _)| ManifestKey::of(key).or_else(|| ManifestKey::guard_near(key)).is_some())
    };
    if key.starts_with(['#', '<']) || rest.clone().any(is_key) {
        return None;
    }
    let value = [first.trim()].into_iter().chain(rest).collect::<Vec<_>>().join(" ").trim().to_owned();
    let count = |c| value.matches(c).count();
    let is_text = match value.chars().next()? {
        '[' | '{' => count('[') == count(']') && count('{') == count('}'),
        quote @ ('"' | '\'') => count(quote) > 1,
        '*' => value.contains(' '),
        '|' | '>' | '&' => false,
        _ => true,
    };
    is_text.then_some((key, value))
}
