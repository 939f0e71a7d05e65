//! `/audit`: searching, exporting and counting the records.

use std::sync::Arc;

use axum::{
    Json,
    body::Body,
    extract::State,
    http::header,
    response::{IntoResponse, Response},
};
use utoipa::IntoParams;

use super::{
    App, Reply,
    request::{Path, Query},
};
use crate::{
    audit::{
        Log, Records, Timeline,
        export::{self, Format},
        feedback::Lessons,
        search::Search,
        stats::Stats,
    },
    gateway::Gateway,
    trust::Caller,
};

type Pairs = Query<Vec<(String, String)>>;

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
#[expect(dead_code, reason = "it only describes what `Search` reads")]
struct Filters {
    /// A name or a tool name.
    skill: Option<String>,
    version: Option<String>,
    caller: Option<String>,
    project: Option<String>,
    on_behalf_of: Option<String>,
    /// `running`, `success` or an error code.
    status: Option<String>,
    conversation_id: Option<String>,
    parent_id: Option<String>,
    idempotency_key: Option<String>,
    /// False for refusals, replays, cache hits and dry runs.
    executed: Option<bool>,
    /// Possible writes that wait to be resolved.
    in_doubt: Option<bool>,
    /// Inclusive: an age such as 2h, `today`, a UTC date or time, or RFC 3339.
    since: Option<String>,
    /// Exclusive, in the same forms.
    until: Option<String>,
}

/// Search or export the audit log
///
/// Every filter that is given must hold. `arg.NAME=VALUE` matches an argument: `arg.order=81` finds `81` and `"81"`.
#[utoipa::path(
    get, path = "/audit", tag = "records",
    params(
        Filters,
        ("ended_since" = Option<String>, Query, description = "Like `since`, for the time at which a call ended"),
        ("order" = Option<String>, Query, description = "`newest` first, which is the default, or `oldest`"),
        ("limit" = Option<u32>, Query, description = "50 by default, and at most 1,000. An export has no default and no most"),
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
pub async fn search_records(State(gateway): App, caller: Caller, Query(pairs): Pairs) -> Reply<Response> {
    let (log, mut search) = (Log::of(&gateway, &caller)?, Search::parse(&pairs)?);
    if let Some(from) = search.follow.take() {
        return Ok(Json(log.follow(&search.filter, from, search.page()).await?).into_response());
    }
    match search.format {
        Some(format) => download(gateway, caller, search, format).await,
        None => Ok(Json(log.search(&search.filter, search.page()).await?).into_response()),
    }
}

pub async fn download(gateway: Arc<Gateway>, caller: Caller, search: Search, format: Format) -> Reply<Response> {
    let file = format!("attachment; filename=\"audit.{format}\"");
    let headers = [(header::CONTENT_TYPE, format.media_type()), (header::CONTENT_DISPOSITION, &file)];
    Ok((headers, Body::from_stream(export::stream(gateway, caller, search, format).await?)).into_response())
}

/// Count calls, and find what goes wrong
///
/// It takes the filters of `/audit`, and covers the last 24 hours unless `since` is given.
#[utoipa::path(
    get, path = "/audit/stats", tag = "records",
    params(Filters, ("interval" = Option<String>, Query, description = "The length of a period, such as 1h")),
    responses((status = 200, description = "Over the records that the caller may read", body = Stats)),
)]
pub async fn count_records(State(gateway): App, caller: Caller, Query(pairs): Pairs) -> Reply<Json<Stats>> {
    Log::of(&gateway, &caller)?.stats(&Search::parse(&pairs)?).await.map(Json)
}

/// Turn routed questions and their calls into cases and suggestions
///
/// Of the filters, `skill`, `caller`, `project`, `conversation_id`, `since` and `until` count.
#[utoipa::path(
    get, path = "/audit/cases", tag = "records",
    params(
        Filters,
        ("limit" = Option<u32>, Query, description = "The questions to look at: 1,000 by default and at most"),
        ("cursor" = Option<String>, Query, description = "The `next_cursor` of the page before"),
    ),
    responses((status = 200, description = "What the latest questions teach", body = Lessons)),
)]
pub async fn export_cases(State(gateway): App, caller: Caller, Query(pairs): Pairs) -> Reply<Json<Lessons>> {
    let (log, search) = (Log::of(&gateway, &caller)?, Search::parse(&pairs)?);
    log.lessons(&search.filter, search.limit.unwrap_or(usize::MAX).min(1000)).await.map(Json)
}

/// Read a conversation as one timeline
#[utoipa::path(
    get, path = "/conversations/{id}", tag = "records", params(("id" = String, Path)),
    responses((status = 200, description = "Its routed questions and its calls", body = Timeline)),
)]
pub async fn get_conversation(State(gateway): App, caller: Caller, Path(id): Path<String>) -> Reply<Json<Timeline>> {
    Log::of(&gateway, &caller)?.timeline(&id).await.map(Json)
}
