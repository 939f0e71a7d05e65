//! Spaces out a measurement that costs too much to be made after every quick call.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

const MIN_PAUSE: Duration = Duration::from_millis(2);
/// The pause after a measurement is this many times as long as the measurement was.
const PAUSE_FACTOR: u32 = 20;

#[derive(Default)]
pub struct Pace {
    paused_until: Option<Instant>,
}

impl Pace {
    pub fn is_due(&self) -> bool {
        self.paused_until.is_none_or(|until| Instant::now() >= until)
    }

    /// Makes the measurement, and starts the pause after it.
    pub fn run<T>(&mut self, measure: impl FnOnce() -> T) -> T {
        // By the wall clock, a measurement that a busy machine has interrupted would earn a long pause.
        let cpu_time = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
        let before = cpu_time();
        let measured = measure();
        self.paused_until = Some(Instant::now() + (cpu_time().saturating_sub(before) * PAUSE_FACTOR).max(MIN_PAUSE));
        measured
    }
}
