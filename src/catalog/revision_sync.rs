//! Keeps the store in step with what this replica serves, and reads what other replicas have recorded.
//!
//! Each exchange is worked out from the present state, so an outage builds no queue and is caught up in one go.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    io::Read,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::Notify;

use super::{
    job::{Job, RetryTimer},
    location::{Location, Root, SkillId},
    recorded::{RevisionUpdate, SyncReport},
    revision::Revision,
    stage_io::StageIo,
    state::CatalogState,
    view::{Catalog, Status},
};
use crate::{
    store::{
        Store,
        replicas::{HEARTBEAT, ServedSkill},
        revisions::{ArchivePart, LastGood},
    },
    task::blocking,
};

/// How often a replica deletes unused archives from the store. It reads the rows at least that often.
const COLLECT_INTERVAL: Duration = Duration::from_mins(1);
/// Archives are stored in parts of this size, so that no transaction holds SQLite's one writer for long.
const PART_BYTES: usize = 1 << 20;
/// The most rows that one transaction writes or deletes.
const BATCH: usize = 200;

pub struct RevisionSync {
    io: Arc<StageIo>,
    store: Store,
    wake: Arc<Notify>,
    roots: Vec<Root>,
    /// The name of this process in the store.
    replica: String,
    /// The catalog that the store was last told of.
    announced: Option<Arc<Catalog>>,
    exchange: Option<Job<anyhow::Result<ExchangeOutcome>>>,
    last_exchange: Option<Instant>,
    last_collection: Option<Instant>,
    backoff: RetryTimer,
    is_failing: bool,
}

/// All that one background job tells the store and asks of it.
struct Exchange {
    io: Arc<StageIo>,
    store: Store,
    roots: Vec<Root>,
    replica: String,
    updates: Vec<RevisionUpdate>,
    to_delete: BTreeSet<SkillId>,
    catalog: Arc<Catalog>,
    /// Whether the store already knows this catalog, so that a heartbeat is enough.
    is_announced: bool,
    reads_rows: bool,
    collects_unused: bool,
}

struct ExchangeOutcome {
    report: SyncReport,
    /// Some revision was not recorded, because its files could not be packed.
    is_partial: bool,
}

impl RevisionSync {
    /// `wake` is notified when an exchange ends.
    pub fn new(io: Arc<StageIo>, store: Store, wake: Arc<Notify>, roots: Vec<Root>, replica: String) -> Self {
        Self {
            io,
            store,
            wake,
            roots,
            replica,
            announced: None,
            exchange: None,
            last_exchange: None,
            last_collection: None,
            backoff: RetryTimer::default(),
            is_failing: false,
        }
    }

    pub async fn read_rows(&self) -> anyhow::Result<Vec<(SkillId, LastGood)>> {
        read_rows(&self.store, &self.roots).await
    }

    /// Whether an exchange is under way, and the one before it went well.
    pub fn is_writing(&self) -> bool {
        self.exchange.is_some() && !self.is_failing
    }

    /// The report of the exchange that has ended, unless it failed.
    pub fn take_report(&mut self) -> Option<SyncReport> {
        let result = Job::take_finished(&mut self.exchange)?;
        self.finish_exchange(result)
    }

    /// Waits for the exchange that is under way, and returns its report unless it failed.
    pub async fn wait(&mut self) -> Option<SyncReport> {
        let result = self.exchange.take()?.wait().await?;
        self.finish_exchange(result)
    }

    /// Starts an exchange if there is something to write or to announce, or if a heartbeat is due.
    pub fn start_if_due(&mut self, catalog: &Arc<Catalog>, state: &CatalogState) {
        if self.exchange.is_some() || self.backoff.is_waiting() {
            return;
        }
        let (updates, recorded) = (state.unrecorded(), state.recorded());
        let writes = !updates.is_empty() || !recorded.to_delete().is_empty();
        let is_announced = self.announced.as_ref().is_some_and(|announced| Arc::ptr_eq(announced, catalog));
        let is_over = |since: Option<Instant>, period| since.is_none_or(|since| since.elapsed() >= period);
        if !writes && is_announced && !is_over(self.last_exchange, HEARTBEAT) {
            return;
        }
        let collects_unused = is_over(self.last_collection, COLLECT_INTERVAL.min(self.io.config.scan.keep_unused));
        // Another replica may record a good revision of a skill that is not ready here.
        let follows_others = catalog.entries().iter().any(|entry| entry.status != Status::Ready);
        let exchange = Exchange {
            io: self.io.clone(),
            store: self.store.clone(),
            roots: self.roots.clone(),
            replica: self.replica.clone(),
            updates,
            to_delete: recorded.to_delete().clone(),
            catalog: catalog.clone(),
            is_announced,
            reads_rows: writes || follows_others || collects_unused || !recorded.has_read(),
            collects_unused,
        };
        (self.announced, self.last_exchange) = (Some(catalog.clone()), Some(Instant::now()));
        if collects_unused {
            self.last_collection = self.last_exchange;
        }
        self.exchange = Some(Job::spawn(&self.wake, Err(anyhow::anyhow!("it panicked")), exchange.run()));
    }

    /// Takes this replica off the store's list.
    pub async fn leave(&mut self) {
        self.exchange = None;
        _ = self.store.remove_replica(&self.replica).await;
    }

    /// Backs off after a failure, and logs only the first of a run of them.
    fn finish_exchange(&mut self, result: anyhow::Result<ExchangeOutcome>) -> Option<SyncReport> {
        let was_failing = std::mem::replace(&mut self.is_failing, result.as_ref().map_or(true, |it| it.is_partial));
        if self.is_failing {
            self.backoff.fail(Duration::from_millis(500), Duration::from_secs(5));
        } else {
            self.backoff = RetryTimer::default();
        }
        match result {
            Ok(ExchangeOutcome { report, is_partial }) => {
                if is_partial && !was_failing {
                    tracing::warn!("cannot copy a snapshot to the database; check the state directory");
                }
                Some(report)
            }
            Err(error) => {
                if !was_failing {
                    tracing::warn!(error = format!("{error:#}"), "cannot record revisions; will catch up later");
                }
                self.announced = None;
                None
            }
        }
    }
}

/// Reads the rows under the configured roots.
async fn read_rows(store: &Store, roots: &[Root]) -> anyhow::Result<Vec<(SkillId, LastGood)>> {
    let identify = |row: LastGood| {
        let root = roots.iter().position(|root| root.label == row.root)?;
        let member = Some(row.member.clone()).filter(|member| !member.is_empty());
        Some((SkillId { source: Location { root, path: row.path.clone() }, member }, row))
    };
    Ok(store.last_good_revisions().await?.into_iter().filter_map(identify).collect())
}

impl Exchange {
    async fn run(self) -> anyhow::Result<ExchangeOutcome> {
        if !(self.is_announced && self.store.renew_replica(&self.replica).await?) {
            self.store.announce_replica(&self.replica, &self.served()).await?;
        }
        let to_delete: Vec<_> = self
            .to_delete
            .iter()
            .map(|id| (&*self.roots[id.source.root].label, &*id.source.path, id.member.as_deref().unwrap_or_default()))
            .collect();
        // A skill that its manifest disables has no last good revision, but may yet be rolled back to an earlier one.
        let disabled = self.catalog.entries().iter().filter(|entry| entry.is_disabled_by_manifest());
        let disabled: BTreeSet<_> = disabled.map(|entry| entry.collection().unwrap_or(&entry.name)).collect();
        for name in disabled.iter().filter(|_| self.collects_unused || !to_delete.is_empty()) {
            self.store.spare_revisions(name).await?;
        }
        for batch in to_delete.chunks(BATCH) {
            self.store.forget_last_good(batch, &disabled).await?;
        }
        let mut written = Vec::new();
        for batch in self.updates.chunks(BATCH) {
            let stored = self.archive(batch).await?;
            let batch = batch.iter().filter(|update| stored.contains(&update.revision.digest));
            self.store.record_last_good(&batch.clone().map(|update| self.row(update)).collect::<Vec<_>>()).await?;
            written.extend(batch.map(|update| (update.id.clone(), update.revision.skill.revision.clone())));
        }
        if self.collects_unused {
            let config = self.io.settings.config();
            self.store.collect_revisions(config.scan.keep_unused, config.retention.revisions).await?;
        }
        let rows = if self.reads_rows { Some(read_rows(&self.store, &self.roots).await?) } else { None };
        let is_partial = written.len() < self.updates.len();
        Ok(ExchangeOutcome { report: SyncReport { written, deleted: self.to_delete, rows }, is_partial })
    }

    /// The status and the serving revision of each skill, by its name.
    fn served(&self) -> BTreeMap<&str, ServedSkill> {
        // The entries are taken backwards, so that of several with one name the map keeps the first.
        let entries = self.catalog.entries().iter().rev().map(|entry| {
            let revision = entry.serving.as_ref().map(|skill| skill.revision.clone());
            (entry.name.as_str(), ServedSkill { revision, status: entry.status.to_string() })
        });
        entries.collect()
    }

    fn row(&self, RevisionUpdate { id, volume, revision }: &RevisionUpdate) -> LastGood {
        LastGood {
            root: self.roots[id.source.root].label.clone(),
            path: id.source.path.clone(),
            member: id.member.clone().unwrap_or_default(),
            volume: volume.clone(),
            name: revision.skill.name.clone(),
            version: revision.skill.version.clone(),
            revision: revision.skill.revision.clone(),
            digest: revision.digest.clone(),
            // The store sets this from its own clock.
            since_ms: 0,
        }
    }

    /// Stores the files of the revisions that the store lacks, and returns the digests that it now has.
    async fn archive(&self, updates: &[RevisionUpdate]) -> anyhow::Result<HashSet<String>> {
        let digests: BTreeSet<_> = updates.iter().map(|update| update.revision.digest.as_str()).collect();
        let mut stored = self.store.reserve_archives(&digests).await?;
        let (mut parts, mut bytes) = (Vec::new(), 0);
        for Revision { skill, digest, .. } in updates.iter().map(|update| &update.revision) {
            if stored.contains(digest) {
                continue;
            }
            let (io, snapshot, owned) = (self.io.clone(), skill.snapshot.clone(), digest.clone());
            let Ok(mut archive) = blocking(move || io.snapshots.pack(&snapshot, &owned)).await else { continue };
            for number in 0.. {
                let mut content = Vec::new();
                let read =
                    move || (&archive).take(PART_BYTES as u64).read_to_end(&mut content).map(|_| (archive, content));
                (archive, content) = blocking(read).await?;
                let is_last = content.len() < PART_BYTES;
                bytes += content.len();
                parts.push(ArchivePart { digest, number, content, is_last });
                if bytes >= PART_BYTES {
                    self.store.store_archive_parts(&std::mem::take(&mut parts)).await?;
                    bytes = 0;
                }
                if is_last {
                    break;
                }
            }
            stored.insert(digest.clone());
        }
        self.store.store_archive_parts(&parts).await?;
        Ok(stored)
    }
}
