//! Reserves memory for a skill's output while it arrives. The reader stops while there is none, which makes the skill
//! wait too. That wait is not the skill's fault, so it does not count against the skill's timeout.

use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::{Memory, NEGLIGIBLE_BYTES, Reservation};

/// Output is held as it arrived, as compact JSON, and once more where it is masked.
const RESULT_COPIES: usize = 3;
/// A read's timeout is put off by no more than this.
const MAX_READ_PAUSE: Duration = Duration::from_mins(1);
/// A write that timed out would be in doubt although it has finished, so it waits far longer.
const MAX_WRITE_PAUSE: Duration = Duration::from_mins(10);

pub struct Intake {
    memory: Memory,
    reservation: Reservation,
}

/// The end of a skill's time, which moves on while the gateway is not reading the skill's output.
#[derive(Clone, Copy)]
pub struct Deadline {
    pub at: Instant,
    pause_left: Duration,
}

impl Intake {
    pub fn new(memory: &Memory) -> Self {
        Self { memory: memory.clone(), reservation: Reservation::default() }
    }

    fn missing_for(&self, bytes: usize) -> usize {
        (bytes * RESULT_COPIES).saturating_sub(self.reservation.bytes())
    }

    pub fn has_room_for(&self, bytes: usize) -> bool {
        self.missing_for(bytes) < NEGLIGIBLE_BYTES
    }

    /// Waits until there is room for `bytes` of output in all.
    pub async fn make_room_for(&mut self, bytes: usize) {
        let missing = self.missing_for(bytes);
        self.memory.grow(&mut self.reservation, missing).await;
    }

    /// The same, with the skill's clock stopped meanwhile. Returns false if its time runs out all the same.
    pub async fn make_room_before(&mut self, bytes: usize, deadline: &mut Deadline) -> bool {
        if self.has_room_for(bytes) {
            return true;
        }
        let started = Instant::now();
        let has_room = timeout_at(deadline.at + deadline.pause_left, self.make_room_for(bytes)).await.is_ok();
        deadline.put_off(started.elapsed());
        has_room
    }

    /// Hands over the reservation for `bytes` of output that have arrived, to be kept with that output.
    pub fn take(&mut self, bytes: usize) -> Reservation {
        self.reservation.absorb(self.memory.charge(self.missing_for(bytes)));
        std::mem::take(&mut self.reservation)
    }
}

impl Deadline {
    pub fn after(timeout: Duration, memory: &Memory) -> Self {
        let pause_left = if memory.owner.is_possible_write { MAX_WRITE_PAUSE } else { MAX_READ_PAUSE };
        Self { at: Instant::now() + timeout, pause_left }
    }

    pub fn put_off(&mut self, pause: Duration) {
        let pause = pause.min(self.pause_left);
        (self.at, self.pause_left) = (self.at + pause, self.pause_left - pause);
    }
}
