//! Pauses a skill that keeps crashing or does not start, for longer each time.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    time::{Duration, Instant},
};

use crate::task::exponential_backoff;

/// This many crashes in a row start a pause. They are the attempts of two calls of a read with its default retries.
pub const CRASHES_BEFORE_PAUSE: u32 = 6;
/// Once this many different inputs have crashed a skill, the skill is to blame, and its pause applies to every input.
const INPUTS_BEFORE_FULL_PAUSE: usize = 5;
pub const FIRST_PAUSE: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(30);
/// A skill that has not failed for this long starts afresh.
pub const FORGET_AFTER: Duration = Duration::from_mins(5);

/// A series of pauses, each twice as long as the one before.
#[derive(Default)]
pub struct Backoff {
    pauses: u32,
    paused_until: Option<Instant>,
    last_failure: Option<Instant>,
}

impl Backoff {
    /// Starts the next pause. A failure during a pause was already under way before it, and does not lengthen it.
    pub fn pause(&mut self, now: Instant) {
        if self.remaining(now).is_none() {
            self.paused_until = Some(now + exponential_backoff(FIRST_PAUSE, self.pauses).min(MAX_PAUSE));
            self.pauses += 1;
        }
        self.last_failure = Some(now);
    }

    /// How much of the current pause is left, if there is one.
    pub fn remaining(&self, now: Instant) -> Option<Duration> {
        self.paused_until?.checked_duration_since(now)
    }

    pub fn has_recent_failure(&self, now: Instant) -> bool {
        self.last_failure.is_some_and(|last| now - last <= FORGET_AFTER)
    }
}

/// The crashes since a skill last answered. It tracks their inputs, so that one bad input cannot shut out the others.
#[derive(Default)]
pub struct CrashBackoff {
    crashes: u32,
    /// The hashes of the first different arguments that crashed the skill.
    inputs: Vec<u64>,
    backoff: Backoff,
}

impl CrashBackoff {
    /// A crash that no input is known to have caused counts as that of a new input.
    pub fn record(&mut self, arguments: Option<&impl Hash>, now: Instant) {
        if !self.has_recent_crash(now) {
            *self = Self::default();
        }
        let input = arguments.map_or(u64::from(self.crashes), hash_of);
        if self.inputs.len() < INPUTS_BEFORE_FULL_PAUSE && !self.inputs.contains(&input) {
            self.inputs.push(input);
        }
        self.crashes = self.crashes.saturating_add(1);
        self.backoff.last_failure = Some(now);
        if self.crashes >= CRASHES_BEFORE_PAUSE {
            self.backoff.pause(now);
        }
    }

    /// How much longer calls with these arguments are refused, if they are.
    pub fn pause_for(&self, arguments: &impl Hash, now: Instant) -> Option<Duration> {
        let remaining = self.backoff.remaining(now)?;
        (self.inputs.len() >= INPUTS_BEFORE_FULL_PAUSE || self.inputs.contains(&hash_of(arguments)))
            .then_some(remaining)
    }

    pub fn has_recent_crash(&self, now: Instant) -> bool {
        self.backoff.has_recent_failure(now)
    }
}

fn hash_of(arguments: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    arguments.hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_bad_input_pauses_only_itself() {
        let (mut crashes, now) = (CrashBackoff::default(), Instant::now());
        (0..50).for_each(|_| crashes.record(Some(&"bad"), now));
        assert_eq!(crashes.pause_for(&"bad", now), Some(FIRST_PAUSE));
        assert_eq!(crashes.pause_for(&"good", now), None);
    }

    #[test]
    fn crashes_on_any_input_pause_all_calls_for_longer_each_time() {
        let (mut crashes, mut now) = (CrashBackoff::default(), Instant::now());
        (1..CRASHES_BEFORE_PAUSE).for_each(|input| crashes.record(Some(&input), now));
        assert_eq!(crashes.pause_for(&"new", now), None);
        for seconds in [1, 2, 4, 8, 16, 30, 30] {
            crashes.record(Some(&0), now);
            assert_eq!(crashes.pause_for(&"new", now), Some(Duration::from_secs(seconds)));
            now += Duration::from_secs(seconds + 1);
        }
    }

    #[test]
    fn old_crashes_do_not_count_towards_a_pause() {
        let (mut crashes, now) = (CrashBackoff::default(), Instant::now());
        (1..CRASHES_BEFORE_PAUSE).for_each(|_| crashes.record(Some(&"bad"), now));
        let later = now + FORGET_AFTER + Duration::from_secs(1);
        crashes.record(Some(&"bad"), later);
        assert_eq!(crashes.pause_for(&"bad", later), None);
    }
}
