//! The facts about a call that are fixed when it arrives. Every stage reads them, and none can change them.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use tokio::time::Instant;

use super::{
    cancellation::Cancellation,
    compose::Parent,
    request::{Call, Origin},
};
use crate::{
    catalog::Catalog, executor::ProgressFeed, memory::Memory, settings::Settings, skill::SensitivePath, store::Record,
    telemetry::Span,
};

pub struct Invocation {
    /// The id of the call's record.
    pub id: String,
    pub started_at: DateTime<Utc>,
    /// The same moment on the monotonic clock, which measures the call's duration.
    pub started: Instant,
    pub origin: Arc<Origin>,
    /// One catalog serves the call and its children from start to end, whatever is edited meanwhile.
    pub catalog: Arc<Catalog>,
    pub span: Option<Span>,
    /// A root has its deadline from the caller's `timeout_ms`, and a child from its parent.
    pub deadline: Option<Instant>,
    /// When a caller that sent `Prefer: respond-async`, or that takes MCP tasks, wants an answer, even if the call is
    /// still running.
    pub answer_at: Option<Instant>,
    /// For a pipeline's step, the fields of its envelope that a later step takes as an `x-sensitive` argument.
    pub sensitive_result: Vec<SensitivePath>,
    /// Reserves memory in this call's name.
    pub memory: Memory,
    pub cancellation: Cancellation,
    pub progress: ProgressFeed,
}

impl Invocation {
    pub fn begin(origin: Arc<Origin>, catalog: Arc<Catalog>, call: &Call, span: Option<Span>, memory: &Memory) -> Self {
        let (started, (id, started_at)) = (Instant::now(), Record::new_id());
        let deadline = call.timeout.and_then(|timeout| started.checked_add(timeout));
        let memory = match (memory.for_caller(&origin.caller.name), &origin.parent) {
            (memory, Some(parent)) => memory.for_call(parent.root().id.as_str().into(), deadline),
            (memory, None) => memory.for_call(id.as_str().into(), None),
        };
        Self {
            id,
            started_at,
            started,
            origin,
            catalog,
            span,
            deadline,
            memory,
            answer_at: call.answer_after.and_then(|wait| started.checked_add(wait)),
            sensitive_result: call.sensitive_result.clone(),
            cancellation: call.cancellation.clone().unwrap_or_default(),
            progress: call.progress.clone().unwrap_or_default(),
        }
    }

    pub fn settings(&self) -> &Settings {
        &self.origin.settings
    }

    pub fn parent(&self) -> Option<&Arc<Parent>> {
        self.origin.parent.as_ref()
    }

    pub fn is_root(&self) -> bool {
        self.parent().is_none()
    }

    /// How many workers above this call are waiting for it.
    pub fn nesting_level(&self) -> usize {
        self.parent().map_or(0, |parent| parent.nesting_level())
    }

    /// `limit`, or the call's deadline if that comes first.
    pub fn cap_at_deadline(&self, limit: Instant) -> Instant {
        self.deadline.map_or(limit, |deadline| deadline.min(limit))
    }

    /// Whether nobody waits for this call any more: its deadline has passed, or a call above it has ended.
    pub fn is_overdue(&self) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= Instant::now())
            || self.parent().is_some_and(|parent| parent.has_ended())
    }
}
