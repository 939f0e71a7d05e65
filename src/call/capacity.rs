//! Which slots a call needs before it may run: its entity's, one of its skill's, and one of each upstream that the
//! skill talks to.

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
    executor::WORKERS_ARE_BUSY,
    skill::Skill,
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
    /// The upstreams whose open breakers have let this call through as their trial.
    pub on_trial: Vec<String>,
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
        let own = skill.concurrency_limit().unwrap_or_else(|| self.executors.of(skill).default_concurrency(skill));
        skill.own_upstreams().iter().map(|name| self.upstreams.concurrency(name)).fold(own, usize::min)
    }

    /// Waits until the call is the next on this replica for its entity. It takes its other slots only then, so that
    /// the calls which wait for a busy entity hold back no other entity.
    pub async fn acquire_entity(
        &self,
        invocation: &Invocation,
        skill: &Skill,
        entity: &Arc<str>,
        until: Instant,
    ) -> Result<Slot, Failure> {
        let key = SlotKey::Entity { id: entity.clone(), skill: skill.name.as_str().into() };
        let owner = SlotOwner { key, caller: invocation.origin.caller.name.clone(), is_root: invocation.is_root() };
        let slot = self.slots.acquire(owner, 1, held_above(invocation), until).await;
        slot.map_err(|cause| overloaded(invocation, skill, cause, WaitedFor::Entity))
    }

    /// Waits for the skill's slot, and for one of each upstream that no ancestor has already.
    pub async fn acquire(
        &self,
        invocation: &Invocation,
        skill: &Skill,
        entity: Option<&Slot>,
        until: Instant,
    ) -> Result<HeldSlots, Failure> {
        let owner = |key, is_root| SlotOwner { key, caller: invocation.origin.caller.name.clone(), is_root };
        let refused = |cause| overloaded(invocation, skill, cause, WaitedFor::Other);
        let contested = held_above(invocation).iter().chain(entity.map(Slot::key)).cloned().collect();
        let mut held = HeldSlots { contested, ..HeldSlots::default() };
        let upstream_key = |name: &str| SlotKey::Upstream(name.into());
        let upstreams: Vec<_> =
            skill.own_upstreams().iter().filter(|name| !held.contested.contains(&upstream_key(name))).collect();
        self.upstreams.check(upstreams.iter().copied())?;

        // Where the skill states no limit, a child needs no slot, and only its executor bounds it.
        let own_limit = skill.concurrency_limit();
        if invocation.is_root() || own_limit.is_some() {
            let limit = own_limit.unwrap_or_else(|| self.executors.of(skill).default_slots(skill));
            let key = SlotKey::Skill(skill.name.as_str().into());
            let slot = self.slots.acquire(owner(key.clone(), invocation.is_root()), limit, &held.contested, until);
            held.slots.push(slot.await.map_err(|cause| {
                // The gateway's own limit may have been the one that was reached.
                let waited_for = if self.slots.taken(&key) >= limit { WaitedFor::Skill } else { WaitedFor::Other };
                overloaded(invocation, skill, cause, waited_for)
            })?);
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
        held.on_trial = self.upstreams.check_and_start_trial(&upstreams)?;
        Ok(held)
    }
}

/// The slots of a call's ancestors that it could have to wait for.
fn held_above(invocation: &Invocation) -> &[SlotKey] {
    invocation.parent().map_or(&[], |parent| &parent.contested_slots)
}

/// What a call was waiting for when it gave up, which decides what would have helped.
#[derive(Clone, Copy)]
pub enum WaitedFor {
    Entity,
    Skill,
    Other,
}

/// The error for a call that did not get to run.
pub fn overloaded(invocation: &Invocation, skill: &Skill, cause: NoSlot, waited_for: WaitedFor) -> Failure {
    let is_busy = matches!(cause, NoSlot::TimedOut | NoSlot::QueueFull);
    let advice = match (waited_for, skill.concurrency_limit()) {
        (WaitedFor::Entity, _) if is_busy => "Earlier calls with the same value under its `concurrency.by` come first.",
        (WaitedFor::Skill, None) if is_busy && skill.runs_in_workers() => WORKERS_ARE_BUSY,
        (WaitedFor::Skill, Some(1)) if is_busy => {
            "It runs one call at a time: its author can let unrelated calls overlap with `concurrency: {by: [...]}`."
        }
        _ => "",
    };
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
    let message = format!("`{name}` did not run, because {cause}. Try again in a few seconds. {advice}");
    Failure::new(Code::Overloaded, message.trim_end()).with_retry_after(Duration::from_secs(1))
}
