//! A call as it arrives, whichever way it came in.

use std::{sync::Arc, time::Duration};

use super::{
    cancellation::Cancellation,
    compose::Parent,
    keys::{KeyMode, repeats},
};
use crate::{
    builtin,
    envelope::Failure,
    executor::ProgressFeed,
    file_info::FileInfo,
    json::JsonText,
    memory::Reservation,
    principal::Principal,
    schema::{self, Repair},
    settings::Settings,
    skill::{Run, SensitivePath, Skill},
    store::questions::Asker,
    telemetry::TraceContext,
    trust::Caller,
};

/// What all the calls of one request have in common.
#[derive(Clone)]
pub struct Origin {
    pub caller: Caller,
    /// The same settings serve the request's calls and their children from start to end, whatever is edited meanwhile.
    pub settings: Arc<Settings>,
    pub conversation_id: Option<String>,
    pub on_behalf_of: Option<String>,
    pub request_id: Option<String>,
    /// When the request arrived, which decides whether an erasure covers its calls.
    pub asked_at: chrono::DateTime<chrono::Utc>,
    pub trace: Option<TraceContext>,
    /// The call that made this one, as a pipeline's step or with `context.call`. A call without one is a root.
    pub parent: Option<Arc<Parent>>,
    /// Files that the calls may use although they are not the principal's, as when an auditor runs a read again.
    pub lent_files: Vec<FileInfo>,
    /// What is held for the request's body and its root calls, until the last of them has ended.
    pub memory: Option<Arc<Reservation>>,
}

#[derive(Default)]
pub struct Call {
    /// A skill's name or tool name, perhaps with `@version`.
    pub skill: String,
    /// The arguments as they were sent: an object, JSON text, or null.
    pub arguments: JsonText,
    /// What a child's parent has reserved for the arguments.
    pub memory: Reservation,
    /// Whether the call is a step of a pipeline.
    pub is_step: bool,
    /// The idempotency key that the caller sent.
    pub key: Option<String>,
    pub key_mode: KeyMode,
    /// Bounds the whole call, but interrupts no possible write.
    pub timeout: Option<Duration>,
    /// Once the call has passed its guards and this long has passed, the caller gets `in_progress` and the call goes on.
    pub answer_after: Option<Duration>,
    /// For a way in that cancels the call by something other than its id. A child has its root's.
    pub cancellation: Option<Cancellation>,
    /// For a way in that follows the call's progress.
    pub progress: Option<ProgressFeed>,
    pub reason: Option<String>,
    pub dry_run: DryRunMode,
    /// Runs the skill even if its result is cached.
    pub skips_cache: bool,
    /// For a pipeline's step, the fields of its envelope that a later step takes as an `x-sensitive` argument.
    pub sensitive_result: Vec<SensitivePath>,
    /// Set when the way in has found that the call must not run. It is recorded all the same.
    pub refusal: Option<Failure>,
    /// Set when an earlier call of the same turn keeps this one from starting, if it is a possible write.
    pub held_back: Option<HeldBack>,
}

/// A dry run passes the guards and returns the normalized arguments, without running the skill.
#[derive(Default, Clone, Copy)]
pub enum DryRunMode {
    #[default]
    Never,
    /// A read runs, and a possible write is a dry run.
    IfPossibleWrite,
    Always,
}

impl DryRunMode {
    /// Whether a call of this skill is a dry run. That of a skill with no code always is.
    pub(super) fn applies_to(self, skill: Option<&Skill>) -> bool {
        match (self, skill) {
            (_, Some(skill)) if matches!(skill.run, Run::NoCode) => true,
            (Self::Never, _) => false,
            (Self::IfPossibleWrite, _) => skill.is_some_and(Skill::is_possible_write),
            (Self::Always, _) => true,
        }
    }
}

#[derive(Clone, Copy)]
pub enum HeldBack {
    /// An earlier call of the turn may still take effect when the turn is posted again.
    Unsettled,
    /// An earlier write of the turn has failed, and would fail again.
    Failed,
}

impl Origin {
    pub fn new(caller: Caller, settings: Arc<Settings>) -> Self {
        Self {
            caller,
            settings,
            conversation_id: None,
            on_behalf_of: None,
            request_id: None,
            asked_at: crate::store::now(),
            trace: None,
            parent: None,
            lent_files: Vec::new(),
            memory: None,
        }
    }

    pub fn principal(&self) -> Principal<'_> {
        self.caller.principal(self.on_behalf_of.as_deref())
    }

    pub fn asker(&self) -> Asker {
        Asker::new(self.principal(), self.conversation_id.as_deref())
    }
}

impl Call {
    pub fn new(skill: impl Into<String>, arguments: impl Into<JsonText>) -> Self {
        Self { skill: skill.into(), arguments: arguments.into(), ..Self::default() }
    }

    /// Turns a call of `skillgate_call` (the tool that `mode=lazy` lists) into the call that it carries.
    /// A malformed one is left for validation.
    pub(super) fn unwrap_skillgate_call(&mut self, max_nesting: usize, repairs: &mut Vec<Repair>) {
        if self.skill.strip_prefix("functions.").unwrap_or(&self.skill) != builtin::CALL {
            return;
        }
        let mut new_repairs = Vec::new();
        let Ok(mut carried) = schema::decode(self.arguments.clone(), max_nesting, &mut new_repairs) else { return };
        let arguments = carried.take_field("arguments").unwrap_or_default();
        let takes_repeat_of = matches!(self.key_mode, KeyMode::RepeatsRefused { .. });
        let repeat_of = takes_repeat_of.then(|| repeats::take_id(&mut carried, repeats::ARGUMENT));
        // A `skillgate_call` that carries another stays wrapped, so that unwrapping twice is the same as once.
        if let Some(skill) = carried.take_field("skill").and_then(|it| it.view().as_text().map(String::from))
            && carried.json() == "{}"
            && !skill.ends_with(builtin::CALL)
        {
            (self.skill, self.arguments) = (skill, arguments);
            repairs.append(&mut new_repairs);
            if let Some(repeat_of) = repeat_of {
                self.key_mode = KeyMode::RepeatsRefused { repeat_of };
            }
        }
    }
}
