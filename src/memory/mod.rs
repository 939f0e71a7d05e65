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
//!
//! For each way, one holder at a time may go past the usual bound, so that something can always finish: one root call
//! has the *spare* share for its steps, one piece of passing work is *oversized*, and one result has the *overdraft*.

mod budget;
mod intake;
mod ledger;
pub mod release;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use budget::Budget;
pub use budget::Reservation;
pub use intake::{Deadline, Intake};
use ledger::{Amounts, Demand, Owner};
use tokio::time::{Instant, sleep, timeout};

use crate::config::Config;

/// What a call holds whatever its size: its task, its record, and a short result.
pub const CALL_BYTES: usize = 12 * 1024;
/// Less than this is not reserved, because `CALL_BYTES` covers it.
pub const NEGLIGIBLE_BYTES: usize = 4 * 1024;
/// Arguments are held as they were sent, as they are normalized, and on their way to the skill.
pub const ARGUMENT_COPIES: usize = 3;
/// What a connection usually takes. It takes twice as much while its buffer is full.
const CONNECTION_BYTES: usize = 20 * 1024;
/// A call that waits past its patience checks no more often than this whether it still may.
const MIN_WAIT: Duration = Duration::from_millis(100);

/// A handle to the budget, which knows for whom it reserves. It is cheap to clone.
#[derive(Clone)]
pub struct Memory {
    budget: Arc<Budget>,
    owner: Owner,
    /// How long work that can be refused waits.
    patience: Duration,
    /// Until when a pipeline or a child waits instead, since a refusal may leave it half done.
    deadline: Option<Instant>,
}

/// The memory did not become free in time.
#[derive(Debug)]
pub struct NoMemory;

impl Memory {
    pub fn for_config(config: &Config) -> Self {
        Self::new(config.limits.memory.as_u64(), config.calls.queue_timeout)
    }

    fn new(limit: u64, patience: Duration) -> Self {
        let budget = Budget::new(usize::try_from(limit).unwrap_or(usize::MAX));
        Self { budget, owner: Owner::default(), patience, deadline: None }
    }

    /// A handle for one caller's requests, which cannot take the whole of any share.
    pub fn for_caller(&self, caller: &Arc<str>) -> Self {
        Self { owner: Owner { caller: Some(caller.clone()), ..Owner::default() }, ..self.clone() }
    }

    /// A handle for the call `root` and those below it. They hold memory already, so they go before new requests.
    pub fn for_call(mut self, root: Arc<str>, deadline: Option<Instant>) -> Self {
        (self.owner.root, self.deadline) = (Some(root), deadline);
        self
    }

    /// A handle for one attempt of the same call.
    pub fn for_attempt(&self, is_possible_write: bool, deadline: Option<Instant>) -> Self {
        let mut memory = self.clone();
        (memory.owner.is_possible_write, memory.deadline) = (is_possible_write, deadline.or(self.deadline));
        memory
    }

    /// A handle for what the calls of any caller share, such as a worker's connection.
    pub fn for_any_caller(&self, is_possible_write: bool) -> Self {
        let owner = Owner { is_possible_write, ..Owner::default() };
        Self { owner, deadline: None, ..self.clone() }
    }

    pub async fn hold(&self, bytes: usize) -> Result<Reservation, NoMemory> {
        self.wait_patiently(Demand::Held { bytes }, self.deadline).await
    }

    /// Holds the bytes if they fit at once.
    pub fn try_hold(&self, bytes: usize) -> Option<Reservation> {
        if bytes < NEGLIGIBLE_BYTES {
            return Some(Reservation::default());
        }
        self.budget.grant_at_once(Demand::Held { bytes }, &self.owner)
    }

    /// Holds bytes that exist already, if their share allows it. Waiting for room would not make them any fewer.
    pub fn hold_existing(&self, bytes: usize) -> Result<Reservation, NoMemory> {
        if let Some(reservation) = self.try_hold(bytes) {
            return Ok(reservation);
        }
        let grant = self.budget.state().ledger.grant_existing(bytes, &self.owner).ok_or(NoMemory)?;
        Ok(self.budget.reservation(grant))
    }

    /// Replaces a reservation with a held one. If that fails, it is left as it was.
    ///
    /// Other work may need the passing bytes that it keeps meanwhile, so with any of those it waits only briefly. Where
    /// a refusal would do harm, drop the bytes, `hold`, and then make them again.
    pub async fn hold_instead(&self, reservation: &mut Reservation, bytes: usize) -> Result<(), NoMemory> {
        let keeps_passing = reservation.grant.amounts.passing > 0;
        *reservation = match self.try_hold(bytes) {
            Some(held) => held,
            None if keeps_passing && self.budget.state().ledger.is_far_overdrawn() => return Err(NoMemory),
            None => self.wait_patiently(Demand::Held { bytes }, self.deadline.filter(|_| !keeps_passing)).await?,
        };
        Ok(())
    }

    /// Holds bytes for a request whose key has not been checked. Those have a share of their own, and never wait.
    pub fn hold_keyless(&self, bytes: usize) -> Result<Reservation, NoMemory> {
        if bytes < NEGLIGIBLE_BYTES {
            return Ok(Reservation::default());
        }
        let grant = self.budget.state().ledger.grant_keyless(bytes).ok_or(NoMemory)?;
        Ok(self.budget.reservation(grant))
    }

    pub fn charge_connection(&self) -> Reservation {
        let grant = self.budget.state().ledger.add_connection(CONNECTION_BYTES);
        self.budget.reservation(grant)
    }

    /// Counts a result that the cache has, or that the calls which waited for it share.
    pub fn charge_cache(&self, cached: usize) -> Reservation {
        self.add(Amounts { cached, ..Amounts::default() })
    }

    pub fn has_room_to_cache(&self) -> bool {
        let ledger = &self.budget.state().ledger;
        // An entry that has been evicted is freed a little later.
        ledger.used.cached <= ledger.max_cached() / 4 * 5
    }

    pub fn max_cached(&self) -> usize {
        self.budget.state().ledger.max_cached()
    }

    /// Reserves memory for passing work.
    pub async fn reserve(&self, bytes: usize) -> Result<Reservation, NoMemory> {
        if bytes < NEGLIGIBLE_BYTES {
            return Ok(Reservation::default());
        }
        self.wait_patiently(Demand::Passing { bytes }, self.deadline).await
    }

    /// Reserves the bytes if the budget has room for them at once.
    pub fn try_reserve(&self, bytes: usize) -> Option<Reservation> {
        let has_room = self.budget.state().ledger.has_room(bytes);
        has_room.then(|| self.budget.grant_at_once(Demand::Passing { bytes }, &self.owner))?
    }

    /// Adds passing bytes to a reservation, however long that takes. Its owner must wait for no other reservation.
    pub async fn grow(&self, reservation: &mut Reservation, bytes: usize) {
        if bytes < NEGLIGIBLE_BYTES {
            return;
        }
        reservation.budget.get_or_insert_with(|| self.budget.clone());
        let id = *reservation.grant.id.get_or_insert_with(|| self.budget.state().new_id());
        let demand = Demand::Growth { bytes, total: reservation.bytes() + bytes, id };
        reservation.absorb(self.budget.wait(demand, &self.owner).await);
    }

    /// Counts bytes that exist already. They may overdraw the budget, and then hold back other work.
    pub fn charge(&self, passing: usize) -> Reservation {
        if passing < NEGLIGIBLE_BYTES {
            return Reservation::default();
        }
        self.add(Amounts { passing, ..Amounts::default() })
    }

    /// Returns once some work is waiting for memory.
    pub async fn wanted(&self) {
        while self.waiting() == 0 {
            sleep(Duration::from_millis(100)).await;
        }
    }

    /// Returns once some work is waiting for room that any passing bytes would make.
    pub async fn room_wanted(&self) {
        while !self.budget.state().lacks_room() {
            sleep(Duration::from_millis(100)).await;
        }
    }

    /// Returns when the cache should be emptied, for work that has no room beside it.
    pub async fn cache_wanted(&self) {
        self.budget.cache_wanted.notified().await;
    }

    pub fn used(&self) -> usize {
        self.budget.state().ledger.used.total()
    }

    pub fn waiting(&self) -> usize {
        self.budget.state().waiting()
    }

    fn add(&self, amounts: Amounts) -> Reservation {
        let grant = self.budget.state().ledger.add(amounts, None);
        self.budget.reservation(grant)
    }

    /// With a `deadline`, it waits until then for as long as what it waits for is not its own.
    async fn wait_patiently(&self, demand: Demand, deadline: Option<Instant>) -> Result<Reservation, NoMemory> {
        if let Some(reservation) = self.budget.grant_at_once(demand, &self.owner) {
            return Ok(reservation);
        }
        let mut granted = Box::pin(self.budget.wait(demand, &self.owner));
        let mut wait = self.patience;
        loop {
            if let Ok(reservation) = Box::pin(timeout(wait, &mut granted)).await {
                return Ok(reservation);
            }
            let may_wait_on = !self.budget.state().ledger.has_used_up_spare(demand, &self.owner);
            let left = deadline.and_then(|deadline| deadline.checked_duration_since(Instant::now()));
            wait = left.filter(|left| may_wait_on && !left.is_zero()).ok_or(NoMemory)?.min(self.patience.max(MIN_WAIT));
        }
    }
}
