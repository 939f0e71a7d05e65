//! The secrets and settings that the operator gives to skills.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, bail, ensure};
use arc_swap::ArcSwapOption;
use serde_json::{Map, Value};

use crate::{
    config::{Config, SecretGrant, SkillSettings},
    envelope::{Code, Failure},
    skill::{Diagnostic, Skill},
};

/// Reading a small file again costs about as much as asking whether it changed, and cannot miss a change.
const REREAD_AFTER: Duration = Duration::from_millis(250);
const MAX_FILE_BYTES: u64 = 1 << 20;

pub struct Grants {
    secrets: Vec<Secret>,
    settings: Vec<SkillSettings>,
}

struct Secret {
    grant: SecretGrant,
    origin: Origin,
}

enum Origin {
    Variable { name: String, value: Option<String> },
    File { path: PathBuf, last: ArcSwapOption<(Instant, String)> },
}

impl Grants {
    pub fn new(config: &Config) -> anyhow::Result<Self> {
        let secrets = config.secrets.iter().map(|grant| {
            let origin = match (&grant.env, &grant.file) {
                (Some(name), None) => Origin::Variable {
                    name: name.clone(),
                    value: std::env::var(name).ok().and_then(|text| tidy(&text)),
                },
                (None, Some(path)) => Origin::File { path: path.clone(), last: ArcSwapOption::empty() },
                _ => bail!("the `secrets` entry `{}` needs either `env` or `file`, and not both", grant.name),
            };
            Ok(Secret { grant: grant.clone(), origin })
        });
        Ok(Self { secrets: secrets.collect::<Result<_, _>>()?, settings: config.settings.clone() })
    }

    /// An error for each declared secret that no project is granted, or that has no value. The answer can change
    /// while the gateway runs, as when a secret's file appears.
    pub fn check(&self, skill: &Skill) -> Vec<Diagnostic> {
        let problem = |name: &String| {
            let values: Vec<_> = self.granted(skill, name).map(|secret| secret.origin.value()).collect();
            if values.iter().any(Result::is_ok) {
                return None;
            }
            Some(match values.into_iter().find_map(Result::err) {
                Some(error) => {
                    Diagnostic::error("secret-missing", format!("the secret `{name}` has no value: {error:#}"))
                }
                None => Diagnostic::error(
                    "secret-not-granted",
                    format!("the secret `{name}` is not granted to this skill"),
                )
                .hint(format!(
                    "add to the gateway's configuration: secrets: [{{name: {name}, env: {name}, skills: [{:?}]}}]",
                    skill.name
                )),
            })
        };
        skill.secrets.iter().filter_map(problem).collect()
    }

    /// Fails with `skill_unavailable` when this project lacks one.
    pub fn secrets(&self, skill: &Skill, project: &str) -> Result<BTreeMap<String, String>, Failure> {
        let value = |name: &String| {
            // A grant with no value does not fall through to the next, which may be another team's account.
            let secret = self.granted(skill, name).find(|secret| secret.grant.projects.matches(project));
            let problem = match secret.map(|secret| secret.origin.value()) {
                Some(Ok(value)) => return Ok((name.clone(), value)),
                Some(Err(_)) => "has no value for",
                None => "is not granted to",
            };
            let message = format!(
                "`{}` needs the secret `{name}`, which {problem} the project `{project}`. Only the gateway's operator \
                 can fix that, in the `secrets` setting.",
                skill.name
            );
            Err(Failure::new(Code::SkillUnavailable, message).with("secret", name.as_str()))
        };
        skill.secrets.iter().map(value).collect()
    }

    pub fn settings(&self, skill: &Skill, project: &str) -> Map<String, Value> {
        let fits = |entry: &&SkillSettings| entry.skills.matches(&skill.name) && entry.projects.matches(project);
        self.settings.iter().filter(fits).flat_map(|entry| entry.values.clone()).collect()
    }

    fn granted(&self, skill: &Skill, name: &str) -> impl Iterator<Item = &Secret> {
        self.secrets.iter().filter(move |secret| secret.grant.name == name && secret.grant.skills.matches(&skill.name))
    }
}

impl Origin {
    fn value(&self) -> anyhow::Result<String> {
        match self {
            Self::Variable { name, value } => {
                value.clone().with_context(|| format!("the gateway's variable {name} is not set, or is empty"))
            }
            Self::File { path, last } => {
                if let Some((_, value)) = last.load().as_deref().filter(|(read, _)| read.elapsed() < REREAD_AFTER) {
                    return Ok(value.clone());
                }
                let value = read(path).with_context(|| format!("cannot use {}", path.display()))?;
                last.store(Some(Arc::new((Instant::now(), value.clone()))));
                Ok(value)
            }
        }
    }
}

fn read(path: &Path) -> anyhow::Result<String> {
    let metadata = fs::metadata(path)?;
    ensure!(metadata.is_file(), "it is not a regular file");
    ensure!(metadata.len() <= MAX_FILE_BYTES, "it is larger than 1 MiB");
    tidy(&fs::read_to_string(path)?).context("it is empty")
}

/// Drops what editors and `echo` add around a value.
fn tidy(text: &str) -> Option<String> {
    let value = text.trim_start_matches('\u{FEFF}').trim_end_matches(['\r', '\n']);
    (!value.is_empty()).then(|| value.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_gives_the_same_value_however_it_was_saved() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for saved in ["pass word", "pass word\n", "\u{FEFF}pass word\r\n"] {
            fs::write(&file, saved).unwrap();
            assert_eq!(read(file.path()).unwrap(), "pass word");
        }
        fs::write(&file, "\n").unwrap();
        assert_eq!(read(file.path()).unwrap_err().to_string(), "it is empty");
    }
}
