//! Sends one question to a model's endpoint, and learns from refusals what that model needs.
//!
//! It sets no time limit and tries nothing again that may have cost tokens. Both are for its callers to decide.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Result};
use bytesize::ByteSize;
use serde_json::Value;
use url::Url;

use super::{
    api::{ModelApi, ModelReply, ModelRequest},
    error::ModelError,
};
use crate::{
    client,
    json::exact::Exact,
    provider::{AnswerFormat, StopKind},
    task::off_async_threads,
    trust::Mask,
};

/// This is several times what the longest answers of today's models take, with their reasoning.
const MAX_REPLY: ByteSize = ByteSize::mib(4);
/// A shorter key is a placeholder such as `none`, which would match other text.
const MIN_MASKED_KEY_BYTES: usize = 8;

/// Which model to ask, and how.
#[derive(Clone, PartialEq)]
pub struct ModelOptions {
    /// The model's name at its endpoint.
    pub name: String,
    pub api: ModelApi,
    /// Without one, the provider's own address is used.
    pub base_url: Option<String>,
    pub effort: Option<String>,
    pub max_tokens: Option<u32>,
}

pub struct ModelClient {
    pub options: ModelOptions,
    http: reqwest::Client,
    /// Whether the Responses API takes the place of Chat Completions, where OpenAI's newer models take no tools.
    needs_responses: AtomicBool,
    /// Whether the model has refused to return encrypted reasoning, as one that does not reason may.
    refuses_encrypted_reasoning: AtomicBool,
}

/// A conversation so far, with its tools and messages in the format of `api`.
#[derive(Clone, Copy)]
pub struct Question<'a> {
    pub api: ModelApi,
    pub system: &'a str,
    pub messages: &'a [Value],
    pub tools: &'a [Value],
    pub answer_format: Option<&'a AnswerFormat>,
}

impl ModelClient {
    pub fn new(options: ModelOptions) -> Result<Self> {
        let url = options.api.url(options.base_url.as_deref()).filter(client::is_web_url).with_context(|| {
            format!("the address of `{}` is not a URL such as http://127.0.0.1:8081/v1", options.name)
        })?;
        Ok(Self {
            http: client::builder_for(&url).build()?,
            needs_responses: (options.api == ModelApi::Openai && is_openais_own(&url)).into(),
            refuses_encrypted_reasoning: false.into(),
            options,
        })
    }

    /// The API in which a new conversation starts. It changes when a model refuses its first question for being in
    /// Chat Completions, and that question must then be asked again.
    pub fn api(&self) -> ModelApi {
        if self.needs_responses.load(Relaxed) { ModelApi::OpenaiResponses } else { self.options.api }
    }

    pub fn url(&self, api: ModelApi) -> Url {
        api.url(self.options.base_url.as_deref()).expect("the address was checked at the start")
    }

    /// No API says what a model needs, and behind a proxy its name says nothing either. So this learns it from the
    /// refusal of a conversation's first request.
    pub async fn ask(&self, question: Question<'_>, key: Option<&str>) -> Result<ModelReply, ModelError> {
        let Question { api, system, messages, tools, answer_format } = question;
        loop {
            let body = api.body(&ModelRequest {
                model: &self.options.name,
                system,
                messages,
                tools,
                answer_format,
                effort: self.options.effort.as_deref(),
                max_tokens: self.options.max_tokens,
                wants_encrypted_reasoning: !self.refuses_encrypted_reasoning.load(Relaxed),
            });
            let asks_for_reasoning = body.get("include").is_some();
            let error = match self.send(api, body, key).await {
                Err(error) if messages.len() == 1 => error,
                sent => return sent,
            };
            if api == ModelApi::Openai && error.is_refusal_with("v1/responses") {
                self.needs_responses.store(true, Relaxed);
            } else if asks_for_reasoning && (error.is_refusal_with("encrypted") || error.is_refusal_with("include")) {
                self.refuses_encrypted_reasoning.store(true, Relaxed);
                continue;
            }
            return Err(error);
        }
    }

    async fn send(&self, api: ModelApi, body: Value, key: Option<&str>) -> Result<ModelReply, ModelError> {
        let request = self.http.post(self.url(api)).json(&body);
        drop(body);
        let request = match (api, key) {
            (ModelApi::Openai | ModelApi::OpenaiResponses, Some(key)) => request.bearer_auth(key),
            (ModelApi::GeminiInteractions, Some(key)) => request.header("x-goog-api-key", key),
            (ModelApi::Openai | ModelApi::OpenaiResponses | ModelApi::GeminiInteractions, None) => request,
            (ModelApi::Anthropic, key) => {
                request.header("anthropic-version", "2023-06-01").header("x-api-key", key.unwrap_or_default())
            }
        };
        let network_error = |error: reqwest::Error| match error.is_connect() || error.is_builder() {
            true => ModelError::Unreachable(client::root_cause(error)),
            false => ModelError::Broken(client::root_cause(error)),
        };
        let mut response = request.send().await.map_err(network_error)?;
        let (status, retry_after) = (response.status(), client::retry_after(response.headers(), chrono::Utc::now()));
        let mut bytes = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(network_error)? {
            if (bytes.len() + chunk.len()) as u64 > MAX_REPLY.as_u64() {
                return Err(ModelError::TooLarge(MAX_REPLY));
            }
            bytes.extend_from_slice(&chunk);
        }
        off_async_threads(bytes.len(), || {
            let body = || {
                let mut body = String::from_utf8_lossy(&bytes).into_owned();
                key_mask(key).text(&mut body);
                body
            };
            if !status.is_success() {
                return Err(ModelError::Status { status, retry_after, body: body() });
            }
            let reply = serde_json::from_slice(&bytes).ok().and_then(|Exact(response)| api.parse_reply(response));
            let mut reply = reply.ok_or_else(|| ModelError::Garbled { provider: api.provider(), body: body() })?;
            // In llama.cpp's Responses API, a reply that has run out of tokens is `completed` like any other.
            let used_and_allowed =
                reply.usage.zip(self.options.max_tokens).filter(|_| api == ModelApi::OpenaiResponses);
            if used_and_allowed.is_some_and(|(used, allowed)| used.output_tokens >= allowed.into()) {
                (reply.is_out_of_tokens, reply.stop) = (true, reply.stop.max(StopKind::CutOff));
            }
            Ok(reply)
        })
    }
}

/// Hides a model's key, which an endpoint may quote.
pub(super) fn key_mask(key: Option<&str>) -> Mask {
    Mask::new(key.filter(|key| key.len() >= MIN_MASKED_KEY_BYTES).map(String::from))
}

/// Whether this is OpenAI's own API, which also has regional hosts such as `eu.api.openai.com`.
fn is_openais_own(url: &Url) -> bool {
    url.domain().is_some_and(|host| host == "api.openai.com" || host.ends_with(".api.openai.com"))
}
