//! Lets a result wait without taking memory. Its content is dropped, and is read again from its record when it is needed.

use crate::{
    envelope::{Envelope, Failure, Meta},
    json::JsonText,
    memory::Memory,
    result,
    store::Store,
};

/// Whether the record of the call has the same result.
pub fn is_in_record(envelope: &Envelope) -> bool {
    envelope.success && !envelope.meta.differs_from_record && envelope.meta.invocation_id.is_some()
}

/// The envelope with no data and no extra fields.
pub fn park(envelope: Envelope) -> Envelope {
    Envelope { files: envelope.files, ..Envelope::new(Ok(JsonText::NULL), Meta { extra: None, ..envelope.meta }) }
}

/// Puts the content back in a parked envelope.
pub async fn read_back(mut envelope: Envelope, store: &Store) -> Result<Envelope, Failure> {
    let id = envelope.meta.invocation_id.as_deref().unwrap_or_default();
    let record = store.find_with_result(id).await?.filter(|record| !record.result_is_digest && !record.extra_is_cut);
    let record = record.ok_or_else(result::expired)?;
    if record.erased {
        return Err(record.into_envelope().error.expect("an erased record has no result"));
    }
    (envelope.data, envelope.meta.extra, envelope.memory) = (record.result, record.extra, record.memory);
    Ok(envelope)
}

/// Gives the envelope `bytes` of held memory in place of what it has. It is parked while it waits for them, so that the
/// calls that have the memory can finish.
pub async fn hold(mut envelope: Envelope, bytes: usize, memory: &Memory, store: &Store) -> Result<Envelope, Failure> {
    if let Some(memory) = memory.try_hold(bytes) {
        return Ok(Envelope { memory, ..envelope });
    } else if !is_in_record(&envelope) {
        envelope.memory.shrink_to(envelope.size());
        memory.hold_instead(&mut envelope.memory, bytes).await?;
        return Ok(envelope);
    }
    let parked = park(envelope);
    let memory = memory.hold(bytes).await?;
    Ok(Envelope { memory, ..read_back(parked, store).await? })
}
