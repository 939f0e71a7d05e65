//! Tells from a status that is not a success whether the request took effect, and whether it may be sent again.

use chrono::Utc;
use reqwest::Response;

use crate::{
    client::retry_after,
    envelope::{Code, Failure},
    executor::Outcome,
    runtime::output::exception::status_leaves_doubt,
};

/// The outcome of a response whose status is not a success. `detail` ends the sentence that names the status.
pub fn outcome(response: &Response, detail: &str, is_possible_write: bool) -> Outcome {
    let status = response.status();
    let message = format!("The skill's service answered {status}{detail}");
    let mut failure = Failure::new(Code::SkillError, message).with("status", status.as_u16());
    if let Some(pause) = retry_after(response.headers(), Utc::now()) {
        failure = failure.with_retry_after(pause);
    }
    match (status.as_u16(), is_possible_write) {
        // The service turned the request away before handling it, so the same key may be used again.
        (408 | 425 | 429, true) => {
            Outcome::not_started(Failure { code: Code::SkillUnavailable, ..failure }.retryable(true))
        }
        (501 | 505, _) => Outcome::failed(failure),
        (status, true) if status_leaves_doubt(status) => Outcome::unknown(failure),
        (408 | 425 | 429 | 500.., false) => Outcome::failed(failure.retryable(true)),
        _ => Outcome::failed(failure),
    }
}
