//! Providers' formats, as pure functions: tool lists out, turns in, tool results out.

use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use crate::envelope::{Envelope, Failure};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Deserialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Provider {
    #[default]
    Openai,
    OpenaiResponses,
    Anthropic,
    Gemini,
    Bedrock,
    Mcp,
}

/// One call in a model's output.
#[derive(Debug, Clone)]
pub struct ToolCall {
    pub id: Option<Value>,
    pub name: String,
    /// As sent: an object, JSON text, or null.
    pub arguments: Value,
    /// Set when the call must not run, as when the provider marks it incomplete.
    pub refusal: Option<Failure>,
}

impl Provider {
    /// The calls in a whole response, a message, a list of calls or one call.
    pub fn calls(self, output: Value) -> Result<Vec<ToolCall>, Failure> {
        todo!()
    }

    /// The messages that answer `calls`, which only need their ids and names. `results` has one envelope per call.
    pub fn messages(self, calls: &[ToolCall], results: &[Envelope]) -> Vec<Value> {
        todo!()
    }
}
