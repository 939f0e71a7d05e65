//! Approvals: a person's consent to one exact call.
//!
//! This file looks approvals up and opens them for the call path, and `review` serves the people who decide them. All
//! of their state is in the database, so any replica can open, decide, await or spend any approval.

mod review;
pub mod safe_display;

use std::{sync::Arc, time::Duration};

pub use review::{Choice, check_may_approve, check_note};
use uuid::Uuid;

use crate::{
    envelope::{Code, Failure},
    file_info::{FileInfo, distinct_ids},
    json::JsonText,
    skill::{Level, Skill},
    store::{
        Decision, Store,
        approvals::{Approval, ApprovalStatus, NewApproval},
    },
    trust::Caller,
};

/// How `risk: high` is stored in an approval.
const HIGH_RISK: &str = "high";

/// How soon the event feed says that an approval has expired.
const EXPIRY_POLL: Duration = Duration::from_secs(1);

/// A call that needs approval.
pub struct ApprovalRequest<'a> {
    /// An HMAC of the principal, the normalized arguments, and the revisions of the skill and its steps. It binds the
    /// approval to this exact call.
    pub binding: &'a str,
    pub caller: &'a Caller,
    pub skill: &'a Skill,
    /// The arguments as the approver will see them: normalized, and with the sensitive ones masked.
    pub arguments: &'a JsonText,
    /// The caller's files that those name.
    pub files: &'a [FileInfo],
    /// The policies that ask for the approval.
    pub policies: &'a [String],
    pub reason: Option<&'a str>,
    pub conversation_id: Option<&'a str>,
    pub on_behalf_of: Option<&'a str>,
    pub expires_after: Duration,
}

/// What the database says about the approval of one call.
pub enum ApprovalLookup {
    /// The call is approved, and the approval has not been spent. The call's claim will spend it.
    Approved(Decision),
    /// The call must not run. Its approval is pending (`confirmation_required`), or was denied (`approval_denied`, with
    /// the decision).
    Refused(Failure, Option<Decision>),
    /// The call has no approval, or only one that has expired or been spent.
    Absent,
}

/// Opens, looks up and decides approvals.
pub struct Approvals {
    store: Store,
}

impl Approvals {
    pub fn new(store: Store) -> Arc<Self> {
        Arc::new(Self { store })
    }

    /// Looks up the approval of the call with this [`binding`](ApprovalRequest::binding).
    pub async fn look_up(&self, binding: &str) -> Result<ApprovalLookup, Failure> {
        let Some(approval) = self.store.standing_approval(binding).await? else { return Ok(ApprovalLookup::Absent) };
        if approval.status == ApprovalStatus::Pending {
            // The request that opened it may have lost the database before it had done this.
            self.hold_files(&approval).await?;
        }
        Ok(match (approval.status, approval.decision()) {
            (ApprovalStatus::Approved, Some(decision)) => ApprovalLookup::Approved(decision),
            (_, decision) => ApprovalLookup::Refused(refusal(&approval), decision),
        })
    }

    /// Opens a pending approval, unless a racing request just has. Returns the failure with which to answer the call.
    pub async fn open(&self, request: ApprovalRequest<'_>) -> Failure {
        let ApprovalRequest { caller, skill, .. } = request;
        let new = NewApproval {
            id: &Uuid::now_v7().to_string(),
            binding: request.binding,
            caller: &caller.name,
            project: &caller.project,
            skill: &skill.name,
            version: skill.version.as_deref(),
            revision: &skill.revision,
            risk: match skill.risk {
                Level::Low => "low",
                Level::Medium => "medium",
                Level::High => HIGH_RISK,
            },
            arguments: request.arguments,
            files: request.files,
            policies: request.policies,
            reason: request.reason,
            conversation_id: request.conversation_id,
            on_behalf_of: request.on_behalf_of,
            expires_after: request.expires_after,
        };
        match self.store.open_approval(&new).await {
            Ok(approval) => {
                if let Err(failure) = self.hold_files(&approval).await {
                    return failure;
                }
                if approval.id == new.id {
                    Self::log_status(&approval);
                }
                refusal(&approval)
            }
            Err(error) => error.into(),
        }
    }

    /// Keeps an approval's files for as long as it can be decided, and lets its approvers read them.
    async fn hold_files(&self, approval: &Approval) -> Result<(), Failure> {
        if !approval.files.is_empty() {
            let lifetime = (approval.expires_at - approval.created_at).to_std().unwrap_or_default();
            self.store.hold_files_for_approval(&distinct_ids(&approval.files), &approval.id, lifetime).await?;
        }
        Ok(())
    }

    /// Reports a new approval or a decision to the log.
    fn log_status(approval: &Approval) {
        let Approval { id, status, skill, caller, decided_by, .. } = approval;
        tracing::info!(approval = id, skill, caller, decided_by, "an approval is {status}");
    }

    /// Tells the event feed of each approval that expires. It never returns.
    pub async fn announce_expiries(self: Arc<Self>) {
        loop {
            tokio::time::sleep(EXPIRY_POLL).await;
            // The store logs a failure, and the next round finds the same approvals.
            _ = self.store.announce_expired_approvals().await;
        }
    }
}

/// The answer to a call whose approval is pending or denied.
fn refusal(approval: &Approval) -> Failure {
    let Approval { id, skill, .. } = approval;
    let failure = if approval.status == ApprovalStatus::Denied {
        let note = approval.note.as_ref().map(|note| format!(" The approver's note: {note:?}.")).unwrap_or_default();
        let message = format!(
            "This call to `{skill}` was denied and has not run.{note} Tell the user, and do not try it again unless \
             they ask for something different."
        );
        Failure::new(Code::ApprovalDenied, message)
            .with("decided_by", approval.decided_by.clone())
            .with("note", approval.note.clone())
    } else {
        let message = format!(
            "`{skill}` needs a person's approval and has not run. Tell the user that approval {id} is waiting. Once \
             it is approved, repeat this call with the same arguments."
        );
        let failure = Failure::new(Code::ConfirmationRequired, message);
        if approval.policies.is_empty() { failure } else { failure.with("policies", &*approval.policies) }
    };
    failure.with("approval_id", id.as_str()).with("expires_at", serde_json::json!(approval.expires_at))
}
