//! Looks for an earlier call under the same idempotency key or business key.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::{
    CallPath, Invocation,
    admitted::CallKeys,
    claim::Holding,
    keys::{self, Hold},
};
use crate::{
    envelope::{Code, Failure},
    store::{Key, KeyRow, Record},
};

pub enum KeyState {
    Ours,
    /// An earlier call has the key.
    Taken(Box<Record>),
}

impl CallPath {
    /// Waits briefly for a call that is running under one of the same keys.
    pub(super) async fn await_keys(
        &self,
        invocation: &Invocation,
        keys: &CallKeys,
        holding: &mut Holding,
    ) -> Result<KeyState, Failure> {
        if let Some(key) = &keys.own
            && let taken @ KeyState::Taken(_) = self.await_key(invocation, key, &mut holding.key, keys::reused).await?
        {
            return Ok(taken);
        }
        let Some((key, names)) = &keys.business else { return Ok(KeyState::Ours) };
        self.await_key(invocation, key, &mut holding.business_key, || keys::business_conflict(names)).await
    }

    async fn await_key(
        &self,
        invocation: &Invocation,
        key: &Key,
        hold: &mut Option<Hold>,
        conflict: impl FnOnce() -> Failure,
    ) -> Result<KeyState, Failure> {
        let store = &self.parts.store;
        let wait_until = invocation.by(Instant::now() + self.parts.config.calls.key_wait);
        let wait_until = invocation.answer_at.map_or(wait_until, |answer_at| answer_at.min(wait_until));
        let mut pause = Duration::from_millis(4);
        loop {
            *hold = hold.take().or_else(|| self.keys.hold(key));
            let earlier = match store.key_row(key).await? {
                Some(KeyRow { fingerprint, invocation_id: Some(id) }) if fingerprint == key.fingerprint => {
                    Box::pin(store.find(&id)).await?.map(Box::new)
                }
                Some(_) => return Err(conflict()),
                None if hold.is_some() => return Ok(KeyState::Ours),
                None => None,
            };
            let is_late = Instant::now() >= wait_until;
            match earlier {
                Some(earlier) if is_late || !earlier.is_running() => return Ok(KeyState::Taken(earlier)),
                None if is_late => {
                    let message =
                        "A call under the same idempotency key is waiting to start. Repeat this request shortly.";
                    return Err(Failure::new(Code::InProgress, message).with_retry_after(Duration::from_secs(1)));
                }
                _ => sleep_until(wait_until.min(Instant::now() + pause)).await,
            }
            pause = (pause * 2).min(Duration::from_millis(100));
        }
    }
}
