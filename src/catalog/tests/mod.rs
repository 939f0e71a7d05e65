//! Tests of the catalog's state machine, on a fake mount and a fake store, with paused time.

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

#[tokio::test(start_paused = true)]
async fn each_skill_of_a_source_has_its_own_status() {
    let mut replica = Replica::new();
    replica.write("trips", &[("1", "a", Good), ("2", "b", Invalid), ("3", "c", SlowToPrepare), ("4", "d", HeldByGate)]);
    replica.run_for(Duration::from_secs(1)).await;
    assert_eq!(replica.listing(), ["a@0 ready", "b unavailable", "c preparing", "d unavailable"]);
    assert_eq!([0, 1, 3].map(|it| replica.rules(it)), [vec![], vec!["invalid-value"], vec!["case-failed"]]);
    replica.settle().await;
    assert_eq!(replica.listing(), ["a@0 ready", "b unavailable", "c@0 ready", "d unavailable"]);
    assert_eq!(replica.recorded(), ["a@0", "c@0"]);
}

#[tokio::test(start_paused = true)]
async fn a_bad_edit_leaves_only_that_skill_on_its_last_good_revision() {
    for quality in [Invalid, NeedsNetwork, HeldByGate] {
        let mut replica = Replica::with("trips", &TWO_GOOD).await;
        replica.write("trips", &[("1", "book", Good), ("2", "cancel", quality)]);
        replica.settle().await;
        assert_eq!(replica.listing(), ["book@1 ready", "cancel@0 stale"], "{quality:?}");
        assert_eq!(replica.recorded(), ["book@1", "cancel@0"]);
    }
}

#[tokio::test(start_paused = true)]
async fn the_old_revision_serves_while_the_new_one_is_prepared() {
    let mut replica = Replica::with("trips", &[("1", "book", Good)]).await;
    replica.write("trips", &[("1", "book", SlowToPrepare)]);
    replica.run_for(Duration::from_secs(1)).await;
    assert_eq!(replica.listing(), ["book@0 preparing"]);
    assert_eq!(replica.state.revisions_in_use().len(), 2);
    replica.settle().await;
    assert_eq!(replica.listing(), ["book@1 ready"]);
    assert_eq!(replica.state.revisions_in_use().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_broken_manifest_leaves_every_skill_on_its_last_good_revision() {
    let mut replica = Replica::with("trips", &TWO_GOOD).await;
    replica.break_manifest("trips");
    replica.settle().await;
    assert_eq!(replica.listing(), ["book@0 stale", "cancel@0 stale"]);
    assert_eq!(replica.rules(1), ["invalid-yaml"]);
}

#[tokio::test(start_paused = true)]
async fn a_source_that_has_never_loaded_is_listed_under_its_own_name() {
    let mut replica = Replica::new();
    replica.break_manifest("trips");
    replica.settle().await;
    assert_eq!(replica.listing(), ["trips unavailable"]);
    replica.write("trips", &TWO_GOOD);
    replica.settle().await;
    assert_eq!(replica.listing(), ["book@1 ready", "cancel@1 ready"]);
}

#[tokio::test(start_paused = true)]
async fn a_skill_that_its_source_stops_yielding_is_removed() {
    let mut replica = Replica::with("trips", &TWO_GOOD).await;
    replica.write("trips", &TWO_GOOD[..1]);
    replica.settle().await;
    assert_eq!((replica.listing(), replica.recorded()), (vec!["book@1 ready".into()], vec!["book@1"]));
    replica.write("trips", &[]);
    replica.settle().await;
    assert!(replica.listing().is_empty() && replica.store.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_source_is_removed_only_after_it_has_been_missing_for_a_while() {
    let mut replica = Replica::with("trips", &TWO_GOOD).await;
    let files = std::mem::take(&mut replica.mount);
    replica.run_for(SETTLE * 2).await;
    assert_eq!(replica.listing(), ["book@0 ready", "cancel@0 ready"]);
    replica.mount = files;
    replica.settle().await;
    assert_eq!(*replica.stages.preparations.lock().unwrap(), ["book", "cancel"]);

    replica.mount.clear();
    replica.settle().await;
    assert!(replica.listing().is_empty() && replica.store.is_empty());
}

#[tokio::test(start_paused = true)]
async fn an_unreadable_mount_removes_nothing_even_across_a_restart() {
    let mut replica = Replica::with("trips", &TWO_GOOD).await;
    replica.mount_is_readable = false;
    for _ in 0..2 {
        replica.run_for(SETTLE * 10).await;
        assert_eq!(replica.listing(), ["book@0 stale", "cancel@0 stale"]);
        assert_eq!(replica.rules(0), ["mount-unreadable"]);
        replica.restart();
    }
    replica.settle().await;
    replica.mount_is_readable = true;
    replica.settle().await;
    assert_eq!(replica.listing(), ["book@0 ready", "cancel@0 ready"]);
}

#[tokio::test(start_paused = true)]
async fn a_restart_restores_each_skill_from_its_own_last_good_revision() {
    let mut replica = Replica::with("trips", &TWO_GOOD).await;
    replica.write("trips", &[("1", "book", Good), ("2", "cancel", Invalid)]);
    replica.settle().await;
    replica.break_manifest("trips");
    replica.restart();
    replica.settle().await;
    assert_eq!(replica.listing(), ["book@1 stale", "cancel@0 stale"]);
}

#[tokio::test(start_paused = true)]
async fn skills_that_were_deleted_during_a_stop_do_not_come_back() {
    let mut replica = Replica::with("trips", &TWO_GOOD).await;
    replica.write("weather", &[("1", "forecast", Good)]);
    replica.settle().await;
    replica.mount.remove("weather");
    replica.write("trips", &TWO_GOOD[..1]);
    replica.restart();
    replica.settle().await;
    assert_eq!((replica.listing(), replica.recorded()), (vec!["book@2 ready".into()], vec!["book@2"]));
}

#[tokio::test(start_paused = true)]
async fn a_transient_failure_is_retried_without_disturbing_the_other_skills() {
    let mut replica = Replica::with("trips", &[("1", "book", Good), ("2", "cancel", NeedsNetwork)]).await;
    replica.run_for(Duration::from_secs(2)).await;
    assert_eq!(replica.listing(), ["book@0 ready", "cancel unavailable"]);
    replica.stages.network_is_up.store(true, Ordering::Relaxed);
    replica.run_for(Duration::from_secs(10)).await;
    assert_eq!(replica.listing(), ["book@0 ready", "cancel@0 ready"]);
    assert_eq!(replica.stages.preparations.lock().unwrap().iter().filter(|name| *name == "book").count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_retry_does_not_restart_the_preparation_of_another_skill() {
    let replica = Replica::with("trips", &[("1", "book", SlowToPrepare), ("2", "cancel", NeedsNetwork)]).await;
    assert_eq!(replica.listing(), ["book@0 ready", "cancel unavailable"]);
    assert_eq!(replica.stages.preparations.lock().unwrap()[..3], ["book", "cancel", "cancel"]);
}

#[tokio::test(start_paused = true)]
async fn a_failed_install_for_scripts_is_a_warning_and_is_tried_again() {
    let mut replica = Replica::with("guide", &[("1", "guide", HasScripts)]).await;
    replica.run_for(Duration::from_secs(2)).await;
    assert_eq!((replica.listing(), replica.rules(0)), (vec!["guide@0 ready".into()], vec!["install-failed"]));
    replica.stages.network_is_up.store(true, Ordering::Relaxed);
    replica.run_for(Duration::from_mins(1)).await;
    assert_eq!((replica.listing(), replica.rules(0)), (vec!["guide@0 ready".into()], vec![]));
}

#[tokio::test(start_paused = true)]
async fn a_skill_serves_only_while_its_secret_is_granted() {
    let mut replica = Replica::with("trips", &[("1", "book", Good), ("2", "cancel", NeedsSecret)]).await;
    for (is_withdrawn, expected) in [(true, "cancel unavailable"), (false, "cancel@0 ready")] {
        replica.stages.secret_is_withdrawn.store(is_withdrawn, Ordering::Relaxed);
        replica.run_for(Duration::from_secs(2)).await;
        assert_eq!(replica.listing(), ["book@0 ready", expected]);
    }
}

#[tokio::test(start_paused = true)]
async fn files_that_keep_changing_are_reported_and_load_once_they_are_still() {
    let mut replica = Replica::new();
    for _ in 0..10 {
        replica.write("trips", &TWO_GOOD);
        replica.tick().await;
    }
    assert_eq!((replica.listing(), replica.rules(0)), (vec!["trips preparing".into()], vec!["unsettled"]));
    replica.settle().await;
    assert_eq!(replica.listing(), ["book@9 ready", "cancel@9 ready"]);
}

#[tokio::test(start_paused = true)]
async fn a_name_stays_with_its_holder_and_only_the_skill_that_wants_it_fails() {
    let mut replica = Replica::with("z", &[("1", "book", Good)]).await;
    replica.write("a", &TWO_GOOD);
    for _ in 0..2 {
        replica.settle().await;
        assert_eq!(replica.listing(), ["book@0 ready", "book unavailable", "cancel@1 ready"]);
        assert_eq!([0, 1].map(|it| replica.rules(it)), [["duplicate-name"]; 2]);
        replica.restart();
    }
    replica.mount.remove("z");
    replica.settle().await;
    assert_eq!(replica.listing(), ["book@1 ready", "cancel@1 ready"]);
}

#[tokio::test(start_paused = true)]
async fn of_newcomers_the_shallower_path_wins_however_slow_it_is() {
    let mut replica = Replica::new();
    replica.write("a/deep", &[("1", "book", Good)]);
    replica.write("z", &[("1", "book", SlowToPrepare)]);
    replica.run_for(Duration::from_secs(1)).await;
    assert_eq!(replica.listing(), ["book preparing"; 2]);
    replica.settle().await;
    assert_eq!(replica.listing(), ["book@1 ready", "book unavailable"]);
}

#[tokio::test(start_paused = true)]
async fn a_skill_that_is_renamed_to_a_taken_name_keeps_its_old_revision() {
    let mut replica = Replica::with("trips", &TWO_GOOD).await;
    replica.write("trips", &[("1", "book", Good), ("2", "book", Good)]);
    replica.settle().await;
    assert_eq!(replica.listing(), ["book@1 ready", "cancel@0 stale"]);
    assert_eq!(replica.rules(1), ["duplicate-name"]);
}

#[tokio::test(start_paused = true)]
async fn two_skills_can_swap_names() {
    let mut replica = Replica::with("trips", &TWO_GOOD).await;
    replica.write("trips", &[("1", "cancel", Good), ("2", "book", Good)]);
    replica.settle().await;
    assert_eq!(replica.listing(), ["book@1 ready", "cancel@1 ready"]);
    assert_eq!(replica.recorded(), ["cancel@1", "book@1"]);
}

#[derive(Debug, Clone)]
enum Event {
    Write(&'static str, Vec<FakeSkill>),
    BreakManifest(&'static str),
    Delete(&'static str),
    ToggleMount,
    Restart,
}

fn event() -> impl Strategy<Value = Event> {
    let path = || select(vec!["a", "b", "c/d"]);
    let skill = (select(vec!["w", "x", "y", "z"]), select(vec![Good, Good, Good, Invalid, SlowToPrepare, HeldByGate]));
    let skills = vec(skill, 0..4).prop_map(|skills| {
        ["1", "2", "3"]
            .into_iter()
            .zip(skills)
            .map(|(member, (name, quality))| (member, name, quality))
            .collect::<Vec<_>>()
    });
    prop_oneof![
        6 => (path(), skills).prop_map(|(path, skills)| Event::Write(path, skills)),
        1 => path().prop_map(Event::BreakManifest),
        1 => path().prop_map(Event::Delete),
        1 => Just(Event::ToggleMount),
        1 => Just(Event::Restart),
    ]
}

/// Checks that a replica at rest lists what is on the mount, and that the store has what serves.
fn check_at_rest(replica: &Replica) {
    let (edits, listing) = (replica.stages.edits.lock().unwrap(), replica.listing());
    let mut unexplained: Vec<_> = replica.catalog.entries().iter().collect();
    for (path, edit) in &replica.mount {
        let path = format!("/skills/{path}");
        let Some(skills) = &edits[*edit] else {
            let entries: Vec<_> = unexplained.extract_if(.., |entry| entry.path == path).collect();
            assert!(!entries.is_empty() && entries.iter().all(|it| it.status != Status::Ready), "{listing:?}");
            continue;
        };
        for (member, name, quality) in skills {
            let is_it = |entry: &&CatalogEntry| entry.path == path && entry.member.as_deref() == Some(*member);
            let entry = unexplained.remove(unexplained.iter().position(is_it).expect("every skill is listed"));
            let errors: Vec<_> = entry.diagnostics.iter().filter(|it| it.is_error()).map(|it| &*it.rule).collect();
            if entry.status == Status::Ready {
                assert_eq!(entry.serving.as_ref().unwrap().revision, format!("{name}@{edit}"));
            } else if matches!(quality, Good | SlowToPrepare) {
                assert!(errors.contains(&"duplicate-name"), "a good skill is held back: {listing:?}");
            } else {
                assert!(!errors.is_empty(), "a skill fails without a reason: {listing:?}");
            }
        }
    }
    assert!(unexplained.is_empty(), "a removed skill is listed: {listing:?}");
    let recorded = replica.recorded();
    assert!(replica.catalog.serving().all(|skill| recorded.contains(&&*skill.revision)), "{listing:?} {recorded:?}");
}

proptest! {
    #![proptest_config(crate::testing::seeded())]

    /// `Replica::tick` also checks the invariants that must hold at every moment.
    #[test]
    fn after_any_events_the_catalog_comes_to_match_the_mount(events in vec((event(), 0..12u32), 1..12)) {
        let runtime = crate::testing::paused_runtime();
        runtime.block_on(async {
            let mut replica = Replica::new();
            for (event, ticks) in events {
                match event {
                    Event::Write(path, skills) => replica.write(path, &skills),
                    Event::BreakManifest(path) => replica.break_manifest(path),
                    Event::Delete(path) => _ = replica.mount.remove(path),
                    Event::ToggleMount => replica.mount_is_readable ^= true,
                    Event::Restart => replica.restart(),
                }
                replica.run_for(TICK * ticks).await;
            }
            replica.mount_is_readable = true;
            replica.settle().await;
            check_at_rest(&replica);
        });
    }
}
