//! The pages that show the audit log.

use axum::response::Response;

use crate::{
    approval::safe_display,
    audit::{
        AuditLog,
        search::{AuditSearch, Delivery, parse_cursor},
    },
    console::{fields::FormFields, request::PageRequest},
    envelope::Failure,
    http,
    json::json_text,
    store::RecordFilter,
};

const DOUBTS_PER_PAGE: usize = 50;

impl PageRequest {
    pub(super) fn log(&self) -> Result<AuditLog<'_>, Failure> {
        AuditLog::for_caller(&self.gateway, &self.caller)
    }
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
        let (records, totals) =
            tokio::join!(log.search(&search.filter, search.page_size()), log.totals(&search.filter));
        // The records are worth showing even if they could not be counted.
        Ok(json_text!({"records": records?, "totals": totals.ok()}))
    };
    request.show_search("audit.html", context).await
}

/// Turns the search form into the API's filters. The form has one box for all arguments, such as `order=81,
/// store=london`, and each of them becomes an `arg.NAME` filter.
fn filters(query: &FormFields) -> Result<Vec<(String, String)>, Failure> {
    let mut filters = query.trimmed();
    filters.retain(|(name, _)| name != "argument");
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

pub async fn doubt(request: PageRequest, query: FormFields) -> Response {
    let context = async {
        let cursor = query.given("cursor").map(parse_cursor).transpose()?;
        let filter = RecordFilter { in_doubt: Some(true), cursor, ..RecordFilter::default() };
        let records = request.log()?.search(&filter, DOUBTS_PER_PAGE).await?;
        let rows: Vec<_> = records.items.iter().map(|record| safe_display::rows(record.arguments.view())).collect();
        Ok(json_text!({"records": records, "rows": rows}))
    };
    request.show("doubt.html", context).await
}
