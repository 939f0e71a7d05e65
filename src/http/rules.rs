//! `/policies` and `/budgets`: the operator's rules, what they have spent, and what a new policy would do.

use axum::{Json, body::Body, extract::State, http::HeaderMap};
use serde::Deserialize;
use utoipa::ToSchema;

use super::{
    ApiResult, GatewayState,
    audit::{FilterParams, QueryPairs},
    body,
    request::{self, Query},
};
use crate::{
    audit::{
        AuditLog,
        policy_trial::PolicyTrial,
        rules::{BudgetFilter, Budgets, Policies},
        search::AuditSearch,
    },
    config::{self, Globs, PolicyAction},
    trust::{Caller, Role},
};

/// An entry of the `policies` setting. Only `skills` is needed.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(examples(json!({"skills": ["refund"], "when": "params.amount > 200"})))]
struct NewPolicy {
    /// The policy's name. The default is `new`.
    name: Option<String>,
    /// The names or globs of the skills that it covers.
    #[schema(value_type = Vec<String>)]
    skills: Globs,
    /// Limits it to these projects.
    #[schema(value_type = Option<Vec<String>>)]
    projects: Option<Globs>,
    /// Limits it to these callers.
    #[schema(value_type = Option<Vec<String>>)]
    callers: Option<Globs>,
    /// The condition. Without one, the policy applies to every call that it covers.
    when: Option<String>,
    /// What it does to a call that meets the condition. The default is `deny`.
    then: Option<PolicyAction>,
    /// What a refusal tells the model.
    message: Option<String>,
}

/// List the policies in effect
#[utoipa::path(
    get, path = "/policies", tag = "rules",
    responses((status = 200, description = "The policies of the auditor's project, or all of them for an admin", body = Policies)),
)]
pub async fn list_policies(State(gateway): GatewayState, caller: Caller) -> ApiResult<Json<Policies>> {
    AuditLog::for_caller(&gateway, &caller)?.policies().map(Json)
}

/// Try a policy on the records of past calls
///
/// It takes the filters of `/audit`. Nothing runs, and the policy does not take effect.
#[utoipa::path(
    post, path = "/policies/try", tag = "rules", request_body = NewPolicy,
    params(
        FilterParams,
        ("limit" = Option<u32>, Query, description = "The most calls to list: 50 by default, and at most 1,000"),
        ("cursor" = Option<String>, Query, description = "The `next_cursor` of the reply before"),
    ),
    responses((status = 200, description = "The calls to which the policy would have applied", body = PolicyTrial)),
)]
pub async fn try_policy(
    State(gateway): GatewayState,
    caller: Caller,
    Query(pairs): QueryPairs,
    headers: HeaderMap,
    body: Body,
) -> ApiResult<Json<PolicyTrial>> {
    caller.require(Role::Admin)?;
    let (log, search) = (AuditLog::for_caller(&gateway, &caller)?, AuditSearch::parse(&pairs)?);
    let new: NewPolicy = body::fields(body, &headers, &gateway, &caller).await?.content;
    let policy = config::Policy {
        name: new.name.unwrap_or("new".into()),
        skills: new.skills,
        projects: new.projects.unwrap_or_else(Globs::all),
        callers: new.callers.unwrap_or_else(Globs::all),
        when: new.when,
        then: new.then.unwrap_or(PolicyAction::Deny),
        message: new.message,
    };
    log.try_policy(&policy, search.filter.clone(), search.page_size()).await.map(Json)
}

/// List the budgets, with what has been spent of each
#[utoipa::path(
    get, path = "/budgets", tag = "rules", params(BudgetFilter),
    responses((status = 200, description = "The accounts of the auditor's project, or all for an admin", body = Budgets)),
)]
pub async fn list_budgets(
    State(gateway): GatewayState,
    caller: Caller,
    Query(filter): Query<BudgetFilter>,
) -> ApiResult<Json<Budgets>> {
    AuditLog::for_caller(&gateway, &caller)?.budgets(&filter, request::limit(filter.limit)?).await.map(Json)
}
