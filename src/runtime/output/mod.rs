//! Turns a skill's answer into an outcome. The answer is plain data, an envelope of the skill's own, or an exception.

pub mod exception;
pub mod traceback;

use crate::{
    config::Limits,
    envelope::{Code, Failure},
    executor::Outcome,
    json::{JsonKind, JsonText, JsonView},
    task::off_async_threads,
    text,
};

const MAX_MESSAGE_CHARS: usize = 4000;

/// Applies the conventions by which a skill reports success or failure.
pub fn interpret(value: JsonText) -> Outcome {
    let fields = value.view();
    let (flag, succeeded) = match (fields.field("success").as_bool(), status_envelope(fields)) {
        (Some(success), _) => ("success", success),
        (None, Some(success)) => ("status", success),
        (None, None) => return Outcome::success(value),
    };
    if !succeeded {
        return reported_failure(fields, flag);
    }
    let others = fields.entries().filter(|(key, field)| key != flag && !(key == "error" && field.is_null()));
    let others = JsonText::object(others.filter(|(key, _)| key != "data"));
    match fields.get("data") {
        // The data is copied, since a slice would keep a second copy of the other fields alive.
        Some(data) => Outcome::success_with_extra(data.into(), (others.json() != "{}").then_some(others)),
        None => Outcome::success(others),
    }
}

/// Whether a `{"status": ...}` envelope reports success, or `None` if the object is not such an envelope. An order or a
/// job has a `status` too, so any other key makes the object plain data.
fn status_envelope(fields: JsonView) -> Option<bool> {
    let is_envelope = |key: &str| matches!(key, "status" | "code" | "data" | "error" | "may_have_run");
    match &*fields.entries().all(|(key, _)| is_envelope(&key)).then(|| fields.field("status").as_text())?? {
        "success" => Some(true),
        "error" => Some(false),
        _ => None,
    }
}

/// Reads an envelope in which the skill reports a failure with the field `flag`.
fn reported_failure(envelope: JsonView, flag: &str) -> Outcome {
    let given = |object| JsonView::entries(object).filter(|(_, value)| !value.is_null());
    let own = given(envelope).filter(|(key, _)| key != flag);
    // `error` may be an object that holds the message, the code and flags such as `retryable`.
    let error = Some(envelope.field("error")).filter(|error| error.field("message").kind() == JsonKind::String);
    let own = own.filter(|(key, _)| error.is_none() || key != "error");
    let fields = JsonText::merged_object(own.chain(error.into_iter().flat_map(given)));
    let fields = fields.view();

    let mut used = vec!["retryable", "code", "data", "may_have_run"];
    let reason = ["error", "message", "msg"].into_iter().inspect(|key| used.push(key)).find_map(|key| {
        let reason = fields.get(key).filter(|reason| reason.kind() != JsonKind::Boolean)?;
        Some(reason.as_text().unwrap_or(reason.json().into())).filter(|text| !text.trim().is_empty())
    });
    let message = reason.as_deref().unwrap_or("The skill reported a failure and gave no reason.");
    let is_set = |key| fields.field(key).as_bool() == Some(true);
    let mut failure =
        Failure::new(Code::SkillError, text::clip(message, MAX_MESSAGE_CHARS)).retryable(is_set("retryable"));
    if let Some(code) = fields.get("code") {
        // A nested call's envelope, passed on as it is, has the other skill's code.
        let nested = fields.field("details").get("skill_code").filter(|_| code.json() == r#""skill_error""#);
        failure = failure.with_json("skill_code", nested.unwrap_or(code));
    }
    if let Some(data) = fields.get("data") {
        failure = failure.with_json("data", data);
    }
    // The other fields go under `extra`, so that a skill cannot set a detail that the gateway acts on, such as
    // `retry_after_ms`.
    let extra = JsonText::object(fields.entries().filter(|(key, _)| !used.contains(&&**key)));
    failed(
        if extra.json() == "{}" { failure } else { failure.with_json("extra", extra.view()) },
        is_set("may_have_run"),
    )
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
    off_async_threads(bytes.len(), || match JsonText::read(bytes, limits.nesting) {
        Ok(value) => interpret(value),
        Err(error) => Outcome::unusable(unusable(error)),
    })
}

/// Plain output as a JSON string. Control characters take six bytes each there, so its size is checked again.
pub fn text(text: &str, limits: &Limits) -> Result<JsonText, Failure> {
    let escapes = text.bytes().filter(|byte| byte.is_ascii_control() && !byte.is_ascii_whitespace()).count();
    let fits = (text.len() + escapes * r"\u0000".len()) as u64 <= limits.result.as_u64().saturating_mul(2);
    fits.then(|| JsonText::of(text)).ok_or_else(|| too_large(limits))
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
    use serde_json::{Value, json};

    use super::*;
    use crate::effect::Effect;

    fn check(returned: Value, expected: Value) {
        let actual = match interpret(returned.into()) {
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
