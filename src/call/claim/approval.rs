//! Finds the approval that a call needs, or asks a person for one.

use std::{collections::BTreeSet, sync::Arc};

use crate::{
    approval::{ApprovalLookup, ApprovalRequest, Approvals},
    builtin::Builtins,
    call::{
        answer::Answer,
        draft::Draft,
        duplicate::{Duplicates, KeyLocks},
        erasure::Erasures,
        guards::ValidCall,
        invocation::Invocation,
        keys::Keys,
    },
    envelope::Failure,
    file_info::FileInfo,
    files::Files,
    json::JsonView,
};

pub struct ApprovalCheck {
    pub approvals: Arc<Approvals>,
    pub erasures: Arc<Erasures>,
    pub files: Files,
    pub builtins: Arc<Builtins>,
    pub keys: Arc<Keys>,
    pub duplicates: Arc<Duplicates>,
}

impl ApprovalCheck {
    /// Puts an approval that the claim can spend in the record, or else returns the call's answer.
    pub async fn require(
        &self,
        invocation: &Invocation,
        draft: &mut Draft,
        call: &ValidCall,
        key_locks: &mut KeyLocks,
    ) -> Result<(), Answer> {
        let (origin, binding) = (&invocation.origin, self.binding(invocation, call));
        match self.approvals.look_up(&binding).await? {
            ApprovalLookup::Approved(decision) => {
                draft.record.approval = Some(decision);
                Ok(())
            }
            ApprovalLookup::Refused(failure, decision) => {
                draft.record.approval = decision;
                Err(failure.into())
            }
            ApprovalLookup::Absent => {
                // A duplicate of this call may have spent the approval on another replica since the key was looked up.
                self.duplicates.check_keys(invocation, &call.keys, key_locks).await?;
                // The arguments are masked by position only, because a search for sensitive values would let one
                // argument hide part of another from the approver.
                let files = self.files_to_show(invocation, call).await?;
                self.erasures.check_before_approval(origin).await?;
                let stored = draft.storable();
                let request = ApprovalRequest {
                    binding: &binding,
                    caller: &origin.caller,
                    skill: &call.owner,
                    arguments: &call.masked_arguments,
                    files: &files,
                    policies: &stored.policies,
                    reason: stored.reason.as_deref(),
                    conversation_id: origin.conversation_id.as_deref(),
                    on_behalf_of: origin.on_behalf_of.as_deref(),
                    expires_after: origin.settings.config.approvals.expires_after,
                };
                Err(self.approvals.open(request).await.into())
            }
        }
    }

    /// A pipeline may pass any text on as a file, so all the arguments are searched. That search is bounded, and so the
    /// parameters of `type: file` are added whatever it has found. A sensitive one stays hidden.
    async fn files_to_show(&self, invocation: &Invocation, call: &ValidCall) -> Result<Vec<FileInfo>, Failure> {
        let shown = call.masked_arguments.view();
        let references = call.skill.parameters.file_references(shown);
        let declared: BTreeSet<_> = references.into_iter().filter_map(JsonView::as_text).collect();
        let mut files = self.files.own_in(invocation.origin.principal(), shown).await?;
        files.extend(call.files.iter().filter(|file| declared.contains(&*file.id)).cloned());
        files.extend(self.builtins.files_of_earlier_runs(&call.skill, shown, invocation.origin.principal()).await?);
        let mut seen = BTreeSet::new();
        files.retain(|file| seen.insert(file.id.clone()));
        Ok(files)
    }

    /// Identifies what is approved: who asks, the arguments, and the revisions of the skill and of its steps.
    fn binding(&self, invocation: &Invocation, ValidCall { skill, owner, identity, .. }: &ValidCall) -> String {
        self.keys.hmac(|mac| {
            let mac = mac.text("approval").principal(invocation.origin.principal());
            let mac = mac.text(&skill.name).text(&owner.name).text(&owner.revision).value(identity.view());
            skill.links.revisions.values().fold(mac, |mac, step| mac.text(step))
        })
    }
}
