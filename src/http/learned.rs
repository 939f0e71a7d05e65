//! `/learned`: the requests from which the router has learned.

use axum::{Json, extract::State};

use super::{
    ApiResult, GatewayState,
    request::{self, Query},
};
use crate::{
    audit::{
        AuditLog,
        learned::{DeletedExamples, LearnedExamples},
    },
    store::learning::ExampleFilter,
    trust::Caller,
};

/// List what the router has learned
///
/// An auditor sees its own project's examples, and an admin everyone's.
#[utoipa::path(
    get, path = "/learned", tag = "records", params(ExampleFilter),
    responses((status = 200, description = "One page of examples", body = LearnedExamples)),
)]
pub async fn list_learned(
    State(gateway): GatewayState,
    caller: Caller,
    Query(filter): Query<ExampleFilter>,
) -> ApiResult<Json<LearnedExamples>> {
    let limit = request::limit(filter.limit)? as usize;
    AuditLog::for_caller(&gateway, &caller)?.list_learned(filter, limit).await.map(Json)
}

/// Delete what the router has learned
///
/// It deletes every example that the same filters list, and needs at least one filter. `cursor` and `limit` are refused.
#[utoipa::path(
    delete, path = "/learned", tag = "records", params(ExampleFilter),
    responses((status = 200, description = "How many examples were deleted", body = DeletedExamples)),
)]
pub async fn delete_learned(
    State(gateway): GatewayState,
    caller: Caller,
    Query(filter): Query<ExampleFilter>,
) -> ApiResult<Json<DeletedExamples>> {
    AuditLog::for_caller(&gateway, &caller)?.delete_learned(filter).await.map(Json)
}
