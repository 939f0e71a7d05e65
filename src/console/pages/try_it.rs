//! Runs a skill from its form.
//!
//! A form runs a possible write once for each set of arguments, however often it is sent. It carries three fields for
//! that: `key` names the form and never changes, `last_key` is the idempotency key of the write that it ran last, and
//! `again` is a checkbox whose value is a new key for the same arguments.

use std::sync::Arc;

use axum::{
    body::Body,
    http::{HeaderMap, header},
    response::{IntoResponse, Redirect, Response},
};
use serde_json::json;
use uuid::Uuid;

use super::{files, skills};
use crate::{
    call::{self, Call, DryRunMode, Origin},
    catalog::access,
    console::{fields::FormFields, form, request::PageRequest, upload},
    envelope::{Code, Envelope, Failure},
    http::{self, request::Path},
    json::{JsonText, json_text},
};

/// The skill's page, with an empty form.
///
/// A browser is sent on to an address that names the form, so that Back and a reload return to the same form.
pub async fn show(request: PageRequest, Path(name): Path<String>, query: FormFields, headers: HeaderMap) -> Response {
    let new_key = Uuid::now_v7().to_string();
    let is_browser = headers.get(header::ACCEPT).is_some_and(|types| types.as_bytes().starts_with(b"text/html"));
    let is_write = access::skill(&request.gateway.loader.catalog(), &request.caller, &name)
        .is_ok_and(|skill| skill.is_possible_write());
    if is_browser && is_write && query.given("form").is_none() {
        return Redirect::to(&format!("?form={new_key}")).into_response();
    }
    let context = async {
        let mut context = skills::context(&request, &name, &FormFields::default()).await?;
        context["keys"] = json!({"key": query.given("form").unwrap_or(&new_key)});
        Ok(context)
    };
    request.show("skill.html", context).await
}

/// Reads the form in either of the ways in which a browser sends it, with the checks against CSRF.
async fn receive(
    request: &mut PageRequest,
    name: &str,
    headers: &HeaderMap,
    mut body: Body,
) -> Result<FormFields, Failure> {
    if !http::upload::is_form(headers) {
        let fields = request.read_unchecked_form(headers, body).await?;
        return request.check_token(&fields).map(|()| fields);
    }
    let received = async {
        let skill = access::skill(&request.gateway.loader.catalog(), &request.caller, name)?;
        upload::receive(request, &skill, headers, &mut body).await
    };
    Box::pin(received).await.inspect_err(|_| http::body::discard(body, headers))
}

pub async fn send(mut request: PageRequest, Path(name): Path<String>, headers: HeaderMap, body: Body) -> Response {
    let sent = receive(&mut request, &name, &headers, body).await;
    let tried = async {
        let sent = sent?;
        let skill = access::skill(&request.gateway.loader.catalog(), &request.caller, &name)?;
        let sent = form::with_kept_values(&request, &skill, sent)?;
        let nesting = request.gateway.config.limits.nesting;
        let arguments = form::arguments(&skill, &sent, nesting);
        let form_key = sent.given("key").map_or_else(|| Uuid::now_v7().to_string(), String::from);
        let dry_run = sent.given("dry_run").is_some();
        let is_write = skill.is_possible_write() && !dry_run;
        // The arguments are normalized first, so that typing out a default gives the same key as leaving it empty.
        let (memory, limits) = (&request.gateway.memory, &request.gateway.config.limits);
        let mut arguments = JsonText::from(arguments);
        if is_write && arguments.view().is_object() {
            arguments =
                call::normalized(&skill, &arguments, memory, limits, &mut Vec::new()).await.unwrap_or(arguments);
        }
        // A form that is sent again uploads its files again, under new ids.
        let identity = call::file_arguments::by_content(&skill.parameters, &arguments);
        let first_key = request
            .gateway
            .calls
            .fingerprint(&json_text!({"form": form_key, "skill": skill.name, "arguments": identity}));
        // A read gets a new key each time, so that its answer is never an old one.
        let key = if is_write { write_key(&sent, &first_key).into() } else { Uuid::now_v7().to_string() };

        let (shown_arguments, _) = call::masked(&arguments, memory, limits, |tree| skill.mask(tree)).await?;
        let reason = Some("tried in the console".into());
        let dry_run = if dry_run { DryRunMode::Always } else { DryRunMode::Never };
        let call = Call { key: Some(key.clone()), dry_run, reason, ..Call::new(&skill.name, arguments) };
        let (on_behalf_of, held) = (request.caller.end_user.as_deref().map(String::from), request.memory.clone());
        let origin = Arc::new(Origin { on_behalf_of, memory: held, ..Origin::new(request.caller.clone()) });
        let mut answer = request.gateway.calls.invoke(&origin, call).await;
        if answer.meta.dry_run {
            answer.data = call::masked(&answer.data, memory, limits, |tree| skill.mask(tree)).await?.0;
        }

        let mut context = skills::context(&request, &name, &sent).await?;
        context["keys"] = json!({
            "key": form_key,
            "last_key": if is_write { &key } else { sent.text("last_key") },
            "again": (is_write && has_known_outcome(&answer)).then(|| format!("{first_key}.{}", Uuid::now_v7())),
        });
        // The answer of a write must be shown even if the database can no longer say which files it has.
        let files = files::of_call(&request, origin.principal(), shown_arguments.view(), &answer.files).await;
        context["files"] = json!(files.ok());
        Ok(JsonText::from(context).with_field("answer", Some(JsonText::of(&answer).view())))
    };
    request.show("skill.html", tried).await
}

/// A key for running a write again starts with the key of its first run, so it counts only for the same arguments.
fn write_key<'a>(sent: &'a FormFields, first_key: &'a str) -> &'a str {
    let mut later = ["again", "last_key"].into_iter().filter_map(|field| sent.given(field));
    later.find(|key| key.starts_with(first_key)).unwrap_or(first_key)
}

/// Whether the skill ran, and is neither still running nor in doubt.
fn has_known_outcome(answer: &Envelope) -> bool {
    let is_open = answer.error.as_ref().is_some_and(|it| it.is_in_doubt || it.code == Code::InProgress);
    answer.meta.attempts > 0 && !is_open
}
