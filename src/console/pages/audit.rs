//! The pages that show the audit log.

use axum::response::{IntoResponse, Redirect, Response};
use serde_json::json;

use crate::{
    approval::safe_display,
    audit::{
        AuditLog,
        search::{AuditSearch, Delivery},
    },
    console::{fields::FormFields, request::PageRequest},
    envelope::Failure,
    http,
    json::json_text,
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

pub async fn search(request: PageRequest, query: FormFields) -> Response {
    let parsed = filters(&query).and_then(|filters| AuditSearch::parse(&filters));
    let search = match parsed {
        Ok(search @ AuditSearch { delivery: Delivery::Export(format), .. }) => {
            match http::audit::download(request.gateway.clone(), request.caller.clone(), search, format).await {
                Ok(download) => return download,
                Err(failure) => Err(failure),
            }
        }
        other => other,
    };
    let context = async {
        let (log, search) = (request.log()?, search?);
        Ok(json_text!({"records": log.search(&search.filter, search.page_size()).await?}))
    };
    request.show_search("audit.html", context).await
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
