//! Slots: how many calls run at once, per skill and overall, and who is next.
//!
//! Each caller's calls of each skill wait in a lane of their own, and lanes take turns. No skill and no caller can
//! take every slot or every place in the queue. Children and upstreams count only against their own limit, so that
//! parents cannot starve them; their parents bound how many they are.

use std::{
    borrow::Cow,
    collections::{HashMap, VecDeque},
    hash::Hash,
    sync::{Arc, Mutex},
};

use tokio::{sync::oneshot, time::Instant};

pub struct Slots(Mutex<SlotTable>);

struct SlotTable {
    max_running: usize,
    max_queued: usize,
    running: Counts,
    queued: Counts,
    lanes: VecDeque<Lane>,
    /// Numbers the waiting calls, so that one which gives up can be found in its lane.
    tickets: u64,
}

/// What a slot is a slot of.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum SlotKey {
    Skill(Arc<str>),
    Upstream(Arc<str>),
    /// One value of the arguments that a skill's `concurrency.by` names. Its one slot is the right to be next for that
    /// value, and the call needs a slot of its skill as well.
    Entity {
        id: Arc<str>,
        skill: Arc<str>,
    },
}

#[derive(Debug, Clone, PartialEq)]
pub struct SlotOwner {
    pub key: SlotKey,
    pub caller: Arc<str>,
    /// Only a root call's slots for its skill and its entity count against the gateway's own limits too.
    pub is_root: bool,
}

impl SlotOwner {
    /// The key that the call counts under while it has this slot, and its caller if it counts against the gateway. A
    /// call that has only its entity's slot does not run yet.
    fn as_running(&self) -> Counted<'_> {
        let counts_as_root = self.is_root && !matches!(self.key, SlotKey::Entity { .. });
        Counted { key: Cow::Borrowed(&self.key), root_of: counts_as_root.then_some(&self.caller) }
    }

    /// The same while the call waits for this slot. All the entities of a skill share that skill's part of the queue.
    fn as_queued(&self) -> Counted<'_> {
        let key = match &self.key {
            SlotKey::Entity { skill, .. } => Cow::Owned(SlotKey::Skill(skill.clone())),
            key => Cow::Borrowed(key),
        };
        Counted { key, root_of: self.is_root.then_some(&self.caller) }
    }
}

/// The calls of one caller that wait for one skill or upstream, oldest first.
struct Lane {
    owner: SlotOwner,
    /// How many slots the skill or upstream has. An edit can change that, so it comes from the latest call to join.
    limit: usize,
    waiting: VecDeque<Waiter>,
}

struct Waiter {
    ticket: u64,
    grant: oneshot::Sender<()>,
    /// The slots that this call and its ancestors keep while it waits.
    held: Vec<SlotKey>,
}

#[derive(Debug, PartialEq)]
pub enum NoSlot {
    QueueFull,
    TimedOut,
    /// The calls that have the slots are waiting for a slot that this call holds.
    Deadlock,
    /// The gateway is shutting down.
    Stopping,
}

/// A slot, or until it is granted a place in the queue. Dropping it gives up either.
pub struct Slot {
    slots: Arc<Slots>,
    owner: SlotOwner,
    ticket: Option<u64>,
}

impl Slots {
    pub fn new(max_running: usize, max_queued: usize) -> Arc<Self> {
        let (running, queued, lanes) = Default::default();
        Arc::new(Self(Mutex::new(SlotTable { max_running, max_queued, running, queued, lanes, tickets: 0 })))
    }

    /// How many of a key's slots are taken.
    pub fn taken(&self, key: &SlotKey) -> usize {
        self.0.lock().unwrap().running.keys.get(key).copied().unwrap_or_default()
    }

    /// Waits for one of the `limit` slots of `owner.key`. `held` has the slots that the call keeps meanwhile.
    pub async fn acquire(
        self: &Arc<Self>,
        owner: SlotOwner,
        limit: usize,
        held: &[SlotKey],
        until: Instant,
    ) -> Result<Slot, NoSlot> {
        let place = self.0.lock().unwrap().enter(&owner, limit, held)?;
        let mut slot = Slot { slots: self.clone(), owner, ticket: place.as_ref().map(|(ticket, _)| *ticket) };
        if let Some((_, granted)) = place {
            tokio::time::timeout_at(until, granted).await.ok().and_then(Result::ok).ok_or(NoSlot::TimedOut)?;
            slot.ticket = None;
        }
        Ok(slot)
    }
}

impl Slot {
    pub fn key(&self) -> &SlotKey {
        &self.owner.key
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut state = self.slots.0.lock().unwrap();
        if !self.ticket.is_some_and(|ticket| state.leave_queue(&self.owner, ticket)) {
            state.running.remove(self.owner.as_running());
            state.grant(&self.owner.key);
        }
    }
}

impl SlotTable {
    fn has_room(&self, owner: &SlotOwner, limit: usize) -> bool {
        // One skill or one caller gets at most three quarters of the gateway's slots.
        let share = (self.max_running * 3 / 4).max(1);
        let counted = owner.as_running();
        let (of_key, of_caller) = self.running.of(&counted);
        let fits_gateway = self.running.total < self.max_running && of_key < share && of_caller < share;
        of_key < limit && (fits_gateway || counted.root_of.is_none())
    }

    /// Takes a slot (`None`) or a place in the queue. Whoever could run has been granted a slot already, so a
    /// newcomer that finds room passes nobody.
    fn enter(
        &mut self,
        owner: &SlotOwner,
        limit: usize,
        held: &[SlotKey],
    ) -> Result<Option<(u64, oneshot::Receiver<()>)>, NoSlot> {
        let lane = self.lanes.iter().position(|lane| lane.owner == *owner);
        if lane.is_none() && self.has_room(owner, limit) {
            self.running.add(owner.as_running());
            return Ok(None);
        }
        let (of_key, of_caller) = self.queued.of(&owner.as_queued());
        let of_lane = lane.map_or(0, |lane| self.lanes[lane].waiting.len());
        // One skill or one caller gets at most half of the queue, and one lane a quarter.
        if owner.is_root && self.queued.total.max(2 * of_key.max(of_caller)).max(4 * of_lane) >= self.max_queued {
            return Err(NoSlot::QueueFull);
        } else if !held.is_empty() && self.waits_for_any(&owner.key, held) {
            return Err(NoSlot::Deadlock);
        }
        let lane = lane.unwrap_or_else(|| {
            self.lanes.push_back(Lane { owner: owner.clone(), limit, waiting: VecDeque::new() });
            self.lanes.len() - 1
        });
        let (grant, granted) = oneshot::channel();
        self.tickets += 1;
        self.lanes[lane].waiting.push_back(Waiter { ticket: self.tickets, grant, held: held.into() });
        self.queued.add(owner.as_queued());
        if std::mem::replace(&mut self.lanes[lane].limit, limit) < limit {
            self.grant(&owner.key);
        }
        Ok(Some((self.tickets, granted)))
    }

    /// Whether a call that holds a slot of `key` waits for one of `held`, by itself or through other calls.
    fn waits_for_any(&self, key: &SlotKey, held: &[SlotKey]) -> bool {
        let (mut reached, mut next) = (vec![key], 0);
        while let Some(&from) = reached.get(next) {
            for lane in self.lanes.iter().filter(|lane| !lane.owner.is_root) {
                if !reached.contains(&&lane.owner.key) && lane.waiting.iter().any(|it| it.held.contains(from)) {
                    reached.push(&lane.owner.key);
                }
            }
            next += 1;
        }
        reached.iter().any(|key| held.contains(key))
    }

    /// Hands out the slots that are free now that `changed` has more room. A lane that has been served goes to the
    /// back, so that lanes take turns.
    fn grant(&mut self, changed: &SlotKey) {
        // Thousands of entities can have lanes, and no other key's slot lets them go on.
        let may_go_on = |lane: &Lane| lane.owner.key == *changed || lane.owner.as_running().root_of.is_some();
        while let Some(index) =
            self.lanes.iter().position(|lane| may_go_on(lane) && self.has_room(&lane.owner, lane.limit))
            && let Some(mut lane) = self.lanes.remove(index)
            && let Some(Waiter { grant, .. }) = lane.waiting.pop_front()
        {
            self.queued.remove(lane.owner.as_queued());
            self.running.add(lane.owner.as_running());
            // A call that has just stopped waiting finds its ticket gone, and frees the slot.
            _ = grant.send(());
            if !lane.waiting.is_empty() {
                self.lanes.push_back(lane);
            }
        }
    }

    /// Returns false if the ticket has been granted a slot, and so is not in the queue.
    fn leave_queue(&mut self, owner: &SlotOwner, ticket: u64) -> bool {
        let Some(lane) = self.lanes.iter().position(|lane| lane.owner == *owner) else { return false };
        let waiting = &mut self.lanes[lane].waiting;
        let Ok(place) = waiting.binary_search_by_key(&ticket, |waiter| waiter.ticket) else { return false };
        waiting.remove(place);
        if waiting.is_empty() {
            self.lanes.remove(lane);
        }
        self.queued.remove(owner.as_queued());
        true
    }
}

/// Counts calls by slot key, and root calls also by caller and in total.
#[derive(Default)]
struct Counts {
    total: usize,
    keys: HashMap<SlotKey, usize>,
    callers: HashMap<Arc<str>, usize>,
}

/// One call, as it is counted.
struct Counted<'a> {
    key: Cow<'a, SlotKey>,
    /// The caller, if the call counts as a root.
    root_of: Option<&'a Arc<str>>,
}

impl Counts {
    /// How many calls have the same key, and how many roots the same caller.
    fn of(&self, call: &Counted) -> (usize, usize) {
        let of_caller = call.root_of.and_then(|caller| self.callers.get(caller));
        (*self.keys.get(&call.key).unwrap_or(&0), *of_caller.unwrap_or(&0))
    }

    fn add(&mut self, call: Counted) {
        *self.keys.entry(call.key.into_owned()).or_default() += 1;
        if let Some(caller) = call.root_of {
            self.total += 1;
            *self.callers.entry(caller.clone()).or_default() += 1;
        }
    }

    fn remove(&mut self, call: Counted) {
        decrement(&mut self.keys, &call.key);
        if let Some(caller) = call.root_of {
            self.total -= 1;
            decrement(&mut self.callers, caller);
        }
    }
}

/// A count that reaches zero is removed, so that the map does not grow with every name that was ever seen.
fn decrement<K: Eq + Hash>(counts: &mut HashMap<K, usize>, key: &K) {
    match counts.get_mut(key) {
        Some(count) if *count > 1 => *count -= 1,
        _ => _ = counts.remove(key),
    }
}

#[cfg(test)]
mod tests;
