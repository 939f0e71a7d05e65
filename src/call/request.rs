//! A call as it arrives, whatever route it came by.

use std::{sync::Arc, time::Duration};

use serde_json::Value;

use super::parent::Parent;
use crate::{
    builtin,
    envelope::Failure,
    schema::{self, Repair},
    telemetry::Trace,
    trust::Caller,
};

/// What all the calls of one request have in common.
#[derive(Clone)]
pub struct Origin {
    pub caller: Caller,
    pub conversation_id: Option<String>,
    pub on_behalf_of: Option<String>,
    pub request_id: Option<String>,
    pub trace: Option<Trace>,
    /// For a step or a nested call.
    pub parent: Option<Arc<Parent>>,
}

#[derive(Default)]
pub struct Call {
    /// A skill's name or tool name, perhaps with `@version`.
    pub skill: String,
    /// As sent: an object, JSON text, or null.
    pub arguments: Value,
    pub key: Option<String>,
    pub keying: Keying,
    /// Bounds the whole call, but interrupts no possible write.
    pub timeout: Option<Duration>,
    /// Answer `in_progress` once the call has started and this long has passed, and let it run on.
    pub answer_after: Option<Duration>,
    pub reason: Option<String>,
    pub dry_run: bool,
    /// A dry run if it is a possible write.
    pub spares_writes: bool,
    /// Run the skill even if its result is cached.
    pub skips_cache: bool,
    /// Set when the edge has found that the call must not run. It is recorded all the same.
    pub refusal: Option<Failure>,
}

/// How a route treats idempotency keys.
#[derive(Default)]
pub enum Keying {
    /// A skill that requires a key does not run without one.
    #[default]
    Enforced,
    /// For clients that cannot send keys.
    Optional,
    /// The root's key covers it, and the skill sees one made from its place.
    Child { place: String },
    /// The key is the turn's, and this call is keyed by its place in it.
    Turn {
        position: usize,
        /// The fingerprint of all the turn's calls.
        fingerprint: String,
        /// An earlier call of the turn is unsettled, so a possible write must not start.
        held_back: bool,
    },
}

impl Origin {
    pub fn new(caller: Caller) -> Self {
        Self { caller, conversation_id: None, on_behalf_of: None, request_id: None, trace: None, parent: None }
    }
}

impl Call {
    pub fn new(skill: impl Into<String>, arguments: Value) -> Self {
        Self { skill: skill.into(), arguments, ..Self::default() }
    }

    /// Turns a call of `skillgate_call` into the call that it carries. A malformed one is left for validation.
    pub(super) fn unwrap_lazy(&mut self, max_nesting: usize, repairs: &mut Vec<Repair>) {
        if self.skill.strip_prefix("functions.").unwrap_or(&self.skill) != builtin::CALL {
            return;
        }
        let mut made = Vec::new();
        let Ok(mut carried) = schema::decode(self.arguments.clone(), max_nesting, &mut made) else { return };
        let arguments = carried.shift_remove("arguments").unwrap_or_default();
        // One that carries another stays wrapped, so that unwrapping twice is the same as once.
        if let Some(Value::String(skill)) = carried.shift_remove("skill")
            && carried.is_empty()
            && !skill.ends_with(builtin::CALL)
        {
            (self.skill, self.arguments) = (skill, arguments);
            repairs.append(&mut made);
        }
    }
}
