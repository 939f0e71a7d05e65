//! The start page, with what needs attention and the statistics.

use std::time::Duration;

use axum::response::{IntoResponse, Redirect, Response};
use serde_json::json;

use super::rules;
use crate::{
    audit::search::AuditSearch,
    console::{fields::FormFields, request::PageRequest},
    http,
    store::{
        self, RecordFilter,
        approvals::{ApprovalFilter, ApprovalStatus},
    },
};

/// Past this many pending approvals, the page only says that there are more.
const MAX_PENDING: u32 = 200;

/// A caller who may not read the log, such as one who only approves, is sent to the approvals.
pub async fn show(request: PageRequest, query: FormFields) -> Response {
    let Ok(log) = request.log() else { return Redirect::to("/ui/approvals").into_response() };
    let context = async {
        let since = query.given("since").unwrap_or("24h");
        let mut search = AuditSearch::parse(&[("since".into(), since.into())])?;
        // The links on the page have the same end, so that they find the very calls that were counted.
        search.filter.until = Some(store::now() + Duration::from_millis(1));
        let pending = ApprovalFilter { status: Some(ApprovalStatus::Pending), ..Default::default() };
        let (pending, more_pending) =
            request.gateway.approvals.list(&request.caller, pending, MAX_PENDING).await.unwrap_or_default();
        let catalog = request.catalog();
        Ok(json!({
            "since": since, "stats": log.stats(&search).await?,
            "pending": pending.len(), "more_pending": more_pending.is_some(),
            "nearly_spent": rules::nearly_spent(&request).await,
            "doubts": log.totals(&RecordFilter { in_doubt: Some(true), ..RecordFilter::default() }).await?.calls,
            "catalog": http::skills::describe_skills(&request.gateway, &catalog, &request.caller),
        }))
    };
    request.show("overview.html", context).await
}
