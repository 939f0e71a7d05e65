//! Keeps the answers to a turn's calls until the whole turn can be answered.
//!
//! A turn may have 128 results of 16 MiB each. Those that do not fit are *parked*: their content is dropped, and is
//! read again from their records when the reply is written.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::{
    envelope::{Envelope, Failure, Meta},
    json::JsonText,
    memory::{Memory, NEGLIGIBLE_BYTES, Reservation},
    result,
    store::Store,
};

/// The answer to one call of a turn.
pub struct TurnAnswer {
    /// While the answer is parked, this has no data and no extra fields.
    pub envelope: Envelope,
    is_parked: bool,
}

pub struct Keeper<'a> {
    memory: &'a Memory,
    /// How many more bytes this turn keeps in memory, even where the budget has more.
    room: AtomicUsize,
}

impl<'a> Keeper<'a> {
    pub fn new(memory: &'a Memory, max_bytes: usize) -> Self {
        Self { memory, room: max_bytes.into() }
    }

    pub async fn keep(&self, mut envelope: Envelope, is_read: bool) -> TurnAnswer {
        let kept = |envelope| TurnAnswer { envelope, is_parked: false };
        // A cached result shares the cache's bytes, which stay counted for as long as anything uses them.
        let bytes = if envelope.meta.cached && !envelope.meta.replayed { 0 } else { envelope.size() };
        if bytes < NEGLIGIBLE_BYTES {
            return kept(Envelope { memory: Reservation::default(), ..envelope });
        }
        let has_room = self.room.fetch_update(Relaxed, Relaxed, |room| room.checked_sub(bytes)).is_ok();
        if let Some(memory) = has_room.then(|| self.memory.try_hold(bytes)).flatten() {
            return kept(Envelope { memory, ..envelope });
        }
        let is_in_record = envelope.success && !envelope.meta.differs_from_record;
        if !is_in_record || envelope.meta.invocation_id.is_none() {
            match (Box::pin(self.memory.hold_instead(&mut envelope.memory, bytes)).await, &mut envelope.error) {
                (Ok(()), _) => return kept(envelope),
                (Err(_), Some(failure)) => {
                    failure.details.retain(|name, _| name != "data" && name != "extra");
                    return kept(Envelope { memory: Reservation::default(), ..envelope });
                }
                (Err(refusal), None) if is_read => {
                    return kept(Envelope::new(Err(refusal.into()), Meta { extra: None, ..envelope.meta }));
                }
                // A write must not seem to have failed, so it gets its recorded answer, as a retry of it would.
                (Err(_), None) => envelope.meta.replayed = true,
            }
        }
        let envelope = Envelope::new(Ok(JsonText::NULL), Meta { extra: None, ..envelope.meta });
        TurnAnswer { envelope, is_parked: true }
    }
}

impl TurnAnswer {
    pub fn is_parked(&self) -> bool {
        self.is_parked
    }

    /// The whole answer.
    pub async fn read(&self, store: &Store) -> Result<Envelope, Failure> {
        let mut envelope = self.envelope.clone();
        if let Some(id) = envelope.meta.invocation_id.as_ref().filter(|_| self.is_parked) {
            let mut record = store.find(id).await?.ok_or_else(result::expired)?;
            store.restore_result(&mut record).await?;
            if record.result_is_digest {
                return Err(result::expired());
            }
            (envelope.data, envelope.meta.extra, envelope.memory) = (record.result, record.extra, record.memory);
        }
        Ok(envelope)
    }
}
