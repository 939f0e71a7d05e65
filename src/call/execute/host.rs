//! Answers what an executor asks during one attempt.

use std::sync::{Arc, atomic::Ordering};

use futures_util::future::BoxFuture;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{ExecuteStage, completions::CallCompletions, running::Running};
use crate::{
    call::{lookup, parking},
    catalog::access,
    config::Config,
    envelope::{Envelope, Failure},
    executor::{ChildCall, CompletionRequest, Host, Outcome, ProgressFeed, StillRunning},
    file_info::FileInfo,
    files::{Files, NewFile},
    memory::Memory,
    principal::Principal,
    skill::Skill,
    trust::Caller,
};

pub struct AttemptHost<'a> {
    pub stage: &'a ExecuteStage,
    pub running: &'a Running<'a>,
    pub deadline: Instant,
    pub memory: Memory,
}

impl Host for AttemptHost<'_> {
    fn principal(&self) -> Principal<'_> {
        self.running.invocation.origin.principal()
    }

    fn asked_at(&self) -> chrono::DateTime<chrono::Utc> {
        self.running.invocation.origin.asked_at
    }

    fn caller(&self) -> &Caller {
        &self.running.invocation.origin.caller
    }

    fn config(&self) -> &Arc<Config> {
        &self.running.invocation.settings().config
    }

    fn may_start(&self) -> bool {
        let is_under_way = self.running.has_started.load(Ordering::Relaxed);
        (is_under_way || self.stage.require_enabled(self.running).is_ok()) && self.running.may_start()
    }

    fn watch_cancellation(&self) -> &CancellationToken {
        self.running.executor_watches_cancellation.store(true, Ordering::Relaxed);
        self.running.invocation.cancellation.token()
    }

    fn progress(&self) -> &ProgressFeed {
        &self.running.invocation.progress
    }

    fn memory(&self) -> &Memory {
        &self.memory
    }

    fn deadline(&self) -> Instant {
        self.deadline
    }

    fn nesting_level(&self) -> usize {
        self.running.invocation.nesting_level()
    }

    fn keep_place_until(&self, stopped: StillRunning) {
        *self.running.still_running.lock().unwrap() = Some(stopped);
    }

    fn files(&self) -> &Files {
        &self.stage.files
    }

    fn given_files(&self) -> &[FileInfo] {
        &self.running.call.files
    }

    fn attach(&self, files: Vec<NewFile>) -> BoxFuture<'_, Result<Vec<FileInfo>, Failure>> {
        Box::pin(async move { self.stage.files_of(self.running).attach(files).await })
    }

    fn call(&self, child: ChildCall) -> BoxFuture<'static, Envelope> {
        let timeout = self.deadline.saturating_duration_since(Instant::now());
        self.running.start_child(child, timeout, self.stage.config.limits.child_calls)
    }

    fn complete(&self, request: CompletionRequest) -> BoxFuture<'_, Outcome> {
        let completions = CallCompletions { stage: self.stage, running: self.running };
        Box::pin(async move { completions.complete(request, &self.memory, self.deadline).await })
    }

    fn hold(&self, envelope: Envelope, bytes: usize) -> BoxFuture<'_, Result<Envelope, Failure>> {
        Box::pin(parking::hold(envelope, bytes, &self.memory, &self.stage.store))
    }

    fn find_skill(&self, name: &str) -> Option<Arc<Skill>> {
        lookup::find(&self.stage.builtins, &self.running.invocation.catalog, name).skill().cloned()
    }

    fn resolve_skill(&self, name: &str) -> Result<Arc<Skill>, Failure> {
        access::skill(&self.running.invocation.catalog, self.caller(), name)
    }

    fn concurrency_of(&self, skill: &Skill) -> usize {
        self.stage.capacity.concurrency_of(skill)
    }
}
