//! Recognizes that an upstream has refused a call's token with the status 401, and says what the caller can do then.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

use crate::{
    effect::Effect,
    envelope::{Code, Failure},
    executor::Outcome,
    skill::{Run, Skill},
    text::pattern,
};

/// Matches how HTTP libraries and people word a 401, but not an order with that number.
static SAYS_401: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"(?i)\b(status|code|http|error|answered|returned)\W{1,3}401\b|\b401\W+(client error|unauthori|message=)")
});

/// Whether the attempt ended in a 401.
pub fn is_reported_in(outcome: &Outcome, skill: &Skill) -> bool {
    let failure = outcome.failure().filter(|failure| failure.code == Code::SkillError && !failure.is_from_completion);
    let Some(failure) = failure else { return false };
    let is_401 = |value: Option<&Value>| value.is_some_and(|value| value == 401 || value == "401");
    if gateway_sends_request(skill) {
        // An MCP tool's own error may tell of a 401 too, which is then one from further upstream.
        return is_401(failure.details.get("status"));
    }
    is_401(failure.details.get("skill_code"))
        || is_401(failure.details.get("extra").and_then(|extra| extra.get("status")))
        || SAYS_401.is_match(&failure.message)
}

/// Frees the key of a write that the gateway has sent itself, as after a 429, because the service has turned that one
/// request away. Code may have sent others before it, so the effect that it stated stands.
///
/// `has_new_token` says that the gateway has dropped its token, so that a retry may succeed.
pub fn allow_retry_of_write(outcome: &mut Outcome, skill: &Skill, has_new_token: bool) {
    if gateway_sends_request(skill) && outcome.effect == Effect::NoEffect {
        outcome.effect = Effect::NotStarted;
    }
    if let (Err(failure), Effect::NotStarted | Effect::NoEffect, true) =
        (&mut outcome.result, outcome.effect, has_new_token)
    {
        let cause = failure.message.trim_end_matches('.');
        let message = format!("{cause}. The gateway's token was refused. A new call will get a fresh one.");
        *failure = Failure { message, retryable: true, ..failure.clone() };
    }
}

fn gateway_sends_request(skill: &Skill) -> bool {
    matches!(skill.run, Run::Http(_) | Run::OpenApi(_) | Run::Mcp(_))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_401_is_known_by_its_wording_and_not_by_its_number() {
        for message in [
            "HTTP Error 401: Unauthorized",
            "401 Client Error: Unauthorized for url: https://erp.example",
            "Client error '401 Unauthorized' for url 'https://erp.example'",
            "401, message='', url='https://erp.example'",
            "Request failed with status code 401",
            "curl: (22) The requested URL returned error: 401",
        ] {
            assert!(SAYS_401.is_match(message), "{message}");
        }
        for message in ["There is no order 401", "HTTP Error 404: No room 401", "status 4010"] {
            assert!(!SAYS_401.is_match(message), "{message}");
        }
    }
}
