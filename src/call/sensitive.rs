//! The values of `x-sensitive` arguments, which a caller knows but nothing may store.
//!
//! A call's own arguments are masked by position, as its schema says. Everywhere else, such as in its result or in the
//! arguments of its parent, there is no schema to go by, so the values are searched for.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::{store::Record, trust::Mask};

#[derive(Default, Clone)]
pub struct Sensitive {
    pub values: BTreeSet<String>,
    /// Other arguments that have one of the values inside them, as an account number may hold the digits of a PIN. A
    /// record shows them by position, so masking them elsewhere would protect nothing and misstate what was done.
    shown: BTreeSet<String>,
}

impl Sensitive {
    pub fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    pub fn add(&mut self, other: &Self) {
        self.values.extend(other.values.iter().cloned());
        self.shown.extend(other.shown.iter().cloned());
    }

    /// Without the values that `known` has.
    pub fn beyond(&self, known: &Self) -> Self {
        Self { values: &self.values - &known.values, shown: &self.shown | &known.shown }
    }

    /// Notes the texts of arguments that were masked by position, and that still have a value inside them.
    pub fn note_shown(&mut self, arguments: &Value) {
        let (mask, mut unseen) = (self.mask(), vec![arguments]);
        while let Some(value) = unseen.pop() {
            match value {
                Value::Array(items) => unseen.extend(items),
                Value::Object(fields) => unseen.extend(fields.values()),
                Value::String(text) => {
                    let mut masked = text.clone();
                    mask.text(&mut masked);
                    self.shown.extend((masked != *text).then(|| text.clone()));
                }
                _ => {}
            }
        }
    }

    pub fn mask(&self) -> Mask {
        Mask::new(self.values.iter().cloned()).sparing(self.shown.iter().cloned())
    }
}

pub fn mask_arguments(record: &mut Record, mask: &Mask) {
    mask.value(&mut record.arguments);
    mask.value(&mut record.normalized);
}

/// Everything in a record that is free text or comes from the skill.
pub fn mask_outcome(record: &mut Record, mask: &Mask) {
    let result = record.result.clone();
    mask.value(&mut record.result);
    record.result_is_masked |= record.result != result;
    record.extra.iter_mut().flat_map(|extra| extra.values_mut()).for_each(|value| mask.value(value));
    record.error.iter_mut().for_each(|failure| mask.failure(failure));
    for text in [&mut record.logs, &mut record.reason, &mut record.idempotency_key].into_iter().flatten() {
        mask.excerpt(text);
    }
}
