//! The arithmetic of the memory budget: how much is in use for what, and whether more fits.

use std::{collections::HashMap, sync::Arc};

/// A reservation of up to this size is *small*. It may use the part of the budget that large ones cannot.
pub const SMALL_BYTES: usize = 256 * 1024;
/// About the most that passing work takes under the default limits, which is the tree of a million nested objects.
const LARGEST_WORK_BYTES: usize = 224 << 20;

/// Bytes, by the part of the budget that they count against.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Amounts {
    pub small: usize,
    pub held: usize,
    /// What one call and its children hold beyond the share for held bytes.
    pub spare: usize,
    /// What requests take before their keys have been checked.
    pub keyless: usize,
    pub connections: usize,
    pub cached: usize,
    pub passing: usize,
}

/// What a reservation has been granted.
#[derive(Debug, Default)]
pub struct Grant {
    pub amounts: Amounts,
    /// The part of `amounts` that counts against a caller's shares.
    pub of_caller: Option<(Arc<str>, Amounts)>,
    /// Names the reservation, from when it first asks to grow.
    pub id: Option<u64>,
    /// Whether it is the one piece of passing work that runs although the budget has no room for it.
    pub is_oversized: bool,
}

/// For whom memory is wanted.
#[derive(Debug, Clone, Default)]
pub struct Owner {
    pub caller: Option<Arc<str>>,
    /// The id of the root call, once there is one.
    pub root: Option<Arc<str>>,
    pub is_possible_write: bool,
}

#[derive(Debug, Clone, Copy)]
pub enum Demand {
    Held {
        bytes: usize,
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
    /// What the demand lacks is a share that others may have, so they need not wait behind it.
    OwnShare,
    /// Work that must run has no room beside the cache, which is to be emptied for it.
    Cache,
}

pub struct Ledger {
    limit: usize,
    pub used: Amounts,
    used_by_caller: HashMap<Arc<str>, Amounts>,
    /// The one reservation that may grow although the budget is used up. Without it, results that have each arrived by
    /// half would wait for each other for good.
    overdraft: Option<u64>,
    /// The root call that has the spare share, while any of that is in use. Without that share, pipelines that have
    /// each begun would wait for each other to make room for their steps.
    spare_user: Option<Arc<str>>,
    has_oversized: bool,
}

impl Amounts {
    pub fn total(self) -> usize {
        self.small + self.large()
    }

    fn large(self) -> usize {
        self.held + self.spare + self.keyless + self.connections + self.cached + self.passing
    }

    pub fn combine(self, other: Self, operation: fn(usize, usize) -> usize) -> Self {
        Self {
            small: operation(self.small, other.small),
            held: operation(self.held, other.held),
            spare: operation(self.spare, other.spare),
            keyless: operation(self.keyless, other.keyless),
            connections: operation(self.connections, other.connections),
            cached: operation(self.cached, other.cached),
            passing: operation(self.passing, other.passing),
        }
    }
}

impl Grant {
    /// Takes over another grant, except for what counts against the shares of a different caller.
    pub fn absorb(&mut self, other: &mut Self) {
        self.amounts = self.amounts.combine(std::mem::take(&mut other.amounts), usize::saturating_add);
        self.is_oversized |= std::mem::take(&mut other.is_oversized);
        match (&mut self.of_caller, &other.of_caller) {
            (Some((own, _)), Some((caller, _))) if own != caller => return,
            (Some((_, own)), Some((_, added))) => *own = own.combine(*added, usize::saturating_add),
            (own, added) => *own = own.take().or(added.clone()),
        }
        other.of_caller = None;
    }

    /// Splits off what it has beyond `bytes`. Oversized work is over by then, and only its product is kept.
    pub fn split_beyond(&mut self, bytes: usize) -> Self {
        let Amounts { small, held, spare, passing, .. } = self.amounts;
        let mut excess = self.amounts.total().saturating_sub(bytes);
        let [passing, spare, held, small] = [passing, spare, held, small].map(|has| {
            let freed = has.min(excess);
            excess -= freed;
            freed
        });
        let amounts = Amounts { small, held, spare, passing, ..Amounts::default() };
        self.amounts = self.amounts.combine(amounts, usize::saturating_sub);
        let of_caller = self.of_caller.as_mut().map(|(caller, own)| {
            let freed = own.combine(self.amounts, usize::saturating_sub);
            *own = own.combine(freed, usize::saturating_sub);
            (caller.clone(), freed)
        });
        Self { amounts, of_caller, id: None, is_oversized: std::mem::take(&mut self.is_oversized) }
    }
}

impl Demand {
    pub fn bytes(self) -> usize {
        let (Self::Held { bytes } | Self::Passing { bytes } | Self::Growth { bytes, .. }) = self;
        bytes
    }

    pub fn is_small(self) -> bool {
        let (Self::Held { bytes } | Self::Passing { bytes } | Self::Growth { total: bytes, .. }) = self;
        bytes <= SMALL_BYTES
    }
}

/// What one caller may have of a share.
fn for_one_caller(share: usize) -> usize {
    share / 4 * 3
}

impl Ledger {
    pub fn new(limit: usize) -> Self {
        Self {
            limit,
            used: Amounts::default(),
            used_by_caller: HashMap::new(),
            overdraft: None,
            spare_user: None,
            has_oversized: false,
        }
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

    fn max_spare(&self) -> usize {
        for_one_caller(self.max_held())
    }

    fn max_keyless(&self) -> usize {
        self.limit / 16
    }

    pub fn has_room(&self, bytes: usize) -> bool {
        self.used.large().saturating_add(bytes) <= self.limit - self.max_small()
    }

    /// Up to here, work that must be able to run is granted although the budget has no room for it.
    fn ceiling(&self) -> usize {
        self.limit.max(LARGEST_WORK_BYTES / 2 * 3)
    }

    /// Past the ceiling, such work runs once nothing is left that waiting could free.
    fn check_room_beyond(&self, bytes: usize) -> Result<(), Shortage> {
        let next_to_nothing = self.limit / 32;
        if self.used.large() + bytes <= self.ceiling() {
            Ok(())
        } else if self.used.passing > next_to_nothing {
            Err(Shortage::Budget)
        } else if self.used.cached > next_to_nothing {
            Err(Shortage::Cache)
        } else {
            Ok(())
        }
    }

    /// Whether so much has been charged beyond the ceiling that no more of it may be kept waiting.
    pub fn is_far_overdrawn(&self) -> bool {
        self.used.large() > self.ceiling() / 4 * 5
    }

    fn used_by(&self, owner: &Owner) -> Amounts {
        owner.caller.as_ref().and_then(|caller| self.used_by_caller.get(caller)).copied().unwrap_or_default()
    }

    pub fn grant_keyless(&mut self, bytes: usize) -> Option<Grant> {
        (self.used.keyless + bytes <= self.max_keyless())
            .then(|| self.add(Amounts { keyless: bytes, ..Amounts::default() }, None))
    }

    /// Connections are never refused, so they count only up to a share that leaves room for any one body.
    pub fn add_connection(&mut self, bytes: usize) -> Grant {
        let connections = bytes.min(self.limit / 4 - self.used.connections);
        self.add(Amounts { connections, ..Amounts::default() }, None)
    }

    /// Grants a small demand from the part that is kept for such, if that has room.
    pub fn grant_small(&mut self, demand: Demand, owner: &Owner) -> Option<Grant> {
        let bytes = demand.bytes();
        let fits = demand.is_small()
            && self.used.small + bytes <= self.max_small()
            && self.used_by(owner).small + bytes <= for_one_caller(self.max_small());
        fits.then(|| self.add(Amounts { small: bytes, ..Amounts::default() }, owner.caller.as_ref()))
    }

    pub fn grant(&mut self, demand: Demand, owner: &Owner) -> Result<Grant, Shortage> {
        if let Some(grant) = self.grant_small(demand, owner) {
            return Ok(grant);
        }
        let passing = match demand {
            Demand::Held { bytes } => return self.grant_held(bytes, owner),
            Demand::Passing { bytes } | Demand::Growth { bytes, .. } if self.has_room(bytes) => bytes,
            Demand::Passing { bytes: passing } if !self.has_oversized && !demand.is_small() => {
                self.check_room_beyond(passing)?;
                self.has_oversized = true;
                return Ok(Grant { is_oversized: true, ..self.add(Amounts { passing, ..Amounts::default() }, None) });
            }
            Demand::Growth { bytes, id, .. } if *self.overdraft.get_or_insert(id) == id => bytes,
            // Another caller's small work may still fit in the part that is kept for such.
            _ if demand.is_small() => return Err(Shortage::OwnShare),
            _ => return Err(Shortage::Budget),
        };
        Ok(self.add(Amounts { passing, ..Amounts::default() }, None))
    }

    /// Holds bytes within their shares, whether the budget has room or not.
    pub fn grant_existing(&mut self, bytes: usize, owner: &Owner) -> Option<Grant> {
        let held = bytes.min(for_one_caller(self.max_held()));
        let fits = self.used_by(owner).held + held <= for_one_caller(self.max_held())
            && self.used.held + held <= self.max_held();
        fits.then(|| self.add(Amounts { held, ..Amounts::default() }, owner.caller.as_ref()))
    }

    fn grant_held(&mut self, wanted: usize, owner: &Owner) -> Result<Grant, Shortage> {
        // A request that is larger than a whole share takes that share, so that it can run at all.
        let bytes = wanted.min(for_one_caller(self.max_held()));
        let is_in_own_share = self.used_by(owner).held + bytes <= for_one_caller(self.max_held());
        if let Some(grant) = self.has_room(bytes).then(|| self.grant_existing(bytes, owner)).flatten() {
            return Ok(grant);
        } else if owner.root.is_none() {
            return Err(if is_in_own_share && wanted > SMALL_BYTES { Shortage::Budget } else { Shortage::OwnShare });
        }
        if self.is_spare_with_another(owner) || self.used.spare + bytes > self.max_spare() {
            return Err(Shortage::OwnShare);
        }
        self.check_room_beyond(bytes)?;
        self.spare_user = owner.root.clone();
        Ok(self.add(Amounts { spare: bytes, ..Amounts::default() }, None))
    }

    /// Whether the demand's own root has used up the spare share, so that it can only be waiting for itself.
    pub fn has_used_up_spare(&self, demand: Demand, owner: &Owner) -> bool {
        let Demand::Held { bytes } = demand else { return false };
        !self.is_spare_with_another(owner) && self.used.spare + bytes.min(self.max_spare()) > self.max_spare()
    }

    fn is_spare_with_another(&self, owner: &Owner) -> bool {
        self.used.spare > 0 && self.spare_user != owner.root
    }

    pub fn has_overdraft(&self, id: Option<u64>) -> bool {
        id.is_some() && self.overdraft == id
    }

    /// Counts bytes that are in use already, whether they fit or not.
    pub fn add(&mut self, amounts: Amounts, caller: Option<&Arc<str>>) -> Grant {
        self.used = self.used.combine(amounts, usize::saturating_add);
        if let Some(caller) = caller {
            let own = self.used_by_caller.entry(caller.clone()).or_default();
            *own = own.combine(amounts, usize::saturating_add);
        }
        Grant { amounts, of_caller: caller.map(|caller| (caller.clone(), amounts)), ..Grant::default() }
    }

    pub fn release(&mut self, grant: &Grant) {
        self.used = self.used.combine(grant.amounts, usize::saturating_sub);
        if let Some((caller, amounts)) = &grant.of_caller
            && let Some(own) = self.used_by_caller.get_mut(caller)
        {
            *own = own.combine(*amounts, usize::saturating_sub);
            if own.total() == 0 {
                self.used_by_caller.remove(caller);
            }
        }
        self.has_oversized &= !grant.is_oversized;
        if self.overdraft == grant.id || self.has_room(0) {
            self.overdraft = None;
        }
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.used.total() == 0 && self.used_by_caller.is_empty() && !self.has_oversized
    }
}
