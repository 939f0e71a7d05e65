//! `/invoke`: one call, or a turn.

use std::{sync::Arc, time::Duration};

use axum::{
    body::Body,
    extract::State,
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
};
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};

use super::{
    GatewayState,
    body::{self, Received},
    request::{self, Query},
    turn::{self, Turn, TurnRequest},
};
use crate::{
    call::{Call, DryRunMode, Origin},
    envelope::{Code, Envelope, Failure},
    gateway::{Authenticated, Gateway},
    json::{JsonKind, JsonText},
    provider::Provider,
    task::compute,
    text::clip,
};

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Options {
    /// Makes the body a turn: the model's output in this provider's format.
    provider: Option<Provider>,
    /// For Bedrock: `false` leaves `status` out of failed results, since some models refuse it.
    error_status: Option<bool>,
    /// In a turn: `false` gives the model references in place of images, for a model that takes none.
    images: Option<bool>,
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
    /// A skill's name or tool name. With `name@1.2.0`, the call is `unknown_skill` unless that version is live.
    skill: String,
    /// The skill's arguments, by name.
    #[schema(value_type = Option<Object>)]
    arguments: JsonText,
    /// Used when there is no `Idempotency-Key` header.
    idempotency_key: Option<String>,
    /// Bounds the whole call. A possible write that has started runs on, and the answer is `in_progress`.
    timeout_ms: Option<u64>,
    /// Why the call is made, for its record and its approver.
    reason: Option<String>,
    /// Stops after validation, and returns the normalized arguments with `meta.dry_run`.
    dry_run: Option<bool>,
}

#[derive(serde::Serialize, ToSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "it only describes the replies")]
enum Answer {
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
        (status = 202, description = "The call is waiting or running, and `Location` names its record", body = Envelope),
    ),
)]
pub async fn invoke(
    State(gateway): GatewayState,
    sender: Authenticated,
    options: Result<Query<Options>, Failure>,
    headers: HeaderMap,
    body: Body,
) -> Response {
    let (mut origin, header_check) = request::origin(sender, &headers);
    let body = body::json(body, &headers, &gateway, &origin.caller).await.map(|Received { content, memory }| {
        origin.memory = Some(memory.into());
        content
    });
    let origin = Arc::new(origin);
    let answer = match (header_check.and(options), body, idempotency_key(&headers)) {
        (Err(failure), ..) | (_, Err(failure), _) | (.., Err(failure)) => Err(failure),
        (Ok(Query(Options { provider: None, dry_run, .. })), Ok(body), Ok(key)) => {
            Ok(invoke_one(&gateway, &origin, body, key, answer_after(&headers), dry_run_mode(dry_run)).await)
        }
        (Ok(Query(Options { provider: Some(provider), error_status, images, dry_run })), Ok(output), Ok(key)) => {
            let (error_status, dry_run) = (error_status.unwrap_or(true), dry_run_mode(dry_run));
            let wants_images = images.unwrap_or(true);
            let request = TurnRequest { provider, output, key, error_status, wants_images, dry_run };
            Box::pin(turn::invoke(&gateway, &origin, request)).await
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
    body: JsonText,
    key: Option<String>,
    answer_after: Option<Duration>,
    dry_run: DryRunMode,
) -> Response {
    let mut fields = Fields::default();
    let refusal = compute(body.size(), || fields.read(body)).await.err();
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
    match running.and_then(Failure::invocation_id) {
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
    fn read(&mut self, body: JsonText) -> Result<(), Failure> {
        const SHAPE: &str = "Send {\"skill\": NAME, \"arguments\": {...}}, or a model's output to /invoke?provider=P.";
        if !body.view().is_object() {
            return Err(Failure::invalid(format!("The body must be a JSON object. {SHAPE}")));
        }
        let mut problem = None;
        for (name, value) in body.view().entries() {
            let (text, milliseconds) =
                (|| value.as_text().map(String::from), || value.json().parse().ok().filter(|ms| *ms > 0));
            match (&*name, value.kind()) {
                ("arguments", _) => self.arguments = body.slice(value),
                ("skill", JsonKind::String) => self.skill = text().unwrap_or_default(),
                ("idempotency_key", JsonKind::String) => self.idempotency_key = text(),
                ("reason", JsonKind::String) => self.reason = text(),
                ("dry_run", JsonKind::Boolean) => self.dry_run = value.as_bool(),
                ("timeout_ms", _) if milliseconds().is_some() => self.timeout_ms = milliseconds(),
                ("idempotency_key" | "reason" | "dry_run" | "timeout_ms", JsonKind::Null) => {}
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
