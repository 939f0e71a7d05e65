//! A call while its skill runs, and the children that it starts.

use std::{
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    time::Duration,
};

use futures_util::future::BoxFuture;

use super::meter::Meter;
use crate::{
    call::{
        cancellation,
        claim::{ClaimState, Reservations},
        compose::Parent,
        draft::Draft,
        guards::ValidCall,
        invocation::Invocation,
        keys::{ForwardedKey, KeyMode},
        request::{Call, Origin},
    },
    effect::Effect,
    envelope::{Code, Envelope, Failure},
    executor::{ChildCall, Outcome, StillRunning},
    file_info::FileInfo,
    store::Progress,
};

/// Sends a child down the call path from its top, on its parent's catalog.
pub type StartChild<'a> = dyn Fn(&Arc<Origin>, Call) -> BoxFuture<'static, Envelope> + Sync + 'a;

pub struct Running<'a> {
    pub invocation: &'a Invocation,
    pub draft: &'a Draft,
    pub call: &'a ValidCall,
    pub reservations: &'a Reservations,
    /// Set by an attempt that has timed out, if its code runs on.
    pub still_running: Mutex<Option<StillRunning>>,
    pub attached: Mutex<Attached>,
    pub meter: Meter,
    /// Whether the attempt in progress ends by itself when the call is cancelled.
    pub executor_watches_cancellation: AtomicBool,
    /// Whether an executor has been told that the skill may get the call.
    pub has_started: AtomicBool,
    start_child: &'a StartChild<'a>,
    /// Most calls have no children, so this is created by the first of them.
    children: OnceLock<Children>,
}

/// The files that the latest attempt has attached.
#[derive(Default)]
pub struct Attached {
    pub files: Vec<FileInfo>,
    /// These two also count the files that are still being stored.
    pub count: usize,
    pub bytes: u64,
}

/// What a call's steps and nested calls share.
struct Children {
    parent: Arc<Parent>,
    origin: Arc<Origin>,
    /// How many nested calls have been started. It numbers them, starting at 1.
    nested_calls: AtomicUsize,
}

impl<'a> Running<'a> {
    pub fn new(
        invocation: &'a Invocation,
        draft: &'a Draft,
        call: &'a ValidCall,
        reservations: &'a Reservations,
        start_child: &'a StartChild<'a>,
    ) -> Self {
        Self {
            invocation,
            draft,
            call,
            reservations,
            still_running: Mutex::default(),
            attached: Mutex::default(),
            meter: Meter::default(),
            executor_watches_cancellation: AtomicBool::new(false),
            has_started: AtomicBool::new(false),
            start_child,
            children: OnceLock::new(),
        }
    }

    /// This call as its children know it, if it has had any.
    pub fn as_parent(&self) -> Option<&Parent> {
        self.children.get().map(|children| &*children.parent)
    }

    /// Whether this call, or one below it, has cost tokens or is waiting for a model.
    pub fn has_spent_tokens(&self) -> bool {
        self.meter.has_spent() || self.as_parent().is_some_and(Parent::has_spent_tokens)
    }

    /// Answers `Host::may_start`.
    pub fn may_start(&self) -> bool {
        let (cancellation, skill) = (&self.invocation.cancellation, &self.call.skill);
        // A pipeline writes nothing itself. It shares its cancellation with its steps, and so starts with the first that may.
        let may_write = skill.is_possible_write() && skill.pipeline().is_none();
        let may_start = self.reservations.claim.may_start()
            && if may_write { cancellation.start_write() } else { !cancellation.is_cancelled() };
        self.has_started.fetch_or(may_start, Ordering::Relaxed);
        may_start
    }

    /// Returns when the call has been cancelled, unless its executor is about to end the attempt for that reason.
    pub async fn must_be_dropped(&self) {
        self.invocation.cancellation.cancelled().await;
        if self.executor_watches_cancellation.load(Ordering::Relaxed) {
            std::future::pending().await
        }
    }

    /// The outcome of a call that has been cancelled. Nothing but reads can have started.
    pub fn cancelled(&self) -> Outcome {
        let has_started = self.has_started.load(Ordering::Relaxed);
        Outcome::new(Err(cancellation::failure()), if has_started { Effect::NoEffect } else { Effect::NotStarted })
    }

    /// The latest report, without the values that this call, or a child so far, has shown to be sensitive.
    pub fn progress_to_record(&self) -> Option<Progress> {
        let (mut progress, mut sensitive) = (self.invocation.progress.latest()?, self.draft.all_sensitive());
        self.as_parent().inspect(|parent| sensitive.add(&parent.dependencies().sensitive));
        progress.message.iter_mut().for_each(|message| sensitive.mask().excerpt(message));
        Some(progress.shortened())
    }

    pub fn take_still_running(&self) -> Option<StillRunning> {
        self.still_running.lock().unwrap().take()
    }

    pub fn take_attached(&self) -> Vec<FileInfo> {
        std::mem::take(&mut self.attached.lock().unwrap().files)
    }

    pub fn into_parent(self) -> Option<Arc<Parent>> {
        self.children.into_inner().map(|children| children.parent)
    }

    /// Starts a child at once. `max_calls` bounds all the calls below one root.
    pub fn start_child(&self, child: ChildCall, timeout: Duration, max_calls: usize) -> BoxFuture<'static, Envelope> {
        let Children { parent, origin, nested_calls } = self.children.get_or_init(|| self.become_parent());
        let is_step = child.step.is_some();
        let (position, reason, sensitive_result) = match child.step {
            Some(step) => (step.position.clone(), Some(format!("step {}", step.position)), step.sensitive_result),
            None => ((nested_calls.fetch_add(1, Ordering::Relaxed) + 1).to_string(), None, Vec::new()),
        };
        let refusal = (parent.count_call() > max_calls).then(|| {
            let message = format!("One call may have {max_calls} calls below it (`limits.child_calls`).");
            Failure::new(Code::TooLarge, message)
        });
        let call = Call {
            key_mode: KeyMode::Child { position },
            timeout: Some(timeout),
            reason,
            sensitive_result,
            refusal,
            memory: child.memory,
            is_step,
            cancellation: Some(self.invocation.cancellation.clone()),
            ..Call::new(child.skill, child.arguments)
        };
        (self.start_child)(origin, call)
    }

    fn become_parent(&self) -> Children {
        let Self { invocation, draft, call, reservations, .. } = self;
        let mut sensitive = draft.all_sensitive();
        sensitive.values.extend(call.secrets.values().values().cloned());
        let parent = Arc::new(Parent {
            id: invocation.id.clone(),
            skill: call.skill.clone(),
            grandparent: invocation.parent().cloned(),
            contested_slots: reservations.slots.contested.clone(),
            approval: draft.record.approval.clone().filter(|_| call.skill.pipeline().is_some()),
            key: call.keys.forwarded().cloned().unwrap_or_else(|| ForwardedKey::Opaque(invocation.id.clone())),
            covers_children: call.keys.is_keyed() || call.keys.is_waived,
            sensitive,
            used_tokens: call.secrets.used_tokens(),
            has_running_record: !matches!(reservations.claim, ClaimState::Unneeded),
            arguments: draft.record.arguments.clone().into(),
            subtree: Default::default(),
            children: Default::default(),
        });
        let trace = invocation.span.as_ref().map(|span| span.trace.clone());
        let origin = Arc::new(Origin { trace, parent: Some(parent.clone()), ..Origin::clone(&invocation.origin) });
        Children { parent, origin, nested_calls: AtomicUsize::new(0) }
    }
}
