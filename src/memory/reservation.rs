//! Bytes of the budget that travel with what they were reserved for.

use std::sync::Arc;

use super::{Budget, ledger::Grant};

/// Bytes of the budget, which dropping this gives back.
#[derive(Default)]
pub struct Reservation {
    pub(super) budget: Option<Arc<Budget>>,
    pub(super) grant: Grant,
}

impl Reservation {
    pub fn bytes(&self) -> usize {
        self.grant.amounts.total()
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
