//! Disables, enables, pins and unpins skills.

use axum::{Json, body::Body, extract::State, http::HeaderMap};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{
    ApiResult, GatewayState, body,
    request::Path,
    skills::{ListedSkill, listed},
};
use crate::{
    catalog::{CatalogEntry, Switching},
    gateway::Gateway,
    trust::Caller,
};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct Named {
    /// A skill's name or tool name, or a collection's name for all its members
    name: String,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct SwitchRequest {
    /// For the record. Agents do not see it.
    reason: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct PinRequest {
    /// One from the skill's `history`. Without it, the revision that serves is pinned.
    revision: Option<String>,
    /// The names of the callers who get the newest revision all the same.
    except: Option<Vec<String>>,
    /// For the record. Agents do not see it.
    reason: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct Switched {
    /// The skill, or the collection's members, as they are now. After them come any pipelines that the change has stopped.
    skills: Vec<ListedSkill>,
}

impl Named {
    fn switching<'a>(&'a self, gateway: &'a Gateway, caller: &'a Caller, reason: Option<&'a str>) -> Switching<'a> {
        Switching { loader: &gateway.loader, store: &gateway.store, caller, name: &self.name, reason }
    }
}

fn reply(entries: Vec<CatalogEntry>) -> Json<Switched> {
    Json(Switched { skills: entries.iter().map(listed).collect() })
}

/// Switch a skill off
#[utoipa::path(
    post, path = "/skills/{name}/disable", tag = "skills", params(Named), request_body = Option<SwitchRequest>,
    responses((status = 200, description = "The change is in effect on this replica, and on the others within two seconds", body = Switched)),
)]
pub async fn disable_skill(
    State(gateway): GatewayState,
    caller: Caller,
    Path(named): Path<Named>,
    headers: HeaderMap,
    body: Body,
) -> ApiResult<Json<Switched>> {
    let SwitchRequest { reason } = body::fields(body, &headers, &gateway, &caller).await?.content;
    named.switching(&gateway, &caller, reason.as_deref()).disable().await.map(reply)
}

/// Switch a skill on again
#[utoipa::path(
    post, path = "/skills/{name}/enable", tag = "skills", params(Named), request_body = Option<SwitchRequest>,
    responses((status = 200, description = "The change is in effect on this replica, and on the others within two seconds", body = Switched)),
)]
pub async fn enable_skill(
    State(gateway): GatewayState,
    caller: Caller,
    Path(named): Path<Named>,
    headers: HeaderMap,
    body: Body,
) -> ApiResult<Json<Switched>> {
    let SwitchRequest { reason } = body::fields(body, &headers, &gateway, &caller).await?.content;
    named.switching(&gateway, &caller, reason.as_deref()).enable().await.map(reply)
}

/// Serve one revision of a skill, whatever is on the mount
#[utoipa::path(
    post, path = "/skills/{name}/pin", tag = "skills", params(Named), request_body = Option<PinRequest>,
    responses((status = 200, description = "The change is in effect on this replica, and on the others within two seconds", body = Switched)),
)]
pub async fn pin_skill(
    State(gateway): GatewayState,
    caller: Caller,
    Path(named): Path<Named>,
    headers: HeaderMap,
    body: Body,
) -> ApiResult<Json<Switched>> {
    let PinRequest { revision, except, reason } = body::fields(body, &headers, &gateway, &caller).await?.content;
    named
        .switching(&gateway, &caller, reason.as_deref())
        .pin(revision.as_deref(), &except.unwrap_or_default())
        .await
        .map(reply)
}

/// Serve a pinned skill's newest revision again
#[utoipa::path(
    post, path = "/skills/{name}/unpin", tag = "skills", params(Named), request_body = Option<SwitchRequest>,
    responses((status = 200, description = "The change is in effect on this replica, and on the others within two seconds", body = Switched)),
)]
pub async fn unpin_skill(
    State(gateway): GatewayState,
    caller: Caller,
    Path(named): Path<Named>,
    headers: HeaderMap,
    body: Body,
) -> ApiResult<Json<Switched>> {
    let SwitchRequest { reason } = body::fields(body, &headers, &gateway, &caller).await?.content;
    named.switching(&gateway, &caller, reason.as_deref()).unpin().await.map(reply)
}
