//! The stages that take a skill from the mount, or from the store, to a revision that can serve.

use std::{io::Write, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, anyhow};
use tokio::sync::{Notify, Semaphore, SetOnce};

use super::{
    Catalog, Gate,
    job::Job,
    listing::Listing,
    mount::Probes,
    scan::Found,
    snapshots::{self, Snapshots},
};
use crate::{
    config::Config,
    runtime::Runtime,
    skill::{Diagnostic, NOTHING_TO_RUN, Skill, Snapshot, injection, manifest},
    store::{Store, revisions::LastGood},
    task::blocking,
    trust::Grants,
};

/// A skill whose manifest has loaded.
#[derive(Clone)]
pub struct Revision {
    pub skill: Arc<Skill>,
    pub digest: String,
    pub warnings: Vec<Diagnostic>,
    /// What `Grants::check` last said.
    pub refusals: Vec<Diagnostic>,
    /// Outside `Stages::focus`, so its code is not tried.
    is_bystander: bool,
}

impl Revision {
    pub fn is_granted(&self) -> bool {
        !self.refusals.iter().any(Diagnostic::is_error)
    }
}

/// Why what is on the mount cannot serve.
#[derive(Default)]
pub struct Rejection {
    pub name: Option<String>,
    pub digest: Option<String>,
    /// If its manifest has loaded.
    pub skill: Option<Arc<Skill>>,
    pub diagnostics: Vec<Diagnostic>,
}

impl From<Revision> for Rejection {
    fn from(Revision { skill, digest, warnings, .. }: Revision) -> Self {
        Self { name: Some(skill.name.clone()), digest: Some(digest), skill: Some(skill), diagnostics: warnings }
    }
}

pub enum Captured {
    /// The files changed while they were read, so what was read may mix two generations.
    Moved,
    Unchanged,
    Loaded(Revision),
    Rejected(Rejection),
}

pub struct Stages {
    pub config: Arc<Config>,
    pub runtime: Arc<Runtime>,
    pub grants: Arc<Grants>,
    pub store: Option<Store>,
    pub snapshots: Snapshots,
    /// Notified whenever the loader has something to do.
    pub wake: Arc<Notify>,
    /// Bounds the skills that are read at once.
    pub readers: Arc<Semaphore>,
    /// If any, the only places whose skills are prepared. Their links are resolved.
    pub focus: Vec<PathBuf>,
    /// It calls skills, so it comes after the loader has started.
    pub gate: SetOnce<Box<dyn Gate>>,
}

impl Stages {
    /// Waits for `settle`, takes a snapshot and loads it. `known` is a digest that need not be loaded again.
    pub fn capture(self: &Arc<Self>, found: Found, settle: Duration, known: Option<String>) -> Job<Captured> {
        let this = self.clone();
        Job::spawn(&self.wake, Captured::Rejected(internal_error()), async move {
            tokio::time::sleep(settle).await;
            this.read(move |this| this.capture_now(&found, known.as_deref())).await
        })
    }

    pub fn prepare(self: &Arc<Self>, revision: Revision) -> Job<Result<Revision, Rejection>> {
        let this = self.clone();
        Job::spawn(&self.wake, Err(internal_error()), async move { this.prepare_now(revision).await })
    }

    pub fn review(
        self: &Arc<Self>,
        live: Arc<Catalog>,
        old: Option<Arc<Skill>>,
        new: Arc<Skill>,
    ) -> Job<Vec<Diagnostic>> {
        let this = self.clone();
        Job::spawn(&self.wake, internal_error().diagnostics, async move {
            this.gate.wait().await.review(live, old, new).await
        })
    }

    /// Brings back a revision that is no longer on the mount. It passes the same checks as a new one.
    pub fn restore(self: &Arc<Self>, last: LastGood) -> Job<anyhow::Result<Revision>> {
        let this = self.clone();
        Job::spawn(&self.wake, Err(anyhow!("the gateway failed; see its log")), async move {
            let snapshot = this.fetch(&last.digest).await?;
            let loaded = this.read(move |this| this.load(snapshot, last.digest, &last.name, Vec::new())).await;
            let prepared = async { this.prepare_now(loaded?).await }.await;
            prepared.map_err(|rejection| {
                anyhow!(
                    "{}",
                    rejection.diagnostics.iter().find(|d| d.is_error()).map_or(String::new(), |d| d.to_string())
                )
            })
        })
    }

    async fn read<T: Send + 'static>(self: &Arc<Self>, work: impl FnOnce(&Self) -> T + Send + 'static) -> T {
        let (this, permit) = (self.clone(), self.readers.clone().acquire_owned().await);
        blocking(move || {
            let _permit = permit;
            work(&this)
        })
        .await
    }

    fn capture_now(&self, found: &Found, known: Option<&str>) -> Captured {
        let list = || found.list(&self.config, &mut Probes::default());
        let listing = list();
        if listing.fingerprint != found.fingerprint {
            return Captured::Moved;
        }
        let copied = self.copy(&listing);
        if list().fingerprint != found.fingerprint {
            return Captured::Moved;
        }
        match copied {
            Err(error) => Captured::Rejected(Rejection { diagnostics: vec![error], ..Rejection::default() }),
            Ok((digest, _)) if known == Some(&digest) => Captured::Unchanged,
            Ok((digest, snapshot)) => self.load(snapshot, digest, &found.default_name, listing.notes).map_or_else(
                Captured::Rejected,
                |revision| {
                    let is_bystander =
                        !self.focus.is_empty() && !self.focus.iter().any(|path| found.path.starts_with(path));
                    Captured::Loaded(Revision { is_bystander, ..revision })
                },
            ),
        }
    }

    fn copy(&self, listing: &Listing) -> Result<(String, Arc<Snapshot>), Diagnostic> {
        if let Some(error) = listing.notes.iter().find(|note| note.is_error()) {
            return Err(error.clone());
        }
        let digest = snapshots::digest(&listing.files)?;
        let snapshot = self.snapshots.open(&digest).map_or_else(|| self.snapshots.copy(&digest, &listing.files), Ok);
        snapshot.map(|snapshot| (digest, snapshot)).map_err(|error| {
            Diagnostic::error("no-snapshot", format!("cannot copy the skill to the state directory: {}", error.kind()))
                .hint("check that `state_dir` is writable and has room")
                .transient()
        })
    }

    fn load(
        &self,
        snapshot: Arc<Snapshot>,
        digest: String,
        default_name: &str,
        notes: Vec<Diagnostic>,
    ) -> Result<Revision, Rejection> {
        let manifest::Loaded { name, skill, mut diagnostics } =
            manifest::load(snapshot, &digest, default_name, &self.config.limits);
        diagnostics.extend(notes);
        diagnostics.retain(|diagnostic| !(self.config.evaluates && diagnostic.rule == NOTHING_TO_RUN));
        diagnostics.extend(skill.iter().flat_map(|skill| injection::scan(skill, &self.config.accepted_findings)));
        match skill.map(Arc::new) {
            Some(skill) if !diagnostics.iter().any(Diagnostic::is_error) => {
                Ok(Revision { skill, digest, warnings: diagnostics, refusals: Vec::new(), is_bystander: false })
            }
            skill => Err(Rejection { name, digest: Some(digest), skill, diagnostics }),
        }
    }

    async fn prepare_now(&self, mut revision: Revision) -> Result<Revision, Rejection> {
        if revision.is_bystander {
            return Ok(revision);
        }
        revision.warnings.extend(self.runtime.prepare(&revision.skill).await);
        if revision.warnings.iter().any(Diagnostic::is_error) {
            return Err(revision.into());
        }
        revision.refusals = self.refusals(&revision.skill);
        Ok(revision)
    }

    /// Under evaluation a skill is routed to and validated without its secrets.
    pub fn refusals(&self, skill: &Skill) -> Vec<Diagnostic> {
        if self.config.evaluates { Vec::new() } else { self.grants.check(skill) }
    }

    /// A snapshot from this replica's disk, or else from the store.
    pub async fn fetch(self: &Arc<Self>, digest: &str) -> anyhow::Result<Arc<Snapshot>> {
        let owned = digest.to_owned();
        if let Some(snapshot) = self.read(move |this| this.snapshots.open(&owned)).await {
            return Ok(snapshot);
        }
        let store = self.store.as_ref().context("there is no database")?;
        // Also bounds the open files and the queries of a replica that restores everything at once.
        let permit = self.readers.acquire().await;
        let mut archive = self.snapshots.scratch()?;
        for number in 0.. {
            let Some(part) = store.archive_part(digest, number).await? else {
                anyhow::ensure!(number > 0, "the database has no copy of its files");
                break;
            };
            archive = blocking(move || archive.write_all(&part).map(|()| archive)).await?;
        }
        let (this, digest) = (self.clone(), digest.to_owned());
        let snapshot = blocking(move || this.snapshots.unpack(&digest, archive)).await?;
        drop(permit);
        Ok(snapshot)
    }
}

fn internal_error() -> Rejection {
    let diagnostic = Diagnostic::error("internal-error", "the gateway failed while loading this skill")
        .hint("the gateway's log has the cause; please report it");
    Rejection { diagnostics: vec![diagnostic], ..Rejection::default() }
}
