//! The routes for monitoring: `/healthz` and `/readyz`, which need no key, and `/metrics`, which needs an auditor's.

use std::collections::BTreeSet;

use axum::{Json, extract::State, http::header, response::IntoResponse};
use serde::Serialize;
use strum::VariantArray;
use utoipa::ToSchema;

use super::{ApiResult, GatewayState};
use crate::{
    catalog::Status,
    envelope::{Code, Failure},
    gateway::Gateway,
    store,
    telemetry::metrics::{BudgetReading, GaugeReading},
    trust::{Caller, Role},
};

#[derive(Serialize, ToSchema)]
pub struct Health {
    status: &'static str,
}

/// Check that the process is alive
#[utoipa::path(
    get, path = "/healthz", tag = "probes", security(()),
    responses((status = 200, description = "The process is alive", body = Health)),
)]
pub async fn healthz() -> Json<Health> {
    Json(Health { status: "ok" })
}

/// Check that this replica is ready for calls
#[utoipa::path(
    get, path = "/readyz", tag = "probes", security(()),
    responses((status = 200, description = "The skills are loaded and the database answers", body = Health)),
)]
pub async fn readyz(State(gateway): GatewayState) -> ApiResult<Json<Health>> {
    if gateway.stopping.is_cancelled() {
        return Err(Failure::new(Code::Overloaded, "The gateway is shutting down."));
    }
    gateway.store.check_afresh().await?;
    if !gateway.loader.is_ready() {
        return Err(Failure::new(Code::SkillUnavailable, "The gateway is still loading its skills.").retryable(true));
    }
    Ok(Json(Health { status: "ready" }))
}

/// Read the metrics, in the format of Prometheus
#[utoipa::path(
    get, path = "/metrics", tag = "probes",
    responses((status = 200, description = "The metrics of this replica, over all projects", content_type = "text/plain", body = String)),
)]
pub async fn metrics(State(gateway): GatewayState, caller: Caller) -> ApiResult<impl IntoResponse> {
    caller.require(Role::Auditor)?;
    if !caller.allows_all() {
        return Err(Failure::new(Code::Forbidden, "Metrics name every skill, so they need a key with no allow list."));
    }
    let unlabelled = |name, help, value: Option<i64>| GaugeReading {
        name,
        help,
        label: None,
        values: value.map(|it| (String::new(), it)).into_iter().collect(),
    };
    let (catalog, backlog) = (gateway.loader.catalog(), gateway.store.backlog().await.ok());
    let count =
        |status: Status| (status.to_string(), catalog.entries().iter().filter(|it| it.status == status).count() as i64);
    let upstreams: BTreeSet<_> = catalog.serving().flat_map(|skill| &skill.depends_on).collect();
    let breaker_is_open = |name: &String| (name.clone(), gateway.calls.upstreams.check([name]).is_err().into());
    let readings = vec![
        GaugeReading {
            name: "skills",
            help: "Skills, by status",
            label: Some("status"),
            values: Status::VARIANTS.iter().copied().map(count).collect(),
        },
        GaugeReading {
            name: "upstream_open",
            help: "Whether an upstream's circuit breaker refuses calls",
            label: Some("upstream"),
            values: upstreams.into_iter().map(breaker_is_open).collect(),
        },
        unlabelled("calls_in_progress", "Calls that run or wait", Some(gateway.calls.in_progress() as i64)),
        unlabelled(
            "memory_reserved_bytes",
            "How much of `limits.memory` is in use",
            Some(gateway.memory.used() as i64),
        ),
        unlabelled(
            "memory_waiting",
            "Requests and results that wait for memory",
            Some(gateway.memory.waiting() as i64),
        ),
        unlabelled(
            "config_refused",
            "Whether the configuration file's latest content was refused",
            Some(gateway.reconfigurer.error().is_some().into()),
        ),
        unlabelled(
            "config_awaiting_restart",
            "Settings that have changed in the file and need a restart",
            Some(gateway.settings.config().written.awaiting_restart().len() as i64),
        ),
        unlabelled("store_up", "Whether the database answers", Some(gateway.store.check().is_ok().into())),
        unlabelled("writes_in_doubt", "Writes that wait to be resolved, on all replicas", backlog.map(|it| it.0)),
        unlabelled("approvals_pending", "Approvals that wait for a decision, on all replicas", backlog.map(|it| it.1)),
    ];
    Ok((
        [(header::CONTENT_TYPE, prometheus_client::encoding::prometheus_text::CONTENT_TYPE)],
        gateway.telemetry.metrics.encode(readings, &read_budgets(&gateway).await.unwrap_or_default()),
    ))
}

async fn read_budgets(gateway: &Gateway) -> store::Result<Vec<BudgetReading>> {
    // The store ranks accounts by totals that may include amounts which have just expired, so it is asked for several.
    const FULLEST: u32 = 20;
    let mut readings = Vec::new();
    for budget in &gateway.settings.current().rules.budgets {
        let balances = gateway.store.balances(&budget.rule.name, budget.per, None, None, FULLEST).await?;
        let spent = balances.into_iter().next().map(|balance| balance.spent);
        readings.push(BudgetReading {
            name: budget.rule.name.clone(),
            max: budget.max.to_f64(),
            is_nearly_spent: spent.as_ref().is_some_and(|spent| *spent >= budget.warn_from),
            spent: spent.unwrap_or_default().to_f64(),
        });
    }
    Ok(readings)
}
