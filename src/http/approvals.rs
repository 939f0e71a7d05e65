//! `/approvals`: lists the calls that need a person's approval, and takes the decisions.

use axum::{Json, body::Body, extract::State, http::HeaderMap};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{
    ApiResult, GatewayState,
    body::{self, Received},
    request::{self, Path, Query, Wait},
};
use crate::{
    approval::Choice,
    gateway::Gateway,
    store::approvals::{Approval, ApprovalFilter, ApprovalStatus},
    trust::Caller,
};

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ApprovalsQuery {
    /// Only approvals with this status.
    status: Option<ApprovalStatus>,
    /// Only approvals for this skill.
    skill: Option<String>,
    /// Only approvals of calls by this caller.
    caller: Option<String>,
    /// Only approvals in this project.
    project: Option<String>,
    /// Only approvals in this conversation.
    conversation_id: Option<String>,
    /// The most items in a page: 50 by default, and at most 1,000.
    limit: Option<u32>,
    /// The `next_cursor` of the page before.
    cursor: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct Approvals {
    /// Newest first. A page can be short, so go on until `next_cursor` is null.
    items: Vec<Approval>,
    next_cursor: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Note {
    /// Goes in the call's record. After a denial the model sees it too.
    note: Option<String>,
}

/// List approvals
#[utoipa::path(
    get, path = "/approvals", tag = "approvals", params(ApprovalsQuery),
    responses((status = 200, description = "One page of the approvals that the caller may see", body = Approvals)),
)]
pub async fn list_approvals(
    State(gateway): GatewayState,
    caller: Caller,
    Query(query): Query<ApprovalsQuery>,
) -> ApiResult<Json<Approvals>> {
    let before = query
        .cursor
        .as_deref()
        .filter(|cursor| !cursor.is_empty())
        .map(crate::audit::search::parse_cursor)
        .transpose()?;
    let filter = ApprovalFilter {
        status: query.status,
        caller: query.caller.as_deref(),
        project: query.project.as_deref(),
        skill: query.skill.as_deref(),
        conversation_id: query.conversation_id.as_deref(),
        before: before.as_deref(),
    };
    let (items, next_cursor) = gateway.approvals.list(&caller, filter, request::limit(query.limit)?).await?;
    Ok(Json(Approvals { items, next_cursor }))
}

/// Read an approval, or wait for its decision
#[utoipa::path(
    get, path = "/approvals/{id}", tag = "approvals", params(("id" = String, Path), Wait),
    responses((status = 200, description = "The approval", body = Approval)),
)]
pub async fn get_approval(
    State(gateway): GatewayState,
    caller: Caller,
    Path(id): Path<String>,
    Query(wait): Query<Wait>,
) -> ApiResult<Json<Approval>> {
    gateway.approvals.wait(&caller, &id, wait.duration()?, &gateway.stopping).await.map(Json)
}

/// Approve a call, so that it runs once when its caller repeats it
#[utoipa::path(
    post, path = "/approvals/{id}/approve", tag = "approvals", params(("id" = String, Path)), request_body = Option<Note>,
    responses((status = 200, description = "The approval", body = Approval)),
)]
pub async fn approve(
    State(gateway): GatewayState,
    caller: Caller,
    Path(id): Path<String>,
    headers: HeaderMap,
    body: Body,
) -> ApiResult<Json<Approval>> {
    decide(&gateway, &caller, &id, Choice::Approve, &headers, body).await
}

/// Deny a call
#[utoipa::path(
    post, path = "/approvals/{id}/deny", tag = "approvals", params(("id" = String, Path)), request_body = Option<Note>,
    responses((status = 200, description = "The approval", body = Approval)),
)]
pub async fn deny(
    State(gateway): GatewayState,
    caller: Caller,
    Path(id): Path<String>,
    headers: HeaderMap,
    body: Body,
) -> ApiResult<Json<Approval>> {
    decide(&gateway, &caller, &id, Choice::Deny, &headers, body).await
}

async fn decide(
    gateway: &Gateway,
    caller: &Caller,
    id: &str,
    choice: Choice,
    headers: &HeaderMap,
    body: Body,
) -> ApiResult<Json<Approval>> {
    let Received { content: Note { note }, memory: _memory } = body::fields(body, headers, gateway, caller).await?;
    gateway.approvals.decide(caller, id, choice, note.as_deref()).await.map(Json)
}
