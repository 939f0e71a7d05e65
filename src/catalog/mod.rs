//! The skills that are live, and the loader that keeps them in step with the mounts.

pub mod git;

use std::sync::Arc;

use tokio::sync::watch;

use crate::{
    config::Config,
    runtime::Runtime,
    search::Index,
    skill::{Diagnostic, Skill},
    store::Store,
    trust::Grants,
};

/// An immutable view of every skill.
pub struct Catalog {}

pub struct Entry {
    pub name: String,
    pub status: Status,
    pub diagnostics: Vec<Diagnostic>,
    /// The revision that serves, if any does.
    pub serving: Option<Arc<Skill>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Status {
    Ready,
    Preparing,
    Stale,
    Unavailable,
}

impl Catalog {
    /// By a skill's name or its tool name.
    pub fn find(&self, name: &str) -> Option<&Entry> {
        todo!()
    }

    /// The skills that serve, sorted by tool name.
    pub fn serving(&self) -> impl Iterator<Item = &Arc<Skill>> {
        [].iter()
    }

    /// Built on first use.
    pub fn index(&self) -> &Index {
        todo!()
    }
}

pub struct Loader {}

impl Loader {
    /// Starts scanning in the background. `replica` names this process in the store.
    pub async fn start(
        config: Arc<Config>,
        replica: String,
        store: Store,
        runtime: Arc<Runtime>,
        grants: Arc<Grants>,
    ) -> anyhow::Result<Arc<Self>> {
        todo!()
    }

    /// A new `Arc` only when something changed, so that others can cache by its address.
    pub fn catalog(&self) -> Arc<Catalog> {
        todo!()
    }

    /// Marked after each swap.
    pub fn changes(&self) -> watch::Receiver<()> {
        todo!()
    }

    /// Whether the first scan is live, and its `preparing` skills are done or have had their time.
    pub fn is_ready(&self) -> bool {
        todo!()
    }

    /// Returns once `is_ready`.
    pub async fn ready(&self) {
        todo!()
    }

    /// Stops scanning, and takes this replica off the store's list.
    pub async fn stop(&self) {}
}
