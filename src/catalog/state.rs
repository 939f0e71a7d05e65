//! The catalog's state machine. Scans, the store's rows and the results of jobs go in, and catalogs come out.
//!
//! It does no I/O and never waits, so tests can drive it with fake `Stages` and paused time.

use std::{cell::LazyCell, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{
    names::NameTable,
    promotion,
    recorded::{RecordedRevisions, RevisionUpdate, SyncReport},
    roots::Roots,
    scan::ScanResult,
    skill_state::SkillState,
    source::{Presence, Source, Sources},
    stages::StageRunner,
    switchboard::Switchboard,
    view::{Catalog, Problem},
};
use crate::{config::Config, disk::FreeSpace, skill::Skill, store::switches::Switches};

/// Grants are checked again this often, or every `scan.interval` if that is shorter.
const GRANT_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// What a call of `CatalogState::advance` found.
#[derive(Default)]
pub struct Progress {
    /// Something happened that may change the catalog.
    pub changed: bool,
    /// A source changed while it was read, so the mounts must be scanned again.
    pub needs_scan: bool,
    /// Some work or timer is still running.
    pub is_busy: bool,
}

pub struct CatalogState {
    config: Arc<Config>,
    runner: StageRunner,
    roots: Roots,
    recorded: RecordedRevisions,
    sources: Sources,
    names: NameTable,
    switchboard: Switchboard,
    /// How many scans have been applied.
    scans: u64,
    /// Whether a scan, the settings or the switches have changed anything since the last `advance`.
    has_news: bool,
    /// Whether the store has answered since the last `advance`.
    store_answered: bool,
    /// Whether the store's rows have been compared with the mounts at least once.
    has_compared_rows: bool,
    grants_checked: Instant,
}

impl CatalogState {
    pub fn new(config: Arc<Config>, runner: StageRunner, roots: Roots, recorded: RecordedRevisions) -> Self {
        Self {
            config,
            runner,
            roots,
            recorded,
            sources: Sources::default(),
            names: NameTable::default(),
            switchboard: Switchboard::default(),
            scans: 0,
            has_news: false,
            store_answered: false,
            has_compared_rows: false,
            grants_checked: Instant::now(),
        }
    }

    pub fn scans(&self) -> u64 {
        self.scans
    }

    pub fn roots(&self) -> &Roots {
        &self.roots
    }

    pub fn recorded(&self) -> &RecordedRevisions {
        &self.recorded
    }

    pub fn sources(&self) -> &Sources {
        &self.sources
    }

    /// Takes in a scan, and starts to read each source that is new or changed. With `force`, all are read again.
    pub fn apply_scan(&mut self, ScanResult { sources: mut found, roots }: ScanResult, force: bool) {
        self.scans += 1;
        if force {
            self.switchboard.reset_retries();
        }
        self.roots.update(roots, &self.recorded);
        let settle = self.config.scan.settle;
        for (location, source) in &mut self.sources.by_location {
            let has_served =
                || source.skills().any(|it| it.last_good.is_some()) || self.recorded.of_source(location).count() > 0;
            self.has_news |= match found.remove(location).filter(|it| it.looks_like_skill || has_served()) {
                Some(scanned) => source.mark_found(scanned, self.scans, force, settle, &self.runner),
                None => source.mark_not_found(self.roots.obstacle(location)),
            };
        }
        for (location, scanned) in found {
            if !scanned.looks_like_skill && self.recorded.of_source(&location).count() == 0 {
                continue;
            }
            let mut source = Source::new(location.clone(), Presence::Present);
            for (id, row) in self.recorded.of_source(&location) {
                source.add_skill(id.member.clone(), &row.name).recorded = Some(row.revision.clone());
            }
            self.has_news |= source.mark_found(scanned, self.scans, force, settle, &self.runner);
            self.sources.by_location.insert(location, source);
        }
    }

    /// Takes in the settings in effect, and checks every revision against them if they are new.
    pub fn apply_config(&mut self, config: Arc<Config>) {
        if !Arc::ptr_eq(&self.config, &config) {
            self.config = config;
            self.check_grants(true);
            self.has_news = true;
        }
    }

    /// Has the next forced scan load again whatever was loaded in a way that depends on the grants.
    pub fn note_new_grants(&mut self) {
        self.sources.by_location.values_mut().for_each(Source::note_new_grants);
    }

    /// `is_ready` says whether the gateway has finished its first load.
    pub fn apply_switches(&mut self, switches: &Switches, is_ready: bool) {
        self.switchboard.replace(switches, is_ready);
        self.has_news = true;
    }

    pub fn is_restoring_pinned(&self) -> bool {
        self.switchboard.is_restoring()
    }

    /// Takes in the result of an exchange with the store.
    pub fn apply_sync(&mut self, report: SyncReport) {
        self.recorded.confirm_deleted(&report.deleted);
        if let Some(rows) = report.rows {
            self.recorded.replace(rows);
        }
        for (id, revision) in report.written {
            if let Some(skill) = self.sources.skill_mut(&id) {
                skill.recorded = Some(revision);
            }
        }
        self.store_answered = true;
    }

    /// Moves every skill on as far as it can go without waiting. It must not be called before the first scan, or each
    /// recorded skill would be taken for deleted. `is_ready` says whether the gateway has finished its first load.
    pub fn advance(&mut self, is_ready: bool, force_grant_check: bool) -> Progress {
        let mut progress = Progress { changed: std::mem::take(&mut self.has_news), ..Progress::default() };
        let store_answered = std::mem::take(&mut self.store_answered);
        if self.recorded.has_read() && (store_answered || !self.has_compared_rows) {
            self.compare_rows_with_mounts();
            progress.changed = true;
        }
        progress.changed |= store_answered;
        self.advance_sources(&mut progress);
        progress.changed |= self.check_grants(force_grant_check);
        // At the start, a manifest that is still being read may turn out to disable a pinned skill.
        if is_ready || !self.sources.iter().any(Source::is_reading) {
            progress.changed |= self.switchboard.advance(&self.sources, &self.runner);
        }
        if progress.changed {
            let Self { sources, names, recorded, switchboard, config, .. } = self;
            promotion::promote(sources, names, recorded, switchboard, config, is_ready);
        }
        progress.changed |= self.start_restores();
        progress.is_busy |= self.switchboard.is_restoring();
        self.sources.skills_mut().for_each(|skill| progress.changed |= skill.advance_script_install(&self.runner));
        for source in self.sources.by_location.values_mut() {
            source.busy_since = source.is_busy().then(|| source.busy_since.unwrap_or_else(Instant::now));
            progress.is_busy |= source.busy_since.is_some();
        }
        progress
    }

    /// Brings the next tries of what has failed forward, if room has been freed on the state directory's disk.
    /// `measure` is called only while something waits for another try.
    pub fn watch_free_space(&mut self, measure: impl FnOnce() -> FreeSpace) {
        let space = LazyCell::new(measure);
        self.sources.skills_mut().for_each(|skill| skill.watch_free_space(|| *space));
    }

    /// Hands out the names and builds the catalog that follows `live`. Returns `None` if it would be the same.
    pub fn next_catalog(&mut self, live: &Catalog, problems: Vec<Problem>) -> Option<Catalog> {
        let entries = self.names.assign(&self.sources, self.roots.all(), &mut self.recorded);
        let (entries, staged) = self.switchboard.apply(entries);
        live.successor(entries, staged, problems, self.config.limits.call_depth)
    }

    /// Sends the revisions that await the gate there. `live` must be the newest catalog.
    pub fn start_reviews(&mut self, live: &Arc<Catalog>) {
        self.sources.skills_mut().for_each(|skill| skill.start_review(&self.runner, live));
    }

    /// Every revision that serves, or may soon.
    pub fn revisions_in_use(&self) -> Vec<Arc<Skill>> {
        let of_mounts = self.sources.skills().flat_map(|(_, skill)| skill.revisions_in_use());
        of_mounts.chain(self.switchboard.revisions_in_use()).cloned().collect()
    }

    /// The last good revisions that the store lacks.
    pub fn unrecorded(&self) -> Vec<RevisionUpdate> {
        // Until the store has been read, a newcomer could be recorded over the skill that holds its name.
        if !self.recorded.has_read() {
            return Vec::new();
        }
        let update = |(source, skill): (&Source, &SkillState)| {
            // A replica whose mount lagged may have taken the skill for deleted, and removed its row.
            let lost_its_row = || *source.presence() == Presence::Present && self.recorded.get(&skill.id).is_none();
            let revision =
                skill.unrecorded().or(skill.last_good.as_ref().filter(|_| skill.is_current() && lost_its_row()))?;
            self.names.is_holder(skill).then(|| RevisionUpdate {
                id: skill.id.clone(),
                volume: self.roots.volume(&skill.id.source),
                revision: revision.clone(),
            })
        };
        self.sources.skills().filter_map(update).collect()
    }

    /// Adds the skills that the store has a row for, but whose source is unreachable or unreadable, so that their last
    /// good revisions serve. The first comparison also deletes the rows of skills that were removed while this replica
    /// was down.
    fn compare_rows_with_mounts(&mut self) {
        let mut deleted = Vec::new();
        for (id, row) in self.recorded.rows() {
            let sources = &mut self.sources.by_location;
            if !sources.contains_key(&id.source)
                && let Some(reason) = self.roots.obstacle(&id.source)
            {
                sources.insert(id.source.clone(), Source::new(id.source.clone(), Presence::Unreachable(reason)));
            }
            match sources.get_mut(&id.source).filter(|source| !source.rules_out(&id.member)) {
                Some(source) => _ = source.add_skill(id.member.clone(), &row.name),
                None if !self.has_compared_rows => deleted.push(id.clone()),
                // After the first time, such a row is a new skill that has reached another replica's mount first.
                None => {}
            }
        }
        deleted.into_iter().for_each(|id| self.recorded.forget(id));
        // An unreachable skill with no row has been deleted through another replica, and is dropped. A skill that has
        // lost its name, or whose revision is not recorded yet, has no row either, and stays.
        self.sources.by_location.retain(|_, source| {
            if !source.is_unreachable() {
                return true;
            }
            source.retain_skills(|skill| {
                let has_lost_name = skill.last_good.is_some() && !self.names.is_holder(skill);
                has_lost_name || skill.unrecorded().is_some() || self.recorded.get(&skill.id).is_some()
            });
            source.skills().next().is_some()
        });
        self.has_compared_rows = true;
    }

    /// Takes in the jobs that have ended, and removes the sources that have been missing for long enough.
    fn advance_sources(&mut self, progress: &mut Progress) {
        self.sources.by_location.retain(|_, source| {
            progress.changed |= source.advance(&self.runner, &mut self.recorded, &mut progress.needs_scan);
            let is_deleted = source.is_deleted(self.config.scan.settle);
            if is_deleted {
                source.skills().for_each(|skill| self.recorded.forget(skill.id.clone()));
                progress.changed = true;
            }
            !is_deleted
        });
    }

    /// Returns whether the operator has granted or withdrawn anything that a skill declares.
    fn check_grants(&mut self, force: bool) -> bool {
        if !force && self.grants_checked.elapsed() < self.config.scan.interval.min(GRANT_CHECK_INTERVAL) {
            return false;
        }
        self.grants_checked = Instant::now();
        let of_pinned = self.switchboard.check_grants(&self.runner);
        self.sources.skills_mut().fold(of_pinned, |changed, skill| skill.check_grants(&self.runner) | changed)
    }

    /// Starts to restore the recorded revision of each skill that the mount cannot supply. Returns whether any began.
    fn start_restores(&mut self) -> bool {
        let mut started = false;
        for source in self.sources.by_location.values_mut() {
            let is_present = *source.presence() == Presence::Present;
            for skill in source.skills_mut().filter(|skill| !skill.is_current() || !is_present) {
                started |= self.recorded.get(&skill.id).is_some_and(|row| skill.fall_back(row, &self.runner));
            }
        }
        started
    }
}
