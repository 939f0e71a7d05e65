//! Looks for an earlier call under the same key, and waits for it if it has not ended.
//!
//! This only spares a duplicate the queue and gives it its answer. What keeps two calls from both running is the unique
//! index that the claim stage inserts the key into.
//!
//! Most sent keys are new, so their lookup is *deferred*: the call goes straight to its claim, which says if the key is
//! taken. The lookup is made up for before such a call waits or is refused, so a retry gets its replay all the same.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{
    sync::Semaphore,
    time::{Instant, sleep_until},
};
use tokio_util::sync::CancellationToken;

use super::{
    answer::Answer,
    invocation::Invocation,
    keys::{CallKeys, DerivedKey, KeyBasis, SentKey, errors},
};
use crate::{
    builtin::Builtins,
    catalog::access,
    config::Config,
    envelope::{Code, Failure},
    skill::{Idempotency, Skill},
    store::{KeyRow, Record, Store, StoredKey, TurnKey},
};

const FIRST_PAUSE: Duration = Duration::from_millis(4);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

type LockedKeys = Arc<Mutex<HashMap<String, LockHolder>>>;

struct LockHolder {
    invocation_id: String,
    fingerprint: String,
}

pub struct Duplicates {
    store: Store,
    builtins: Arc<Builtins>,
    key_wait: Duration,
    /// The ids of the keys that calls on this replica are about to claim or have claimed.
    locked: LockedKeys,
    /// Bounds how many calls with no sent key wait for their first call to end, since each may wait long.
    waiting_repeats: Semaphore,
    abort: CancellationToken,
}

/// The keys that a call has locked on this replica. Until this is dropped, a duplicate here waits for the call, even
/// while the call is still queued and so has nothing in the database.
#[derive(Default)]
pub struct KeyLocks {
    sent: Option<KeyLock>,
    derived: Option<KeyLock>,
    /// The sent key, for as long as its lookup is deferred.
    deferred: Option<Box<SentKey>>,
    /// Whether the caller has been given this call's id. Its record must then end with an outcome, and never as
    /// `in_progress`, so the call waits for an earlier one however long that takes.
    pub is_followed: bool,
}

impl KeyLocks {
    pub fn is_lookup_deferred(&self) -> bool {
        self.deferred.is_some()
    }
}

/// Whether a retry of this skill leaves no trace on its way to the claim. It would if it asked for an approval, led a
/// cached read, became an upstream's trial call, or counted against the limits of a script's skill. A business key is
/// looked up in any case.
pub fn may_defer_lookup(skill: &Skill) -> bool {
    !(skill.may_ask_for_approval()
        || skill.cache.is_some()
        || !skill.depends_on.is_empty()
        || skill.is_builtin()
        || matches!(skill.idempotency, Idempotency::By(_)))
}

struct KeyLock {
    locked: LockedKeys,
    id: String,
}

impl Drop for KeyLock {
    fn drop(&mut self) {
        self.locked.lock().unwrap().remove(&self.id);
    }
}

/// What the database says of a key at one moment.
enum KeyState {
    Free,
    /// An earlier call has the key and has not ended. Its record is absent if it could not be read in that state.
    Unfinished(Option<Box<Record>>),
    Ended(Box<Record>),
}

impl Duplicates {
    pub fn new(config: &Config, store: Store, builtins: Arc<Builtins>, abort: CancellationToken) -> Self {
        let waiting_repeats = Semaphore::new(config.calls.max_queued.min(Semaphore::MAX_PERMITS));
        Self { store, builtins, key_wait: config.calls.key_wait, locked: LockedKeys::default(), waiting_repeats, abort }
    }

    /// Locks a sent key, and looks it up unless that can be deferred.
    pub async fn check_or_defer(
        &self,
        invocation: &Invocation,
        skill: Option<&Arc<Skill>>,
        key: &SentKey,
        locks: &mut KeyLocks,
    ) -> Result<(), Answer> {
        if skill.is_some_and(|skill| may_defer_lookup(skill)) {
            locks.deferred = Some(Box::new(key.clone()));
            locks.sent = self.try_lock(invocation, &key.stored);
            if locks.sent.is_some() {
                return Ok(());
            }
        }
        Box::pin(self.check(invocation, Some(key), None, locks)).await
    }

    /// Makes up for a deferred lookup, if there is one, and returns whether the key is new. If it is not, the caller
    /// must give up what it holds and then `check`, which may wait.
    pub async fn confirm_key_is_new(&self, locks: &mut KeyLocks) -> Result<bool, Failure> {
        let Some(key) = &locks.deferred else { return Ok(true) };
        // While any key of a turn is live, so is the turn's own. So if that is free, the call's key is free too.
        let is_in_new_turn = match &key.turn {
            Some(turn) => !self.check_turn_key(turn).await?,
            None => false,
        };
        let is_new = is_in_new_turn || self.store.key_row(&key.stored).await?.is_none();
        locks.deferred.take_if(|_| is_new);
        Ok(is_new)
    }

    /// The answer that a deferred lookup would have given, or else `answer`.
    pub async fn prefer_replay(&self, invocation: &Invocation, locks: &mut KeyLocks, answer: Answer) -> Answer {
        let Some(key) = locks.deferred.clone() else { return answer };
        Box::pin(self.check(invocation, Some(&key), None, locks)).await.err().unwrap_or(answer)
    }

    /// Returns whether a turn's key is bound. It fails if that is to other calls, or to another principal.
    pub async fn check_turn_key(&self, turn: &TurnKey) -> Result<bool, Failure> {
        match self.store.key_row(&turn.key).await? {
            Some(row) if row.fingerprint != turn.key.fingerprint => Err(errors::reused()),
            Some(KeyRow { principal: Some(first), .. }) if first != turn.principal => Err(errors::reused()),
            row => Ok(row.is_some()),
        }
    }

    /// Does [`check`](Self::check) for a call whose keys are settled.
    pub async fn check_keys(
        &self,
        invocation: &Invocation,
        keys: &CallKeys,
        locks: &mut KeyLocks,
    ) -> Result<(), Answer> {
        self.check(invocation, keys.sent.as_ref(), keys.derived.as_ref(), locks).await
    }

    /// Passes when no earlier call has either key, and then has both locked. Otherwise it returns the call's answer.
    pub async fn check(
        &self,
        invocation: &Invocation,
        sent: Option<&SentKey>,
        derived: Option<&DerivedKey>,
        locks: &mut KeyLocks,
    ) -> Result<(), Answer> {
        // A turn of one call leaves the check of its own key to that call.
        if let Some(turn) = locks.deferred.take().and_then(|key| key.turn) {
            self.check_turn_key(&turn).await?;
        }
        if let Some(key) = sent
            && let Some(earlier) =
                self.wait_for_key(invocation, &key.stored, None, locks.is_followed, &mut locks.sent).await?
        {
            return Err(self.replay(invocation, earlier));
        }
        let Some(key) = derived else { return Ok(()) };
        match (
            self.wait_for_key(invocation, &key.stored.key, derived, locks.is_followed, &mut locks.derived).await?,
            &key.basis,
        ) {
            (None, _) => Ok(()),
            (Some(first), KeyBasis::AllArguments { repeat_argument }) if !first.in_doubt && !first.is_running() => {
                Err(Answer::Repeat { first, repeat_argument })
            }
            (Some(earlier), _) => Err(self.replay(invocation, earlier)),
        }
    }

    /// A caller that has lost its right to a skill has lost the skill's stored results too.
    fn replay(&self, Invocation { catalog, origin, .. }: &Invocation, earlier: Box<Record>) -> Answer {
        let live = earlier.skill.as_ref().and_then(|name| catalog.find(name)?.serving.as_ref());
        let allowed = (self.builtins.check_allow_list(&origin.caller, earlier.skill.as_deref()))
            .and_then(|()| live.map_or(Ok(()), |skill| access::allow_steps(&origin.caller, skill)));
        allowed.map_or_else(Answer::Refusal, |()| Answer::Replay(earlier))
    }

    /// Returns the record of the earlier call that has the key, or `None` once the key is free and locked.
    ///
    /// A client that has sent a key can ask again, so it waits only for `calls.key_wait`. One that has none waits for
    /// the earlier call's end, which that call's own timeout and lease bound.
    async fn wait_for_key(
        &self,
        invocation: &Invocation,
        key: &StoredKey,
        derived: Option<&DerivedKey>,
        is_followed: bool,
        lock: &mut Option<KeyLock>,
    ) -> Result<Option<Box<Record>>, Failure> {
        let waits_for_the_end =
            is_followed || derived.is_some_and(|key| matches!(key.basis, KeyBasis::AllArguments { .. }));
        let key_wait = (!waits_for_the_end).then(|| Instant::now() + self.key_wait);
        let (mut pause, mut permit) = (FIRST_PAUSE, None);
        loop {
            *lock = lock.take().or_else(|| self.try_lock(invocation, key));
            let running = match self.read_key(invocation, key, derived).await? {
                KeyState::Free if lock.is_some() => return Ok(None),
                KeyState::Free if waits_for_the_end => None,
                KeyState::Free => self.record_of_lock_holder(invocation, key).await?,
                KeyState::Unfinished(running) => running,
                KeyState::Ended(earlier) => return Ok(Some(earlier)),
            };
            invocation.cancellation.check()?;
            if waits_for_the_end && permit.is_none() {
                permit = self.waiting_repeats.try_acquire().ok();
            }
            // An early answer is of use only with the id of a record that the caller may follow.
            let can_follow = running.as_ref().is_some_and(|first| first.principal() == invocation.origin.principal());
            let answer_at = invocation.answer_at.filter(|_| can_follow && !waits_for_the_end);
            let (now, until) = (Instant::now(), [key_wait, invocation.deadline, answer_at].into_iter().flatten().min());
            let too_many_wait = waits_for_the_end && permit.is_none();
            if until.is_some_and(|until| now >= until) || too_many_wait || self.abort.is_cancelled() {
                let message = "The same call is waiting to start. Repeat this request shortly.";
                let waiting = || Failure::new(Code::InProgress, message).with_retry_after(Duration::from_secs(1));
                return running.map(Some).ok_or_else(waiting);
            }
            sleep_until(until.map_or(now + pause, |until| until.min(now + pause))).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    fn try_lock(&self, invocation: &Invocation, key: &StoredKey) -> Option<KeyLock> {
        let mut locked = self.locked.lock().unwrap();
        let Entry::Vacant(free) = locked.entry(key.id.clone()) else { return None };
        free.insert(LockHolder { invocation_id: invocation.id.clone(), fingerprint: key.fingerprint.clone() });
        Some(KeyLock { locked: self.locked.clone(), id: key.id.clone() })
    }

    /// The record that the same call has got while it waits on this replica, if it has one.
    async fn record_of_lock_holder(
        &self,
        invocation: &Invocation,
        key: &StoredKey,
    ) -> Result<Option<Box<Record>>, Failure> {
        let id_if_same =
            |holder: &LockHolder| (holder.fingerprint == key.fingerprint).then(|| holder.invocation_id.clone());
        let Some(id) = self.locked.lock().unwrap().get(&key.id).and_then(id_if_same) else { return Ok(None) };
        let record = Box::pin(self.store.find(&id)).await?;
        Ok(record.filter(|it| it.is_running() && it.principal() == invocation.origin.principal()).map(Box::new))
    }

    async fn read_key(
        &self,
        invocation: &Invocation,
        key: &StoredKey,
        derived: Option<&DerivedKey>,
    ) -> Result<KeyState, Failure> {
        let basis = derived.map(|derived| &derived.basis);
        let row = self.store.key_row(key).await?.filter(|row| !derived.is_some_and(|it| it.stored.can_take(row)));
        let (id, key_has_ended) = match (row, basis) {
            (None, _) => return Ok(KeyState::Free),
            (Some(KeyRow { fingerprint, invocation_id: Some(id), ended_ago, .. }), _)
                if fingerprint == key.fingerprint =>
            {
                (id, ended_ago.is_some())
            }
            (Some(row), _) if row.is_restored() => return Err(errors::spent()),
            (Some(_), Some(KeyBasis::Business(names))) => return Err(errors::business_conflict(names)),
            (Some(_), _) => return Err(errors::reused()),
        };
        let Some(earlier) = Box::pin(self.store.find(&id)).await?.map(Box::new) else {
            return if key_has_ended { Err(errors::spent()) } else { Ok(KeyState::Unfinished(None)) };
        };
        match basis {
            // One API key may serve many projects and end users, who must not get each other's results.
            None if invocation.origin.principal() != earlier.principal() => Err(errors::reused()),
            _ if earlier.is_running() => Ok(KeyState::Unfinished(Some(earlier))),
            // The call ended after its key was read. Only the key says whether it took effect, so that is read again.
            Some(KeyBasis::AllArguments { .. }) if !key_has_ended && !earlier.in_doubt => {
                Ok(KeyState::Unfinished(None))
            }
            _ => Ok(KeyState::Ended(earlier)),
        }
    }
}
