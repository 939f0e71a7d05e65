//! `/healthz` and `/readyz`, which need no key.

use axum::{Json, extract::State};
use serde::Serialize;
use utoipa::ToSchema;

use super::{App, Reply};
use crate::envelope::{Code, Failure};

#[derive(Serialize, ToSchema)]
pub struct Health {
    status: &'static str,
}

/// Whether the process answers
#[utoipa::path(
    get, path = "/healthz", tag = "probes", security(()),
    responses((status = 200, description = "It does", body = Health)),
)]
pub async fn healthz() -> Json<Health> {
    Json(Health { status: "ok" })
}

/// Whether this replica should get calls
#[utoipa::path(
    get, path = "/readyz", tag = "probes", security(()),
    responses((status = 200, description = "The first scan is live and the database answers", body = Health)),
)]
pub async fn readyz(State(gateway): App) -> Reply<Json<Health>> {
    if gateway.stopping.is_cancelled() {
        return Err(Failure::new(Code::Overloaded, "The gateway is shutting down."));
    }
    gateway.store.check()?;
    if !gateway.loader.is_ready() {
        return Err(Failure::new(Code::SkillUnavailable, "The gateway is still loading its skills.").retryable(true));
    }
    Ok(Json(Health { status: "ready" }))
}
