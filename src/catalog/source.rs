//! The state of one source: whether it is on the mount, when to read it, and which skills it yields.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;

use super::{
    job::Job,
    location::{Location, Member, SkillId},
    recorded::RecordedRevisions,
    revision::{Listed, ListingNews, LoadedSkill, ReadOutcome, Rejection, UnlistedCollection},
    scan::ScannedSource,
    skill_state::SkillState,
    stages::StageRunner,
};
use crate::skill::{Diagnostic, Skill};

/// A file that disappears is often being replaced, so its absence must last this many times `scan.settle`.
const SETTLES_PER_REMOVAL: u32 = 3;
/// After this many reads in a row are cut short by another change, the author is told why nothing loads.
const MAX_INTERRUPTIONS: u32 = 8;

#[derive(Clone, PartialEq)]
pub enum Presence {
    Present,
    /// Scans have not found the source since this time.
    Missing(Instant),
    /// The mount cannot say whether the source exists, for this reason.
    Unreachable(String),
}

/// Whether the source's own files have said which skills it has.
enum Contents {
    Unread,
    Unreadable(Rejection),
    Listed,
}

/// The work of finding out which members the collection with this digest has.
struct Listing {
    digest: String,
    job: Job<Listed>,
}

/// One directory or YAML file under a root, and the skills that it yields.
pub struct Source {
    location: Location,
    presence: Presence,
    contents: Contents,
    skills: BTreeMap<Member, SkillState>,
    /// What the last scan saw. While this is `None`, the next scan that finds the source starts a read.
    scanned: Option<ScannedSource>,
    read: Option<Job<ReadOutcome>>,
    listing: Option<Listing>,
    /// Waits for news of a remote source. That can take for ever, so it does not make the source busy.
    follow: Option<Job<Listed>>,
    /// Why the remote source does not answer at present.
    remote_warnings: Vec<Diagnostic>,
    /// Whether the next read must load the files even if they are the same.
    must_load: bool,
    /// The number of the scan that started the last read.
    pub scan: u64,
    /// How many files the last complete read saw.
    file_count: usize,
    /// How many reads in a row were cut short by another change.
    interruptions: u32,
    /// Since when some work on the source or its skills has been under way without a break.
    pub busy_since: Option<Instant>,
}

impl Source {
    /// Creates a source that has no skills until some are added or read.
    pub fn new(location: Location, presence: Presence) -> Self {
        Self {
            location,
            presence,
            contents: Contents::Unread,
            skills: BTreeMap::new(),
            scanned: None,
            read: None,
            listing: None,
            follow: None,
            remote_warnings: Vec::new(),
            must_load: false,
            scan: 0,
            file_count: 0,
            interruptions: 0,
            busy_since: None,
        }
    }

    pub fn presence(&self) -> &Presence {
        &self.presence
    }

    pub fn skills(&self) -> impl Iterator<Item = &SkillState> {
        self.skills.values()
    }

    pub fn skills_mut(&mut self) -> impl Iterator<Item = &mut SkillState> {
        self.skills.values_mut()
    }

    pub fn retain_skills(&mut self, keep: impl Fn(&SkillState) -> bool) {
        self.skills.retain(|_, skill| keep(skill));
    }

    /// Returns the state of this member, which is added under `name` if the source does not have it yet.
    pub fn add_skill(&mut self, member: Member, name: &str) -> &mut SkillState {
        self.skills.entry(member).or_insert_with_key(|member| {
            let id = SkillId { source: self.location.clone(), member: member.clone() };
            let mut skill = SkillState::new(id, name.into());
            skill.is_reachable = !matches!(self.presence, Presence::Unreachable(_));
            if let Contents::Unreadable(rejection) = &self.contents {
                skill.fail_to_load(rejection.clone());
            }
            skill
        })
    }

    /// Whether the source's files are within reach, and say that it has no such skill.
    pub fn rules_out(&self, member: &Member) -> bool {
        matches!(self.contents, Contents::Listed) && !self.is_unreachable() && !self.skills.contains_key(member)
    }

    /// Notes that scan number `scan` found the source, and starts a read if its files changed or `force` is set.
    /// Returns whether it started one.
    pub fn mark_found(
        &mut self,
        scanned: ScannedSource,
        scan: u64,
        force: bool,
        settle: Duration,
        runner: &StageRunner,
    ) -> bool {
        let is_same = self.scanned.as_ref().is_some_and(|known| known.fingerprint == scanned.fingerprint);
        let (age, file_count) = (scanned.age, scanned.file_count);
        // This is replaced even when the files are the same, because the roots may resolve to other paths.
        self.scanned = Some(scanned);
        self.set_presence(Presence::Present);
        if is_same && !force {
            return false;
        }
        let pause = if file_count < self.file_count {
            settle * SETTLES_PER_REMOVAL
        } else if scan == 1 || is_same {
            settle.saturating_sub(age)
        } else {
            // The files' own times cannot be trusted here: a file server has another clock, and `mv` keeps them.
            settle
        };
        self.interruptions += u32::from(self.read.is_some() && !is_same);
        self.scan = scan;
        self.skills_mut().for_each(SkillState::reset_retries);
        self.start_read(pause, runner);
        true
    }

    /// Notes that a scan did not find the source. `obstacle` is set if it could not have. Returns whether that is news.
    pub fn mark_not_found(&mut self, obstacle: Option<String>) -> bool {
        let presence = match (obstacle, &self.presence) {
            (Some(reason), _) => Presence::Unreachable(reason),
            (None, Presence::Missing(since)) => Presence::Missing(*since),
            (None, _) => Presence::Missing(Instant::now()),
        };
        (self.scanned, self.read) = (None, None);
        let changed = presence != self.presence;
        self.set_presence(presence);
        changed
    }

    /// Takes in the jobs that have ended, and starts what follows from them. Returns whether any had ended.
    pub fn advance(&mut self, runner: &StageRunner, recorded: &mut RecordedRevisions, needs_scan: &mut bool) -> bool {
        let mut changed = false;
        if let Some(outcome) = Job::take_finished(&mut self.read) {
            *needs_scan |= matches!(outcome, ReadOutcome::Interrupted);
            self.finish_read(outcome, runner, recorded);
            changed = true;
        }
        let listed = self.listing.as_mut().and_then(|listing| listing.job.try_result());
        if let Some(listed) = listed.or_else(|| Job::take_finished(&mut self.follow)) {
            self.finish_listing(listed, runner, recorded);
            changed = true;
        }
        let mut retries = false;
        for skill in self.skills_mut() {
            changed |= skill.advance();
            retries |= skill.take_due_retry();
            if skill.is_disabled() {
                recorded.forget_if_known(&skill.id);
            }
        }
        if retries && !self.is_loading() {
            self.start_read(Duration::ZERO, runner);
        }
        changed
    }

    /// Has the next read list a collection again if its members declare anything, since the grants decide which of them
    /// share their workers.
    pub fn note_new_grants(&mut self) {
        let declares = |skill: &Skill| {
            !(skill.secrets.is_empty() && skill.permissions.read.is_empty() && skill.permissions.write.is_empty())
        };
        let members = self.skills.values().filter(|skill| skill.id.member.is_some());
        self.must_load |= members.filter_map(SkillState::newest).any(|revision| declares(&revision.skill));
    }

    pub fn is_deleted(&self, settle: Duration) -> bool {
        matches!(self.presence, Presence::Missing(since) if since.elapsed() >= settle * SETTLES_PER_REMOVAL)
    }

    pub fn is_unreachable(&self) -> bool {
        matches!(self.presence, Presence::Unreachable(_))
    }

    pub fn is_reading(&self) -> bool {
        self.read.is_some()
    }

    /// Whether it is not known yet which skills the source's newest files hold.
    pub fn is_loading(&self) -> bool {
        self.is_reading() || self.listing.is_some()
    }

    /// Whether the files change so often that no read can finish.
    pub fn is_unsettled(&self) -> bool {
        self.interruptions >= MAX_INTERRUPTIONS
    }

    pub fn is_busy(&self) -> bool {
        let awaits_scan = self.presence == Presence::Present && self.scanned.is_none();
        let is_leaving = matches!(self.presence, Presence::Missing(_));
        self.is_loading() || awaits_scan || is_leaving || self.skills().any(SkillState::is_busy)
    }

    /// What is wrong with the source as a whole. Each of its skills shows these.
    pub fn diagnostics(&self) -> Vec<Diagnostic> {
        let mut diagnostics = self.remote_warnings.clone();
        if let Presence::Unreachable(reason) = &self.presence {
            let diagnostic =
                Diagnostic::error("mount-unreadable", format!("the skill's files are out of reach: {reason}"));
            diagnostics.push(diagnostic.hint("repair the mount; `problems` in GET /skills has the details"));
        }
        if self.is_unsettled() {
            let message = "the files keep changing, and load once they have been still for `scan.settle`";
            diagnostics.push(Diagnostic::warning("unsettled", message).hint("keep logs and live data elsewhere"));
        }
        diagnostics
    }

    fn set_presence(&mut self, presence: Presence) {
        self.presence = presence;
        let is_reachable = !self.is_unreachable();
        self.skills_mut().for_each(|skill| skill.is_reachable = is_reachable);
    }

    fn start_read(&mut self, pause: Duration, runner: &StageRunner) {
        let Some(scanned) = self.scanned.clone() else { return };
        // A source whose files cannot be read must still be listed with its error, so one skill stands in for it.
        if self.skills.is_empty() {
            self.add_skill(None, &scanned.default_name);
        }
        // Loading can be skipped only if no skill needs it, and no remote source has to be asked again.
        let may_skip = self.follow.is_none() && !self.must_load;
        let first = self.skills().next().and_then(SkillState::loaded_digest).filter(|_| may_skip);
        let known_digest = first.filter(|_| self.skills().all(|skill| skill.loaded_digest() == first)).cloned();
        self.read = Some(runner.read(scanned, pause, known_digest));
    }

    fn finish_read(&mut self, outcome: ReadOutcome, runner: &StageRunner, recorded: &mut RecordedRevisions) {
        if !matches!(outcome, ReadOutcome::Interrupted | ReadOutcome::Unchanged) {
            (self.follow, self.remote_warnings, self.must_load) = (None, Vec::new(), false);
        }
        match outcome {
            ReadOutcome::Interrupted => {
                self.scanned = None;
                self.interruptions += 1;
                return;
            }
            ReadOutcome::Unchanged => {}
            ReadOutcome::Failed(rejection) => self.fail_to_load(rejection),
            // A typo in `from` makes a collection look like one broken skill, which must not remove its members.
            ReadOutcome::Loaded(skills) => match &skills[..] {
                [LoadedSkill { member: None, revision: Err(rejection), .. }]
                    if self.skills.keys().any(Option::is_some) =>
                {
                    self.fail_to_load(Rejection { name: None, skill: None, ..rejection.clone() });
                }
                _ => self.replace_skills(skills, runner, recorded),
            },
            ReadOutcome::Collection(collection) => self.start_listing(*collection, runner),
        }
        self.interruptions = 0;
        self.file_count = self.scanned.as_ref().map_or(0, |scanned| scanned.file_count);
    }

    fn fail_to_load(&mut self, rejection: Rejection) {
        self.skills_mut().for_each(|skill| skill.fail_to_load(rejection.clone()));
        (self.contents, self.listing) = (Contents::Unreadable(rejection), None);
    }

    /// Until a new collection's members are known, the skill that stands in for the source is listed under its name.
    fn start_listing(&mut self, collection: UnlistedCollection, runner: &StageRunner) {
        let digest = collection.digest.clone();
        if let Some(stand_in) = self.skills.get_mut(&None) {
            stand_in.name.clone_from(&collection.manifest.name);
        }
        self.skills_mut().for_each(|skill| skill.await_listing(&digest));
        if self.listing.as_ref().is_none_or(|listing| listing.digest != digest) {
            self.listing = Some(Listing { digest, job: runner.list_members(collection) });
        }
    }

    fn finish_listing(
        &mut self,
        Listed { news, next }: Listed,
        runner: &StageRunner,
        recorded: &mut RecordedRevisions,
    ) {
        (self.listing, self.follow, self.remote_warnings) = (None, next.map(|next| runner.follow(next)), Vec::new());
        match news {
            ListingNews::Members(members) => self.replace_skills(members, runner, recorded),
            ListingNews::Failed(rejection) => {
                self.skills_mut().for_each(|skill| skill.fail_to_list(rejection.clone()));
                self.contents = Contents::Unreadable(rejection);
            }
            ListingNews::Waiting => {}
            ListingNews::Unreachable(warnings) => self.remote_warnings = warnings,
        }
    }

    /// Gives each skill its new revision, and removes the skills that the source has stopped yielding.
    fn replace_skills(&mut self, skills: Vec<LoadedSkill>, runner: &StageRunner, recorded: &mut RecordedRevisions) {
        (self.contents, self.listing) = (Contents::Listed, None);
        let mut earlier = std::mem::take(&mut self.skills);
        let default_name = self.scanned.as_ref().map(|scanned| scanned.default_name.clone()).unwrap_or_default();
        for LoadedSkill { member, revision, held } in skills {
            self.skills.extend(earlier.remove_entry(&member));
            let skill = self.add_skill(member, &default_name);
            skill.load(revision, runner);
            skill.held = held;
        }
        earlier.into_values().for_each(|removed| recorded.forget(removed.id));
    }
}

/// Every source, in the order of the roots and then of the paths.
#[derive(Default)]
pub struct Sources {
    pub by_location: BTreeMap<Location, Source>,
}

impl Sources {
    pub fn iter(&self) -> impl Iterator<Item = &Source> {
        self.by_location.values()
    }

    /// Every skill, with its source.
    pub fn skills(&self) -> impl Iterator<Item = (&Source, &SkillState)> {
        self.iter().flat_map(|source| source.skills().map(move |skill| (source, skill)))
    }

    pub fn skills_mut(&mut self) -> impl Iterator<Item = &mut SkillState> {
        self.by_location.values_mut().flat_map(Source::skills_mut)
    }

    pub fn skill(&self, id: &SkillId) -> Option<&SkillState> {
        self.by_location.get(&id.source)?.skills.get(&id.member)
    }

    pub fn skill_mut(&mut self, id: &SkillId) -> Option<&mut SkillState> {
        self.by_location.get_mut(&id.source)?.skills.get_mut(&id.member)
    }
}
