//! The one task that owns the loader's state. It never waits for a mount, a skill or the database: it starts jobs,
//! takes in what they bring, and swaps in a new catalog when the outcome differs.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use arc_swap::ArcSwap;
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;

use super::{
    clearance,
    git::Checkout,
    ledger::{Ledger, Reply, Update},
    names::{Names, Sources},
    roots::Roots,
    scan::Scan,
    scanner::Scanner,
    source::{Presence, Source},
    stages::Stages,
    view::Catalog,
};

/// How often timers are looked at while something is under way, and otherwise.
const BUSY_TICK: Duration = Duration::from_millis(100);
const IDLE_TICK: Duration = Duration::from_secs(1);
/// How long a rescan's answer waits for the store to learn of it.
const RECORDING: Duration = Duration::from_millis(500);

/// Asks for a scan, and to be told when it is live.
pub struct Rescan {
    /// Read every file again, and retry what failed.
    pub force: bool,
    /// Skills that are still being prepared then are not waited for.
    pub deadline: Instant,
    pub done: oneshot::Sender<()>,
}

struct Waiter {
    rescan: Rescan,
    request: u64,
    /// The number of the scan that answered the request.
    scan: Option<u64>,
    live_since: Option<Instant>,
}

/// What the task shows to everyone else.
#[derive(Default)]
pub struct Published {
    pub catalog: ArcSwap<Catalog>,
    pub changes: watch::Sender<()>,
    pub ready: watch::Sender<bool>,
}

pub struct Reconciler {
    stages: Arc<Stages>,
    scanner: Scanner,
    checkouts: Arc<[Checkout]>,
    published: Arc<Published>,
    roots: Roots,
    ledger: Ledger,
    sources: Sources,
    names: Names,
    waiters: Vec<Waiter>,
    scans: u64,
    has_adopted: bool,
    grants_checked: Instant,
}

impl Reconciler {
    pub fn new(
        stages: Arc<Stages>,
        scanner: Scanner,
        checkouts: Arc<[Checkout]>,
        published: Arc<Published>,
        roots: Roots,
        ledger: Ledger,
    ) -> Self {
        Self {
            stages,
            scanner,
            checkouts,
            published,
            roots,
            ledger,
            sources: Sources::new(),
            names: Names::default(),
            waiters: Vec::new(),
            scans: 0,
            has_adopted: false,
            grants_checked: Instant::now(),
        }
    }

    pub async fn run(mut self, mut rescans: mpsc::Receiver<Rescan>, stop: CancellationToken) {
        let wake = self.stages.wake.clone();
        loop {
            while let Ok(rescan) = rescans.try_recv() {
                self.waiters.push(Waiter { rescan, request: self.scanner.request(), scan: None, live_since: None });
            }
            let started = Instant::now();
            let is_busy = self.step();
            // Results that come in a burst share one swap.
            tokio::time::sleep((started.elapsed() * 3).min(BUSY_TICK)).await;
            tokio::select! {
                () = stop.cancelled() => break,
                () = wake.notified() => {}
                () = tokio::time::sleep(if is_busy { BUSY_TICK } else { IDLE_TICK }) => {}
            }
        }
        _ = tokio::time::timeout(self.stages.config.database.timeout, self.finish()).await;
    }

    /// Records what is still unrecorded, so that the next start knows the last good revisions.
    async fn finish(&mut self) {
        if let Some(reply) = self.ledger.wait().await {
            self.note_recorded(reply);
        }
        self.record();
        self.ledger.wait().await;
        self.ledger.leave().await;
    }

    /// Returns whether anything is under way.
    fn step(&mut self) -> bool {
        let mut changed = false;
        if let Some((scan, request)) = self.scanner.take() {
            changed |= self.apply(scan, request);
        }
        if self.scans == 0 {
            return true;
        }
        let reply = self.ledger.receive();
        if reply.is_some() || (self.ledger.has_read() && !self.has_adopted) {
            reply.into_iter().for_each(|reply| self.note_recorded(reply));
            self.adopt();
            changed = true;
        }
        changed |= self.advance();
        if changed {
            let is_ready = *self.published.ready.borrow();
            clearance::promote(&mut self.sources, &self.names, &self.ledger, &self.stages, is_ready);
        }
        let mut is_busy = false;
        for (place, source) in &mut self.sources {
            if !source.is_current() || source.presence != Presence::Present {
                changed |= self.ledger.last_good(place).is_some_and(|last| source.fall_back(last, &self.stages));
            }
            source.busy_since = source.is_busy().then(|| source.busy_since.unwrap_or_else(Instant::now));
            is_busy |= source.is_busy();
        }
        let problems = self.roots.problems(&self.checkouts);
        let before = self.published.catalog.load_full();
        if changed || problems != before.problems() {
            let entries = self.names.assign(&self.sources, self.roots.all(), &mut self.ledger);
            if let Some(catalog) = before.successor(entries, problems, self.stages.config.limits.call_depth) {
                catalog.log_changes(&before, !*self.published.ready.borrow());
                self.published.catalog.store(Arc::new(catalog));
                self.published.changes.send_replace(());
            }
            let live = self.published.catalog.load_full();
            self.sources.values_mut().for_each(|source| source.start_review(&self.stages, &live));
            self.stages.runtime.retain(&self.sources.values().flat_map(Source::skills).cloned().collect::<Vec<_>>());
        }
        self.record();
        self.answer();
        is_busy || !self.waiters.is_empty()
    }

    fn apply(&mut self, Scan { mut found, roots }: Scan, request: u64) -> bool {
        self.scans += 1;
        let mut force = false;
        for waiter in self.waiters.iter_mut().filter(|waiter| waiter.scan.is_none() && waiter.request <= request) {
            waiter.scan = Some(self.scans);
            force |= waiter.rescan.force;
        }
        self.roots.update(roots, &self.ledger);
        let mut changed = false;
        for (place, source) in &mut self.sources {
            changed |= match found
                .remove(place)
                .filter(|found| found.is_skill || source.good.is_some() || self.ledger.last_good(place).is_some())
            {
                Some(found) => source.see(found, self.scans, force, &self.stages),
                None => source.miss(self.roots.obstacle(place)),
            };
        }
        for (place, found) in found {
            let last = self.ledger.last_good(&place);
            if found.is_skill || last.is_some() {
                let mut source =
                    Source::new(last.map_or(&found.default_name, |last| &last.name).clone(), Presence::Present);
                source.recorded = last.map(|last| last.revision.clone());
                changed |= source.see(found, self.scans, force, &self.stages);
                self.sources.insert(place, source);
            }
        }
        changed
    }

    /// Where the mount cannot say which skills exist, the store does.
    fn adopt(&mut self) {
        if !self.ledger.has_read() {
            return;
        }
        let mut deleted = Vec::new();
        for (place, last) in self.ledger.rows() {
            if self.sources.contains_key(place) {
                continue;
            }
            if let Some(reason) = self.roots.obstacle(place) {
                self.sources.insert(place.clone(), Source::new(last.name.clone(), Presence::Unknown(reason)));
            } else if !self.has_adopted {
                // Later on, such a row is a new skill that has reached another replica's mount first.
                deleted.push(place.clone());
            }
        }
        deleted.into_iter().for_each(|place| self.ledger.forget(place));
        self.sources.retain(|place, source| {
            let is_unseen = matches!(source.presence, Presence::Unknown(_));
            let is_loser = source.good.is_some() && !self.names.is_holder(place, source);
            !is_unseen || is_loser || source.unrecorded().is_some() || self.ledger.last_good(place).is_some()
        });
        self.has_adopted = true;
    }

    fn advance(&mut self) -> bool {
        let scan = &self.stages.config.scan;
        let checks_grants = self.grants_checked.elapsed() >= scan.interval.min(IDLE_TICK)
            || self.waiters.iter().any(|waiter| waiter.rescan.force);
        if checks_grants {
            self.grants_checked = Instant::now();
        }
        let (mut changed, mut needs_scan) = (false, false);
        self.sources.retain(|place, source| {
            changed |= source.advance(&self.stages, &mut needs_scan);
            changed |= checks_grants && source.check_grants(&self.stages);
            let is_deleted = source.is_deleted(scan.settle);
            if is_deleted {
                self.ledger.forget(place.clone());
                changed = true;
            }
            !is_deleted
        });
        if needs_scan {
            self.scanner.request();
        }
        changed
    }

    fn record(&mut self) {
        let catalog = self.published.catalog.load_full();
        let follows = catalog.entries().iter().any(|entry| entry.status != super::view::Status::Ready);
        self.ledger.send(&catalog, follows, |ledger| {
            let updates = self.sources.iter().filter_map(|(place, source)| {
                // A replica whose mount lagged may have taken it for deleted.
                let is_lost = || source.presence == Presence::Present && ledger.last_good(place).is_none();
                let revision =
                    source.unrecorded().or(source.good.as_ref().filter(|_| source.is_current() && is_lost()))?;
                let update =
                    || Update { place: place.clone(), volume: self.roots.volume(place), revision: revision.clone() };
                self.names.is_holder(place, source).then(update)
            });
            updates.collect()
        });
    }

    fn note_recorded(&mut self, reply: Reply) {
        for (place, revision) in reply.recorded {
            self.sources.entry(place).and_modify(|source| source.recorded = Some(revision));
        }
    }

    fn answer(&mut self) {
        let patience = self.stages.config.scan.ready_timeout;
        let now = Instant::now();
        let is_done = |waiter: &mut Waiter| {
            let holds_back = |source: &Source, scan| {
                let is_fresh =
                    source.busy_since.is_some_and(|since| now < (since + patience).min(waiter.rescan.deadline));
                (source.is_capturing() && source.scan <= scan) || (is_fresh && !source.is_restless())
            };
            if waiter.scan.is_some_and(|scan| !self.sources.values().any(|source| holds_back(source, scan))) {
                waiter.live_since.get_or_insert(now);
            }
            let is_recorded = |since: Instant| !self.ledger.is_writing() || now >= since + RECORDING;
            waiter.live_since.is_some_and(is_recorded) || waiter.rescan.done.is_closed()
        };
        self.waiters.extract_if(.., is_done).for_each(|waiter| _ = waiter.rescan.done.send(()));
    }
}
