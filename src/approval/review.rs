//! Lists, awaits and decides approvals, each under the rights of the caller who asks.

use std::time::Duration;

use serde_json::json;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use super::{Approvals, HIGH_RISK};
use crate::{
    envelope::{Code, Failure},
    principal::Principal,
    store::approvals::{Approval, ApprovalFilter, ApprovalStatus},
    text,
    trust::{Caller, Role, Scope},
};

/// A wait polls the database, ever more slowly. The decision may be made on another replica, and a transaction-mode
/// pooler passes on no notifications.
const FIRST_POLL_INTERVAL: Duration = Duration::from_millis(100);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(1);

const MAX_NOTE_CHARS: usize = 2000;

/// What an approver answers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Choice {
    Approve,
    Deny,
}

fn may_see(caller: &Caller, approval: &Approval) -> bool {
    let on_behalf_of = approval.on_behalf_of.as_deref();
    let owner = Principal { caller: &approval.caller, project: &approval.project, on_behalf_of };
    caller.may_read(Role::Approver, owner) && caller.allows(&approval.skill)
}

impl Approvals {
    /// Returns one page of the approvals that the caller may see, and the cursor of the next page.
    pub async fn list<'a>(
        &self,
        caller: &'a Caller,
        mut filter: ApprovalFilter<'a>,
        limit: u32,
    ) -> Result<(Vec<Approval>, Option<String>), Failure> {
        caller.require_any(&[Role::Agent, Role::Approver])?;
        let restriction = match caller.scope(Role::Approver) {
            Scope::All => None,
            Scope::Project(project) => Some((&mut filter.project, project)),
            Scope::Own(name) => Some((&mut filter.caller, name)),
        };
        // The filter is narrowed to the caller's own project or name. One that asks for another's finds nothing.
        if restriction.is_some_and(|(asked, own)| *asked.get_or_insert(own) != own) {
            return Ok((Vec::new(), None));
        }
        let (mut page, has_more) = self.store.approvals(&filter, limit).await?;
        let cursor = page.last().filter(|_| has_more).map(|last| last.id.clone());
        page.retain(|approval| may_see(caller, approval));
        Ok((page, cursor))
    }

    /// An approval that the caller may not see is `not_found`, like one that does not exist.
    pub async fn get(&self, caller: &Caller, id: &str) -> Result<Approval, Failure> {
        caller.require_any(&[Role::Agent, Role::Approver])?;
        self.store.approval(id).await?.filter(|approval| may_see(caller, approval)).ok_or_else(|| {
            let id = text::clip(id, 60);
            Failure::new(Code::NotFound, format!("This caller has no approval `{id}`. GET /approvals lists them."))
        })
    }

    /// Returns the approval as soon as it is not pending. After `max_wait`, or when the gateway is `stopping`, it
    /// returns the pending approval.
    pub async fn wait(
        &self,
        caller: &Caller,
        id: &str,
        max_wait: Duration,
        stopping: &CancellationToken,
    ) -> Result<Approval, Failure> {
        let deadline = Instant::now() + max_wait;
        // The approval is not kept during the wait, since its arguments may be large.
        match self.get(caller, id).await? {
            approval if approval.status != ApprovalStatus::Pending || max_wait.is_zero() => return Ok(approval),
            pending => drop(pending),
        }
        let mut interval = FIRST_POLL_INTERVAL;
        while Instant::now() < deadline && !stopping.is_cancelled() {
            stopping.run_until_cancelled(sleep_until(deadline.min(Instant::now() + interval))).await;
            if !self.store.approval_is_pending(id).await? {
                break;
            }
            interval = MAX_POLL_INTERVAL.min(interval.mul_f32(1.25));
        }
        self.get(caller, id).await
    }

    /// Approves or denies a call. The first decision is final: sending the same choice again succeeds and changes
    /// nothing.
    pub async fn decide(
        &self,
        caller: &Caller,
        id: &str,
        choice: Choice,
        note: Option<&str>,
    ) -> Result<Approval, Failure> {
        caller.require(Role::Approver)?;
        note.map_or(Ok(()), check_note)?;
        let approval = self.get(caller, id).await?;
        if choice == Choice::Approve {
            check_may_approve(caller, &approval)?;
        }

        let status = if choice == Choice::Approve { ApprovalStatus::Approved } else { ApprovalStatus::Denied };
        if let Some(decided) = self.store.decide_approval(id, status, &caller.name, note).await? {
            Self::log_status(&decided);
            return Ok(decided);
        }
        // The approval was not pending, so read it again to learn why.
        drop(approval);
        let approval = self.get(caller, id).await?;
        match (approval.status, choice) {
            (ApprovalStatus::Approved | ApprovalStatus::Used, Choice::Approve)
            | (ApprovalStatus::Denied, Choice::Deny) => Ok(approval),
            _ => Err(approval.too_late().with("sent", json!({"status": status, "note": note}))),
        }
    }
}

impl Approval {
    /// Tells someone whose decision came too late who was first, and what stands.
    pub fn too_late(&self) -> Failure {
        let id = &self.id;
        let message = match (self.decision(), self.status) {
            (None, _) => format!("Approval {id} has expired. Repeating the call opens a new one."),
            (Some(first), status) => {
                let verb = if status == ApprovalStatus::Denied { "denied" } else { "approved" };
                let note = first.note.map(|note| format!(", with the note {note:?}")).unwrap_or_default();
                let since_then = match status {
                    ApprovalStatus::Used => "That decision stands, and the call has run",
                    ApprovalStatus::Expired => "It has expired unused. Repeating the call opens a new one",
                    _ => "That decision stands, and cannot be changed",
                };
                let (who, when) = (first.decided_by, first.decided_at.format("%F %T UTC"));
                format!("Approval {id} was already {verb} by `{who}` at {when}{note}. {since_then}.")
            }
        };
        Failure::invalid(message)
            .with("status", self.status.to_string())
            .with("decided_by", self.decided_by.clone())
            .with("decided_at", json!(self.decided_at))
            .with("note", self.note.clone())
    }
}

/// Checks that a caller may say yes to an approval that it can see.
pub fn check_may_approve(caller: &Caller, approval: &Approval) -> Result<(), Failure> {
    caller.require(Role::Approver)?;
    // An open gateway has only one caller, so nobody else could approve its calls.
    if approval.risk == HIGH_RISK && approval.caller == *caller.name && !caller.is_local() {
        let message = format!(
            "`{}` has `risk: high`, so the caller that asked for it cannot approve it. Ask another approver.",
            approval.skill
        );
        return Err(Failure::new(Code::Forbidden, message));
    }
    Ok(())
}

/// Checks the length of a note that a person writes beside a decision or a rating.
pub fn check_note(note: &str) -> Result<(), Failure> {
    match note.chars().nth(MAX_NOTE_CHARS) {
        Some(_) => Err(Failure::invalid(format!("`note` may have at most {MAX_NOTE_CHARS} characters. Shorten it."))),
        None => Ok(()),
    }
}
