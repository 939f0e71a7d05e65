//! The last guards: the approval and a slot, then one transaction that claims them and writes the record.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};

use super::{
    CallPath, Invocation,
    admit::Admission,
    admitted::Admitted,
    cache::Found,
    earlier::KeyState,
    keys::{self, Hold},
    lease::Lease,
    slots::{Holder, NoSlot, Slot},
};
use crate::{
    approval::{self, Request},
    envelope::{Code, Failure},
    skill::{Kind, Skill},
    store::{Claim, Claimed},
};

/// How often a replica asks for a skill's lock that another replica holds.
pub const LOCK_POLL: Duration = Duration::from_millis(10);

/// What a call keeps others from, until this is dropped.
#[derive(Default)]
pub struct Holding {
    pub key: Option<Hold>,
    pub derived_key: Option<Hold>,
    slots: Vec<Slot>,
    /// The names of the slots, its ancestors' too, that a child could have to wait for.
    pub contested: Vec<Arc<str>>,
    /// Set once a claim may have been committed.
    pub lease: Option<Lease>,
    /// Why the skill must not start although a claim may have been committed.
    pub unconfirmed: Option<Failure>,
}

impl Holding {
    pub fn may_start(&self) -> bool {
        self.lease.as_ref().is_none_or(Lease::is_held)
    }
}

impl Admitted {
    /// The skill, if it runs one call at a time across replicas.
    pub fn lock(&self) -> Option<&str> {
        (self.skill.is_possible_write() && stated_concurrency(&self.owner) == Some(1)).then_some(&self.owner.name)
    }
}

impl CallPath {
    pub(super) async fn claim(
        &self,
        invocation: &mut Invocation,
        mut admitted: Box<Admitted>,
    ) -> Result<Admission, Failure> {
        match self.claim_or_find(invocation, &mut admitted).await? {
            KeyState::Ours => Ok(Admission::Run(admitted)),
            KeyState::Taken(earlier) => self.repeat(invocation, earlier),
        }
    }

    async fn claim_or_find(&self, invocation: &mut Invocation, admitted: &mut Admitted) -> Result<KeyState, Failure> {
        let (owner, possible_write) = (admitted.owner.clone(), admitted.skill.is_possible_write());
        let needs_approval = owner.confirmation_required && invocation.origin.parent.is_none();
        let is_plain_read =
            !possible_write && !admitted.keys.is_keyed() && !needs_approval && invocation.answer_at.is_none();
        if admitted.cache_key.is_some()
            && let Found::Shared(shared) = Box::pin(self.find_shared(invocation, admitted, false)).await
        {
            admitted.shared = Some(shared);
        }
        let queue_until = invocation.by(Instant::now() + self.parts.config.calls.queue_timeout);
        loop {
            if needs_approval
                && let taken @ KeyState::Taken(_) = Box::pin(self.check_approval(invocation, admitted)).await?
            {
                return Ok(taken);
            }
            if admitted.shared.is_none() {
                self.take_slots(invocation, &owner, &mut admitted.holding, queue_until).await?;
            }
            if is_plain_read {
                return Ok(KeyState::Ours);
            }
            loop {
                match Box::pin(self.commit_claim(invocation, admitted)).await? {
                    Claimed::Yes | Claimed::Retry(_) => return Ok(KeyState::Ours),
                    Claimed::OtherTurn => return Err(keys::reused()),
                    Claimed::Locked => Box::pin(self.await_lock(invocation, &owner, queue_until)).await?,
                    Claimed::KeyTaken | Claimed::ApprovalGone => break,
                }
            }
            // Another replica was faster. Its call may yet leave the key or the approval free again.
            admitted.holding.slots.clear();
            if let taken @ KeyState::Taken(_) =
                self.await_keys(invocation, &admitted.keys, &mut admitted.holding).await?
            {
                return Ok(taken);
            }
            if Instant::now() >= queue_until {
                return Err(no_slot(invocation, &owner, NoSlot::TimedOut));
            }
        }
    }

    /// How many calls of a skill can run at once.
    pub(super) fn room_for(&self, skill: &Skill) -> usize {
        let own = stated_concurrency(skill).unwrap_or_else(|| self.parts.runtime.default_concurrency(skill));
        skill.own_upstreams().iter().map(|name| self.upstreams.concurrency(name)).fold(own, usize::min)
    }

    /// The skill's slot, and one of each upstream that no ancestor has already.
    async fn take_slots(
        &self,
        invocation: &Invocation,
        skill: &Skill,
        holding: &mut Holding,
        by: Instant,
    ) -> Result<(), Failure> {
        let (origin, stated) = (&invocation.origin, stated_concurrency(skill));
        let holder = |name, is_root| Holder { skill: name, caller: origin.caller.name.clone(), is_root };
        let refused = |refusal| no_slot(invocation, skill, refusal);
        holding.contested = origin.parent.iter().flat_map(|parent| parent.slots.clone()).collect();
        let slot_name = |upstream: &String| Arc::from(format!("\n{upstream}"));
        let upstreams: Vec<_> =
            skill.own_upstreams().iter().filter(|it| !holding.contested.contains(&slot_name(it))).collect();
        self.upstreams.check(upstreams.iter().copied())?;

        // Where the skill states no limit, the runtime's own bounds a child.
        if origin.parent.is_none() || stated.is_some() {
            let limit = stated.unwrap_or_else(|| self.parts.runtime.default_slots(skill));
            let own = holder(Arc::from(&*skill.name), origin.parent.is_none());
            holding.slots.push(self.slots.acquire(own, limit, &holding.contested, by).await.map_err(refused)?);
            holding.contested.extend(stated.map(|_| Arc::from(&*skill.name)));
        }
        for name in &upstreams {
            let (theirs, limit) = (holder(slot_name(name), false), self.upstreams.concurrency(name));
            holding
                .slots
                .push(Box::pin(self.slots.acquire(theirs, limit, &holding.contested, by)).await.map_err(refused)?);
            holding.contested.push(slot_name(name));
        }
        if self.abort.is_cancelled() {
            return Err(refused(NoSlot::Stopping));
        } else if invocation.is_overdue() {
            return Err(refused(NoSlot::TimedOut));
        }
        self.upstreams.enter(&upstreams)
    }

    /// Puts an approval that the claim can spend in the record, or refuses the call.
    async fn check_approval(&self, invocation: &mut Invocation, admitted: &mut Admitted) -> Result<KeyState, Failure> {
        let origin = invocation.origin.clone();
        let (caller, skill, owner) = (&origin.caller, &admitted.skill, &admitted.owner);
        let binding = self.keys.hmac(|mac| {
            let mac = mac.text("approval").text(&caller.name).text(&caller.project);
            let mac = mac.text(origin.on_behalf_of.as_deref().unwrap_or_default());
            let mac = mac.text(&skill.name).text(&owner.name).text(&owner.revision).value(&admitted.arguments);
            skill.links.revisions.values().fold(mac, |mac, step| mac.text(step))
        });
        match self.parts.approvals.standing(&binding).await? {
            approval::Standing::Approved(decision) => {
                invocation.record.approval = Some(decision);
                Ok(KeyState::Ours)
            }
            approval::Standing::Refused(failure, decision) => {
                invocation.record.approval = decision;
                Err(failure)
            }
            approval::Standing::Absent => {
                // This very call may have spent the approval on another replica since its key was looked up.
                if let taken @ KeyState::Taken(_) =
                    self.await_keys(invocation, &admitted.keys, &mut admitted.holding).await?
                {
                    return Ok(taken);
                }
                // By position only: a search for values would let one argument hide part of another from the approver.
                let (mut arguments, stored) = (admitted.arguments.clone(), invocation.storable());
                skill.mask(&mut arguments);
                let request = Request {
                    binding: &binding,
                    caller,
                    skill: owner,
                    arguments: &arguments,
                    reason: stored.reason.as_deref(),
                    conversation_id: origin.conversation_id.as_deref(),
                    on_behalf_of: origin.on_behalf_of.as_deref(),
                };
                Err(self.parts.approvals.open(request).await)
            }
        }
    }

    async fn commit_claim(&self, invocation: &mut Invocation, admitted: &mut Admitted) -> Result<Claimed, Failure> {
        self.parts.store.check()?;
        if invocation.is_overdue() {
            return Err(no_slot(invocation, &admitted.owner, NoSlot::TimedOut));
        }
        let lease = Lease::starting_now(self.parts.config.calls.lease);
        invocation.record.forwarded_key = admitted.keys.forwarded.as_ref().map(|key| key.as_str().into());
        let (record, derived_key) = (invocation.storable(), admitted.keys.derived.as_ref().map(|(key, _)| key));
        let claim = Claim {
            derived_key,
            record: &record,
            spends_approval: invocation.origin.parent.is_none(),
            key: admitted.keys.own.as_ref(),
            turn: admitted.keys.turn.as_ref(),
            lock: admitted.lock(),
            possible_write: admitted.skill.is_possible_write(),
            lease: lease.length,
        };
        let claimed = self.parts.store.claim(&claim).await.unwrap_or_else(|error| {
            // The commit may have happened, so the call goes on as one that has a claim to undo.
            admitted.holding.unconfirmed = Some(error.into());
            Claimed::Yes
        });
        invocation.record.forwarded_key = None;
        if let (Claimed::Retry(forwarded), Some(derived)) = (&claimed, derived_key) {
            admitted.keys.forwarded = Some(self.forward_again(&derived.key, forwarded.clone()));
        }
        match claimed {
            Claimed::Yes | Claimed::Retry(_) => {
                // After a claim that went unanswered, the key that the store would have kept for a retry is not known.
                let forwarded = admitted.keys.forwarded.as_ref().filter(|_| admitted.holding.unconfirmed.is_none());
                invocation.record.forwarded_key = forwarded.map(|key| key.as_str().into());
                invocation.record.key_id = admitted.keys.own.as_ref().map(|key| key.id.clone());
                invocation.record.derived_key_id = derived_key.map(|derived| derived.key.id.clone());
                admitted.holding.lease = Some(lease);
            }
            Claimed::Locked => {}
            _ if invocation.origin.parent.is_some() => {}
            _ => invocation.record.approval = None,
        }
        Ok(claimed)
    }

    async fn await_lock(&self, invocation: &Invocation, skill: &Skill, until: Instant) -> Result<(), Failure> {
        loop {
            if self.abort.is_cancelled() {
                return Err(no_slot(invocation, skill, NoSlot::Stopping));
            } else if Instant::now() >= until {
                return Err(no_slot(invocation, skill, NoSlot::TimedOut));
            } else if !self.parts.store.is_locked(&skill.name).await? {
                return Ok(());
            }
            sleep(LOCK_POLL.mul_f64(0.5 + fastrand::f64())).await;
        }
    }
}

fn stated_concurrency(skill: &Skill) -> Option<usize> {
    skill.concurrency.or((skill.kind == Kind::Write).then_some(1))
}

fn no_slot(invocation: &Invocation, skill: &Skill, refusal: NoSlot) -> Failure {
    let name = &skill.name;
    let cause = match refusal {
        NoSlot::TimedOut if invocation.is_overdue() => {
            let message =
                format!("`timeout_ms` passed while the call waited for `{name}`. It did not run, so try again.");
            return Failure::new(Code::Timeout, message);
        }
        NoSlot::TimedOut => "it stayed busy for `calls.queue_timeout`",
        NoSlot::Deadlock => "it and a skill above this call each wait for the other's `concurrency`",
        NoSlot::QueueFull => "too many calls are waiting (`calls.max_queued`)",
        NoSlot::Stopping => "this gateway is shutting down",
    };
    Failure::new(Code::Overloaded, format!("`{name}` did not run, because {cause}. Try again in a few seconds."))
        .with_retry_after(Duration::from_secs(1))
}
