//! Repeats of a write whose client sends no key.
//!
//! Such a client's retry looks exactly like a second call that is meant. Running it could pay twice, and replaying it
//! would report a write that did not happen, so it is an error that tells the model how to run the write again.

use serde_json::{Value, json};

use crate::{
    envelope::{Code, Failure},
    json::JsonText,
    result,
    skill::{Idempotency, Skill},
    store::Record,
};

pub const ARGUMENT: &str = "repeat_of";
/// The argument has this name for a skill that has a parameter `repeat_of` of its own.
const OTHER_ARGUMENT: &str = "skillgate_repeat_of";

/// The name of the argument that repeats a skill, if repeats of it are refused.
pub fn argument(skill: &Skill) -> Option<&'static str> {
    let is_guarded = skill.is_possible_write() && !matches!(skill.idempotency, Idempotency::By(_));
    is_guarded.then(|| if skill.parameters.declares(ARGUMENT) { OTHER_ARGUMENT } else { ARGUMENT })
}

/// Takes the argument out. A model that must fill every field sends null or an empty text, which names no call.
pub fn take_id(arguments: &mut JsonText, name: &str) -> Option<String> {
    arguments.take_field(name)?.view().as_text().map(|id| id.trim().to_owned()).filter(|id| !id.is_empty())
}

/// The name and the schema of that argument, for a tool's definition.
pub fn parameter(skill: &Skill) -> Option<(&'static str, Value)> {
    let description = "Leave empty, unless a repeated_call error gave you an id and a second run is really wanted";
    Some((argument(skill)?, json!({"type": "string", "description": description})))
}

/// The error for a repeat. `first` is the record of the same call, which has taken effect.
pub fn refusal(first: Record, argument: &str, result_chars: usize) -> Failure {
    let Record { id, skill, result: data, error, erased, .. } = first;
    let skill = skill.unwrap_or_default();
    let outcome = match error {
        Some(_) => "but then failed with `first_error`",
        None if erased => "and its result has since been erased",
        None => "with the result `first_result`",
    };
    let message = format!(
        "Not run again: the same call of `{skill}` has just taken effect, {outcome}. If this was a retry, use that \
         outcome and do not call it again. Only if it is meant to happen a second time, call it with the same \
         arguments and `{argument}` set to \"{id}\"."
    );
    let failure = Failure::new(Code::RepeatedCall, message).with("invocation_id", &*id);
    match error {
        Some(error) => failure.with("first_error", json!({"code": error.code, "message": error.message})),
        None if erased => failure.with("erased", true),
        None if result::chars_within(data.view(), result_chars).is_some() => {
            failure.with_json("first_result", data.view())
        }
        None => failure.with("first_result", result::digest(data.view(), &id)),
    }
}
