//! Masks a sensitive value in what was stored before the value was known to be one.
//!
//! Only the skill that marks an argument `x-sensitive` says so. By then the value may be in the question that led to
//! the call, in the record of the parent that passes it on, or in the result of an earlier step.

use std::time::Duration;

use serde_json::json;
use tokio::time::sleep;

use super::{
    CallPath, Invocation, Origin,
    admitted::Admitted,
    parent::{Descendant, Trail},
    sensitive::{self, Sensitive},
};
use crate::{
    builtin,
    envelope::Code,
    store::{self, Filter},
    trust::Mask,
};

/// How many of a caller's latest searches, or requests for one approval, are looked through.
const LATEST_RECORDS: usize = 100;
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const RETRIES: u32 = 600;

/// What is left to mask when a root call ends.
pub struct Redaction {
    learned: Sensitive,
    records: Vec<Descendant>,
    /// The root's skill, and the approval that it ran under.
    approval: Option<(String, String)>,
}

impl CallPath {
    /// Tells those above a call of its sensitive values, before it runs or is refused.
    pub(super) async fn report_sensitive(&self, invocation: &Invocation) {
        // The store logs a failure. A root's end tries again for its children, and a root itself is about to be refused.
        let Some(parent) = &invocation.origin.parent else {
            _ = self.redact_questions(&invocation.origin, &invocation.declared).await;
            return;
        };
        let mut declared = invocation.declared.clone();
        parent.line().for_each(|ancestor| ancestor.note_shown(&mut declared));
        parent.follow(&Trail { sensitive: declared.clone(), ..Trail::default() });
        for ancestor in parent.line() {
            let mask = declared.beyond(&ancestor.sensitive).mask();
            if ancestor.mask_arguments(&mask) && ancestor.has_running_record {
                _ = self.redact_record(&ancestor.id, &mask, true).await;
            }
        }
    }

    /// Returns what could not be done yet, because the database failed.
    pub(super) async fn redact_below(&self, root: &Invocation, admitted: &Admitted) -> Option<Redaction> {
        let parent = admitted.as_parent().filter(|_| root.origin.parent.is_none())?;
        let (learned, mut records) = {
            let mut below = parent.below();
            (below.trail.sensitive.beyond(&parent.sensitive), std::mem::take(&mut below.descendants))
        };
        if learned.is_empty() {
            return None;
        }
        records.push(Descendant { id: parent.id.clone(), marks_arguments: false });
        let approval = root.record.approval.as_ref().map(|approval| (admitted.skill.name.clone(), approval.id.clone()));
        let redaction = Redaction { learned, records, approval };
        Box::pin(self.redact(&root.origin, &redaction)).await.is_err().then_some(redaction)
    }

    pub(super) async fn retry_redaction(&self, origin: &Origin, redaction: Redaction) {
        for _ in 0..RETRIES {
            if self.abort.run_until_cancelled(sleep(RETRY_PAUSE)).await.is_none() {
                break;
            } else if self.redact(origin, &redaction).await.is_ok() {
                return;
            }
        }
        let ids: Vec<_> = redaction.records.iter().map(|record| &record.id).collect();
        tracing::error!(invocation_ids = ?ids, "a sensitive value could not be masked in these records");
    }

    async fn redact(&self, origin: &Origin, Redaction { learned, records, approval }: &Redaction) -> store::Result<()> {
        let (store, mask) = (&self.parts.store, learned.mask());
        for record in records {
            self.redact_record(&record.id, &mask, !record.marks_arguments).await?;
        }
        if let Some((skill, approval_id)) = approval {
            store.redact_approval(approval_id, &|value| mask.value(value)).await?;
            let status = Some(Code::ConfirmationRequired.as_str().into());
            self.redact_latest(origin, Filter { skill: Some(skill.clone()), status, ..Filter::default() }, &mask)
                .await?;
        }
        self.redact_questions(origin, learned).await
    }

    async fn redact_questions(&self, origin: &Origin, sensitive: &Sensitive) -> store::Result<()> {
        let (asker, mask) = (origin.asker(), sensitive.mask());
        self.parts.router.sensitive.remember(&asker, &sensitive.values);
        let has_changed = self.parts.store.redact_questions(&asker, &|query| mask.excerpt(query)).await?;
        // A search by the model is a question, and also a call with a record of its own.
        if has_changed || self.parts.config.retention.questions.is_zero() {
            let searches = Filter { skill: Some(builtin::SEARCH.into()), ..Filter::default() };
            if origin.conversation_id.is_some() {
                let in_conversation = Filter { conversation_id: origin.conversation_id.clone(), ..searches.clone() };
                self.redact_latest(origin, in_conversation, &mask).await?;
            }
            self.redact_latest(origin, searches, &mask).await?;
        }
        Ok(())
    }

    async fn redact_latest(&self, origin: &Origin, filter: Filter, mask: &Mask) -> store::Result<()> {
        let filter = Filter { caller: Some(origin.caller.name.to_string()), ..filter };
        let asker = origin.asker();
        for mut record in self.parts.store.search(&filter, LATEST_RECORDS).await?.0 {
            let is_own = asker.may_have_asked(&record.project, &record.on_behalf_of, &record.conversation_id);
            if is_own && mask_record(&mut record, mask, true) {
                self.redact_record(&record.id, mask, true).await?;
            }
        }
        Ok(())
    }

    async fn redact_record(&self, id: &str, mask: &Mask, with_arguments: bool) -> store::Result<()> {
        self.parts.store.redact_record(id, &|record| mask_record(record, mask, with_arguments)).await
    }
}

/// True if that changed the record.
fn mask_record(record: &mut store::Record, mask: &Mask, with_arguments: bool) -> bool {
    let before = json!(record);
    if with_arguments {
        sensitive::mask_arguments(record, mask);
    }
    sensitive::mask_outcome(record, mask);
    json!(record) != before
}
