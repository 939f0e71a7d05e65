//! Reads the text of `skill.yaml` and `SKILL.md`, forgiving the slips that leave no doubt.

use serde_json::Value;

use super::{Diagnostic, keys::Key};
use crate::{
    text::clip,
    yaml::{self, Document},
};

/// A manifest with more broken entries than this is not a slip.
const MAX_REPAIRED_ENTRIES: usize = 200;

/// One file's keys.
#[derive(Debug)]
pub struct Sheet {
    pub file: String,
    pub document: Document,
    /// The text after the front matter. `None` for a YAML file.
    pub body: Option<String>,
}

impl Sheet {
    pub fn yaml(file: &str, text: &str, max_nesting: usize, notes: &mut Vec<Diagnostic>) -> Result<Self, Diagnostic> {
        let document = parse(file, text, max_nesting, |key| key == Some(Key::Description), notes)?;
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
        notes: &mut Vec<Diagnostic>,
    ) -> Result<Self, Diagnostic> {
        if text.trim().is_empty() {
            return Err(empty(file));
        }
        let sheet = |document, body: &str| Self { file: file.into(), document, body: Some(body.trim().into()) };
        if let Some((front, body)) = split(file, text)? {
            let is_prose =
                |key: Option<Key>| !key.is_some_and(|key| key.is_guard() || matches!(key, Key::Name | Key::Run));
            let document = parse(file, &front, max_nesting, is_prose, notes)?;
            // Anything else is text between two horizontal rules.
            if document.value.is_object() || document.value.is_null() {
                return Ok(sheet(document, body));
            }
        }
        if let Some((line, key)) = stranded_guard(text) {
            let message = format!("`{}` would have no effect, because it is not in front matter", key.as_str());
            return Err(Diagnostic::error("misplaced-guard", message)
                .at(file, Some(line))
                .hint("start the file with a `---` line, then the keys, then another `---` line"));
        }
        notes.push(
            Diagnostic::warning("no-front-matter", "the file has no front matter")
                .at(file, Some(1))
                .hint("start it with `name` and `description` between two `---` lines"),
        );
        Ok(sheet(Document::default(), text))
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

/// The front matter, on the lines that it has in the file, and the body.
fn split<'a>(file: &str, text: &'a str) -> Result<Option<(String, &'a str)>, Diagnostic> {
    let is_rule = |line: &str| line.trim_end().len() >= 3 && line.trim_end().bytes().all(|byte| byte == b'-');
    let mut lines = text.split_inclusive('\n').enumerate().skip_while(|(_, line)| line.trim().is_empty());
    let Some((opening, _)) = lines.next().filter(|(_, line)| is_rule(line.trim_start())) else { return Ok(None) };
    let mut front = "\n".repeat(opening + 1);
    for (number, line) in lines {
        if is_rule(line) || line.trim_end() == "..." {
            return Ok(Some((front, text.splitn(number + 2, '\n').nth(number + 1).unwrap_or_default())));
        }
        front.push_str(line);
    }
    Err(Diagnostic::error("invalid-manifest", "the front matter never ends")
        .at(file, Some(opening + 1))
        .hint("close it with a line that holds only `---`"))
}

fn outside_code(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let mut in_code = false;
    (1..).zip(text.lines()).map(move |(number, line)| {
        let is_fence = line.trim_start().starts_with("```");
        in_code ^= is_fence;
        (number, if in_code || is_fence { "" } else { line })
    })
}

/// A guard near the top of a file whose front matter has lost its dashes, or does not come first.
fn stranded_guard(text: &str) -> Option<(usize, Key)> {
    outside_code(text).take(60).find_map(|(number, line)| {
        let (spelled, _) = line.split_once(':')?;
        let key = Key::of(spelled).filter(|key| key.is_guard())?;
        // Prose has such lines too, but capitalizes them: "Parameters:".
        (key == Key::ConfirmationRequired || spelled.starts_with(char::is_lowercase)).then_some((number, key))
    })
}

/// After a failure, tries once more with quotes around the broken values of the keys that `is_prose` accepts.
fn parse(
    file: &str,
    text: &str,
    max_nesting: usize,
    is_prose: impl Fn(Option<Key>) -> bool,
    notes: &mut Vec<Diagnostic>,
) -> Result<Document, Diagnostic> {
    let error = match Document::parse(text, max_nesting) {
        Ok(document) => return Ok(document),
        Err(error) => error,
    };
    let lines: Vec<_> = text.lines().collect();
    let (mut repaired, mut warnings) = (String::new(), Vec::new());
    let mut number = 1;
    for (count, entry) in lines.chunk_by(|_, next| next.trim().is_empty() || next.starts_with(' ')).enumerate() {
        let whole = entry.join("\n");
        match prose(entry).filter(|(key, _)| count < MAX_REPAIRED_ENTRIES && is_prose(Key::of(key))) {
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
    let retried = if warnings.is_empty() { Err(error) } else { Document::parse(&repaired, max_nesting) };
    let document = retried.map_err(|error| {
        Diagnostic::error("invalid-yaml", error.message)
            .at(file, error.line)
            .hint("correct the YAML at or before this line")
    })?;
    notes.extend(warnings);
    Ok(document)
}

/// An entry's key and its value as one line, if the value can only have been meant as text.
fn prose<'a>(entry: &[&'a str]) -> Option<(&'a str, String)> {
    let (key, first) = entry[0].split_once(": ").or_else(|| Some((entry[0].strip_suffix(':')?, "")))?;
    let rest = entry[1..].iter().map(|line| line.trim()).filter(|line| !line.is_empty());
    // Quoting must not swallow a key that was indented by mistake.
    let is_key = |line: &str| {
        line.split_once([':', '：']).is_some_and(|(key, _)| Key::of(key).or_else(|| Key::guard_near(key)).is_some())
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
