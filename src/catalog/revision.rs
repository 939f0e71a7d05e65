//! What reading a source gives: for each of its skills, a revision or the reason why there is none.

use std::sync::Arc;

use super::location::Member;
use crate::{
    config::Config,
    skill::{Diagnostic, NOTHING_TO_RUN, Skill, collection::CollectionManifest, injection, manifest::LoadedManifest},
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
}

impl Revision {
    pub fn is_granted(&self) -> bool {
        !self.refusals.iter().any(Diagnostic::is_error)
    }
}

/// Why what is on the mount cannot serve. Each optional field is set if loading got far enough to learn it.
#[derive(Clone, Default)]
pub struct Rejection {
    pub name: Option<String>,
    pub digest: Option<String>,
    pub skill: Option<Arc<Skill>>,
    pub diagnostics: Vec<Diagnostic>,
}

impl From<Revision> for Rejection {
    fn from(Revision { skill, digest, warnings, .. }: Revision) -> Self {
        Self { name: Some(skill.name.clone()), digest: Some(digest), skill: Some(skill), diagnostics: warnings }
    }
}

/// One of the skills that a source yields. It fails without affecting the others.
#[derive(Clone)]
pub struct LoadedSkill {
    pub member: Member,
    pub revision: Result<Revision, Rejection>,
}

/// A collection whose manifest has loaded. Only its code can say which members it has.
pub struct UnlistedCollection {
    pub manifest: CollectionManifest,
    pub digest: String,
    /// What each member is to be told about the source's files.
    pub warnings: Vec<Diagnostic>,
    pub needs_preparation: bool,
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
        Some(skill) if !diagnostics.iter().any(Diagnostic::is_error) => {
            Ok(Revision { skill, digest, warnings: diagnostics, refusals: Vec::new(), needs_preparation: true })
        }
        skill => Err(Rejection { name, digest: Some(digest), skill, diagnostics }),
    }
}
