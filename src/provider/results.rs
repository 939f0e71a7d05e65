//! Writes envelopes as the tool results that a provider expects in its next request.

use std::borrow::Cow;

use serde_json::json;

use super::{Provider, ToolCall};
use crate::{
    envelope::Envelope,
    json::{JsonText, json_text},
    result,
};

/// The details of a failure that a model can act on. The failure's message already tells the rest.
const SHOWN_DETAILS: [&str; 7] =
    ["skill_code", "may_have_run", "invocation_id", "approval_id", "retry_after_ms", "first_result", "first_error"];

/// Writing a result as a message copies it up to this many times, with the escapes that it then needs.
const MESSAGE_COPIES: usize = 5;

impl Provider {
    /// The JSON that stands before and after a turn's results, which are separated by commas, in the list of messages.
    pub fn around_results(self) -> (&'static str, &'static str) {
        match self {
            Self::Openai | Self::OpenaiResponses | Self::Mcp => ("", ""),
            Self::Anthropic | Self::Bedrock => (r#"{"role":"user","content":["#, "]}"),
            Self::Gemini => (r#"{"role":"user","parts":["#, "]}"),
        }
    }

    /// How much memory `result` may take for this envelope.
    pub fn working_bytes(self, envelope: &Envelope) -> usize {
        let is_structured = self == Self::Mcp && envelope.meta.has_output_schema;
        if is_structured { envelope.size() * MESSAGE_COPIES } else { text_working_bytes(envelope) }
    }

    /// Writes the answer to one call of a turn. `error_status` says whether Bedrock's failed results get a `status`,
    /// which some of its models refuse.
    pub fn result(self, position: usize, call: &ToolCall, envelope: &Envelope, error_status: bool) -> JsonText {
        let id = call.id.clone().unwrap_or_else(|| JsonText::of(&format!("call_{position}")));
        let (shown, failed) = (|| shown_to_model(envelope), !envelope.success);
        let with_field_if = |object: JsonText, wanted: bool, key: &str, value: JsonText| {
            if wanted { object.with_field(key, Some(value.view())) } else { object }
        };
        match self {
            Self::Openai => {
                let message = json_text!({"role": "tool", "tool_call_id": id, "content": as_text(&shown())});
                // Ollama's SDK loses the ids, and pairs results with calls by name.
                with_field_if(message, call.id.is_none(), "tool_name", JsonText::of(&call.name))
            }
            Self::OpenaiResponses => {
                json_text!({"type": "function_call_output", "call_id": id, "output": as_text(&shown())})
            }
            Self::Anthropic => {
                let block = json_text!({"type": "tool_result", "tool_use_id": id, "content": as_text(&shown())});
                with_field_if(block, failed, "is_error", JsonText::of(&true))
            }
            Self::Gemini => {
                // Gemini takes a `$ref` key for a reference to media.
                let shown = shown();
                let shown = if has_ref(&shown) { JsonText::of(&as_text(&shown)) } else { shown };
                let response = if failed { shown } else { json_text!({"output": shown}) };
                let part = json_text!({"name": call.name, "response": response});
                json_text!({"functionResponse": with_field_if(part, call.id.is_some(), "id", id)})
            }
            Self::Bedrock => {
                let content = match shown() {
                    object if object.view().is_object() && !failed => json_text!({"json": object}),
                    other => json_text!({"text": as_text(&other)}),
                };
                let block = json_text!({"toolUseId": id, "content": [content]});
                let status = JsonText::of("error");
                json_text!({"toolResult": with_field_if(block, failed && error_status, "status", status)})
            }
            Self::Mcp => {
                let McpResult { others, structured } = mcp_result(envelope, false);
                let result = others.with_field("structuredContent", structured.as_ref().map(JsonText::view));
                if call.id.is_some() { json_text!({"jsonrpc": "2.0", "id": id, "result": result}) } else { result }
            }
        }
    }
}

/// How much memory it may take to write what the model gets of an envelope.
pub fn text_working_bytes(envelope: &Envelope) -> usize {
    let limit = envelope.meta.result_chars.filter(|_| envelope.success);
    envelope.size().min(limit.map_or(usize::MAX, |chars| chars.saturating_mul(char::MAX_LEN_UTF8))) * MESSAGE_COPIES
}

/// The result of MCP's `tools/call`.
pub struct McpResult {
    /// This is apart from the other fields, because it shares the envelope's bytes and may be very large.
    pub structured: Option<JsonText>,
    pub others: JsonText,
}

/// `any_json` says whether the client's protocol revision lets structured content be something other than an object.
pub fn mcp_result(envelope: &Envelope, any_json: bool) -> McpResult {
    let (shown, Envelope { data, meta, success, .. }) = (shown_to_model(envelope), envelope);
    let others = json_text!({
        "content": [json_text!({"type": "text", "text": as_text(&shown)})],
        "isError": !success,
        "_meta": json!({"skillgate/invocation-id": meta.invocation_id, "skillgate/replayed": meta.replayed}),
    });
    // Clients show structured content to models too. So it is left out when the model gets a digest, unless an output
    // schema demands it.
    let may_send_data = meta.has_output_schema || shown.shares_bytes_with(data);
    let has_structure = data.view().is_object() || any_json && !data.is_null();
    McpResult { structured: (*success && may_send_data && has_structure).then(|| data.clone()), others }
}

/// What the model gets: the data, its digest, or the error.
fn shown_to_model(envelope: &Envelope) -> JsonText {
    let Some(failure) = &envelope.error else {
        return result::digest_for_model(envelope).map_or_else(|| envelope.data.clone(), |it| JsonText::of(&it));
    };
    let mut error = json!({"code": failure.code, "message": failure.message, "retryable": failure.retryable});
    for (key, value) in SHOWN_DETAILS.iter().filter_map(|key| failure.details.get_key_value(*key)) {
        error[key] = value.clone();
    }
    json_text!({"error": error})
}

/// Writes a value as a result's text. A string stays as it is, unless it is blank: some providers refuse that, so it is
/// written as JSON like any other value.
fn as_text(shown: &JsonText) -> Cow<'_, str> {
    shown.view().as_text().filter(|text| !text.trim().is_empty()).unwrap_or(shown.json().into())
}

fn has_ref(value: &JsonText) -> bool {
    value.view().scalars().any(|scalar| scalar.is_key && scalar.value.json() == r#""$ref""#)
}
