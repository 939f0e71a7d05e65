//! The values of `x-sensitive` arguments, which a caller knows but nothing may store.
//!
//! A call's own arguments are masked by position, as its schema says. Everywhere else, such as in its result or in the
//! arguments of its parent, there is no schema to go by, so the values are searched for.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::{
    store::Record,
    trust::{Mask, MaskExemption},
};

#[derive(Default, Clone)]
pub struct Sensitive {
    pub values: BTreeSet<String>,
    /// Other arguments that have one of the values inside them, as an account number may hold the digits of a PIN. A
    /// record shows them by position, so masking them elsewhere would protect nothing and misstate what was done.
    exempt: BTreeSet<MaskExemption>,
}

impl Sensitive {
    pub fn new(values: impl IntoIterator<Item = String>) -> Self {
        Self { values: values.into_iter().collect(), exempt: BTreeSet::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    pub fn add(&mut self, other: &Self) {
        self.values.extend(other.values.iter().cloned());
        self.exempt.extend(other.exempt.iter().cloned());
    }

    /// The values that `known` does not have, with the exemptions of both.
    pub fn without(&self, known: &Self) -> Self {
        Self { values: &self.values - &known.values, exempt: &self.exempt | &known.exempt }
    }

    /// Exempts the arguments that are still visible after masking by position, and that contain or equal a value.
    pub fn exempt_visible(&mut self, arguments: &Value) {
        let mask = self.mask();
        for (name, text) in leaves(arguments) {
            if self.values.contains(text) {
                self.exempt.extend(name.map(|name| MaskExemption::Field { name: name.into(), text: text.into() }));
            } else if mask.finds_in(text) {
                self.exempt.insert(MaskExemption::Text(text.into()));
            }
        }
    }

    /// Exempts arguments of the parent that passed the values on. Where a value is a whole argument of the parent, it
    /// came from there, so another argument contains it only by chance.
    pub fn exempt_visible_in_parent(&mut self, arguments: &Value) {
        let texts: BTreeSet<_> = leaves(arguments).into_iter().map(|(_, text)| text).collect();
        let (whole, others): (Vec<_>, Vec<_>) = self.values.iter().cloned().partition(|it| texts.contains(&**it));
        let (whole, others) = (Mask::new(whole), Mask::new(others));
        let is_chance = |text: &&str| !self.values.contains(*text) && whole.finds_in(text) && !others.finds_in(text);
        self.exempt.extend(texts.into_iter().filter(is_chance).map(|text| MaskExemption::Text(text.into())));
    }

    pub fn add_exemptions(&mut self, other: &Self) {
        self.exempt.extend(other.exempt.iter().cloned());
    }

    pub fn mask(&self) -> Mask {
        Mask::new(self.values.iter().cloned()).with_exemptions(self.exempt.iter().cloned())
    }
}

/// The strings and numbers in a value, each with the name of its field.
fn leaves(value: &Value) -> Vec<(Option<&str>, &str)> {
    let (mut leaves, mut unseen) = (Vec::new(), vec![(None, value)]);
    while let Some((name, value)) = unseen.pop() {
        match value {
            Value::Array(items) => unseen.extend(items.iter().map(|item| (None, item))),
            Value::Object(fields) => unseen.extend(fields.iter().map(|(name, field)| (Some(name.as_str()), field))),
            Value::String(text) => leaves.push((name, text.as_str())),
            Value::Number(number) => leaves.push((name, number.as_str())),
            _ => {}
        }
    }
    leaves
}

pub fn mask_arguments(record: &mut Record, mask: &Mask) {
    mask.value(&mut record.arguments);
    mask.value(&mut record.normalized);
}

/// Masks everything in a record that is free text or comes from the skill.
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
