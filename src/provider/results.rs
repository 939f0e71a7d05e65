//! Writes envelopes as the tool results that a provider expects in its next request.

use serde_json::{Value, json};

use super::{Provider, ToolCall};
use crate::{envelope::Envelope, result};

/// The details of a failure that a model can act on. The failure's message already tells the rest.
const SHOWN_DETAILS: [&str; 7] =
    ["skill_code", "may_have_run", "invocation_id", "approval_id", "retry_after_ms", "first_result", "first_error"];

impl Provider {
    /// Writes the messages that answer a turn. `results` has one envelope per call. `error_status` says whether
    /// Bedrock's failed results get a `status`, which some of its models refuse.
    pub fn messages(self, calls: &[ToolCall], results: &[Envelope], error_status: bool) -> Vec<Value> {
        let each = |(position, (call, result))| self.result(position, call, result, error_status);
        let results: Vec<_> = calls.iter().zip(results).enumerate().map(each).collect();
        match self {
            _ if results.is_empty() => results,
            Self::Openai | Self::OpenaiResponses | Self::Mcp => results,
            Self::Anthropic | Self::Bedrock => vec![json!({"role": "user", "content": results})],
            Self::Gemini => vec![json!({"role": "user", "parts": results})],
        }
    }

    fn result(self, position: usize, call: &ToolCall, envelope: &Envelope, error_status: bool) -> Value {
        let id = call.id.clone().unwrap_or_else(|| format!("call_{position}").into());
        let (shown, failed) = (|| shown_to_model(envelope), !envelope.success);
        let with_field_if = |mut object: Value, wanted: bool, key: &str, value: Value| {
            if wanted {
                object[key] = value;
            }
            object
        };
        match self {
            Self::Openai => {
                let message = json!({"role": "tool", "tool_call_id": id, "content": as_text(&shown())});
                // Ollama's SDK loses the ids, and pairs results with calls by name.
                with_field_if(message, call.id.is_none(), "tool_name", call.name.as_str().into())
            }
            Self::OpenaiResponses => {
                json!({"type": "function_call_output", "call_id": id, "output": as_text(&shown())})
            }
            Self::Anthropic => {
                let block = json!({"type": "tool_result", "tool_use_id": id, "content": as_text(&shown())});
                with_field_if(block, failed, "is_error", true.into())
            }
            Self::Gemini => {
                // Gemini takes a `$ref` key for a reference to media.
                let shown = Some(shown()).map(|shown| if has_ref(&shown) { as_text(&shown).into() } else { shown });
                let response = if failed { json!(shown) } else { json!({"output": shown}) };
                let part = json!({"name": call.name, "response": response});
                json!({"functionResponse": with_field_if(part, call.id.is_some(), "id", id)})
            }
            Self::Bedrock => {
                let content = match shown() {
                    object @ Value::Object(_) if !failed => json!({"json": object}),
                    other => json!({"text": as_text(&other)}),
                };
                let block = json!({"toolUseId": id, "content": [content]});
                json!({"toolResult": with_field_if(block, failed && error_status, "status", "error".into())})
            }
            Self::Mcp if call.id.is_some() => {
                json!({"jsonrpc": "2.0", "id": id, "result": mcp_result(envelope, false)})
            }
            Self::Mcp => mcp_result(envelope, false),
        }
    }
}

/// Writes an envelope as the result of MCP's `tools/call`. `any_json` says whether the client's protocol revision lets
/// structured content be something other than an object.
pub fn mcp_result(envelope: &Envelope, any_json: bool) -> Value {
    let (shown, meta) = (shown_to_model(envelope), &envelope.meta);
    let mut result = json!({"content": [{"type": "text", "text": as_text(&shown)}], "isError": !envelope.success});
    // Clients show structured content to models too. So it is left out when the model gets a digest, unless an output
    // schema demands it.
    let may_send_data = meta.has_output_schema || shown == envelope.data;
    if envelope.success && may_send_data && (envelope.data.is_object() || any_json && !envelope.data.is_null()) {
        result["structuredContent"] = envelope.data.clone();
    }
    result["_meta"] = json!({"skillgate/invocation-id": meta.invocation_id, "skillgate/replayed": meta.replayed});
    result
}

/// What the model gets: the data, its digest, or the error.
fn shown_to_model(envelope: &Envelope) -> Value {
    let Some(failure) = &envelope.error else {
        return result::digest_for_model(envelope).map_or_else(|| envelope.data.clone(), Value::from);
    };
    let mut error = json!({"code": failure.code, "message": failure.message, "retryable": failure.retryable});
    for (key, value) in SHOWN_DETAILS.iter().filter_map(|key| failure.details.get_key_value(*key)) {
        error[key] = value.clone();
    }
    json!({"error": error})
}

/// Writes a value as a result's text. A string stays as it is, unless it is blank: some providers refuse that, so it is
/// written as JSON like any other value.
fn as_text(shown: &Value) -> String {
    shown.as_str().filter(|text| !text.trim().is_empty()).map_or_else(|| shown.to_string(), String::from)
}

fn has_ref(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(has_ref),
        Value::Object(fields) => fields.contains_key("$ref") || fields.values().any(has_ref),
        _ => false,
    }
}
