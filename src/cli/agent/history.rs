//! A conversation as its model is sent it, and the edits that keep it short.

use std::ops::Range;

use serde_json::{Value, json};

use crate::{
    envelope::Envelope,
    json::{JsonText, MAX_NESTING},
    model::{ModelApi, ModelReply, as_responses_tool},
    provider::BEFORE_FILE_LIST,
    result, schema,
    text::clip,
};

/// Once the model has acted on a result, it is shortened if it has more characters than this.
const MAX_OLD_RESULT_CHARS: usize = 500;
const OLD_IMAGE: &str = "This image is no longer shown. To see it again, call skillgate_read_file with its id.";
const REFUSED_IMAGE: &str = "This image is not shown after all, because this model takes none.";

pub struct History {
    /// The API in whose format the tools and the messages are.
    pub api: ModelApi,
    pub system: &'static str,
    pub tools: Vec<Value>,
    pub messages: Vec<Value>,
    /// The messages that answer the model's latest calls. Only these are ever edited.
    latest_results: Range<usize>,
}

impl History {
    pub fn new(api: ModelApi, system: &'static str, question: &str, tools: Vec<Value>) -> Self {
        Self { api, system, tools, messages: vec![api.question(question)], latest_results: 0..0 }
    }

    pub fn has_only_the_question(&self) -> bool {
        self.messages.len() == 1
    }

    /// Moves from Chat Completions to the Responses API. Both write the question alike, but nothing after it.
    pub fn switch_to_responses(&mut self) {
        self.api = ModelApi::OpenaiResponses;
        self.tools = self.tools.iter().map(as_responses_tool).collect();
    }

    /// Appends a reply and the results of its calls. The results before it are shortened, unless the reply's reasoning
    /// is bound to them. `earlier_answers` are the envelopes of all the calls before this reply.
    pub fn append<'a>(
        &mut self,
        reply: ModelReply,
        results: Vec<Value>,
        earlier_answers: impl DoubleEndedIterator<Item = &'a Envelope>,
    ) {
        if !reply.has_signed_reasoning() {
            let acted_on = &mut self.messages[self.latest_results.clone()];
            replace_images(acted_on, OLD_IMAGE);
            let contents = result_contents(acted_on, self.api).into_iter().rev();
            contents.zip(earlier_answers.rev()).for_each(|(content, answer)| shorten(content, answer));
        }
        self.messages.extend(reply.messages.into_iter().map(with_readable_arguments));
        self.latest_results = self.messages.len()..self.messages.len() + results.len();
        self.messages.extend(results);
    }

    /// Takes the images out of the latest results, and returns whether there were any.
    pub fn withdraw_latest_images(&mut self) -> bool {
        replace_images(&mut self.messages[self.latest_results.clone()], REFUSED_IMAGE)
    }
}

/// Makes the arguments of each call in a model's message a JSON object. OpenAI's APIs carry them as text, and llama.cpp's
/// server fails on a conversation in which that text is not JSON, such as after a reply that was cut off.
fn with_readable_arguments(mut message: Value) -> Value {
    let arguments = match message.get_mut("tool_calls") {
        Some(Value::Array(calls)) => calls.iter_mut().filter_map(|it| it.pointer_mut("/function/arguments")).collect(),
        _ => Vec::from_iter(message.get_mut("arguments")),
    };
    for arguments in arguments {
        let Value::String(text) = arguments else { continue };
        if !JsonText::read(text.as_bytes(), MAX_NESTING).is_ok_and(|json| json.view().is_object()) {
            // The model is shown what the gateway made of the text, or else no arguments beside the call's error.
            let decoded = schema::decode(JsonText::of(text), MAX_NESTING, &mut Vec::new());
            *text = decoded.map_or("{}".into(), |decoded| decoded.json().into());
        }
    }
    message
}

/// The keys under which the APIs put a result's or a message's content.
const CONTENT_KEYS: [&str; 3] = ["content", "output", "result"];

/// Puts a text in the place of each image, and returns whether there was any.
fn replace_images(blocks: &mut [Value], text: &str) -> bool {
    let mut has_replaced = false;
    for block in blocks {
        let text_type = match block["type"].as_str() {
            Some("image" | "image_url") => "text",
            Some("input_image") => "input_text",
            _ => {
                if let Some(Value::Array(content)) = content_of(block) {
                    has_replaced |= replace_images(content, text);
                }
                continue;
            }
        };
        *block = json!({"type": text_type, "text": text});
        has_replaced = true;
    }
    has_replaced
}

fn content_of(block: &mut Value) -> Option<&mut Value> {
    let key = CONTENT_KEYS.into_iter().find(|key| block.get(key).is_some())?;
    block.get_mut(key)
}

/// The content of each tool result in these messages: a text, or blocks of which the first is a text.
fn result_contents(messages: &mut [Value], api: ModelApi) -> Vec<&mut Value> {
    let (key, name) = match api {
        ModelApi::Openai => ("role", "tool"),
        ModelApi::OpenaiResponses => ("type", "function_call_output"),
        ModelApi::Anthropic => ("type", "tool_result"),
        ModelApi::GeminiInteractions => ("type", "function_result"),
    };
    let candidates: Vec<_> = if api == ModelApi::Anthropic {
        messages.iter_mut().filter_map(|message| message["content"].as_array_mut()).flatten().collect()
    } else {
        messages.iter_mut().collect()
    };
    candidates.into_iter().filter(|candidate| candidate[key] == name).filter_map(content_of).collect()
}

/// Shortens one result. A success becomes a digest, and an error is clipped. The list of the call's files stays.
fn shorten(content: &mut Value, answer: &Envelope) {
    let pointer = if content.is_array() { "/0/text" } else { "" };
    let Some(Value::String(whole)) = content.pointer_mut(pointer) else { return };
    let list_start = whole.rfind(BEFORE_FILE_LIST).filter(|_| !answer.files.is_empty());
    let (text, file_list) = whole.split_at(list_start.unwrap_or(whole.len()));
    if text.chars().nth(MAX_OLD_RESULT_CHARS).is_some() {
        let shortened = match answer.meta.invocation_id.as_deref().filter(|_| answer.success) {
            Some(id) => result::digest(answer.data.view(), id),
            None => clip(text, MAX_OLD_RESULT_CHARS).into(),
        };
        *whole = shortened + file_list;
    }
}
