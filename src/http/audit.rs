//! `/audit`, `/conversations` and `/feedback`: search, export and count the records, and list what was said of them.

use std::sync::Arc;

use axum::{
    Json,
    extract::State,
    http::header,
    response::{IntoResponse, Response},
};
use futures_util::TryStreamExt;
use utoipa::IntoParams;

use super::{
    ApiResult, GatewayState, large_reply,
    request::{Path, Query},
};
use crate::{
    audit::{
        AuditLog, Records, Timeline, export,
        feedback::FeedbackPage,
        format::ExportFormat,
        lessons::Lessons,
        search::{AuditSearch, Delivery},
        stats::Stats,
        totals::Totals,
    },
    gateway::Gateway,
    trust::Caller,
};

/// The raw query string. `AuditSearch` parses it, since a name such as `arg.order` cannot be a field of a struct.
pub(super) type QueryPairs = Query<Vec<(String, String)>>;

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
#[expect(dead_code, reason = "it only describes what `AuditSearch` reads")]
pub(super) struct FilterParams {
    /// Only calls of the skill with this name or tool name.
    skill: Option<String>,
    /// Only calls of this version of the skill.
    version: Option<String>,
    /// Only calls by this caller.
    caller: Option<String>,
    /// Only calls in this project.
    project: Option<String>,
    /// Only calls for this end user.
    on_behalf_of: Option<String>,
    /// `running`, `success` or an error code.
    status: Option<String>,
    /// Only calls in this conversation.
    conversation_id: Option<String>,
    /// Only the steps and nested calls of the call with this id.
    parent_id: Option<String>,
    /// Only calls with this idempotency key.
    idempotency_key: Option<String>,
    /// The name of a policy that matched the call.
    policy: Option<String>,
    /// The name of a budget that the call has spent from.
    budget: Option<String>,
    /// Whether the skill ran. It is false for refusals, replays, cache hits and dry runs.
    executed: Option<bool>,
    /// Possible writes that wait to be resolved.
    in_doubt: Option<bool>,
    /// `succeeded`, `failed`, `in_doubt`, `running` or `not_run`, as `/audit/totals` counts them.
    outcome: Option<String>,
    /// The calls that the statistics count as `errors`.
    error: Option<bool>,
    /// Whether the result came from the cache.
    cached: Option<bool>,
    /// Calls that took more than one attempt.
    retried: Option<bool>,
    /// Whether the skill existed. It is false for the calls that ended as `unknown_skill`.
    known_skill: Option<bool>,
    /// A top-level argument for which the call was refused, or `/` for the arguments as a whole.
    invalid_argument: Option<String>,
    /// A top-level argument that was repaired, or `/`.
    repaired_argument: Option<String>,
    /// Only the call with this id, and its repeats in its conversation.
    repeats_of: Option<String>,
    /// Only calls that started at or after this: an age such as 2h, `today`, a UTC date or time, or RFC 3339.
    since: Option<String>,
    /// Only calls that started before this, in the same forms as `since`.
    until: Option<String>,
}

/// Search or export the audit log
///
/// Every filter that is given must hold. `arg.NAME=VALUE` matches an argument: `arg.order=81` finds `81` and `"81"`.
#[utoipa::path(
    get, path = "/audit", tag = "records",
    params(
        FilterParams,
        ("ended_since" = Option<String>, Query, description = "Like `since`, for the time at which a call ended"),
        ("order" = Option<String>, Query, description = "`newest` first, which is the default, or `oldest`"),
        ("limit" = Option<u32>, Query, description = "The most records: 50 by default, and at most 1,000. An export has no limit unless one is given"),
        ("cursor" = Option<String>, Query, description = "The `next_cursor` of the page before"),
        ("follow" = Option<String>, Query, description = "`now`, and then each `next_cursor`: lists records as they are written, and adds `has_more`"),
        ("as_of" = Option<String>, Query, description = "A cursor of `follow`: only the records that were last written before it"),
        ("format" = Option<String>, Query, description = "`jsonl` or `csv` streams every record that fits"),
    ),
    responses((
        status = 200, description = "One page of the records that the caller may read, or an export",
        content((Records = "application/json"), (String = "application/x-ndjson"), (String = "text/csv")),
    )),
)]
pub async fn search_records(
    State(gateway): GatewayState,
    caller: Caller,
    Query(pairs): QueryPairs,
) -> ApiResult<Response> {
    let (log, search) = (AuditLog::for_caller(&gateway, &caller)?, AuditSearch::parse(&pairs)?);
    let page_size = search.page_size();
    match search.delivery {
        Delivery::Page => Ok(Json(log.search(&search.filter, page_size).await?).into_response()),
        Delivery::Export(format) => download(gateway, caller, search, format).await,
        Delivery::Follow(from) => Ok(Json(log.follow(&search.filter, from, page_size).await?).into_response()),
    }
}

/// Replies with an export as a file to save. The console's export uses it too.
pub async fn download(
    gateway: Arc<Gateway>,
    caller: Caller,
    search: AuditSearch,
    format: ExportFormat,
) -> ApiResult<Response> {
    let file = format!("attachment; filename=\"audit.{format}\"");
    let headers = [(header::CONTENT_TYPE, format.media_type()), (header::CONTENT_DISPOSITION, &file)];
    let mut pages = export::stream(gateway, caller, search, format).await?;
    let body = large_reply::written_by(async move |writer| {
        while let Some(page) = pages.try_next().await? {
            writer.write(&page.content).await?;
        }
        Ok(())
    });
    Ok((headers, body).into_response())
}

/// Count what became of all the calls that fit a search
///
/// It takes the filters of `/audit`, `arg.NAME` included, and covers the whole log unless `since` is given.
#[utoipa::path(
    get, path = "/audit/totals", tag = "records", params(FilterParams),
    responses((status = 200, description = "The counts, over the records that the caller may read", body = Totals)),
)]
pub async fn count_outcomes(
    State(gateway): GatewayState,
    caller: Caller,
    Query(pairs): QueryPairs,
) -> ApiResult<Json<Totals>> {
    AuditLog::for_caller(&gateway, &caller)?.totals(&AuditSearch::parse(&pairs)?.filter).await.map(Json)
}

/// Count calls, and find what goes wrong
///
/// It takes the filters of `/audit`, and covers the last 24 hours unless `since` is given.
#[utoipa::path(
    get, path = "/audit/stats", tag = "records",
    params(FilterParams, ("interval" = Option<String>, Query, description = "The length of a period, such as 1h")),
    responses((status = 200, description = "The counts, over the records that the caller may read", body = Stats)),
)]
pub async fn count_records(
    State(gateway): GatewayState,
    caller: Caller,
    Query(pairs): QueryPairs,
) -> ApiResult<Json<Stats>> {
    AuditLog::for_caller(&gateway, &caller)?.stats(&AuditSearch::parse(&pairs)?).await.map(Json)
}

/// Turn routed questions and their calls into cases and suggestions
///
/// Of the filters, `skill`, `caller`, `project`, `on_behalf_of`, `conversation_id`, `since` and `until` apply.
#[utoipa::path(
    get, path = "/audit/cases", tag = "records",
    params(
        FilterParams,
        ("limit" = Option<u32>, Query, description = "How many questions to look at, up to the default of 1,000"),
        ("cursor" = Option<String>, Query, description = "The `next_cursor` of the page before"),
    ),
    responses((status = 200, description = "The cases and suggestions from the latest questions", body = Lessons)),
)]
pub async fn export_cases(
    State(gateway): GatewayState,
    caller: Caller,
    Query(pairs): QueryPairs,
) -> ApiResult<Json<Lessons>> {
    let (log, search) = (AuditLog::for_caller(&gateway, &caller)?, AuditSearch::parse(&pairs)?);
    log.lessons(&search.filter, search.limit.unwrap_or(usize::MAX).min(1000)).await.map(Json)
}

/// Read a conversation as one timeline
#[utoipa::path(
    get, path = "/conversations/{id}", tag = "records", params(("id" = String, Path)),
    responses((status = 200, description = "The conversation's routed questions and calls", body = Timeline)),
)]
pub async fn get_conversation(
    State(gateway): GatewayState,
    caller: Caller,
    Path(id): Path<String>,
) -> ApiResult<Json<Timeline>> {
    AuditLog::for_caller(&gateway, &caller)?.timeline(&id).await.map(Json)
}

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
#[expect(dead_code, reason = "it only describes what `list_feedback` reads")]
struct FeedbackParams {
    /// `good` or `bad`.
    rating: Option<String>,
    /// The skill that was called.
    skill: Option<String>,
    /// The skill that should have been used.
    expected_skill: Option<String>,
    /// The caller who gave the feedback.
    given_by: Option<String>,
    /// The id of the call.
    invocation_id: Option<String>,
    /// Who made the call.
    caller: Option<String>,
    /// The project of the call.
    project: Option<String>,
    /// The end user of the call.
    on_behalf_of: Option<String>,
    /// Only feedback given at or after this, in the forms of `/audit`.
    since: Option<String>,
    /// Only feedback given before this.
    until: Option<String>,
    /// The most items in a page: 50 by default, and at most 1,000.
    limit: Option<u32>,
    /// The `next_cursor` of the page before.
    cursor: Option<String>,
}

/// List feedback
#[utoipa::path(
    get, path = "/feedback", tag = "records", params(FeedbackParams),
    responses((status = 200, description = "One page of the feedback on calls that the caller may read", body = FeedbackPage)),
)]
pub async fn list_feedback(
    State(gateway): GatewayState,
    caller: Caller,
    Query(pairs): QueryPairs,
) -> ApiResult<Json<FeedbackPage>> {
    AuditLog::for_caller(&gateway, &caller)?.list_feedback(&pairs).await.map(Json)
}
