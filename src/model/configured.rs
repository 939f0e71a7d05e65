//! The models that the operator has configured, and which skills may ask them.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use reqwest::header::HeaderValue;
use tokio::sync::Semaphore;

use super::{ModelApi, ModelClient, ModelOptions};
use crate::{
    config::{self, Config, ModelProvider},
    envelope::{Code, Failure},
    skill::{Diagnostic, Skill},
    text::{clip, nearest},
    trust::SecretValue,
};

const MAX_NAME_CHARS: usize = 100;

pub struct Models(Vec<Arc<ConfiguredModel>>);

pub struct ConfiguredModel {
    pub settings: config::Model,
    pub(super) client: ModelClient,
    key: Option<SecretValue>,
    /// One permit for each completion that may be under way.
    pub places: Semaphore,
}

impl Models {
    /// An entry that the `earlier` models have too keeps its connections, its places and what its client has learned.
    pub fn new(config: &Config, earlier: Option<&Self>) -> Result<Self> {
        let model = |settings: &config::Model| {
            let same = earlier.and_then(|earlier| earlier.0.iter().find(|model| model.settings == *settings));
            let model = same.map_or_else(|| ConfiguredModel::new(settings).map(Arc::new), |same| Ok(same.clone()));
            model.with_context(|| format!("the `models` entry `{}` is wrong", settings.name))
        };
        config.models.iter().map(model).collect::<Result<_>>().map(Self)
    }

    /// The first entry that the skill may use in this project, among those with the name if one is given.
    pub fn choose(&self, name: Option<&str>, skill: &Skill, project: &str) -> Result<&ConfiguredModel, Failure> {
        self.granted(name, skill).find(|model| model.settings.projects.matches(project)).ok_or_else(|| {
            let model = name.map_or("a model, and none is".into(), |it| format!("the model `{}`, which is not", clip(it, MAX_NAME_CHARS)));
            let message = format!(
                "`{}` needs {model} granted to it in the project `{project}`. Only the gateway's operator can fix that, \
                 in the `models` setting.",
                skill.name
            );
            Failure::new(Code::SkillUnavailable, message).with("reason", "model_not_granted")
        })
    }

    /// The error that keeps a prompt skill from serving, because no project could get an answer from it.
    pub fn check(&self, skill: &Skill) -> Option<Diagnostic> {
        let name = skill.prompt()?.model.as_deref();
        let keys: Vec<_> = self.granted(name, skill).map(|model| (&model.settings.name, model.read_key())).collect();
        if keys.iter().any(|(_, key)| key.is_ok()) {
            return None;
        } else if let Some((name, Err(error))) = keys.first() {
            return Some(Diagnostic::error("model-key-missing", format!("the model `{name}` has no key: {error:#}")));
        }
        let names = || self.0.iter().map(|model| model.settings.name.as_str());
        let model = name.map_or("any model".into(), |name| format!("the model `{}`", clip(name, MAX_NAME_CHARS)));
        if names().any(|known| name.is_none_or(|name| name == known)) {
            let error = Diagnostic::error("model-not-granted", format!("this skill may not use {model}"));
            return Some(error.hint(format!("add {:?} to `skills` in its entry of `models`", skill.name)));
        }
        let hint = match name.and_then(|name| nearest(name, names(), 1).pop()) {
            Some(near) => format!("did you mean `{near}`?"),
            None => format!(
                "add to the gateway's configuration: models: [{{name: {:?}, provider: openai, url: URL, model: MODEL, \
                 skills: [{:?}]}}]",
                name.unwrap_or("small"),
                skill.name
            ),
        };
        Some(
            Diagnostic::error("unknown-model", format!("the gateway's configuration does not have {model}")).hint(hint),
        )
    }

    fn granted(&self, name: Option<&str>, skill: &Skill) -> impl Iterator<Item = &ConfiguredModel> {
        let fits = move |it: &config::Model| name.is_none_or(|name| name == it.name) && it.skills.matches(&skill.name);
        self.0.iter().map(Arc::as_ref).filter(move |model| fits(&model.settings))
    }
}

impl ConfiguredModel {
    fn new(settings: &config::Model) -> Result<Self> {
        let config::Model { name, api_key_env, api_key_file, .. } = settings;
        // The name stands in the labels of metrics, which are written as they are.
        ensure!(
            (1..=MAX_NAME_CHARS).contains(&name.chars().count())
                && name.chars().all(|c| c.is_alphanumeric() || "-_:./".contains(c)),
            "`name` takes up to {MAX_NAME_CHARS} letters, digits and any of - _ : . /"
        );
        ensure!(api_key_env.is_none() || api_key_file.is_none(), "it takes `api_key_env` or `api_key_file`, not both");
        // `/config` and diagnostics show this setting, so a key that was pasted there must not get as far as those.
        ensure!(
            api_key_env.iter().flat_map(|it| it.chars()).all(|c| c.is_ascii_alphanumeric() || c == '_'),
            "`api_key_env` takes the name of a variable, such as LLM_KEY, and not the key itself"
        );
        let client = ModelClient::new(ModelOptions {
            name: settings.model.clone(),
            api: match settings.provider {
                ModelProvider::Openai => ModelApi::Openai,
                ModelProvider::OpenaiResponses => ModelApi::OpenaiResponses,
                ModelProvider::Anthropic => ModelApi::Anthropic,
            },
            base_url: settings.url.as_ref().map(|url| url.expose().into()),
            effort: settings.effort.clone(),
            max_tokens: settings.max_tokens.map(u32::from),
        })?;
        Ok(Self {
            settings: settings.clone(),
            client,
            key: SecretValue::new(api_key_env.as_ref(), api_key_file.as_ref()),
            places: Semaphore::new(settings.concurrency.get().into()),
        })
    }

    pub(super) fn read_key(&self) -> Result<Option<String>> {
        let Some(key) = &self.key else { return Ok(None) };
        let key = key.read()?.trim().to_owned();
        ensure!(HeaderValue::from_str(&key).is_ok(), "it has a line break or another control character");
        Ok(Some(key))
    }
}
