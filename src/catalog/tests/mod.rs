//! A replica with a fake mount and a fake store, on which the catalog's state machine is tested with paused time.

mod revisions;
mod switches;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc, LazyLock, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures_util::future::BoxFuture;
use proptest::{collection::vec, prelude::*, sample::select};
use serde_json::json;

use self::Quality::*;
use super::{
    location::{Location, SkillId},
    mount::Mount,
    recorded::{RecordedRevisions, SyncReport},
    revision::{Listed, LoadedSkill, ReadOutcome, Rejection, Revision, UnlistedCollection},
    roots::Roots,
    scan::{RootState, ScanResult, ScannedSource},
    stages::{StageRunner, Stages},
    state::CatalogState,
    view::{Catalog, CatalogEntry, Status},
};
use crate::{
    config::Config,
    schema::Parameters,
    skill::{Diagnostic, Run, Skill},
    store::revisions::{KeptRevision, LastGood},
};

const TICK: Duration = Duration::from_millis(100);
const SETTLE: Duration = Duration::from_millis(200);
const SLOW_PREPARATION: Duration = Duration::from_secs(3);

static CONFIG: LazyLock<Arc<Config>> = LazyLock::new(|| {
    let mut config = Config::defaults();
    (config.skills, config.scan.settle, config.gate.enabled) = (vec!["/skills".into()], SETTLE, true);
    Arc::new(config)
});

/// How a fake skill fares in the stages.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Quality {
    Good,
    Invalid,
    SlowToPrepare,
    /// It cannot be prepared until the network is up.
    NeedsNetwork,
    HeldByGate,
    /// It does not serve while its secret is withdrawn.
    NeedsSecret,
    /// It is an instruction skill, whose scripts' packages cannot be installed until the network is up.
    HasScripts,
}

/// A skill in a fake source: its member key, its name and its quality.
type FakeSkill = (&'static str, &'static str, Quality);

#[derive(Default)]
struct FakeStages {
    /// What each edit wrote, which is `None` for a manifest that cannot be parsed. An edit's position is its
    /// fingerprint and its digest.
    edits: Mutex<Vec<Option<Vec<FakeSkill>>>>,
    /// The name of the skill of each preparation that has begun.
    preparations: Mutex<Vec<String>>,
    network_is_up: AtomicBool,
    secret_is_withdrawn: AtomicBool,
}

fn error(rule: &str) -> Vec<Diagnostic> {
    vec![Diagnostic::error(rule, "it failed")]
}

/// A fake skill carries its quality as its description.
fn is(skill: &Skill, quality: Quality) -> bool {
    skill.description == format!("{quality:?}")
}

impl FakeStages {
    fn load(&self, digest: &str) -> Option<Vec<LoadedSkill>> {
        static BLANK: LazyLock<Skill> = LazyLock::new(|| {
            let parameters = Parameters::compile(json!({"type": "object", "properties": {}})).ok().unwrap().0;
            Skill::new("blank", "", parameters, Run::NoCode)
        });
        let load = |(member, name, quality): FakeSkill| {
            let skill = Arc::new(Skill {
                name: name.into(),
                tool_name: name.into(),
                revision: format!("{name}@{digest}"),
                description: format!("{quality:?}"),
                secrets: Vec::from_iter((quality == NeedsSecret).then(|| "TOKEN".into())),
                run: if quality == HasScripts { Run::Instructions(String::new()) } else { Run::NoCode },
                ..BLANK.clone()
            });
            let (digest, warnings, refusals) = (digest.into(), Vec::new(), Vec::new());
            let revision =
                Revision { skill, digest, warnings, refusals, needs_preparation: true, settings_generation: 0 };
            let revision = match quality {
                Invalid => Err(Rejection { diagnostics: error("invalid-value"), ..revision.into() }),
                _ => Ok(revision),
            };
            LoadedSkill { member: Some(member.into()), revision, held: None }
        };
        let skills = self.edits.lock().unwrap()[digest.parse::<usize>().unwrap()].clone()?;
        Some(skills.into_iter().map(load).collect())
    }
}

impl Stages for FakeStages {
    fn read(self: Arc<Self>, source: ScannedSource, known_digest: Option<String>) -> BoxFuture<'static, ReadOutcome> {
        let digest = source.fingerprint.to_string();
        let outcome = match self.load(&digest) {
            _ if known_digest.as_ref() == Some(&digest) => ReadOutcome::Unchanged,
            Some(skills) => ReadOutcome::Loaded(skills),
            None => {
                let diagnostics = error("invalid-yaml");
                ReadOutcome::Failed(Rejection { digest: Some(digest), diagnostics, ..Rejection::default() })
            }
        };
        Box::pin(async { outcome })
    }

    fn list_members(&self, _: UnlistedCollection) -> BoxFuture<'_, Listed> {
        unreachable!("a fake read gives the members at once")
    }

    fn prepare(&self, revision: Revision) -> BoxFuture<'_, Result<Revision, Rejection>> {
        self.preparations.lock().unwrap().push(revision.skill.name.clone());
        Box::pin(async move {
            if is(&revision.skill, SlowToPrepare) {
                tokio::time::sleep(SLOW_PREPARATION).await;
            } else if is(&revision.skill, NeedsNetwork) && !self.network_is_up.load(Ordering::Relaxed) {
                let diagnostics = vec![Diagnostic::error("install-failed", "it failed").transient()];
                return Err(Rejection { diagnostics, ..revision.into() });
            }
            Ok(Revision { refusals: self.refusals(&revision.skill), ..revision })
        })
    }

    fn install_for_scripts(&self, _: Arc<Skill>) -> BoxFuture<'_, Vec<Diagnostic>> {
        let is_up = self.network_is_up.load(Ordering::Relaxed);
        Box::pin(async move { Vec::from_iter((!is_up).then(|| Diagnostic::warning("install-failed", "it failed"))) })
    }

    fn review(&self, _: Arc<Catalog>, _: Option<Arc<Skill>>, new: Arc<Skill>) -> BoxFuture<'_, Vec<Diagnostic>> {
        Box::pin(async move { if is(&new, HeldByGate) { error("case-failed") } else { Vec::new() } })
    }

    fn restore(self: Arc<Self>, kept: KeptRevision) -> BoxFuture<'static, anyhow::Result<Revision>> {
        let loaded =
            self.load(&kept.digest).unwrap().into_iter().find(|it| it.member.as_ref() == Some(&kept.member)).unwrap();
        Box::pin(async { Ok(loaded.revision.ok().expect("only a valid revision is recorded")) })
    }

    fn refusals(&self, skill: &Skill) -> Vec<Diagnostic> {
        let is_refused = is(skill, NeedsSecret) && self.secret_is_withdrawn.load(Ordering::Relaxed);
        if is_refused { error("not-granted") } else { Vec::new() }
    }

    fn recheck_warnings(&self, _: &mut Revision) -> bool {
        false
    }
}

/// One replica, with the mount and the store that outlast its restarts.
struct Replica {
    stages: Arc<FakeStages>,
    /// The edit that each source on the mount has.
    mount: BTreeMap<&'static str, usize>,
    mount_is_readable: bool,
    store: BTreeMap<SkillId, LastGood>,
    store_clock: i64,
    state: CatalogState,
    catalog: Arc<Catalog>,
}

fn new_state(stages: &Arc<FakeStages>, store: &BTreeMap<SkillId, LastGood>) -> CatalogState {
    let mut recorded = RecordedRevisions::default();
    recorded.replace(store.clone().into_iter().collect());
    let runner = StageRunner { stages: stages.clone(), wake: Arc::default() };
    CatalogState::new(CONFIG.clone(), runner, Roots::new(&CONFIG, &[]).unwrap(), recorded)
}

impl Replica {
    fn new() -> Self {
        let (stages, store) = (Arc::default(), BTreeMap::new());
        let state = new_state(&stages, &store);
        let (mount, catalog) = Default::default();
        Self { stages, mount, mount_is_readable: true, store, store_clock: 0, state, catalog }
    }

    /// A replica that has finished loading one source.
    async fn with(path: &'static str, skills: &[FakeSkill]) -> Self {
        let mut replica = Self::new();
        replica.write(path, skills);
        replica.settle().await;
        replica
    }

    fn restart(&mut self) {
        (self.state, self.catalog) = (new_state(&self.stages, &self.store), Arc::default());
    }

    fn write(&mut self, path: &'static str, skills: &[FakeSkill]) {
        self.edit(path, Some(skills.to_vec()));
    }

    fn break_manifest(&mut self, path: &'static str) {
        self.edit(path, None);
    }

    fn edit(&mut self, path: &'static str, contents: Option<Vec<FakeSkill>>) {
        let mut edits = self.stages.edits.lock().unwrap();
        self.mount.insert(path, edits.len());
        edits.push(contents);
    }

    fn scan(&self) -> ScanResult {
        static MOUNT: LazyLock<Arc<Mount>> = LazyLock::new(|| Arc::new(Mount::new(Vec::new(), &CONFIG)));
        if !self.mount_is_readable {
            let root = RootState { unreadable: vec![(String::new(), "I/O error".into())], ..RootState::default() };
            return ScanResult { roots: vec![root], ..ScanResult::default() };
        }
        let scanned = |(path, edit): (&&str, &usize)| {
            let source = ScannedSource {
                mount: MOUNT.clone(),
                path: path.into(),
                file_name: None,
                default_name: path.to_string(),
                fingerprint: *edit as u64,
                age: Duration::ZERO,
                file_count: 1,
                looks_like_skill: true,
                libraries: Arc::default(),
            };
            (Location { root: 0, path: path.to_string() }, source)
        };
        let root = RootState { volume: Some("volume".into()), ..RootState::default() };
        ScanResult { sources: self.mount.iter().map(scanned).collect(), roots: vec![root] }
    }

    /// Does what the reconciler does in one step, and lets a tick pass. Returns whether anything is under way.
    async fn tick(&mut self) -> bool {
        self.state.apply_scan(self.scan(), false);
        let progress = self.state.advance(true, false);
        if progress.changed {
            if let Some(catalog) = self.state.next_catalog(&self.catalog, Vec::new()) {
                self.catalog = Arc::new(catalog);
            }
            self.state.start_reviews(&self.catalog);
        }
        self.sync();
        self.check_invariants();
        tokio::time::sleep(TICK).await;
        progress.is_busy || progress.changed
    }

    fn sync(&mut self) {
        let (updates, deleted) = (self.state.unrecorded(), self.state.recorded().to_delete().clone());
        if updates.is_empty() && deleted.is_empty() {
            return;
        }
        self.store.retain(|id, _| !deleted.contains(id));
        self.store_clock += 1;
        let mut written = Vec::new();
        for update in updates {
            let Revision { skill, digest, .. } = update.revision;
            let same_name = self.store.get(&update.id).filter(|row| row.name == skill.name);
            let row = LastGood {
                member: update.id.member.clone().unwrap_or_default(),
                root: "/skills".into(),
                path: update.id.source.path.clone(),
                volume: update.volume,
                name: skill.name.clone(),
                version: None,
                revision: skill.revision.clone(),
                digest,
                since_ms: same_name.map_or(self.store_clock, |row| row.since_ms),
            };
            self.store.insert(update.id.clone(), row);
            written.push((update.id, skill.revision.clone()));
        }
        self.state.apply_sync(SyncReport { written, deleted, rows: Some(self.store.clone().into_iter().collect()) });
    }

    async fn run_for(&mut self, time: Duration) {
        for _ in 0..time.as_millis() / TICK.as_millis() {
            self.tick().await;
        }
    }

    async fn settle(&mut self) {
        for _ in 0..200 {
            if !self.tick().await {
                return;
            }
        }
        panic!("the state never comes to rest: {:?}", self.listing());
    }

    fn check_invariants(&self) {
        let mut names = BTreeSet::new();
        for entry in self.catalog.entries() {
            let Some(skill) = &entry.serving else {
                assert!(
                    matches!(entry.status, Status::Preparing | Status::Unavailable | Status::Disabled),
                    "{:?}",
                    self.listing()
                );
                continue;
            };
            assert!(names.insert(&skill.tool_name), "two skills serve under one name: {:?}", self.listing());
            assert!(!is(skill, Invalid) && !is(skill, HeldByGate), "a bad revision serves: {:?}", self.listing());
            assert!(entry.status != Status::Unavailable && entry.name == skill.name, "{:?}", self.listing());
        }
    }

    /// Each entry as its name, its status, and the edit that serves.
    fn listing(&self) -> Vec<String> {
        let line = |entry: &CatalogEntry| match &entry.serving {
            Some(skill) => format!("{} {}", skill.revision, entry.status),
            None => format!("{} {}", entry.name, entry.status),
        };
        self.catalog.entries().iter().map(line).collect()
    }

    /// The rules of the diagnostics of the entry at this position in the listing.
    fn rules(&self, position: usize) -> Vec<&str> {
        self.catalog.entries()[position].diagnostics.iter().map(|diagnostic| diagnostic.rule.as_str()).collect()
    }

    fn recorded(&self) -> Vec<&str> {
        self.store.values().map(|row| row.revision.as_str()).collect()
    }
}

const TWO_GOOD: [FakeSkill; 2] = [("1", "book", Good), ("2", "cancel", Good)];
