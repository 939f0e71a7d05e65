//! `/skills`: what is loaded, and why not.

use axum::{Json, extract::State};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::{IntoParams, ToSchema};

use super::{
    App, Reply,
    request::{Path, Query},
};
use crate::{
    call::Upstream,
    catalog::{Catalog, Entry, Problem, Status, resolve},
    envelope::{Code, Failure},
    gateway::Gateway,
    route,
    runtime::Confinement,
    skill::{Diagnostic, Kind, Skill},
    store::revisions::{PastRevision, ReplicaState},
    text,
    trust::{Caller, Role},
};

const SUMMARY_CHARS: usize = 120;
const KEYWORDS: usize = 8;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Options {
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
    Index(Index),
}

#[derive(Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = SkillIndex)]
pub struct Index {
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
    skills: Vec<Listed>,
    sandbox: Confinement,
    routing: route::State,
    /// The services that those skills name in `depends_on`.
    upstreams: Vec<Upstream>,
    /// Faults of a whole skill directory or git source.
    problems: Vec<Problem>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Skill)]
struct Listed {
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
#[schema(as = SkillDetails)]
pub struct Details {
    #[serde(flatten)]
    listed: Listed,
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
    get, path = "/skills", tag = "skills", params(Options),
    responses((status = 200, description = "The skills that the caller may use", body = Listing)),
)]
pub async fn list_skills(State(gateway): App, caller: Caller, Query(options): Query<Options>) -> Json<Listing> {
    if options.view != Some(View::Index) {
        return Json(Listing::Full(skills(&gateway, &gateway.loader.catalog(), &caller).into()));
    }
    let catalog = gateway.loader.loaded().await;
    let lines: Vec<_> =
        catalog.serving().filter(|skill| resolve::may_call(&caller, skill)).map(|it| index_line(it)).collect();
    Json(Listing::Index(Index { skills: lines }))
}

/// Rescan the mounts now
#[utoipa::path(
    post, path = "/skills/reload", tag = "skills",
    responses((status = 200, description = "The rescan is live on this replica", body = Skills)),
)]
pub async fn reload_skills(State(gateway): App, caller: Caller) -> Reply<Json<Skills>> {
    caller.require(Role::Admin)?;
    if !gateway.loader.reload().await {
        return Err(Failure::new(
            Code::Timeout,
            "A skill directory did not answer in time. The old catalog still serves.",
        ));
    }
    Ok(Json(skills(&gateway, &gateway.loader.catalog(), &caller)))
}

/// Show one skill, its revisions, and what each replica serves
#[utoipa::path(
    get, path = "/skills/{name}", tag = "skills", params(("name" = String, Path, description = "A name or a tool name")),
    responses((status = 200, description = "The skill", body = Details)),
)]
pub async fn get_skill(State(gateway): App, caller: Caller, Path(name): Path<String>) -> Reply<Json<Details>> {
    details(&gateway, &gateway.loader.catalog(), &caller, &name).await.map(Json)
}

pub async fn details(gateway: &Gateway, catalog: &Catalog, caller: &Caller, name: &str) -> Reply<Details> {
    let entry = catalog.find(name).filter(|entry| caller.allows(&entry.name));
    let entry = entry.ok_or_else(|| resolve::unknown(catalog, caller, name))?;
    let skill = entry.serving.as_deref();
    Ok(Details {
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

pub fn skills(gateway: &Gateway, catalog: &Catalog, caller: &Caller) -> Skills {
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

fn listed(entry: &Entry) -> Listed {
    Listed {
        name: entry.name.clone(),
        tool_name: entry.tool_name.clone(),
        version: entry.serving.as_ref().and_then(|skill| skill.version.clone()),
        revision: entry.serving.as_ref().map(|skill| skill.revision.clone()),
        status: entry.status,
        path: entry.path.clone(),
        diagnostics: entry.diagnostics.clone(),
    }
}

fn index_line(skill: &Skill) -> IndexLine {
    let line = skill.description.split_whitespace().collect::<Vec<_>>().join(" ");
    let sentence_end = [". ", "。"].iter().filter_map(|stop| Some(line.find(stop)? + stop.trim_end().len())).min();
    let summary = text::clip(&line[..sentence_end.unwrap_or(line.len())], SUMMARY_CHARS);
    let keywords = skill.trigger_keywords.iter().chain(&skill.tags).take(KEYWORDS).cloned().collect();
    IndexLine { name: skill.name.clone(), summary: summary.into(), keywords, revision: skill.revision.clone() }
}
