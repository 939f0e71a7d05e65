//! Hands out reservations, keeps the demands that must wait in their queues, and takes reservations back.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, MutexGuard},
};

use tokio::sync::{Notify, oneshot};

use super::ledger::{Demand, Grant, Ledger, Owner, Shortage};

/// Passing work of up to this size has a queue of its own, so that it need not wait behind the largest.
const MODEST_BYTES: usize = 4 << 20;

pub struct Budget {
    state: Mutex<State>,
    /// Notified when work waits for the cache to be emptied.
    pub cache_wanted: Notify,
}

pub struct State {
    pub ledger: Ledger,
    /// The demands that wait, in the order in which the queues are served. See `queue_of`.
    queues: [VecDeque<Waiter>; 7],
    last_id: u64,
}

/// Bytes of the budget, which dropping this gives back.
#[derive(Default)]
pub struct Reservation {
    pub(super) budget: Option<Arc<Budget>>,
    pub(super) grant: Grant,
}

struct Waiter {
    demand: Demand,
    owner: Owner,
    granted: oneshot::Sender<Reservation>,
}

/// Work that has begun comes before work that has not, since finishing it frees memory. A write's result comes first of
/// all, because the write holds back others until that is recorded.
fn queue_of(demand: Demand, owner: &Owner) -> usize {
    match demand {
        Demand::Growth { .. } if owner.is_possible_write => 0,
        Demand::Growth { .. } => 1,
        _ if demand.is_small() => 2,
        Demand::Passing { bytes: ..=MODEST_BYTES } => 3,
        Demand::Passing { .. } => 4,
        Demand::Held { .. } if owner.root.is_some() => 5,
        Demand::Held { .. } => 6,
    }
}

impl State {
    pub fn waiting(&self) -> usize {
        self.queues.iter().map(VecDeque::len).sum()
    }

    /// Whether some work waits for room in the budget as a whole, and not only for a share.
    pub fn lacks_room(&self) -> bool {
        self.queues.iter().flatten().any(|waiter| !self.ledger.has_room(waiter.demand.bytes()))
    }

    pub fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// A demand does not overtake those that wait in its queue, or a large one might never be granted.
    fn grant_at_once(&mut self, demand: Demand, owner: &Owner) -> Option<Grant> {
        let has_overdraft = matches!(demand, Demand::Growth { id, .. } if self.ledger.has_overdraft(Some(id)));
        if has_overdraft || self.queues[queue_of(demand, owner)].is_empty() {
            self.ledger.grant(demand, owner).ok()
        } else {
            self.ledger.grant_small(demand, owner)
        }
    }
}

impl Budget {
    pub fn new(limit: usize) -> Arc<Self> {
        let state = State { ledger: Ledger::new(limit), queues: Default::default(), last_id: 0 };
        Arc::new(Self { state: state.into(), cache_wanted: Notify::new() })
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn reservation(self: &Arc<Self>, grant: Grant) -> Reservation {
        Reservation { budget: Some(self.clone()), grant }
    }

    pub fn grant_at_once(self: &Arc<Self>, demand: Demand, owner: &Owner) -> Option<Reservation> {
        let grant = self.state().grant_at_once(demand, owner);
        grant.map(|grant| self.reservation(grant))
    }

    pub async fn wait(self: &Arc<Self>, demand: Demand, owner: &Owner) -> Reservation {
        /// A waiter that gives up may have kept others waiting behind it.
        struct ServeOnDrop<'a>(&'a Arc<Budget>);

        impl Drop for ServeOnDrop<'_> {
            fn drop(&mut self) {
                self.0.serve_queues(self.0.state());
            }
        }

        let _serve;
        let granted = {
            let mut state = self.state();
            if let Some(grant) = state.grant_at_once(demand, owner) {
                return self.reservation(grant);
            }
            let (granted, receiver) = oneshot::channel();
            state.queues[queue_of(demand, owner)].push_back(Waiter { demand, owner: owner.clone(), granted });
            // Those before it in the queue may be waiting only for their own shares.
            self.serve_queues(state);
            _serve = ServeOnDrop(self);
            receiver
        };
        granted.await.expect("a waiter leaves its queue only with a grant")
    }

    fn release(self: &Arc<Self>, grant: &Grant) {
        let mut state = self.state();
        state.ledger.release(grant);
        self.serve_queues(state);
    }

    fn serve_queues(self: &Arc<Self>, mut state: MutexGuard<State>) {
        let (State { ledger, queues, .. }, mut served) = (&mut *state, Vec::new());
        for queue in queues {
            let mut position = 0;
            while let Some(Waiter { demand, owner, granted }) = queue.get(position) {
                match if granted.is_closed() { Ok(Grant::default()) } else { ledger.grant(*demand, owner) } {
                    Ok(grant) => served.extend(queue.remove(position).map(|waiter| (waiter.granted, grant))),
                    Err(Shortage::OwnShare) => position += 1,
                    Err(Shortage::Budget) => break,
                    Err(Shortage::Cache) => {
                        self.cache_wanted.notify_one();
                        break;
                    }
                }
            }
        }
        // A reservation that nobody takes is dropped here, which needs the lock.
        drop(state);
        for (granted, grant) in served.into_iter().filter(|(_, grant)| grant.amounts.total() > 0) {
            _ = granted.send(self.reservation(grant));
        }
    }
}

impl Reservation {
    pub fn bytes(&self) -> usize {
        self.grant.amounts.total()
    }

    pub fn has_overdraft(&self) -> bool {
        self.budget.as_ref().is_some_and(|budget| budget.state().ledger.has_overdraft(self.grant.id))
    }

    /// Takes over the bytes of another reservation.
    pub fn absorb(&mut self, mut other: Self) {
        self.budget = self.budget.take().or(other.budget.clone());
        self.grant.absorb(&mut other.grant);
    }

    /// Gives back what it has beyond `bytes`.
    pub fn shrink_to(&mut self, bytes: usize) {
        if self.bytes() > bytes {
            drop(Self { budget: self.budget.clone(), grant: self.grant.split_beyond(bytes) });
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let has_any = self.bytes() > 0 || self.grant.id.is_some() || self.grant.of_caller.is_some();
        if let Some(budget) = self.budget.as_ref().filter(|_| has_any) {
            budget.release(&self.grant);
        }
    }
}

/// A clone of a record or an envelope shares the original's bytes, so it reserves nothing.
impl Clone for Reservation {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl std::fmt::Debug for Reservation {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.grant.fmt(formatter)
    }
}
