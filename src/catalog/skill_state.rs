//! The state of one skill of a source: how far its newest revision has come, and its last good revision.

mod script_install;

use std::{sync::Arc, time::Duration};

use script_install::ScriptInstall;

use super::{
    held_definition::HeldDefinition,
    job::{Job, RetryTimer},
    location::SkillId,
    revision::{Rejection, Revision},
    stages::StageRunner,
    view::Catalog,
};
use crate::{
    disk::FreeSpace,
    skill::{Diagnostic, Skill},
    store::revisions::LastGood,
};

/// How far the revision on the mount has come.
pub enum Latest {
    Unread,
    Preparing,
    Prepared(Revision),
    Rejected(Rejection),
}

/// What stands between a prepared revision and its promotion to last good revision.
pub enum Promotion {
    Undecided,
    /// It is a pipeline whose steps have these errors.
    Unlinked(Vec<Diagnostic>),
    AwaitingGate,
    Allowed,
}

struct Preparation {
    revision: Revision,
    job: Job<Result<Revision, Rejection>>,
}

pub struct SkillState {
    pub id: SkillId,
    /// The best guess at the skill's name, which is shown while no revision serves.
    pub name: String,
    /// False while the mount cannot say whether the skill's source exists. The source keeps this up to date.
    pub is_reachable: bool,
    pub latest: Latest,
    pub promotion: Promotion,
    /// The revision that serves, provided that it holds its name and its secrets are granted.
    pub last_good: Option<Revision>,
    /// What a remote source now says of the skill, if that is not what it serves with.
    pub held: Option<Arc<HeldDefinition>>,
    /// The revision that this replica last put in the store, or found there when it first saw the source.
    pub recorded: Option<String>,
    /// The last revision that became the good one by coming from the mount, rather than from the store.
    promoted: Option<String>,
    preparation: Option<Preparation>,
    review: Option<Job<Vec<Diagnostic>>>,
    /// When to try a rejected revision again.
    retry: RetryTimer,
    restore: Option<Job<anyhow::Result<Revision>>>,
    restore_retry: RetryTimer,
    /// Why the last attempt to restore failed. It stays set during the next attempt.
    restore_error: Option<String>,
    /// The skill serves meanwhile, so this does not make it busy.
    script_install: ScriptInstall,
}

impl SkillState {
    pub fn new(id: SkillId, name: String) -> Self {
        Self {
            id,
            name,
            is_reachable: true,
            latest: Latest::Unread,
            promotion: Promotion::Undecided,
            last_good: None,
            held: None,
            recorded: None,
            promoted: None,
            preparation: None,
            review: None,
            retry: RetryTimer::default(),
            restore: None,
            restore_retry: RetryTimer::default(),
            restore_error: None,
            script_install: ScriptInstall::default(),
        }
    }

    /// Takes in what a read of the source gave for this skill, and starts to prepare a new revision.
    pub fn load(&mut self, loaded: Result<Revision, Rejection>, runner: &StageRunner) {
        let revision = match loaded {
            Ok(revision) => revision,
            Err(rejection) => return self.fail_to_load(rejection),
        };
        // A source is also read again to retry another of its skills, which must not disturb this one.
        if self.preparing().or(self.newest()).is_some_and(|loaded| loaded.is_same_as(&revision)) {
            return;
        }
        self.name.clone_from(&revision.skill.name);
        self.review = None;
        if let Some(good) = self.last_good.clone().filter(|good| good.is_same_as(&revision)) {
            (self.latest, self.preparation) = (Latest::Prepared(good), None);
            return;
        }
        // An acceptance brings another definition with the same files.
        if !self.is_retry_of(&revision.digest) || self.held.is_some() {
            self.latest = Latest::Preparing;
        }
        self.preparation = Some(Preparation { job: runner.prepare(revision.clone()), revision });
    }

    /// Rejects what is on the mount, and cancels the work on the revision before it.
    pub fn fail_to_load(&mut self, rejection: Rejection) {
        self.cancel_work();
        // Nothing is kept to fall back on, or the next edit would bring back the revision that was switched off.
        if rejection.is_disabled() {
            (self.last_good, self.promoted, self.recorded, self.restore, self.restore_error) = Default::default();
        }
        self.reject(rejection, None);
    }

    /// Whether its manifest says `enabled: false`.
    pub fn is_disabled(&self) -> bool {
        matches!(&self.latest, Latest::Rejected(rejection) if rejection.is_disabled())
    }

    /// A new member stays held, because that is what hides its unreviewed name from agents.
    fn cancel_work(&mut self) {
        (self.preparation, self.review) = (None, None);
        self.held.take_if(|held| !held.is_new);
    }

    /// Notes that the source's files have become a collection with this digest, whose members are being listed.
    pub fn await_listing(&mut self, digest: &String) {
        if !self.is_retry_of(digest) && self.loaded_digest() != Some(digest) {
            (self.latest, self.preparation, self.review) = (Latest::Preparing, None, None);
        }
    }

    /// Whether these files are the ones that were last rejected. That failure then stays in view during the retry.
    fn is_retry_of(&self, digest: &String) -> bool {
        matches!(&self.latest, Latest::Rejected(last) if last.digest.as_ref() == Some(digest))
    }

    /// A listing that fails may depend on the machine or the network, as a preparation does, so it is tried again.
    pub fn fail_to_list(&mut self, rejection: Rejection) {
        self.cancel_work();
        self.reject(rejection, Some(Duration::from_mins(1)));
    }

    /// Takes in the results of the jobs that have ended. Returns whether there were any.
    pub fn advance(&mut self) -> bool {
        let mut changed = false;
        if let Some(prepared) = self.preparation.as_mut().and_then(|preparation| preparation.job.try_result()) {
            self.preparation = None;
            match prepared {
                Ok(revision) => (self.latest, self.promotion) = (Latest::Prepared(revision), Promotion::Undecided),
                // What fails here may depend on the machine or the network, so it is always tried again in the end.
                Err(rejection) => self.reject(rejection, Some(Duration::from_mins(1))),
            }
            changed = true;
        }
        if let Some(findings) = Job::take_finished(&mut self.review) {
            self.finish_review(findings);
            changed = true;
        }
        if let Some(restored) = Job::take_finished(&mut self.restore) {
            self.restore_error = restored.as_ref().err().map(|error| format!("{error:#}"));
            match restored {
                Ok(revision) => self.last_good = Some(revision),
                Err(_) => self.restore_retry.fail_transiently(),
            }
            changed = true;
        }
        changed
    }

    /// Keeps the packages of the last good revision's scripts installed. Returns whether its warnings have changed.
    pub fn advance_script_install(&mut self, runner: &StageRunner) -> bool {
        self.script_install.advance(self.last_good.as_ref().map(|good| &good.skill), runner)
    }

    /// Returns true once for each rejection, when it is time to read the source again.
    pub fn take_due_retry(&mut self) -> bool {
        self.retry.take_due() && matches!(self.latest, Latest::Rejected(_))
    }

    /// Brings the next tries forward if room has been freed on the state directory's disk.
    pub fn watch_free_space(&mut self, measure: impl Fn() -> FreeSpace) {
        self.retry.watch_free_space(&measure);
        self.restore_retry.watch_free_space(&measure);
        self.script_install.retry.watch_free_space(&measure);
    }

    pub fn reset_retries(&mut self) {
        (self.retry, self.restore_retry) = Default::default();
        self.script_install.retry_now();
    }

    /// Asks again whether the operator grants what the skill declares. Returns whether the answer changed.
    pub fn check_grants(&mut self, runner: &StageRunner) -> bool {
        let latest = if let Latest::Prepared(revision) = &mut self.latest { Some(revision) } else { None };
        latest.into_iter().chain(&mut self.last_good).fold(false, |changed, it| runner.check_grants(it) | changed)
    }

    /// The prepared revision that is waiting to become the last good one, if there is one.
    pub fn candidate(&self) -> Option<&Revision> {
        let Latest::Prepared(latest) = &self.latest else { return None };
        let is_new = self.promoted.as_ref() != Some(&latest.skill.revision) || !self.is_current();
        (is_new && self.is_reachable && latest.is_granted()).then_some(latest)
    }

    /// Whether nothing but a conflict of names can keep the candidate from being promoted.
    pub fn may_promote(&self) -> bool {
        matches!(self.promotion, Promotion::Allowed) || self.is_current()
    }

    /// The candidate, if it has neither passed the checks for promotion nor is with the gate.
    pub fn unchecked_candidate(&self) -> Option<&Revision> {
        self.candidate().filter(|_| !self.may_promote() && self.review.is_none())
    }

    /// Whether the candidate is with the gate, or on its way there.
    pub fn is_under_review(&self) -> bool {
        self.review.is_some()
            || self.unchecked_candidate().is_some() && !matches!(self.promotion, Promotion::Unlinked(_))
    }

    /// Whether the mount's revision is on its way, with nothing known against it.
    pub fn is_pending(&self) -> bool {
        let awaits_steps = self.link_errors().is_some_and(|errors| errors.iter().all(|error| error.is_transient));
        matches!(self.latest, Latest::Preparing) || self.is_under_review() || awaits_steps
    }

    /// Whether there is no last good revision, and no attempt to restore one has failed.
    pub fn may_restore(&self) -> bool {
        self.last_good.is_none() && self.restore_error.is_none()
    }

    /// Sends a candidate that awaits the gate there. `live` must hold every skill that a pipeline was linked to.
    pub fn start_review(&mut self, runner: &StageRunner, live: &Arc<Catalog>) {
        if let (Promotion::AwaitingGate, Some(new)) = (&self.promotion, self.unchecked_candidate()) {
            let old = self.last_good.as_ref().map(|good| good.skill.clone());
            self.review = Some(runner.review(live.clone(), old, new.skill.clone()));
        }
    }

    /// Makes the candidate the last good revision.
    pub fn promote(&mut self) {
        if let Some(revision) = self.candidate().cloned() {
            self.promoted = Some(revision.skill.revision.clone());
            self.last_good = Some(revision);
            (self.restore, self.restore_error) = (None, None);
        }
    }

    /// Starts to restore the store's revision if the mount has nothing better. Returns whether it started.
    pub fn fall_back(&mut self, recorded: &LastGood, runner: &StageRunner) -> bool {
        let is_other = |digest: &String| *digest != recorded.digest;
        let is_wanted = match &self.latest {
            _ if self.is_disabled() => false,
            _ if !self.is_reachable => true,
            Latest::Unread => false,
            Latest::Preparing => {
                self.last_good.is_none() && self.preparing().is_none_or(|it| !it.is_recorded_as(recorded))
            }
            Latest::Prepared(latest) => self.last_good.is_none() && !latest.is_recorded_as(recorded),
            Latest::Rejected(rejection) => rejection.is_remote || rejection.digest.iter().all(is_other),
        };
        // A revision that this replica has yet to record is newer than the store's.
        let starts = is_wanted
            && self.last_good.iter().all(|good| is_other(&good.digest))
            && self.unrecorded().is_none()
            && self.restore.is_none()
            && !self.restore_retry.is_waiting();
        if starts {
            self.restore = Some(runner.restore(recorded.kept()));
        }
        starts
    }

    /// The last good revision, if it came from the mount and this replica has not put it in the store.
    pub fn unrecorded(&self) -> Option<&Revision> {
        self.last_good.as_ref().filter(|good| {
            let revision = Some(&good.skill.revision);
            self.promoted.as_ref() == revision && self.recorded.as_ref() != revision
        })
    }

    /// Whether the last good revision is the one that was last read from the mount.
    pub fn is_current(&self) -> bool {
        let Latest::Prepared(latest) = &self.latest else { return false };
        self.last_good.as_ref().is_some_and(|good| good.is_same_as(latest))
    }

    /// Whether a first attempt to restore is under way.
    pub fn is_restoring(&self) -> bool {
        self.restore.is_some() && self.restore_error.is_none()
    }

    pub fn is_busy(&self) -> bool {
        self.preparation.is_some() || self.restore.is_some() || self.is_under_review()
    }

    /// The newest revision from the mount, whether or not it is prepared, unless it was rejected.
    pub fn newest(&self) -> Option<&Revision> {
        match &self.latest {
            Latest::Prepared(revision) => Some(revision),
            Latest::Preparing => self.preparing(),
            Latest::Unread | Latest::Rejected(_) => None,
        }
    }

    /// The digest of the files that this skill has no need to load again.
    pub fn loaded_digest(&self) -> Option<&String> {
        self.preparing().or(self.newest()).map(|revision| &revision.digest)
    }

    /// Every revision that serves, or may soon.
    pub fn revisions_in_use(&self) -> impl Iterator<Item = &Arc<Skill>> {
        let waiting = self.preparing().or(self.newest().filter(|_| !self.is_current()));
        self.last_good.iter().chain(waiting).map(|revision| &revision.skill)
    }

    /// What the author should know about this skill, apart from conflicts of names and the state of its source.
    pub fn diagnostics(&self) -> Vec<Diagnostic> {
        let mut diagnostics = match (&self.latest, self.newest()) {
            (Latest::Rejected(rejection), _) => rejection.diagnostics.clone(),
            (_, Some(revision)) => [&revision.refusals[..], &revision.warnings].concat(),
            (_, None) => Vec::new(),
        };
        diagnostics.extend(self.link_errors().into_iter().flatten().filter(|error| !error.is_transient).cloned());
        let refusals = self.last_good.iter().flat_map(Revision::objections);
        diagnostics.extend(refusals.filter(|refusal| !diagnostics.contains(refusal)).cloned().collect::<Vec<_>>());
        diagnostics.extend(self.held.iter().map(|held| held.diagnostic(&self.name)));
        diagnostics.extend(self.script_install.warnings.iter().cloned());
        if let Some(error) = &self.restore_error {
            let message = format!("the last good revision cannot be restored: {error}");
            diagnostics.push(Diagnostic::warning("not-restored", message));
        }
        diagnostics
    }

    fn preparing(&self) -> Option<&Revision> {
        self.preparation.as_ref().map(|preparation| &preparation.revision)
    }

    fn link_errors(&self) -> Option<&[Diagnostic]> {
        match (&self.promotion, self.unchecked_candidate()) {
            (Promotion::Unlinked(errors), Some(_)) => Some(errors),
            _ => None,
        }
    }

    fn finish_review(&mut self, findings: Vec<Diagnostic>) {
        let Latest::Prepared(revision) = &mut self.latest else { return };
        revision.warnings.extend(findings);
        self.promotion = Promotion::Allowed;
        if revision.warnings.iter().any(Diagnostic::is_error) {
            let rejection = revision.clone().into();
            // An eval case can also fail because a service is down, so the revision gets another try.
            self.reject(rejection, Some(Duration::from_mins(1)));
        }
    }

    /// A transient failure is soon tried again. Any other is tried after `retry_after`, or never without one.
    fn reject(&mut self, rejection: Rejection, retry_after: Option<Duration>) {
        if rejection.diagnostics.iter().any(|diagnostic| diagnostic.is_transient) {
            self.retry.fail_transiently();
        } else if let Some(first) = retry_after {
            self.retry.fail(first, Duration::from_hours(1));
        }
        if let Some(name) = &rejection.name {
            self.name.clone_from(name);
        }
        self.latest = Latest::Rejected(rejection);
    }
}
