//! Keeps the store in step with what this replica serves, and remembers what the store last said.
//!
//! Each exchange is worked out from the present state, so an outage builds no queue and is caught up in one go.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    io::Read,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    job::{Backoff, Job},
    scan::{Place, Root},
    stages::{Revision, Stages},
    view::Catalog,
};
use crate::{
    store::{
        Store,
        revisions::{ArchivePart, HEARTBEAT, LastGood, Served},
    },
    task::blocking,
};

/// How often a replica with nothing to repair reads the store, and deletes what is no longer needed there.
const REVIEW: Duration = Duration::from_mins(1);
/// A transaction's share of the archives, small enough not to hold up the calls that need SQLite's one writer.
const PART_BYTES: usize = 1 << 20;
const BATCH: usize = 200;

/// A revision to record as the last good one of its place.
pub struct Update {
    pub place: Place,
    pub volume: String,
    pub revision: Revision,
}

/// What an exchange brought back.
pub struct Reply {
    /// The revisions that are now recorded.
    pub recorded: Vec<(Place, String)>,
    rows: Option<Vec<LastGood>>,
    forgotten: BTreeSet<Place>,
    /// Some revision's files could not be packed.
    is_partial: bool,
}

pub struct Ledger {
    stages: Arc<Stages>,
    roots: Vec<Root>,
    replica: String,
    rows: HashMap<Place, LastGood>,
    forgotten: BTreeSet<Place>,
    /// The catalog that the store was last told of.
    announced: Option<Arc<Catalog>>,
    exchange: Option<Job<anyhow::Result<Reply>>>,
    exchanged: Option<Instant>,
    reviewed: Option<Instant>,
    backoff: Backoff,
    has_read: bool,
    is_failing: bool,
}

struct Exchange {
    stages: Arc<Stages>,
    store: Store,
    roots: Vec<Root>,
    replica: String,
    updates: Vec<Update>,
    forgotten: BTreeSet<Place>,
    catalog: Arc<Catalog>,
    is_announced: bool,
    reads: bool,
    collects: bool,
}

impl Ledger {
    /// Reads the store once. If that fails, the loader starts without it and a later exchange reads it.
    pub async fn open(stages: Arc<Stages>, roots: Vec<Root>, replica: String) -> Self {
        let mut ledger = Self {
            stages,
            roots,
            replica,
            rows: HashMap::new(),
            forgotten: BTreeSet::new(),
            announced: None,
            exchange: None,
            exchanged: None,
            reviewed: None,
            backoff: Backoff::default(),
            has_read: false,
            is_failing: false,
        };
        if let Some(store) = &ledger.stages.store
            && let Ok(rows) = store.last_good_revisions().await
        {
            ledger.remember(rows);
        }
        ledger
    }

    pub fn has_read(&self) -> bool {
        self.has_read
    }

    pub fn last_good(&self, place: &Place) -> Option<&LastGood> {
        self.rows.get(place)
    }

    pub fn rows(&self) -> impl Iterator<Item = (&Place, &LastGood)> {
        self.rows.iter()
    }

    /// The skill was deleted, and no replica should bring it back.
    pub fn forget(&mut self, place: Place) {
        self.rows.remove(&place);
        self.forgotten.extend(self.stages.store.is_some().then_some(place));
    }

    pub fn forget_if_known(&mut self, place: &Place) {
        if self.rows.contains_key(place) {
            self.forget(place.clone());
        }
    }

    /// Whether an exchange with a store that is believed to be well is under way.
    pub fn is_writing(&self) -> bool {
        self.exchange.is_some() && !self.is_failing
    }

    /// The result of the exchange that has ended, if it went well.
    pub fn receive(&mut self) -> Option<Reply> {
        let result = Job::finished(&mut self.exchange)?;
        self.take_in(result)
    }

    /// Waits for the exchange under way.
    pub async fn wait(&mut self) -> Option<Reply> {
        let result = self.exchange.take()?.wait().await?;
        self.take_in(result)
    }

    /// Starts an exchange if one is due. With `follows`, each heartbeat also reads what other replicas recorded.
    pub fn send(&mut self, catalog: &Arc<Catalog>, follows: bool, updates: impl FnOnce(&Self) -> Vec<Update>) {
        let Some(store) = self.stages.store.clone() else { return };
        if self.exchange.is_some() || self.backoff.is_waiting() {
            return;
        }
        // Until the store has been read, a newcomer could be recorded over the skill that holds its name.
        let updates = if self.has_read { updates(self) } else { Vec::new() };
        let writes = !updates.is_empty() || !self.forgotten.is_empty();
        let is_announced = self.announced.as_ref().is_some_and(|announced| Arc::ptr_eq(announced, catalog));
        let is_over = |since: Option<Instant>, period| since.is_none_or(|since| since.elapsed() >= period);
        if !writes && is_announced && !is_over(self.exchanged, HEARTBEAT) {
            return;
        }
        let collects = is_over(self.reviewed, REVIEW.min(self.stages.config.scan.keep_unused));
        let exchange = Exchange {
            stages: self.stages.clone(),
            store,
            roots: self.roots.clone(),
            replica: self.replica.clone(),
            updates,
            forgotten: self.forgotten.clone(),
            catalog: catalog.clone(),
            is_announced,
            reads: writes || follows || collects || !self.has_read,
            collects,
        };
        (self.announced, self.exchanged) = (Some(catalog.clone()), Some(Instant::now()));
        self.reviewed = if collects { self.exchanged } else { self.reviewed };
        self.exchange = Some(Job::spawn(&self.stages.wake, Err(anyhow::anyhow!("it panicked")), exchange.run()));
    }

    /// Takes this replica off the store's list.
    pub async fn leave(&mut self) {
        self.exchange = None;
        if let Some(store) = &self.stages.store {
            _ = store.remove_replica(&self.replica).await;
        }
    }

    fn take_in(&mut self, result: anyhow::Result<Reply>) -> Option<Reply> {
        let was_failing = std::mem::replace(&mut self.is_failing, result.as_ref().map_or(true, |r| r.is_partial));
        if self.is_failing {
            self.backoff.fail(Duration::from_millis(500), Duration::from_secs(5));
        } else {
            self.backoff = Backoff::default();
        }
        match result {
            Ok(mut reply) => {
                if reply.is_partial && !was_failing {
                    tracing::warn!("cannot copy a snapshot to the database; check the state directory");
                }
                self.forgotten.retain(|place| !reply.forgotten.contains(place));
                reply.rows.take().into_iter().for_each(|rows| self.remember(rows));
                Some(reply)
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

    fn remember(&mut self, rows: Vec<LastGood>) {
        let place = |row: &LastGood| {
            let root = self.roots.iter().position(|root| root.label == row.root)?;
            Some(Place { root, path: row.path.clone() }).filter(|place| !self.forgotten.contains(place))
        };
        self.rows = rows.into_iter().filter_map(|row| Some((place(&row)?, row))).collect();
        self.has_read = true;
    }
}

impl Exchange {
    async fn run(self) -> anyhow::Result<Reply> {
        if !(self.is_announced && self.store.renew_replica(&self.replica).await?) {
            self.store.announce_replica(&self.replica, &self.served()).await?;
        }
        let forgotten: Vec<_> = self.forgotten.iter().map(|p| (&*self.roots[p.root].label, &*p.path)).collect();
        for batch in forgotten.chunks(BATCH) {
            self.store.forget_last_good(batch).await?;
        }
        let mut recorded = Vec::new();
        for batch in self.updates.chunks(BATCH) {
            let stored = self.archive(batch).await?;
            let batch = batch.iter().filter(|update| stored.contains(&update.revision.digest));
            self.store.record_last_good(&batch.clone().map(|update| self.row(update)).collect::<Vec<_>>()).await?;
            recorded.extend(batch.map(|update| (update.place.clone(), update.revision.skill.revision.clone())));
        }
        if self.collects {
            self.store.collect_revisions(self.stages.config.scan.keep_unused).await?;
        }
        let rows = if self.reads { Some(self.store.last_good_revisions().await?) } else { None };
        Ok(Reply { is_partial: recorded.len() < self.updates.len(), recorded, rows, forgotten: self.forgotten })
    }

    fn served(&self) -> BTreeMap<&str, Served> {
        // Backwards, so that the first entry of a name is the one that stays.
        let entries = self.catalog.entries().iter().rev().map(|entry| {
            let revision = entry.serving.as_ref().map(|skill| skill.revision.clone());
            (entry.name.as_str(), Served { revision, status: entry.status.to_string() })
        });
        entries.collect()
    }

    fn row(&self, Update { place, volume, revision }: &Update) -> LastGood {
        LastGood {
            root: self.roots[place.root].label.clone(),
            path: place.path.clone(),
            volume: volume.clone(),
            name: revision.skill.name.clone(),
            version: revision.skill.version.clone(),
            revision: revision.skill.revision.clone(),
            digest: revision.digest.clone(),
            since_ms: 0,
        }
    }

    /// Stores the files of the revisions that the store lacks, and returns the digests that it now has.
    async fn archive(&self, updates: &[Update]) -> anyhow::Result<HashSet<String>> {
        let digests: BTreeSet<_> = updates.iter().map(|update| update.revision.digest.as_str()).collect();
        let mut stored = self.store.reserve_archives(&digests).await?;
        let (mut parts, mut bytes) = (Vec::new(), 0);
        for Revision { skill, digest, .. } in updates.iter().map(|update| &update.revision) {
            if stored.contains(digest) {
                continue;
            }
            let (stages, snapshot, owned) = (self.stages.clone(), skill.snapshot.clone(), digest.clone());
            let Ok(mut archive) = blocking(move || stages.snapshots.pack(&snapshot, &owned)).await else { continue };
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
