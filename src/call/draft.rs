//! A call's record before it is stored, with the sensitive values that must be kept out of it.
//!
//! Each stage owns the draft in turn, and adds what it has found out. So wherever a call is refused, its record says
//! how far it got.

use std::{borrow::Cow, mem::take, sync::Arc};

use tokio_util::sync::DropGuard;

use super::{
    for_model,
    sensitive::{self, Sensitive},
};
use crate::{
    envelope::Envelope,
    json::JsonText,
    memory::Reservation,
    result,
    skill::Skill,
    store::Record,
    task::{compute, off_async_threads},
    trust::Mask,
};

/// The record of a call that did not run keeps this much of its arguments, so that refusals cannot fill the database.
const MAX_REFUSED_ARGUMENT_BYTES: usize = 8 * 1024;

pub struct Draft {
    /// Pass only `storable()` to the store, because this holds sensitive values that the caller may still see.
    pub record: Record,
    /// The skill that the call names, if that skill serves.
    pub skill: Option<Arc<Skill>>,
    /// Past this many characters of data, a model gets a digest in place of the result.
    pub result_chars: usize,
    /// The values of the call's own `x-sensitive` arguments.
    pub declared: Sensitive,
    /// The values that calls above or below this one have declared as sensitive.
    pub learned: Sensitive,
    pub argument_masking: ArgumentMasking,
    /// What the call holds beside its request's memory: a child's arguments, and the search for sensitive values.
    pub held: Reservation,
    /// Present once the call has got a record while it waited. That record's lease is renewed until this is dropped.
    pub waiting_record: Option<DropGuard>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum ArgumentMasking {
    /// No schema has accepted the arguments, so a sensitive value may be in the wrong field too. All fields are
    /// searched.
    BySearch,
    /// The schema says exactly where the sensitive values are, and they have been masked there.
    ByPosition,
}

impl Draft {
    /// Says in the record which revision of a skill serves the call.
    pub fn set_revision(&mut self, skill: &Skill) {
        self.record.version = skill.version.clone();
        self.record.revision = (!skill.is_builtin()).then(|| skill.revision.clone());
    }

    /// Adds the arguments as the skill gets them, masked by position. Defaults and repairs can bring `sensitive` values
    /// that were not sent.
    pub fn add_normalized_arguments(&mut self, masked: &JsonText, sensitive: &Sensitive) {
        self.declared.add(sensitive);
        if !self.record.repairs.is_empty() {
            self.record.normalized = masked.clone();
        }
    }

    /// Finishes masking the arguments, once the schema has accepted them and the skill's secrets are known.
    pub fn mask_accepted_arguments(&mut self, secrets: &Mask) {
        sensitive::mask_arguments(&mut self.record, secrets);
        if !self.learned.is_empty() {
            sensitive::mask_arguments(&mut self.record, &self.learned.without(&self.declared).mask());
        }
        if !self.declared.is_empty() {
            self.declared.exempt_visible(&self.record.arguments);
        }
        self.argument_masking = ArgumentMasking::ByPosition;
    }

    /// Takes the arguments from the record of the first call under the same key, which knows better what to mask. The
    /// schema may be gone, or a child of that call may have shown an argument to be sensitive.
    pub fn take_masked_arguments(&mut self, first: &mut Record) {
        (self.record.arguments, self.record.normalized) = (take(&mut first.arguments), take(&mut first.normalized));
        self.record.arguments_are_cut = first.arguments_are_cut;
        self.argument_masking = ArgumentMasking::ByPosition;
    }

    /// Cuts long arguments down, for a call that will not run. They are masked first, since the start of a sensitive
    /// value would not be found afterwards.
    pub fn cut_arguments(&mut self) {
        let is_long = |arguments: &JsonText| arguments.size() > MAX_REFUSED_ARGUMENT_BYTES;
        if !is_long(&self.record.arguments) && !is_long(&self.record.normalized) {
            return;
        }
        if self.argument_masking == ArgumentMasking::BySearch {
            let mask = self.all_sensitive().mask();
            sensitive::mask_arguments(&mut self.record, &mask);
        }
        for arguments in [&mut self.record.arguments, &mut self.record.normalized] {
            if is_long(arguments) {
                *arguments = off_async_threads(arguments.size(), || {
                    result::shorten(arguments.view(), MAX_REFUSED_ARGUMENT_BYTES)
                });
            }
        }
        self.record.arguments_are_cut = true;
    }

    pub fn has_sensitive(&self) -> bool {
        !self.declared.is_empty() || !self.learned.is_empty()
    }

    /// Adds the sensitive values that the call's descendants have declared.
    pub fn learn(&mut self, from_descendants: &Sensitive) {
        if !from_descendants.is_empty() {
            let new = from_descendants.without(&self.declared);
            sensitive::mask_arguments(&mut self.record, &new.mask());
            self.learned.add(&new);
        }
    }

    pub fn all_sensitive(&self) -> Sensitive {
        let mut all = self.declared.clone();
        all.add(&self.learned);
        all
    }

    /// The record with every sensitive value masked.
    pub fn storable(&self) -> Cow<'_, Record> {
        if !self.has_sensitive() {
            return Cow::Borrowed(&self.record);
        }
        let (mask, mut record) = (self.all_sensitive().mask(), self.record.clone());
        if self.argument_masking == ArgumentMasking::BySearch {
            sensitive::mask_arguments(&mut record, &mask);
        }
        sensitive::mask_outcome(&mut record, &mask);
        Cow::Owned(record)
    }

    /// The same as `storable`, for a record whose result may be large.
    pub async fn compute_storable(&self) -> Cow<'_, Record> {
        compute(if self.has_sensitive() { self.record.result.size() } else { 0 }, || self.storable()).await
    }

    /// Adds what a way in needs to know in order to show a result to a model.
    pub fn for_caller(&self, mut envelope: Envelope) -> Envelope {
        let is_stored = envelope.meta.replayed;
        for_model::annotate(&mut envelope, self.skill.as_deref(), self.result_chars, is_stored);
        envelope.meta.differs_from_record = self.has_sensitive();
        envelope
    }
}
