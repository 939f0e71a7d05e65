//! Turns a skill's answer into an outcome. The answer is plain data, an envelope of the skill's own, or an exception.

pub mod exception;
pub mod traceback;

use serde_json::{Map, Value};

use crate::{
    config::Limits,
    envelope::{Code, Failure},
    executor::Outcome,
    json, text,
};

const MAX_MESSAGE_CHARS: usize = 4000;

/// Applies the conventions by which a skill reports success or failure.
pub fn interpret(value: Value) -> Outcome {
    let Value::Object(mut fields) = value else { return Outcome::success(value) };
    let succeeded = if let Some(&Value::Bool(success)) = fields.get("success") {
        fields.shift_remove("success");
        success
    } else if let Some(success) = status_envelope(&fields) {
        fields.shift_remove("status");
        success
    } else {
        return Outcome::success(fields.into());
    };
    if !succeeded {
        return reported_failure(fields);
    }
    if fields.get("error") == Some(&Value::Null) {
        fields.shift_remove("error");
    }
    match fields.shift_remove("data") {
        Some(data) => Outcome::success_with_extra(data, (!fields.is_empty()).then_some(fields)),
        None => Outcome::success(fields.into()),
    }
}

/// Whether a `{"status": ...}` envelope reports success, or `None` if the object is not such an envelope. An order or a
/// job has a `status` too, so any other key makes the object plain data.
fn status_envelope(fields: &Map<String, Value>) -> Option<bool> {
    let success = match fields.get("status")?.as_str()? {
        "success" => true,
        "error" => false,
        _ => return None,
    };
    fields
        .keys()
        .all(|key| matches!(key.as_str(), "status" | "code" | "data" | "error" | "may_have_run"))
        .then_some(success)
}

/// Reads the remaining fields of an envelope in which the skill reports a failure.
fn reported_failure(mut fields: Map<String, Value>) -> Outcome {
    fields.retain(|_, value| !value.is_null());
    // `error` may be an object that holds the message, the code and flags such as `retryable`.
    if let Some(Value::Object(error)) = fields.get_mut("error")
        && error.get("message").is_some_and(Value::is_string)
    {
        let error = std::mem::take(error);
        fields.shift_remove("error");
        fields.extend(error.into_iter().filter(|(_, value)| !value.is_null()));
    }
    let reason = ["error", "message", "msg"].into_iter().find_map(|key| match fields.shift_remove(key)? {
        Value::String(text) => (!text.trim().is_empty()).then_some(text),
        Value::Bool(_) => None,
        other => Some(other.to_string()),
    });
    let message = reason.as_deref().unwrap_or("The skill reported a failure and gave no reason.");
    let mut failure = Failure::new(Code::SkillError, text::clip(message, MAX_MESSAGE_CHARS))
        .retryable(fields.shift_remove("retryable") == Some(Value::Bool(true)));
    if let Some(code) = fields.shift_remove("code") {
        // A nested call's envelope, passed on as it is, has the other skill's code.
        let nested = fields.get("details").and_then(|details| details.get("skill_code"));
        let code = nested.filter(|_| code == "skill_error").cloned().unwrap_or(code);
        failure = failure.with("skill_code", code);
    }
    if let Some(data) = fields.shift_remove("data") {
        failure = failure.with("data", data);
    }
    let may_have_run = fields.shift_remove("may_have_run") == Some(Value::Bool(true));
    // The other fields go under `extra`, so that a skill cannot set a detail that the gateway acts on, such as
    // `retry_after_ms`.
    failed(if fields.is_empty() { failure } else { failure.with("extra", fields) }, may_have_run)
}

/// The outcome of a skill's own failure. With `may_have_run` its effect is unknown: the call path then puts a possible
/// write in doubt, and answers a read with the failure as it is.
pub fn failed(failure: Failure, may_have_run: bool) -> Outcome {
    if may_have_run { Outcome::unknown(failure) } else { Outcome::failed(failure) }
}

/// Reads a result that must be JSON.
pub fn parse(bytes: &[u8], limits: &Limits) -> Outcome {
    if bytes.len() as u64 > limits.result.as_u64() {
        return Outcome::unusable(too_large(limits));
    }
    match json::parse(bytes, limits.nesting) {
        Ok(value) => interpret(value),
        Err(error) => Outcome::unusable(unusable(error)),
    }
}

/// The failure of a skill that ran, but whose result is not acceptable JSON.
pub fn unusable(reason: impl std::fmt::Display) -> Failure {
    let message = format!("The skill ran, but its result cannot be used: {reason}. The skill's author must fix this.");
    Failure::new(Code::InvalidOutput, message)
}

pub fn too_large(limits: &Limits) -> Failure {
    let message = format!(
        "The skill ran, but its result is larger than {} (the `limits.result` setting). Ask for less at a time.",
        limits.result
    );
    Failure::new(Code::InvalidOutput, message)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::effect::Effect;

    fn check(returned: Value, expected: Value) {
        let actual = match interpret(returned) {
            Outcome { result: Ok(output), .. } => json!({"data": output.data, "extra": output.extra}),
            Outcome { result: Err(failure), effect: Effect::Unknown, .. } => {
                json!({"unknown": [failure.message, failure.details]})
            }
            Outcome { result: Err(failure), .. } => json!([failure.message, failure.retryable, failure.details]),
        };
        assert_eq!(actual, expected);
    }

    #[test]
    fn values_that_only_resemble_envelopes_are_data() {
        for value in [json!([1]), json!({"success": 3}), json!({"status": "error", "job": 7}), json!({"status": "ok"})]
        {
            check(value.clone(), json!({"data": value, "extra": null}));
        }
    }

    #[test]
    fn successes_are_unwrapped() {
        check(json!({"success": true, "n": 1}), json!({"data": {"n": 1}, "extra": null}));
        check(json!({"success": true, "data": 1, "page": 2}), json!({"data": 1, "extra": {"page": 2}}));
        check(json!({"status": "success", "data": 1, "error": null}), json!({"data": 1, "extra": null}));
    }

    #[test]
    fn failures_keep_their_text_code_and_flag() {
        check(json!({"status": "error", "code": 404, "error": "gone"}), json!(["gone", false, {"skill_code": 404}]));
        check(
            json!({"success": false, "error": {"message": "busy", "code": "B", "retryable": true}}),
            json!(["busy", true, {"skill_code": "B"}]),
        );
        let details = json!({"skill_code": "unknown_sku"});
        check(
            json!({"success": false, "error": {"message": "no", "code": "skill_error", "details": details}}),
            json!(["no", false, {"skill_code": "unknown_sku", "extra": {"details": details}}]),
        );
    }

    #[test]
    fn a_failure_that_may_have_run_has_an_unknown_effect() {
        check(json!({"success": false, "message": "no", "may_have_run": true}), json!({"unknown": ["no", {}]}));
        check(
            json!({"success": false, "error": {"message": "no", "may_have_run": true}}),
            json!({"unknown": ["no", {}]}),
        );
        check(json!({"success": false, "message": "no", "may_have_run": false}), json!(["no", false, {}]));
    }
}
