//! The files that callers upload and that calls produce.
//!
//! Content arrives in a `Spool`, and `saving` moves it to the database. `reading` and `pages` get it back. `access`
//! says who may have a file, and `named` finds one by its call and its name.

mod access;
mod named;
mod pages;
mod reading;
mod saving;
mod spool;
mod text;

use std::sync::Arc;

use anyhow::Context;
use hmac::{Hmac, KeyInit};
pub use pages::TextPage;
pub use reading::cannot_copy;
pub use saving::{Destination, NewFile};
use sha2::Sha256;
pub use spool::Spool;
use spool::SpoolSpace;
pub use text::{PDF_SIGNATURE, encoding_of, is_binary};
use tokio::sync::Semaphore;

use crate::{
    config::Config,
    envelope::{Code, Failure},
    file_info::{FileInfo, distinct_ids},
    memory::Memory,
    settings::LiveSettings,
    store::{
        self, Store,
        files::{CHUNK_BYTES, FILE_OVERHEAD_BYTES, FileHold},
    },
};

/// What moving one file takes, whatever its size: a few chunks in their different forms.
pub const TRANSFER_BYTES: usize = 4 * CHUNK_BYTES;
/// A call's files take room on the disk, so together they may be only this many times `limits.file`.
const MAX_FILES_WORTH: u64 = 10;
/// How many batches of several chunks are in memory at once, however many files are being stored.
const LARGE_BATCHES: usize = 4;

/// A handle to the files. It is cheap to clone.
#[derive(Clone)]
pub struct Files {
    config: Arc<Config>,
    settings: LiveSettings,
    store: Store,
    memory: Memory,
    /// Makes the part of an id that stands for the content. Every replica has the same key.
    content_mac: Arc<Hmac<Sha256>>,
    spool_space: Arc<SpoolSpace>,
    large_batches: Arc<Semaphore>,
}

impl Files {
    pub async fn start(settings: LiveSettings, store: Store, memory: Memory) -> anyhow::Result<Self> {
        let config = settings.config();
        let mut random = [0; 32];
        getrandom::fill(&mut random).context("cannot generate a key for the ids of files")?;
        let key = store.shared_value("file_id_key", &hex::encode(random)).await?;
        let content_mac = Arc::new(Hmac::new_from_slice(key.as_bytes()).expect("HMAC takes any key"));
        let (spool_space, large_batches) =
            (SpoolSpace::new(config.clone()).into(), Semaphore::new(LARGE_BATCHES).into());
        Ok(Self { config, settings, store, memory, content_mac, spool_space, large_batches })
    }

    /// An empty spool, for the content of one of this project's files.
    pub fn spool(&self, project: &str) -> Spool {
        Spool::new(self.spool_space.clone(), project, self.memory.clone())
    }

    /// Refuses a file of this size before any of it is read.
    pub fn check_size(&self, size: u64) -> Result<(), Failure> {
        self.spool_space.check_size(size)
    }

    /// The most that the files which one call is given may have together, and separately those that it produces.
    pub fn max_total_size(&self) -> u64 {
        self.config.limits.file.as_u64().saturating_mul(MAX_FILES_WORTH)
    }

    pub fn check_total_size(&self, size: u64) -> Result<(), Failure> {
        let most = self.config.limits.file;
        let message = || format!("Together, a call's files may be {MAX_FILES_WORTH} times {most} (`limits.file`).");
        if size > self.max_total_size() { Err(Failure::new(Code::TooLarge, message())) } else { Ok(()) }
    }

    /// Refuses a file for which the project has no room now. Saving it checks that again.
    pub async fn check_quota(&self, project: &str, size: u64) -> Result<(), Failure> {
        let wanted = self.store.file_usage(project).await? + size + FILE_OVERHEAD_BYTES;
        if wanted > self.config.limits.project_files.as_u64() { Err(self.over_quota()) } else { Ok(()) }
    }

    fn over_quota(&self) -> Failure {
        let message = format!(
            "The project's files would take more than {} (the `limits.project_files` setting). Delete some, or ask \
             the operator for more room.",
            self.config.limits.project_files
        );
        Failure::new(Code::TooLarge, message)
    }

    /// How a file is kept that no write has, and that no key can replay.
    pub fn usual_hold(&self) -> FileHold {
        let retention = &self.settings.config().retention;
        FileHold { lifetime: retention.within_records(retention.files), write: None }
    }

    /// Deletes, in the background, files whose ids nobody will be told. Retention finds whatever this misses.
    pub fn discard(&self, ids: Vec<String>) {
        if let (false, Ok(runtime)) = (ids.is_empty(), tokio::runtime::Handle::try_current()) {
            let store = self.store.clone();
            runtime.spawn(async move {
                for id in ids {
                    store.delete_file(&id).await?;
                }
                Ok::<_, store::Error>(())
            });
        }
    }

    /// Keeps the files as `hold` says, and returns whether they all still exist.
    pub async fn hold(&self, files: &[FileInfo], hold: &FileHold) -> Result<bool, Failure> {
        let ids = distinct_ids(files);
        Ok(ids.is_empty() || self.store.hold_files(&ids, hold).await?)
    }
}

/// Turns the failure for a file that is missing, or is someone else's, into `None`.
pub fn unless_missing<T>(found: Result<T, Failure>) -> Result<Option<T>, Failure> {
    match found {
        Err(failure) if failure.code == Code::NotFound => Ok(None),
        found => found.map(Some),
    }
}

/// The same words serve for someone else's file, so that they say nothing of whether it exists.
fn no_such_file(id: &str) -> Failure {
    let message = format!(
        "You have no file `{}`, or it is no longer kept. Copy a file's `id` exactly, or upload the file again.",
        crate::text::clip(id, 64)
    );
    Failure::new(Code::NotFound, message)
}
