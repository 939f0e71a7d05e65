//! A call as it arrives, whatever route it came by.

use std::{sync::Arc, time::Duration};

use serde_json::Value;

use super::{parent::Parent, repeats};
use crate::{
    builtin,
    envelope::Failure,
    schema::{self, Repair},
    skill::Passage,
    store::{Record, questions::Asker},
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
    /// For a step: the fields of its envelope that a later step takes as an `x-sensitive` argument.
    pub sensitive_result: Vec<Passage>,
    /// Set when the edge has found that the call must not run. It is recorded all the same.
    pub refusal: Option<Failure>,
}

/// How a route treats idempotency keys.
#[derive(Default)]
pub enum Keying {
    /// A skill that requires a key does not run without one.
    #[default]
    Enforced,
    /// For the gateway's own calls, which nothing retries.
    Optional,
    /// For clients that need send no key. A possible write that has none is known by its arguments.
    ByArguments {
        /// The invocation that this call repeats on purpose.
        repeat_of: Option<String>,
    },
    /// The root's key covers it, and the skill sees one made from its place.
    Child { place: String },
    /// The key is the turn's, and this call is keyed by its place in it.
    Turn {
        position: usize,
        /// The fingerprint of all the turn's calls.
        fingerprint: String,
        /// Why a possible write must not start.
        held_back: Option<HeldBack>,
    },
}

#[derive(Clone, Copy)]
pub enum HeldBack {
    /// An earlier call of the turn may still take effect when the turn is posted again.
    Unsettled,
    /// An earlier write of the turn has failed, and would fail again.
    Failed,
}

impl Origin {
    pub fn asker(&self) -> Asker {
        Asker {
            caller: self.caller.name.to_string(),
            project: self.caller.project.to_string(),
            on_behalf_of: self.on_behalf_of.clone(),
            conversation_id: self.conversation_id.clone(),
        }
    }

    pub fn new(caller: Caller) -> Self {
        Self { caller, conversation_id: None, on_behalf_of: None, request_id: None, trace: None, parent: None }
    }

    /// Whether the record is of the same caller, in the same project and for the same end user.
    pub fn is_principal_of(&self, record: &Record) -> bool {
        *record.caller == *self.caller.name
            && *record.project == *self.caller.project
            && record.on_behalf_of == self.on_behalf_of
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
        let is_listed = matches!(self.keying, Keying::ByArguments { .. });
        let repeat_of = is_listed.then(|| repeats::take_id(&mut carried, repeats::ARGUMENT));
        // One that carries another stays wrapped, so that unwrapping twice is the same as once.
        if let Some(Value::String(skill)) = carried.shift_remove("skill")
            && carried.is_empty()
            && !skill.ends_with(builtin::CALL)
        {
            (self.skill, self.arguments) = (skill, arguments);
            repairs.append(&mut made);
            if let Some(repeat_of) = repeat_of {
                self.keying = Keying::ByArguments { repeat_of };
            }
        }
    }
}
