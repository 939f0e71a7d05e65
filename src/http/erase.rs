//! `/erase`: removes an end user's data.

use axum::{Json, body::Body, extract::State, http::HeaderMap};

use super::{ApiResult, GatewayState, body};
use crate::{
    call::erasure::{EraseRequest, Erased},
    trust::{Caller, Role},
};

/// Erase an end user's data in one project
///
/// The user's arguments, results, logs, notes, files and questions are removed for good. Records and keys stay, so no
/// write runs again.
#[utoipa::path(
    post, path = "/erase", tag = "records", request_body = EraseRequest,
    responses((status = 200, description = "The data is gone, unless this was a dry run", body = Erased)),
)]
pub async fn erase_user(
    State(gateway): GatewayState,
    caller: Caller,
    headers: HeaderMap,
    body: Body,
) -> ApiResult<Json<Erased>> {
    caller.require(Role::Admin)?;
    let request = body::fields(body, &headers, &gateway, &caller).await?;
    gateway.calls.erasures.erase(&caller, request.content).await.map(Json)
}
