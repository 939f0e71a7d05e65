//! `/skills`: reports which skills are loaded, and why any of them is not.

use axum::{Json, extract::State};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::{IntoParams, ToSchema};

use super::{
    ApiResult, GatewayState,
    request::{Path, Query},
};
use crate::{
    call::Upstream,
    catalog::{Catalog, CatalogEntry, Problem, Status, access},
    envelope::{Code, Failure},
    gateway::Gateway,
    route,
    runtime::Confinement,
    skill::{Diagnostic, Kind, Skill},
    store::revisions::{PastRevision, ReplicaState},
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
    /// Faults of a whole skill directory or git source.
    problems: Vec<Problem>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Skill)]
struct ListedSkill {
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
    confirmation_required: Option<bool>,
    /// Newest first. Null while the database is down.
    history: Option<Vec<PastRevision>>,
    replicas: Option<Vec<ReplicaState>>,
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
        return Json(Listing::Full(describe_skills(&gateway, &gateway.loader.catalog(), &caller).into()));
    }
    let catalog = gateway.loader.loaded().await;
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
    if !gateway.loader.reload().await {
        return Err(Failure::new(
            Code::Timeout,
            "A skill directory did not answer in time. The old catalog still serves.",
        ));
    }
    Ok(Json(describe_skills(&gateway, &gateway.loader.catalog(), &caller)))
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
    describe_skill(&gateway, &gateway.loader.catalog(), &caller, &name).await.map(Json)
}

/// Builds the body of `GET /skills/{name}`, which the console shows too.
pub async fn describe_skill(
    gateway: &Gateway,
    catalog: &Catalog,
    caller: &Caller,
    name: &str,
) -> ApiResult<SkillDetails> {
    let entry = catalog.find(name).filter(|entry| caller.allows(&entry.name));
    let entry = entry.ok_or_else(|| access::unknown(catalog, caller, name))?;
    let skill = entry.serving.as_deref();
    Ok(SkillDetails {
        listed: listed(entry),
        description: skill.map(|skill| skill.description.clone()),
        parameters: skill.map(|skill| skill.parameters.visible().clone()),
        output: skill.and_then(|skill| Some(skill.output.as_ref()?.schema().clone())),
        kind: skill.map(|skill| skill.kind),
        confirmation_required: skill.map(|skill| skill.confirmation_required),
        history: gateway.store.revision_history(&entry.name).await.ok(),
        replicas: gateway.store.replica_states(&entry.name).await.ok(),
    })
}

/// Builds the body of `GET /skills`, which the console shows too. Problems of a whole directory or git source are shown
/// only to a caller with no allow list.
pub fn describe_skills(gateway: &Gateway, catalog: &Catalog, caller: &Caller) -> Skills {
    let allowed = catalog.serving().filter(|skill| caller.allows(&skill.name));
    let upstreams: std::collections::BTreeSet<_> = allowed.flat_map(|skill| &skill.depends_on).collect();
    Skills {
        skills: catalog.entries().iter().filter(|entry| caller.allows(&entry.name)).map(listed).collect(),
        sandbox: gateway.runtime.confinement().clone(),
        upstreams: upstreams.into_iter().map(|name| gateway.calls.upstreams.describe(name)).collect(),
        routing: gateway.router.state().borrow().clone(),
        problems: if caller.allows_all() { catalog.problems().to_vec() } else { Vec::new() },
    }
}

fn listed(entry: &CatalogEntry) -> ListedSkill {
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
    let line = skill.description.split_whitespace().collect::<Vec<_>>().join(" ");
    let sentence_end = [". ", "。"].iter().filter_map(|stop| Some(line.find(stop)? + stop.trim_end().len())).min();
    let summary = text::clip(&line[..sentence_end.unwrap_or(line.len())], MAX_SUMMARY_CHARS);
    let keywords = skill.trigger_keywords.iter().chain(&skill.tags).take(MAX_INDEX_KEYWORDS).cloned().collect();
    IndexLine { name: skill.name.clone(), summary: summary.into(), keywords, revision: skill.revision.clone() }
}
