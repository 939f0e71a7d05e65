//! The slow work that the catalog's state asks for, and the background jobs that run it.

use std::{sync::Arc, time::Duration};

use anyhow::anyhow;
use futures_util::future::BoxFuture;
use tokio::sync::Notify;

use super::{
    job::Job,
    revision::{Listed, ListingNews, ReadOutcome, Rejection, Revision, UnlistedCollection},
    scan::ScannedSource,
    view::Catalog,
};
use crate::{
    skill::{Diagnostic, Skill},
    store::revisions::KeptRevision,
};

/// Everything that the catalog's state needs from outside. `StageIo` does the real work, and unit tests fake it.
pub trait Stages: Send + Sync {
    /// Takes a snapshot of a source and loads its skills, unless its files still have `known_digest`.
    fn read(self: Arc<Self>, source: ScannedSource, known_digest: Option<String>) -> BoxFuture<'static, ReadOutcome>;

    /// Asks a collection's source what it has, and loads a skill for each of those that it serves.
    fn list_members(&self, collection: UnlistedCollection) -> BoxFuture<'_, Listed>;

    /// Installs a revision's dependencies and checks that its code can start.
    fn prepare(&self, revision: Revision) -> BoxFuture<'_, Result<Revision, Rejection>>;

    /// Installs what the scripts of an instruction skill need, and gives a warning for each failure.
    fn install_for_scripts(&self, skill: Arc<Skill>) -> BoxFuture<'_, Vec<Diagnostic>>;

    /// Asks the gate whether `new` may replace `old`. An error among the findings holds it back.
    fn review(&self, live: Arc<Catalog>, old: Option<Arc<Skill>>, new: Arc<Skill>) -> BoxFuture<'_, Vec<Diagnostic>>;

    /// Brings back a recorded revision that is not on the mount. It is loaded and prepared as a new one is.
    fn restore(self: Arc<Self>, kept: KeptRevision) -> BoxFuture<'static, anyhow::Result<Revision>>;

    /// What a skill declares and the operator does not grant.
    fn refusals(&self, skill: &Skill) -> Vec<Diagnostic>;

    /// Brings those of a revision's warnings up to date that depend on the settings, if the settings have changed.
    /// Returns whether the warnings have.
    fn recheck_warnings(&self, revision: &mut Revision) -> bool;
}

/// Starts each stage as a background job, in which a panic becomes that stage's failure.
pub struct StageRunner {
    pub stages: Arc<dyn Stages>,
    /// Notified when a job ends.
    pub wake: Arc<Notify>,
}

impl StageRunner {
    /// The read begins after `pause`, which gives an edit of several files time to finish.
    pub fn read(&self, source: ScannedSource, pause: Duration, known_digest: Option<String>) -> Job<ReadOutcome> {
        let stages = self.stages.clone();
        Job::spawn(&self.wake, ReadOutcome::Failed(internal_error()), async move {
            tokio::time::sleep(pause).await;
            stages.read(source, known_digest).await
        })
    }

    pub fn list_members(&self, collection: UnlistedCollection) -> Job<Listed> {
        let stages = self.stages.clone();
        self.follow(Box::pin(async move { stages.list_members(collection).await }))
    }

    pub fn follow(&self, next: BoxFuture<'static, Listed>) -> Job<Listed> {
        Job::spawn(&self.wake, ListingNews::Failed(internal_error()).into(), next)
    }

    pub fn prepare(&self, revision: Revision) -> Job<Result<Revision, Rejection>> {
        let stages = self.stages.clone();
        Job::spawn(&self.wake, Err(internal_error()), async move { stages.prepare(revision).await })
    }

    pub fn install_for_scripts(&self, skill: Arc<Skill>) -> Job<Vec<Diagnostic>> {
        let stages = self.stages.clone();
        let on_panic =
            Diagnostic::warning("internal-error", "the gateway failed while installing this skill's packages");
        Job::spawn(&self.wake, vec![on_panic], async move { stages.install_for_scripts(skill).await })
    }

    pub fn review(&self, live: Arc<Catalog>, old: Option<Arc<Skill>>, new: Arc<Skill>) -> Job<Vec<Diagnostic>> {
        let stages = self.stages.clone();
        Job::spawn(&self.wake, internal_error().diagnostics, async move { stages.review(live, old, new).await })
    }

    pub fn restore(&self, kept: KeptRevision) -> Job<anyhow::Result<Revision>> {
        let stages = self.stages.clone();
        let on_panic = Err(anyhow!("the gateway failed; see its log"));
        Job::spawn(&self.wake, on_panic, async move { stages.restore(kept).await })
    }

    /// Asks again what the operator makes of a prepared revision. Returns whether the answer has changed.
    pub fn check_grants(&self, revision: &mut Revision) -> bool {
        let refusals = if revision.skill.needs_grants() { self.stages.refusals(&revision.skill) } else { Vec::new() };
        (std::mem::replace(&mut revision.refusals, refusals) != revision.refusals)
            | self.stages.recheck_warnings(revision)
    }
}

fn internal_error() -> Rejection {
    let diagnostic = Diagnostic::error("internal-error", "the gateway failed while loading this skill")
        .hint("the gateway's log has the cause; please report it");
    Rejection { diagnostics: vec![diagnostic], ..Rejection::default() }
}
