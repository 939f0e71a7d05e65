//! The page of one call, and its forms, which replay, rate or resolve it.

use axum::response::Response;

use super::files;
use crate::{
    audit::{feedback::Opinion, resolve::Verdict},
    console::request::{PageRequest, PostedForm},
    envelope::Failure,
    http::request::Path,
    json::{JsonText, json_text},
    store::RecordFilter,
};

/// The page links to a search for the rest of a call's steps.
const MAX_STEPS: usize = 200;

pub fn address(id: &str) -> String {
    format!("/ui/invocations/{id}")
}

pub async fn show(request: PageRequest, Path(id): Path<String>) -> Response {
    request.show("invocation.html", context(&request, &id)).await
}

async fn context(request: &PageRequest, id: &str) -> Result<JsonText, Failure> {
    let log = request.log()?;
    let mut record = log.find(id).await?;
    let steps = RecordFilter { parent_id: Some(record.id.clone()), oldest_first: true, ..RecordFilter::default() };
    let steps = log.search(&steps, MAX_STEPS).await?;
    request.gateway.store.restore_result(&mut record).await?;
    let catalog = request.catalog();
    let live = record.skill.as_ref().and_then(|name| catalog.find(name)?.serving.as_ref());
    let arguments = record.effective_arguments();
    let files = files::of_call(request, record.principal(), arguments.view(), &record.files).await?;
    let feedback = log.list_feedback(&[("invocation_id".into(), record.id.clone())]).await?;
    let record = log.with_details(record).await?;
    Ok(json_text!({
        "is_live": live.is_some(), "is_read": live.is_some_and(|skill| !skill.is_possible_write()),
        "steps": steps, "record": record, "files": files, "feedback": feedback,
    }))
}

pub async fn replay(Path(id): Path<String>, PostedForm(request, _): PostedForm) -> Response {
    match async { request.log()?.replay(&id, None).await }.await {
        Ok(replay) => request.show("replay.html", async { Ok(json_text!({"id": id, "replay": replay})) }).await,
        Err(failure) => request.show_again("invocation.html", &failure, context(&request, &id)).await,
    }
}

pub async fn feedback(Path(id): Path<String>, PostedForm(request, form): PostedForm) -> Response {
    let given = |name| form.given(name).map(|text| text.trim().to_owned());
    let rating = serde_json::from_value(given("rating").into()).unwrap_or_default();
    let opinion = Opinion { rating, expected_skill: given("expected_skill"), note: given("note") };
    let saved = async { request.log()?.give_feedback(&id, opinion).await.map(|_| address(&id)) };
    request.submit(saved, "invocation.html", context(&request, &id)).await
}

pub async fn resolve(Path(id): Path<String>, PostedForm(request, form): PostedForm) -> Response {
    let resolved = async {
        let outcome = serde_json::from_value(form.text("outcome").into())
            .map_err(|_| Failure::invalid("Say whether the write took effect."))?;
        let data =
            JsonText::read(form.given("data").unwrap_or("null").as_bytes(), request.gateway.config.limits.nesting);
        let data = data.map_err(|error| Failure::invalid(format!("The result must be JSON: {error}.")))?;
        let note = form.text("note");
        let record = request.log()?.resolve(&id, Verdict { outcome, note: note.into(), data: data.clone() }).await?;
        // Agreeing with an earlier resolution is no error to the API, but a person would think that theirs was saved.
        let has_data = record.result_is_digest || record.result == data;
        match &record.resolution {
            // An erased record keeps neither the note nor the data.
            Some(first) if first.resolved_by == *request.caller.name && record.erased => Ok(address(&id)),
            Some(first) if first.resolved_by != *request.caller.name || first.note != note || !has_data => {
                Err(first.too_late())
            }
            _ => Ok(address(&id)),
        }
    };
    request.submit(resolved, "invocation.html", context(&request, &id)).await
}
