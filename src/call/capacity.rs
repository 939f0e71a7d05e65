//! Which slots a call needs before it may run: one of its skill's, and one of each upstream that the skill talks to.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{
    executors::Executors,
    invocation::Invocation,
    slots::{NoSlot, Slot, SlotKey, SlotOwner, Slots},
    upstreams::Upstreams,
};
use crate::{
    config::Config,
    envelope::{Code, Failure},
    skill::{Kind, Skill},
};

pub struct Capacity {
    slots: Arc<Slots>,
    executors: Arc<Executors>,
    upstreams: Arc<Upstreams>,
    abort: CancellationToken,
}

/// The slots of one call. Dropping this frees them.
#[derive(Default)]
pub struct HeldSlots {
    slots: Vec<Slot>,
    /// The slots of this call and its ancestors that a child could have to wait for, which would be a deadlock.
    pub contested: Vec<SlotKey>,
}

impl Capacity {
    pub fn new(
        config: &Config,
        executors: Arc<Executors>,
        upstreams: Arc<Upstreams>,
        abort: CancellationToken,
    ) -> Self {
        Self { slots: Slots::new(config.calls.max_running, config.calls.max_queued), executors, upstreams, abort }
    }

    /// How many calls of a skill can run at once.
    pub fn concurrency_of(&self, skill: &Skill) -> usize {
        let own = concurrency_limit(skill).unwrap_or_else(|| self.executors.of(skill).default_concurrency());
        skill.own_upstreams().iter().map(|name| self.upstreams.concurrency(name)).fold(own, usize::min)
    }

    /// Waits for the skill's slot, and for one of each upstream that no ancestor has already.
    pub async fn acquire(&self, invocation: &Invocation, skill: &Skill, until: Instant) -> Result<HeldSlots, Failure> {
        let owner = |key, is_root| SlotOwner { key, caller: invocation.origin.caller.name.clone(), is_root };
        let refused = |cause| overloaded(invocation, skill, cause);
        let contested = invocation.parent().map(|parent| parent.contested_slots.clone()).unwrap_or_default();
        let mut held = HeldSlots { slots: Vec::new(), contested };
        let upstream_key = |name: &str| SlotKey::Upstream(name.into());
        let upstreams: Vec<_> =
            skill.own_upstreams().iter().filter(|name| !held.contested.contains(&upstream_key(name))).collect();
        self.upstreams.check(upstreams.iter().copied())?;

        // Where the skill states no limit, a child needs no slot, and only its executor bounds it.
        let own_limit = concurrency_limit(skill);
        if invocation.is_root() || own_limit.is_some() {
            let limit = own_limit.unwrap_or_else(|| self.executors.of(skill).default_slots(skill));
            let key = SlotKey::Skill(skill.name.as_str().into());
            let slot = self.slots.acquire(owner(key.clone(), invocation.is_root()), limit, &held.contested, until);
            held.slots.push(slot.await.map_err(refused)?);
            held.contested.extend(own_limit.map(|_| key));
        }
        for name in &upstreams {
            let (key, limit) = (upstream_key(name), self.upstreams.concurrency(name));
            let slot = Box::pin(self.slots.acquire(owner(key.clone(), false), limit, &held.contested, until));
            held.slots.push(slot.await.map_err(refused)?);
            held.contested.push(key);
        }
        if self.abort.is_cancelled() {
            return Err(refused(NoSlot::Stopping));
        } else if invocation.is_overdue() {
            return Err(refused(NoSlot::TimedOut));
        }
        self.upstreams.check_and_start_trial(&upstreams)?;
        Ok(held)
    }
}

/// The limit that follows from a skill's manifest, if any. A declared write that states none runs one call at a time.
pub fn concurrency_limit(skill: &Skill) -> Option<usize> {
    skill.concurrency.or((skill.kind == Kind::Write).then_some(1))
}

/// The error for a call that did not get to run.
pub fn overloaded(invocation: &Invocation, skill: &Skill, cause: NoSlot) -> Failure {
    let name = &skill.name;
    let cause = match cause {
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
