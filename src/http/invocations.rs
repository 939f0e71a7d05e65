//! `/invocations/{id}`: one record, its result and its files, and settling a call in doubt.

use std::time::Duration;

use axum::{
    Json,
    body::Body,
    extract::State,
    http::{HeaderMap, header},
    response::IntoResponse,
};
use serde::Deserialize;
use serde_json::Value;
use tokio::time::{Instant, sleep_until};
use utoipa::{IntoParams, ToSchema};

use super::{
    App, Reply,
    audit::may_read,
    request::{self, Path, Query, Wait, invalid},
};
use crate::{
    envelope::{Code, Envelope, Failure},
    gateway::Gateway,
    result,
    store::{Filter, Finding, Record, Resolution, SUCCESS},
    text::clip,
    trust::{Caller, Role},
};

const NOTE_CHARS: usize = 2000;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Part {
    /// A JSON pointer. With this or `offset`, `data` is one page of the result.
    pointer: Option<String>,
    /// The first item, field or character of the page.
    offset: Option<usize>,
}

/// What an admin found out.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Verdict {
    outcome: Finding,
    /// How it was checked.
    note: String,
    /// With `applied`, the result that the call's key replays from now on.
    #[serde(default)]
    data: Value,
}

/// Read one record, or wait for a running call to end
#[utoipa::path(
    get, path = "/invocations/{id}", tag = "records", params(("id" = String, Path), Wait),
    responses((status = 200, description = "The record", body = Record)),
)]
pub async fn get_invocation(
    State(gateway): App,
    caller: Caller,
    Path(id): Path<String>,
    Query(wait): Query<Wait>,
) -> Reply<Json<Record>> {
    let (deadline, mut pause) = (Instant::now() + wait.duration()?, Duration::from_millis(10));
    loop {
        // The call may be on another replica, so the database is the only one to ask.
        let record = find(&gateway, &caller, &id).await?;
        if !record.is_running() || Instant::now() >= deadline || gateway.stopping.is_cancelled() {
            return Ok(Json(record));
        }
        gateway.stopping.run_until_cancelled(sleep_until(deadline.min(Instant::now() + pause))).await;
        pause = pause.mul_f32(1.5).min(Duration::from_millis(500));
    }
}

/// Read a call's whole result
#[utoipa::path(
    get, path = "/invocations/{id}/result", tag = "records", params(("id" = String, Path), Part),
    responses((status = 200, description = "The call's envelope, under the status that the call had", body = Envelope)),
)]
pub async fn get_result(
    State(gateway): App,
    caller: Caller,
    Path(id): Path<String>,
    Query(part): Query<Part>,
) -> Reply<Envelope> {
    let mut record = find(&gateway, &caller, &id).await?;
    gateway.store.restore_result(&mut record).await?;
    if record.result_is_digest {
        return Err(result::expired());
    }
    let mut envelope = record.into_envelope();
    if envelope.success && (part.pointer.is_some() || part.offset.is_some()) {
        let (pointer, offset) = (part.pointer.unwrap_or_default(), part.offset.unwrap_or_default());
        envelope.data = result::page(&envelope.data, &pointer, offset, gateway.config.limits.result_chars)?;
    }
    Ok(envelope)
}

/// Download a file that a script produced
#[utoipa::path(
    get, path = "/invocations/{id}/files/{*name}", tag = "records", params(("id" = String, Path), ("name" = String, Path)),
    responses((status = 200, description = "The file", content_type = "application/octet-stream")),
)]
pub async fn get_file(
    State(gateway): App,
    caller: Caller,
    Path((id, name)): Path<(String, String)>,
) -> Reply<impl IntoResponse> {
    let record = find(&gateway, &caller, &id).await?;
    let content = gateway.store.file(&record, &name).await?.ok_or_else(|| result::no_file(&name))?;
    // A script's HTML must never run as a page of the gateway.
    Ok(([(header::CONTENT_DISPOSITION, "attachment"), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")], content))
}

/// Say what became of a write in doubt
///
/// `applied` stores a success under the call's key, and `not_applied` frees the key.
#[utoipa::path(
    post, path = "/invocations/{id}/resolve", tag = "records", params(("id" = String, Path)), request_body = Verdict,
    responses((status = 200, description = "The resolved record", body = Record)),
)]
pub async fn resolve_invocation(
    State(gateway): App,
    caller: Caller,
    Path(id): Path<String>,
    headers: HeaderMap,
    body: Body,
) -> Reply<Json<Record>> {
    caller.require(Role::Admin)?;
    let Verdict { outcome, note, data } = request::fields(body, &headers, &gateway.config).await?;
    if note.chars().count() > NOTE_CHARS {
        return Err(invalid(format!("`note` may have at most {NOTE_CHARS} characters.")));
    } else if outcome == Finding::NotApplied && !data.is_null() {
        return Err(invalid("A call that was not applied has no `data`."));
    }
    let mut record = find(&gateway, &caller, &id).await?;
    if record.in_doubt {
        if outcome == Finding::NotApplied
            && let Some(child) = standing_write(&gateway, &record).await?
        {
            return Err(invalid(format!(
                "The call {child} below this one has written, or may have, and freeing the key would let a retry repeat that. Resolve that call first if it is in doubt; otherwise resolve this one as `applied`."
            )));
        }
        let resolution =
            Resolution { outcome, note, resolved_by: caller.name.to_string(), resolved_at: chrono::Utc::now() };
        record.resolve(resolution, data);
        gateway.store.resolve(&record, outcome).await?;
        // Another admin, or the call's own late result, may have been first.
        record = find(&gateway, &caller, &id).await?;
    }
    match &record.resolution {
        Some(resolution) if resolution.outcome == outcome => Ok(Json(record)),
        Some(_) => Err(invalid("This call has been resolved the other way, and that cannot be changed.")),
        None if record.is_running() => Err(Failure::in_progress(&record.id)),
        None => Err(invalid(match &record.replay_of {
            Some(first) => format!("This record is a replay. The call that ran is {first}."),
            None => format!("This call is not in doubt: its status is `{}`.", record.status),
        })),
    }
}

/// A child that is a possible write, and is not known to have changed nothing.
async fn standing_write(gateway: &Gateway, parent: &Record) -> Reply<Option<String>> {
    let mut filter = Filter { parent_id: Some(parent.id.clone()), executed: Some(true), ..Filter::default() };
    loop {
        let (children, has_more) = gateway.store.search(&filter, 1000).await?;
        let stands = |child: &&Record| {
            let writes = child.error.as_ref().and_then(|failure| failure.details.get("writes")?.as_array());
            let wrote_some = writes.is_some_and(|writes| writes.iter().any(|write| write["status"] == SUCCESS));
            // Of children, only possible writes have keys.
            child.idempotency_key.is_some() && (child.error.is_none() || child.in_doubt || wrote_some)
        };
        match children.iter().find(stands) {
            None if has_more => filter.before_id = children.last().map(|last| last.id.clone()),
            found => return Ok(found.map(|child| child.id.clone())),
        }
    }
}

/// A record that the caller may not read is as absent as one that never was.
async fn find(gateway: &Gateway, caller: &Caller, id: &str) -> Reply<Record> {
    caller.require_any(&[Role::Agent, Role::Auditor])?;
    let record = gateway.store.find(id).await?.filter(|record| may_read(gateway, caller, record));
    record.ok_or_else(|| Failure::new(Code::NotFound, format!("This caller has no invocation `{}`.", clip(id, 64))))
}
