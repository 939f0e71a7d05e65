//! The errors of a completion, in words for the model that called the skill. Each has a `reason` of its own.

use std::time::Duration;

use humantime::format_duration;
use reqwest::StatusCode;

use super::{ConfiguredModel, ModelError};
use crate::{
    envelope::{Code, Failure, seconds_to_wait},
    json::{JsonText, MAX_NESTING},
    text::clip,
};

const MAX_QUOTED_CHARS: usize = 300;
const FOR_THE_OPERATOR: &str = "Only the gateway's operator can fix that";

impl ConfiguredModel {
    /// `problem` completes a sentence that starts with the model.
    fn failure(&self, code: Code, reason: &str, problem: &str) -> Failure {
        let name = self.settings.name.as_str();
        Failure::new(code, format!("The model `{name}` {problem}")).with("reason", reason).with("model", name)
    }

    /// `is_own_limit` says that the model's `timeout` has run out, and not the call's.
    pub fn timed_out(&self, is_own_limit: bool) -> Failure {
        let problem = match is_own_limit {
            true => format!("did not answer within {}.", format_duration(self.settings.timeout)),
            false => "did not answer within the skill's `timeout`.".into(),
        };
        self.failure(Code::Timeout, "model_timeout", &problem)
    }

    pub fn busy(&self) -> Failure {
        let problem = "was not asked, because the call's time ran out behind other completions. Try again later.";
        self.failure(Code::Overloaded, "model_busy", problem).with_retry_after(Duration::from_secs(1))
    }

    pub(super) fn key_missing(&self) -> Failure {
        self.failure(Code::SkillUnavailable, "bad_key", &format!("has no key. {FOR_THE_OPERATOR}."))
    }

    pub(super) fn refused(&self, stop_reason: &str, text: &str) -> Failure {
        let said =
            if text.trim().is_empty() { ".".into() } else { format!(": {:?}.", clip(text.trim(), MAX_QUOTED_CHARS)) };
        let problem = format!("refused to answer{said} The same request would be refused again.");
        self.failure(Code::SkillError, "refused", &problem).with("stop_reason", clip(stop_reason, 64))
    }

    pub(super) fn stopped(&self, stop_reason: &str) -> Failure {
        let stop_reason = clip(stop_reason, 64);
        let problem = format!("was stopped by its server (`{stop_reason}`), so its answer was discarded.");
        self.failure(Code::InvalidOutput, "cut_off", &problem).with("stop_reason", stop_reason)
    }

    pub(super) fn cut_off(&self) -> Failure {
        let problem = "ran out of tokens, so its answer was cut off and discarded. Ask for less, or have the gateway's \
                       operator raise its `max_tokens`.";
        self.failure(Code::InvalidOutput, "cut_off", problem)
    }

    pub(super) fn empty_answer(&self) -> Failure {
        self.failure(Code::InvalidOutput, "invalid_answer", "gave an empty answer.")
    }

    /// `fault` says what is wrong with the second answer.
    pub(super) fn invalid_answer(&self, fault: Failure) -> Failure {
        let problem = format!("gave no answer that fits the schema, even when asked to repair it. {fault}");
        let mut failure = self.failure(Code::InvalidOutput, "invalid_answer", &problem);
        failure.details.extend(*fault.details);
        failure
    }

    pub(super) fn request_failed(&self, error: &ModelError) -> Failure {
        let unavailable = |reason, problem: &str| self.failure(Code::SkillUnavailable, reason, problem);
        let failure = match error {
            ModelError::Unreachable(cause) => {
                let problem = format!("cannot be reached ({cause}). Try again later.");
                unavailable("unreachable", &problem).retryable(true).with("unreachable", true)
            }
            ModelError::Broken(cause) => {
                let problem = format!("broke off its connection before it had answered ({cause}). Try again later.");
                unavailable("server_error", &problem).retryable(true)
            }
            ModelError::Garbled { provider, body } => {
                let problem = format!("sent something that is not a reply of {provider}'s API: {}", quote(body));
                unavailable("server_error", &problem).retryable(true)
            }
            ModelError::TooLarge(limit) => {
                self.failure(Code::InvalidOutput, "reply_too_large", &format!("sent a reply larger than {limit}."))
            }
            ModelError::Status { status, body, .. } if error.is_too_long() => {
                let problem = format!("cannot read a prompt this long. Give it less text. It said: {}", quote(body));
                self.failure(Code::TooLarge, "prompt_too_long", &problem).with("status", status.as_u16())
            }
            ModelError::Status { status, retry_after, body } => {
                self.turned_away(*status, *retry_after, body).with("status", status.as_u16())
            }
        };
        match error.retry_after().filter(|_| failure.retryable) {
            Some(pause) => failure.with_retry_after(pause),
            None => failure,
        }
    }

    /// What an endpoint says of a key or an account is not quoted, since it may hold a part of the key.
    fn turned_away(&self, status: StatusCode, retry_after: Option<Duration>, body: &str) -> Failure {
        let unavailable = |reason, problem: &str| self.failure(Code::SkillUnavailable, reason, problem);
        match status.as_u16() {
            401 | 403 => unavailable("bad_key", &format!("does not accept the gateway's key. {FOR_THE_OPERATOR}.")),
            code if code == 402 || code == 429 && body.contains("insufficient_quota") => {
                unavailable("no_credit", &format!("has no credit left on the gateway's account. {FOR_THE_OPERATOR}."))
            }
            429 => {
                let when = retry_after.map_or("later".into(), |pause| format!("in {} s", seconds_to_wait(pause)));
                self.failure(
                    Code::RateLimited,
                    "rate_limited",
                    &format!("is getting too many requests. Try again {when}."),
                )
            }
            400 if body.contains("content_filter") => self.refused("content_filter", ""),
            300..400 => unavailable("rejected", &format!("redirects its requests. {FOR_THE_OPERATOR}, in its `url`.")),
            408 | 500.. => {
                unavailable("server_error", &format!("failed with {status}: {}", quote(body))).retryable(true)
            }
            _ => unavailable("rejected", &format!("rejected the request with {status}: {}", quote(body))),
        }
    }
}

/// The message in an endpoint's error, or else the start of all that it sent.
fn quote(body: &str) -> String {
    let json = JsonText::read(body.as_bytes(), MAX_NESTING).unwrap_or_default();
    let (whole, error) = (json.view(), json.view().field("error"));
    let message = [error.field("message"), error, whole.field("message")].into_iter().find_map(|it| it.as_text());
    clip(message.as_deref().unwrap_or(body).trim(), MAX_QUOTED_CHARS).into()
}
