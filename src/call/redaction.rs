//! Masks a sensitive value in what was stored before the value was known to be one.
//!
//! Only the skill that marks an argument `x-sensitive` says so. By then the value may be in the question that led to
//! the call, in the record of the parent that passes it on, or in the result of an earlier step.

use std::{sync::Arc, time::Duration};

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::{
    compose::{CacheDependencies, Descendant, Parent},
    request::Origin,
    sensitive::{self, Sensitive},
};
use crate::{
    builtin,
    config::Config,
    envelope::Code,
    memory::Reservation,
    route::Router,
    store::{self, Decision, RecordFilter, Store},
    trust::Mask,
};

/// How many of a caller's latest searches, retries or requests for one approval are looked through.
const LATEST_RECORDS: usize = 100;
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const RETRIES: u32 = 600;

pub struct Redactor {
    store: Store,
    router: Arc<Router>,
    stores_questions: bool,
    abort: CancellationToken,
}

/// What is left to mask when a root call ends.
pub struct Redaction {
    learned: Sensitive,
    records: Vec<Descendant>,
    root_skill: String,
    /// The approval that the root ran under.
    approval_id: Option<String>,
}

impl Redactor {
    pub fn new(config: &Config, store: Store, router: Arc<Router>, abort: CancellationToken) -> Self {
        Self { store, router, stores_questions: !config.retention.questions.is_zero(), abort }
    }

    /// Masks a call's sensitive values in what came before it: a root's questions, or the records of a child's
    /// ancestors.
    pub async fn mask_earlier_records(&self, origin: &Origin, declared: &Sensitive) {
        // A database error is only logged here. A child's values are masked again when its root ends, and a root is
        // about to be refused for the same error.
        let memory = &mut Reservation::default();
        let Some(parent) = &origin.parent else {
            _ = self.redact_questions(origin, declared, memory).await;
            return;
        };
        let mut declared = declared.clone();
        parent.lineage().for_each(|ancestor| ancestor.exempt_visible_arguments(&mut declared));
        parent.add_dependencies(&CacheDependencies::on_sensitive(declared.clone()));
        for ancestor in parent.lineage() {
            let mask = declared.without(&ancestor.sensitive).mask();
            if ancestor.mask_arguments(&mask) && ancestor.has_running_record {
                _ = self.redact_record(&ancestor.id, &mask, true, memory).await;
            }
        }
    }

    /// Masks what a root's descendants have declared, in the records of all of them. If the database fails, it returns
    /// the work for `retry`. `memory` is that of the root's result.
    pub async fn mask_descendants(
        &self,
        origin: &Origin,
        root: &Parent,
        approval: Option<&Decision>,
        memory: &mut Reservation,
    ) -> Option<Redaction> {
        let (learned, mut records) = (root.dependencies().sensitive.without(&root.sensitive), root.take_descendants());
        if learned.is_empty() {
            return None;
        }
        records.push(Descendant { id: root.id.clone(), marks_arguments: false });
        let (root_skill, approval_id) = (root.skill.name.clone(), approval.map(|approval| approval.id.clone()));
        let redaction = Redaction { learned, records, root_skill, approval_id };
        self.redact(origin, &redaction, memory).await.is_err().then_some(redaction)
    }

    pub async fn retry(&self, origin: &Origin, redaction: Redaction) {
        for _ in 0..RETRIES {
            if self.abort.run_until_cancelled(sleep(RETRY_PAUSE)).await.is_none() {
                break;
            } else if self.redact(origin, &redaction, &mut Reservation::default()).await.is_ok() {
                return;
            }
        }
        let ids: Vec<_> = redaction.records.iter().map(|record| &record.id).collect();
        tracing::error!(invocation_ids = ?ids, "a sensitive value could not be masked in these records");
    }

    async fn redact(
        &self,
        origin: &Origin,
        Redaction { learned, records, root_skill, approval_id }: &Redaction,
        memory: &mut Reservation,
    ) -> store::Result<()> {
        let (store, mask) = (&self.store, learned.mask());
        for record in records {
            self.redact_record(&record.id, &mask, !record.marks_arguments, memory).await?;
        }
        // The request for an approval, and a retry that came while the root was in progress, have its arguments too.
        let ended_as = |code: Code| RecordFilter {
            skill: Some(root_skill.clone()),
            status: Some(code.as_str().into()),
            ..RecordFilter::default()
        };
        if let Some(approval_id) = approval_id {
            store.redact_approval(approval_id, &|json| mask.json(json)).await?;
            self.redact_latest(origin, ended_as(Code::ConfirmationRequired), &mask, memory).await?;
        }
        self.redact_latest(origin, ended_as(Code::InProgress), &mask, memory).await?;
        self.redact_questions(origin, learned, memory).await
    }

    async fn redact_questions(
        &self,
        origin: &Origin,
        sensitive: &Sensitive,
        memory: &mut Reservation,
    ) -> store::Result<()> {
        let (asker, mask) = (origin.asker(), sensitive.mask());
        self.router.sensitive.remember(&asker, &sensitive.values);
        let has_changed = self.store.redact_questions(&asker, &|query| mask.excerpt(query)).await?;
        // A search by the model is a question, and also a call with a record of its own.
        if has_changed || !self.stores_questions {
            let searches = RecordFilter { skill: Some(builtin::SEARCH.into()), ..RecordFilter::default() };
            if origin.conversation_id.is_some() {
                let in_conversation =
                    RecordFilter { conversation_id: origin.conversation_id.clone(), ..searches.clone() };
                self.redact_latest(origin, in_conversation, &mask, memory).await?;
            }
            self.redact_latest(origin, searches, &mask, memory).await?;
        }
        Ok(())
    }

    async fn redact_latest(
        &self,
        origin: &Origin,
        filter: RecordFilter,
        mask: &Mask,
        memory: &mut Reservation,
    ) -> store::Result<()> {
        let filter = RecordFilter { caller: Some(origin.caller.name.to_string()), ..filter };
        let asker = origin.asker();
        let mask_own = |record: &mut store::Record| {
            asker.may_have_asked(&record.project, &record.on_behalf_of, &record.conversation_id)
                && mask_record(record, mask, true)
        };
        self.store.redact_latest(&filter, LATEST_RECORDS, &mask_own, memory).await
    }

    async fn redact_record(
        &self,
        id: &str,
        mask: &Mask,
        with_arguments: bool,
        memory: &mut Reservation,
    ) -> store::Result<()> {
        self.store.redact_record(id, &|record| mask_record(record, mask, with_arguments), memory).await
    }
}

/// Returns whether the record changed.
fn mask_record(record: &mut store::Record, mask: &Mask, with_arguments: bool) -> bool {
    (with_arguments && sensitive::mask_arguments(record, mask)) | sensitive::mask_outcome(record, mask)
}
