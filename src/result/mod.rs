//! Results that are too large for a model: their digests, and pages of them.
//!
//! Every size here counts the characters of compact JSON, which is what a model reads.

mod digest;
mod measure;
mod page;
mod pointer;
mod shorten;

pub use digest::{digest, outline, outline_in_digest};
pub use measure::{chars_within, count};
pub use page::page;
pub use shorten::shorten;

use crate::envelope::{Code, Envelope, Failure};

/// The failure for a result that retention has removed from its record.
pub fn expired() -> Failure {
    Failure::new(Code::NotFound, "That result is no longer kept (`retention.results`).")
}

/// The digest that a model gets in place of a success whose data is longer than `meta.result_chars`.
pub fn digest_for_model(envelope: &Envelope) -> Option<String> {
    let limit = envelope.meta.result_chars?;
    // Without a record there is nothing to page through, so the model must get the whole.
    let invocation_id = envelope.meta.invocation_id.as_deref()?;
    (envelope.success && measure::chars_within(envelope.data.view(), limit).is_none())
        .then(|| digest(envelope.data.view(), invocation_id))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::envelope::Meta;

    /// Generates values with every awkward part: escapes, wide characters, and keys, strings and numbers longer than a
    /// page.
    pub fn awkward_json() -> impl Strategy<Value = Value> {
        let text = || {
            let piece = prop::sample::select(vec!["a", "测", "😀", "\"", "\\", "\n", "\0", "~", "/", "~k0", "0", " "]);
            let times = prop_oneof![8 => 0..3usize, 2 => 20..90usize, 1 => 400..900usize];
            (prop::collection::vec(piece, 0..4), times).prop_map(|(pieces, times)| pieces.concat().repeat(times))
        };
        let leaf = prop_oneof![
            1 => Just(Value::Null),
            2 => any::<bool>().prop_map(Value::from),
            4 => any::<i64>().prop_map(Value::from),
            1 => (1..1500usize).prop_map(|digits| "7".repeat(digits).parse().unwrap()),
            8 => text().prop_map(Value::from),
        ];
        leaf.prop_recursive(5, 120, 12, move |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..12).prop_map(Value::from),
                prop::collection::vec((text(), inner), 0..12).prop_map(Value::from_iter),
            ]
        })
    }

    #[test]
    fn a_digest_replaces_only_what_is_past_the_limit_in_characters() {
        let digested = |result_chars| {
            let meta = Meta { invocation_id: Some("id".into()), result_chars, ..Meta::default() };
            digest_for_model(&Envelope::new(Ok(json!("测".repeat(998)).into()), meta)).is_some()
        };
        assert_eq!([digested(Some(999)), digested(Some(1000)), digested(None)], [true, false, false]);
    }
}
