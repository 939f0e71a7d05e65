//! The real stages, which take a source from the mount or from the store to revisions that can serve.

use std::{io::Write, path::PathBuf, sync::Arc};

use anyhow::{Context, anyhow};
use futures_util::future::BoxFuture;
use tokio::sync::{Semaphore, SetOnce};

use super::{
    collections::MemberLists,
    listing::FileListing,
    mount::VisitedPaths,
    promotion::Gate,
    revision::{Listed, LoadedSkill, ReadOutcome, Rejection, Revision, UnlistedCollection, check},
    scan::ScannedSource,
    snapshots::{self, Snapshots},
    stages::Stages,
    view::Catalog,
};
use crate::{
    config::Config,
    rules::UNKNOWN_PARAMETER,
    runtime::{PATH_NOT_GRANTED, Runtime},
    settings::LiveSettings,
    skill::{Diagnostic, Skill, Snapshot, collection::CollectionManifest, collection_name, injection, manifest},
    store::{Store, revisions::KeptRevision},
    task::{SharedWork, blocking},
};

pub struct StageIo {
    /// The settings as they were at the start. Those that can change since are read from `settings`.
    pub config: Arc<Config>,
    pub settings: LiveSettings,
    pub runtime: Arc<Runtime>,
    pub store: Option<Store>,
    pub snapshots: Snapshots,
    /// Bounds the number of sources that are read at once.
    pub readers: Arc<Semaphore>,
    /// Unless this is empty, only the skills under these canonical paths are prepared.
    pub focus: Vec<PathBuf>,
    /// The gate calls skills, so it can be built only after the loader has started.
    pub gate: SetOnce<Box<dyn Gate>>,
    pub member_lists: MemberLists,
    /// Each member restores its own last good revision, and those that do so together load their collection once.
    pub restores: SharedWork<Result<Arc<[LoadedSkill]>, String>>,
}

impl Stages for StageIo {
    fn read(self: Arc<Self>, source: ScannedSource, known_digest: Option<String>) -> BoxFuture<'static, ReadOutcome> {
        Box::pin(async move {
            self.with_reader_permit(move |this| this.read_blocking(&source, known_digest.as_deref())).await
        })
    }

    fn list_members(&self, collection: UnlistedCollection) -> BoxFuture<'_, Listed> {
        Box::pin(self.member_lists.list(collection))
    }

    fn prepare(&self, mut revision: Revision) -> BoxFuture<'_, Result<Revision, Rejection>> {
        Box::pin(async move {
            if !revision.needs_preparation {
                return Ok(revision);
            }
            revision.warnings.extend(self.settings.current().rules.check_skill(&revision.skill));
            revision.warnings.extend(self.runtime.prepare(&revision.skill).await);
            if revision.warnings.iter().any(Diagnostic::is_error) {
                return Err(revision.into());
            }
            revision.refusals = self.refusals(&revision.skill);
            Ok(revision)
        })
    }

    /// Only a gateway that serves calls installs in the background. `skillgate check` has no store, and waits for the
    /// installs itself.
    fn install_for_scripts(&self, skill: Arc<Skill>) -> BoxFuture<'_, Vec<Diagnostic>> {
        let serves_calls = self.store.is_some() && !self.config.is_evaluation;
        Box::pin(async move { if serves_calls { self.runtime.install_for_scripts(&skill).await } else { Vec::new() } })
    }

    fn review(&self, live: Arc<Catalog>, old: Option<Arc<Skill>>, new: Arc<Skill>) -> BoxFuture<'_, Vec<Diagnostic>> {
        Box::pin(async move { self.gate.wait().await.review(live, old, new).await })
    }

    fn restore(self: Arc<Self>, kept: KeptRevision) -> BoxFuture<'static, anyhow::Result<Revision>> {
        Box::pin(async move {
            let mut loaded = self.load_kept(&kept, None).await?;
            // The members that load together have their last good definitions, and a pinned one may want another.
            if loaded.as_ref().is_ok_and(|revision| !revision.is(&kept.digest, &kept.revision)) {
                loaded = self.load_kept(&kept, Some(&kept)).await?;
            }
            let prepared = async { self.prepare(loaded?).await };
            prepared.await.map_err(|rejection| anyhow!(first_error(rejection)))
        })
    }

    /// Under evaluation nothing is refused, because a skill is only routed to and validated, which takes no secret.
    fn refusals(&self, skill: &Skill) -> Vec<Diagnostic> {
        if self.config.is_evaluation {
            return Vec::new();
        }
        let settings = self.settings.current();
        settings.grants.check(skill).into_iter().chain(settings.models.check(skill)).collect()
    }

    fn recheck_warnings(&self, revision: &mut Revision) -> bool {
        let (settings, skill) = (self.settings.current(), &revision.skill);
        if std::mem::replace(&mut revision.settings_generation, settings.generation) == settings.generation {
            return false;
        }
        let others = revision.warnings.iter().filter(|it| ![UNKNOWN_PARAMETER, PATH_NOT_GRANTED].contains(&&*it.rule));
        let judged =
            others.filter_map(|it| injection::judge_again(it.clone(), skill, &settings.config.accepted_findings));
        let warnings = judged.chain(settings.rules.check_skill(skill)).chain(self.runtime.check_paths(skill)).collect();
        std::mem::replace(&mut revision.warnings, warnings) != revision.warnings
    }
}

fn first_error(rejection: Rejection) -> String {
    rejection.diagnostics.iter().find(|diagnostic| diagnostic.is_error()).map(Diagnostic::to_string).unwrap_or_default()
}

impl StageIo {
    /// Loads one skill of an archive. `definition` chooses among a remote member's accepted definitions.
    async fn load_kept(
        self: &Arc<Self>,
        kept: &KeptRevision,
        definition: Option<&KeptRevision>,
    ) -> anyhow::Result<Result<Revision, Rejection>> {
        let member = Some(&kept.member).filter(|member| !member.is_empty());
        let name = member.and(collection_name(&kept.name)).unwrap_or(&kept.name);
        let key = format!("{} {name} {:?}", kept.digest, definition.map(|it| &it.revision));
        let load = self.load_recorded(kept.digest.clone(), name.into(), definition);
        let skills = self.restores.run(key, Box::pin(load)).await.map_err(anyhow::Error::msg)?;
        Ok(skills.iter().find(|it| it.member.as_ref() == member).context("its files do not hold it")?.revision.clone())
    }

    /// Every skill of the recorded files with this digest. `name` is that of their one skill, or of their collection.
    async fn load_recorded(
        self: &Arc<Self>,
        digest: String,
        name: String,
        definition: Option<&KeptRevision>,
    ) -> Result<Arc<[LoadedSkill]>, String> {
        let snapshot = self.fetch(&digest).await.map_err(|error| format!("{error:#}"))?;
        let skills =
            match self.with_reader_permit(move |this| this.load(snapshot, digest, &name, Vec::new(), true)).await {
                ReadOutcome::Loaded(skills) => Ok(skills),
                ReadOutcome::Collection(collection) => self.member_lists.list_recorded(*collection, definition).await,
                ReadOutcome::Failed(rejection) => Err(rejection),
                ReadOutcome::Interrupted | ReadOutcome::Unchanged => unreachable!("only a read of the mount ends so"),
            };
        skills.map(Arc::from).map_err(first_error)
    }

    /// Gets a snapshot from this replica's disk, or else from the store.
    pub async fn fetch(self: &Arc<Self>, digest: &str) -> anyhow::Result<Arc<Snapshot>> {
        let owned = digest.to_owned();
        if let Some(snapshot) = self.with_reader_permit(move |this| this.snapshots.open(&owned)).await {
            return Ok(snapshot);
        }
        let store = self.store.as_ref().context("there is no database")?;
        // The permit also bounds the open files and the queries of a replica that restores everything at once.
        let permit = self.readers.acquire().await;
        let mut archive = self.snapshots.temporary_file()?;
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

    /// Runs blocking file work once one of the `readers` permits is free.
    async fn with_reader_permit<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> T {
        let (this, permit) = (self.clone(), self.readers.clone().acquire_owned().await);
        blocking(move || {
            let _permit = permit;
            work(&this)
        })
        .await
    }

    /// The files are listed before and after they are copied, so that an edit in between is noticed.
    fn read_blocking(&self, source: &ScannedSource, known_digest: Option<&str>) -> ReadOutcome {
        let list = || source.list(&self.config, &mut VisitedPaths::default());
        let listing = list();
        if listing.fingerprint != source.fingerprint {
            return ReadOutcome::Interrupted;
        }
        let copied = self.take_snapshot(&listing);
        if list().fingerprint != source.fingerprint {
            return ReadOutcome::Interrupted;
        }
        let is_in_focus = self.focus.is_empty() || self.focus.iter().any(|path| source.path.starts_with(path));
        match copied {
            Err(error) => ReadOutcome::Failed(Rejection { diagnostics: vec![error], ..Rejection::default() }),
            Ok((digest, _)) if known_digest == Some(&digest) => ReadOutcome::Unchanged,
            Ok((digest, snapshot)) => {
                self.load(snapshot, digest, &source.default_name, listing.diagnostics, is_in_focus)
            }
        }
    }

    /// Returns the files' digest and their snapshot, which is reused if it is already on disk.
    fn take_snapshot(&self, listing: &FileListing) -> Result<(String, Arc<Snapshot>), Diagnostic> {
        if let Some(error) = listing.error() {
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

    /// Loads a snapshot's manifest, which describes one skill or a collection. `warnings` are about its files.
    fn load(
        &self,
        snapshot: Arc<Snapshot>,
        digest: String,
        default_name: &str,
        warnings: Vec<Diagnostic>,
        needs_preparation: bool,
    ) -> ReadOutcome {
        let failed = |digest, diagnostics| {
            ReadOutcome::Failed(Rejection { digest: Some(digest), diagnostics, ..Rejection::default() })
        };
        let mut loaded = manifest::load(snapshot.clone(), &digest, default_name, &self.config.limits);
        if loaded.is_collection {
            return match CollectionManifest::load(snapshot, &digest, default_name, &self.settings.config()) {
                Ok(manifest) => {
                    ReadOutcome::Collection(UnlistedCollection { manifest, digest, warnings, needs_preparation }.into())
                }
                Err(diagnostics) => failed(digest, [diagnostics, warnings].concat()),
            };
        }
        loaded.diagnostics.extend(warnings);
        if loaded.name.is_none() {
            return failed(digest, loaded.diagnostics);
        }
        let revision = check(loaded, digest, &self.settings.config()).map(|it| Revision { needs_preparation, ..it });
        ReadOutcome::Loaded(vec![LoadedSkill { member: None, revision, held: None }])
    }
}
