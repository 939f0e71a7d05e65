//! The queue of approvals.

use axum::response::{IntoResponse, Redirect, Response};
use serde_json::json;

use crate::{
    approval::Choice,
    console::{
        form::Fields,
        session::{Posted, Visit},
    },
    envelope::Failure,
    http::request::Path,
    store::approvals::{ApprovalFilter, ApprovalStatus},
};

const RECENT: u32 = 25;

pub async fn queue(visit: Visit, query: Fields) -> Response {
    let context = async {
        let list = |status, before, limit| {
            visit.gateway.approvals.list(&visit.caller, ApprovalFilter { status, before, ..Default::default() }, limit)
        };
        let (pending, next_cursor) = list(Some(ApprovalStatus::Pending), query.given("cursor"), 50).await?;
        let (mut recent, _) = list(None, None, RECENT).await?;
        recent.retain(|approval| approval.status != ApprovalStatus::Pending);
        Ok(json!({"pending": pending, "next_cursor": next_cursor, "recent": recent}))
    };
    visit.show("approvals.html", context).await
}

pub async fn decide(Path(id): Path<String>, Posted(visit, form): Posted) -> Response {
    let choice = match form.text("choice") {
        "approve" => Choice::Approve,
        "deny" => Choice::Deny,
        _ => return visit.error(&Failure::invalid("Choose Approve or Deny.")),
    };
    let decided = visit.gateway.approvals.decide(&visit.caller, &id, choice, form.given("note")).await;
    decided.map_or_else(|failure| visit.error(&failure), |_| Redirect::to("/ui/approvals").into_response())
}
