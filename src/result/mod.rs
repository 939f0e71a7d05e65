//! Results that are too large for a model: their digests, and pages of them.

use serde_json::Value;

use crate::envelope::{Envelope, Failure};

/// At most 500 characters on the shape of `data`, including how to read the rest.
pub fn digest(data: &Value, invocation_id: &str) -> String {
    todo!()
}

/// The digest that a model gets in place of a success whose data is longer than `meta.result_chars`.
pub fn digest_for_model(envelope: &Envelope) -> Option<String> {
    None
}

/// The part of `data` at `pointer`, from `offset`, whose JSON takes at most `max_chars` characters.
pub fn page(data: &Value, pointer: &str, offset: usize, max_chars: usize) -> Result<Value, Failure> {
    todo!()
}
