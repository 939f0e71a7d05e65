//! Repeats of a write whose client sends no key.
//!
//! Such a client's retry looks exactly like a second call that is meant. Running it could pay twice, and replaying it
//! would report a write that did not happen, so it is an error that tells the model how to run the write again.

use serde_json::{Map, Value, json};

use super::{CallPath, Invocation};
use crate::{
    envelope::{Code, Failure},
    result,
    skill::{Idempotency, Skill},
    store::Record,
};

pub const ARGUMENT: &str = "repeat_of";
/// For a skill that has a `repeat_of` of its own.
const OTHER_ARGUMENT: &str = "skillgate_repeat_of";

/// The name of the argument that repeats a skill, if repeats of it are refused.
pub fn argument(skill: &Skill) -> Option<&'static str> {
    let is_guarded = skill.is_possible_write() && !matches!(skill.idempotency, Idempotency::By(_));
    is_guarded.then(|| if skill.parameters.declares(ARGUMENT) { OTHER_ARGUMENT } else { ARGUMENT })
}

/// Takes the argument out. A model that must fill every field sends null or an empty text, which names no call.
pub fn take_id(arguments: &mut Map<String, Value>, name: &str) -> Option<String> {
    arguments.shift_remove(name)?.as_str().map(|id| id.trim().to_owned()).filter(|id| !id.is_empty())
}

impl CallPath {
    /// The name and the schema of the argument that a tool lists for clients that send no key.
    pub fn repeat_parameter(&self, tool: &str) -> Option<(&'static str, Value)> {
        let name = argument(self.look_up(&self.parts.loader.catalog(), tool, &mut Vec::new()).skill?)?;
        let description = "Leave empty, unless a repeated_call error gave you an id and a second run is really wanted";
        Some((name, json!({"type": "string", "description": description})))
    }
}

/// `first` is the record of the same call, which has taken effect.
pub fn refusal(invocation: &Invocation, first: Record, argument: &str) -> Failure {
    let Record { id, skill, result: data, error, .. } = first;
    let skill = skill.unwrap_or_default();
    let outcome = if error.is_some() { "but then failed with `first_error`" } else { "with the result `first_result`" };
    let message = format!(
        "Not run again: the same call of `{skill}` has just taken effect, {outcome}. If this was a retry, use that \
         outcome and do not call it again. Only if it is meant to happen a second time, call it with the same \
         arguments and `{argument}` set to \"{id}\"."
    );
    let failure = Failure::new(Code::RepeatedCall, message).with("invocation_id", &*id);
    let fits = |limit| result::chars_within(&data, limit).is_some();
    match error {
        Some(error) => failure.with("first_error", json!({"code": error.code, "message": error.message})),
        None if invocation.result_chars.is_none_or(fits) => failure.with("first_result", data),
        None => failure.with("first_result", result::digest(&data, &id)),
    }
}
