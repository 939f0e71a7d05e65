//! The queue of pending approvals, their history, and the page of a single approval.

use axum::response::Response;

use super::{
    files::{self, ListedFile},
    invocation, try_it,
};
use crate::{
    approval::{Choice, safe_display},
    call::Call,
    console::{
        fields::FormFields,
        request::{PageRequest, PostedForm},
    },
    envelope::{Code, Failure},
    http::request::Path,
    json::{JsonText, json_text},
    store::{
        RecordFilter,
        approvals::{Approval, ApprovalFilter, ApprovalStatus},
    },
    task::off_async_threads,
    text::MASK,
    trust::{Caller, Role},
};

const PAGE_SIZE: u32 = 50;
/// How many of the latest approvals are read for the list of those that are no longer pending.
const MAX_RECENT: u32 = 25;
/// The most files of one approval in the queue. Its own page has them all.
const MAX_FILES_IN_QUEUE: usize = 10;

/// How many of a caller's latest refusals are searched for the one that asked for an approval.
const MAX_SEARCHED_REFUSALS: usize = 200;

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
        let (pending, next_cursor) = list(Some(ApprovalStatus::Pending), query.given("cursor"), PAGE_SIZE).await?;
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

pub async fn history(request: PageRequest, query: FormFields) -> Response {
    let context = async {
        let status = query.given("status").map(str::parse).transpose();
        let status = status.map_err(|_| Failure::invalid("That is not the status of an approval."))?;
        let (skill, before) = (query.given("skill").map(str::trim), query.given("cursor"));
        let filter = ApprovalFilter { status, skill, before, ..Default::default() };
        let (mut approvals, next_cursor) = request.gateway.approvals.list(&request.caller, filter, PAGE_SIZE).await?;
        approvals.iter_mut().for_each(|approval| approval.files.clear());
        Ok(json_text!({"approvals": approvals, "next_cursor": next_cursor}))
    };
    request.show_search("approval_history.html", context).await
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
    Ok(json_text!({
        "approval": with_rows(&approval, &files), "others_wait": others_wait,
        "is_own_try": is_tried_by(&request.caller, &approval), "has_whole_arguments": has_whole_arguments(&approval),
        "skill_has_changed": skill_has_changed(request, &approval),
    }))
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
            && (approval.erased || approval.note.as_deref() == form.given("note"));
        if is_own { Ok(format!("/ui/approvals/{}", approval.id)) } else { Err(approval.too_late()) }
    };
    request.submit(decided, "approval.html", context(&request, &id)).await
}

/// Whether the caller asked for the approval from a "Try it" form. Nobody but the caller would repeat such a call.
fn is_tried_by(caller: &Caller, approval: &Approval) -> bool {
    approval.reason.as_deref() == Some(try_it::REASON)
        && (&*approval.caller, &*approval.project) == (&*caller.name, &*caller.project)
        && approval.on_behalf_of.as_deref() == caller.end_user.as_deref()
        && caller.has(Role::Agent)
}

/// An approval holds only for the revision that it was asked for.
fn skill_has_changed(request: &PageRequest, approval: &Approval) -> bool {
    let catalog = request.catalog();
    catalog.find(&approval.skill).and_then(|it| it.serving.as_ref()).is_some_and(|it| it.revision != approval.revision)
}

fn has_whole_arguments(approval: &Approval) -> bool {
    approval.arguments.view().is_object() && !approval.arguments.json().contains(MASK)
}

/// Repeats a call from "Try it" that has been approved, and redirects to its record.
pub async fn run(Path(id): Path<String>, PostedForm(request, _): PostedForm) -> Response {
    let ran = async {
        let approval = request.gateway.approvals.get(&request.caller, &id).await?;
        if !is_tried_by(&request.caller, &approval) || !has_whole_arguments(&approval) {
            return Err(Failure::invalid("This call can only be repeated from where it was made."));
        } else if let Some(invocation_id) = &approval.invocation_id {
            return Ok(invocation::address(invocation_id));
        } else if approval.status != ApprovalStatus::Approved {
            return Err(Failure::invalid(format!("The approval is {}, so the call has not run.", approval.status)));
        } else if skill_has_changed(&request, &approval) {
            return Err(Failure::invalid("The skill has changed since this was approved, so the call has not run."));
        }
        let key = Some(key_of_form(&request, &approval).await?.unwrap_or_else(|| format!("approval-{id}")));
        let answer =
            try_it::invoke(&request, Call { key, ..Call::new(&approval.skill, approval.arguments.clone()) }).await;
        match (answer.meta.invocation_id, answer.error) {
            (None, Some(failure)) => Err(failure),
            (invocation_id, _) => Ok(invocation::address(&invocation_id.unwrap_or_default())),
        }
    };
    request.submit(ran, "approval.html", context(&request, &id)).await
}

/// The key under which the form asked. With the same key, the form gets this run's answer if it is sent afterwards,
/// instead of asking for a second approval.
async fn key_of_form(request: &PageRequest, approval: &Approval) -> Result<Option<String>, Failure> {
    let refusals = RecordFilter {
        caller: Some(approval.caller.clone()),
        skill: Some(approval.skill.clone()),
        status: Some(Code::ConfirmationRequired.as_str().into()),
        ..RecordFilter::default()
    };
    let mut refusals = request.log()?.search(&refusals, MAX_SEARCHED_REFUSALS).await?.items.into_iter();
    Ok(refusals.find(|record| record.requested_approval_id() == Some(&approval.id)).and_then(|it| it.idempotency_key))
}
