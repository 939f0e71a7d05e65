//! One place on a mount: what is there now, and the last revision from there that was good.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    job::{Backoff, Job},
    scan::Found,
    stages::{Captured, Rejection, Revision, Stages},
    view::Catalog,
};
use crate::{
    skill::{Diagnostic, Skill},
    store::revisions::LastGood,
};

/// A file that disappears is often being replaced, so its absence must last this many times `scan.settle`.
const SETTLES_PER_REMOVAL: u32 = 3;
/// After this many changes in a row without a pause, the author is told why nothing loads.
const RESTLESS: u32 = 8;

#[derive(Clone, PartialEq)]
pub enum Presence {
    Present,
    Missing(Instant),
    /// The mount cannot say, for this reason.
    Unknown(String),
}

/// How far the mount's present content has come.
pub enum Latest {
    Unread,
    Preparing,
    Prepared(Revision),
    Rejected(Rejection),
}

/// How far a prepared revision is with its clearance.
pub enum Clearance {
    Undecided,
    Unlinked(Vec<Diagnostic>),
    /// The gate has to see it.
    Due,
    Clear,
}

pub struct Source {
    /// The best guess, for when no revision serves.
    pub name: String,
    pub presence: Presence,
    pub latest: Latest,
    pub clearance: Clearance,
    review: Option<Job<Vec<Diagnostic>>>,
    pub good: Option<Revision>,
    /// The revision that this replica last put in the store, or found there at its start.
    pub recorded: Option<String>,
    /// The revision that last came from the mount, rather than from the store.
    promoted: Option<String>,
    /// The number of the scan that started the last capture.
    pub scan: u64,
    pub busy_since: Option<Instant>,
    /// `None` when the next scan must capture it whatever it finds.
    found: Option<Found>,
    file_count: usize,
    interruptions: u32,
    capture: Option<Job<Captured>>,
    /// The revision that `prepare` works on.
    candidate: Option<Revision>,
    prepare: Option<Job<Result<Revision, Rejection>>>,
    retry: Backoff,
    restore: Option<Job<anyhow::Result<Revision>>>,
    restore_retry: Backoff,
    restore_error: Option<String>,
}

impl Source {
    pub fn new(name: String, presence: Presence) -> Self {
        Self {
            name,
            presence,
            latest: Latest::Unread,
            clearance: Clearance::Undecided,
            review: None,
            good: None,
            recorded: None,
            promoted: None,
            scan: 0,
            busy_since: None,
            found: None,
            file_count: 0,
            interruptions: 0,
            capture: None,
            candidate: None,
            prepare: None,
            retry: Backoff::default(),
            restore: None,
            restore_retry: Backoff::default(),
            restore_error: None,
        }
    }

    /// Scan number `scan` found it. With `force`, it is read again even if it looks the same. True if that is news.
    pub fn see(&mut self, found: Found, scan: u64, force: bool, stages: &Arc<Stages>) -> bool {
        let is_same = self.found.as_ref().is_some_and(|known| known.fingerprint == found.fingerprint);
        let (age, file_count) = (found.age, found.file_count);
        // Kept even when it is the same, because the roots may now resolve to other paths.
        self.found = Some(found);
        self.presence = Presence::Present;
        if is_same && !force {
            return false;
        }
        let settle = stages.config.scan.settle;
        let pause = if file_count < self.file_count {
            settle * SETTLES_PER_REMOVAL
        } else if scan == 1 || is_same {
            settle.saturating_sub(age)
        } else {
            // The files' own times cannot be trusted here: a file server has another clock, and `mv` keeps them.
            settle
        };
        self.interruptions += u32::from(self.capture.is_some() && !is_same);
        self.scan = scan;
        (self.retry, self.restore_retry) = Default::default();
        self.start_capture(pause, stages);
        true
    }

    /// The scan did not find it. `reason` is set if the scan could not have. True if that is news.
    pub fn miss(&mut self, reason: Option<String>) -> bool {
        let presence = match (reason, &self.presence) {
            (Some(reason), _) => Presence::Unknown(reason),
            (None, Presence::Missing(since)) => Presence::Missing(*since),
            (None, _) => Presence::Missing(Instant::now()),
        };
        (self.found, self.capture) = (None, None);
        std::mem::replace(&mut self.presence, presence) != self.presence
    }

    pub fn is_deleted(&self, settle: Duration) -> bool {
        matches!(self.presence, Presence::Missing(since) if since.elapsed() >= settle * SETTLES_PER_REMOVAL)
    }

    /// Takes in the work that has ended, and starts what follows from it. True if anything changed.
    pub fn advance(&mut self, stages: &Arc<Stages>, needs_scan: &mut bool) -> bool {
        let mut changed = false;
        if let Some(captured) = Job::finished(&mut self.capture) {
            *needs_scan |= matches!(captured, Captured::Moved);
            self.captured(captured, stages);
            changed = true;
        }
        if let Some(prepared) = Job::finished(&mut self.prepare) {
            self.candidate = None;
            match prepared {
                Ok(revision) => (self.latest, self.clearance) = (Latest::Prepared(revision), Clearance::Undecided),
                // What fails here may depend on the machine or the network, so it is always tried again in the end.
                Err(rejection) => self.reject(rejection, Some(Duration::from_mins(1))),
            }
            changed = true;
        }
        if let Some(findings) = Job::finished(&mut self.review) {
            self.reviewed(findings);
            changed = true;
        }
        if let Some(restored) = Job::finished(&mut self.restore) {
            self.restore_error = restored.as_ref().err().map(|error| format!("{error:#}"));
            match restored {
                Ok(revision) => self.good = Some(revision),
                Err(_) => self.restore_retry.fail(Duration::from_secs(1), Duration::from_mins(5)),
            }
            changed = true;
        }
        if self.retry.take_due() && self.capture.is_none() && matches!(self.latest, Latest::Rejected(_)) {
            self.start_capture(Duration::ZERO, stages);
        }
        changed
    }

    /// Asks again whether the operator grants what the skill declares. True if the answer changed.
    pub fn check_grants(&mut self, stages: &Stages) -> bool {
        let latest = if let Latest::Prepared(revision) = &mut self.latest { Some(revision) } else { None };
        let mut changed = false;
        for revision in latest.into_iter().chain(&mut self.good).filter(|r| !r.skill.secrets.is_empty()) {
            let refusals = stages.refusals(&revision.skill);
            changed |= std::mem::replace(&mut revision.refusals, refusals) != revision.refusals;
        }
        changed
    }

    /// The prepared revision, if nothing but a conflict of names keeps it from becoming the good one.
    pub fn promotable(&self) -> Option<&Revision> {
        let Latest::Prepared(latest) = &self.latest else { return None };
        let is_new = self.promoted.as_ref() != Some(&latest.skill.revision) || !self.is_current();
        let is_here = !matches!(self.presence, Presence::Unknown(_));
        (is_new && is_here && latest.is_granted()).then_some(latest)
    }

    /// Whether the promotable revision may be promoted now.
    pub fn is_clear(&self) -> bool {
        matches!(self.clearance, Clearance::Clear) || self.is_current()
    }

    /// The promotable revision, until it is clear or with the gate.
    pub fn uncleared(&self) -> Option<&Revision> {
        self.promotable().filter(|_| !self.is_clear() && self.review.is_none())
    }

    pub fn is_under_review(&self) -> bool {
        self.review.is_some() || self.uncleared().is_some() && !matches!(self.clearance, Clearance::Unlinked(_))
    }

    /// Whether the mount's revision is on its way, with nothing known against it.
    pub fn is_coming(&self) -> bool {
        let awaits_steps = self.link_errors().is_some_and(|errors| errors.iter().all(|error| error.is_transient));
        matches!(self.latest, Latest::Preparing) || self.is_under_review() || awaits_steps
    }

    /// Whether there is no good revision, and no attempt to restore one has failed.
    pub fn may_restore(&self) -> bool {
        self.good.is_none() && self.restore_error.is_none()
    }

    /// `live` has every skill that a pipeline was linked to.
    pub fn start_review(&mut self, stages: &Arc<Stages>, live: &Arc<Catalog>) {
        if let (Clearance::Due, Some(new)) = (&self.clearance, self.uncleared()) {
            let old = self.good.as_ref().map(|good| good.skill.clone());
            self.review = Some(stages.review(live.clone(), old, new.skill.clone()));
        }
    }

    fn reviewed(&mut self, findings: Vec<Diagnostic>) {
        let Latest::Prepared(revision) = &mut self.latest else { return };
        revision.warnings.extend(findings);
        self.clearance = Clearance::Clear;
        if revision.warnings.iter().any(Diagnostic::is_error) {
            let rejection = revision.clone().into();
            // A case can also fail because a service is down.
            self.reject(rejection, Some(Duration::from_mins(1)));
        }
    }

    fn link_errors(&self) -> Option<&[Diagnostic]> {
        if let (Clearance::Unlinked(errors), Some(_)) = (&self.clearance, self.uncleared()) {
            Some(errors)
        } else {
            None
        }
    }

    pub fn promote(&mut self) {
        if let Some(revision) = self.promotable().cloned() {
            self.promoted = Some(revision.skill.revision.clone());
            self.good = Some(revision);
            (self.restore, self.restore_error) = (None, None);
        }
    }

    /// Restores the store's last good revision if the mount has nothing better. True if that began now.
    pub fn fall_back(&mut self, last: &LastGood, stages: &Arc<Stages>) -> bool {
        let is_other = |digest: &String| *digest != last.digest;
        let is_wanted = match &self.latest {
            _ if matches!(self.presence, Presence::Unknown(_)) => true,
            Latest::Unread => false,
            Latest::Preparing => self.good.is_none() && self.candidate.iter().all(|r| is_other(&r.digest)),
            Latest::Prepared(latest) => self.good.is_none() && is_other(&latest.digest),
            Latest::Rejected(rejection) => rejection.digest.iter().all(is_other),
        };
        // A revision that this replica has yet to record is newer than the store's.
        let starts = is_wanted
            && self.good.iter().all(|good| is_other(&good.digest))
            && self.unrecorded().is_none()
            && self.restore.is_none()
            && !self.restore_retry.is_waiting();
        if starts {
            self.restore = Some(stages.restore(last.clone()));
        }
        starts
    }

    /// The good revision, if it came from the mount and this replica has not put it in the store.
    pub fn unrecorded(&self) -> Option<&Revision> {
        self.good.as_ref().filter(|good| {
            let revision = Some(&good.skill.revision);
            self.promoted.as_ref() == revision && self.recorded.as_ref() != revision
        })
    }

    /// Whether the good revision is the one that was last read from the mount.
    pub fn is_current(&self) -> bool {
        matches!((&self.latest, &self.good), (Latest::Prepared(latest), Some(good)) if latest.digest == good.digest)
    }

    pub fn is_capturing(&self) -> bool {
        self.capture.is_some()
    }

    /// Whether a first attempt to restore is under way.
    pub fn is_restoring(&self) -> bool {
        self.restore.is_some() && self.restore_error.is_none()
    }

    pub fn is_restless(&self) -> bool {
        self.interruptions >= RESTLESS
    }

    pub fn is_busy(&self) -> bool {
        let awaits_scan = self.presence == Presence::Present && self.found.is_none();
        let is_leaving = matches!(self.presence, Presence::Missing(_));
        let has_job = self.capture.is_some() || self.prepare.is_some() || self.restore.is_some();
        has_job || self.is_under_review() || awaits_scan || is_leaving
    }

    /// The newest revision from the mount that has loaded, whether or not it is prepared.
    pub fn newest(&self) -> Option<&Revision> {
        match &self.latest {
            Latest::Prepared(revision) => Some(revision),
            Latest::Preparing => self.candidate.as_ref(),
            Latest::Unread | Latest::Rejected(_) => None,
        }
    }

    /// Every revision that serves, or may soon.
    pub fn skills(&self) -> impl Iterator<Item = &Arc<Skill>> {
        let waiting = self.candidate.as_ref().or(self.newest().filter(|_| !self.is_current()));
        self.good.iter().chain(waiting).map(|revision| &revision.skill)
    }

    /// What its author should know, apart from conflicts with other skills.
    pub fn diagnostics(&self) -> Vec<Diagnostic> {
        let mut diagnostics = match (&self.latest, self.newest()) {
            (Latest::Rejected(rejection), _) => rejection.diagnostics.clone(),
            (_, Some(revision)) => [&revision.refusals[..], &revision.warnings].concat(),
            (_, None) => Vec::new(),
        };
        diagnostics.extend(self.link_errors().into_iter().flatten().filter(|error| !error.is_transient).cloned());
        let refusals = self.good.iter().flat_map(|good| &good.refusals);
        diagnostics.extend(refusals.filter(|refusal| !diagnostics.contains(refusal)).cloned().collect::<Vec<_>>());
        if let Presence::Unknown(reason) = &self.presence {
            let diagnostic =
                Diagnostic::error("mount-unreadable", format!("the skill's files are out of reach: {reason}"));
            diagnostics.push(diagnostic.hint("repair the mount; `problems` in GET /skills has the details"));
        }
        if let Some(error) = &self.restore_error {
            let message = format!("the last good revision cannot be restored: {error}");
            diagnostics.push(Diagnostic::warning("not-restored", message));
        }
        if self.is_restless() {
            let message = "the files keep changing, and load once they have been still for `scan.settle`";
            diagnostics.push(Diagnostic::warning("unsettled", message).hint("keep logs and live data elsewhere"));
        }
        diagnostics.sort_by_key(|diagnostic| !diagnostic.is_error());
        diagnostics
    }

    fn start_capture(&mut self, pause: Duration, stages: &Arc<Stages>) {
        let known = self.candidate.as_ref().or(self.newest()).map(|revision| revision.digest.clone());
        self.capture = self.found.clone().map(|found| stages.capture(found, pause, known));
    }

    fn captured(&mut self, captured: Captured, stages: &Arc<Stages>) {
        if let Captured::Moved = captured {
            self.found = None;
            self.interruptions += 1;
            return;
        }
        self.interruptions = 0;
        self.file_count = self.found.as_ref().map_or(0, |found| found.file_count);
        match captured {
            Captured::Moved | Captured::Unchanged => {}
            Captured::Rejected(rejection) => {
                (self.candidate, self.prepare, self.review) = (None, None, None);
                self.reject(rejection, None);
            }
            Captured::Loaded(revision) => {
                self.name.clone_from(&revision.skill.name);
                self.review = None;
                if let Some(good) = self.good.clone().filter(|good| good.digest == revision.digest) {
                    (self.latest, self.candidate, self.prepare) = (Latest::Prepared(good), None, None);
                    return;
                }
                // During a retry, the last failure stays in view.
                if !matches!(&self.latest, Latest::Rejected(last) if last.digest.as_ref() == Some(&revision.digest)) {
                    self.latest = Latest::Preparing;
                }
                self.prepare = Some(stages.prepare(revision.clone()));
                self.candidate = Some(revision);
            }
        }
    }

    /// A failure with a passing cause is soon tried again, and any other after `retry_after`.
    fn reject(&mut self, rejection: Rejection, retry_after: Option<Duration>) {
        if rejection.diagnostics.iter().any(|diagnostic| diagnostic.is_transient) {
            self.retry.fail(Duration::from_secs(1), Duration::from_mins(5));
        } else if let Some(first) = retry_after {
            self.retry.fail(first, Duration::from_hours(1));
        }
        if let Some(name) = &rejection.name {
            self.name.clone_from(name);
        }
        self.latest = Latest::Rejected(rejection);
    }
}
