//! `/config`: shows and reloads the settings of the replica that gets the request.

use axum::{Json, extract::State};

use super::{ApiResult, GatewayState};
use crate::{reconfigure::Configuration, trust::Caller};

/// Show the settings in effect, and where each came from
#[utoipa::path(
    get, path = "/config", tag = "config",
    responses((status = 200, description = "This replica's settings, with secrets masked", body = Configuration)),
)]
pub async fn get_config(State(gateway): GatewayState, caller: Caller) -> ApiResult<Json<Configuration>> {
    gateway.reconfigurer.describe(&caller).map(Json)
}

/// Read the configuration file now
#[utoipa::path(
    post, path = "/config/reload", tag = "config",
    responses((status = 200, description = "The file is in effect on this replica", body = Configuration)),
)]
pub async fn reload_config(State(gateway): GatewayState, caller: Caller) -> ApiResult<Json<Configuration>> {
    gateway.reconfigurer.reload_for(&caller).await.map(Json)
}
