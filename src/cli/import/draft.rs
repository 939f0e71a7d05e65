//! A collection that is being imported, and how it is written out for a person to review.

use std::{
    fmt::Write,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

use super::credentials::Secrets;
use crate::{
    cli::{new::check_name, print},
    result::count,
    skill::collection::Definition,
    text::clip,
};

/// With more members than this, a list of them all would be past `limits.manifest`.
const MAX_LISTED: usize = 3000;

pub struct Draft {
    pub name: String,
    pub from: Map<String, Value>,
    pub secrets: Secrets,
    /// The paths outside the skill that its server is to read and write.
    pub paths: Vec<PathBuf>,
    /// The files beside the manifest, with their content.
    pub files: Vec<(String, Vec<u8>)>,
    /// What the person has to know or do, in sentences.
    pub notes: Vec<String>,
    /// Each member's name, its keys, and a remark. With none, everything is exposed.
    pub expose: Vec<(String, &'static str, String)>,
}

/// A collection's name for a title or a key, short enough to leave most of a tool name to its members.
pub fn name_from(title: &str) -> String {
    let title = title.to_lowercase();
    let words = title.split(|c: char| !c.is_alphanumeric() && c != '-' && c != '_').filter(|word| !word.is_empty());
    let words = words.filter(|word| !["api", "rest", "http", "swagger", "openapi", "-"].contains(word));
    let name: String = words.take(2).collect::<Vec<_>>().join("_").chars().take(32).collect();
    if check_name(&name).is_ok() { name } else { format!("api_{name}").trim_end_matches('_').into() }
}

impl Draft {
    pub fn new(name: &str) -> Result<Self> {
        check_name(name)?;
        let (from, paths, files, notes, expose) = Default::default();
        Ok(Self { name: name.into(), from, secrets: Secrets::new(name), paths, files, notes, expose })
    }

    pub fn add_headers(&mut self, headers: &Map<String, Value>) {
        let template = |(name, value): (&String, &Value)| {
            let text = value.as_str().map_or_else(|| value.to_string(), String::from);
            (name.clone(), self.secrets.header(name, &text).into())
        };
        let templates: Map<_, _> = headers.iter().map(template).collect();
        self.from.extend((!templates.is_empty()).then(|| ("headers".into(), templates.into())));
    }

    /// Writes down what each tool's server claims, which the gateway would not take on trust.
    pub fn expose_tools(&mut self, tools: &[Definition]) {
        let entry = |tool: &Definition| {
            let is_destructive = tool.json.view().field("annotations").field("destructiveHint").as_bool() == Some(true);
            let (keys, remark) = match tool.claims_to_read() {
                Some(true) => ("{readonly: true}", ""),
                Some(false) if is_destructive => {
                    ("{readonly: false}", "Destructive: consider `confirmation_required: true`.")
                }
                Some(false) => ("{readonly: false}", ""),
                None => ("{}", "Its server does not say whether it writes."),
            };
            (tool.name.clone(), keys, remark.into())
        };
        self.expose = tools.iter().map(entry).collect();
    }

    /// An operation's method says whether it reads, so its entry needs no keys.
    pub fn expose_operations(&mut self, excerpts: &[(String, Value)]) {
        let entry = |(name, excerpt): &(String, Value)| {
            let [method, path, problem] =
                ["method", "path", "problem"].map(|key| excerpt[key].as_str().unwrap_or_default());
            (name.clone(), "{}", format!("{method} {path}{problem}"))
        };
        self.expose = excerpts.iter().map(entry).collect();
    }

    pub fn manifest(&self) -> String {
        let mut keys = json!({"name": self.name, "from": self.from});
        if !self.secrets.values.is_empty() {
            keys["secrets"] = self.secrets.values.keys().cloned().collect();
        }
        if !self.paths.is_empty() {
            keys["permissions"] = json!({"write": self.paths});
        }
        let mut text = String::new();
        write_yaml(&keys, 0, &mut text);
        text += "# Review this list. Remove what agents should not have, and add any approvals or limits.\nexpose:\n";
        if self.expose.is_empty() || self.expose.len() > MAX_LISTED {
            return text + "  \"*\": {}\n";
        }
        for (name, keys, remark) in &self.expose {
            let pattern = if name.contains(['*', '?', '[', '{']) { globset::escape(name) } else { name.clone() };
            let remark = if remark.is_empty() {
                String::new()
            } else {
                format!("  # {}", print::plain(&clip(remark.trim(), 150)))
            };
            _ = writeln!(text, "  {}: {keys}{remark}", scalar(&pattern.into()));
        }
        text
    }

    /// The manifest comes last, so that a gateway never finds it without its files.
    pub fn write_to(&self, dir: &Path) -> Result<Vec<String>> {
        let manifest = [("skill.yaml".to_owned(), self.manifest().into_bytes())];
        let write = |(file, content): &(String, Vec<u8>)| {
            let path = dir.join(file);
            let written = fs::create_dir_all(path.parent().unwrap_or(dir)).and_then(|()| fs::write(&path, content));
            written.with_context(|| format!("cannot write {}", path.display())).map(|()| file.clone())
        };
        self.files.iter().chain(&manifest).map(write).collect()
    }

    pub fn save(&self, skills: &Path) -> Result<()> {
        let dir = skills.join(self.name.replace(':', "_"));
        let created = fs::create_dir_all(skills).and_then(|()| fs::create_dir(&dir));
        created.with_context(|| format!("cannot create {} (choose another --name, or remove it)", dir.display()))?;
        self.write_to(&dir)?;
        let to_review = if self.expose.is_empty() {
            String::new()
        } else {
            format!(", with {} to review", count(self.expose.len(), "skill"))
        };
        print::line(&format!("Wrote {}{to_review}", dir.join("skill.yaml").display()));
        self.notes.iter().for_each(|note| print::line(&print::plain(note)));
        let members = scalar(&format!("{}:*", self.name).into());
        if !self.secrets.values.is_empty() {
            print::line(
                "No credential was written. Set these variables for the gateway, and add this to its configuration:\n  secrets:",
            );
            self.secrets
                .values
                .keys()
                .for_each(|name| print::line(&format!("    - {{name: {name}, env: {name}, skills: [{members}]}}")));
        }
        if !self.paths.is_empty() {
            print::line(
                "The server is sandboxed. To let it reach its paths, add this to the gateway's configuration:\n  sandbox:\n    paths:",
            );
            let grant = |path: &PathBuf| {
                format!("      - {{path: {}, write: true, skills: [{members}]}}", scalar(&json!(path)))
            };
            self.paths.iter().for_each(|path| print::line(&grant(path)));
        }
        Ok(())
    }
}

/// Writes mappings as blocks, and lists on one line.
fn write_yaml(mapping: &Value, indent: usize, text: &mut String) {
    for (key, value) in mapping.as_object().into_iter().flatten() {
        _ = write!(text, "{:indent$}{}:", "", scalar(&key.as_str().into()));
        match value {
            Value::Object(_) => {
                text.push('\n');
                write_yaml(value, indent + 2, text);
            }
            Value::Array(items) => _ = writeln!(text, " [{}]", items.iter().map(scalar).collect::<Vec<_>>().join(", ")),
            other => _ = writeln!(text, " {}", scalar(other)),
        }
    }
}

/// A word goes without quotes only if YAML reads it back as that same text.
fn scalar(value: &Value) -> String {
    let is_word = |text: &&str| {
        text.starts_with(char::is_alphabetic) && text.chars().all(|c| c.is_ascii_alphanumeric() || "_-./".contains(c))
    };
    let word =
        value.as_str().filter(is_word).filter(|word| crate::yaml::parse(word, 1).is_ok_and(|read| read == *value));
    word.map_or_else(|| print::one_line(value), String::from)
}
