//! The writes that a parent's descendants have run, and what they make of the parent's own outcome.

use serde::Serialize;
use serde_json::json;

use crate::{
    effect::Effect,
    envelope::{Code, Failure},
    executor::Outcome,
    result,
};

/// A possible write that has run. A failed parent lists these in its error's `writes`.
#[derive(Clone, Serialize)]
pub struct ChildWrite {
    pub skill: String,
    pub invocation_id: String,
    pub status: &'static str,
    #[serde(skip)]
    pub effect: Effect,
}

/// A parent's effect includes its children's. So a parent that fails says which writes were made, and a parent with a
/// write in doubt is in doubt itself.
pub fn include_in(outcome: Outcome, writes: &[ChildWrite], skill: &str, invocation_id: &str) -> Outcome {
    let doubted = writes.iter().find(|write| write.effect == Effect::Unknown);
    let mut failure = match (&outcome.result, doubted) {
        (Err(failure), _) if !writes.is_empty() => failure.clone(),
        // Code may ignore a failed call, and its caller must still learn of the doubt.
        (Ok(_), Some(write)) => {
            Failure::new(Code::OutcomeUnknown, format!("Its call of `{}` was interrupted.", write.skill))
        }
        _ => return outcome,
    };
    let made: Vec<_> = writes.iter().filter(|write| write.effect == Effect::TookEffect).map(|it| &*it.skill).collect();
    let effect = match outcome.effect {
        _ if doubted.is_some() => Effect::Unknown,
        effect @ (Effect::Unknown | Effect::TookEffect) => effect,
        _ if made.is_empty() => Effect::NoEffect,
        _ => Effect::TookEffect,
    };
    if !made.is_empty() {
        warn_against_repeating(&mut failure, made, skill);
    }
    // Any other code would tell the caller that nothing has run.
    failure.code = match (effect, failure.code) {
        (Effect::Unknown, code @ (Code::Timeout | Code::SkillCrashed)) => code,
        (Effect::Unknown, _) => Code::OutcomeUnknown,
        (_, Code::InvalidOutput) => Code::InvalidOutput,
        _ => Code::SkillError,
    };
    failure = failure.with("writes", json!(writes));
    if effect == Effect::Unknown {
        failure = failure.with("invocation_id", invocation_id);
    }
    Outcome { result: Err(failure), effect, ..outcome }
}

/// `made` has the skill of each write that took effect.
fn warn_against_repeating(failure: &mut Failure, mut made: Vec<&str>, parent: &str) {
    for advice in [" Correct it and call again.", " Correct them and call again."] {
        failure.message = failure.message.replace(advice, "");
    }
    let count = result::count(made.len(), "write");
    made.dedup();
    failure.message += &format!(
        " Already done, and not undone: {count}, by `{}`. Do not call `{parent}` again, which would repeat that. Tell the \
         user what was done and what was not.",
        made.join("`, `"),
    );
    failure.details.shift_remove("retry_after_ms");
    failure.retryable = false;
}
