//! The client of a chat model: finds its endpoint, sends requests, and tries again where that can help.

use std::{
    num::NonZeroU32,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use clap::{Args, ValueEnum};
use reqwest::{StatusCode, header::RETRY_AFTER};
use serde_json::Value;
use url::Url;

use super::{
    api::{ModelApi, ModelReply, ModelRequest},
    history::History,
};
use crate::{
    client,
    json::exact::Exact,
    task::exponential_backoff,
    text::{MASK, clip},
};

const MAX_ATTEMPTS: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const MAX_PAUSE: Duration = Duration::from_mins(1);
/// A model may reason for minutes before it sends anything.
const TIMEOUT: Duration = Duration::from_mins(10);

#[derive(Args)]
pub struct EndpointFlags {
    /// The model's API. Its key is in OPENAI_API_KEY, ANTHROPIC_API_KEY or GEMINI_API_KEY. `openai` is Chat
    /// Completions, but Responses at OpenAI's own address and for a model that asks for it
    #[arg(long, value_enum, default_value = "openai")]
    provider: ModelApi,
    /// Where that is [default: OPENAI_BASE_URL, ANTHROPIC_BASE_URL or GOOGLE_GEMINI_BASE_URL, or else the provider's
    /// own]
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
    chosen_api: ModelApi,
    base_url: Option<String>,
    key: Option<String>,
    effort: Option<String>,
    max_tokens: Option<u32>,
    client: reqwest::Client,
    /// Whether the Responses API takes the place of Chat Completions, where OpenAI's newer models take no tools.
    needs_responses: AtomicBool,
    /// Whether the model has refused to return encrypted reasoning, as one that does not reason may.
    refuses_encrypted_reasoning: AtomicBool,
}

/// Why one request to the endpoint failed.
enum AttemptError {
    /// Another attempt may succeed. `retry_after` is zero unless the endpoint asked for a pause.
    Transient { error: anyhow::Error, retry_after: Duration },
    /// The endpoint refused the request, and would refuse it again. `body` is its whole answer.
    Permanent { error: anyhow::Error, body: String },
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
        let url = api.url(base_url.as_deref());
        let url =
            url.with_context(|| format!("the address of `{name}` is not a URL such as http://127.0.0.1:8081/v1"))?;
        Ok(ChatModel {
            name: name.into(),
            chosen_api: api,
            base_url,
            key: key.map(|key| key.trim().into()),
            effort: self.effort.clone(),
            max_tokens: self.max_tokens.map(u32::from),
            client: client::builder_for(&url).timeout(TIMEOUT).build()?,
            needs_responses: (api == ModelApi::Openai && is_openais_own(&url)).into(),
            refuses_encrypted_reasoning: false.into(),
        })
    }
}

/// Whether this is OpenAI's own API, which also has regional hosts such as `eu.api.openai.com`.
fn is_openais_own(url: &Url) -> bool {
    url.domain().is_some_and(|host| host == "api.openai.com" || host.ends_with(".api.openai.com"))
}

impl ChatModel {
    /// The API in which a new conversation starts.
    pub fn api(&self) -> ModelApi {
        if self.needs_responses.load(Relaxed) { ModelApi::OpenaiResponses } else { self.chosen_api }
    }

    /// Asks the model, and retries after a network error, an overload or a garbled answer. An error from here is the
    /// endpoint's fault, and must not be scored as the model's.
    pub async fn ask(&self, history: &mut History) -> Result<ModelReply> {
        let mut attempt = 1;
        loop {
            let url = history.api.url(self.base_url.as_deref()).expect("the address was checked at the start");
            let body = history.api.body(&ModelRequest {
                model: &self.name,
                system: history.system,
                messages: &history.messages,
                tools: &history.tools,
                effort: self.effort.as_deref(),
                max_tokens: self.max_tokens,
                wants_encrypted_reasoning: !self.refuses_encrypted_reasoning.load(Relaxed),
            });
            match self.send(history.api, &url, &body).await {
                Ok(reply) => return Ok(reply),
                Err(AttemptError::Permanent { body: refusal, .. }) if self.adapt(history, &body, &refusal) => {}
                Err(AttemptError::Transient { retry_after, .. }) if attempt < MAX_ATTEMPTS => {
                    tokio::time::sleep(retry_after.max(exponential_backoff(FIRST_PAUSE, attempt)).min(MAX_PAUSE)).await;
                    attempt += 1;
                }
                Err(AttemptError::Transient { error, .. } | AttemptError::Permanent { error, .. }) => {
                    let origin = url.origin().ascii_serialization();
                    return Err(error.context(format!("the endpoint of `{}` at {origin} failed", self.name)));
                }
            }
        }
    }

    /// Learns from the refusal of a conversation's first request, and returns whether the next will differ. No API
    /// says what a model needs, and behind a proxy its name says nothing either.
    fn adapt(&self, history: &mut History, sent: &Value, refusal: &str) -> bool {
        let mentions = |words: &str| history.has_only_the_question() && refusal.to_lowercase().contains(words);
        if history.api == ModelApi::Openai && mentions("v1/responses") {
            self.needs_responses.store(true, Relaxed);
            history.switch_to_responses();
        } else if sent.get("include").is_some() && (mentions("encrypted") || mentions("include")) {
            self.refuses_encrypted_reasoning.store(true, Relaxed);
        } else {
            return false;
        }
        true
    }

    async fn send(&self, api: ModelApi, url: &Url, body: &Value) -> Result<ModelReply, AttemptError> {
        let request = self.client.post(url.clone()).json(body);
        let request = match (api, &self.key) {
            (ModelApi::Openai | ModelApi::OpenaiResponses, Some(key)) => request.bearer_auth(key),
            (ModelApi::GeminiInteractions, Some(key)) => request.header("x-goog-api-key", key),
            (ModelApi::Openai | ModelApi::OpenaiResponses | ModelApi::GeminiInteractions, None) => request,
            (ModelApi::Anthropic, key) => request
                .header("anthropic-version", "2023-06-01")
                .header("x-api-key", key.as_deref().unwrap_or_default()),
        };
        let network_error = |error: reqwest::Error| AttemptError::Transient {
            error: error.without_url().into(),
            retry_after: Duration::ZERO,
        };
        let response = request.send().await.map_err(network_error)?;
        let seconds = response.headers().get(RETRY_AFTER).and_then(|it| it.to_str().ok()?.parse().ok());
        let (status, retry_after) =
            (response.status(), seconds.and_then(|it| Duration::try_from_secs_f64(it).ok()).unwrap_or_default());
        let text = response.text().await.map_err(network_error)?;
        // An endpoint may quote the key in its error. A very short key is not masked, since it could match other text.
        let excerpt = || {
            let key = self.key.as_ref().filter(|key| key.len() > 7);
            clip(&key.map_or_else(|| text.clone(), |key| text.replace(key, MASK)), 300).into_owned()
        };
        if !status.is_success() {
            let is_transient = status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS;
            let error = anyhow!("it answered {status}: {}", excerpt());
            return Err(if is_transient {
                AttemptError::Transient { error, retry_after }
            } else {
                AttemptError::Permanent { error, body: text }
            });
        }
        let reply = serde_json::from_str(&text).ok().and_then(|Exact(response)| api.parse_reply(response));
        reply.ok_or_else(|| AttemptError::Transient {
            error: anyhow!("its answer is not a message of {}: {}", api.provider(), excerpt()),
            retry_after,
        })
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
            assert_eq!(model.api().url(model.base_url.as_deref()).unwrap().as_str(), expected);
        }
    }
}
