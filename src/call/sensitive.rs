//! The values of `x-sensitive` arguments, which a caller knows but nothing may store.
//!
//! A call's own arguments are masked by position, as its schema says. Everywhere else, such as in its result or in the
//! arguments of its parent, there is no schema to go by, so the values are searched for.

use std::{borrow::Cow, collections::BTreeSet};

use crate::{
    envelope::{Code, Failure},
    json::{JsonText, JsonView},
    memory::{Memory, NEGLIGIBLE_BYTES, Reservation},
    store::Record,
    task::{compute, off_async_threads},
    trust::{Mask, MaskExemption},
};

/// What the search for one call's sensitive values may take.
const MAX_MASK_BYTES: usize = 80 << 20;
/// Arguments beyond this many are not exempted, and so are masked where they hold a sensitive value by chance.
const MAX_EXEMPTIONS: usize = 10_000;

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

    /// What searching for these values takes, unless they are too many. They come from JSON of `source_bytes`.
    pub async fn mask_bytes(&self, source_bytes: usize) -> Result<usize, Failure> {
        let bytes = compute(source_bytes, || Mask::size_for(self.values.iter())).await;
        let message = "There are more sensitive values than can be kept out of the record. Send fewer at a time.";
        (bytes <= MAX_MASK_BYTES).then_some(bytes).ok_or_else(|| Failure::new(Code::TooLarge, message))
    }

    /// Adds `mask_bytes` to what a call holds.
    pub async fn hold(&self, memory: &Memory, held: &mut Reservation, source_bytes: usize) -> Result<(), Failure> {
        let bytes = self.mask_bytes(source_bytes).await?;
        if bytes >= NEGLIGIBLE_BYTES {
            held.absorb(memory.hold(bytes).await?);
        }
        Ok(())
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
    pub fn exempt_visible(&mut self, arguments: &JsonText) {
        let mask = self.mask();
        let exemption = |(name, text): (Option<Cow<str>>, Cow<str>)| match self.values.contains(&*text) {
            true => name.map(|name| MaskExemption::Field { name: name.into(), text: text.into() }),
            false => mask.finds_in(&text).then(|| MaskExemption::Text(text.into())),
        };
        let found = leaves(arguments.view()).filter_map(exemption).take(MAX_EXEMPTIONS);
        off_async_threads(arguments.size(), || self.exempt.extend(found));
    }

    /// Exempts arguments of the parent that passed the values on. Where a value is a whole argument of the parent, it
    /// came from there, so another argument contains it only by chance.
    pub fn exempt_visible_in_parent(&mut self, arguments: &JsonText) {
        let texts = || leaves(arguments.view()).map(|(_, text)| text);
        off_async_threads(arguments.size(), || {
            let whole: BTreeSet<_> = texts().filter(|text| self.values.contains(&**text)).map(String::from).collect();
            let (others, whole) = (Mask::new(&self.values - &whole), Mask::new(whole));
            let is_chance =
                |text: &Cow<str>| !self.values.contains(&**text) && whole.finds_in(text) && !others.finds_in(text);
            self.exempt
                .extend(texts().filter(is_chance).map(|text| MaskExemption::Text(text.into())).take(MAX_EXEMPTIONS));
        });
    }

    pub fn add_exemptions(&mut self, other: &Self) {
        self.exempt.extend(other.exempt.iter().cloned());
    }

    pub fn mask(&self) -> Mask {
        // Building the search takes far longer than reading as much JSON does.
        let work = self.values.iter().map(|value| 8 * value.len()).sum();
        off_async_threads(work, || Mask::new(self.values.iter().cloned())).with_exemptions(self.exempt.iter().cloned())
    }
}

/// The strings and numbers in a value, each with the name of its field.
fn leaves(value: JsonView<'_>) -> impl Iterator<Item = (Option<Cow<'_, str>>, Cow<'_, str>)> {
    value.scalars().filter(|scalar| !scalar.is_key).filter_map(|scalar| {
        let text = scalar.value.as_text().or(scalar.value.as_number().map(Cow::Borrowed))?;
        Some((scalar.key.and_then(JsonView::as_text), text))
    })
}

/// Returns whether the record changed.
pub fn mask_arguments(record: &mut Record, mask: &Mask) -> bool {
    mask.json(&mut record.arguments) | mask.json(&mut record.normalized)
}

/// Masks everything in a record that is free text or comes from the skill. Returns whether the record changed.
pub fn mask_outcome(record: &mut Record, mask: &Mask) -> bool {
    let others = |it: &Record| JsonText::of(&(&it.error, &it.logs, &it.reason, &it.idempotency_key, &it.progress));
    let (before, extra) = (others(record), record.extra.clone());
    let has_result_changed = mask.json(&mut record.result);
    record.result_is_masked |= has_result_changed;
    record.extra.iter_mut().for_each(|extra| mask.fields(extra));
    record.error.iter_mut().for_each(|failure| mask.failure(failure));
    let progress = record.progress.as_mut().map(|progress| &mut progress.message);
    for text in
        [&mut record.logs, &mut record.reason, &mut record.idempotency_key].into_iter().chain(progress).flatten()
    {
        mask.excerpt(text);
    }
    has_result_changed || record.extra != extra || others(record) != before
}
