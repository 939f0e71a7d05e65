//! The pages that show the audit log, and the forms that replay, rate or resolve a call.

use axum::response::{IntoResponse, Redirect, Response};
use serde_json::{Value, json};
use url::form_urlencoded::Serializer;

use super::files;
use crate::{
    approval::safe_display,
    audit::{
        AuditLog, Records,
        feedback::Opinion,
        resolve::Verdict,
        search::{self, AuditSearch, Delivery},
    },
    console::{
        fields::FormFields,
        request::{PageRequest, PostedForm},
    },
    envelope::Failure,
    http::{self, request::Path},
    json::{JsonText, json_text},
    store::{
        RecordFilter,
        approvals::{ApprovalFilter, ApprovalStatus},
    },
};

/// The most rows shown in a list that has no paging.
const MAX_LISTED: usize = 200;

impl PageRequest {
    pub(super) fn log(&self) -> Result<AuditLog<'_>, Failure> {
        AuditLog::for_caller(&self.gateway, &self.caller)
    }

    /// Runs a form's action and redirects to the invocation's page, so that a reload does not send the form again.
    async fn act_and_redirect<T>(&self, id: &str, action: impl Future<Output = Result<T, Failure>>) -> Response {
        match action.await {
            Ok(_) => Redirect::to(&format!("/ui/invocations/{id}")).into_response(),
            Err(failure) => self.show_error(&failure),
        }
    }
}

fn in_doubt() -> RecordFilter {
    RecordFilter { in_doubt: Some(true), ..RecordFilter::default() }
}

/// The start page. A caller who may not read the log, such as one who only approves, is sent to the approvals.
pub async fn overview(request: PageRequest, query: FormFields) -> Response {
    let Ok(log) = request.log() else { return Redirect::to("/ui/approvals").into_response() };
    let context = async {
        let since = query.given("since").unwrap_or("24h");
        let stats = log.stats(&AuditSearch::parse(&[("since".into(), since.into())])?).await?;
        let pending = ApprovalFilter { status: Some(ApprovalStatus::Pending), ..Default::default() };
        let pending = request.gateway.approvals.list(&request.caller, pending, MAX_LISTED as u32).await;
        let catalog = request.gateway.loader.catalog();
        Ok(json!({
            "since": since, "stats": stats,
            "pending": pending.map_or(0, |(approvals, _)| approvals.len()),
            "nearly_spent": super::rules::nearly_spent(&request).await,
            "doubts": log.search(&in_doubt(), MAX_LISTED).await?.items.len(),
            "catalog": http::skills::describe_skills(&request.gateway, &catalog, &request.caller),
        }))
    };
    request.show("overview.html", context).await
}

enum SearchOutcome {
    Page(Records),
    Download(Response),
}

pub async fn search(request: PageRequest, query: FormFields) -> Response {
    let without_cursor = query.0.iter().filter(|(name, _)| name != "cursor");
    let context = json!({
        "form": query.json(),
        "statuses": search::statuses().collect::<Value>(),
        "query": Serializer::new(String::new()).extend_pairs(without_cursor).finish(),
        "argument": query.0.iter().filter_map(|(name, value)| Some(format!("{}={value}", name.strip_prefix("arg.")?))).chain(query.given("argument").map(String::from)).collect::<Vec<_>>().join(", "),
    });
    let found = async {
        let (log, search) = (request.log()?, AuditSearch::parse(&filters(&query)?)?);
        Ok(match search.delivery {
            Delivery::Export(format) => SearchOutcome::Download(
                http::audit::download(request.gateway.clone(), request.caller.clone(), search, format).await?,
            ),
            Delivery::Page | Delivery::Follow(_) => {
                SearchOutcome::Page(log.search(&search.filter, search.page_size()).await?)
            }
        })
    };
    match found.await {
        Ok(SearchOutcome::Download(download)) => download,
        Ok(SearchOutcome::Page(records)) => {
            let context = JsonText::from(context).with_field("records", Some(JsonText::of(&records).view()));
            drop(records);
            request.show("audit.html", async { Ok(context) }).await
        }
        Err(failure) => request.show_error_on("audit.html", &failure, context),
    }
}

/// Turns the search form into the API's filters. The form has one box for all arguments, such as `order=81,
/// store=london`, and each of them becomes an `arg.NAME` filter.
fn filters(query: &FormFields) -> Result<Vec<(String, String)>, Failure> {
    let others = query.0.iter().filter(|(name, _)| name != "argument");
    let mut filters: Vec<_> = others.map(|(name, value)| (name.clone(), value.trim().to_owned())).collect();
    let first_argument = filters.len();
    for piece in query.given("argument").into_iter().flat_map(|text| text.split(',')) {
        match (piece.split_once('='), filters[first_argument..].last_mut()) {
            (Some((name, value)), _) => filters.push((format!("arg.{}", name.trim()), value.trim().into())),
            // A piece with no `=` means that the comma before it was part of the previous value.
            (None, Some((_, value))) => value.extend([",", piece]),
            (None, None) => return Err(Failure::invalid("Write an argument as NAME=VALUE, such as order=81.")),
        }
    }
    Ok(filters)
}

pub async fn conversation(request: PageRequest, query: FormFields) -> Response {
    let id = query.text("id");
    request
        .show("conversation.html", async { Ok(json_text!({"id": id, "timeline": request.log()?.timeline(id).await?})) })
        .await
}

pub async fn doubt(request: PageRequest) -> Response {
    let context = async {
        let records = request.log()?.search(&in_doubt(), MAX_LISTED).await?;
        let rows: Vec<_> = records.items.iter().map(|record| safe_display::rows(record.arguments.view())).collect();
        Ok(json_text!({"records": records, "rows": rows}))
    };
    request.show("doubt.html", context).await
}

pub async fn invocation(request: PageRequest, Path(id): Path<String>) -> Response {
    let context = async {
        let log = request.log()?;
        let mut record = log.find(&id).await?;
        let steps = RecordFilter { parent_id: Some(record.id.clone()), oldest_first: true, ..RecordFilter::default() };
        let steps = log.search(&steps, MAX_LISTED).await?;
        request.gateway.store.restore_result(&mut record).await?;
        let catalog = request.gateway.loader.catalog();
        let live = record.skill.as_ref().and_then(|name| catalog.find(name)?.serving.as_ref());
        let arguments = if record.normalized.is_null() { &record.arguments } else { &record.normalized };
        let files = files::of_call(&request, record.principal(), arguments.view(), &record.files).await?;
        let record = log.with_details(record).await?;
        Ok(json_text!({
            "is_live": live.is_some(), "is_read": live.is_some_and(|skill| !skill.is_possible_write()),
            "steps": steps, "record": record, "files": files,
        }))
    };
    request.show("invocation.html", context).await
}

pub async fn replay(Path(id): Path<String>, PostedForm(request, _): PostedForm) -> Response {
    request
        .show("replay.html", async { Ok(json_text!({"id": id, "replay": request.log()?.replay(&id, None).await?})) })
        .await
}

pub async fn feedback(Path(id): Path<String>, PostedForm(request, form): PostedForm) -> Response {
    let given = |name| form.given(name).map(|text| text.trim().to_owned());
    let rating = serde_json::from_value(given("rating").into()).unwrap_or_default();
    let opinion = Opinion { rating, expected_skill: given("expected_skill"), note: given("note") };
    request.act_and_redirect(&id, async { request.log()?.give_feedback(&id, opinion).await }).await
}

pub async fn resolve(Path(id): Path<String>, PostedForm(request, form): PostedForm) -> Response {
    let resolved = async {
        let outcome = serde_json::from_value(form.text("outcome").into())
            .map_err(|_| Failure::invalid("Say whether the write took effect."))?;
        let data =
            JsonText::read(form.given("data").unwrap_or("null").as_bytes(), request.gateway.config.limits.nesting);
        let data = data.map_err(|error| Failure::invalid(format!("The result must be JSON: {error}.")))?;
        request.log()?.resolve(&id, Verdict { outcome, note: form.text("note").into(), data }).await
    };
    request.act_and_redirect(&id, resolved).await
}
