//! The forms on a skill's page with which an admin disables, enables, pins and unpins it.

use axum::response::Response;

use super::skills;
use crate::{
    catalog::{CatalogEntry, Switching},
    console::{
        fields::FormFields,
        request::{PageRequest, PostedForm},
    },
    envelope::Failure,
    http::request::Path,
    skill::tool_name,
};

/// `action` is the last part of the API's route for the same change.
pub async fn change(Path((name, action)): Path<(String, String)>, PostedForm(request, form): PostedForm) -> Response {
    let changed = async {
        send(&request, form.given("collection").unwrap_or(&name), &action, &form).await?;
        // A skill that is on no mount leaves the catalog when it is unpinned.
        let is_listed = request.gateway.loader.catalog().find(&name).is_some();
        Ok(if is_listed { format!("/ui/skills/{}", tool_name(&name)) } else { "/ui/skills".into() })
    };
    request.submit(changed, "skill.html", skills::context(&request, &name, &FormFields::default())).await
}

async fn send(request: &PageRequest, name: &str, action: &str, form: &FormFields) -> Result<(), Failure> {
    let PageRequest { gateway, caller, .. } = request;
    let switching =
        Switching { loader: &gateway.loader, store: &gateway.store, caller, name, reason: form.given("reason") };
    let except = form.text("except").lines().filter(|line| !line.trim().is_empty()).map(String::from);
    let switched = match action {
        "disable" => {
            switching.disable().await.and_then(|entries| check_was_first(&switching, &entries).map(|()| entries))
        }
        "enable" => switching.enable().await,
        "pin" => switching.pin(form.given("revision"), &Vec::from_iter(except)).await,
        "unpin" => switching.unpin().await,
        _ => Err(Failure::invalid("A skill can be disabled, enabled, pinned or unpinned.")),
    };
    switched.map(drop)
}

/// A skill that was disabled already keeps the first admin's reason, which the second must not take for their own.
fn check_was_first(switching: &Switching, entries: &[CatalogEntry]) -> Result<(), Failure> {
    let own = (&*switching.caller.name, switching.reason.map(str::trim).filter(|reason| !reason.is_empty()));
    let mut standing = entries.iter().filter_map(|entry| entry.switches.disabled.as_ref());
    match standing.find(|it| tool_name(&it.name) == tool_name(switching.name)).map(|it| &it.set) {
        Some(first) if (&*first.by, first.reason.as_deref()) != own => {
            Err(Failure::invalid(format!("`{}` has disabled it already, and that reason stands.", first.by)))
        }
        _ => Ok(()),
    }
}
