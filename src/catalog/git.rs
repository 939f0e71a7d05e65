//! Git repositories as skill directories.

use std::{path::PathBuf, sync::Arc};

use crate::config::Config;

/// One repository, pulled in the background for as long as this lives.
pub struct Checkout {}

impl Checkout {
    /// One per configured source. `changed` is called after a pull brings a new commit or changes the error.
    pub fn start_all(config: &Config, changed: Arc<dyn Fn() + Send + Sync>) -> Vec<Self> {
        Vec::new()
    }

    /// The directory to scan. It passes through a link that each new commit replaces atomically, and does not exist
    /// before the first pull.
    pub fn root(&self) -> PathBuf {
        todo!()
    }

    /// The URL without credentials, with the ref.
    pub fn label(&self) -> String {
        todo!()
    }

    /// Why the last pull failed.
    pub fn error(&self) -> Option<String> {
        todo!()
    }

    /// Returns when the first pull has ended, well or badly, or at once if an earlier checkout is on disk.
    pub async fn first_pull(&self) {}

    /// Pulls now, and returns when that has ended.
    pub async fn pull(&self) {}
}
