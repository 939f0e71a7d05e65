//! `/skills`: reports which skills are loaded, and why any of them is not.

use std::sync::Arc;

use axum::{Json, body::Body, extract::State, http::HeaderMap};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::{IntoParams, ToSchema};

use super::{
    ApiResult, GatewayState,
    body::{self, Received},
    request::{Path, Query},
};
use crate::{
    call::Upstream,
    catalog::{self, Catalog, CatalogEntry, EntrySwitches, HeldDefinition, Problem, Status, access},
    envelope::{Code, Failure},
    gateway::Gateway,
    route,
    runtime::Confinement,
    skill::{Diagnostic, Kind, Skill},
    store::{events::NewEvent, replicas::ReplicaState, revisions::PastRevision},
    text,
    trust::{Caller, Role},
};

const MAX_SUMMARY_CHARS: usize = 120;
const MAX_INDEX_KEYWORDS: usize = 8;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct SkillsQuery {
    /// `index` gives each serving skill's `name`, `summary`, `keywords` and `revision`, for a system prompt.
    view: Option<View>,
}

#[derive(PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum View {
    Full,
    Index,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
pub enum Listing {
    Full(Box<Skills>),
    Index(SkillIndex),
}

#[derive(Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SkillIndex {
    skills: Vec<IndexLine>,
}

#[derive(Serialize, ToSchema)]
pub struct IndexLine {
    name: String,
    summary: String,
    keywords: Vec<String>,
    revision: String,
}

#[derive(Serialize, ToSchema)]
pub struct Skills {
    skills: Vec<ListedSkill>,
    sandbox: Confinement,
    routing: route::State,
    /// The services that those skills name in `depends_on`.
    upstreams: Vec<Upstream>,
    /// Faults of a whole skill directory or git source. An admin also sees those of the configuration file.
    problems: Vec<Problem>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Skill)]
pub struct ListedSkill {
    name: String,
    tool_name: String,
    /// Of the revision that serves.
    version: Option<String>,
    revision: Option<String>,
    status: Status,
    /// Where it is on the mount.
    path: String,
    diagnostics: Vec<Diagnostic>,
}

#[derive(Serialize, ToSchema)]
pub struct SkillDetails {
    #[serde(flatten)]
    listed: ListedSkill,
    description: Option<String>,
    /// As a model may see them.
    parameters: Option<Value>,
    output: Option<Value>,
    kind: Option<Kind>,
    /// Whether every call needs an approval.
    confirmation_required: Option<bool>,
    /// The manifest's condition, if only some calls need one. A policy may ask for one too.
    confirmation_when: Option<String>,
    /// What its MCP server or OpenAPI URL now says, if nobody has accepted that. Only admins and auditors see it.
    #[schema(value_type = Option<HeldDefinition>)]
    held: Option<Arc<HeldDefinition>>,
    /// Who has disabled or pinned it. Only admins and auditors see that.
    switches: Option<EntrySwitches>,
    /// Newest first. Null while the database is down.
    history: Option<Vec<PastRevision>>,
    replicas: Option<Vec<ReplicaState>>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Acceptance {
    /// The `digest` of what was reviewed. If something else is held by now, nothing is accepted.
    digest: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct Accepted {
    accepted: Vec<ListedSkill>,
}

/// List the skills and their diagnostics
#[utoipa::path(
    get, path = "/skills", tag = "skills", params(SkillsQuery),
    responses((status = 200, description = "The skills that the caller may use", body = Listing)),
)]
pub async fn list_skills(
    State(gateway): GatewayState,
    caller: Caller,
    Query(query): Query<SkillsQuery>,
) -> Json<Listing> {
    if query.view != Some(View::Index) {
        return Json(Listing::Full(
            describe_skills(&gateway, &gateway.loader.catalog().for_caller(&caller), &caller).into(),
        ));
    }
    let catalog = gateway.loader.loaded().await.for_caller(&caller);
    let lines: Vec<_> =
        catalog.serving().filter(|skill| access::may_call(&caller, skill)).map(|it| index_line(it)).collect();
    Json(Listing::Index(SkillIndex { skills: lines }))
}

/// Rescan the mounts now
#[utoipa::path(
    post, path = "/skills/reload", tag = "skills",
    responses((status = 200, description = "The rescan is live on this replica", body = Skills)),
)]
pub async fn reload_skills(State(gateway): GatewayState, caller: Caller) -> ApiResult<Json<Skills>> {
    caller.require(Role::Admin)?;
    // The mounts can be read without the database, and the store logs that it is down.
    let event = NewEvent { kind: "skills.reloaded", by: Some(&caller.name), details: json!({}), ..NewEvent::default() };
    _ = gateway.store.record_event(&event).await;
    if !gateway.loader.reload().await {
        return Err(Failure::new(
            Code::Timeout,
            "A skill directory did not answer in time. The old catalog still serves.",
        ));
    }
    Ok(Json(describe_skills(&gateway, &gateway.loader.catalog().for_caller(&caller), &caller)))
}

/// Show one skill, its revisions, and what each replica serves
#[utoipa::path(
    get, path = "/skills/{name}", tag = "skills", params(("name" = String, Path, description = "A name or a tool name")),
    responses((status = 200, description = "The skill", body = SkillDetails)),
)]
pub async fn get_skill(
    State(gateway): GatewayState,
    caller: Caller,
    Path(name): Path<String>,
) -> ApiResult<Json<SkillDetails>> {
    describe_skill(&gateway, &gateway.loader.catalog().for_caller(&caller), &caller, &name).await.map(Json)
}

/// Accept a definition that is new or has changed upstream
#[utoipa::path(
    post, path = "/skills/{name}/accept", tag = "skills", request_body = Option<Acceptance>,
    params(("name" = String, Path, description = "A member, or a collection for all its members that are held")),
    responses((status = 200, description = "The definitions are pinned, and live on this replica", body = Accepted)),
)]
pub async fn accept_definition(
    State(gateway): GatewayState,
    caller: Caller,
    Path(name): Path<String>,
    headers: HeaderMap,
    body: Body,
) -> ApiResult<Json<Accepted>> {
    let Received { content: Acceptance { digest }, .. } = body::fields(body, &headers, &gateway, &caller).await?;
    let names = catalog::accept(&gateway.loader, &gateway.store, &caller, &name, digest.as_deref()).await?;
    let catalog = gateway.loader.catalog();
    Ok(Json(Accepted { accepted: names.iter().filter_map(|name| catalog.find(name)).map(listed).collect() }))
}

/// Builds the body of `GET /skills/{name}`, which the console shows too.
pub async fn describe_skill(
    gateway: &Gateway,
    catalog: &Catalog,
    caller: &Caller,
    name: &str,
) -> ApiResult<SkillDetails> {
    let entry = catalog.find(name).filter(|entry| access::may_see(caller, entry));
    let entry = entry.ok_or_else(|| access::unknown(catalog, caller, name))?;
    let skill = entry.serving.as_deref();
    Ok(SkillDetails {
        listed: listed(entry),
        description: skill.map(|skill| skill.description.clone()),
        parameters: skill.map(|skill| skill.parameters.visible().clone()),
        output: skill.and_then(|skill| Some(skill.output.as_ref()?.schema().clone())),
        kind: skill.map(|skill| skill.kind),
        confirmation_required: skill.map(|skill| skill.confirmation_required),
        confirmation_when: skill.and_then(|skill| Some(skill.confirmation_when.as_ref()?.source().into())),
        held: entry.held.clone().filter(|_| caller.has(Role::Auditor)),
        switches: caller.has(Role::Auditor).then(|| entry.switches.clone()),
        history: gateway.store.revision_history(&entry.name).await.ok(),
        replicas: gateway.store.replica_states(&entry.name).await.ok(),
    })
}

/// Builds the body of `GET /skills`, which the console shows too. Problems of a whole directory or git source are shown
/// only to a caller with no allow list.
pub fn describe_skills(gateway: &Gateway, catalog: &Catalog, caller: &Caller) -> Skills {
    let allowed = catalog.serving().filter(|skill| caller.allows(&skill.name));
    let upstreams: std::collections::BTreeSet<_> = allowed.flat_map(|skill| &skill.depends_on).collect();
    let of_config = if caller.has(Role::Admin) { gateway.reconfigurer.problems() } else { Vec::new() };
    Skills {
        skills: catalog.entries().iter().filter(|entry| access::may_see(caller, entry)).map(listed).collect(),
        sandbox: gateway.runtime.confinement().clone(),
        upstreams: upstreams.into_iter().map(|name| gateway.calls.upstreams.describe(name)).collect(),
        routing: gateway.router.state().borrow().clone(),
        problems: if caller.allows_all() { [catalog.problems(), &of_config].concat() } else { Vec::new() },
    }
}

pub fn listed(entry: &CatalogEntry) -> ListedSkill {
    ListedSkill {
        name: entry.name.clone(),
        tool_name: entry.tool_name.clone(),
        version: entry.serving.as_ref().and_then(|skill| skill.version.clone()),
        revision: entry.serving.as_ref().map(|skill| skill.revision.clone()),
        status: entry.status,
        path: entry.path.clone(),
        diagnostics: entry.diagnostics.clone(),
    }
}

/// Summarizes a skill by the first sentence of its description and a few keywords.
fn index_line(skill: &Skill) -> IndexLine {
    let line = text::single_spaced(&skill.description);
    let sentence_end = [". ", "。"].iter().filter_map(|stop| Some(line.find(stop)? + stop.trim_end().len())).min();
    let summary = text::clip(&line[..sentence_end.unwrap_or(line.len())], MAX_SUMMARY_CHARS);
    let keywords = skill.trigger_keywords.iter().chain(&skill.tags).take(MAX_INDEX_KEYWORDS).cloned().collect();
    IndexLine { name: skill.name.clone(), summary: summary.into(), keywords, revision: skill.revision.clone() }
}
