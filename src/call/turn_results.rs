//! Keeps the answers to a turn's calls until the whole turn can be answered.
//!
//! A turn may have 128 results of 16 MiB each. Those that do not fit are parked until the reply is written.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::parking;
use crate::{
    envelope::{Code, Envelope, Failure, Meta},
    memory::{Memory, NEGLIGIBLE_BYTES, Reservation},
    store::Store,
};

/// The answer to one call of a turn.
pub struct TurnAnswer {
    /// While the answer is parked, this has no data and no extra fields.
    pub envelope: Envelope,
    is_parked: bool,
}

pub struct Keeper {
    memory: Memory,
    /// How many more bytes this turn keeps in memory, even where the budget has more.
    room: AtomicUsize,
}

impl Keeper {
    pub fn new(memory: Memory, max_bytes: usize) -> Self {
        Self { memory, room: max_bytes.into() }
    }

    pub async fn keep(&self, mut envelope: Envelope, is_read: bool) -> TurnAnswer {
        let kept = |envelope| TurnAnswer { envelope, is_parked: false };
        // A cached result shares the cache's bytes, which count against its share for as long as anything uses them.
        let bytes = if envelope.meta.cached && !envelope.meta.replayed { 0 } else { envelope.size() };
        if bytes < NEGLIGIBLE_BYTES {
            return kept(Envelope { memory: Reservation::default(), ..envelope });
        }
        let has_room = self.room.fetch_update(Relaxed, Relaxed, |room| room.checked_sub(bytes)).is_ok();
        if let Some(memory) = has_room.then(|| self.memory.try_hold(bytes)).flatten() {
            return kept(Envelope { memory, ..envelope });
        }
        if !parking::is_in_record(&envelope) {
            match (Box::pin(self.memory.hold_instead(&mut envelope.memory, bytes)).await, &mut envelope.error) {
                (Ok(()), _) => return kept(envelope),
                (Err(_), Some(failure)) => {
                    failure.drop_skills_output();
                    return kept(Envelope { memory: Reservation::default(), ..envelope });
                }
                (Err(refusal), None) if is_read => {
                    return kept(Envelope::new(Err(refusal.into()), Meta { extra: None, ..envelope.meta }));
                }
                // A write must not seem to have failed, so it gets its recorded answer, as a retry of it would.
                (Err(_), None) => envelope.meta.replayed = true,
            }
        }
        TurnAnswer { envelope: parking::park(envelope), is_parked: true }
    }
}

impl TurnAnswer {
    pub fn is_parked(&self) -> bool {
        self.is_parked
    }

    /// The whole answer.
    pub async fn read(&self, store: &Store) -> Result<Envelope, Failure> {
        let envelope = self.envelope.clone();
        if !self.is_parked {
            return Ok(envelope);
        }
        match parking::read_back(envelope, store).await {
            // A result that was erased meanwhile must not cost the agent the outcomes of the turn's other calls.
            Err(gone) if gone.code == Code::NotFound => Ok(Envelope::new(Err(gone), self.envelope.meta.clone())),
            read => read,
        }
    }
}
