//! The last stage: commits a call's record, and only then replies. Every call ends here, whether it ran or not.

mod claimed;
mod disposition;

use std::sync::Arc;

use claimed::ClaimEnding;
use disposition::FailedCall;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    answer::{Answer, EarlyAnswer, ReplySender},
    arguments,
    claim::{ClaimState, Reservations},
    compose::{CacheDependencies, Descendant},
    draft::Draft,
    execute::Executed,
    invocation::Invocation,
    keys::{SentKey, errors, repeats},
    redaction::Redactor,
    result_holders::{HolderToBe, ResultHolders, ResultPlace},
    sensitive::Sensitive,
};
use crate::{
    config::Config,
    effect::Effect,
    envelope::{Code, Envelope, Failure, Meta},
    executor::{Outcome, Output},
    file_info::distinct_ids,
    files::Files,
    json::{JsonText, json_text},
    store::{Attachment, Claim, Completion, KeyDisposition, Record, Store},
    task::compute,
    telemetry::Telemetry,
};

pub struct RecordStage {
    pub config: Arc<Config>,
    pub store: Store,
    pub files: Files,
    pub telemetry: Arc<Telemetry>,
    pub redactor: Arc<Redactor>,
    /// The store waits briefly for more records to commit together, and goes by how many calls are in progress.
    pub tasks: TaskTracker,
    pub abort: CancellationToken,
}

impl RecordStage {
    /// Records a call that has been through the execute stage.
    pub async fn run(&self, invocation: &Invocation, mut executed: Executed, reply: ReplySender) {
        let unmasked = match executed.as_parent.as_ref().filter(|_| invocation.is_root()) {
            Some(root) => {
                let (approval, memory) = (executed.draft.record.approval.as_ref(), &mut executed.outcome.memory);
                Box::pin(self.redactor.mask_descendants(&invocation.origin, root, approval, memory)).await
            }
            None => None,
        };
        self.record_outcome(invocation, executed, reply).await;
        if let Some(redaction) = unmasked {
            Box::pin(self.redactor.retry(&invocation.origin, redaction)).await;
        }
    }

    /// Records a call that a stage has answered without running its skill.
    pub async fn run_early(&self, invocation: &Invocation, early: EarlyAnswer, mut reply: ReplySender) {
        let EarlyAnswer { mut draft, answer } = early;
        let credentials = &invocation.origin.caller.credentials;
        let recorded = match answer {
            Answer::Refusal(mut failure) => {
                credentials.mask().inspect(|mask| mask.failure(&mut failure));
                draft.cut_arguments();
                self.insert(invocation, &mut draft, Err(failure)).await
            }
            Answer::DryRun { mut normalized, needs_approval } => {
                credentials.mask_json(&mut normalized);
                let policies = draft.record.policies.clone();
                let recorded = self.insert(invocation, &mut draft, Ok(normalized)).await;
                recorded.map(|it| Envelope { meta: Meta { dry_run: true, policies, needs_approval, ..it.meta }, ..it })
            }
            Answer::Replay(earlier) => Box::pin(self.replay(invocation, &mut draft, *earlier)).await,
            Answer::Repeat { mut first, repeat_argument } => {
                draft.take_masked_arguments(&mut first);
                draft.cut_arguments();
                let failure = repeats::refusal(*first, repeat_argument, draft.result_chars);
                self.insert(invocation, &mut draft, Err(failure)).await
            }
        };
        reply.send(draft.for_caller(recorded.unwrap_or_else(|unrecorded| *unrecorded)));
    }

    async fn record_outcome(&self, invocation: &Invocation, executed: Executed, mut reply: ReplySender) {
        let Executed { mut draft, call, reservations, mut outcome, is_write, as_parent, still_running, holders } =
            executed;
        let secret_mask = call.secrets.mask();
        let to_search = outcome.result.as_ref().ok().filter(|_| !secret_mask.is_empty());
        compute(to_search.map_or(0, |output| output.data.size()), || outcome.mask_result(&secret_mask)).await;
        let Outcome { result, effect, mut logs, files, continuation, memory } = outcome;
        (draft.record.memory, draft.record.files) = (memory, files);
        secret_mask.excerpt(&mut logs);
        let is_accident = is_write && result.as_ref().is_err_and(|failure| failure.is_accident)
            || as_parent.as_ref().is_some_and(|parent| parent.has_accident());
        let (result, extra, disposition) = match result {
            Ok(Output { data, extra }) => (Ok(data), extra, KeyDisposition::Keep),
            Err(failure) => {
                let failed = FailedCall {
                    effect,
                    is_write,
                    has_run: draft.record.executed,
                    has_sent_key: call.keys.sent.is_some(),
                    is_keyed_by_all_arguments: call.keys.is_by_all_arguments(),
                    was_raised: failure.was_raised || as_parent.is_some_and(|parent| parent.has_raising_write()),
                };
                let (failure, disposition) = disposition::after_failure(failed, failure, &invocation.id);
                (Err(failure), None, disposition)
            }
        };
        let record = &mut draft.record;
        (record.extra, record.in_doubt) = (extra, disposition == KeyDisposition::InDoubt);
        // A read that has run stays spent whatever came of it, since its upstream has done the work. So does a write
        // that a bug has ended, because it may have paid first, and would pay without limit if each retry got its
        // amount back.
        let is_idle_write =
            call.skill.is_possible_write() && matches!(effect, Effect::NotStarted | Effect::NoEffect) && !is_accident;
        let gives_back = (!record.executed || is_idle_write) && !std::mem::take(&mut record.budgets).is_empty();
        record.list_token_budgets();
        record.logs = Some(logs).filter(|logs| !logs.is_empty());
        self.conclude(invocation, &mut draft, result).await;
        let holder = match holders.filter(|_| draft.record.has_large_result()) {
            Some(holders) => Box::pin(self.place_result(invocation, &mut draft, &holders)).await,
            None => None,
        };

        if let ClaimState::Unneeded = reservations.claim {
            // The next call can run while this record waits for its commit, unless this call's code still does.
            let Reservations { key_locks, slots, .. } = reservations;
            let kept = still_running.map(move |stopped| (stopped, slots));
            let key = call.keys.sent.as_ref().filter(|_| disposition == KeyDisposition::Keep);
            draft.record.forwarded_key = call.keys.forwarded().map(|key| key.as_str().into());
            let recorded = self.commit(&mut draft, key).await;
            holder.into_iter().filter(|_| recorded.is_ok()).for_each(HolderToBe::confirm);
            drop(key_locks);
            reply.send(draft.for_caller(recorded.unwrap_or_else(|unrecorded| *unrecorded)));
            if let Some((stopped, _slots)) = kept {
                self.abort.run_until_cancelled(stopped).await;
            }
            return;
        }
        let attachments = without_sensitive(continuation, &draft);
        let complete = || Completion::new(&draft.storable(), attachments, disposition).giving_back_if(gives_back);
        let completion = compute(draft.record.result.size(), complete).await;
        let may_have_written = is_write && disposition != KeyDisposition::Undo;
        let has_run_a_write = call.skill.is_possible_write() && draft.record.executed;
        let written_upstreams = if has_run_a_write { &call.owner.depends_on[..] } else { &[] };
        let ending = ClaimEnding {
            call: &call,
            claim: &reservations.claim,
            completion: &completion,
            may_have_written,
            written_upstreams,
        };
        Box::pin(self.end_claim(&mut draft, ending, still_running, holder, reply)).await;
        // The slots are held until now, so that they bound how many outcomes wait for a database that is down.
        drop(reservations);
    }

    /// Lets the record name another that holds the same cached result, or else returns the duty to hold it.
    async fn place_result(
        &self,
        invocation: &Invocation,
        draft: &mut Draft,
        holders: &ResultHolders,
    ) -> Option<HolderToBe> {
        if draft.has_sensitive() && draft.record.cached {
            // A hit has reserved nothing, and masking copies its result.
            let bytes = draft.record.size();
            invocation.memory.grow(&mut draft.record.memory, bytes).await;
        }
        let place = holders.place(&*draft.compute_storable().await, &invocation.settings().config.retention).await;
        match place {
            ResultPlace::Elsewhere(id) => draft.record.result_of = Some(id),
            ResultPlace::Here(holder) => return Some(holder),
        }
        None
    }

    /// Answers with the outcome of the first call under the same key. The replay gets a record of its own.
    async fn replay(&self, invocation: &Invocation, draft: &mut Draft, mut earlier: Record) -> Recorded {
        if let Err(error) = self.store.restore_result(&mut earlier).await {
            return self.insert(invocation, draft, Err(error.into())).await;
        }
        if let Err(failure) = self.hand_over_files(invocation, &earlier).await {
            return self.insert(invocation, draft, Err(failure)).await;
        }
        draft.record.files.clone_from(&earlier.files);
        draft.take_masked_arguments(&mut earlier);
        draft.cut_arguments();
        let record = &mut draft.record;
        (record.result_of, record.memory) = (earlier.result_of.clone(), std::mem::take(&mut earlier.memory));
        (record.replay_of, record.extra_is_cut) = (Some(earlier.id.clone()), earlier.extra_is_cut);
        (record.skill, record.version) = (earlier.skill.clone(), earlier.version.clone());
        (record.revision, record.extra) = (earlier.revision.clone(), earlier.extra.clone());
        // Under a business key the first call may be someone else's, whose record is not for this caller to read.
        let is_own = invocation.origin.principal() == earlier.principal();
        let readable_id = if is_own { &earlier.id } else { &invocation.id }.clone();
        if let (Some(parent), true) = (invocation.parent(), earlier.result_is_masked) {
            parent.note_masked_result();
        }
        let replayed = !earlier.is_running();
        if earlier.erased && replayed {
            earlier.error = Some(errors::erased(&earlier, &readable_id));
        }
        let Envelope { data, error, meta, .. } = earlier.into_envelope();
        let envelope = self.insert(invocation, draft, error.map_or(Ok(data), Err)).await?;
        Ok(Envelope { meta: Meta { invocation_id: Some(readable_id), replayed, ..meta }, ..envelope })
    }

    /// Makes sure that whoever gets a replay can still fetch its files, even if the first call was someone else's.
    async fn hand_over_files(&self, invocation: &Invocation, earlier: &Record) -> Result<(), Failure> {
        let principal = invocation.origin.principal();
        self.files.hold(&earlier.files, &self.files.usual_hold()).await?;
        if !earlier.files.is_empty() && principal != earlier.principal() {
            self.store.share_files(&distinct_ids(&earlier.files), principal).await?;
        }
        Ok(())
    }

    /// Commits the only record of a call that has no claim.
    async fn insert(&self, invocation: &Invocation, draft: &mut Draft, result: Result<JsonText, Failure>) -> Recorded {
        self.conclude(invocation, draft, result).await;
        self.commit(draft, None).await
    }

    /// Commits a concluded record. With a `key`, the same commit makes that key replay it.
    async fn commit(&self, draft: &mut Draft, key: Option<&SentKey>) -> Recorded {
        draft.record.key_id = key.map(|key| key.stored.id.clone());
        let written = match key {
            None if draft.waiting_record.is_some() => {
                Box::pin(self.store.record_after_waiting(&*draft.compute_storable().await)).await
            }
            None => self.store.record(&*draft.compute_storable().await, self.tasks.len()).await,
            Some(SentKey { stored, turn, .. }) => {
                let record = draft.compute_storable().await;
                let claim = Claim::of_read(&record, stored, turn.as_ref(), self.config.calls.lease);
                Box::pin(self.store.record_with_key(&claim)).await
            }
        };
        if let Err(error) = written {
            let meta = Meta { invocation_id: None, extra: None, ..draft.record.meta() };
            return Err(Box::new(Envelope::new(Err(error.into()), meta)));
        }
        Ok(std::mem::take(&mut draft.record).into_envelope())
    }

    /// Puts the result and the duration in the record, and reports the call to its root and to telemetry.
    async fn conclude(&self, invocation: &Invocation, draft: &mut Draft, mut result: Result<JsonText, Failure>) {
        draft.record.duration_ms = Some(invocation.started.elapsed().as_micros() as f64 / 1000.0);
        if let (Ok(data), false) = (&result, invocation.sensitive_result.is_empty())
            && let Err(failure) = Box::pin(self.learn_from_result(invocation, draft, data)).await
        {
            (result, draft.record.extra) = (Err(failure), None);
        }
        draft.record.conclude(result);
        if let Some(parent) = invocation.parent() {
            parent.add_files_of_child(&draft.record.files);
            parent
                .add_descendant(Descendant { id: invocation.id.clone(), marks_arguments: !draft.declared.is_empty() });
        }
        self.telemetry.finish_call(&draft.record, draft.skill.as_deref(), invocation.span.as_ref());
    }

    /// Finds the values in a step's result that a later step takes as sensitive. A result that is too large to search
    /// cannot be stored, and so cannot be used.
    async fn learn_from_result(
        &self,
        invocation: &Invocation,
        draft: &mut Draft,
        data: &JsonText,
    ) -> Result<(), Failure> {
        let envelope = json_text!({"data": data, "extra": draft.record.extra});
        let size = compute(envelope.size(), || envelope.view().tree_size()).await;
        let unusable = |failure: Failure| {
            let message =
                format!("The skill ran, but its result holds sensitive values and is too large. {}", failure.message);
            Failure::new(Code::InvalidOutput, message)
        };
        arguments::check_values("It has", size, &self.config.limits).map_err(unusable)?;
        let reserved = draft.record.memory.bytes();
        invocation.memory.grow(&mut draft.record.memory, size.bytes).await;
        let find = || {
            let mut tree = envelope.view().to_value();
            Sensitive::new(invocation.sensitive_result.iter().flat_map(|path| path.mask(&mut tree)))
        };
        let passed_on = compute(envelope.size(), find).await;
        draft.record.memory.shrink_to(reserved);
        draft.held.absorb(invocation.memory.charge(passed_on.mask_bytes(envelope.size()).await.map_err(unusable)?));
        draft.learned.add(&passed_on);
        // The step may have got these values from its own children, whose records the root masks when it ends.
        invocation.parent().inspect(|parent| parent.add_dependencies(&CacheDependencies::on_sensitive(passed_on)));
        Ok(())
    }
}

/// The reply to a call whose record is committed, or else the `store_unavailable` that takes its place.
type Recorded = Result<Envelope, Box<Envelope>>;

/// The files for a later script, except those that hold a value which the record must not. A caller's file is such a
/// place, when a pipeline passes a sensitive argument in it.
fn without_sensitive(mut continuation: Vec<Attachment>, draft: &Draft) -> Vec<Attachment> {
    if draft.has_sensitive() && !continuation.is_empty() {
        let mask = draft.all_sensitive().mask();
        continuation.retain(|file| !mask.finds_in(&String::from_utf8_lossy(&file.content)));
    }
    continuation
}
