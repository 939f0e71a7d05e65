//! The outcomes that several executors give for an attempt that they did not start.

use std::time::Duration;

use crate::{
    envelope::{Code, Failure, seconds_to_wait},
    executor::Outcome,
};

/// The skill's process could not be started. `cause` completes the sentence "The skill cannot start: ...".
pub fn unavailable(cause: &str) -> Outcome {
    Outcome::not_started(Failure::new(Code::SkillUnavailable, format!("The skill cannot start: {cause}.")))
}

/// The call lost its lease while it waited, so `Host::may_start` forbade the attempt.
pub fn lease_lost() -> Outcome {
    let message = "The gateway lost its database before the skill started, so nothing ran. Try again.";
    Outcome::not_started(Failure::new(Code::StoreUnavailable, message))
}

/// The skill is in a pause after failures. `reason` is a sentence that says which.
pub fn paused(reason: &str, retry_after: Duration) -> Outcome {
    let message = format!("{reason} Try again in {} s.", seconds_to_wait(retry_after));
    Outcome::not_started(Failure::new(Code::SkillUnavailable, message).retryable(true).with_retry_after(retry_after))
}

/// The skill's service has not got the call. The detail counts against its upstream's circuit breaker.
pub fn unreachable(message: impl Into<String>) -> Outcome {
    Outcome::not_started(Failure::new(Code::SkillUnavailable, message).retryable(true).with("unreachable", true))
}
