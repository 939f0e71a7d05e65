//! How much of one resource a worker holds, how quickly that grows, and how much it may hold.

use std::fmt;

use bytesize::ByteSize;

/// Calls are let in for only this share of the room, since what they will add is an estimate.
const PLANNED_SHARE: f64 = 0.75;
/// A worker has grown notably once it has used up one part in this many of the room that it started with.
const NOTABLE_GROWTH_DIVISOR: u64 = 8;

#[derive(Clone, Copy)]
pub enum Resource {
    Memory,
    Threads,
    Descriptors,
    TemporaryBytes,
    TemporaryFiles,
}

impl Resource {
    pub fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Threads => "threads",
            Self::Descriptors => "open files",
            Self::TemporaryBytes => "temporary space",
            Self::TemporaryFiles => "temporary files",
        }
    }
}

pub struct Gauge {
    pub resource: Resource,
    /// The amount past which the system refuses the worker more, if there is one.
    pub limit: Option<u64>,
    /// The room above `baseline` that the worker is taken to have, where `limit` leaves it more.
    budget: u64,
    at_start: u64,
    /// `at_start`, and all that the worker has gained during its warm-ups.
    baseline: u64,
    used: u64,
    /// Only a rise above this counts as growth, so that what calls take and give back is counted once.
    highest: u64,
    /// The growth so far, in which older calls weigh less.
    recent_growth: f64,
}

impl Gauge {
    pub fn new(resource: Resource, used: u64, budget: u64, limit: Option<u64>) -> Self {
        Self { resource, limit, budget, at_start: used, baseline: used, used, highest: used, recent_growth: 0.0 }
    }

    pub fn record(&mut self, used: u64, is_warm_up: bool) {
        let growth = used.saturating_sub(self.highest);
        self.used = used;
        self.highest += growth;
        self.recent_growth += growth as f64;
        if is_warm_up {
            self.baseline += growth;
        }
    }

    /// Keeps this share of the recent growth.
    pub fn fade(&mut self, kept: f64) {
        self.recent_growth *= kept;
    }

    /// Whether more than half of the room is gone. Until then, a call that adds no more than an earlier one still fits.
    pub fn is_past_ceiling(&self) -> bool {
        self.used.saturating_sub(self.baseline) > self.room_above(self.baseline) / 2
    }

    /// Whether a new worker would have notably more room than this one.
    pub fn has_grown_notably(&self) -> bool {
        self.used.saturating_sub(self.at_start) > self.room_above(self.at_start) / NOTABLE_GROWTH_DIVISOR
    }

    /// How many more calls fit below the limit, if each adds as much as the `recent_calls` did.
    pub fn safe_calls(&self, recent_calls: f64) -> Option<usize> {
        self.calls_that_fit(self.used, self.recent_growth / recent_calls)
    }

    /// The same, if each adds as much as all `calls` of the worker did. Growth that is seen before its calls end fades
    /// sooner than they do, so the recent figure can be too low just after a burst.
    pub fn safe_calls_over_life(&self, calls: u64) -> Option<usize> {
        self.calls_that_fit(self.used, (self.highest - self.at_start) as f64 / calls as f64)
    }

    /// The same for a new worker. Growth in a warm-up may happen only once, so it counts only if the worker wore out.
    pub fn safe_calls_when_new(&self, recent_calls: f64, is_worn_out: bool) -> Option<usize> {
        let leaked = self.highest - if is_worn_out { self.at_start } else { self.baseline };
        self.calls_that_fit(self.at_start, (self.recent_growth / recent_calls).min(leaked as f64))
    }

    fn calls_that_fit(&self, used: u64, growth_per_call: f64) -> Option<usize> {
        let room = self.limit?.saturating_sub(used) as f64;
        (growth_per_call > 0.0).then(|| (room * PLANNED_SHARE / growth_per_call) as usize)
    }

    fn room_above(&self, used: u64) -> u64 {
        self.limit.map_or(self.budget, |limit| limit.saturating_sub(used).min(self.budget))
    }
}

impl fmt::Display for Gauge {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let [used, baseline] = [self.used, self.baseline].map(|amount| match self.resource {
            Resource::Memory | Resource::TemporaryBytes => ByteSize(amount).to_string(),
            Resource::Threads | Resource::Descriptors | Resource::TemporaryFiles => amount.to_string(),
        });
        write!(formatter, "{used} now, and {baseline} after its warm-up")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn growth_that_is_seen_before_its_calls_end_still_counts_in_full() {
        let mut gauge = Gauge::new(Resource::Descriptors, 24, 1024, Some(1024));
        gauge.record(24 + 15 * 50, true);
        (0..15).for_each(|_| gauge.fade(0.95));
        assert_eq!(gauge.safe_calls_over_life(15), Some(3));
    }
}
