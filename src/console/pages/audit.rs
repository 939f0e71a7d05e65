//! The pages that read the audit log.

use axum::response::{IntoResponse, Redirect, Response};
use serde_json::{Value, json};
use url::form_urlencoded::Serializer;

use crate::{
    approval::legible,
    audit::{
        Log,
        feedback::Opinion,
        resolve::Verdict,
        search::{self, Search},
    },
    console::{
        form::Fields,
        session::{Posted, Visit},
    },
    envelope::Failure,
    http::{self, request::Path},
    store::{
        Filter,
        approvals::{ApprovalFilter, ApprovalStatus},
    },
};

/// Of a list on a page that has no next one.
const MAX_LISTED: usize = 200;

impl Visit {
    fn log(&self) -> Result<Log<'_>, Failure> {
        Log::of(&self.gateway, &self.caller)
    }

    /// Leads back to the invocation's page, so that a reload sends no form again.
    async fn act<T>(&self, id: &str, action: impl Future<Output = Result<T, Failure>>) -> Response {
        match action.await {
            Ok(_) => Redirect::to(&format!("/ui/invocations/{id}")).into_response(),
            Err(failure) => self.error(&failure),
        }
    }
}

fn in_doubt() -> Filter {
    Filter { in_doubt: Some(true), ..Filter::default() }
}

pub async fn overview(visit: Visit, query: Fields) -> Response {
    let Ok(log) = visit.log() else { return Redirect::to("/ui/approvals").into_response() };
    let context = async {
        let since = query.given("since").unwrap_or("24h");
        let stats = log.stats(&Search::parse(&[("since".into(), since.into())])?).await?;
        let pending = ApprovalFilter { status: Some(ApprovalStatus::Pending), ..Default::default() };
        let pending = visit.gateway.approvals.list(&visit.caller, pending, MAX_LISTED as u32).await;
        let catalog = visit.gateway.loader.catalog();
        Ok(json!({
            "since": since, "stats": stats,
            "pending": pending.map_or(0, |(approvals, _)| approvals.len()),
            "doubts": log.search(&in_doubt(), MAX_LISTED).await?.items.len(),
            "catalog": http::skills::skills(&visit.gateway, &catalog, &visit.caller),
        }))
    };
    visit.show("overview.html", context).await
}

pub async fn search(visit: Visit, query: Fields) -> Response {
    let kept = query.0.iter().filter(|(name, _)| name != "cursor");
    let mut context = json!({
        "form": query.json(),
        "statuses": search::statuses().collect::<Value>(),
        "query": Serializer::new(String::new()).extend_pairs(kept).finish(),
        "argument": query.0.iter().filter_map(|(name, value)| Some(format!("{}={value}", name.strip_prefix("arg.")?))).chain(query.given("argument").map(String::from)).collect::<Vec<_>>().join(", "),
    });
    let found = async {
        let (log, search) = (visit.log()?, Search::parse(&filters(&query)?)?);
        Ok(match search.format {
            Some(format) => {
                Err(http::audit::download(visit.gateway.clone(), visit.caller.clone(), search, format).await?)
            }
            None => Ok(log.search(&search.filter, search.page()).await?),
        })
    };
    match found.await {
        Ok(Err(download)) => download,
        Ok(Ok(records)) => {
            context["records"] = json!(records);
            visit.show("audit.html", async { Ok(context) }).await
        }
        Err(failure) => visit.refusal("audit.html", &failure, context),
    }
}

/// The form has one box for arguments, such as `order=81, store=london`.
fn filters(query: &Fields) -> Result<Vec<(String, String)>, Failure> {
    let others = query.0.iter().filter(|(name, _)| name != "argument");
    let mut filters: Vec<_> = others.map(|(name, value)| (name.clone(), value.trim().to_owned())).collect();
    let first = filters.len();
    for piece in query.given("argument").into_iter().flat_map(|text| text.split(',')) {
        match (piece.split_once('='), filters[first..].last_mut()) {
            (Some((name, value)), _) => filters.push((format!("arg.{}", name.trim()), value.trim().into())),
            // The comma was part of the value.
            (None, Some((_, value))) => value.extend([",", piece]),
            (None, None) => return Err(Failure::invalid("Write an argument as NAME=VALUE, such as order=81.")),
        }
    }
    Ok(filters)
}

pub async fn conversation(visit: Visit, query: Fields) -> Response {
    let id = query.text("id");
    visit.show("conversation.html", async { Ok(json!({"id": id, "timeline": visit.log()?.timeline(id).await?})) }).await
}

pub async fn doubt(visit: Visit) -> Response {
    let context = async {
        let records = visit.log()?.search(&in_doubt(), MAX_LISTED).await?;
        let rows: Vec<_> = records.items.iter().map(|record| legible::rows(&record.arguments)).collect();
        Ok(json!({"records": records, "rows": rows}))
    };
    visit.show("doubt.html", context).await
}

pub async fn invocation(visit: Visit, Path(id): Path<String>) -> Response {
    let context = async {
        let log = visit.log()?;
        let mut record = log.find(&id).await?;
        visit.gateway.store.restore_result(&mut record).await?;
        let steps = Filter { parent_id: Some(record.id.clone()), oldest_first: true, ..Filter::default() };
        let catalog = visit.gateway.loader.catalog();
        let live = record.skill.as_ref().and_then(|name| catalog.find(name)?.serving.as_ref());
        Ok(json!({
            "is_live": live.is_some(), "is_read": live.is_some_and(|skill| !skill.is_possible_write()),
            "steps": log.search(&steps, MAX_LISTED).await?, "record": log.complete(record).await?,
        }))
    };
    visit.show("invocation.html", context).await
}

pub async fn replay(Path(id): Path<String>, Posted(visit, _): Posted) -> Response {
    visit.show("replay.html", async { Ok(json!({"id": id, "replay": visit.log()?.replay(&id).await?})) }).await
}

pub async fn feedback(Path(id): Path<String>, Posted(visit, form): Posted) -> Response {
    let given = |name| form.given(name).map(|text| text.trim().to_owned());
    let rating = serde_json::from_value(given("rating").into()).unwrap_or_default();
    let opinion = Opinion { rating, expected_skill: given("expected_skill"), note: given("note") };
    visit.act(&id, async { visit.log()?.give_feedback(&id, opinion).await }).await
}

pub async fn resolve(Path(id): Path<String>, Posted(visit, form): Posted) -> Response {
    let resolved = async {
        let outcome = serde_json::from_value(form.text("outcome").into())
            .map_err(|_| Failure::invalid("Say whether the write took effect."))?;
        let data =
            crate::json::parse(form.given("data").unwrap_or("null").as_bytes(), visit.gateway.config.limits.nesting);
        let data = data.map_err(|error| Failure::invalid(format!("The result must be JSON: {error}.")))?;
        visit.log()?.resolve(&id, Verdict { outcome, note: form.text("note").into(), data }).await
    };
    visit.act(&id, resolved).await
}
