//! The one interface between the call path and everything that runs a skill.
//!
//! An executor makes one attempt and states its effect. Guards, keys, retries and records belong to the call path, so
//! every kind of skill gets them alike.

mod attempt;
mod host;
mod outcome;
mod progress;

use std::{collections::HashSet, sync::Arc};

pub use attempt::{Attempt, Context};
use futures_util::future::BoxFuture;
pub use host::{ChildCall, CompletionRequest, Host, StepOptions, StillRunning};
pub use outcome::{Outcome, Output};
pub use progress::{ProgressFeed, ProgressFollower};

use crate::skill::{Diagnostic, Skill};

/// How many calls of a skill that needs no process may run at once.
const UNPOOLED_CONCURRENCY: usize = 128;

pub trait Executor: Send + Sync {
    /// Gets a new revision ready, before it has any call. An error among the diagnostics keeps it from serving.
    fn prepare<'a>(&'a self, _skill: &'a Arc<Skill>) -> BoxFuture<'a, Vec<Diagnostic>> {
        Box::pin(async { Vec::new() })
    }

    /// Makes one attempt. Dropping the future must stop the skill, because that is how the call path interrupts it.
    fn run<'a>(&'a self, skill: &'a Arc<Skill>, attempt: Attempt<'a>) -> BoxFuture<'a, Outcome>;

    /// Drops whatever the executor keeps for revisions other than these. A call that has begun may still run one of
    /// those.
    fn retain(&self, _live_revisions: &HashSet<String>) {}

    /// Ends whatever the executor keeps running between calls. The gateway calls it once, after the last call.
    fn stop(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }

    /// Whether all the skill's recent calls have ended within milliseconds.
    fn is_brief(&self, _skill: &Skill) -> bool {
        false
    }

    /// How many calls of a skill that states no `concurrency` can run at once.
    fn default_concurrency(&self, _skill: &Skill) -> usize {
        UNPOOLED_CONCURRENCY
    }

    /// How many calls of such a skill the call path lets in at once. It is more than can run where the executor gains
    /// from having a queue of its own.
    fn default_slots(&self, skill: &Skill) -> usize {
        self.default_concurrency(skill)
    }
}

/// What an `overloaded` answer adds when the call was waiting for a worker.
pub const WORKERS_ARE_BUSY: &str =
    "Its workers are busy: its author can let each serve more calls at once with `calls_per_worker`.";
