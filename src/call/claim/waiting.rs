//! A call that waits for a slot or a lock. It can be cancelled, and gets a record as soon as its caller needs an id.

use std::{future::pending, pin::pin, time::Duration};

use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use super::lease::Lease;
use crate::{
    call::{answer::ReplySender, cancellation, draft::Draft, invocation::Invocation},
    envelope::{Envelope, Failure},
    store::Store,
};

pub struct Waiting<'a> {
    pub invocation: &'a Invocation,
    /// When the call gives up.
    pub until: Instant,
    pub reply: &'a mut ReplySender,
    pub store: &'a Store,
    pub lease: Duration,
}

impl Waiting<'_> {
    /// Awaits `wanted`, unless the call is cancelled first. A caller that will not wait so long is answered meanwhile.
    pub async fn wait_for<T>(
        &mut self,
        wanted: impl Future<Output = Result<T, Failure>>,
        draft: &mut Draft,
    ) -> Result<T, Failure> {
        let mut wanted = pin!(wanted);
        loop {
            let answer_at = self.invocation.answer_at.filter(|_| draft.waiting_record.is_none());
            let time_to_answer = async {
                let Some(at) = answer_at else { return pending().await };
                sleep_until(at).await;
            };
            tokio::select! {
                biased;
                () = self.invocation.cancellation.cancelled() => return Err(cancellation::failure()),
                result = &mut wanted => return result,
                () = time_to_answer => Box::pin(self.answer_in_progress(draft)).await?,
            }
        }
    }

    /// Commits a `running` record that claims nothing, so that any replica can follow or cancel the call by its id. The
    /// record has a lease, so it ends even if this gateway does first.
    async fn answer_in_progress(&mut self, draft: &mut Draft) -> Result<(), Failure> {
        let (lease, stop_renewing) = (Lease::starting_now(self.lease), CancellationToken::new());
        // A commit that goes unanswered may have left the record too, so the call's outcome must replace it either way.
        draft.waiting_record = Some(stop_renewing.clone().drop_guard());
        self.store.record_waiting(&draft.storable(), lease.length).await?;
        let (store, id) = (self.store.clone(), self.invocation.id.clone());
        tokio::spawn(stop_renewing.run_until_cancelled_owned(async move {
            lease.renew_until_lost(|| store.renew_lease(&id, lease.length)).await;
        }));
        self.reply.send(Envelope::new(Err(Failure::in_progress(&self.invocation.id)), draft.record.meta()));
        Ok(())
    }
}
