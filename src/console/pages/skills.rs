//! The list of skills, the content of a skill's page, and the routing playground.

use axum::response::Response;
use serde_json::{Value, json};
use strum::VariantArray;
use uuid::Uuid;

use crate::{
    catalog::{self, Change},
    console::{
        fields::FormFields,
        form,
        request::{PageRequest, PostedForm},
    },
    envelope::Failure,
    http::{self, request::Path, route},
    provider::{Definition, Provider},
    skill::tool_name,
    trust::Role,
};

/// The most skills shown in the list, which has a search box but no paging.
const MAX_LISTED: usize = 300;

pub async fn list(request: PageRequest, query: FormFields) -> Response {
    let (catalog, wanted) = (request.gateway.loader.catalog(), query.text("q").trim().to_lowercase());
    let mut listed = json!(http::skills::describe_skills(&request.gateway, &catalog, &request.caller));
    let mut skills = listed["skills"].as_array_mut().map(std::mem::take).unwrap_or_default();
    for skill in &mut skills {
        let serving = skill["name"].as_str().and_then(|name| catalog.find(name)?.serving.as_ref());
        (skill["description"], skill["kind"]) =
            (json!(serving.map(|it| &it.description)), json!(serving.map(|it| it.kind)));
    }
    let mentions =
        |skill: &Value, field: &&str| skill[field].as_str().is_some_and(|text| text.to_lowercase().contains(&wanted));
    skills.retain(|skill| ["name", "description", "status"].iter().any(|field| mentions(skill, field)));
    // Skills that are not ready come first, since they need attention.
    skills.sort_by_key(|skill| skill["status"] == "ready");
    let found = skills.len();
    skills.truncate(MAX_LISTED);
    request
        .show("skills.html", async {
            Ok(json!({"q": query.text("q"), "found": found, "skills": skills, "catalog": listed}))
        })
        .await
}

/// Builds the template context of a skill's page, with its form filled in as it was `sent`.
pub async fn context(request: &PageRequest, name: &str, sent: &FormFields) -> Result<Value, Failure> {
    let (gateway, catalog) = (&request.gateway, request.gateway.loader.catalog());
    let details = http::skills::describe_skill(gateway, &catalog, &request.caller, name).await?;
    let skill = catalog.find(name).and_then(|entry| entry.serving.as_ref());
    let tool = |provider: &Provider| {
        let definition = Definition::new(*provider, skill?, gateway.config.limits.description_chars);
        let tool = definition.map(|definition| {
            crate::json::parse(definition.text(None).as_bytes(), crate::json::MAX_NESTING).unwrap_or_default()
        });
        Some(json!({"provider": provider.to_string(), "tool": tool.as_ref().ok(), "problem": tool.as_ref().err()}))
    };
    let held = catalog.find(name).and_then(|entry| entry.held.as_ref());
    // The values are written out here, since the filters for JSON would cut a long one.
    let written =
        |value: &Option<Value>| value.as_ref().map(|it| it.as_str().map_or_else(|| format!("{it:#}"), String::from));
    let as_shown = |change: &Change| json!({"path": change.path, "before": written(&change.before), "after": written(&change.after)});
    let steps = skill.and_then(|skill| skill.pipeline()).map(|pipeline| pipeline.all_steps()).unwrap_or_default();
    Ok(json!({
        "skill": details,
        "keys": {"key": sent.given("key").map_or_else(|| Uuid::now_v7().to_string(), String::from), "last_key": sent.text("last_key")},
        "changes": held.iter().flat_map(|held| &held.changes).map(as_shown).collect::<Value>(),
        "tools": Provider::VARIANTS.iter().filter_map(tool).collect::<Value>(),
        "controls": skill.map(|skill| form::controls(request, skill, sent)),
        "steps": steps.iter().map(|step| json!({"number": step.number, "skill": step.skill})).collect::<Value>(),
    }))
}

/// The form has the digest of what its page showed.
pub async fn accept(Path(name): Path<String>, PostedForm(request, form): PostedForm) -> Response {
    let gateway = &request.gateway;
    let accepted = async {
        let digest = Some(form.text("digest"));
        let names = catalog::accept(&gateway.loader, &gateway.store, &request.caller, &name, digest).await?;
        Ok(format!("/ui/skills/{}", tool_name(&names[0])))
    };
    request.submit(accepted, "skill.html", context(&request, &name, &FormFields::default())).await
}

pub async fn routing(request: PageRequest, query: FormFields) -> Response {
    let routed = async {
        request.caller.require(Role::Agent)?;
        let Some(text) = query.given("query") else { return Ok(None) };
        let comma_list =
            |name| query.given(name).map(|list| list.split(',').map(|word| word.trim().to_owned()).collect::<Vec<_>>());
        let threshold = query.given("threshold").map(|text| text.trim().parse().unwrap_or(f32::NAN));
        let route_request = route::RouteRequest {
            query: text.into(),
            limit: Some(5),
            entities: comma_list("entities").map(Value::from),
            state: query.given("state").map(String::from),
            tags: comma_list("tags"),
            threshold,
            ..Default::default()
        };
        // A query in the playground does not come from an agent, so it is not kept as a routed question.
        route_request.answer(&request.gateway, &request.caller, |_| {}).await.map(Some)
    };
    let context = async {
        let route = routed.await?;
        Ok(json!({"route": route, "state": *request.gateway.router.state().borrow()}))
    };
    request.show_search("routing.html", context).await
}
