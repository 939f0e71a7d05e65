//! The queue of pending approvals, and the page of a single approval.

use axum::response::Response;

use super::files::{self, ListedFile};
use crate::{
    approval::{Choice, safe_display},
    console::{
        fields::FormFields,
        request::{PageRequest, PostedForm},
    },
    envelope::Failure,
    http::request::Path,
    json::{JsonText, json_text},
    store::approvals::{Approval, ApprovalFilter, ApprovalStatus},
    task::off_async_threads,
};

/// How many of the latest approvals are read for the list of those that are no longer pending.
const MAX_RECENT: u32 = 25;
/// The most files of one approval in the queue. Its own page has them all.
const MAX_FILES_IN_QUEUE: usize = 10;

/// Returns the approval as JSON, with its arguments and these of its files as the rows that an approver reads.
fn with_rows(approval: &Approval, files: &[ListedFile]) -> JsonText {
    off_async_threads(approval.arguments.size(), || {
        let rows = JsonText::of(&safe_display::rows(approval.arguments.view()));
        let files = json_text!({"listed": files, "more": (approval.files.len() - files.len())});
        JsonText::of(&Approval { arguments: rows, ..approval.clone() }).with_field("files", Some(files.view()))
    })
}

pub async fn queue(request: PageRequest, query: FormFields) -> Response {
    let context = async {
        let list = |status, before, limit| {
            request.gateway.approvals.list(
                &request.caller,
                ApprovalFilter { status, before, ..Default::default() },
                limit,
            )
        };
        let (pending, next_cursor) = list(Some(ApprovalStatus::Pending), query.given("cursor"), 50).await?;
        let (mut recent, _) = list(None, None, MAX_RECENT).await?;
        recent.retain(|approval| approval.status != ApprovalStatus::Pending);
        recent.iter_mut().for_each(|approval| approval.files.clear());
        let in_queue = |approval: &Approval| {
            let first = &approval.files[..approval.files.len().min(MAX_FILES_IN_QUEUE)];
            // An approval keeps its files for as long as it is pending.
            with_rows(approval, &files::rows(first, approval.on_behalf_of.as_deref(), |_| true))
        };
        let pending: Vec<_> = pending.iter().map(in_queue).collect();
        Ok(json_text!({"pending": pending, "next_cursor": next_cursor, "recent": recent}))
    };
    request.show("approvals.html", context).await
}

pub async fn show(request: PageRequest, Path(id): Path<String>) -> Response {
    request.show("approval.html", context(&request, &id)).await
}

async fn context(request: &PageRequest, id: &str) -> Result<JsonText, Failure> {
    let approvals = &request.gateway.approvals;
    let approval = approvals.get(&request.caller, id).await?;
    let pending = ApprovalFilter { status: Some(ApprovalStatus::Pending), ..Default::default() };
    let (pending, next_cursor) = approvals.list(&request.caller, pending, 2).await?;
    let others_wait = next_cursor.is_some() || pending.iter().any(|other| other.id != approval.id);
    let files = files::as_now_kept(request, &approval.files, approval.on_behalf_of.as_deref()).await?;
    Ok(json_text!({"approval": with_rows(&approval, &files), "others_wait": others_wait}))
}

/// Records the decision and redirects to the approval's own page. Going back to the queue would move the next
/// approval's buttons under the pointer.
pub async fn decide(Path(id): Path<String>, PostedForm(request, form): PostedForm) -> Response {
    let decided = async {
        let choice = match form.text("choice") {
            "approve" => Choice::Approve,
            "deny" => Choice::Deny,
            _ => return Err(Failure::invalid("Choose Approve or Deny.")),
        };
        let approval = request.gateway.approvals.decide(&request.caller, &id, choice, form.given("note")).await?;
        // Agreeing with an earlier decision is no error to the API, but a person would think that their note was saved.
        let is_own = approval.decided_by.as_deref() == Some(&*request.caller.name)
            && approval.note.as_deref() == form.given("note");
        if is_own { Ok(format!("/ui/approvals/{}", approval.id)) } else { Err(approval.too_late()) }
    };
    request.submit(decided, "approval.html", context(&request, &id)).await
}
