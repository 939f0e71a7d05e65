//! `/invocations/{id}`: reads one call's record, result and files, and cancels, resolves, replays or rates the call.

use std::time::Duration;

use axum::{Json, body::Body, extract::State, http::HeaderMap, response::Response};
use serde::Deserialize;
use tokio::time::{Instant, sleep_until};
use utoipa::IntoParams;

use super::{
    ApiResult, GatewayState, body, download,
    request::{self, Path, Query, Wait},
};
use crate::{
    audit::{AuditLog, RecordDetails, feedback::Opinion, rerun::Replay, resolve::Verdict},
    envelope::Envelope,
    result,
    store::{Record, feedback::Feedback},
    task::compute,
    trust::{Caller, Role},
};

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ResultPageQuery {
    /// A JSON pointer. With this or `offset`, `data` is one page of the result.
    pointer: Option<String>,
    /// The first item, field or character of the page.
    offset: Option<usize>,
}

/// Read one record, or wait for a running call to end
#[utoipa::path(
    get, path = "/invocations/{id}", tag = "records", params(("id" = String, Path), Wait),
    responses((status = 200, description = "The record", body = RecordDetails)),
)]
pub async fn get_invocation(
    State(gateway): GatewayState,
    caller: Caller,
    Path(id): Path<String>,
    Query(wait): Query<Wait>,
) -> ApiResult<Json<RecordDetails>> {
    let log = AuditLog::for_caller(&gateway, &caller)?;
    let (deadline, mut pause) = (Instant::now() + wait.duration()?, Duration::from_millis(10));
    loop {
        // The call may be running on another replica, so the only way to see it end is to poll the database.
        let record = log.find(&id).await?;
        if !record.is_running() || Instant::now() >= deadline || gateway.stopping.is_cancelled() {
            return log.with_details(record).await.map(Json);
        }
        drop(record);
        gateway.stopping.run_until_cancelled(sleep_until(deadline.min(Instant::now() + pause))).await;
        pause = pause.mul_f32(1.5).min(Duration::from_millis(500));
    }
}

/// Read a call's whole result
#[utoipa::path(
    get, path = "/invocations/{id}/result", tag = "records", params(("id" = String, Path), ResultPageQuery),
    responses((status = 200, description = "The call's envelope, under the status that the call had", body = Envelope)),
)]
pub async fn get_result(
    State(gateway): GatewayState,
    caller: Caller,
    Path(id): Path<String>,
    Query(page): Query<ResultPageQuery>,
) -> ApiResult<Envelope> {
    let mut record = AuditLog::for_caller(&gateway, &caller)?.find(&id).await?;
    gateway.store.restore_result(&mut record).await?;
    if record.result_is_digest {
        return Err(result::expired());
    }
    let mut envelope = record.into_envelope();
    if envelope.success && (page.pointer.is_some() || page.offset.is_some()) {
        let (pointer, offset) = (page.pointer.unwrap_or_default(), page.offset.unwrap_or_default());
        let page = || result::page(envelope.data.view(), &pointer, offset, gateway.config.limits.result_chars);
        envelope.data = compute(envelope.data.size(), page).await?;
    }
    Ok(envelope)
}

/// Download a file that a call produced, by its name
#[utoipa::path(
    get, path = "/invocations/{id}/files/{*name}", tag = "records", params(("id" = String, Path), ("name" = String, Path)),
    responses((status = 200, description = "The file", content_type = "*/*")),
)]
pub async fn get_file(
    State(gateway): GatewayState,
    caller: Caller,
    Path((id, name)): Path<(String, String)>,
    headers: HeaderMap,
) -> ApiResult<Response> {
    let record = AuditLog::for_caller(&gateway, &caller)?.find(&id).await?;
    let file = gateway.files.of_record(&record, &name).await?.info;
    // A request that names an end user asks as that user, and so gets no other's file.
    let user = request::end_user(&caller, &headers)?;
    gateway.files.readable(&caller, user.or(record.on_behalf_of.as_deref()), &file.id).await?;
    drop(record);
    download::attachment(&gateway, &caller, file).await
}

/// Cancel a call that is waiting, or a read that is running
///
/// A possible write that has started runs on, and the answer is `in_progress`.
#[utoipa::path(
    post, path = "/invocations/{id}/cancel", tag = "calls", params(("id" = String, Path)),
    responses((status = 200, description = "The record, which has ended as `cancelled`", body = Record)),
)]
pub async fn cancel_invocation(
    State(gateway): GatewayState,
    caller: Caller,
    Path(id): Path<String>,
    headers: HeaderMap,
) -> ApiResult<Json<Record>> {
    AuditLog::for_caller(&gateway, &caller)?.cancel(&id, request::end_user(&caller, &headers)?).await.map(Json)
}

/// Resolve a write in doubt
///
/// `applied` stores a success under the call's key, and `not_applied` frees the key.
#[utoipa::path(
    post, path = "/invocations/{id}/resolve", tag = "records", params(("id" = String, Path)), request_body = Verdict,
    responses((status = 200, description = "The resolved record", body = Record)),
)]
pub async fn resolve_invocation(
    State(gateway): GatewayState,
    caller: Caller,
    Path(id): Path<String>,
    headers: HeaderMap,
    body: Body,
) -> ApiResult<Json<Record>> {
    caller.require(Role::Admin)?;
    let verdict = body::fields(body, &headers, &gateway, &caller).await?;
    AuditLog::for_caller(&gateway, &caller)?.resolve(&id, verdict.content).await.map(Json)
}

/// Run a recorded read again on the live revision, and show the difference
#[utoipa::path(
    post, path = "/invocations/{id}/replay", tag = "records", params(("id" = String, Path)),
    responses((status = 200, description = "Both answers, and where they differ", body = Replay)),
)]
pub async fn replay_invocation(
    State(gateway): GatewayState,
    caller: Caller,
    Path(id): Path<String>,
    headers: HeaderMap,
) -> ApiResult<Json<Replay>> {
    AuditLog::for_caller(&gateway, &caller)?.replay(&id, request::end_user(&caller, &headers)?).await.map(Json)
}

/// Rate a call, or name the skill that should have been used
#[utoipa::path(
    post, path = "/invocations/{id}/feedback", tag = "records", params(("id" = String, Path)), request_body = Opinion,
    responses((status = 200, description = "The feedback, which is added to any that the call has", body = Feedback)),
)]
pub async fn give_feedback(
    State(gateway): GatewayState,
    caller: Caller,
    Path(id): Path<String>,
    headers: HeaderMap,
    body: Body,
) -> ApiResult<Json<Feedback>> {
    let log = AuditLog::for_caller(&gateway, &caller)?;
    let opinion = body::fields(body, &headers, &gateway, &caller).await?;
    log.give_feedback(&id, opinion.content).await.map(Json)
}
