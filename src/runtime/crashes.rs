//! Pauses a skill that keeps crashing, without letting one bad input shut out the others.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    time::{Duration, Instant},
};

use serde_json::Value;

use crate::task::doubled;

/// Crashes in a row before a pause: two calls of a read with its default retries.
const TOLERATED: u32 = 6;
/// Different inputs among those crashes that put the blame on the skill.
const VARIED: usize = 5;
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(30);
/// A skill that has not crashed for this long starts afresh.
const MEMORY: Duration = Duration::from_mins(5);

/// What has gone wrong since the last answer.
#[derive(Default)]
pub struct Crashes {
    crashes: u32,
    inputs: Vec<u64>,
    pauses: u32,
    until: Option<Instant>,
    last: Option<Instant>,
}

impl Crashes {
    pub fn crashed(&mut self, arguments: &Value, now: Instant) {
        if self.is_clear(now) {
            *self = Self::default();
        }
        let input = fingerprint(arguments);
        if self.inputs.len() < VARIED && !self.inputs.contains(&input) {
            self.inputs.push(input);
        }
        self.crashes = self.crashes.saturating_add(1);
        self.last = Some(now);
        if self.crashes >= TOLERATED {
            self.pause(now);
        }
    }

    /// Failures during a pause were already under way, and do not lengthen it.
    pub fn pause(&mut self, now: Instant) {
        if self.remaining(now).is_none() {
            self.until = Some(now + doubled(FIRST_PAUSE, self.pauses).min(MAX_PAUSE));
            self.pauses += 1;
        }
        self.last = Some(now);
    }

    pub fn remaining(&self, now: Instant) -> Option<Duration> {
        self.until?.checked_duration_since(now)
    }

    /// How long a call with these arguments must stay away.
    pub fn refuses(&self, arguments: &Value, now: Instant) -> Option<Duration> {
        self.remaining(now).filter(|_| self.inputs.len() >= VARIED || self.inputs.contains(&fingerprint(arguments)))
    }

    pub fn is_clear(&self, now: Instant) -> bool {
        self.last.is_none_or(|last| now - last > MEMORY)
    }
}

fn fingerprint(arguments: &Value) -> u64 {
    let mut hasher = DefaultHasher::new();
    arguments.hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn one_bad_input_pauses_only_itself() {
        let (mut crashes, now) = (Crashes::default(), Instant::now());
        (0..50).for_each(|_| crashes.crashed(&json!("bad"), now));
        assert_eq!(crashes.refuses(&json!("bad"), now), Some(FIRST_PAUSE));
        assert_eq!(crashes.refuses(&json!("good"), now), None);
    }

    #[test]
    fn crashes_on_any_input_pause_all_calls_for_longer_each_time() {
        let (mut crashes, mut now) = (Crashes::default(), Instant::now());
        (1..TOLERATED).for_each(|input| crashes.crashed(&json!(input), now));
        assert_eq!(crashes.refuses(&json!("new"), now), None);
        for seconds in [1, 2, 4, 8, 16, 30, 30] {
            crashes.crashed(&json!(0), now);
            assert_eq!(crashes.refuses(&json!("new"), now), Some(Duration::from_secs(seconds)));
            now += Duration::from_secs(seconds + 1);
        }
    }
}
