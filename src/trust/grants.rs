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

use super::{Mask, ProxyVariables};
use crate::{
    config::{Config, SecretGrant, SkillSettings},
    envelope::{Code, Failure},
    skill::{Diagnostic, Severity, Skill},
};

/// A secret's file is read again after this long. That costs about as much as asking whether a small file has changed,
/// and cannot miss a change.
const REREAD_AFTER: Duration = Duration::from_millis(250);
const NO_VALUE: &str = "skillgate-has-no-value-for-this-secret";
const MAX_FILE_BYTES: u64 = 1 << 20;

/// The `secrets` and `settings` entries of the configuration, each of which applies to some skills and projects.
pub struct Grants {
    secrets: Vec<GrantedSecret>,
    settings: Vec<SkillSettings>,
    proxy_passwords: Vec<String>,
}

struct GrantedSecret {
    grant: SecretGrant,
    source: SecretSource,
}

/// Where the value of a secret comes from.
enum SecretSource {
    /// An environment variable, which is read once at start. `value` is `None` if it is unset or empty.
    Variable { name: String, value: Option<String> },
    /// A file, which may change while the gateway runs. `cached` has the time and the result of the last good read.
    File { path: PathBuf, cached: ArcSwapOption<(Instant, String)> },
}

impl Grants {
    pub fn new(config: &Config) -> anyhow::Result<Self> {
        let secrets = config.secrets.iter().map(|grant| {
            let source = match (&grant.env, &grant.file) {
                (Some(name), None) => SecretSource::Variable {
                    name: name.clone(),
                    value: std::env::var(name).ok().and_then(|text| trim_value(&text)),
                },
                (None, Some(path)) => SecretSource::File { path: path.clone(), cached: ArcSwapOption::empty() },
                _ => bail!("the `secrets` entry `{}` needs either `env` or `file`, and not both", grant.name),
            };
            Ok(GrantedSecret { grant: grant.clone(), source })
        });
        Ok(Self {
            secrets: secrets.collect::<Result<_, _>>()?,
            settings: config.settings.clone(),
            proxy_passwords: ProxyVariables::read(config).passwords(),
        })
    }

    /// Returns an error for each secret that the skill declares and that no project is granted, or that has no value.
    /// For an optional secret it is a warning. The answer can change while the gateway runs, as when a secret's file
    /// appears.
    pub fn check(&self, skill: &Skill) -> Vec<Diagnostic> {
        let problem = |name: &String| {
            let values: Vec<_> = self.granted(skill, name).map(|secret| secret.source.value()).collect();
            if values.iter().any(Result::is_ok) {
                return None;
            }
            let error = match values.into_iter().find_map(Result::err) {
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
            };
            match skill.optional_secrets.iter().find(|optional| optional.name == *name) {
                Some(optional) => optional.warns_if_missing.then(|| Diagnostic {
                    severity: Severity::Warning,
                    message: format!("{}, so the skill's code runs without it", error.message),
                    ..error
                }),
                None => Some(error),
            }
        };
        skill.secrets.iter().filter_map(problem).collect()
    }

    /// Returns the values of the skill's secrets for a call in `project`. Fails with `skill_unavailable` when the
    /// project lacks one that is not optional.
    pub fn secrets(&self, skill: &Skill, project: &str) -> Result<BTreeMap<String, String>, Failure> {
        let value = |name: &String| {
            // A grant with no value does not fall through to the next, which may be another team's account.
            let secret = self.granted(skill, name).find(|secret| secret.grant.projects.matches(project));
            let problem = match secret.map(|secret| secret.source.value()) {
                Some(Ok(value)) => return Some(Ok((name.clone(), value))),
                _ if skill.optional_secrets.iter().any(|optional| optional.name == *name) => return None,
                Some(Err(_)) => "has no value for",
                None => "is not granted to",
            };
            let message = format!(
                "`{}` needs the secret `{name}`, which {problem} the project `{project}`. Only the gateway's operator \
                 can fix that, in the `secrets` setting.",
                skill.name
            );
            Some(Err(Failure::new(Code::SkillUnavailable, message).with("secret", name.as_str())))
        };
        skill.secrets.iter().filter_map(value).collect()
    }

    /// The skill's secrets for an import that serves no project. Each has the first value that any project is granted.
    /// One with no value gets a stand-in, so that code which only reads it can be checked where there are no secrets.
    pub fn secrets_for_import(&self, skill: &Skill) -> BTreeMap<String, String> {
        let value = |name: &str| self.granted(skill, name).find_map(|secret| secret.source.value().ok());
        let stand_in = |name: &str| skill.optional_secrets.iter().all(|it| it.name != name).then(|| NO_VALUE.into());
        skill.secrets.iter().filter_map(|name| Some((name.clone(), value(name).or_else(|| stand_in(name))?))).collect()
    }

    /// The skill's settings for work that serves no project. Those for all projects win over the others.
    pub fn settings_for_import(&self, skill: &Skill) -> Map<String, Value> {
        let mut entries: Vec<_> = self.settings.iter().filter(|entry| entry.skills.matches(&skill.name)).collect();
        entries.sort_by_key(|entry| entry.projects.matches("*"));
        entries.into_iter().flat_map(|entry| entry.values.clone()).collect()
    }

    /// The mask for a call with these secrets. A call that uses the proxy gets its password without a grant, so that is
    /// hidden too.
    pub fn mask(&self, secrets: &BTreeMap<String, String>, uses_proxy: bool) -> Mask {
        Mask::new(secrets.values().chain(self.proxy_passwords.iter().filter(|_| uses_proxy)).cloned())
    }

    /// Merges the entries that apply to the skill and the project. Where two have the same key, the later one wins.
    pub fn settings(&self, skill: &Skill, project: &str) -> Map<String, Value> {
        let applies = |entry: &&SkillSettings| entry.skills.matches(&skill.name) && entry.projects.matches(project);
        self.settings.iter().filter(applies).flat_map(|entry| entry.values.clone()).collect()
    }

    fn granted(&self, skill: &Skill, name: &str) -> impl Iterator<Item = &GrantedSecret> {
        self.secrets.iter().filter(move |secret| secret.grant.name == name && secret.grant.skills.matches(&skill.name))
    }
}

impl SecretSource {
    fn value(&self) -> anyhow::Result<String> {
        match self {
            Self::Variable { name, value } => {
                value.clone().with_context(|| format!("the gateway's variable {name} is not set, or is empty"))
            }
            Self::File { path, cached } => {
                if let Some((_, value)) =
                    cached.load().as_deref().filter(|(read_at, _)| read_at.elapsed() < REREAD_AFTER)
                {
                    return Ok(value.clone());
                }
                let value = read_secret_file(path).with_context(|| format!("cannot use {}", path.display()))?;
                cached.store(Some(Arc::new((Instant::now(), value.clone()))));
                Ok(value)
            }
        }
    }
}

fn read_secret_file(path: &Path) -> anyhow::Result<String> {
    let metadata = fs::metadata(path)?;
    ensure!(metadata.is_file(), "it is not a regular file");
    ensure!(metadata.len() <= MAX_FILE_BYTES, "it is larger than 1 MiB");
    trim_value(&fs::read_to_string(path)?).context("it is empty")
}

/// Drops the byte order mark and the line breaks that editors and `echo` add. Returns `None` if nothing is left.
fn trim_value(text: &str) -> Option<String> {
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
            assert_eq!(read_secret_file(file.path()).unwrap(), "pass word");
        }
        fs::write(&file, "\n").unwrap();
        assert_eq!(read_secret_file(file.path()).unwrap_err().to_string(), "it is empty");
    }
}
