//! The one task that owns the catalog's state, and connects it to the scanner, the store and the rest of the gateway.
//!
//! It never waits for a mount, a skill or the database. It hands their results to the state as they arrive, and
//! publishes a new catalog when the outcome differs.

use std::{sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use tokio::{
    sync::{Notify, mpsc, oneshot, watch},
    time::Instant,
};
use tokio_util::sync::CancellationToken;

use super::{
    git::Checkout,
    revision_sync::RevisionSync,
    scanner::Scanner,
    source::Source,
    state::CatalogState,
    switch_sync::SwitchSync,
    view::{Catalog, Status},
};
use crate::{
    config::Config, disk::FreeSpace, runtime::Runtime, settings::LiveSettings, skill::Skill, store::switches::Switches,
};

/// How often timers are looked at while some work is under way.
const BUSY_TICK: Duration = Duration::from_millis(100);
/// How often timers are looked at otherwise.
const IDLE_TICK: Duration = Duration::from_secs(1);
/// How long the answer to a rescan waits for its outcome to be recorded in the store.
const MAX_WAIT_FOR_STORE: Duration = Duration::from_millis(500);

/// Asks for a scan, and to be told when its outcome is live.
pub struct Rescan {
    /// Whether to read every file again, and retry what failed.
    pub force: bool,
    /// Whether the operator's grants have changed, by which the members of collections are grouped.
    pub has_new_grants: bool,
    /// The answer does not wait beyond this for skills that are being prepared.
    pub deadline: Instant,
    pub done: oneshot::Sender<()>,
}

/// A rescan that has not been answered yet.
struct PendingRescan {
    rescan: Rescan,
    /// The number that the scanner gave to the request.
    request: u64,
    /// The number of the scan that answered the request, once one has.
    scan: Option<u64>,
    live_since: Option<Instant>,
}

/// What the task shows to the rest of the gateway.
#[derive(Default)]
pub struct Published {
    pub catalog: ArcSwap<Catalog>,
    pub changes: watch::Sender<()>,
    pub ready: watch::Sender<bool>,
    /// The switches that the catalog has been built with.
    pub switches: watch::Sender<Arc<Switches>>,
}

/// What the task exchanges with the store.
pub struct StoreSync {
    pub revisions: RevisionSync,
    pub switches: Arc<SwitchSync>,
}

pub struct Reconciler {
    config: Arc<Config>,
    settings: LiveSettings,
    state: CatalogState,
    scanner: Scanner,
    checkouts: Arc<[Checkout]>,
    /// These two are `None` when there is no database.
    sync: Option<RevisionSync>,
    switches: Option<Arc<SwitchSync>>,
    runtime: Arc<Runtime>,
    published: Arc<Published>,
    pending: Vec<PendingRescan>,
}

impl Reconciler {
    pub fn new(
        settings: LiveSettings,
        state: CatalogState,
        scanner: Scanner,
        checkouts: Arc<[Checkout]>,
        store: Option<StoreSync>,
        runtime: Arc<Runtime>,
        published: Arc<Published>,
    ) -> Self {
        let (config, (sync, switches)) = (settings.config(), store.map(|it| (it.revisions, it.switches)).unzip());
        Self { config, settings, state, scanner, checkouts, sync, switches, runtime, published, pending: Vec::new() }
    }

    /// Runs until `stop`. `wake` must be notified whenever there is a scan, a rescan or a job's result to take in.
    pub async fn run(mut self, mut rescans: mpsc::Receiver<Rescan>, wake: Arc<Notify>, stop: CancellationToken) {
        loop {
            while let Ok(rescan) = rescans.try_recv() {
                if rescan.has_new_grants {
                    self.state.note_new_grants();
                }
                let request = self.scanner.request();
                self.pending.push(PendingRescan { rescan, request, scan: None, live_since: None });
            }
            let started = Instant::now();
            let is_busy = self.step();
            // The pause lets results that come in a burst share one new catalog.
            tokio::time::sleep((started.elapsed() * 3).min(BUSY_TICK)).await;
            tokio::select! {
                () = stop.cancelled() => break,
                () = wake.notified() => {}
                () = tokio::time::sleep(if is_busy { BUSY_TICK } else { IDLE_TICK }) => {}
            }
        }
        _ = tokio::time::timeout(self.config.database.timeout, self.finish()).await;
    }

    /// Records what is still unrecorded, so that the next start knows the last good revisions.
    async fn finish(&mut self) {
        let Some(sync) = &mut self.sync else { return };
        if let Some(report) = sync.wait().await {
            self.state.apply_sync(report);
        }
        sync.start_if_due(&self.published.catalog.load_full(), &self.state);
        sync.wait().await;
        sync.leave().await;
    }

    /// Returns whether anything is under way.
    fn step(&mut self) -> bool {
        self.take_scan();
        if self.state.scans() == 0 {
            return true;
        }
        if let Some(report) = self.sync.as_mut().and_then(RevisionSync::take_report) {
            self.state.apply_sync(report);
        }
        let is_ready = *self.published.ready.borrow();
        self.state.apply_config(self.settings.config());
        let switches = self.switches.as_ref().map(|sync| sync.latest());
        let new_switches = switches.filter(|latest| !Arc::ptr_eq(latest, &self.published.switches.borrow()));
        new_switches.iter().for_each(|switches| self.state.apply_switches(switches, is_ready));
        let progress = self.state.advance(is_ready, self.pending.iter().any(|pending| pending.rescan.force));
        self.state.watch_free_space(|| FreeSpace::at(&self.config.state_dir));
        if progress.needs_scan {
            self.scanner.request();
        }
        self.publish(progress.changed);
        new_switches.into_iter().for_each(|switches| _ = self.published.switches.send_replace(switches));
        if let Some(sync) = &mut self.sync {
            sync.start_if_due(&self.published.catalog.load_full(), &self.state);
        }
        self.answer_rescans();
        progress.is_busy || !self.pending.is_empty()
    }

    fn take_scan(&mut self) {
        let Some((scan, last_request)) = self.scanner.take() else { return };
        let mut force = false;
        for pending in self.pending.iter_mut().filter(|it| it.scan.is_none() && it.request <= last_request) {
            pending.scan = Some(self.state.scans() + 1);
            force |= pending.rescan.force;
        }
        self.state.apply_scan(scan, force);
    }

    fn publish(&mut self, state_changed: bool) {
        let problems = self.state.roots().problems(&self.checkouts);
        let before = self.published.catalog.load_full();
        if !state_changed && problems == before.problems() {
            return;
        }
        if let Some(catalog) = self.state.next_catalog(&before, problems) {
            catalog.log_changes(&before, !*self.published.ready.borrow());
            self.published.catalog.store(Arc::new(catalog));
            self.published.changes.send_replace(());
        }
        let catalog = self.published.catalog.load_full();
        self.state.start_reviews(&catalog);
        // An idle worker may still be at work in the background, with a secret that has been withdrawn.
        let is_stopped = |skill: &Skill| {
            catalog.find(&skill.name).is_some_and(|it| matches!(it.status, Status::Disabled | Status::Unavailable))
        };
        self.runtime.retain(&self.state.revisions_in_use(), is_stopped);
    }

    /// Answers each rescan whose sources have been read, and whose skills are prepared or have had their time.
    fn answer_rescans(&mut self) {
        let ready_timeout = self.config.scan.ready_timeout;
        let is_writing = self.sync.as_ref().is_some_and(RevisionSync::is_writing);
        let now = Instant::now();
        let is_done = |pending: &mut PendingRescan| {
            let holds_back = |source: &Source, scan| {
                let has_time_left =
                    source.busy_since.is_some_and(|since| now < (since + ready_timeout).min(pending.rescan.deadline));
                (source.is_reading() && source.scan <= scan) || (has_time_left && !source.is_unsettled())
            };
            let awaits_pinned = self.state.is_restoring_pinned() && now < pending.rescan.deadline;
            let is_live = |scan| !awaits_pinned && !self.state.sources().iter().any(|source| holds_back(source, scan));
            if pending.scan.is_some_and(is_live) {
                pending.live_since.get_or_insert(now);
            }
            let is_recorded = |since: Instant| !is_writing || now >= since + MAX_WAIT_FOR_STORE;
            pending.live_since.is_some_and(is_recorded) || pending.rescan.done.is_closed()
        };
        self.pending.extract_if(.., is_done).for_each(|pending| _ = pending.rescan.done.send(()));
    }
}
