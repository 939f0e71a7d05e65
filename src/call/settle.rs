//! Records a call's outcome, and only then replies.

use std::time::Duration;

use serde_json::Value;
use tokio::time::sleep;

use super::{CallPath, Invocation, admitted::Admitted, claim::LOCK_POLL};
use crate::{
    effect::Effect,
    envelope::{Code, Envelope, Failure, Meta},
    executor::{File, Outcome, Output},
    store::{Attachment, Closing, Ending, Record},
    trust::Mask,
};

const RECORD_RETRY: Duration = Duration::from_millis(250);

impl CallPath {
    /// For a call that holds no claim: a refusal, a dry run or a plain read.
    pub(super) async fn answer(&self, invocation: &mut Invocation, result: Result<Value, Failure>) {
        invocation.conclude(result, &self.parts.telemetry);
        if self.record(invocation).await {
            let envelope = std::mem::take(&mut invocation.record).into_envelope();
            invocation.reply(envelope);
        }
    }

    /// Answers with the outcome of the first call under the same key.
    pub(super) async fn replay(&self, invocation: &mut Invocation, mut earlier: Record) {
        if let Err(error) = self.parts.store.restore_result(&mut earlier).await {
            return self.answer(invocation, Err(error.into())).await;
        }
        invocation.take_masked_arguments(&mut earlier);
        let record = &mut invocation.record;
        record.replay_of = Some(earlier.id.clone());
        (record.skill, record.version) = (earlier.skill.clone(), earlier.version.clone());
        (record.revision, record.extra) = (earlier.revision.clone(), earlier.extra.clone());
        // Under a business key the first call may be someone else's, whose record is not for this one to read.
        let readable_id = if invocation.origin.is_principal_of(&earlier) { &earlier.id } else { &record.id }.clone();
        if let (Some(parent), true) = (&invocation.origin.parent, earlier.result_is_masked) {
            parent.note_masked_result();
        }
        let replayed = !earlier.is_running();
        let Envelope { data, error, meta, .. } = earlier.into_envelope();

        invocation.conclude(error.map_or(Ok(data), Err), &self.parts.telemetry);
        if self.record(invocation).await {
            let envelope = std::mem::take(&mut invocation.record).into_envelope();
            invocation
                .reply(Envelope { meta: Meta { invocation_id: Some(readable_id), replayed, ..meta }, ..envelope });
        }
    }

    /// Answers `store_unavailable`, and returns false, if the record cannot be committed.
    async fn record(&self, invocation: &mut Invocation) -> bool {
        let Err(error) = self.parts.store.record(&invocation.storable(), self.tasks.len()).await else { return true };
        let meta = Meta { invocation_id: None, extra: None, ..invocation.record.meta() };
        invocation.reply(Envelope::new(Err(error.into()), meta));
        false
    }

    pub(super) async fn settle(&self, invocation: &mut Invocation, admitted: Box<Admitted>, ran: Outcome) {
        let (mut ran, secrets) = (ran, &admitted.secret_mask);
        ran.mask_result(secrets);
        let Outcome { result, effect, mut logs, files } = ran;
        secrets.excerpt(&mut logs);
        let (possible_write, id) =
            (admitted.skill.is_possible_write() && !admitted.changed_nothing, &invocation.record.id);
        let (result, extra, ending) = match (result, effect) {
            (Ok(Output { data, extra }), _) => (Ok(data), extra, Ending::Kept),
            (Err(failure), Effect::NotStarted) if !invocation.record.executed => (Err(failure), None, Ending::Undone),
            (Err(failure), Effect::Unknown) if possible_write => (Err(failure.in_doubt(id)), None, Ending::InDoubt),
            (Err(failure), Effect::TookEffect) if possible_write => (Err(failure), None, Ending::Kept),
            // Its key replays this failure, so sending the same request again would not help.
            (Err(failure), Effect::NoEffect) if possible_write && admitted.keys.own.is_some() && failure.retryable => {
                (Err(failure.retryable(false).with("retry_under_new_key", true)), None, Ending::Declined)
            }
            (Err(failure), Effect::NoEffect) if possible_write && failure.retryable => {
                (Err(failure), None, Ending::Declined)
            }
            (Err(failure), Effect::NoEffect) if possible_write && admitted.keys.is_by_arguments() => {
                let ending = if broke_off(&failure, &admitted) { Ending::Declined } else { Ending::Forgotten };
                (Err(failure), None, ending)
            }
            (Err(failure), Effect::NoEffect) if possible_write && broke_off(&failure, &admitted) => {
                (Err(failure), None, Ending::BrokeOff)
            }
            (Err(failure), Effect::NoEffect) if possible_write => (Err(failure), None, Ending::Failed),
            (Err(failure), _) => (Err(failure), None, Ending::Freed),
        };

        let files = files.into_iter().map(|file| attachment(file, secrets)).collect();

        let record = &mut invocation.record;
        (record.extra, record.in_doubt) = (extra, ending == Ending::InDoubt);
        record.logs = Some(logs).filter(|logs| !logs.is_empty());
        if admitted.holding.lease.is_none() {
            // The next call can run while this record waits for its commit.
            drop(admitted);
            return self.answer(invocation, result).await;
        }
        invocation.conclude(result, &self.parts.telemetry);
        let closing = Closing::new(&invocation.storable(), files, ending);
        Box::pin(self.finish(invocation, &admitted, &closing, possible_write && ending != Ending::Undone)).await;
        // Held until now, so that slots bound how many outcomes wait for a database that is down.
        drop(admitted);
    }

    /// Keeps trying for as long as the gateway lives, since the outcome exists nowhere else.
    async fn finish(
        &self,
        invocation: &mut Invocation,
        admitted: &Admitted,
        closing: &Closing,
        may_have_written: bool,
    ) {
        let record = std::mem::take(&mut invocation.record);
        let unrecorded = |cause: &str| {
            let failure = Failure::new(Code::OutcomeUnknown, cause).in_doubt(&record.id);
            Envelope::new(Err(failure), Meta { extra: None, ..record.meta() })
        };
        let finished = loop {
            match self.parts.store.finish(closing, admitted.keys.own.as_ref(), admitted.lock()).await {
                Ok(finished) => break finished,
                Err(_) if may_have_written => {
                    invocation.reply(unrecorded("The call's outcome could not be recorded yet."))
                }
                Err(error) => invocation.reply(Failure::from(error).into()),
            }
            if self.abort.is_cancelled() {
                return tracing::error!(
                    invocation_id = record.id,
                    status = record.status,
                    "an outcome was never recorded"
                );
            }
            sleep(RECORD_RETRY).await;
        };
        if finished.recorded {
            invocation.reply(record.into_envelope());
        } else {
            tracing::error!(
                invocation_id = record.id,
                status = record.status,
                "a call ended after an admin had resolved it"
            );
            invocation.reply(unrecorded("The call ended only after an admin had resolved it."));
        }
        if finished.lock_wanted {
            // Otherwise this replica's next call would always beat the other replica's next poll.
            sleep(LOCK_POLL * 2).await;
        }
    }
}

/// Whether the write, or one below it, may have sent its request before it failed. Its retry must then carry the same key
/// for the upstream to know it by.
fn broke_off(failure: &Failure, admitted: &Admitted) -> bool {
    failure.was_raised || admitted.as_parent().is_some_and(|parent| parent.below().has_broken_off)
}

fn attachment(File { name, content }: File, secrets: &Mask) -> Attachment {
    let content = String::from_utf8(content).map_or_else(
        |binary| binary.into_bytes(),
        |mut text| {
            secrets.text(&mut text);
            text.into_bytes()
        },
    );
    Attachment { name, content }
}
