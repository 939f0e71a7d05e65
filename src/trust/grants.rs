//! The secrets and settings that the operator gives to skills.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::{Context, bail};
use axum::http::HeaderName;
use serde_json::{Map, Value};

use super::{Caller, Mask, ProxyVariables, oauth::TokenSource, secret_value::SecretValue, user_credentials};
use crate::{
    config::{Config, SecretGrant, SkillSettings},
    envelope::{Code, Failure},
    skill::{Diagnostic, Severity, Skill},
};

const NO_VALUE: &str = "skillgate-has-no-value-for-this-secret";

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
    Lasting(SecretValue),
    /// The end user's own credential, in this header of each request.
    Header(HeaderName),
    OAuth(Arc<TokenSource>),
}

/// The secrets of one call, by name. The last two kinds are *per-call* secrets, which no process or session may keep.
#[derive(Default)]
pub struct SkillSecrets {
    /// Those from a variable or a file, which are the same for all the calls of a project.
    pub lasting: BTreeMap<String, String>,
    pub of_user: BTreeMap<String, String>,
    /// Those whose value is a token that has yet to be asked for.
    pub oauth: Vec<(String, Arc<TokenSource>)>,
}

impl Grants {
    /// An OAuth client that the `earlier` grants have too keeps its token.
    pub fn new(config: &Config, earlier: Option<&Self>) -> anyhow::Result<Self> {
        let mut secrets = Vec::new();
        for grant in &config.secrets {
            let source = SecretSource::new(grant, secrets.iter().chain(earlier.iter().flat_map(|it| &it.secrets)));
            let source = source.with_context(|| format!("the `secrets` entry `{}` is wrong", grant.name))?;
            secrets.push(GrantedSecret { grant: grant.clone(), source });
        }
        let proxy_passwords = ProxyVariables::read(config).passwords();
        Ok(Self { secrets, settings: config.settings.clone(), proxy_passwords })
    }

    /// Returns an error for each secret that the skill declares and that no project is granted, or that has no value.
    /// For an optional secret it is a warning. The answer can change while the gateway runs, as when a secret's file
    /// appears.
    pub fn check(&self, skill: &Skill) -> Vec<Diagnostic> {
        let problem = |name: &String| {
            if skill.run.is_local_server() && self.granted(skill, name).any(|secret| secret.source.is_per_call()) {
                let message = format!(
                    "the secret `{name}` comes from `header` or `oauth`, but a local MCP server gets its secrets only \
                     once, when it starts"
                );
                let hint = "grant it from `env` or `file`, or run the server by itself and name its `url`";
                return Some(Diagnostic::error("secret-per-call", message).hint(hint));
            }
            let checks: Vec<_> = self.granted(skill, name).map(|secret| secret.source.check()).collect();
            if checks.iter().any(Result::is_ok) {
                return None;
            }
            let error = match checks.into_iter().find_map(Result::err) {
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

    /// Returns the skill's secrets for a call by `caller`. Unless the secret is optional, it fails with
    /// `skill_unavailable` when the caller's project lacks one, and with `invalid_request` when the request does.
    pub fn secrets(&self, skill: &Skill, caller: &Caller) -> Result<SkillSecrets, Failure> {
        let mut secrets = SkillSecrets::default();
        for name in &skill.secrets {
            let added = self.add_secret(&mut secrets, name, skill, caller);
            if !is_optional(skill, name) {
                added?;
            }
        }
        Ok(secrets)
    }

    fn add_secret(&self, to: &mut SkillSecrets, name: &str, skill: &Skill, caller: &Caller) -> Result<(), Failure> {
        let project = &*caller.project;
        let unavailable = |problem: &str| {
            let message = format!(
                "`{}` needs the secret `{name}`, which {problem} the project `{project}`. Only the gateway's operator \
                 can fix that, in the `secrets` setting.",
                skill.name
            );
            Failure::new(Code::SkillUnavailable, message).with("secret", name)
        };
        // A grant with no value does not fall through to the next, which may be another team's account.
        let secret = self.granted(skill, name).find(|secret| secret.grant.projects.matches(project));
        let GrantedSecret { grant, source } = secret.ok_or_else(|| unavailable("is not granted to"))?;
        match source {
            SecretSource::Lasting(value) => {
                to.lasting.insert(name.into(), value.read().map_err(|_| unavailable("has no value for"))?);
            }
            SecretSource::Header(header) => {
                let value = caller.credentials.get(header).ok_or_else(|| missing_header(skill, grant))?;
                to.of_user.insert(name.into(), value.clone());
            }
            SecretSource::OAuth(tokens) => {
                tokens.check().map_err(|_| unavailable("has no client secret for"))?;
                to.oauth.push((name.into(), tokens.clone()));
            }
        }
        Ok(())
    }

    /// The skill's secrets for an import that serves no project. Each has the first value that any project is granted.
    /// One with no value gets a stand-in, so that code which only reads it can be checked where there are no secrets.
    /// A per-call secret is left out, as it is when a worker starts.
    pub fn secrets_for_import(&self, skill: &Skill) -> BTreeMap<String, String> {
        let value = |name: &str| {
            let mut sources = self.granted(skill, name).map(|secret| &secret.source);
            sources.find_map(|source| if let SecretSource::Lasting(value) = source { value.read().ok() } else { None })
        };
        let stand_in = |name: &str| {
            let is_per_call = self.granted(skill, name).any(|secret| secret.source.is_per_call());
            (!is_per_call && !is_optional(skill, name)).then(|| NO_VALUE.into())
        };
        skill.secrets.iter().filter_map(|name| Some((name.clone(), value(name).or_else(|| stand_in(name))?))).collect()
    }

    /// The secrets with which a source is asked for its definitions. No end user is asking then, so a grant from a
    /// header gives way to the first other one.
    pub fn secrets_for_listing(&self, stand_in: &Skill) -> SkillSecrets {
        let mut secrets = SkillSecrets { lasting: self.secrets_for_import(stand_in), ..SkillSecrets::default() };
        for name in stand_in.secrets.iter().filter(|_| !stand_in.run.is_local_server()) {
            let mut sources = self.granted(stand_in, name).map(|secret| &secret.source);
            let first = sources.find(|source| !matches!(source, SecretSource::Header(_)) && source.check().is_ok());
            if let Some(SecretSource::OAuth(tokens)) = first {
                secrets.lasting.remove(name);
                secrets.oauth.push((name.clone(), tokens.clone()));
            }
        }
        secrets
    }

    /// A secret of the skill that has a value only when an end user sends it.
    pub fn secret_only_users_have<'a>(&self, skill: &'a Skill) -> Option<&'a String> {
        let is_header = |secret: &GrantedSecret| matches!(secret.source, SecretSource::Header(_));
        skill.secrets.iter().find(|name| self.granted(skill, name).map(is_header).min() == Some(true))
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

impl SkillSecrets {
    /// Drops the OAuth tokens among `values`, which an upstream has refused. Returns whether another will be asked for.
    pub fn drop_tokens(&self, values: &BTreeMap<String, String>, min_age: Duration) -> bool {
        let drop_token =
            |(name, source): &(String, Arc<TokenSource>)| Some(source.drop_token(values.get(name)?, min_age));
        self.oauth.iter().filter_map(drop_token).max() == Some(true)
    }
}

impl SecretSource {
    fn new<'a>(grant: &SecretGrant, mut earlier: impl Iterator<Item = &'a GrantedSecret>) -> anyhow::Result<Self> {
        let has_value = grant.env.is_some() || grant.file.is_some();
        match (SecretValue::new(grant.env.as_ref(), grant.file.as_ref()), &grant.header, &grant.oauth) {
            (Some(value), None, None) => Ok(Self::Lasting(value)),
            (_, Some(header), None) if !has_value => user_credentials::header_name(header).map(Self::Header),
            // Grants for one client share its token, since some servers end a token when they issue the next.
            (_, None, Some(client)) if !has_value => {
                match earlier.find(|it| it.grant.oauth == grant.oauth).map(|it| &it.source) {
                    Some(Self::OAuth(tokens)) => Ok(Self::OAuth(tokens.clone())),
                    _ => Ok(Self::OAuth(Arc::new(TokenSource::new(client)?))),
                }
            }
            _ => bail!("it needs exactly one of `env`, `file`, `header` and `oauth`"),
        }
    }

    fn is_per_call(&self) -> bool {
        !matches!(self, Self::Lasting(_))
    }

    /// Fails if the operator has yet to give something that the source needs.
    fn check(&self) -> anyhow::Result<()> {
        match self {
            Self::Lasting(value) => value.read().map(drop),
            Self::Header(_) => Ok(()),
            Self::OAuth(tokens) => tokens.check(),
        }
    }
}

fn is_optional(skill: &Skill, name: &str) -> bool {
    skill.optional_secrets.iter().any(|optional| optional.name == name)
}

fn missing_header(skill: &Skill, grant: &SecretGrant) -> Failure {
    let header = grant.header.as_deref().unwrap_or_default();
    let message = format!(
        "`{}` needs the end user's own credential, and the request has none. The program that calls the gateway must \
         send it in the header {header}; no argument can take its place.",
        skill.name
    );
    Failure::invalid(message).with("secret", grant.name.as_str()).with("header", header)
}
