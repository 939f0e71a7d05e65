//! How quickly a skill has been answering, which says whether more workers would help it, and whether its calls take
//! less time than their bookkeeping.

use std::time::Duration;

/// A call is quick if the skill spends at most this long on it. Such a call costs less than passing it to a worker, so
/// more workers would only compete for the cores.
pub const QUICK_CALL: Duration = Duration::from_micros(300);
/// A call is brief if it takes at most this long, as a query by a primary key does. One that is not ends both streaks.
const BRIEF_CALL: Duration = Duration::from_millis(25);
/// A skill is slow while more than this share of its recent calls are not quick.
const SLOW_SHARE: f32 = 0.25;
/// After this many quick or brief calls in a row, the skill itself counts as quick or brief.
pub const STREAK: u32 = 64;
/// After each this many quick calls in a row, a pool may give a spare worker up.
pub const SHRINK_STREAK: u32 = 2000;

#[derive(Default)]
pub struct CallSpeed {
    /// A moving average of the share of calls that were not quick.
    slow_share: f32,
    /// The number of calls since the skill was last slow.
    quick_streak: u32,
    brief_streak: u32,
}

impl CallSpeed {
    pub fn is_slow(&self) -> bool {
        self.slow_share > SLOW_SHARE
    }

    pub fn is_quick(&self) -> bool {
        self.quick_streak >= STREAK
    }

    pub fn is_brief(&self) -> bool {
        self.brief_streak >= STREAK
    }

    pub fn is_time_to_shrink(&self) -> bool {
        self.quick_streak > 0 && self.quick_streak.is_multiple_of(SHRINK_STREAK)
    }

    /// `busy` is how long the skill spent on a call that it answered.
    pub fn record(&mut self, busy: Duration) {
        self.slow_share += (f32::from(busy > QUICK_CALL) - self.slow_share) / 16.0;
        self.quick_streak = if self.is_slow() || busy > BRIEF_CALL { 0 } else { self.quick_streak.wrapping_add(1) };
        self.brief_streak = if busy > BRIEF_CALL { 0 } else { self.brief_streak.saturating_add(1) };
    }

    /// A call timed out or crashed.
    pub fn record_no_answer(&mut self) {
        (self.quick_streak, self.brief_streak) = (0, 0);
    }
}
