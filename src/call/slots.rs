//! Slots: how many calls run at once, per skill and overall, and who is next.
//!
//! Each caller's calls of each skill wait in a lane of their own, and lanes take turns. No skill and no caller can
//! take every slot or every place in the queue. Children and upstreams count only against their own limit, so that
//! parents cannot starve them; their parents bound how many they are.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Mutex},
};

use tokio::{sync::oneshot, time::Instant};

pub struct Slots(Mutex<State>);

struct State {
    max_running: usize,
    max_queued: usize,
    running: Counts,
    queued: Counts,
    lanes: VecDeque<Lane>,
    tickets: u64,
}

#[derive(Clone, PartialEq)]
pub struct Holder {
    /// A skill's name, or another name that no skill can have.
    pub skill: Arc<str>,
    pub caller: Arc<str>,
    /// Whether it counts against the gateway's limits too.
    pub is_root: bool,
}

struct Lane {
    holder: Holder,
    /// The skill's own limit, from the revision of the latest call.
    limit: usize,
    waiting: VecDeque<Waiter>,
}

struct Waiter {
    ticket: u64,
    grant: oneshot::Sender<()>,
    /// The slots that stay taken while it waits.
    held: Vec<Arc<str>>,
}

pub enum NoSlot {
    QueueFull,
    TimedOut,
    /// Those that have the slots are waiting for one that this call holds.
    Deadlock,
    Stopping,
}

/// A slot, or until it is granted a place in the queue. Dropping it gives up either.
pub struct Slot {
    slots: Arc<Slots>,
    holder: Holder,
    ticket: Option<u64>,
}

impl Slots {
    pub fn new(max_running: usize, max_queued: usize) -> Arc<Self> {
        let (running, queued, lanes) = Default::default();
        Arc::new(Self(Mutex::new(State { max_running, max_queued, running, queued, lanes, tickets: 0 })))
    }

    pub async fn acquire(
        self: &Arc<Self>,
        holder: Holder,
        limit: usize,
        held: &[Arc<str>],
        by: Instant,
    ) -> Result<Slot, NoSlot> {
        let place = self.0.lock().unwrap().enter(&holder, limit, held)?;
        let mut slot = Slot { slots: self.clone(), holder, ticket: place.as_ref().map(|(ticket, _)| *ticket) };
        if let Some((_, granted)) = place {
            tokio::time::timeout_at(by, granted).await.ok().and_then(Result::ok).ok_or(NoSlot::TimedOut)?;
            slot.ticket = None;
        }
        Ok(slot)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut state = self.slots.0.lock().unwrap();
        if !self.ticket.is_some_and(|ticket| state.leave_queue(&self.holder, ticket)) {
            state.running.remove(&self.holder);
            state.grant();
        }
    }
}

impl State {
    fn has_room(&self, holder: &Holder, limit: usize) -> bool {
        let share = (self.max_running * 3 / 4).max(1);
        let (of_skill, of_caller) = self.running.of(holder);
        let fits_gateway = self.running.total < self.max_running && of_skill < share && of_caller < share;
        of_skill < limit && (fits_gateway || !holder.is_root)
    }

    /// Takes a slot (`None`) or a place in the queue. Whoever could run has been granted a slot already, so a
    /// newcomer that finds room passes nobody.
    fn enter(
        &mut self,
        holder: &Holder,
        limit: usize,
        held: &[Arc<str>],
    ) -> Result<Option<(u64, oneshot::Receiver<()>)>, NoSlot> {
        let lane = self.lanes.iter().position(|lane| lane.holder == *holder);
        if lane.is_none() && self.has_room(holder, limit) {
            self.running.add(holder);
            return Ok(None);
        }
        let (of_skill, of_caller) = self.queued.of(holder);
        let of_lane = lane.map_or(0, |lane| self.lanes[lane].waiting.len());
        if holder.is_root && self.queued.total.max(2 * of_skill.max(of_caller)).max(4 * of_lane) >= self.max_queued {
            return Err(NoSlot::QueueFull);
        } else if !held.is_empty() && self.waits_for_any(&holder.skill, held) {
            return Err(NoSlot::Deadlock);
        }
        let lane = lane.unwrap_or_else(|| {
            self.lanes.push_back(Lane { holder: holder.clone(), limit, waiting: VecDeque::new() });
            self.lanes.len() - 1
        });
        let (grant, granted) = oneshot::channel();
        self.tickets += 1;
        self.lanes[lane].waiting.push_back(Waiter { ticket: self.tickets, grant, held: held.into() });
        self.queued.add(holder);
        if std::mem::replace(&mut self.lanes[lane].limit, limit) < limit {
            self.grant();
        }
        Ok(Some((self.tickets, granted)))
    }

    /// Whether a holder of `skill` waits for one of `held`, by itself or through others.
    fn waits_for_any(&self, skill: &Arc<str>, held: &[Arc<str>]) -> bool {
        let (mut reached, mut next) = (vec![skill], 0);
        while let Some(&from) = reached.get(next) {
            for lane in self.lanes.iter().filter(|lane| !lane.holder.is_root) {
                if !reached.contains(&&lane.holder.skill) && lane.waiting.iter().any(|it| it.held.contains(from)) {
                    reached.push(&lane.holder.skill);
                }
            }
            next += 1;
        }
        reached.iter().any(|skill| held.contains(skill))
    }

    fn grant(&mut self) {
        while let Some(index) = self.lanes.iter().position(|lane| self.has_room(&lane.holder, lane.limit))
            && let Some(mut lane) = self.lanes.remove(index)
            && let Some(Waiter { grant, .. }) = lane.waiting.pop_front()
        {
            self.queued.remove(&lane.holder);
            self.running.add(&lane.holder);
            // A call that has just stopped waiting finds its ticket gone, and frees the slot.
            _ = grant.send(());
            if !lane.waiting.is_empty() {
                self.lanes.push_back(lane);
            }
        }
    }

    /// False if the ticket has been granted a slot.
    fn leave_queue(&mut self, holder: &Holder, ticket: u64) -> bool {
        let Some(lane) = self.lanes.iter().position(|lane| lane.holder == *holder) else { return false };
        let waiting = &mut self.lanes[lane].waiting;
        let Ok(place) = waiting.binary_search_by_key(&ticket, |waiter| waiter.ticket) else { return false };
        waiting.remove(place);
        if waiting.is_empty() {
            self.lanes.remove(lane);
        }
        self.queued.remove(holder);
        true
    }
}

#[derive(Default)]
struct Counts {
    total: usize,
    skills: HashMap<Arc<str>, usize>,
    callers: HashMap<Arc<str>, usize>,
}

impl Counts {
    fn of(&self, holder: &Holder) -> (usize, usize) {
        (*self.skills.get(&holder.skill).unwrap_or(&0), *self.callers.get(&holder.caller).unwrap_or(&0))
    }

    fn add(&mut self, holder: &Holder) {
        *self.skills.entry(holder.skill.clone()).or_default() += 1;
        if holder.is_root {
            self.total += 1;
            *self.callers.entry(holder.caller.clone()).or_default() += 1;
        }
    }

    fn remove(&mut self, holder: &Holder) {
        self.total -= usize::from(holder.is_root);
        let of_caller = holder.is_root.then_some((&mut self.callers, &holder.caller));
        for (counts, name) in of_caller.into_iter().chain([(&mut self.skills, &holder.skill)]) {
            match counts.get_mut(name) {
                Some(count) if *count > 1 => *count -= 1,
                _ => _ = counts.remove(name),
            }
        }
    }
}
