//! The loader as the rest of the gateway sees it.

use std::{
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Context;
use futures_util::future::join_all;
use tokio::{
    sync::{Notify, Semaphore, SetOnce, mpsc, oneshot, watch},
    time::timeout,
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    Gate,
    git::Checkout,
    job::Backoff,
    ledger::Ledger,
    reconcile::{Published, Reconciler, Rescan},
    roots::Roots,
    scanner::Scanner,
    snapshots::Snapshots,
    stages::Stages,
    view::Catalog,
};
use crate::{config::Config, runtime::Runtime, store::Store, task::blocking, trust::Grants};

/// Skills that are read from the mount at once.
const READERS: usize = 4;
/// Beyond `scan.ready_timeout`, how long a reload gives the mounts to answer.
const SCAN_TIMEOUT: Duration = Duration::from_secs(30);

/// Each poll looks for one file of each snapshot, and every so many polls for all of them.
const POLLS_PER_FULL_CHECK: u64 = 30;

pub struct Loader {
    stages: Arc<Stages>,
    published: Arc<Published>,
    checkouts: Arc<[Checkout]>,
    rescans: mpsc::Sender<Rescan>,
    tasks: TaskTracker,
    stop: CancellationToken,
}

impl Loader {
    /// Starts scanning in the background. `replica` names this process in the store.
    pub async fn start(
        config: Arc<Config>,
        replica: String,
        store: Store,
        runtime: Arc<Runtime>,
        grants: Arc<Grants>,
    ) -> anyhow::Result<Arc<Self>> {
        Self::launch(config, replica, Some(store), runtime, grants, Vec::new()).await
    }

    /// Loads what the mounts hold now, with no database and so with no older revision to fall back on.
    pub async fn inspect(
        config: Arc<Config>,
        runtime: Arc<Runtime>,
        grants: Arc<Grants>,
        focus: Vec<PathBuf>,
    ) -> anyhow::Result<Arc<Catalog>> {
        let loader = Self::launch(config, String::new(), None, runtime, grants, focus).await?;
        loader.ready().await;
        loader.stop().await;
        Ok(loader.catalog())
    }

    async fn launch(
        config: Arc<Config>,
        replica: String,
        store: Option<Store>,
        runtime: Arc<Runtime>,
        grants: Arc<Grants>,
        focus: Vec<PathBuf>,
    ) -> anyhow::Result<Arc<Self>> {
        let snapshots = Snapshots::new(&config.state_dir)
            .with_context(|| format!("cannot write to the state directory {}", config.state_dir.display()))?;
        let (wake, readers) = (Arc::new(Notify::new()), Arc::new(Semaphore::new(READERS)));
        let gate = SetOnce::new();
        let stages =
            Arc::new(Stages { config: config.clone(), runtime, grants, store, snapshots, wake, readers, focus, gate });

        // A new commit replaces a link that the polls watch, so a pull need only prompt a look at its error.
        let pulled = stages.wake.clone();
        let checkouts: Arc<[_]> = Checkout::start_all(&config, Arc::new(move || pulled.notify_one())).into();
        let roots = Roots::new(&config, &checkouts).context("a directory in `skills` is not a path")?;
        let scanner = Scanner::start(config, roots.all().to_vec(), stages.wake.clone())?;
        let ledger = Ledger::open(stages.clone(), roots.all().to_vec(), replica).await;

        let published = Arc::<Published>::default();
        let reconciler = Reconciler::new(stages.clone(), scanner, checkouts.clone(), published.clone(), roots, ledger);
        let (rescans, requests) = mpsc::channel(16);
        let (tasks, stop) = (TaskTracker::new(), CancellationToken::new());
        tasks.spawn(reconciler.run(requests, stop.clone()));
        let loader = Arc::new(Self { stages, published, checkouts, rescans, tasks, stop });
        loader.tasks.spawn(loader.stop.clone().run_until_cancelled_owned(loader.clone().attend()));
        loader.tasks.close();
        Ok(loader)
    }

    /// With `gate.enabled`, new revisions wait until there is one.
    pub fn set_gate(&self, gate: impl Gate + 'static) {
        _ = self.stages.gate.set(Box::new(gate));
    }

    /// A new `Arc` only when something changed, so that others can cache by its address.
    pub fn catalog(&self) -> Arc<Catalog> {
        self.published.catalog.load_full()
    }

    /// The catalog, once the first scan is live. A list made before that would be taken for the whole.
    pub async fn loaded(&self) -> Arc<Catalog> {
        if !self.is_ready() {
            _ = timeout(self.stages.config.scan.ready_timeout, self.ready()).await;
        }
        self.catalog()
    }

    /// Marked after each swap.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.published.changes.subscribe()
    }

    /// Whether the first scan is live, and its `preparing` skills are done or have had their time.
    pub fn is_ready(&self) -> bool {
        *self.published.ready.borrow()
    }

    /// Returns once `is_ready`.
    pub async fn ready(&self) {
        _ = self.published.ready.subscribe().wait_for(|is_ready| *is_ready).await;
    }

    /// Pulls, reads every file again, retries what failed, and returns when the outcome is live. False if a mount
    /// did not answer in time, or the gateway is stopping.
    pub async fn reload(&self) -> bool {
        let patience = self.stages.config.scan.ready_timeout;
        _ = timeout(patience, join_all(self.checkouts.iter().map(Checkout::pull))).await;
        timeout(patience + SCAN_TIMEOUT, self.rescan(true, Instant::now() + patience)).await == Ok(true)
    }

    /// Stops scanning, and takes this replica off the store's list.
    pub async fn stop(&self) {
        self.stop.cancel();
        self.tasks.wait().await;
    }

    async fn rescan(&self, force: bool, deadline: Instant) -> bool {
        let (done, live) = oneshot::channel();
        _ = self.rescans.send(Rescan { force, deadline, done }).await;
        self.stages.wake.notify_one();
        live.await.is_ok()
    }

    /// Declares the loader ready, and from then on looks after the files in the state directory.
    async fn attend(self: Arc<Self>) {
        let scan = &self.stages.config.scan;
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
        let (mut retry, mut unrestored) = (Backoff::default(), Vec::new());
        for poll in 1.. {
            tokio::time::sleep(self.stages.config.scan.interval).await;
            let sample = if poll % POLLS_PER_FULL_CHECK == 0 { usize::MAX } else { 1 };
            let (stages, checkouts) = (self.stages.clone(), self.checkouts.clone());
            let damaged = blocking(move || {
                checkouts.iter().for_each(Checkout::pull_if_deleted);
                stages.snapshots.damaged(sample)
            })
            .await;
            if damaged.is_empty() || retry.is_waiting() && damaged.iter().all(|digest| unrestored.contains(digest)) {
                continue;
            }
            tracing::warn!(count = damaged.len(), "restoring snapshots that were deleted from the state directory");
            // Reading the mounts again copies the revisions that are still there. The store has the others.
            _ = timeout(SCAN_TIMEOUT, self.rescan(true, Instant::now())).await;
            unrestored.clear();
            for digest in damaged {
                if let Err(error) = self.stages.fetch(&digest).await {
                    tracing::warn!(digest, %error, "cannot restore a snapshot");
                    unrestored.push(digest);
                }
            }
            match unrestored.is_empty() {
                true => retry = Backoff::default(),
                false => retry.fail(Duration::from_secs(1), Duration::from_mins(5)),
            }
        }
    }

    async fn collect_unused(&self) {
        let keep_unused = self.stages.config.scan.keep_unused;
        loop {
            tokio::time::sleep((keep_unused / 4).clamp(Duration::from_millis(250), Duration::from_mins(1))).await;
            let stages = self.stages.clone();
            if let Err(error) = blocking(move || stages.snapshots.collect(keep_unused)).await {
                tracing::debug!(%error, "cannot collect unused snapshots");
            }
        }
    }
}
