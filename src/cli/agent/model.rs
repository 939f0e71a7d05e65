//! The model that a command asks: the flags that name it, and the patience with which it is asked.

use std::{num::NonZeroU32, time::Duration};

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};

use super::history::History;
use crate::{
    model::{ModelApi, ModelClient, ModelError, ModelOptions, ModelReply, Question},
    task::exponential_backoff,
};

const MAX_ATTEMPTS: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const MAX_PAUSE: Duration = Duration::from_mins(1);
/// A model may reason for minutes before it sends anything.
const TIMEOUT: Duration = Duration::from_mins(10);

#[derive(Args)]
pub struct EndpointFlags {
    /// The model's API. Its key is in OPENAI_API_KEY, ANTHROPIC_API_KEY or GEMINI_API_KEY. `openai` uses Chat
    /// Completions, or the Responses API at OpenAI's own address and for a model that requires it
    #[arg(long, value_enum, default_value = "openai")]
    provider: ModelApi,
    /// The address of the model's API [default: OPENAI_BASE_URL, ANTHROPIC_BASE_URL or GOOGLE_GEMINI_BASE_URL, or else
    /// the provider's own]
    #[arg(long, value_name = "URL")]
    base_url: Option<String>,
    /// How much the model reasons, in its provider's words, such as low, medium or high [default: the model's own]
    #[arg(long, value_name = "LEVEL")]
    effort: Option<String>,
    /// The most tokens in one reply, with its reasoning [default: 16000 for Anthropic, or else the model's own]
    #[arg(long, value_name = "N")]
    max_tokens: Option<NonZeroU32>,
}

pub struct ChatModel {
    pub name: String,
    key: Option<String>,
    client: ModelClient,
}

impl EndpointFlags {
    /// Builds the client for `spec`, which has the form `[PROVIDER:]NAME[@URL]`.
    pub fn model(&self, spec: &str) -> Result<ChatModel> {
        let prefixed = spec.split_once(':').and_then(|(api, rest)| Some((ModelApi::from_str(api, true).ok()?, rest)));
        let (api, rest) = prefixed.unwrap_or((self.provider, spec));
        let (name, own_url) =
            rest.find("@http").map_or((rest, None), |at| (&rest[..at], Some(rest[at + 1..].to_owned())));
        let [url_variable, key] =
            api.variables().map(|name| std::env::var(name).ok().filter(|it| !it.trim().is_empty()));
        let is_same_service = api.variables() == self.provider.variables();
        let base_url = own_url.or(self.base_url.clone().filter(|_| is_same_service)).or(url_variable);
        let (effort, max_tokens) = (self.effort.clone(), self.max_tokens.map(u32::from));
        let client = ModelClient::new(ModelOptions { name: name.into(), api, base_url, effort, max_tokens })?;
        Ok(ChatModel { name: name.into(), key: key.map(|key| key.trim().into()), client })
    }
}

impl ChatModel {
    /// The API in which a new conversation starts.
    pub fn api(&self) -> ModelApi {
        self.client.api()
    }

    /// Asks the model, and retries after a network error, an overload or a garbled answer. An error from here is the
    /// endpoint's fault, and must not be scored as the model's.
    pub async fn ask(&self, history: &mut History) -> Result<ModelReply> {
        let mut attempt = 1;
        loop {
            let History { api, system, messages, tools, .. } = &*history;
            let asking = self
                .client
                .ask(Question { api: *api, system, messages, tools, answer_format: None }, self.key.as_deref());
            let timed_out = |_| Err(ModelError::Broken("the request timed out".into()));
            match tokio::time::timeout(TIMEOUT, asking).await.unwrap_or_else(timed_out) {
                Ok(reply) => return Ok(reply),
                Err(_) if history.api != self.api() && history.has_only_the_question() => history.switch_to_responses(),
                Err(error) if error.is_transient() && attempt < MAX_ATTEMPTS => {
                    let pause = error.retry_after().unwrap_or_default().max(exponential_backoff(FIRST_PAUSE, attempt));
                    tokio::time::sleep(pause.min(MAX_PAUSE)).await;
                    attempt += 1;
                }
                Err(error) => {
                    let origin = self.client.url(history.api).origin().ascii_serialization();
                    return Err(error).context(format!("the endpoint of `{}` at {origin} failed", self.name));
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_openais_own_address_starts_with_the_responses_api() {
        let flags = EndpointFlags { provider: ModelApi::Openai, base_url: None, effort: None, max_tokens: None };
        for (spec, expected) in [
            ("m@https://api.openai.com/v1", "https://api.openai.com/v1/responses"),
            ("openai:m@https://eu.api.openai.com/v1/chat/completions", "https://eu.api.openai.com/v1/responses"),
            ("qwen3:8b@http://localhost/v1/", "http://localhost/v1/chat/completions"),
            ("openai-responses:m@http://localhost/v1?version=1", "http://localhost/v1/responses?version=1"),
            ("anthropic:m@http://localhost/v1", "http://localhost/v1/messages"),
            ("gemini-interactions:m@http://localhost", "http://localhost/v1/interactions"),
            ("gemini-interactions:m@http://localhost/v1beta", "http://localhost/v1beta/interactions"),
        ] {
            let model = flags.model(spec).unwrap();
            assert_eq!(model.client.url(model.api()).as_str(), expected);
        }
    }
}
