//! The page on which an admin sees what is stored of an end user, and erases it.

use axum::response::Response;
use serde_json::{Value, json};
use url::form_urlencoded;

use crate::{
    call::erasure::{EraseRequest, Erased},
    console::{
        fields::FormFields,
        request::{PageRequest, PostedForm},
    },
    envelope::Failure,
    trust::Role,
};

pub async fn show(request: PageRequest, query: FormFields) -> Response {
    match request.caller.require(Role::Admin) {
        Ok(()) => request.show_search("erase.html", context(&request, &query)).await,
        Err(failure) => request.show_error(&failure),
    }
}

pub async fn erase(PostedForm(request, form): PostedForm) -> Response {
    let erased = async {
        request.caller.require(Role::Admin)?;
        if form.text("confirmation") != form.text("on_behalf_of") {
            return Err(Failure::invalid("That is not the user's name, so nothing was erased."));
        }
        let user = send(&request, &form, false).await?.user;
        let pairs = [("on_behalf_of", user.on_behalf_of), ("project", user.project)];
        Ok(format!("/ui/erase?{}", form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish()))
    };
    request.submit(erased, "erase.html", context(&request, &form)).await
}

async fn context(request: &PageRequest, fields: &FormFields) -> Result<Value, Failure> {
    request.caller.require(Role::Admin)?;
    if fields.given("on_behalf_of").is_none() {
        return Ok(json!({}));
    }
    let stored = send(request, fields, true).await?;
    Ok(json!({"last": request.gateway.store.last_erasure_of(&stored.user).await?, "stored": stored}))
}

async fn send(request: &PageRequest, fields: &FormFields, dry_run: bool) -> Result<Erased, Failure> {
    let (on_behalf_of, project) = (fields.text("on_behalf_of").into(), fields.given("project").map(String::from));
    let compact = (!dry_run && fields.given("compact").is_some()).then_some(true);
    let erasure = EraseRequest { on_behalf_of, project, dry_run, compact };
    request.gateway.calls.erasures.erase(&request.caller, erasure).await
}
