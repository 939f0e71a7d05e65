//! The executor of Python and Node skills. They run in workers: processes that import a skill once and then serve its
//! calls, `calls_per_worker` at a time.

mod completions;
mod connection;
mod error_report;
mod exchange;
mod handle;
mod import_check;
mod past_credentials;
pub mod pool;
mod protocol;
mod requests;
mod start;
mod usage;

use std::sync::Arc;

use futures_util::future::BoxFuture;
use handle::Worker;
use import_check::ImportChecks;
use pool::{Pools, ProcessKind};

use super::{files::InputCopies, launch::Launcher, not_started};
use crate::{
    envelope::Failure,
    executor::{Attempt, Executor, Outcome},
    skill::{Diagnostic, Skill},
};

/// A call holds its slot while its claim and its outcome are committed, which takes far longer than a quick call does.
/// So a quick skill lets in this many more calls than can run, to keep its workers busy and those commits shared.
const QUICK_SKILL_EXTRA_SLOTS: usize = 64;

pub struct WorkerExecutor {
    launcher: Arc<Launcher>,
    pools: Arc<Pools>,
    pub import_checks: ImportChecks,
}

impl WorkerExecutor {
    pub fn new(launcher: Arc<Launcher>, pools: Arc<Pools>) -> Self {
        Self { import_checks: ImportChecks::new(launcher.clone()), launcher, pools }
    }

    /// Gets a worker and calls it. A call that certainly did not reach the skill asks for another worker, within the
    /// same attempt.
    async fn call_worker(&self, skill: &Arc<Skill>, attempt: Attempt<'_>) -> Outcome {
        let config = &self.launcher.config;
        // An idle worker may have died unnoticed, and so may all the others of its pool. The last try is for a new one.
        for _ in 0..=config.workers.max {
            let permit = match self.pools.acquire(skill, &attempt, ProcessKind::Worker).await {
                Ok(permit) => permit,
                Err(refusal) => return refusal.into(),
            };
            let copies = match copy_files(permit.worker(), &attempt).await {
                Ok(copies) => copies,
                // A directory that is made again would be closed to this worker, so dropping the permit retires it.
                Err(_) if !permit.worker().input_dir.path().exists() => continue,
                Err(failure) => {
                    permit.unused();
                    return Outcome::not_started(failure);
                }
            };
            if !attempt.host.may_start() {
                permit.unused();
                return not_started::lease_lost();
            }
            if let Some(outcome) = exchange::run(permit, skill, &attempt, copies, &config.limits).await {
                return self.launcher.sandbox.explain_outcome(skill, attempt.context.project, outcome);
            }
        }
        not_started::unavailable("its workers end before they take a call")
    }
}

async fn copy_files(worker: &Worker, attempt: &Attempt<'_>) -> Result<InputCopies, Failure> {
    match attempt.host.given_files() {
        [] => Ok(InputCopies::default()),
        _ => Box::pin(InputCopies::make(&worker.input_dir, attempt)).await,
    }
}

impl Executor for WorkerExecutor {
    /// Installs the skill's dependencies, and checks that its code imports.
    fn prepare<'a>(&'a self, skill: &'a Arc<Skill>) -> BoxFuture<'a, Vec<Diagnostic>> {
        Box::pin(async move {
            let mut diagnostics = self.launcher.sandbox.check(skill);
            diagnostics.extend(self.import_checks.check(skill).await);
            diagnostics
        })
    }

    fn run<'a>(&'a self, skill: &'a Arc<Skill>, attempt: Attempt<'a>) -> BoxFuture<'a, Outcome> {
        Box::pin(self.call_worker(skill, attempt))
    }

    fn stop(&self) -> BoxFuture<'_, ()> {
        Box::pin(self.pools.stop())
    }

    fn is_brief(&self, skill: &Skill) -> bool {
        self.pools.is_brief(skill)
    }

    fn default_concurrency(&self, skill: &Skill) -> usize {
        self.launcher.config.workers.per_skill.saturating_mul(skill.calls_per_worker)
    }

    /// A skill with upstreams gets no extra slots, because each waiting call would hold a slot of those upstreams.
    fn default_slots(&self, skill: &Skill) -> usize {
        let has_extra = skill.own_upstreams().is_empty() && self.pools.is_quick(skill);
        self.default_concurrency(skill).saturating_add(if has_extra { QUICK_SKILL_EXTRA_SLOTS } else { 0 })
    }
}
