//! Looks for an earlier call under the same key, and waits for it if it has not ended.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::{
    CallPath, Invocation,
    admitted::{Basis, CallKeys},
    claim::Holding,
    keys::{self, Hold},
    repeats,
};
use crate::{
    envelope::{Code, Failure},
    store::{DerivedKey, Key, KeyRow, Record},
};

const FIRST_PAUSE: Duration = Duration::from_millis(4);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

pub enum KeyState {
    Ours,
    /// An earlier call has the key.
    Taken(Box<Record>),
}

/// What one look at a key shows.
enum Seen {
    Free,
    /// An earlier call has not ended. It has a record once it has started.
    Unfinished(Option<Box<Record>>),
    Ended(Box<Record>),
}

impl CallPath {
    pub(super) async fn await_keys(
        &self,
        invocation: &mut Invocation,
        keys: &CallKeys,
        holding: &mut Holding,
    ) -> Result<KeyState, Failure> {
        if let Some(key) = &keys.own
            && let taken @ KeyState::Taken(_) = self.await_key(invocation, key, None, &mut holding.key).await?
        {
            return Ok(taken);
        }
        let Some(derived @ (DerivedKey { key, .. }, basis)) = &keys.derived else { return Ok(KeyState::Ours) };
        match (self.await_key(invocation, key, Some(derived), &mut holding.derived_key).await?, basis) {
            (KeyState::Taken(mut first), Basis::Arguments { repeat_argument })
                if !first.in_doubt && !first.is_running() =>
            {
                invocation.take_masked_arguments(&mut first);
                Err(repeats::refusal(invocation, *first, repeat_argument))
            }
            (state, _) => Ok(state),
        }
    }

    /// A client that has a key can ask again, so it waits only briefly. One that has none waits for the end, which the
    /// first call's own timeout and lease bound.
    async fn await_key(
        &self,
        invocation: &Invocation,
        key: &Key,
        derived: Option<&(DerivedKey, Basis)>,
        hold: &mut Option<Hold>,
    ) -> Result<KeyState, Failure> {
        let waits_for_the_end = matches!(derived, Some((_, Basis::Arguments { .. })));
        let key_wait = (!waits_for_the_end).then(|| Instant::now() + self.parts.config.calls.key_wait);
        let until = [key_wait, invocation.deadline, invocation.answer_at].into_iter().flatten().min();
        let (mut pause, mut place) = (FIRST_PAUSE, None);
        loop {
            *hold = hold.take().or_else(|| self.keys.hold(key));
            let running = match self.look_at_key(invocation, key, derived).await? {
                Seen::Free if hold.is_some() => return Ok(KeyState::Ours),
                Seen::Free => None,
                Seen::Unfinished(running) => running,
                Seen::Ended(earlier) => return Ok(KeyState::Taken(earlier)),
            };
            if waits_for_the_end && place.is_none() {
                place = self.waiting_repeats.try_acquire().ok();
            }
            let now = Instant::now();
            let has_no_place = waits_for_the_end && place.is_none();
            if until.is_some_and(|until| now >= until) || has_no_place || self.abort.is_cancelled() {
                let message = "The same call is waiting to start. Repeat this request shortly.";
                let waiting = || Failure::new(Code::InProgress, message).with_retry_after(Duration::from_secs(1));
                return running.map(KeyState::Taken).ok_or_else(waiting);
            }
            sleep_until(until.map_or(now + pause, |until| until.min(now + pause))).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    async fn look_at_key(
        &self,
        invocation: &Invocation,
        key: &Key,
        derived: Option<&(DerivedKey, Basis)>,
    ) -> Result<Seen, Failure> {
        let (store, origin, basis) = (&self.parts.store, &invocation.origin, derived.map(|(_, basis)| basis));
        let row = store.key_row(key).await?.filter(|row| !derived.is_some_and(|(derived, _)| derived.can_take(row)));
        let (id, key_has_ended) = match (row, basis) {
            (None, _) => return Ok(Seen::Free),
            (Some(KeyRow { fingerprint, invocation_id: Some(id), ended_ago, .. }), _)
                if fingerprint == key.fingerprint =>
            {
                (id, ended_ago.is_some())
            }
            (Some(row), _) if row.is_restored() => return Err(keys::spent()),
            (Some(_), Some(Basis::Business(names))) => return Err(keys::business_conflict(names)),
            (Some(_), _) => return Err(keys::reused()),
        };
        let Some(earlier) = Box::pin(store.find(&id)).await?.map(Box::new) else {
            return if key_has_ended { Err(keys::spent()) } else { Ok(Seen::Unfinished(None)) };
        };
        match basis {
            // One API key may serve many projects and end users, who must not get each other's results.
            None if !origin.is_principal_of(&earlier) => Err(keys::reused()),
            _ if earlier.is_running() => Ok(Seen::Unfinished(Some(earlier))),
            // It ended after its key was read, and only the key says whether it took effect.
            Some(Basis::Arguments { .. }) if !key_has_ended && !earlier.in_doubt => Ok(Seen::Unfinished(None)),
            _ => Ok(Seen::Ended(earlier)),
        }
    }
}
