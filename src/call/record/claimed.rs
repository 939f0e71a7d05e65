//! Ends a claim: commits the call's outcome, and frees its lock once its code has stopped.

use std::{future::pending, time::Duration};

use futures_util::{TryFutureExt, future::join};
use tokio::time::sleep;

use super::RecordStage;
use crate::{
    call::{
        answer::ReplySender,
        claim::{ClaimState, LOCK_POLL},
        draft::Draft,
        guards::ValidCall,
        result_holders::HolderToBe,
    },
    envelope::{Code, Envelope, Failure, Meta},
    executor::StillRunning,
    store::Completion,
};

/// The pause between tries to commit the outcome of a claimed call.
const RETRY_PAUSE: Duration = Duration::from_millis(250);

#[derive(Clone, Copy)]
pub struct ClaimEnding<'a> {
    pub call: &'a ValidCall,
    pub claim: &'a ClaimState,
    pub completion: &'a Completion,
    pub may_have_written: bool,
    /// The upstreams whose cached reads the call has made stale.
    pub written_upstreams: &'a [String],
}

impl RecordStage {
    /// Replies as soon as the outcome is committed, and returns when the next call in the same order may start.
    pub(super) async fn end_claim(
        &self,
        draft: &mut Draft,
        ending: ClaimEnding<'_>,
        still_running: Option<StillRunning>,
        holder: Option<HolderToBe>,
        reply: ReplySender,
    ) {
        let lock = ending.call.order.lock();
        let id = draft.record.id.clone();
        let freed_lock = lock.filter(|_| still_running.is_none());
        let finish = Box::pin(self.finish_claim(draft, ending, freed_lock, holder, reply));
        let is_lock_wanted = match still_running {
            None => finish.await,
            Some(stopped) => {
                let stopped = self.wait_until_stopped(&id, stopped, ending.claim, lock);
                Box::pin(join(finish, stopped)).await;
                // The code may have written after the call was recorded. The store logs a failure.
                _ = self.store.count_write(ending.written_upstreams).await;
                Box::pin(self.free_lock(&id, lock)).await
            }
        };
        if is_lock_wanted {
            // The slot is kept a moment longer, or this replica's next call would always beat the other's next poll.
            sleep(LOCK_POLL * 2).await;
        }
    }

    /// Replaces the `running` record with the outcome, and settles the keys and the lock in the same transaction. It
    /// keeps trying for as long as the gateway lives, since the outcome exists nowhere else. Returns whether another
    /// replica is waiting for the lock.
    async fn finish_claim(
        &self,
        draft: &mut Draft,
        ClaimEnding { call, completion, may_have_written, written_upstreams, .. }: ClaimEnding<'_>,
        lock: Option<&str>,
        holder: Option<HolderToBe>,
        mut reply: ReplySender,
    ) -> bool {
        let record = std::mem::take(&mut draft.record);
        let mut send = |envelope| reply.send(draft.for_caller(envelope));
        let in_doubt = |cause: &str| {
            let failure = Failure::new(Code::OutcomeUnknown, cause).in_doubt(&record.id);
            Envelope::new(Err(failure), Meta { extra: None, ..record.meta() })
        };
        let sent_key = call.keys.sent.as_ref().map(|key| &key.stored);
        let finished = loop {
            // The write is counted first, so that whoever learns of its outcome finds no stale read on any replica.
            let counted = self.store.count_write(written_upstreams);
            match counted.and_then(|()| self.store.finish(completion, sent_key, lock)).await {
                Ok(finished) => break finished,
                Err(_) if may_have_written => send(in_doubt("The call's outcome could not be recorded yet.")),
                Err(error) => send(Failure::from(error).into()),
            }
            if self.abort.is_cancelled() {
                tracing::error!(invocation_id = record.id, status = record.status, "an outcome was never recorded");
                return false;
            }
            sleep(RETRY_PAUSE).await;
        };
        if finished.recorded {
            holder.into_iter().for_each(HolderToBe::confirm);
            send(record.into_envelope());
        } else {
            tracing::error!(
                invocation_id = record.id,
                status = record.status,
                "a call ended after an admin had resolved it"
            );
            send(in_doubt("The call ended only after an admin had resolved it."));
        }
        finished.lock_wanted
    }

    /// Waits for the code of a call that has timed out, and renews the lease on its lock meanwhile. If the lease is
    /// lost or the gateway stops, `stopped` is dropped, which kills that code.
    async fn wait_until_stopped(&self, id: &str, stopped: StillRunning, claim: &ClaimState, lock: Option<&str>) {
        let lose_lease = async {
            let (ClaimState::Confirmed(lease), Some(_)) = (claim, lock) else { return pending().await };
            lease.renew_until_lost(|| self.store.renew_lease(id, lease.length)).await;
        };
        tokio::select! {
            () = stopped => {}
            () = lose_lease => {}
            () = self.abort.cancelled() => {}
        }
    }

    /// Returns whether another replica is waiting for the lock. If the database does not answer, the lock is freed when
    /// its lease lapses.
    async fn free_lock(&self, id: &str, lock: Option<&str>) -> bool {
        let Some(lock) = lock else { return false };
        self.store.free_lock(lock, id).await.unwrap_or_default()
    }
}
