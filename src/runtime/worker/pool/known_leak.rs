//! What a pool has learned of its skill's leak, so that a shared worker gets no more calls at once than fit in it.

use std::time::Instant;

use crate::runtime::backoff::FORGET_AFTER;
use crate::runtime::worker::usage::Fitness;

/// How many calls fit in a new worker, and when a worker last showed that this is fewer than `calls_per_worker`.
#[derive(Default)]
pub struct KnownLeak(Option<(usize, Instant)>);

impl KnownLeak {
    /// The lowest estimate is kept, because a worker that is still warming up takes most of a leak for its needs.
    pub fn learn(&mut self, fitness: Fitness, calls_per_worker: usize, now: Instant) {
        if let Some(calls) = fitness.safe_calls_when_new.filter(|calls| (*calls).max(1) < calls_per_worker) {
            self.0 = Some((self.safe_calls_when_new(now).map_or(calls, |known| known.min(calls)), now));
        }
    }

    /// It is `None` unless a leak has been seen lately.
    pub fn safe_calls_when_new(&self, now: Instant) -> Option<usize> {
        self.0.filter(|(_, seen_at)| now.saturating_duration_since(*seen_at) <= FORGET_AFTER).map(|(calls, _)| calls)
    }

    /// How many calls at once a worker with this fitness may have. Only a skill that is known to leak is held to the
    /// worst case, which would keep the others from filling their workers with long calls.
    pub fn safe_calls(&self, fitness: Fitness, now: Instant) -> usize {
        if self.safe_calls_when_new(now).is_some() { fitness.safe_calls_at_worst } else { fitness.safe_calls }
    }
}
