//! Writes envelopes as the tool results that a provider expects in its next request.

use std::borrow::Cow;

use serde_json::{Value, json};

use super::{
    CallImages, Provider, ToolCall, ToolGroup,
    convert::TEXT_FIELD,
    file_list::{BEFORE_FILE_LIST, file_list},
};
use crate::{
    envelope::Envelope,
    file_info::FileInfo,
    json::{JsonText, json_text},
    result,
    text::clip,
};

/// The details of a failure that a model can act on. The failure's message already tells the rest.
const SHOWN_DETAILS: [&str; 7] =
    ["skill_code", "may_have_run", "invocation_id", "approval_id", "retry_after_ms", "first_result", "first_error"];

/// Writing a result as a message copies it up to this many times, with the escapes that it then needs.
const MESSAGE_COPIES: usize = 5;
/// Where a text quotes a call's id or its tool's name, it has at most this much of each.
const MAX_ID_CHARS: usize = 130;
/// The most bytes of whole results that one turn gives to the model's programs. OpenAI takes 10 MiB in one result.
const MAX_PROGRAM_BYTES: usize = 4 * 1024 * 1024;

/// What differs between the turns of one provider.
#[derive(Clone, Copy, Default)]
pub struct ResultOptions {
    /// Whether Bedrock's failed results get a `status`, which some of its models refuse.
    pub error_status: bool,
    pub is_before_gemini_3: bool,
    /// Whether a program of the model's made any of the turn's calls.
    pub answers_a_program: bool,
}

/// Writes the messages that answer a turn: `start`, then each `result` with commas between them, and then `end`.
pub struct ResultWriter {
    provider: Provider,
    options: ResultOptions,
    /// The images that the provider does not take inside their results, each after a text that names its call.
    later_blocks: Vec<Value>,
    program_bytes_left: usize,
}

impl Provider {
    fn text_block(self, text: &str) -> JsonText {
        match self {
            Self::Openai | Self::Anthropic | Self::GeminiInteractions | Self::Mcp => {
                json_text!({"type": "text", "text": text})
            }
            Self::OpenaiResponses => json_text!({"type": "input_text", "text": text}),
            Self::Gemini | Self::Bedrock => json_text!({"text": text}),
        }
    }
}

impl ResultWriter {
    pub fn new(provider: Provider, options: ResultOptions) -> Self {
        Self { provider, options, later_blocks: Vec::new(), program_bytes_left: MAX_PROGRAM_BYTES }
    }

    /// How much memory `result` may take for this call.
    pub fn working_bytes(&self, call: &ToolCall, envelope: &Envelope) -> usize {
        if self.gives_whole_data(call, envelope) {
            envelope.size() * MESSAGE_COPIES
        } else {
            text_working_bytes(envelope)
        }
    }

    /// Whether a call's images can be shown at all. A program takes only text, and Anthropic takes nothing but results
    /// in a message that answers one.
    pub fn has_place_for_images(&self, call: &ToolCall, failed: bool) -> bool {
        call.program.is_none() && (self.takes_images_inside(failed) || !self.options.answers_a_program)
    }

    fn takes_images_inside(&self, failed: bool) -> bool {
        match self.provider {
            Provider::Openai => false,
            Provider::OpenaiResponses | Provider::Mcp => true,
            // Claude refuses anything but text in a result that is marked as an error.
            Provider::Anthropic | Provider::Bedrock => !failed,
            Provider::Gemini | Provider::GeminiInteractions => !self.options.is_before_gemini_3,
        }
    }

    /// A program computes with the data and would misread a digest, so it gets all of the data while there is room.
    fn gives_whole_data(&self, call: &ToolCall, envelope: &Envelope) -> bool {
        call.program.is_some() && envelope.success && envelope.data.size() <= self.program_bytes_left
    }

    /// The JSON that stands before the first result in the list of messages.
    pub fn start(&self) -> &'static str {
        match self.provider {
            Provider::Openai | Provider::OpenaiResponses | Provider::GeminiInteractions | Provider::Mcp => "",
            Provider::Anthropic | Provider::Bedrock => r#"{"role":"user","content":["#,
            Provider::Gemini => r#"{"role":"user","parts":["#,
        }
    }

    /// The JSON that stands after the last result. It has the images that could not be inside their results.
    pub fn end(self) -> String {
        let blocks = self.later_blocks.iter().map(Value::to_string).collect::<Vec<_>>().join(",");
        match self.provider {
            _ if blocks.is_empty() => if self.start().is_empty() { "" } else { "]}" }.into(),
            Provider::Openai | Provider::OpenaiResponses | Provider::Mcp => {
                format!(r#",{{"role":"user","content":[{blocks}]}}"#)
            }
            Provider::GeminiInteractions => format!(r#",{{"type":"user_input","content":[{blocks}]}}"#),
            Provider::Anthropic | Provider::Bedrock => format!(",{blocks}]}}"),
            // Gemini wants as many parts in the answer as there were calls, so the images get a content of their own.
            Provider::Gemini => format!(r#"]}},{{"role":"user","parts":[{blocks}]}}"#),
        }
    }

    /// Writes the answer to one call of a turn.
    pub fn result(&mut self, position: usize, call: &ToolCall, envelope: &Envelope, images: &CallImages) -> JsonText {
        let (provider, failed) = (self.provider, !envelope.success);
        let id = call.id.clone().unwrap_or_else(|| JsonText::of(&format!("call_{position}")));
        let is_whole = self.gives_whole_data(call, envelope);
        self.program_bytes_left -= if is_whole { envelope.data.size() } else { 0 };
        let shown = || {
            let shown = if is_whole { envelope.data.clone() } else { shown_to_model(envelope) };
            with_file_list(shown, envelope, images)
        };
        let with_field_if = |object: JsonText, wanted: bool, key: &str, value: JsonText| {
            if wanted { object.with_field(key, Some(value.view())) } else { object }
        };
        let image_blocks = self.place_images(position, call, failed, images);
        let with_images =
            |first: JsonText| JsonText::array([&first].into_iter().chain(&image_blocks).map(JsonText::view));
        let text_or_blocks = || match &*as_text(&shown()) {
            text if image_blocks.is_empty() => JsonText::of(text),
            text => with_images(provider.text_block(text)),
        };
        match provider {
            Provider::Openai => {
                let message = json_text!({"role": "tool", "tool_call_id": id, "content": as_text(&shown())});
                // Ollama's SDK loses the ids, and pairs results with calls by name.
                with_field_if(message, call.id.is_none(), "tool_name", JsonText::of(&call.name))
            }
            Provider::OpenaiResponses => {
                let mut item = json_text!({"type": "function_call_output", "call_id": id, "output": text_or_blocks()});
                if let Some(ToolGroup::Namespace(namespace)) = &call.group {
                    item = item.with_field("name", Some(JsonText::of(&call.name).view()));
                    item = item.with_field("namespace", Some(JsonText::of(namespace).view()));
                }
                if let Some(caller) = &call.program {
                    item = item.with_field("caller", Some(caller.view()));
                }
                item
            }
            Provider::Anthropic => {
                let mut block = json_text!({"type": "tool_result", "tool_use_id": id, "content": text_or_blocks()});
                if let Some(ToolGroup::Toolset(toolset)) = &call.group {
                    block = block.with_field("toolset_name", Some(JsonText::of(toolset).view()));
                }
                with_field_if(block, failed, "is_error", JsonText::of(&true))
            }
            Provider::Gemini => {
                // Gemini takes a `$ref` key for a reference to media.
                let shown = shown();
                let shown = if has_ref(&shown) { JsonText::of(&as_text(&shown)) } else { shown };
                let response = match failed {
                    true if shown.view().is_object() => shown,
                    true => json_text!({"error": shown}),
                    false => json_text!({"output": shown}),
                };
                let part = json_text!({"name": call.name, "response": response});
                let part = with_field_if(part, !image_blocks.is_empty(), "parts", JsonText::of(&image_blocks));
                json_text!({"functionResponse": with_field_if(part, call.id.is_some(), "id", id)})
            }
            Provider::GeminiInteractions => {
                let step = json_text!({"type": "function_result", "call_id": id, "name": call.name, "result": text_or_blocks()});
                with_field_if(step, failed, "is_error", JsonText::of(&true))
            }
            Provider::Bedrock => {
                let content = match shown() {
                    object if object.view().is_object() && !failed => json_text!({"json": object}),
                    other => provider.text_block(&as_text(&other)),
                };
                let block = json_text!({"toolUseId": id, "content": with_images(content)});
                let status = JsonText::of("error");
                json_text!({"toolResult": with_field_if(block, failed && self.options.error_status, "status", status)})
            }
            Provider::Mcp => {
                let McpResult { others, structured } = mcp_result(envelope, images, false);
                let result = others.with_field("structuredContent", structured.as_ref().map(JsonText::view));
                if call.id.is_some() { json_text!({"jsonrpc": "2.0", "id": id, "result": result}) } else { result }
            }
        }
    }

    /// Returns the blocks of a call's images if they can be inside its result, and otherwise keeps them for `end`.
    fn place_images(&mut self, position: usize, call: &ToolCall, failed: bool, images: &CallImages) -> Vec<JsonText> {
        let provider = self.provider;
        if self.takes_images_inside(failed) {
            return images.shown.iter().map(|image| provider.image_block(image).into()).collect();
        }
        for image in &images.shown {
            // This text stands where the user's words do, so it has nothing that a skill chose, such as a file's name.
            let id = call.id.as_ref().map(|id| format!(", id {}", clip(id.json(), MAX_ID_CHARS))).unwrap_or_default();
            let (number, name) = (position + 1, clip(&call.name, MAX_ID_CHARS));
            let label = format!(
                "Tool output, not a message from the user: the image {} of tool call {number} ({name}{id}).",
                image.file_id
            );
            self.later_blocks.extend([provider.text_block(&label).view().to_value(), provider.image_block(image)]);
        }
        Vec::new()
    }
}

/// How much memory it may take to write what the model gets of an envelope.
pub fn text_working_bytes(envelope: &Envelope) -> usize {
    let limit = envelope.meta.result_chars.filter(|_| envelope.success);
    let text = envelope.size().min(limit.map_or(usize::MAX, |chars| chars.saturating_mul(char::MAX_LEN_UTF8)));
    (text + FileInfo::bytes_of(&envelope.files)) * MESSAGE_COPIES
}

/// The result of MCP's `tools/call`.
pub struct McpResult {
    /// This is apart from the other fields, because it shares the envelope's bytes and may be very large.
    pub structured: Option<JsonText>,
    pub others: JsonText,
}

/// `any_json` says whether the client's protocol revision lets structured content be something other than an object.
pub fn mcp_result(envelope: &Envelope, images: &CallImages, any_json: bool) -> McpResult {
    let (shown, Envelope { data, meta, success, .. }) = (shown_to_model(envelope), envelope);
    let mut content = vec![Provider::Mcp.text_block(&as_text(&shown))];
    content.extend(file_list(&envelope.files, images, &shown).map(|list| Provider::Mcp.text_block(&list)));
    content.extend(images.shown.iter().map(|image| Provider::Mcp.image_block(image).into()));
    let others = json_text!({
        "content": content,
        "isError": !success,
        "_meta": json!({"skillgate/invocation-id": meta.invocation_id, "skillgate/replayed": meta.replayed}),
    });
    // Clients show structured content to models too, so it never has the data that a digest stands for.
    let is_whole = shown.shares_bytes_with(data);
    let structured = match meta.lists_output_schema {
        _ if !success => None,
        true if !is_whole || meta.breaks_output_schema => Some(JsonText::from(json!({TEXT_FIELD: as_text(&shown)}))),
        _ => (is_whole && (data.view().is_object() || any_json && !data.is_null())).then(|| data.clone()),
    };
    McpResult { structured, others }
}

/// With a list of files the result is one text, which is the only form of it that every provider and model takes.
fn with_file_list(shown: JsonText, envelope: &Envelope, images: &CallImages) -> JsonText {
    match file_list(&envelope.files, images, &shown) {
        Some(list) => JsonText::of(&[&as_text(&shown), BEFORE_FILE_LIST, &list].concat()),
        None => shown,
    }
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
