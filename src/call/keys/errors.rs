//! What a caller is told when its key is missing, or belongs to another call.

use serde_json::Value;

use crate::{
    envelope::{Code, Failure},
    store::Record,
};

pub fn required(skill: &str) -> Failure {
    let message = format!(
        "`{skill}` needs an idempotency key, so that a retry cannot run it twice. Send an `Idempotency-Key` header \
         with a new unique value, and the same value again when you retry."
    );
    Failure::new(Code::IdempotencyKeyRequired, message)
}

pub fn reused() -> Failure {
    let message = "This idempotency key was already used for another skill, other arguments or another user. \
                   Repeat the first request exactly to get its result, or use a new key for a new request.";
    Failure::new(Code::IdempotencyKeyReused, message)
}

pub fn business_conflict(names: &[String]) -> Failure {
    let names = names.join("` and `");
    let message = format!(
        "This was already called for the same `{names}` with other arguments, and does not run twice. Tell the user."
    );
    Failure::new(Code::IdempotencyKeyReused, message)
}

/// The key shows that the write was made, but its record or its fingerprint is gone, so there is nothing to replay.
pub fn spent() -> Failure {
    let message = "This has been done already, and does not run twice. Its result cannot be replayed. Tell the user.";
    Failure::new(Code::RepeatedCall, message)
}

/// What is replayed for a call that has ended and been erased. A success is an error too, because a client would take
/// a success with no data for the skill's answer.
pub fn erased(first: &Record, readable_id: &str) -> Failure {
    let (code, outcome) = match &first.error {
        None => (Code::RepeatedCall, "succeeded. Its result has".into()),
        Some(failure) => (failure.code, format!("ended in `{}`. The details have", first.status)),
    };
    let failure = Failure::erased(code, format!("This call has run already, and {outcome} since been erased."));
    let mut failure = failure.with("first_status", &*first.status);
    if first.in_doubt {
        return failure.in_doubt(readable_id);
    }
    failure.message += " It does not run twice. Tell the user.";
    failure
}

pub fn business_key_missing(names: &[String]) -> Failure {
    let message = format!("`{}` must be given, because it identifies this operation.", names.join("` or `"));
    Failure::new(Code::InvalidArguments, message).with("violations", Vec::<Value>::new()).with("missing", names)
}
