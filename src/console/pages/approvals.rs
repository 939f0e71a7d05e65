//! The queue of approvals, and the page of each.

use axum::response::{IntoResponse, Redirect, Response};
use serde_json::{Value, json};

use crate::{
    approval::{Choice, legible},
    console::{
        form::Fields,
        session::{Posted, Visit},
    },
    envelope::Failure,
    http::request::Path,
    store::approvals::{Approval, ApprovalFilter, ApprovalStatus},
};

const RECENT: u32 = 25;

fn with_rows(approval: &Approval) -> Value {
    let mut shown = json!(approval);
    shown["arguments"] = json!(legible::rows(&approval.arguments));
    shown
}

pub async fn queue(visit: Visit, query: Fields) -> Response {
    let context = async {
        let list = |status, before, limit| {
            visit.gateway.approvals.list(&visit.caller, ApprovalFilter { status, before, ..Default::default() }, limit)
        };
        let (pending, next_cursor) = list(Some(ApprovalStatus::Pending), query.given("cursor"), 50).await?;
        let (mut recent, _) = list(None, None, RECENT).await?;
        recent.retain(|approval| approval.status != ApprovalStatus::Pending);
        let pending: Value = pending.iter().map(with_rows).collect();
        Ok(json!({"pending": pending, "next_cursor": next_cursor, "recent": recent}))
    };
    visit.show("approvals.html", context).await
}

pub async fn show(visit: Visit, Path(id): Path<String>) -> Response {
    let context = async {
        let approvals = &visit.gateway.approvals;
        let approval = approvals.get(&visit.caller, &id).await?;
        let pending = ApprovalFilter { status: Some(ApprovalStatus::Pending), ..Default::default() };
        let (pending, next_cursor) = approvals.list(&visit.caller, pending, 2).await?;
        let others_wait = next_cursor.is_some() || pending.iter().any(|other| other.id != approval.id);
        Ok(json!({"approval": with_rows(&approval), "others_wait": others_wait}))
    };
    visit.show("approval.html", context).await
}

/// Leads to the decided approval's own page. In the queue, the next one's buttons would move under the pointer.
pub async fn decide(Path(id): Path<String>, Posted(visit, form): Posted) -> Response {
    let choice = match form.text("choice") {
        "approve" => Choice::Approve,
        "deny" => Choice::Deny,
        _ => return visit.error(&Failure::invalid("Choose Approve or Deny.")),
    };
    let decided = visit.gateway.approvals.decide(&visit.caller, &id, choice, form.given("note")).await;
    decided.map_or_else(
        |failure| visit.error(&failure),
        |approval| Redirect::to(&format!("/ui/approvals/{}", approval.id)).into_response(),
    )
}
