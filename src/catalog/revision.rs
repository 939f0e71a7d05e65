//! What reading a source gives: for each of its skills, a revision or the reason why there is none.

use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::{held_definition::HeldDefinition, location::Member};
use crate::{
    config::Config,
    skill::{
        Diagnostic, NOTHING_TO_RUN, Skill,
        collection::{CollectionManifest, Definition, DescribedFunction},
        injection,
        manifest::{DISABLED, LoadedManifest},
    },
    store::revisions::LastGood,
};

/// One version of a skill whose manifest has loaded.
#[derive(Clone)]
pub struct Revision {
    pub skill: Arc<Skill>,
    /// The hash of the source's files, which also names their snapshot.
    pub digest: String,
    pub warnings: Vec<Diagnostic>,
    /// What the skill declares and the operator does not grant, as of the last check.
    pub refusals: Vec<Diagnostic>,
    /// False when `skillgate check` was asked about other skills only, so that this one's code must not run.
    pub needs_preparation: bool,
    /// The generation of the settings that `warnings` were last checked against. With 0, it is that of the start.
    pub settings_generation: u64,
}

impl Revision {
    /// The digest alone would not do, since a remote definition changes while the files stay the same, and an
    /// edit of the grants can put a collection's member in another group of workers.
    pub fn is_same_as(&self, other: &Self) -> bool {
        (&self.digest, &self.skill.revision) == (&other.digest, &other.skill.revision)
            && self.skill.workers_id() == other.skill.workers_id()
    }

    /// Only a remote definition changes without the files.
    pub fn is_recorded_as(&self, row: &LastGood) -> bool {
        self.is(&row.digest, &row.revision)
    }

    pub fn is(&self, digest: &str, revision: &str) -> bool {
        self.digest == digest && (self.skill.revision == revision || !self.skill.run.has_remote_definitions())
    }

    pub fn is_granted(&self) -> bool {
        !self.objections().any(Diagnostic::is_error)
    }

    /// Its refusals, and any finding that the operator has stopped accepting since it was prepared.
    pub fn objections(&self) -> impl Iterator<Item = &Diagnostic> {
        self.refusals.iter().chain(self.warnings.iter().filter(|warning| warning.is_error()))
    }
}

/// Why what is on the mount cannot serve. Each optional field is set if loading got far enough to learn it.
#[derive(Clone, Default)]
pub struct Rejection {
    pub name: Option<String>,
    pub digest: Option<String>,
    pub skill: Option<Arc<Skill>>,
    pub diagnostics: Vec<Diagnostic>,
    /// Whether the fault is that of a remote source, so that the same files can still serve from their pins.
    pub is_remote: bool,
}

impl Rejection {
    /// Whether the only thing against it is that its manifest says `enabled: false`.
    pub fn is_disabled(&self) -> bool {
        self.diagnostics.iter().any(|diagnostic| diagnostic.rule == DISABLED)
    }
}

impl From<Revision> for Rejection {
    fn from(Revision { skill, digest, warnings, .. }: Revision) -> Self {
        Self {
            name: Some(skill.name.clone()),
            digest: Some(digest),
            skill: Some(skill),
            diagnostics: warnings,
            is_remote: false,
        }
    }
}

/// One of the skills that a source yields. It fails without affecting the others.
#[derive(Clone)]
pub struct LoadedSkill {
    pub member: Member,
    pub revision: Result<Revision, Rejection>,
    pub held: Option<Arc<HeldDefinition>>,
}

/// A collection whose manifest has loaded. Only its source can say which members it has.
pub struct UnlistedCollection {
    pub manifest: CollectionManifest,
    pub digest: String,
    /// What each member is to be told about the source's files.
    pub warnings: Vec<Diagnostic>,
    pub needs_preparation: bool,
}

impl UnlistedCollection {
    /// Loads and checks a member for each function that is served. `absent` names others that the source has or had.
    pub fn members(
        &self,
        functions: &[DescribedFunction],
        absent: &[&str],
        config: &Config,
    ) -> Result<Vec<LoadedSkill>, Rejection> {
        let member = |(name, mut loaded): (String, LoadedManifest)| {
            loaded.diagnostics.extend(self.warnings.iter().cloned());
            let mut revision = check(loaded, self.digest.clone(), config);
            revision.iter_mut().for_each(|revision| revision.needs_preparation = self.needs_preparation);
            LoadedSkill { member: Some(name), revision, held: None }
        };
        let members = self.manifest.members(functions, absent, config).map_err(|errors| self.rejected(errors))?;
        Ok(members.into_iter().map(member).collect())
    }

    /// The same, for the tools of an MCP server or the operations of an OpenAPI document.
    pub fn members_of(
        &self,
        definitions: &[Definition],
        absent: &[&str],
        config: &Config,
    ) -> Result<Vec<LoadedSkill>, Rejection> {
        let described: Vec<_> = definitions.iter().map(|it| it.describe(&self.manifest.stand_in.run)).collect();
        self.members(&described, absent, config)
    }

    pub fn rejected(&self, diagnostics: Vec<Diagnostic>) -> Rejection {
        Rejection { digest: Some(self.digest.clone()), diagnostics, ..Rejection::default() }
    }
}

/// What a listing of a collection's members has given.
pub struct Listed {
    pub news: ListingNews,
    /// Gives the next news of a remote source, whenever there is any.
    pub next: Option<BoxFuture<'static, Listed>>,
}

pub enum ListingNews {
    Members(Vec<LoadedSkill>),
    Failed(Rejection),
    /// The source is slow to answer, and the gateway's start is not to wait for it.
    Waiting,
    /// The source has stopped answering. Its members go on serving, with these warnings.
    Unreachable(Vec<Diagnostic>),
}

impl From<Result<Vec<LoadedSkill>, Rejection>> for ListingNews {
    fn from(members: Result<Vec<LoadedSkill>, Rejection>) -> Self {
        members.map_or_else(Self::Failed, Self::Members)
    }
}

impl From<ListingNews> for Listed {
    fn from(news: ListingNews) -> Self {
        Self { news, next: None }
    }
}

/// How an attempt to read a source ended.
pub enum ReadOutcome {
    /// The files changed while they were read, so what was read may mix two edits.
    Interrupted,
    /// The files have the digest that the caller already knew.
    Unchanged,
    /// The files could not be copied or parsed, so it is not known which skills they hold.
    Failed(Rejection),
    /// Every skill that the source holds.
    Loaded(Vec<LoadedSkill>),
    /// The listing is a stage of its own, because other skills wait for a read and must not wait for an install.
    Collection(Box<UnlistedCollection>),
}

/// Scans a loaded skill for prompt injection, and rejects it if that or its manifest has an error.
pub fn check(loaded: LoadedManifest, digest: String, config: &Config) -> Result<Revision, Rejection> {
    let LoadedManifest { name, skill, mut diagnostics, .. } = loaded;
    diagnostics.retain(|diagnostic| !(config.is_evaluation && diagnostic.rule == NOTHING_TO_RUN));
    diagnostics.extend(skill.iter().flat_map(|skill| injection::scan(skill, &config.accepted_findings)));
    match skill.map(Arc::new) {
        Some(skill) if !diagnostics.iter().any(Diagnostic::is_error) => Ok(Revision {
            skill,
            digest,
            warnings: diagnostics,
            refusals: Vec::new(),
            needs_preparation: true,
            settings_generation: 0,
        }),
        skill => Err(Rejection { name, digest: Some(digest), skill, diagnostics, is_remote: false }),
    }
}
