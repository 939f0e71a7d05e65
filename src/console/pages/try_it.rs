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
    skill::Skill,
};

/// The `reason` of the calls that the form makes.
pub const REASON: &str = "tried in the console";

/// The skill's page, with an empty form.
///
/// A browser is sent on to an address that names the form, so that Back and a reload return to the same form.
pub async fn show(request: PageRequest, Path(name): Path<String>, query: FormFields, headers: HeaderMap) -> Response {
    let is_browser = headers.get(header::ACCEPT).is_some_and(|types| types.as_bytes().starts_with(b"text/html"));
    let is_write =
        access::skill(&request.catalog(), &request.caller, &name).is_ok_and(|skill| skill.is_possible_write());
    if is_browser && is_write && query.given("form").is_none() {
        return Redirect::to(&format!("?form={}", Uuid::now_v7())).into_response();
    }
    let mut empty = FormFields::default();
    empty.add("key", query.text("form"));
    request.show("skill.html", skills::context(&request, &name, &empty)).await
}

/// Reads the form into `sent`, in either of the ways in which a browser sends it, with the checks against CSRF.
async fn receive(
    request: &mut PageRequest,
    name: &str,
    headers: &HeaderMap,
    mut body: Body,
    sent: &mut FormFields,
) -> Result<(), Failure> {
    if !http::upload::is_form(headers) {
        *sent = request.read_unchecked_form(headers, body).await?;
        return request.check_token(sent);
    }
    let received = async {
        let skill = access::skill(&request.catalog(), &request.caller, name)?;
        upload::receive(request, &skill, headers, &mut body, sent).await
    };
    Box::pin(received).await.inspect_err(|_| http::body::discard(body, headers))
}

pub async fn send(mut request: PageRequest, Path(name): Path<String>, headers: HeaderMap, body: Body) -> Response {
    let mut sent = FormFields::default();
    let received = receive(&mut request, &name, &headers, body, &mut sent).await;
    let skill = access::skill(&request.catalog(), &request.caller, &name);
    let skill = skill.and_then(|skill| form::restore_kept_values(&request, &skill, &mut sent).map(|()| skill));
    let tried = async { run(&request, &*received.and(skill)?, &sent).await };
    match tried.await {
        Ok(context) => request.show("skill.html", async { Ok(context) }).await,
        Err(failure) => request.show_again("skill.html", &failure, skills::context(&request, &name, &sent)).await,
    }
}

/// Makes the call that the form describes, and returns the context of the page with its answer.
async fn run(request: &PageRequest, skill: &Skill, sent: &FormFields) -> Result<JsonText, Failure> {
    let (memory, limits) = (&request.gateway.memory, &request.gateway.config.limits);
    let mut arguments = JsonText::from(form::arguments(skill, sent, limits.nesting)?);
    let form_key = sent.given("key").map_or_else(|| Uuid::now_v7().to_string(), String::from);
    let dry_run = sent.given("dry_run").is_some();
    let is_write = skill.is_possible_write() && !dry_run;
    // The arguments are normalized first, so that typing out a default gives the same key as leaving it empty.
    if is_write && arguments.view().is_object() {
        arguments = call::normalized(skill, &arguments, memory, limits, &mut Vec::new()).await.unwrap_or(arguments);
    }
    // A form that is sent again uploads its files again, under new ids.
    let identity = call::file_arguments::by_content(&skill.parameters, &arguments);
    let first_key =
        request.gateway.calls.fingerprint(&json_text!({"form": form_key, "skill": skill.name, "arguments": identity}));
    // A read gets a new key each time, so that its answer is never an old one.
    let key = if is_write { write_key(sent, &first_key).into() } else { Uuid::now_v7().to_string() };

    let (shown_arguments, _) = call::masked(&arguments, memory, limits, |tree| skill.mask(tree)).await?;
    let dry_run = if dry_run { DryRunMode::Always } else { DryRunMode::Never };
    let mut answer =
        invoke(request, Call { key: Some(key.clone()), dry_run, ..Call::new(&skill.name, arguments) }).await;
    if answer.meta.dry_run {
        answer.data = call::masked(&answer.data, memory, limits, |tree| skill.mask(tree)).await?.0;
    }

    let mut context = skills::context(request, &skill.name, sent).await?;
    context["keys"] = json!({
        "key": form_key,
        "last_key": if is_write { &key } else { sent.text("last_key") },
        "again": (is_write && has_known_outcome(&answer)).then(|| format!("{first_key}.{}", Uuid::now_v7())),
    });
    // The answer of a write must be shown even if the database can no longer say which files it has.
    let owner = request.caller.principal(request.caller.end_user.as_deref());
    context["files"] = json!(files::of_call(request, owner, shown_arguments.view(), &answer.files).await.ok());
    Ok(JsonText::from(context).with_field("answer", Some(JsonText::of(&answer).view())))
}

/// Makes a call as whoever has signed in.
pub async fn invoke(request: &PageRequest, call: Call) -> Envelope {
    let (on_behalf_of, memory) = (request.caller.end_user.as_deref().map(String::from), request.memory.clone());
    let settings = request.gateway.settings.current();
    let origin = Arc::new(Origin { on_behalf_of, memory, ..Origin::new(request.caller.clone(), settings) });
    request.gateway.calls.invoke(&origin, Call { reason: Some(REASON.into()), ..call }).await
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
