//! The handle through which the gateway starts, reads, reloads and stops the catalog, and the upkeep of its snapshots.

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, anyhow, ensure};
use futures_util::future::join_all;
use tokio::{
    sync::{Notify, Semaphore, SetOnce, mpsc, oneshot, watch},
    time::{Instant, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    collections::MemberLists,
    git::Checkout,
    job::RetryTimer,
    promotion::Gate,
    reconcile::{Published, Reconciler, Rescan, StoreSync},
    recorded::RecordedRevisions,
    revision_sync::RevisionSync,
    roots::Roots,
    scanner::Scanner,
    snapshots::{DamageCheck, Snapshots},
    stage_io::StageIo,
    stages::{StageRunner, Stages},
    state::CatalogState,
    switch_sync::SwitchSync,
    view::Catalog,
};
use crate::{
    disk::FreeSpace,
    runtime::Runtime,
    settings::LiveSettings,
    store::{self, Store, revisions::KeptRevision, switches::Switches},
    task::{blocking, cleanup_interval},
};

/// The most sources that are read from the mounts at once.
const READERS: usize = 4;
/// How long a reload gives the mounts to answer, on top of `scan.ready_timeout`.
const SCAN_TIMEOUT: Duration = Duration::from_secs(30);

/// Each poll checks that one file of each snapshot exists. One poll in this many checks every file.
const POLLS_PER_FULL_CHECK: u64 = 30;

/// Loads skills from the mounts in the background, and holds the newest catalog.
pub struct Loader {
    io: Arc<StageIo>,
    wake: Arc<Notify>,
    published: Arc<Published>,
    checkouts: Arc<[Checkout]>,
    /// It is `None` when there is no database.
    switches: Option<Arc<SwitchSync>>,
    rescans: mpsc::Sender<Rescan>,
    tasks: TaskTracker,
    stop: CancellationToken,
}

impl Loader {
    /// Starts scanning in the background. `replica` names this process in the store.
    pub async fn start(
        settings: LiveSettings,
        replica: String,
        store: Store,
        runtime: Arc<Runtime>,
    ) -> anyhow::Result<Arc<Self>> {
        Self::launch(settings, Some((store, replica)), runtime, Vec::new()).await
    }

    /// Loads what the mounts hold now, with no database and so with no older revision to fall back on. Unless
    /// `focus` is empty, only the skills under its canonical paths are prepared.
    pub async fn inspect(
        settings: LiveSettings,
        runtime: Arc<Runtime>,
        focus: Vec<PathBuf>,
    ) -> anyhow::Result<Arc<Catalog>> {
        let loader = Self::launch(settings, None, runtime, focus).await?;
        loader.ready().await;
        loader.stop().await;
        Ok(loader.catalog())
    }

    /// `database` is the store, with this replica's name in it.
    async fn launch(
        settings: LiveSettings,
        database: Option<(Store, String)>,
        runtime: Arc<Runtime>,
        focus: Vec<PathBuf>,
    ) -> anyhow::Result<Arc<Self>> {
        let config = settings.config();
        let snapshots = Snapshots::new(&config.state_dir)
            .with_context(|| format!("cannot write to the state directory {}", config.state_dir.display()))?;
        let (wake, readers) = (Arc::new(Notify::new()), Arc::new(Semaphore::new(READERS)));
        let (store, gate) = (database.as_ref().map(|(store, _)| store.clone()), SetOnce::new());
        let member_lists = MemberLists::new(settings.clone(), runtime.clone(), store.clone());
        let io = Arc::new(StageIo {
            config: config.clone(),
            runtime: runtime.clone(),
            settings: settings.clone(),
            store,
            snapshots,
            readers,
            focus,
            gate,
            member_lists,
            restores: Default::default(),
        });

        // The scanner notices a new commit by itself, so a pull wakes the reconciler only to publish its error.
        let pulled = wake.clone();
        let checkouts: Arc<[_]> = Checkout::start_all(&config, Arc::new(move || pulled.notify_one())).into();
        let roots = Roots::new(&config, &checkouts).context("a directory in `skills` is not a path")?;
        let scanner = Scanner::start(settings.clone(), roots.all().to_vec(), wake.clone())?;
        let (mut sync, mut recorded) = (None, RecordedRevisions::default());
        if let Some((store, replica)) = database {
            let switches = SwitchSync::start(store.clone(), wake.clone()).await;
            let switches = switches.context("cannot read which skills are disabled or pinned")?;
            let revisions = RevisionSync::new(io.clone(), store, wake.clone(), roots.all().to_vec(), replica);
            // If these cannot be read, the loader starts without them and a later exchange reads them.
            revisions.read_rows().await.into_iter().for_each(|rows| recorded.replace(rows));
            sync = Some(StoreSync { revisions, switches });
        }
        let switches = sync.as_ref().map(|sync| sync.switches.clone());
        let runner = StageRunner { stages: io.clone(), wake: wake.clone() };
        let state = CatalogState::new(config.clone(), runner, roots, recorded);

        let published = Arc::<Published>::default();
        let reconciler = Reconciler::new(settings, state, scanner, checkouts.clone(), sync, runtime, published.clone());
        let (rescans, requests) = mpsc::channel(16);
        let (tasks, stop) = (TaskTracker::new(), CancellationToken::new());
        tasks.spawn(reconciler.run(requests, wake.clone(), stop.clone()));
        switches.iter().for_each(|sync| _ = tasks.spawn(stop.clone().run_until_cancelled_owned(sync.clone().poll())));
        let loader = Arc::new(Self { io, wake, published, checkouts, switches, rescans, tasks, stop });
        loader.tasks.spawn(loader.stop.clone().run_until_cancelled_owned(loader.clone().become_ready_and_maintain()));
        loader.tasks.close();
        Ok(loader)
    }

    /// Supplies the gate. With `gate.enabled`, a revision that needs a review waits until this has been called.
    pub fn set_gate(&self, gate: impl Gate + 'static) {
        _ = self.io.gate.set(Box::new(gate));
    }

    /// The newest catalog. It is a new `Arc` only when something changed, so others can cache by its address.
    pub fn catalog(&self) -> Arc<Catalog> {
        self.published.catalog.load_full()
    }

    /// Waits up to `scan.ready_timeout` for the first scan, because a client would take a partial list for the whole.
    pub async fn loaded(&self) -> Arc<Catalog> {
        if !self.is_ready() {
            _ = timeout(self.io.config.scan.ready_timeout, self.ready()).await;
        }
        self.catalog()
    }

    /// A receiver that is notified after each new catalog is published.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.published.changes.subscribe()
    }

    /// Whether the first scan is live, and its `preparing` skills are done or have had their time.
    pub fn is_ready(&self) -> bool {
        *self.published.ready.borrow()
    }

    /// Waits until `is_ready` is true.
    pub async fn ready(&self) {
        _ = self.published.ready.subscribe().wait_for(|is_ready| *is_ready).await;
    }

    /// Pulls the git checkouts, reads every file again, retries what failed, and waits until the outcome is live.
    /// Returns false if a mount did not answer in time, or the gateway is stopping.
    pub async fn reload(&self) -> bool {
        let ready_timeout = self.io.config.scan.ready_timeout;
        _ = timeout(ready_timeout, join_all(self.checkouts.iter().map(Checkout::pull))).await;
        timeout(ready_timeout + SCAN_TIMEOUT, self.rescan(true, Instant::now() + ready_timeout)).await == Ok(true)
    }

    /// Checks the skills against settings that have just changed, and waits until the outcome is live. With
    /// `has_new_grants`, it also tries again whatever has failed to load.
    pub async fn take_up_settings(&self, has_new_grants: bool) {
        let patience = if has_new_grants { self.io.config.scan.ready_timeout } else { Duration::ZERO };
        let rescan = |done| Rescan { force: has_new_grants, has_new_grants, deadline: Instant::now() + patience, done };
        _ = timeout(patience + SCAN_TIMEOUT, self.ask(rescan)).await;
    }

    /// Gives a revision that has just begun to serve a moment to reach the store.
    pub(super) async fn await_recording(&self) {
        _ = timeout(SCAN_TIMEOUT, self.rescan(false, Instant::now())).await;
    }

    /// Reads the switches now, and waits up to `scan.ready_timeout` until the catalog has them.
    pub(super) async fn refresh_switches(&self) -> store::Result<Arc<Switches>> {
        let sync = self.switches.as_ref().expect("a gateway that has admins has a database");
        let (latest, mut published) = (sync.refresh().await?, self.published.switches.subscribe());
        _ = timeout(self.io.config.scan.ready_timeout, published.wait_for(|it| Arc::ptr_eq(it, &sync.latest()))).await;
        Ok(latest)
    }

    /// Brings back an earlier revision only to learn whether it could serve in this catalog.
    pub(super) async fn try_restore(&self, catalog: &Catalog, kept: &KeptRevision) -> anyhow::Result<()> {
        let revision = self.io.clone().restore(kept.clone()).await?;
        ensure!(revision.is(&kept.digest, &kept.revision), "its definition is gone");
        let trial =
            revision.skill.pipeline().and_then(|_| catalog.with(&revision.skill, self.io.config.limits.call_depth));
        let of_steps = trial.iter().filter_map(|trial| trial.find(&kept.name)).flat_map(|entry| &entry.diagnostics);
        revision.objections().chain(of_steps).find(|it| it.is_error()).map_or(Ok(()), |error| Err(anyhow!("{error}")))
    }

    /// Has the remote collections read their pins again, and waits up to `scan.ready_timeout` for a catalog that `is_settled`.
    pub(super) async fn take_up_acceptance(&self, is_settled: impl Fn(&Catalog) -> bool) {
        self.io.member_lists.accepted.send_replace(());
        self.await_catalog(is_settled).await;
    }

    /// Waits up to `scan.ready_timeout` for a catalog that `is_settled`.
    pub(super) async fn await_catalog(&self, is_settled: impl Fn(&Catalog) -> bool) {
        let mut changes = self.changes();
        let settled = async { while !is_settled(&self.catalog()) && changes.changed().await.is_ok() {} };
        _ = timeout(self.io.config.scan.ready_timeout, settled).await;
    }

    /// Stops scanning, and takes this replica off the store's list.
    pub async fn stop(&self) {
        self.stop.cancel();
        self.tasks.wait().await;
    }

    async fn rescan(&self, force: bool, deadline: Instant) -> bool {
        self.ask(|done| Rescan { force, has_new_grants: false, deadline, done }).await
    }

    async fn ask(&self, rescan: impl FnOnce(oneshot::Sender<()>) -> Rescan) -> bool {
        let (done, live) = oneshot::channel();
        _ = self.rescans.send(rescan(done)).await;
        self.wake.notify_one();
        live.await.is_ok()
    }

    /// Declares the loader ready, and from then on looks after the files in the state directory.
    async fn become_ready_and_maintain(self: Arc<Self>) {
        let scan = &self.io.config.scan;
        let deadline = Instant::now() + scan.ready_timeout;
        _ = timeout(scan.ready_timeout, join_all(self.checkouts.iter().map(Checkout::first_pull))).await;
        if !self.rescan(false, deadline).await {
            return;
        }
        self.published.ready.send_replace(true);
        let (serving, found) = (self.catalog().serving().count(), self.catalog().entries().len());
        tracing::info!(serving, found, "skills are loaded");
        tokio::join!(self.collect_unused(), self.restore_deleted());
    }

    /// Brings back the snapshots and checkouts that someone deletes while they are in use.
    async fn restore_deleted(&self) {
        let (mut retry, mut unrestored) = (RetryTimer::default(), Vec::new());
        for poll in 1.. {
            tokio::time::sleep(self.io.config.scan.interval).await;
            let check = if poll % POLLS_PER_FULL_CHECK == 0 { DamageCheck::AllFiles } else { DamageCheck::FirstFile };
            let (io, checkouts) = (self.io.clone(), self.checkouts.clone());
            let damaged = blocking(move || {
                checkouts.iter().for_each(Checkout::pull_if_deleted);
                io.snapshots.damaged(check)
            })
            .await;
            retry.watch_free_space(|| FreeSpace::at(&self.io.config.state_dir));
            if damaged.is_empty() || retry.is_waiting() && damaged.iter().all(|digest| unrestored.contains(digest)) {
                continue;
            }
            tracing::warn!(count = damaged.len(), "restoring snapshots that were deleted from the state directory");
            // Reading the mounts again copies the revisions that are still there. The store has the others.
            _ = timeout(SCAN_TIMEOUT, self.rescan(true, Instant::now())).await;
            unrestored.clear();
            for digest in damaged {
                if let Err(error) = self.io.fetch(&digest).await {
                    tracing::warn!(digest, %error, "cannot restore a snapshot");
                    unrestored.push(digest);
                }
            }
            match unrestored.is_empty() {
                true => retry = RetryTimer::default(),
                false => retry.fail_transiently(),
            }
            retry.watch_free_space(|| FreeSpace::at(&self.io.config.state_dir));
        }
    }

    /// Deletes the snapshots that nothing has used for `scan.keep_unused`.
    async fn collect_unused(&self) {
        let keep_unused = self.io.config.scan.keep_unused;
        loop {
            tokio::time::sleep(cleanup_interval(keep_unused)).await;
            let io = self.io.clone();
            if let Err(error) = blocking(move || io.snapshots.collect(keep_unused)).await {
                tracing::debug!(%error, "cannot collect unused snapshots");
            }
        }
    }
}
