//! Finds the calls in a model's output, as any SDK dumps it: with nulls for absent fields, and with keys in snake case
//! or camel case.

use serde_json::Value;
use strum::VariantArray;

use super::{
    Provider,
    stop::{self, StopKind},
};
use crate::{
    envelope::{Code, Failure},
    json::{JsonText, first_non_null, one_or_many},
    skill::tool_name,
};

/// One call in a model's output.
#[derive(Debug, Clone)]
pub struct ToolCall {
    pub id: Option<JsonText>,
    pub name: String,
    /// The arguments as they were sent: an object, JSON text, or null.
    pub arguments: JsonText,
    /// Why the call must not run, such as that the provider marked it incomplete or filtered its reply.
    pub refusal: Option<Failure>,
    pub group: Option<ToolGroup>,
    /// The provider's `caller` object, if the call was made by a program that the model wrote.
    pub program: Option<JsonText>,
}

/// The group of tools in which a call's name is meant.
#[derive(Debug, Clone)]
pub enum ToolGroup {
    /// A namespace of OpenAI's, in which an agent may put any tools.
    Namespace(String),
    /// A toolset of Anthropic's, such as `browser`, whose members Anthropic defines.
    Toolset(String),
}

impl ToolCall {
    /// The name of the skill that the call means. `exists` says whether the caller has a tool of a certain name.
    pub fn skill_name(&self, exists: impl Fn(&str) -> bool) -> String {
        let in_group = |group| tool_name(&format!("{group}:{}", self.name));
        match &self.group {
            // A member of a toolset is never the ordinary tool that has the same name.
            Some(ToolGroup::Toolset(toolset)) => in_group(toolset),
            // A listed name always means its own skill. An agent that makes a collection a namespace takes its prefix off.
            Some(ToolGroup::Namespace(namespace)) if !exists(&self.name) && exists(&in_group(namespace)) => {
                in_group(namespace)
            }
            Some(ToolGroup::Namespace(_)) | None => self.name.clone(),
        }
    }
}

const UNKNOWN_SHAPE: &str = "it is not a response, a message, a list of calls or a call";

impl Provider {
    /// Reads the calls from a whole response, a message, a list of calls or one call. There may be `most` of them.
    pub fn calls(self, output: &Value, most: usize) -> Result<Vec<ToolCall>, Failure> {
        let found = self.find_calls(output, most);
        // Another provider's message would pass for one with no calls, and the agent would never learn why.
        let other =
            || Self::VARIANTS.iter().find(|other| other.find_calls(output, 0).is_ok_and(|(_, count)| count > 0));
        let message = match found {
            Ok((_, count)) if count > most => {
                let message = format!("A turn may have {most} calls (`limits.turn_calls`); this one has {count}.");
                return Err(Failure::new(Code::TooLarge, message));
            }
            Ok((calls, 1..)) => return Ok(calls),
            found => match (other(), found) {
                (Some(other), _) => format!("The body is in the format of `{other}`. Post it with `provider={other}`."),
                (None, Ok((none, _))) => return Ok(none),
                (None, Err(problem)) => {
                    format!(
                        "The body is not a turn of `{self}`: {problem}. Post the model's output as the SDK gave it."
                    )
                }
            },
        };
        Err(Failure::invalid(message))
    }

    /// Reads up to `most` calls in this provider's format and counts them all, or says why the output is not a turn.
    fn find_calls(self, output: &Value, most: usize) -> Result<(Vec<ToolCall>, usize), &'static str> {
        let (mut node, mut stop_kind) = (output, StopKind::Finished);
        while node.is_object() && !self.is_call(node) {
            stop_kind = stop_kind.max(StopKind::of(self, node));
            let alternatives = first_non_null(node, &["choices", "candidates"]).as_array().map(Vec::as_slice);
            node = match (alternatives, first_non_null(node, self.wrapper_keys())) {
                (Some([only]), _) => only,
                (Some([]), _) => return Ok(Default::default()),
                (Some(_), _) => return Err("it has several choices, and only the chosen one's calls should run"),
                (None, inner) if inner.is_object() || inner.is_array() => inner,
                (None, _) if self.is_reply_with_no_calls(node) => return Ok(Default::default()),
                (None, _) => return Err(UNKNOWN_SHAPE),
            };
        }
        let mut items = one_or_many(node);
        if self == Self::GeminiInteractions {
            // An interaction that is fetched again also has its input, with calls that were answered long ago.
            let is_input = |step: &Value| step["type"] == "user_input" || step["type"] == "function_result";
            let (earlier, latest) = items.split_at(items.iter().rposition(is_input).map_or(0, |last| last + 1));
            let this_turn = earlier.rsplit(|step| step["type"] == "user_input").next().unwrap_or_default();
            let count = |kind: &str| this_turn.iter().filter(|step| step["type"] == kind).count();
            if count("function_call") > count("function_result") {
                return Err("only some of its calls have results, so post the others alone");
            }
            items = latest;
        }
        stop_kind = items.iter().map(StopKind::of_item).fold(stop_kind, StopKind::max);
        // Anthropic puts this block where one model refused and another took over.
        let fallback = items.iter().rposition(|item| item["type"] == "fallback");
        let (mut calls, mut count) = (Vec::new(), 0);
        for (position, item) in items.iter().enumerate() {
            if self.is_call(item) {
                count += 1;
                if count > most {
                    continue;
                }
                let mut call = self.read_call(item);
                // Arguments that were cut off can still be valid JSON.
                let is_cut =
                    stop_kind == StopKind::CutOff && position + 1 == items.len() && item["status"] != "completed"
                        || matches!(item["status"].as_str(), Some("incomplete" | "in_progress"));
                if let StopKind::Discarded(reason) = &stop_kind {
                    call.refusal = Some(stop::discarded(reason));
                } else if fallback.is_some_and(|fallback| position < fallback) {
                    call.refusal = Some(stop::discarded("refusal"));
                } else if is_cut {
                    call.refusal = Some(stop::truncated());
                }
                calls.push(call);
            } else if !self.is_other_content(item) {
                return Err(if item.get("role").is_some() {
                    "it is a conversation, not one reply"
                } else {
                    UNKNOWN_SHAPE
                });
            }
        }
        Ok((calls, count))
    }

    /// The keys that lead from a response towards its calls.
    fn wrapper_keys(self) -> &'static [&'static str] {
        match self {
            Self::Openai => &["tool_calls", "toolCalls", "message"],
            Self::OpenaiResponses => &["output"],
            Self::Anthropic => &["content"],
            Self::Gemini => &["parts", "content"],
            Self::GeminiInteractions => &["steps"],
            Self::Bedrock => &["content", "message", "output"],
            Self::Mcp => &[],
        }
    }

    fn is_call(self, item: &Value) -> bool {
        let is_bare =
            |arguments| item["name"].is_string() && item.get("type").is_none() && item.get(arguments).is_some();
        // OpenAI's Responses and Gemini's Interactions give their calls the same `type`.
        let has_gemini_id = || item["call_id"].is_null() && item["id"].is_string() && !item["arguments"].is_string();
        match self {
            Self::Openai => first_non_null(item, &["function", "custom"]).is_object(),
            Self::OpenaiResponses => item["type"] == "function_call" && !has_gemini_id(),
            Self::GeminiInteractions => item["type"] == "function_call" && item["call_id"].is_null(),
            Self::Anthropic => item["type"] == "tool_use",
            Self::Gemini => {
                first_non_null(item, &["functionCall", "function_call"]).is_object() && item.get("role").is_none()
                    || is_bare("args")
                    || is_only_a_name(item)
            }
            Self::Bedrock => {
                item["toolUse"].is_object() && item["toolUse"]["type"] != "server_tool_use"
                    || item["toolUseId"].is_string()
            }
            Self::Mcp => item["method"] == "tools/call" || is_bare("arguments") || is_only_a_name(item),
        }
    }

    /// Whether an item is something that may stand beside calls: text, reasoning or one of the provider's own tools.
    fn is_other_content(self, item: &Value) -> bool {
        let kind = item["type"].as_str();
        match self {
            Self::Openai | Self::Mcp => false,
            Self::OpenaiResponses => kind.is_some_and(|kind| kind != "function_call_output") && item["role"] != "user",
            Self::Anthropic | Self::GeminiInteractions => kind.is_some() && item.get("role").is_none(),
            Self::Gemini | Self::Bedrock => item.is_object() && item.get("role").is_none(),
        }
    }

    fn read_call(self, item: &Value) -> ToolCall {
        let inner = first_non_null(item, &["function", "custom", "functionCall", "function_call", "toolUse", "params"]);
        let inner = if inner.is_object() { inner } else { item };
        let id = match self {
            Self::OpenaiResponses => &item["call_id"],
            Self::Gemini => &inner["id"],
            Self::Bedrock => &inner["toolUseId"],
            Self::Openai | Self::Anthropic | Self::GeminiInteractions | Self::Mcp => &item["id"],
        };
        let name = inner["name"].as_str().unwrap_or_default();
        let nameless = || Failure::new(Code::UnknownSkill, "The call names no tool. Use one of the listed tools.");
        let text = |key: &str| item[key].as_str().filter(|text| !text.is_empty()).map(String::from);
        let group = match self {
            Self::OpenaiResponses => text("namespace").map(ToolGroup::Namespace),
            Self::Anthropic => text("toolset_name").map(ToolGroup::Toolset),
            Self::Openai | Self::Gemini | Self::GeminiInteractions | Self::Bedrock | Self::Mcp => None,
        };
        let is_from_program = matches!(self, Self::OpenaiResponses | Self::Anthropic)
            && item["caller"]["type"].as_str().is_some_and(|kind| kind != "direct");
        ToolCall {
            id: Some(id).filter(|id| !id.is_null() && *id != "").map(JsonText::of),
            name: name.into(),
            arguments: JsonText::of(first_non_null(inner, &["arguments", "input", "args"])),
            refusal: name.is_empty().then(nameless),
            group,
            program: is_from_program.then(|| JsonText::of(&item["caller"])),
        }
    }

    /// Whether a level of the output that has nothing below it is still a model's reply, such as a blocked one. Calls in
    /// OpenAI's older `function_call` form and Gemini's older `outputs` are not read, so neither may pass for a reply
    /// with no calls.
    fn is_reply_with_no_calls(self, node: &Value) -> bool {
        let is_blocked =
            !first_non_null(node, &["finishReason", "finish_reason", "promptFeedback", "prompt_feedback"]).is_null();
        let is_from_model = matches!(node["role"].as_str(), Some("assistant" | "model"));
        match self {
            Self::Mcp => false,
            Self::GeminiInteractions => node["status"].is_string() && node["outputs"].is_null(),
            Self::Openai | Self::OpenaiResponses | Self::Anthropic | Self::Gemini | Self::Bedrock => {
                (is_from_model || is_blocked) && !node["function_call"].is_object()
            }
        }
    }
}

/// Whether an item is a call with no arguments, in the formats where those may be absent.
fn is_only_a_name(item: &Value) -> bool {
    let mut keys = item.as_object().into_iter().flatten().map(|(key, _)| key.as_str());
    item["name"].is_string() && keys.all(|key| matches!(key, "name" | "id" | "_meta"))
}
