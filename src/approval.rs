//! Approvals: a person's consent to one exact call.

use std::sync::Arc;

use serde_json::Value;

use crate::{
    config::Config,
    envelope::Failure,
    skill::Skill,
    store::{Decision, Store},
    trust::Caller,
};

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

pub struct Approvals {}

impl Approvals {
    pub fn new(config: &Config, store: Store, client: reqwest::Client) -> anyhow::Result<Arc<Self>> {
        Ok(Arc::new(Self {}))
    }

    pub async fn standing(&self, binding: &str) -> Result<Standing, Failure> {
        todo!()
    }

    /// Opens a pending approval, unless a racing request just has, and returns the error that says so.
    pub async fn open(&self, request: Request<'_>) -> Failure {
        todo!()
    }
}
