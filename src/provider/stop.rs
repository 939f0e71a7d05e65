//! What a reply's stop reason means for its calls.

use serde_json::Value;

use super::Provider;
use crate::{
    envelope::{Code, Failure},
    json::first_non_null,
    text::{clip, is_in},
};

/// The stop reasons of a reply that ended normally, in lower case, including those of servers that imitate a provider.
/// Providers keep adding reasons to discard a reply, so any reason that is neither here nor in `CUT_OFF` counts as one.
const FINISHED: &str = "stop tool_calls tool_call function_call tool_use end_turn stop_sequence pause_turn compaction \
    completed requires_action complete eos eos_token finish_reason_unspecified null none";
/// The stop reasons of a reply that ran out of tokens or time.
const CUT_OFF: &str = "length model_length max_tokens model_context_window_exceeded incomplete max_output_tokens \
    max_messages steered reasoning_deadline_exceeded continuation requires_continuation";

/// How a reply ended. The variants are ordered from the mildest to the gravest, so `max` picks the one that counts.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum StopKind {
    Finished,
    /// The last call may be incomplete.
    CutOff,
    /// No call may run. The text is the provider's stop reason.
    Discarded(String),
}

impl StopKind {
    /// Reads the stop reason at one level of the output: the response, its choice or its message.
    pub fn of(provider: Provider, node: &Value) -> Self {
        if has_refusal(node) {
            return Self::Discarded("refusal".into());
        }
        let reason = match provider {
            Provider::OpenaiResponses => {
                let details = first_non_null(node, &["incomplete_details", "incompleteDetails"]);
                details.get("reason").filter(|reason| !reason.is_null()).unwrap_or(&node["status"])
            }
            Provider::GeminiInteractions => &node["status"],
            Provider::Openai | Provider::Anthropic | Provider::Gemini | Provider::Bedrock | Provider::Mcp => {
                first_non_null(node, &["finish_reason", "finishReason", "stop_reason", "stopReason", "done_reason"])
            }
        };
        match reason {
            Value::String(reason) => Self::from_reason(reason),
            // Protocol buffers can dump an enum as its number.
            Value::Number(number) if provider == Provider::Gemini => match number.as_u64() {
                Some(0 | 1) => Self::Finished,
                Some(2) => Self::CutOff,
                _ => Self::Discarded(number.to_string()),
            },
            _ => Self::Finished,
        }
    }

    /// Reads what one item beside the calls says of the whole reply: a message in which OpenAI's model refuses, or a
    /// step in which Gemini's output failed.
    pub fn of_item(item: &Value) -> Self {
        if item["type"] == "message" && item["content"].as_array().into_iter().flatten().any(has_refusal) {
            Self::Discarded("refusal".into())
        } else if item["type"] == "model_output" && item["error"].is_object() {
            Self::Discarded("error".into())
        } else {
            Self::Finished
        }
    }

    fn from_reason(reason: &str) -> Self {
        match reason.to_lowercase().as_str() {
            word if word.is_empty() || is_in(FINISHED, word) => Self::Finished,
            word if is_in(CUT_OFF, word) => Self::CutOff,
            _ => Self::Discarded(reason.into()),
        }
    }
}

/// OpenAI reports a model's own refusal in the message, under an ordinary stop reason.
fn has_refusal(node: &Value) -> bool {
    node["refusal"].as_str().is_some_and(|text| !text.is_empty())
}

/// The refusal of a call that the reply did not finish writing.
pub fn truncated() -> Failure {
    let message = "The reply was cut off before this call was complete, so its arguments may be truncated and nothing \
                   ran. Call it again, and split long arguments over several calls.";
    Failure::new(Code::InvalidArguments, message)
}

/// The refusal of a call whose reply the provider stopped for `reason`.
pub fn discarded(reason: &str) -> Failure {
    let reason = clip(reason, 64);
    let message = format!(
        "Not run, because the provider stopped the reply that made this call (`{reason}`), and the calls of such a \
         reply must be discarded. Tell the user that it was not done."
    );
    Failure::new(Code::Skipped, message).retryable(false).with("stop_reason", reason)
}
