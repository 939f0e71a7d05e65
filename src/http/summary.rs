//! `/conversations/{id}/summary`: a conversation's calls as text for a prompt.

use axum::{
    extract::State,
    http::{HeaderMap, header},
    response::IntoResponse,
};
use serde::Deserialize;
use utoipa::IntoParams;

use super::{
    ApiResult, GatewayState,
    request::{self, Path, Query},
};
use crate::{
    audit::{AuditLog, summary::DEFAULT_CHARS},
    trust::Caller,
};

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct SummaryQuery {
    /// The most characters in the text: 4,000 by default, and at least 50. It never has more than 100,000.
    #[param(minimum = 50)]
    chars: Option<usize>,
}

/// Summarize a conversation's calls, as text for a prompt
///
/// An agent gets its own calls for the end user that `X-On-Behalf-Of` names. The last line says what is left out.
#[utoipa::path(
    get, path = "/conversations/{id}/summary", tag = "records", params(("id" = String, Path), SummaryQuery),
    responses((status = 200, description = "The summary: what is still open, and what the calls did", body = String, content_type = "text/plain")),
)]
pub async fn get_summary(
    State(gateway): GatewayState,
    caller: Caller,
    Path(id): Path<String>,
    Query(query): Query<SummaryQuery>,
    headers: HeaderMap,
) -> ApiResult<impl IntoResponse> {
    let (log, end_user) = (AuditLog::for_caller(&gateway, &caller)?, request::end_user(&caller, &headers)?);
    let text = log.summary(&id, end_user, query.chars.unwrap_or(DEFAULT_CHARS)).await?;
    // The text depends on headers, and is stale after the next call.
    Ok(([(header::CACHE_CONTROL, "no-store")], text))
}
