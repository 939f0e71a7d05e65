//! Approvals: a person's consent to one exact call.
//!
//! All of their state is in the database, so any replica can open, decide, await or spend any approval.

pub mod legible;
mod review;
mod webhook;

use std::{sync::Arc, time::Duration};

use anyhow::ensure;
pub use review::{Choice, check_note};
use serde_json::Value;
use uuid::Uuid;
use webhook::Webhook;

use crate::{
    config::Config,
    envelope::{Code, Failure},
    skill::{Level, Skill},
    store::{
        Decision, Store,
        approvals::{Approval, ApprovalStatus, NewApproval},
    },
    trust::Caller,
};

const HIGH_RISK: &str = "high";

/// A call that needs approval.
pub struct Request<'a> {
    /// An HMAC of the caller, the revision and the normalized arguments.
    pub binding: &'a str,
    pub caller: &'a Caller,
    pub skill: &'a Skill,
    /// Normalized and masked.
    pub arguments: &'a Value,
    pub reason: Option<&'a str>,
    pub conversation_id: Option<&'a str>,
    pub on_behalf_of: Option<&'a str>,
}

pub enum Standing {
    /// Approved and not yet spent. The claim spends it.
    Approved(Decision),
    /// Pending (`confirmation_required`) or denied (`approval_denied`, with the decision).
    Refused(Failure, Option<Decision>),
    /// No approval is open for this binding.
    Absent,
}

pub struct Approvals {
    store: Store,
    expires_after: Duration,
    webhook: Option<Arc<Webhook>>,
}

impl Approvals {
    pub fn new(config: &Config, store: Store, client: reqwest::Client) -> anyhow::Result<Arc<Self>> {
        let expires_after = config.approvals.expires_after;
        ensure!(!expires_after.is_zero(), "`approvals.expires_after` must be more than zero");
        Ok(Arc::new(Self { store, expires_after, webhook: Webhook::new(&config.approvals, client)? }))
    }

    pub async fn standing(&self, binding: &str) -> Result<Standing, Failure> {
        let Some(approval) = self.store.standing_approval(binding).await? else { return Ok(Standing::Absent) };
        Ok(match (approval.status, approval.decision()) {
            (ApprovalStatus::Approved, Some(decision)) => Standing::Approved(decision),
            (_, decision) => Standing::Refused(refusal(&approval), decision),
        })
    }

    /// Opens a pending approval, unless a racing request just has, and returns the error that says so.
    pub async fn open(&self, request: Request<'_>) -> Failure {
        let Request { binding, caller, skill, arguments, reason, conversation_id, on_behalf_of } = request;
        let new = NewApproval {
            id: &Uuid::now_v7().to_string(),
            binding,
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
            arguments,
            reason,
            conversation_id,
            on_behalf_of,
            expires_after: self.expires_after,
        };
        match self.store.open_approval(&new).await {
            Ok(approval) => {
                if approval.id == new.id {
                    self.announce(&approval);
                }
                refusal(&approval)
            }
            Err(error) => error.into(),
        }
    }

    fn announce(&self, approval: &Approval) {
        let Approval { id, status, skill, caller, decided_by, .. } = approval;
        tracing::info!(approval = id, skill, caller, decided_by, "an approval is {status}");
        if let Some(webhook) = &self.webhook {
            webhook.send(approval);
        }
    }
}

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
        Failure::new(Code::ConfirmationRequired, message)
    };
    failure.with("approval_id", id.as_str()).with("expires_at", serde_json::json!(approval.expires_at))
}
