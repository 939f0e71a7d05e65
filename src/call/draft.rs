//! A call's record before it is stored, with the sensitive values that must be kept out of it.
//!
//! Each stage owns the draft in turn, and adds what it has found out. So wherever a call is refused, its record says
//! how far it got.

use std::{borrow::Cow, sync::Arc};

use serde_json::Value;

use super::sensitive::{self, Sensitive};
use crate::{envelope::Envelope, skill::Skill, store::Record, trust::Mask};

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

    /// Adds the arguments as the skill gets them. Defaults and repairs can bring sensitive values that were not sent.
    pub fn add_normalized_arguments(&mut self, skill: &Skill, arguments: &Value) {
        if skill.sensitive_names().next().is_some() {
            self.declared.values.extend(skill.mask(&mut arguments.clone()));
        }
        if !self.record.repairs.is_empty() {
            self.record.normalized = arguments.clone();
            skill.mask(&mut self.record.normalized);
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
        (self.record.arguments, self.record.normalized) = (first.arguments.take(), first.normalized.take());
        self.argument_masking = ArgumentMasking::ByPosition;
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
        if self.declared.is_empty() && self.learned.is_empty() {
            return Cow::Borrowed(&self.record);
        }
        let (mask, mut record) = (self.all_sensitive().mask(), self.record.clone());
        if self.argument_masking == ArgumentMasking::BySearch {
            sensitive::mask_arguments(&mut record, &mask);
        }
        sensitive::mask_outcome(&mut record, &mask);
        Cow::Owned(record)
    }

    /// Adds what a way in needs to know in order to show a result to a model.
    pub fn for_caller(&self, mut envelope: Envelope) -> Envelope {
        envelope.meta.result_chars = Some(self.result_chars);
        envelope.meta.has_output_schema = self.skill.as_ref().is_some_and(|skill| skill.output.is_some());
        envelope
    }
}
