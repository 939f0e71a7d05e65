//! The one budget of bytes, `limits.memory`, that requests, trees, results, pages and the cache all draw on.
//!
//! Code reserves memory before it uses it, in one of three ways. They differ so that no two holders can wait for each
//! other for good:
//!
//! | Way | For | If it does not fit |
//! |---|---|---|
//! | [`Memory::hold`] | What is kept while its owner waits for something else, such as a call's arguments | It waits, and is then refused |
//! | [`Memory::reserve`] | *Passing* work that waits for nothing, such as a tree that is being validated | The same |
//! | [`Memory::grow`] | A result that is arriving. It cannot be refused, since its skill has run | It waits |
//!
//! Held and cached bytes have shares of the budget, so there is always room for passing work to finish. A reservation
//! that is to be kept through a wait must become a held one first, with [`Memory::hold_instead`].

mod intake;
mod ledger;
pub mod release;
#[cfg(test)]
mod tests;

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

pub use intake::{Deadline, Intake};
use ledger::{Amounts, Demand, Grant, Ledger, Shortage};
use tokio::{
    sync::oneshot,
    time::{sleep, timeout},
};

use crate::config::Config;

/// What a call holds whatever its size: its task, its record, and a short result.
pub const CALL_BYTES: usize = 12 * 1024;
/// Less than this is not reserved, because `CALL_BYTES` covers it.
pub const NEGLIGIBLE_BYTES: usize = 4 * 1024;
/// Arguments are held as they were sent, as they are normalized, and on their way to the skill.
pub const ARGUMENT_COPIES: usize = 3;

/// A handle to the budget. It is cheap to clone.
#[derive(Clone)]
pub struct Memory(Arc<Budget>);

struct Budget {
    state: Mutex<State>,
    /// How long work that can be refused waits.
    patience: Duration,
}

struct State {
    ledger: Ledger,
    /// The demands that wait, in the order in which the queues are served. See `queue_of`.
    queues: [VecDeque<Waiter>; 4],
    last_id: u64,
}

struct Waiter {
    demand: Demand,
    granted: oneshot::Sender<Reservation>,
}

/// Bytes of the budget, which dropping this gives back.
#[derive(Default)]
pub struct Reservation {
    memory: Option<Memory>,
    grant: Grant,
}

/// The memory did not become free in time.
#[derive(Debug)]
pub struct NoMemory;

/// Work that has begun comes before work that has not, since finishing it frees memory.
fn queue_of(demand: &Demand) -> usize {
    match demand {
        Demand::Growth { .. } => 0,
        _ if demand.is_small() => 1,
        Demand::Passing { .. } => 2,
        Demand::Held { .. } => 3,
    }
}

impl Memory {
    pub fn for_config(config: &Config) -> Self {
        Self::new(config.limits.memory.as_u64(), config.calls.queue_timeout)
    }

    fn new(limit: u64, patience: Duration) -> Self {
        let ledger = Ledger::new(usize::try_from(limit).unwrap_or(usize::MAX));
        Self(Arc::new(Budget { state: Mutex::new(State { ledger, queues: Default::default(), last_id: 0 }), patience }))
    }

    /// With a `caller`, large requests of that one caller cannot take the whole share.
    pub async fn hold(&self, bytes: usize, caller: Option<&Arc<str>>) -> Result<Reservation, NoMemory> {
        self.wait_patiently(Demand::Held { bytes, caller: caller.cloned() }).await
    }

    /// Holds the bytes if they fit at once.
    pub fn try_hold(&self, bytes: usize) -> Option<Reservation> {
        self.grant_at_once(&mut self.state(), &Demand::Held { bytes, caller: None })
    }

    /// Replaces a reservation with a held one. If that fails, it is left as it was.
    pub async fn hold_instead(&self, reservation: &mut Reservation, bytes: usize) -> Result<(), NoMemory> {
        *reservation = if bytes < NEGLIGIBLE_BYTES { Reservation::default() } else { self.hold(bytes, None).await? };
        Ok(())
    }

    /// Counts a result that the cache has, or that the calls which waited for it share.
    pub fn charge_cache(&self, cached: usize) -> Reservation {
        self.reservation(self.state().ledger.add(Amounts { cached, ..Amounts::default() }, None))
    }

    pub fn has_room_to_cache(&self) -> bool {
        let ledger = &self.state().ledger;
        // An entry that has been evicted is freed a little later.
        ledger.used.cached <= ledger.max_cached() / 4 * 5
    }

    pub fn max_cached(&self) -> usize {
        self.state().ledger.max_cached()
    }

    /// Reserves memory for passing work.
    pub async fn reserve(&self, bytes: usize) -> Result<Reservation, NoMemory> {
        if bytes < NEGLIGIBLE_BYTES {
            return Ok(Reservation::default());
        }
        self.wait_patiently(Demand::Passing { bytes }).await
    }

    /// Adds passing bytes to a reservation, however long that takes. Its owner must wait for no other reservation.
    pub async fn grow(&self, reservation: &mut Reservation, bytes: usize) {
        if bytes < NEGLIGIBLE_BYTES {
            return;
        }
        reservation.memory.get_or_insert_with(|| self.clone());
        let id = *reservation.grant.id.get_or_insert_with(|| {
            let mut state = self.state();
            state.last_id += 1;
            state.last_id
        });
        let more = self.wait(Demand::Growth { bytes, total: reservation.bytes() + bytes, id }).await;
        reservation.absorb(more);
    }

    /// Counts bytes that exist already. They may overdraw the budget, and then hold back other work.
    pub fn charge(&self, bytes: usize) -> Reservation {
        if bytes < NEGLIGIBLE_BYTES {
            return Reservation::default();
        }
        self.reservation(self.state().ledger.add(Amounts { passing: bytes, ..Amounts::default() }, None))
    }

    /// Returns once some work is waiting for memory.
    pub async fn wanted(&self) {
        while self.waiting() == 0 {
            sleep(Duration::from_millis(100)).await;
        }
    }

    pub fn used(&self) -> usize {
        self.state().ledger.used.total()
    }

    pub fn waiting(&self) -> usize {
        self.state().queues.iter().map(VecDeque::len).sum()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap()
    }

    fn reservation(&self, grant: Grant) -> Reservation {
        Reservation { memory: Some(self.clone()), grant }
    }

    /// A demand does not overtake those that wait in its queue, or a large one might never be granted.
    fn grant_at_once(&self, state: &mut State, demand: &Demand) -> Option<Reservation> {
        let is_next = state.queues[queue_of(demand)].is_empty() || state.ledger.has_overdraft(demand);
        let grant = if is_next { state.ledger.grant(demand).ok() } else { state.ledger.grant_small(demand) };
        grant.map(|grant| self.reservation(grant))
    }

    async fn wait_patiently(&self, demand: Demand) -> Result<Reservation, NoMemory> {
        let at_once = self.grant_at_once(&mut self.state(), &demand);
        match at_once {
            Some(reservation) => Ok(reservation),
            None => Box::pin(timeout(self.0.patience, self.wait(demand))).await.map_err(|_| NoMemory),
        }
    }

    async fn wait(&self, demand: Demand) -> Reservation {
        /// A waiter that gives up may have kept others waiting behind it.
        struct ServeOnDrop<'a>(&'a Memory);

        impl Drop for ServeOnDrop<'_> {
            fn drop(&mut self) {
                self.0.serve_queues(self.0.state());
            }
        }

        let _serve;
        let granted = {
            let mut state = self.state();
            if let Some(reservation) = self.grant_at_once(&mut state, &demand) {
                return reservation;
            }
            let (granted, receiver) = oneshot::channel();
            state.queues[queue_of(&demand)].push_back(Waiter { demand, granted });
            // Those before it in the queue may be waiting only for their own callers' shares.
            self.serve_queues(state);
            _serve = ServeOnDrop(self);
            receiver
        };
        granted.await.expect("a waiter leaves its queue only with a grant")
    }

    fn serve_queues(&self, mut state: MutexGuard<State>) {
        let (State { ledger, queues, .. }, mut served) = (&mut *state, Vec::new());
        for queue in queues {
            let mut position = 0;
            while let Some(Waiter { demand, granted }) = queue.get(position) {
                match if granted.is_closed() { Ok(Grant::default()) } else { ledger.grant(demand) } {
                    Ok(grant) => served.extend(queue.remove(position).map(|waiter| (waiter.granted, grant))),
                    Err(Shortage::CallersShare) => position += 1,
                    Err(Shortage::Budget) => break,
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

    /// Takes over the bytes of another reservation. If either counts against a caller's share, the other must not be a
    /// held one.
    pub fn absorb(&mut self, mut other: Self) {
        self.memory = self.memory.take().or(other.memory.clone());
        self.grant.amounts =
            self.grant.amounts.combine(std::mem::take(&mut other.grant.amounts), usize::saturating_add);
    }

    /// Gives back what it has beyond `bytes`.
    pub fn shrink_to(&mut self, bytes: usize) {
        let (mut excess, amounts) = (self.bytes().saturating_sub(bytes), self.grant.amounts);
        let [passing, held] = [amounts.passing, amounts.held].map(|has| {
            let freed = has.min(excess);
            excess -= freed;
            freed
        });
        if passing + held > 0 {
            let freed = Amounts { passing, held, ..Amounts::default() };
            self.grant.amounts = amounts.combine(freed, usize::saturating_sub);
            drop(Self {
                memory: self.memory.clone(),
                grant: Grant { amounts: freed, caller: self.grant.caller.clone(), id: None },
            });
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let Some(memory) = self.memory.as_ref().filter(|_| self.bytes() > 0 || self.grant.id.is_some()) else { return };
        let mut state = memory.state();
        state.ledger.release(&self.grant);
        memory.serve_queues(state);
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
