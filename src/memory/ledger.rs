//! The arithmetic of the memory budget: how much is in use for what, and whether more fits.

use std::{collections::HashMap, sync::Arc};

/// A reservation of up to this size is *small*. It may use the part of the budget that large ones cannot.
pub const SMALL_BYTES: usize = 256 * 1024;

/// Bytes, by the part of the budget that they count against.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Amounts {
    pub small: usize,
    pub held: usize,
    pub cached: usize,
    pub passing: usize,
}

/// What a reservation has been granted.
#[derive(Debug, Default)]
pub struct Grant {
    pub amounts: Amounts,
    /// The caller whose share `amounts.held` counts against.
    pub caller: Option<Arc<str>>,
    /// Names the reservation, from when it first asks to grow.
    pub id: Option<u64>,
}

#[derive(Debug, Clone)]
pub enum Demand {
    Held {
        bytes: usize,
        caller: Option<Arc<str>>,
    },
    Passing {
        bytes: usize,
    },
    /// `total` is what the reservation `id` will have with these bytes.
    Growth {
        bytes: usize,
        total: usize,
        id: u64,
    },
}

/// Why a demand cannot be granted now.
#[derive(Debug, PartialEq)]
pub enum Shortage {
    Budget,
    /// Only the demand's own caller has used up its share, so other callers need not wait behind it.
    CallersShare,
}

pub struct Ledger {
    limit: usize,
    pub used: Amounts,
    held_by_caller: HashMap<Arc<str>, usize>,
    /// The one reservation that may grow although the budget is used up. Without it, results that have each arrived by
    /// half would wait for each other for good.
    overdraft: Option<u64>,
}

impl Amounts {
    pub fn total(self) -> usize {
        self.small + self.held + self.cached + self.passing
    }

    pub fn combine(self, other: Self, operation: fn(usize, usize) -> usize) -> Self {
        Self {
            small: operation(self.small, other.small),
            held: operation(self.held, other.held),
            cached: operation(self.cached, other.cached),
            passing: operation(self.passing, other.passing),
        }
    }
}

impl Demand {
    pub fn is_small(&self) -> bool {
        let (Self::Held { bytes, .. } | Self::Passing { bytes } | Self::Growth { total: bytes, .. }) = *self;
        bytes <= SMALL_BYTES
    }
}

impl Ledger {
    pub fn new(limit: usize) -> Self {
        Self { limit, used: Amounts::default(), held_by_caller: HashMap::new(), overdraft: None }
    }

    pub fn max_cached(&self) -> usize {
        self.limit / 5
    }

    fn max_small(&self) -> usize {
        self.limit / 8
    }

    fn max_held(&self) -> usize {
        self.limit / 5 * 2
    }

    fn max_held_by_caller(&self) -> usize {
        self.max_held() / 4 * 3
    }

    fn has_room(&self, bytes: usize) -> bool {
        (self.used.total() - self.used.small).saturating_add(bytes) <= self.limit - self.max_small()
    }

    /// Grants a small demand from the part that is kept for such, if that has room.
    pub fn grant_small(&mut self, demand: &Demand) -> Option<Grant> {
        let (Demand::Held { bytes, .. } | Demand::Passing { bytes } | Demand::Growth { bytes, .. }) = *demand;
        (demand.is_small() && self.used.small + bytes <= self.max_small())
            .then(|| self.add(Amounts { small: bytes, ..Amounts::default() }, None))
    }

    pub fn grant(&mut self, demand: &Demand) -> Result<Grant, Shortage> {
        if let Some(grant) = self.grant_small(demand) {
            return Ok(grant);
        }
        let mut amounts = Amounts::default();
        match *demand {
            Demand::Held { bytes, ref caller } => {
                // A request that is larger than a whole share takes that share, so that it can run at all.
                amounts.held = bytes.min(self.max_held_by_caller());
                let caller = caller.clone().filter(|_| !demand.is_small());
                let own = caller.as_ref().and_then(|caller| self.held_by_caller.get(caller)).map_or(0, |own| *own);
                if own + amounts.held > self.max_held_by_caller() {
                    return Err(Shortage::CallersShare);
                } else if self.used.held + amounts.held <= self.max_held() && self.has_room(amounts.held) {
                    return Ok(self.add(amounts, caller));
                }
                return Err(Shortage::Budget);
            }
            // Work that is larger than the room that is left runs once nearly nothing else is passing.
            Demand::Passing { bytes } if self.has_room(bytes) || self.used.passing <= self.limit / 32 => {
                amounts.passing = bytes;
            }
            Demand::Growth { bytes, id, .. } if self.has_room(bytes) || *self.overdraft.get_or_insert(id) == id => {
                amounts.passing = bytes;
            }
            _ => return Err(Shortage::Budget),
        }
        Ok(self.add(amounts, None))
    }

    pub fn has_overdraft(&self, demand: &Demand) -> bool {
        matches!(demand, Demand::Growth { id, .. } if self.overdraft == Some(*id))
    }

    /// Counts bytes that are in use already, whether they fit or not.
    pub fn add(&mut self, amounts: Amounts, caller: Option<Arc<str>>) -> Grant {
        self.used = self.used.combine(amounts, usize::saturating_add);
        if let Some(caller) = &caller {
            *self.held_by_caller.entry(caller.clone()).or_default() += amounts.held;
        }
        Grant { amounts, caller, id: None }
    }

    pub fn release(&mut self, grant: &Grant) {
        self.used = self.used.combine(grant.amounts, usize::saturating_sub);
        if let Some(caller) = &grant.caller
            && let Some(own) = self.held_by_caller.get_mut(caller)
        {
            *own -= grant.amounts.held;
            if *own == 0 {
                self.held_by_caller.remove(caller);
            }
        }
        if self.overdraft == grant.id || self.has_room(0) {
            self.overdraft = None;
        }
    }
}
