//! What a pool knows of one of its workers: how many of its places are taken, and whether it may get more calls.

use std::time::Instant;

/// Names a worker within its pool. An id is never used again.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct WorkerId(pub u64);

pub struct PooledWorker<W> {
    pub id: WorkerId,
    pub worker: W,
    /// A call takes one place, or more if its skill allows fewer calls at once than another that shares the worker. It
    /// takes all of them if it must run alone.
    pub taken_places: usize,
    /// How many places may be taken. It is less than `calls_per_worker` while more calls could take it past a limit.
    pub open_places: usize,
    /// How many of its calls have been cancelled and have not stopped yet. While there are any, the worker is
    /// *suspended*: it may be stuck, so it gets no new calls.
    pub cancelled_calls: usize,
    /// A retired worker gets no more calls, and is removed with its last one.
    pub is_retired: bool,
    /// All the calls of a worker report its crash, which must count only once.
    pub has_crashed: bool,
    /// When the worker started, or a call last left it.
    pub last_used: Instant,
}

impl<W> PooledWorker<W> {
    pub fn new(id: WorkerId, worker: W, open_places: usize, now: Instant) -> Self {
        Self {
            id,
            worker,
            taken_places: 0,
            open_places,
            cancelled_calls: 0,
            is_retired: false,
            has_crashed: false,
            last_used: now,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.taken_places == 0
    }

    pub fn is_suspended(&self) -> bool {
        !self.is_retired && self.cancelled_calls > 0
    }

    /// Whether it can take a call that needs `size` places. An idle worker takes any one call.
    pub fn has_room_for(&self, size: usize) -> bool {
        let takes_calls = !self.is_retired && self.cancelled_calls == 0;
        takes_calls && (self.is_idle() || self.taken_places + size <= self.open_places)
    }
}
