//! The executor of Python and Node skills. They run in workers: processes that import a skill once and then serve its
//! calls one at a time.

mod error_report;
mod group;
mod handle;
mod import_check;
pub mod pool;
mod protocol;

use std::sync::Arc;

use futures_util::future::BoxFuture;
use handle::CallResult;
use import_check::ImportChecks;
use pool::{Acquired, AnswerStats, Pools};

use super::{launch::Launcher, not_started, output};
use crate::{
    executor::{Attempt, Executor, Outcome},
    skill::{Diagnostic, Skill},
};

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
        let limits = &self.launcher.config.limits;
        let mut group_call = self.pools.encode_for_group(skill, &attempt);
        // An idle worker may have died unnoticed, and so may all the others of its pool. The two further tries are for
        // a call that a group leaves out, and for a new worker.
        for _ in 0..self.launcher.config.workers.max + 2 {
            let may_be_in_group = group_call.is_some();
            let mut permit = match self.pools.acquire_worker(skill, &attempt, group_call.take()).await {
                Ok(Acquired::Permit(permit)) => permit,
                Ok(Acquired::GroupResult(json)) => return output::parse(&json, limits),
                Ok(Acquired::LeftOutOfGroup) => continue,
                Err(refusal) => return refusal.into(),
            };
            // A call in a group has been sent already, so it is too late to hold it back. Only reads join groups.
            if !may_be_in_group && !attempt.host.may_start() {
                permit.unused();
                return not_started::lease_lost();
            }
            match permit.worker().call(&attempt, limits).await {
                CallResult::Answered { outcome, busy } => {
                    permit.answered(AnswerStats { busy, has_printed: !outcome.logs.is_empty() });
                    return outcome;
                }
                CallResult::Killed(outcome) => return outcome,
                CallResult::Crashed(outcome) => {
                    permit.crashed(attempt.arguments);
                    return outcome;
                }
                CallResult::Skipped => permit.unused(),
                CallResult::Undelivered => permit.crashed(attempt.arguments),
            }
        }
        not_started::unavailable("its workers end before they take a call")
    }
}

impl Executor for WorkerExecutor {
    /// Installs the skill's dependencies, and checks that its code imports.
    fn prepare<'a>(&'a self, skill: &'a Arc<Skill>) -> BoxFuture<'a, Vec<Diagnostic>> {
        Box::pin(async move {
            let mut diagnostics = self.launcher.sandbox.check(skill);
            diagnostics.extend(self.import_checks.check(skill).await.err());
            diagnostics
        })
    }

    fn run<'a>(&'a self, skill: &'a Arc<Skill>, attempt: Attempt<'a>) -> BoxFuture<'a, Outcome> {
        Box::pin(self.call_worker(skill, attempt))
    }

    fn stop(&self) -> BoxFuture<'_, ()> {
        Box::pin(self.pools.stop())
    }

    fn default_concurrency(&self) -> usize {
        self.launcher.config.workers.per_skill
    }

    /// Groups are made of the calls that wait for a worker, so a skill that takes groups lets in two groups more than
    /// can run. A skill with upstreams does not, because each waiting call would hold a slot of those upstreams.
    fn default_slots(&self, skill: &Skill) -> usize {
        let queues_for_groups = skill.own_upstreams().is_empty() && self.pools.takes_groups(skill);
        self.default_concurrency() + if queues_for_groups { 2 * group::MAX_CALLS } else { 0 }
    }
}
