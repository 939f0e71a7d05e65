//! The third stage: gets a call the right to start.
//!
//! The call waits for its slots. Then one transaction takes its keys and its lock, spends its approval and its
//! budgets, and commits its record as `running`, so that no possible write starts before its record exists. Most reads
//! skip that transaction: see `needs_claim`.

mod approval;
mod lease;
mod waiting;

use std::{pin::pin, sync::Arc, time::Duration};

pub use approval::ApprovalCheck;
use futures_util::future::poll_immediate;
pub use lease::{Lease, end_lapsed_leases};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use waiting::Waiting;

use super::{
    answer::{Answer, EarlyAnswer, ReplySender},
    budget_warnings,
    cache::{Cache, CacheState},
    cancellation::Cancellations,
    capacity::{self, Capacity, HeldSlots, WaitedFor},
    draft::Draft,
    duplicate::{Duplicates, KeyLocks},
    executors::Executors,
    guards::{Accepted, ValidCall},
    invocation::Invocation,
    keys::{Keys, errors},
    order::Order,
    slots::{NoSlot, Slot},
    token_budgets::TokenBudgets,
};
use crate::{
    config::Config,
    envelope::{Code, Failure},
    store::{Claim, ClaimResult, Store},
};

/// How often a replica asks whether a lock is free, while another replica holds it.
pub const LOCK_POLL: Duration = Duration::from_millis(10);

pub struct ClaimStage {
    pub config: Arc<Config>,
    pub store: Store,
    pub keys: Arc<Keys>,
    pub approval: ApprovalCheck,
    pub duplicates: Arc<Duplicates>,
    pub cache: Arc<Cache>,
    pub cancellations: Arc<Cancellations>,
    pub capacity: Arc<Capacity>,
    pub executors: Arc<Executors>,
    pub abort: CancellationToken,
}

pub struct Claimed {
    pub draft: Box<Draft>,
    pub call: Box<ValidCall>,
    pub reservations: Reservations,
    pub cache: CacheState,
}

/// What a call keeps other calls from, until this is dropped.
pub struct Reservations {
    pub key_locks: KeyLocks,
    _entity: Option<Slot>,
    pub slots: HeldSlots,
    pub claim: ClaimState,
}

/// What the database holds for a call that is about to run.
pub enum ClaimState {
    /// Nothing. The call is a read that is recorded only when it ends, and takes its sent key then.
    Unneeded,
    /// The claim is committed, and lasts for as long as its lease is renewed.
    Confirmed(Lease),
    /// The database did not answer, but may have committed the claim. The skill must not start, and the claim must be
    /// undone.
    Unconfirmed(Failure),
}

impl ClaimState {
    pub fn may_start(&self) -> bool {
        match self {
            Self::Unneeded => true,
            Self::Confirmed(lease) => lease.is_held(),
            Self::Unconfirmed(_) => false,
        }
    }
}

/// A call's slot for its entity, its other slots, and its claim.
type Reserved = (Option<Slot>, HeldSlots, ClaimState);

/// What one try at the claim's transaction comes to.
enum Commit {
    Done(ClaimState),
    /// A call on another replica holds the lock.
    Locked,
    /// An earlier call has the key, or another replica spent the approval first.
    LostRace,
}

impl ClaimStage {
    pub async fn run(
        &self,
        invocation: &Invocation,
        accepted: Accepted,
        reply: &mut ReplySender,
    ) -> Result<Claimed, EarlyAnswer> {
        let Accepted { mut draft, mut call, mut key_locks } = accepted;
        let cache = match call.skill.cache.filter(|_| !call.skips_cache) {
            Some(_) => tokio::select! {
                biased;
                cache = Box::pin(self.cache.look_up(invocation, &call.skill, call.identity.view())) => cache,
                () = invocation.cancellation.cancelled() => CacheState::Unused,
            },
            None => CacheState::Unused,
        };
        let needs_slots = !matches!(cache, CacheState::Hit(_));
        if !needs_slots {
            call.order = Order::Any;
            call.conditions.spends.clear();
        }
        let until = invocation.cap_at_deadline(Instant::now() + self.config.calls.queue_timeout);
        let mut waiting = Waiting { invocation, until, reply, store: &self.store, lease: self.config.calls.lease };
        match self.reserve(&mut waiting, &mut draft, &mut call, &mut key_locks, needs_slots).await {
            Ok((entity, slots, claim)) => {
                let reservations = Reservations { key_locks, _entity: entity, slots, claim };
                Ok(Claimed { draft, call, reservations, cache })
            }
            Err(answer) => {
                // Only a claim spends an approval, so the record must not name one that the call has merely found.
                if matches!(&answer, Answer::Refusal(failure) if failure.code != Code::ApprovalDenied) {
                    draft.record.approval.take_if(|_| invocation.is_root());
                }
                let answer = self.duplicates.prefer_replay(invocation, &mut key_locks, answer).await;
                Err(EarlyAnswer { draft, answer })
            }
        }
    }

    /// Tries until the call has all that it needs, or has its answer.
    async fn reserve(
        &self,
        waiting: &mut Waiting<'_>,
        draft: &mut Draft,
        call: &mut ValidCall,
        key_locks: &mut KeyLocks,
        needs_slots: bool,
    ) -> Result<Reserved, Answer> {
        let invocation = waiting.invocation;
        // A cached answer costs no tokens.
        if let Some(budgets) = needs_slots.then(|| TokenBudgets::at_start(invocation, &call.owner)).flatten() {
            Box::pin(self.require_tokens(budgets, invocation, call, key_locks)).await?;
        }
        loop {
            invocation.cancellation.check()?;
            if needs_approval(invocation, call) {
                Box::pin(self.require_budgets(invocation, call, key_locks)).await?;
                Box::pin(self.approval.require(invocation, draft, call, key_locks)).await?;
            }
            let reserved = self.try_reserve(waiting, draft, call, key_locks, needs_slots).await;
            key_locks.is_followed = draft.waiting_record.is_some();
            if let Some(reserved) = reserved? {
                return Ok(reserved);
            }
            // The other call either gives this one its answer, or leaves the key and the approval free again.
            Box::pin(self.duplicates.check_keys(invocation, &call.keys, key_locks)).await?;
            if Instant::now() >= waiting.until {
                return Err(capacity::overloaded(invocation, &call.owner, NoSlot::TimedOut, WaitedFor::Other).into());
            }
        }
    }

    /// Nobody is asked to approve a call that a budget would refuse. Only the claim spends, and it checks again.
    async fn require_budgets(
        &self,
        invocation: &Invocation,
        call: &ValidCall,
        key_locks: &mut KeyLocks,
    ) -> Result<(), Answer> {
        let found = self.store.find_shortfall(&invocation.id, &call.conditions.spends).await;
        let Some(shortfall) = found.map_err(Failure::from)? else { return Ok(()) };
        // A duplicate of this call may be what has spent the budget, on another replica, since the key was looked up.
        self.duplicates.check_keys(invocation, &call.keys, key_locks).await?;
        Err(Failure::from(shortfall).into())
    }

    async fn require_tokens(
        &self,
        budgets: TokenBudgets<'_>,
        invocation: &Invocation,
        call: &ValidCall,
        key_locks: &mut KeyLocks,
    ) -> Result<(), Answer> {
        let Err(refusal) = budgets.require_any_left(&self.store).await else { return Ok(()) };
        // As with the other budgets, a duplicate of this call may be what has spent the last tokens.
        self.duplicates.check_keys(invocation, &call.keys, key_locks).await?;
        Err(refusal.into())
    }

    /// Returns `None`, and holds nothing, if another call has the key or has spent the approval. The slots come before
    /// the transaction, so that a queued call holds nothing in the database.
    async fn try_reserve(
        &self,
        waiting: &mut Waiting<'_>,
        draft: &mut Draft,
        call: &mut ValidCall,
        key_locks: &mut KeyLocks,
        needs_slots: bool,
    ) -> Result<Option<Reserved>, Failure> {
        let Waiting { invocation, until, .. } = *waiting;
        let needs_claim = self.needs_claim(invocation, call);
        if !needs_claim && !self.duplicates.confirm_key_is_new(key_locks).await? {
            return Ok(None);
        }
        // Nobody learns the id of a call that has no claim until it has ended.
        if needs_claim && invocation.is_root() {
            self.cancellations.register(invocation.id.clone(), &invocation.cancellation);
        }
        let mut entity = None;
        if let Order::Entity(id) = &call.order {
            let slot = self.capacity.acquire_entity(invocation, &call.owner, id, until);
            let Some(slot) = Box::pin(self.wait_unless_retry(waiting, draft, key_locks, slot)).await? else {
                return Ok(None);
            };
            entity = Some(slot);
        }
        let (mut slots, mut has_waited_for_lock) = (None, false);
        loop {
            if needs_slots && slots.is_none() {
                let held = self.capacity.acquire(invocation, &call.owner, entity.as_ref(), until);
                let Some(held) = self.wait_unless_retry(waiting, draft, key_locks, held).await? else {
                    return Ok(None);
                };
                slots = Some(held);
            }
            let commit = match needs_claim {
                true => Box::pin(self.commit(invocation, draft, call, key_locks)).await?,
                false => Commit::Done(ClaimState::Unneeded),
            };
            match commit {
                Commit::Done(claim) => return Ok(Some((entity, slots.unwrap_or_default(), claim))),
                Commit::Locked if self.duplicates.confirm_key_is_new(key_locks).await? => {}
                Commit::Locked | Commit::LostRace => return Ok(None),
            }
            // While the call waits for its entity, the skill's slots are for the other entities. But if it has lost its
            // turn while it queued for a slot again, it keeps that slot, or a busy replica would lose every turn.
            slots.take_if(|_| entity.is_some() && !has_waited_for_lock);
            has_waited_for_lock = true;
            Box::pin(waiting.wait_for(self.wait_for_lock(invocation, call, until), draft)).await?;
        }
    }

    fn needs_claim(&self, invocation: &Invocation, call: &ValidCall) -> bool {
        let ValidCall { skill, keys, order, .. } = call;
        // A read's claim only keeps another replica from running it under the same key at the same moment. For a brief
        // read, that commit on every call would cost more than the rare second run.
        let guards_sent_key = || keys.sent.is_some() && !self.executors.of(skill).is_brief(skill);
        // A caller that may be answered early needs a record to ask for the result by.
        let may_answer_early = invocation.answer_at.is_some();
        skill.is_possible_write()
            || keys.derived.is_some()
            || order.lock().is_some()
            || needs_approval(invocation, call)
            || !call.conditions.spends.is_empty()
            || may_answer_early
            || guards_sent_key()
    }

    /// Waits for a slot. If there is a queue, the call takes its place in it and then makes up for a deferred lookup,
    /// since a retry must not wait for a slot that it does not need. A retry gets `None`.
    async fn wait_unless_retry<T>(
        &self,
        waiting: &mut Waiting<'_>,
        draft: &mut Draft,
        key_locks: &mut KeyLocks,
        slot: impl Future<Output = Result<T, Failure>>,
    ) -> Result<Option<T>, Failure> {
        let mut slot = pin!(slot);
        match poll_immediate(&mut slot).await {
            Some(at_once) => at_once.map(Some),
            None if self.duplicates.confirm_key_is_new(key_locks).await? => {
                Box::pin(waiting.wait_for(slot, draft)).await.map(Some)
            }
            None => Ok(None),
        }
    }

    async fn commit(
        &self,
        invocation: &Invocation,
        draft: &mut Draft,
        call: &mut ValidCall,
        key_locks: &KeyLocks,
    ) -> Result<Commit, Failure> {
        self.store.check()?;
        if invocation.is_overdue() {
            return Err(capacity::overloaded(invocation, &call.owner, NoSlot::TimedOut, WaitedFor::Other));
        }
        let lease = Lease::starting_now(self.config.calls.lease);
        let forwarded_key = |call: &ValidCall| call.keys.forwarded().map(|key| key.as_str().into());
        draft.record.forwarded_key = forwarded_key(call);
        draft.record.budgets = call.conditions.spends.iter().map(|spend| spend.account.budget.clone()).collect();
        let claim = Claim {
            record: &draft.storable(),
            spends_approval: invocation.is_root(),
            key: call.keys.sent.as_ref().map(|key| &key.stored),
            is_key_looked_up: !key_locks.is_lookup_deferred(),
            turn: call.keys.sent.as_ref().and_then(|key| key.turn.as_ref()),
            derived_key: call.keys.derived.as_ref().map(|key| &key.stored),
            lock: call.order.lock(),
            spends: &call.conditions.spends,
            possible_write: call.skill.is_possible_write(),
            lease: lease.length,
            has_waiting_record: draft.waiting_record.is_some(),
        };
        let result = self.store.claim(&claim).await;
        // A record shows the forwarded key only once it is certain, since the store may have kept another for a retry.
        draft.record.forwarded_key = None;
        let budgets = std::mem::take(&mut draft.record.budgets);
        let claim = match result {
            Ok(ClaimResult::Granted { unspent_forwarded_key, nearly_spent }) => {
                if let Some((derived, earlier_key)) = call.keys.derived.as_mut().zip(unspent_forwarded_key) {
                    derived.forwarded = self.keys.forward_again(&derived.stored.key, earlier_key);
                }
                budget_warnings::log(&nearly_spent, &call.conditions.spends);
                ClaimState::Confirmed(lease)
            }
            Err(error) => ClaimState::Unconfirmed(error.into()),
            Ok(ClaimResult::Locked) => return Ok(Commit::Locked),
            Ok(ClaimResult::OverBudget(shortfall)) => return Err(shortfall.into()),
            Ok(ClaimResult::Interrupted) => {
                return Err(Failure::interrupted("Its gateway lost its database.", &invocation.id, false));
            }
            Ok(lost @ (ClaimResult::KeyTaken | ClaimResult::ApprovalUnavailable | ClaimResult::TurnKeyReused)) => {
                // This call has not spent the approval, so its record must not name it.
                draft.record.approval.take_if(|_| invocation.is_root());
                return if matches!(lost, ClaimResult::TurnKeyReused) {
                    Err(errors::reused())
                } else {
                    Ok(Commit::LostRace)
                };
            }
        };
        if let ClaimState::Confirmed(_) = claim {
            (draft.record.forwarded_key, draft.waiting_record) = (forwarded_key(call), None);
        }
        draft.record.budgets = budgets;
        draft.record.key_id = call.keys.sent.as_ref().map(|key| key.stored.id.clone());
        draft.record.derived_key_id = call.keys.derived.as_ref().map(|key| key.stored.key.id.clone());
        Ok(Commit::Done(claim))
    }

    async fn wait_for_lock(&self, invocation: &Invocation, call: &ValidCall, until: Instant) -> Result<(), Failure> {
        let (lock, waited_for) = match &call.order {
            Order::Any => return Ok(()),
            Order::Serial(lock) => (lock, WaitedFor::Skill),
            Order::Entity(lock) => (lock, WaitedFor::Entity),
        };
        loop {
            if self.abort.is_cancelled() {
                return Err(capacity::overloaded(invocation, &call.owner, NoSlot::Stopping, waited_for));
            } else if Instant::now() >= until {
                return Err(capacity::overloaded(invocation, &call.owner, NoSlot::TimedOut, waited_for));
            } else if !self.store.is_locked(lock).await? {
                return Ok(());
            }
            sleep(LOCK_POLL.mul_f64(0.5 + fastrand::f64())).await;
        }
    }
}

/// A child is covered by its pipeline's approval, or has been refused by the guards.
fn needs_approval(invocation: &Invocation, call: &ValidCall) -> bool {
    call.conditions.needs_approval && invocation.is_root()
}
