//! Slots: how many calls run at once, per skill and overall, and who is next.
//!
//! Each caller's calls of each skill wait in a lane of their own, and lanes take turns. No skill and no caller can
//! take every slot or every place in the queue.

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
struct Holder {
    skill: Arc<str>,
    caller: Arc<str>,
}

struct Lane {
    holder: Holder,
    /// The skill's own limit, from the revision of the latest call.
    limit: usize,
    waiting: VecDeque<(u64, oneshot::Sender<()>)>,
}

pub enum NoSlot {
    QueueFull,
    TimedOut,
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
        skill: &str,
        caller: &Arc<str>,
        limit: usize,
        by: Instant,
    ) -> Result<Slot, NoSlot> {
        let holder = Holder { skill: skill.into(), caller: caller.clone() };
        let place = self.0.lock().unwrap().enter(&holder, limit)?;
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
        self.running.total < self.max_running && of_skill < limit.min(share) && of_caller < share
    }

    /// Takes a slot (`None`) or a place in the queue. Whoever could run has been granted a slot already, so a
    /// newcomer that finds room passes nobody.
    fn enter(&mut self, holder: &Holder, limit: usize) -> Result<Option<(u64, oneshot::Receiver<()>)>, NoSlot> {
        let lane = self.lanes.iter().position(|lane| lane.holder == *holder);
        if lane.is_none() && self.has_room(holder, limit) {
            self.running.add(holder);
            return Ok(None);
        }
        let (of_skill, of_caller) = self.queued.of(holder);
        let of_lane = lane.map_or(0, |lane| self.lanes[lane].waiting.len());
        if self.queued.total.max(2 * of_skill.max(of_caller)).max(4 * of_lane) >= self.max_queued {
            return Err(NoSlot::QueueFull);
        }
        let lane = lane.unwrap_or_else(|| {
            self.lanes.push_back(Lane { holder: holder.clone(), limit, waiting: VecDeque::new() });
            self.lanes.len() - 1
        });
        let (grant, granted) = oneshot::channel();
        self.tickets += 1;
        self.lanes[lane].waiting.push_back((self.tickets, grant));
        self.queued.add(holder);
        if std::mem::replace(&mut self.lanes[lane].limit, limit) < limit {
            self.grant();
        }
        Ok(Some((self.tickets, granted)))
    }

    fn grant(&mut self) {
        while let Some(index) = self.lanes.iter().position(|lane| self.has_room(&lane.holder, lane.limit))
            && let Some(mut lane) = self.lanes.remove(index)
            && let Some((_, grant)) = lane.waiting.pop_front()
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
        let Ok(place) = waiting.binary_search_by_key(&ticket, |(ticket, _)| *ticket) else { return false };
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
        self.total += 1;
        *self.skills.entry(holder.skill.clone()).or_default() += 1;
        *self.callers.entry(holder.caller.clone()).or_default() += 1;
    }

    fn remove(&mut self, holder: &Holder) {
        self.total -= 1;
        for (counts, name) in [(&mut self.skills, &holder.skill), (&mut self.callers, &holder.caller)] {
            match counts.get_mut(name) {
                Some(count) if *count > 1 => *count -= 1,
                _ => _ = counts.remove(name),
            }
        }
    }
}
