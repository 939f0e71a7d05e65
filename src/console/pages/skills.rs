//! The list of skills, and the content of a skill's page.

use std::collections::BTreeSet;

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
        skill_filter::{self, SkillText},
    },
    envelope::Failure,
    http::{self, request::Path},
    provider::{Definition, Provider},
    skill::tool_name,
    task::blocking,
};

const PAGE_SIZE: usize = 100;

pub async fn list(request: PageRequest, query: FormFields) -> Response {
    let catalog = request.catalog();
    let mut listed = json!(http::skills::describe_skills(&request.gateway, &catalog, &request.caller));
    let mut skills = listed["skills"].as_array_mut().map(std::mem::take).unwrap_or_default();
    let statuses: BTreeSet<_> = skills.iter().filter_map(|skill| skill["status"].as_str()).map(String::from).collect();
    skills.retain(|skill| query.given("status").is_none_or(|wanted| wanted.split(',').any(|it| skill["status"] == it)));
    // Skills that are not ready come first, since they need attention.
    skills.sort_by_key(|skill| skill["status"] == "ready");

    // A disabled skill must still be found by what it says of itself.
    let revision = |skill: &Value| {
        let entry = catalog.find(skill["name"].as_str()?)?;
        entry.serving.as_deref().or(entry.newest.as_deref().filter(|_| entry.status == catalog::Status::Disabled))
    };
    let text = |skill: &Value| {
        let described = revision(skill).into_iter().flat_map(|it| [&it.description].into_iter().chain(&it.tags));
        SkillText::new(
            skill["name"].as_str().unwrap_or_default(),
            described.map(String::as_str).chain(skill["status"].as_str()),
        )
    };
    let texts: Vec<_> = skills.iter().map(text).collect();
    let filter = query.text("q").to_owned();
    let found = blocking(move || skill_filter::matching(&filter, &texts)).await;

    // A page that has ceased to exist, because skills were removed, gives way to the last one.
    let pages = found.len().div_ceil(PAGE_SIZE).max(1);
    let page = query.text("page").parse().unwrap_or(1).clamp(1, pages);
    let row = |position: &usize| {
        let (mut row, revision) = (skills[*position].clone(), revision(&skills[*position]));
        (row["description"], row["kind"]) =
            (json!(revision.map(|it| &it.description)), json!(revision.map(|it| it.kind)));
        row
    };
    let skipped = (page - 1) * PAGE_SIZE;
    let context = json!({
        "skills": found.iter().skip(skipped).take(PAGE_SIZE).map(row).collect::<Value>(), "statuses": statuses,
        "found": found.len(), "skipped": skipped, "page": page, "pages": pages, "catalog": listed,
    });
    request.show("skills.html", async { Ok(context) }).await
}

/// Builds the template context of a skill's page, with its form filled in as it was `sent`.
pub async fn context(request: &PageRequest, name: &str, sent: &FormFields) -> Result<Value, Failure> {
    let (gateway, catalog) = (&request.gateway, request.catalog());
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
    let form_key = sent.given("key").map_or_else(|| Uuid::now_v7().to_string(), String::from);
    Ok(json!({
        "skill": details,
        "collection": catalog.find(name).and_then(|entry| entry.collection()),
        "keys": {"key": form_key, "last_key": sent.text("last_key")},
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
