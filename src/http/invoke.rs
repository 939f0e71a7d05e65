//! `/invoke`: one call, or a turn.

use std::{sync::Arc, time::Duration};

use axum::{
    Json,
    body::Body,
    extract::State,
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::{IntoParams, ToSchema};

use super::{
    GatewayState,
    request::{self, Query},
};
use crate::{
    call::{Call, DryRunMode, Origin},
    envelope::{Code, Envelope, Failure},
    gateway::Gateway,
    provider::{Provider, ToolCall},
    text::clip,
    trust::Caller,
};

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Options {
    /// Makes the body a turn: the model's output in this provider's format.
    provider: Option<Provider>,
    /// For Bedrock: `false` leaves `status` out of failed results, since some models refuse it.
    error_status: Option<bool>,
    /// `writes` only validates the possible writes, and runs the reads.
    dry_run: Option<DryRun>,
}

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum DryRun {
    Writes,
}

/// One call. With `provider`, the body is the model's output instead.
#[derive(Default, ToSchema)]
#[schema(as = Call, examples(json!({"skill": "date_utils", "arguments": {"operation": "weekday", "date": "2024-02-29"}})))]
pub struct Fields {
    /// A skill's name or tool name. `name@1.2.0` asserts the live version.
    skill: String,
    #[schema(value_type = Option<Object>)]
    arguments: Value,
    /// Used when there is no `Idempotency-Key` header.
    idempotency_key: Option<String>,
    /// Bounds the whole call. A possible write that has started runs on, and the answer is `in_progress`.
    timeout_ms: Option<u64>,
    /// Why the call is made, for its record and its approver.
    reason: Option<String>,
    /// Stops after validation, and returns the normalized arguments.
    dry_run: Option<bool>,
}

/// The answer to a turn.
#[derive(Serialize, ToSchema)]
struct Turn {
    /// The tool results, ready to append to the conversation.
    messages: Vec<Value>,
    /// One envelope per call, in order.
    results: Vec<Envelope>,
    pending_approvals: Vec<PendingApproval>,
}

#[derive(Serialize, ToSchema)]
struct PendingApproval {
    approval_id: String,
    skill: Option<String>,
    /// The call's place in `results`.
    position: usize,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum Answer {
    #[expect(dead_code, reason = "it only describes the reply to one call")]
    Call(Box<Envelope>),
    Turn(Turn),
}

/// Call a skill, or run all the calls of a model's reply
#[utoipa::path(
    post, path = "/invoke", tag = "calls", request_body = Fields,
    params(
        Options,
        ("Idempotency-Key" = Option<String>, Header, description = "A repeat under the same key replays the result"),
        ("X-Conversation-Id" = Option<String>, Header, description = "Groups calls in the audit log"),
        ("X-On-Behalf-Of" = Option<String>, Header, description = "Names the end user in the audit log"),
        ("X-Allow-Skills" = Option<String>, Header, description = "Globs that narrow the caller's skills"),
        ("Prefer" = Option<String>, Header, description = "`respond-async`, optionally with `wait=SECONDS`"),
    ),
    responses(
        (status = 200, description = "A success, a `skill_error`, or a turn's results", body = Answer),
        (status = 202, description = "The call is running, and `Location` names its record", body = Envelope),
    ),
)]
pub async fn invoke(
    State(gateway): GatewayState,
    caller: Caller,
    options: Result<Query<Options>, Failure>,
    headers: HeaderMap,
    body: Body,
) -> Response {
    let (origin, header_check) = request::origin(caller, &headers);
    let body = request::json(body, &headers, &gateway.config).await;
    let answer = match (header_check.and(options), body, idempotency_key(&headers)) {
        (Err(failure), ..) | (_, Err(failure), _) | (.., Err(failure)) => Err(failure),
        (Ok(Query(Options { provider: None, dry_run, .. })), Ok(body), Ok(key)) => {
            Ok(invoke_one(&gateway, &origin, body, key, answer_after(&headers), dry_run_mode(dry_run)).await)
        }
        (Ok(Query(Options { provider: Some(provider), error_status, dry_run })), Ok(body), Ok(key)) => {
            Box::pin(invoke_turn(
                &gateway,
                &origin,
                provider,
                body,
                key,
                error_status.unwrap_or(true),
                dry_run_mode(dry_run),
            ))
            .await
        }
    };
    match answer {
        Ok(response) => response,
        Err(failure) => gateway.calls.refuse(&origin, failure).await.into_response(),
    }
}

async fn invoke_one(
    gateway: &Gateway,
    origin: &Arc<Origin>,
    body: Value,
    key: Option<String>,
    answer_after: Option<Duration>,
    dry_run: DryRunMode,
) -> Response {
    let mut fields = Fields::default();
    let refusal = fields.read(body).err();
    let call = Call {
        key: key.or(fields.idempotency_key),
        timeout: fields.timeout_ms.map(Duration::from_millis),
        reason: fields.reason,
        dry_run: if fields.dry_run == Some(true) { DryRunMode::Always } else { dry_run },
        answer_after,
        refusal,
        ..Call::new(fields.skill, fields.arguments)
    };
    let envelope = gateway.calls.invoke(origin, call).await;
    let running = envelope.error.as_ref().filter(|failure| failure.code == Code::InProgress);
    match running.and_then(|failure| failure.details.get("invocation_id")?.as_str()) {
        Some(id) if answer_after.is_some() => {
            let location = [(header::LOCATION, format!("/invocations/{id}"))];
            (StatusCode::ACCEPTED, location, [("preference-applied", "respond-async")], envelope).into_response()
        }
        _ => envelope.into_response(),
    }
}

impl Fields {
    /// Reads a body. Even when it fails it keeps every field that it can, so that a refusal's record still says what
    /// was asked.
    fn read(&mut self, body: Value) -> Result<(), Failure> {
        const SHAPE: &str = "Send {\"skill\": NAME, \"arguments\": {...}}, or a model's output to /invoke?provider=P.";
        let Value::Object(fields) = body else {
            return Err(Failure::invalid(format!("The body must be a JSON object. {SHAPE}")));
        };
        let mut problem = None;
        for (name, value) in fields {
            match (name.as_str(), value) {
                ("arguments", arguments) => self.arguments = arguments,
                ("skill", Value::String(skill)) => self.skill = skill,
                ("idempotency_key", Value::String(key)) => self.idempotency_key = Some(key),
                ("reason", Value::String(reason)) => self.reason = Some(reason),
                ("dry_run", Value::Bool(dry_run)) => self.dry_run = Some(dry_run),
                ("timeout_ms", number) if number.as_u64().is_some_and(|ms| ms > 0) => self.timeout_ms = number.as_u64(),
                ("idempotency_key" | "reason" | "dry_run" | "timeout_ms", Value::Null) => {}
                ("skill" | "idempotency_key" | "reason", _) => problem = Some(format!("`{name}` must be a string.")),
                ("dry_run", _) => problem = Some("`dry_run` must be true or false.".into()),
                ("timeout_ms", _) => problem = Some("`timeout_ms` must be a whole number above zero.".into()),
                _ => {
                    let optional = "A call may also have `idempotency_key`, `timeout_ms`, `reason` and `dry_run`.";
                    problem.get_or_insert_with(|| {
                        format!("`{}` is not a field of a call. {SHAPE} {optional}", clip(&name, 60))
                    });
                }
            }
        }
        let problem = problem.or_else(|| self.skill.is_empty().then(|| format!("`skill` is missing. {SHAPE}")));
        problem.map_or(Ok(()), |problem| Err(Failure::invalid(problem)))
    }
}

async fn invoke_turn(
    gateway: &Gateway,
    origin: &Arc<Origin>,
    provider: Provider,
    output: Value,
    key: Option<String>,
    error_status: bool,
    dry_run: DryRunMode,
) -> Result<Response, Failure> {
    let mut calls = provider.calls(&output)?;
    drop(output);
    let take = |call: &mut ToolCall| Call {
        refusal: call.refusal.take(),
        dry_run,
        ..Call::new(&call.name, call.arguments.take())
    };
    let results = match gateway.calls.turn(origin, key, calls.iter_mut().map(take).collect()).await {
        Ok(results) => results,
        Err(refusal) => return Ok(refusal.into_response()),
    };
    let pending = |(position, result): (usize, &Envelope)| {
        let failure = result.error.as_ref().filter(|failure| failure.code == Code::ConfirmationRequired)?;
        let approval_id = failure.details.get("approval_id")?.as_str()?.into();
        Some(PendingApproval { approval_id, skill: result.meta.skill.clone(), position })
    };
    let pending_approvals = results.iter().enumerate().filter_map(pending).collect();
    let is_replay = !results.is_empty() && results.iter().all(|result| result.meta.replayed);
    let turn = Turn { messages: provider.messages(&calls, &results, error_status), results, pending_approvals };
    Ok((is_replay.then_some([("idempotent-replayed", "true")]), Json(Answer::Turn(turn))).into_response())
}

fn dry_run_mode(option: Option<DryRun>) -> DryRunMode {
    option.map_or(DryRunMode::Never, |DryRun::Writes| DryRunMode::IfPossibleWrite)
}

/// Clients send the key bare, or in quotes as the IETF's draft for this header has it.
fn idempotency_key(headers: &HeaderMap) -> Result<Option<String>, Failure> {
    let key = request::text(headers, "idempotency-key")?;
    Ok(key.map(|key| serde_json::from_str(key).unwrap_or_else(|_| key.into())))
}

/// How long the client waits before it wants a 202, under `Prefer: respond-async`.
fn answer_after(headers: &HeaderMap) -> Option<Duration> {
    let lines = headers.get_all("prefer").into_iter().filter_map(|line| line.to_str().ok());
    let preferences: Vec<_> =
        lines.flat_map(|line| line.split([',', ';'])).map(|it| it.trim().to_lowercase()).collect();
    let wait = preferences.iter().find_map(|preference| preference.strip_prefix("wait=")?.parse().ok());
    preferences.iter().any(|it| it == "respond-async").then(|| Duration::from_secs(wait.unwrap_or_default()))
}
