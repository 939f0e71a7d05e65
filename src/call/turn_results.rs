//! Keeps the answers to a turn's calls until the whole turn can be answered.
//!
//! A turn may have 128 results of 16 MiB each. Those that do not fit are *parked*: their content is dropped, and is
//! read again from their records when the reply is written.

use std::sync::{
    Mutex,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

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

pub struct Keeper {
    memory: Memory,
    /// How many more bytes this turn keeps in memory, even where the budget has more.
    room: AtomicUsize,
    /// The large results that are kept. Another hit on the same cached result shares their bytes.
    kept: Mutex<Vec<JsonText>>,
}

impl Keeper {
    pub fn new(memory: Memory, max_bytes: usize) -> Self {
        Self { memory, room: max_bytes.into(), kept: Mutex::default() }
    }

    pub async fn keep(&self, mut envelope: Envelope, is_read: bool) -> TurnAnswer {
        let kept = |envelope| TurnAnswer { envelope, is_parked: false };
        let bytes = envelope.size();
        let is_kept_already = || self.kept.lock().unwrap().iter().any(|it| it.shares_bytes_with(&envelope.data));
        if bytes < NEGLIGIBLE_BYTES || is_kept_already() {
            return kept(Envelope { memory: Reservation::default(), ..envelope });
        }
        let has_room = self.room.fetch_update(Relaxed, Relaxed, |room| room.checked_sub(bytes)).is_ok();
        if let Some(memory) = has_room.then(|| self.memory.try_hold(bytes)).flatten() {
            self.kept.lock().unwrap().extend((!envelope.data.is_null()).then(|| envelope.data.clone()));
            return kept(Envelope { memory, ..envelope });
        }
        let is_in_record = envelope.success && !envelope.meta.differs_from_record;
        if !is_in_record || envelope.meta.invocation_id.is_none() {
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
            if record.result_is_digest || record.extra_is_cut {
                return Err(result::expired());
            }
            (envelope.data, envelope.meta.extra, envelope.memory) = (record.result, record.extra, record.memory);
        }
        Ok(envelope)
    }
}
