//! The body that the webhook gets for an event.

use std::time::Duration;

use crate::{
    file_info::distinct_ids,
    json::{JsonText, json_text},
    store::{
        self, Store,
        approvals::{Approval, ApprovalStatus},
        event_types::BUDGET_WARNING,
        feed::FeedEvent,
    },
};

/// A larger event leaves out the arguments, since many receivers take only small bodies.
const MAX_EVENT_BYTES: usize = 32 << 10;

/// An approval's arguments and note are read only now, so what has been masked or erased meanwhile is not sent.
pub async fn payload(store: &Store, event: &FeedEvent) -> store::Result<JsonText> {
    let FeedEvent { id, kind, details, .. } = event;
    if kind == BUDGET_WARNING {
        let budget = JsonText::of(details).with_field("notify", None);
        return Ok(json_text!({"id": id, "type": kind, "budget": budget}));
    }
    let Some(status) = kind.strip_prefix("approval.").and_then(|status| status.parse().ok()) else {
        return Ok(JsonText::of(event));
    };
    let approval_id = details["approval_id"].as_str().unwrap_or_default();
    let Some(approval) = store.approval(approval_id).await? else {
        let what_is_left = json_text!({
            "id": approval_id, "status": status, "skill": event.skill, "caller": event.caller, "project": event.project,
        });
        return Ok(json_text!({"id": id, "type": kind, "approval": what_is_left}));
    };
    if approval.status == ApprovalStatus::Pending && !approval.files.is_empty() {
        // The receiver may fetch the files at once, and the request that opened the approval may not have got this far.
        let time_left = (approval.expires_at - store::now()).to_std().unwrap_or(Duration::ZERO);
        store.hold_files_for_approval(&distinct_ids(&approval.files), approval_id, time_left).await?;
    }
    let approval = as_it_was(approval, status);
    let body = |approval: &Approval| json_text!({"id": id, "type": kind, "approval": approval});
    let whole = (approval.arguments.size() <= MAX_EVENT_BYTES).then(|| body(&approval));
    let without_arguments = || body(&Approval { arguments: JsonText::NULL, ..approval });
    Ok(whole.filter(|whole| whole.size() <= MAX_EVENT_BYTES).unwrap_or_else(without_arguments))
}

/// The approval at the moment when it got this status. By the time of a delivery it may have moved on.
fn as_it_was(approval: Approval, status: ApprovalStatus) -> Approval {
    let approval = Approval { status, invocation_id: None, ..approval };
    match status {
        ApprovalStatus::Pending => Approval { decided_by: None, decided_at: None, note: None, ..approval },
        _ => approval,
    }
}
