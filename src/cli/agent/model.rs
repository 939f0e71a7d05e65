//! The client of a chat model behind an OpenAI-compatible or an Anthropic endpoint.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use clap::{Args, ValueEnum};
use reqwest::{StatusCode, header::RETRY_AFTER};
use serde_json::{Value, json};
use url::Url;

use crate::{
    client,
    json::exact::Exact,
    task::exponential_backoff,
    text::{MASK, clip},
};

const MAX_ATTEMPTS: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const MAX_PAUSE: Duration = Duration::from_mins(1);
const TIMEOUT: Duration = Duration::from_mins(5);
/// The limit on the length of a reply. It is sent only to Anthropic's API, which requires one.
const MAX_TOKENS: u32 = 4096;

#[derive(Clone, Copy, PartialEq, ValueEnum, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum ModelApi {
    Openai,
    Anthropic,
}

#[derive(Args)]
pub struct EndpointFlags {
    /// The model's API. Its key is in OPENAI_API_KEY or ANTHROPIC_API_KEY
    #[arg(long, value_enum, default_value = "openai")]
    provider: ModelApi,
    /// Where that is [default: OPENAI_BASE_URL or ANTHROPIC_BASE_URL, or else the provider's own]
    #[arg(long, value_name = "URL")]
    base_url: Option<String>,
}

pub struct ChatModel {
    pub name: String,
    pub api: ModelApi,
    url: Url,
    key: Option<String>,
    client: reqwest::Client,
}

pub struct ModelReply {
    /// The whole response as the endpoint sent it, which `/invoke` takes as a turn.
    pub response: Value,
    /// The assistant's message, to be appended to the conversation.
    pub message: Value,
    pub text: String,
    /// The input and output tokens together.
    pub tokens: u64,
}

/// Why one request to the endpoint failed.
enum AttemptError {
    /// Another attempt may succeed. `retry_after` is zero unless the endpoint asked for a pause.
    Transient { error: anyhow::Error, retry_after: Duration },
    /// The endpoint refused the request, and would refuse it again.
    Permanent(anyhow::Error),
}

impl EndpointFlags {
    /// Builds the client for `spec`, which has the form `[PROVIDER:]NAME[@URL]`.
    pub fn model(&self, spec: &str) -> Result<ChatModel> {
        let prefixed = spec.split_once(':').and_then(|(api, rest)| Some((ModelApi::from_str(api, true).ok()?, rest)));
        let (api, rest) = prefixed.unwrap_or((self.provider, spec));
        let (name, own_url) =
            rest.find("@http").map_or((rest, None), |at| (&rest[..at], Some(rest[at + 1..].to_owned())));
        let variable =
            |what| std::env::var(format!("{api}_{what}").to_uppercase()).ok().filter(|it| !it.trim().is_empty());
        let base = own_url.or(self.base_url.clone().filter(|_| api == self.provider)).or(variable("base_url"));
        let url = match api {
            ModelApi::Openai => {
                client::endpoint_url(base.as_deref().unwrap_or("https://api.openai.com/v1"), "chat/completions")
            }
            ModelApi::Anthropic => {
                let base = base.as_deref().unwrap_or("https://api.anthropic.com").trim_end_matches('/');
                client::endpoint_url(base.trim_end_matches("/v1"), "v1/messages")
            }
        };
        let url =
            url.with_context(|| format!("the address of `{name}` is not a URL such as http://127.0.0.1:8081/v1"))?;
        let client = client::builder_for(&url).timeout(TIMEOUT).build()?;
        Ok(ChatModel { name: name.into(), api, url, key: variable("api_key").map(|key| key.trim().into()), client })
    }
}

impl ChatModel {
    /// Asks the model, and retries after a network error, an overload or a garbled answer. An error from here is the
    /// endpoint's fault, and must not be scored as the model's.
    pub async fn ask(&self, system: &str, messages: &[Value], tools: &Value) -> Result<ModelReply> {
        let mut body = match self.api {
            ModelApi::Openai => {
                json!({"messages": ([&[json!({"role": "system", "content": system})], messages].concat())})
            }
            ModelApi::Anthropic => json!({"system": system, "messages": messages, "max_tokens": MAX_TOKENS}),
        };
        body["model"] = self.name.as_str().into();
        if tools.as_array().is_some_and(|tools| !tools.is_empty()) {
            body["tools"] = tools.clone();
        }
        let mut attempt = 1;
        loop {
            match self.send(&body).await {
                Ok(reply) => return Ok(reply),
                Err(AttemptError::Transient { retry_after, .. }) if attempt < MAX_ATTEMPTS => {
                    tokio::time::sleep(retry_after.max(exponential_backoff(FIRST_PAUSE, attempt)).min(MAX_PAUSE)).await;
                }
                Err(AttemptError::Transient { error, .. } | AttemptError::Permanent(error)) => {
                    let origin = self.url.origin().ascii_serialization();
                    return Err(error.context(format!("the endpoint of `{}` at {origin} failed", self.name)));
                }
            }
            attempt += 1;
        }
    }

    async fn send(&self, body: &Value) -> Result<ModelReply, AttemptError> {
        let request = self.client.post(self.url.clone()).json(body);
        let request = match (self.api, &self.key) {
            (ModelApi::Openai, Some(key)) => request.bearer_auth(key),
            (ModelApi::Openai, None) => request,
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
                AttemptError::Permanent(error)
            });
        }
        let reply = serde_json::from_str(&text).ok().and_then(|Exact(response)| self.parse_reply(response));
        reply.ok_or_else(|| AttemptError::Transient {
            error: anyhow!("its answer is not a message of {}: {}", self.api, excerpt()),
            retry_after,
        })
    }

    /// Returns `None` if the response is not a message in the format of the model's API.
    fn parse_reply(&self, response: Value) -> Option<ModelReply> {
        let message = match self.api {
            ModelApi::Openai => response["choices"][0]
                .get("message")
                .filter(|message| ["role", "content", "tool_calls"].iter().any(|key| message.get(key).is_some()))?
                .clone(),
            ModelApi::Anthropic => json!({"role": "assistant", "content": response["content"].as_array()?}),
        };
        let blocks = message["content"].as_array().into_iter().flatten().filter_map(|block| block["text"].as_str());
        let text = message["content"].as_str().into_iter().chain(blocks).collect();
        let counts = ["prompt_tokens", "completion_tokens", "input_tokens", "output_tokens"];
        let counts = if self.api == ModelApi::Openai { &counts[..2] } else { &counts[2..] };
        let tokens = counts.iter().filter_map(|count| response["usage"][count].as_u64()).fold(0, u64::saturating_add);
        Some(ModelReply { response, message, text, tokens })
    }
}
