//! The models' APIs that Skillgate speaks: where each is, what a request looks like, and what its reply holds.

use clap::ValueEnum;
use serde_json::{Value, json};
use url::Url;

use crate::{
    client,
    json::first_non_null,
    provider::{AnswerFormat, Provider, StopKind},
    usage::Tokens,
};

/// Anthropic's API requires a limit on a reply's length. Thinking counts against it, so it must leave room for that.
const ANTHROPIC_MAX_TOKENS: u32 = 16_000;
const GEMINI_URL: &str = "https://generativelanguage.googleapis.com";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum ModelApi {
    Openai,
    OpenaiResponses,
    Anthropic,
    GeminiInteractions,
}

/// What one request asks of a model, in no API's format yet.
pub struct ModelRequest<'a> {
    pub model: &'a str,
    pub system: &'a str,
    pub messages: &'a [Value],
    pub tools: &'a [Value],
    pub answer_format: Option<&'a AnswerFormat>,
    pub effort: Option<&'a str>,
    pub max_tokens: Option<u32>,
    pub wants_encrypted_reasoning: bool,
}

pub struct ModelReply {
    /// The whole response as the endpoint sent it, which `/invoke` takes as a turn.
    pub response: Value,
    /// What to append to the conversation. It is all that the model wrote, unchanged, because providers refuse a call
    /// that comes back without its reasoning.
    pub messages: Vec<Value>,
    pub text: String,
    /// The input and output tokens together.
    pub tokens: u64,
    /// The same, apart. It is absent if the endpoint does not count them so.
    pub usage: Option<Tokens>,
    pub stop: StopKind,
    pub is_out_of_tokens: bool,
}

impl ModelApi {
    pub fn provider(self) -> Provider {
        match self {
            Self::Openai => Provider::Openai,
            Self::OpenaiResponses => Provider::OpenaiResponses,
            Self::Anthropic => Provider::Anthropic,
            Self::GeminiInteractions => Provider::GeminiInteractions,
        }
    }

    /// The environment variables of the address and of the key, as the provider's own SDK names them.
    pub fn variables(self) -> [&'static str; 2] {
        match self {
            Self::Openai | Self::OpenaiResponses => ["OPENAI_BASE_URL", "OPENAI_API_KEY"],
            Self::Anthropic => ["ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY"],
            Self::GeminiInteractions => ["GOOGLE_GEMINI_BASE_URL", "GEMINI_API_KEY"],
        }
    }

    /// The address to post to, under `base` or else the provider's own. `base` may end in the endpoint's path already.
    pub fn url(self, base: Option<&str>) -> Option<Url> {
        let (own_base, path, known_ends): (_, _, &[&str]) = match self {
            Self::Openai => ("https://api.openai.com/v1", "chat/completions", &[]),
            Self::OpenaiResponses => ("https://api.openai.com/v1", "responses", &["/chat/completions"]),
            Self::Anthropic => ("https://api.anthropic.com", "v1/messages", &["/v1"]),
            // Some of Gemini's models are only in its beta version, so an address that names it keeps it.
            Self::GeminiInteractions if base.is_some_and(|base| base.contains("/v1beta")) => {
                (GEMINI_URL, "interactions", &[])
            }
            Self::GeminiInteractions => (GEMINI_URL, "v1/interactions", &["/v1"]),
        };
        let mut base = Url::parse(base.unwrap_or(own_base).trim()).ok()?;
        let start = known_ends.iter().fold(base.path().trim_end_matches('/'), |path, end| path.trim_end_matches(end));
        let start = start.to_owned();
        base.set_path(&start);
        client::endpoint_url(base.as_str(), path)
    }

    pub fn question(self, text: &str) -> Value {
        match self {
            Self::Openai | Self::OpenaiResponses | Self::Anthropic => json!({"role": "user", "content": text}),
            Self::GeminiInteractions => json!({"type": "user_input", "content": [{"type": "text", "text": text}]}),
        }
    }

    /// Writes a request's body. It has no sampling parameter such as `temperature`, since reasoning models refuse
    /// those, and it asks the provider not to store the conversation.
    pub fn body(self, request: &ModelRequest) -> Value {
        let &ModelRequest { model, system, messages, tools, answer_format, effort, max_tokens, .. } = request;
        let system = Some(system).filter(|system| !system.is_empty());
        let named = |it: &AnswerFormat| json!({"name": "answer", "schema": it.schema, "strict": it.is_strict});
        let mut body = match self {
            Self::Openai => json!({
                "messages": Vec::from_iter(system.map(|it| json!({"role": "system", "content": it})).iter().chain(messages)),
                "response_format": answer_format.map(|it| json!({"type": "json_schema", "json_schema": named(it)})),
                "reasoning_effort": effort,
                "max_completion_tokens": max_tokens,
            }),
            Self::OpenaiResponses => json!({
                "instructions": system,
                "input": messages,
                "text": answer_format.map(named).map(|mut format| {
                    format["type"] = "json_schema".into();
                    json!({"format": format})
                }),
                "store": false,
                "include": request.wants_encrypted_reasoning.then_some(["reasoning.encrypted_content"]),
                "reasoning": effort.map(|effort| json!({"effort": effort})),
                "max_output_tokens": max_tokens,
            }),
            Self::Anthropic => json!({
                "system": system,
                "messages": messages,
                "output_config": without_nulls(json!({
                    "effort": effort,
                    "format": answer_format.map(|it| json!({"type": "json_schema", "schema": it.schema})),
                })),
                "max_tokens": max_tokens.unwrap_or(ANTHROPIC_MAX_TOKENS),
            }),
            Self::GeminiInteractions => json!({
                "system_instruction": system,
                "input": messages,
                "store": false,
                "generation_config": without_nulls(json!({"thinking_level": effort, "max_output_tokens": max_tokens})),
            }),
        };
        body["model"] = model.into();
        body["tools"] = json!(Some(tools).filter(|tools| !tools.is_empty()));
        without_nulls(body)
    }

    /// Returns `None` if the response is not a reply in this API's format, or reports a failure of the endpoint.
    pub fn parse_reply(self, response: Value) -> Option<ModelReply> {
        let messages = match self {
            Self::Openai => {
                let has_content =
                    |it: &&Value| ["role", "content", "tool_calls"].iter().any(|key| it.get(key).is_some());
                vec![response["choices"][0].get("message").filter(has_content)?.clone()]
            }
            Self::Anthropic => vec![json!({"role": "assistant", "content": response["content"].as_array()?})],
            Self::OpenaiResponses | Self::GeminiInteractions if response["status"] == "failed" => return None,
            Self::OpenaiResponses => response["output"].as_array()?.clone(),
            Self::GeminiInteractions if !response["status"].is_string() => return None,
            Self::GeminiInteractions => response["steps"].as_array().cloned().unwrap_or_default(),
        };
        let usage = self.usage(&response["usage"]);
        let tokens = usage.map(|it| it.total_tokens).or(response["usage"]["total_tokens"].as_u64()).unwrap_or(0);
        let levels = [&response, &response["choices"][0], &response["choices"][0]["message"]];
        let stops = levels.into_iter().map(|level| StopKind::of(self.provider(), level));
        let stop = stops.chain(messages.iter().map(StopKind::of_item)).fold(StopKind::Finished, Ord::max);
        let is_out_of_tokens = match self {
            Self::Openai => response["choices"][0]["finish_reason"] == "length",
            Self::OpenaiResponses => response["incomplete_details"]["reason"] == "max_output_tokens",
            Self::Anthropic => response["stop_reason"] == "max_tokens",
            Self::GeminiInteractions => response["status"] == "incomplete",
        };
        Some(ModelReply { text: spoken_text(&messages), response, messages, tokens, usage, stop, is_out_of_tokens })
    }

    /// No request has zero tokens, so a server that reports that has not counted them.
    fn usage(self, usage: &Value) -> Option<Tokens> {
        let sum = |names: &[&str]| names.iter().filter_map(|name| usage[name].as_u64()).fold(0, u64::saturating_add);
        let (input, output) = match self {
            Self::Openai => (sum(&["prompt_tokens"]), sum(&["completion_tokens"])),
            Self::OpenaiResponses => (sum(&["input_tokens"]), sum(&["output_tokens"])),
            Self::Anthropic => (
                sum(&["input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens"]),
                sum(&["output_tokens"]),
            ),
            Self::GeminiInteractions => return None,
        };
        // Some servers count the reasoning only in the total.
        let output = output.max(sum(&["total_tokens"]).saturating_sub(input));
        Some(Tokens::new(input, output)).filter(|tokens| tokens.total_tokens > 0)
    }
}

impl ModelReply {
    /// Whether the reply has reasoning that its provider has signed or encrypted. Claude's is bound to all that came
    /// before it, and a later request fails if any of that has changed. It also arrives through other APIs' proxies.
    pub fn has_signed_reasoning(&self) -> bool {
        self.messages.iter().any(has_signature)
    }
}

fn has_signature(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(has_signature),
        Value::Object(fields) => {
            first_non_null(value, &["signature", "thought_signature", "encrypted_content"]).is_string()
                || matches!(value["type"].as_str(), Some("redacted_thinking" | "reasoning.encrypted"))
                || fields.values().any(has_signature)
        }
        _ => false,
    }
}

/// What the model said to the user, without its reasoning. Some servers leave that at the start of the text, in tags.
fn spoken_text(messages: &[Value]) -> String {
    let mut text = String::new();
    for message in messages.iter().filter(|message| message["type"] != "reasoning") {
        let blocks = message["content"].as_array().into_iter().flatten();
        let parts = blocks.map(|block| first_non_null(block, &["text", "refusal"]));
        text.extend([&message["content"], &message["refusal"]].into_iter().chain(parts).filter_map(Value::as_str));
    }
    match text.trim_start().strip_prefix("<think>") {
        Some(rest) => rest.split_once("</think>").map_or("", |(_, said)| said.trim_start()).into(),
        None => text,
    }
}

/// Rewrites a tool of Chat Completions for the Responses API, which would make it strict unless it is told not to.
pub fn as_responses_tool(tool: &Value) -> Value {
    let mut flat = json!({"type": "function", "strict": false});
    for (key, value) in tool["function"].as_object().into_iter().flatten() {
        flat[key] = value.clone();
    }
    flat
}

/// Leaves out an object's null fields, since some servers refuse them. An object with no other fields becomes null.
fn without_nulls(mut object: Value) -> Value {
    let Value::Object(fields) = &mut object else { return object };
    fields.retain(|_, value| !value.is_null());
    if fields.is_empty() { Value::Null } else { object }
}
