//! Keeps environments on disk, safe against crashes and against other processes with the same state directory.
//!
//! An environment is the directory `KEY/`. A virtual environment cannot be built elsewhere and renamed, so the
//! directory counts as installed only once it holds a marker file, which is written last. Each process that uses the
//! environment has a shared lock on `KEY.lock`, and one that installs or deletes it has the exclusive lock.

use std::{
    collections::HashMap,
    fs::{self, File, TryLockError},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use crate::{
    disk::{create_private_dir, unless_missing},
    task::blocking,
};

const MARKER: &str = ".complete";

pub struct EnvironmentCache {
    root: PathBuf,
    /// When each environment was first seen unlocked, by its key. This is not kept on disk, so that the time for which
    /// the gateway was switched off does not count.
    unused_since: Mutex<HashMap<String, Instant>>,
}

pub enum CacheLookup {
    Installed(InstalledDir),
    Missing(PendingInstall),
}

/// The directory of a complete environment. Its shared lock keeps every gateway from deleting it.
#[derive(Debug)]
pub struct InstalledDir {
    pub dir: PathBuf,
    lock: File,
}

/// An empty directory to install into, with the exclusive lock on it. It ends with `finish` or `discard`.
pub struct PendingInstall {
    pub dir: PathBuf,
    /// An empty, private directory for the installer's temporary files. It is deleted when the install ends.
    pub work: PathBuf,
    lock: File,
}

impl EnvironmentCache {
    pub fn new(root: PathBuf) -> Self {
        Self { root, unused_since: Mutex::default() }
    }

    /// Finds and locks an environment. This waits while another process installs or deletes it.
    pub async fn look_up(self: &Arc<Self>, key: &str) -> Result<CacheLookup, String> {
        loop {
            let (cache, key) = (self.clone(), key.to_owned());
            if let Some(lookup) = in_state_dir(move || cache.try_look_up(&key)).await? {
                return Ok(lookup);
            }
            tokio::time::sleep(Duration::from_millis(fastrand::u64(50..150))).await;
        }
    }

    /// Returns `None` if another process is installing or deleting the environment, or has just done so.
    fn try_look_up(&self, key: &str) -> io::Result<Option<CacheLookup>> {
        self.unused_since.lock().unwrap().remove(key);
        create_private_dir(&self.root)?;
        let dir = self.root.join(key);
        let is_installed = dir.join(MARKER).exists();
        let lock = lock(&dir, if is_installed { File::try_lock_shared } else { File::try_lock })?;
        let Some(lock) = lock.filter(|_| dir.join(MARKER).exists() == is_installed) else { return Ok(None) };
        if is_installed {
            return Ok(Some(CacheLookup::Installed(InstalledDir { dir, lock })));
        }
        let work = dir.with_extension("work");
        remove(&dir)?;
        fs::create_dir(&dir)?;
        fs::DirBuilder::new().mode(0o700).create(&work)?;
        Ok(Some(CacheLookup::Missing(PendingInstall { dir, work, lock })))
    }

    /// Deletes what is left of the installs that were cancelled, or whose gateway was killed. This blocks.
    pub fn remove_unfinished(&self) {
        for entry in fs::read_dir(&self.root).into_iter().flatten().flatten() {
            let dir = entry.path();
            let is_unfinished = || dir.extension().is_none() && dir.is_dir() && !dir.join(MARKER).exists();
            // An install that was under way may have finished just before its lock was free.
            if is_unfinished()
                && let Ok(Some(_lock)) = lock(&dir, File::try_lock)
                && is_unfinished()
                && let Err(error) = remove(&dir)
            {
                tracing::warn!(dir = %dir.display(), %error, "cannot delete an unfinished install");
            }
        }
    }

    /// Deletes the environments that no process has had locked for `keep_unused`. This blocks.
    pub fn remove_unused(&self, keep_unused: Duration) {
        for entry in fs::read_dir(&self.root).into_iter().flatten().flatten() {
            let name = entry.file_name();
            let Some(key) = name.to_str().and_then(|name| name.strip_suffix(".lock")) else { continue };
            let dir = self.root.join(key);
            let Ok(Some(_lock)) = lock(&dir, File::try_lock) else {
                self.unused_since.lock().unwrap().remove(key);
                continue;
            };
            let since = *self.unused_since.lock().unwrap().entry(key.into()).or_insert_with(Instant::now);
            if since.elapsed() >= keep_unused {
                match remove(&dir).and_then(|()| fs::remove_file(entry.path())) {
                    Ok(()) => _ = self.unused_since.lock().unwrap().remove(key),
                    Err(error) => tracing::warn!(environment = key, %error, "cannot delete an unused environment"),
                }
            }
        }
    }
}

impl InstalledDir {
    /// Whether the directory is still complete. Someone may have emptied the cache by hand.
    pub fn is_intact(&self) -> bool {
        self.marker().exists()
    }

    pub fn marker(&self) -> PathBuf {
        self.dir.join(MARKER)
    }

    /// Gives up the lock early, so that a deleted environment can be installed again while its old workers still run.
    pub fn unlock(&self) {
        _ = self.lock.unlock();
    }
}

impl PendingInstall {
    /// Marks the install as complete, and exchanges the exclusive lock for a shared one.
    pub async fn finish(self) -> Result<InstalledDir, String> {
        in_state_dir(move || {
            fs::remove_dir_all(&self.work)?;
            // Without this, a power cut could keep the marker and lose the packages.
            #[cfg(target_os = "linux")]
            rustix::fs::syncfs(&self.lock)?;
            // Build code may have left a link by this name, and the gateway must not write through it.
            _ = fs::remove_file(self.dir.join(MARKER));
            File::create_new(self.dir.join(MARKER))?;
            self.lock.lock_shared()?;
            Ok(InstalledDir { dir: self.dir, lock: self.lock })
        })
        .await
    }

    pub async fn discard(self) {
        // What cannot be deleted now has no marker, so it is deleted before the next install or when it is collected.
        _ = in_state_dir(move || remove(&self.dir).map(|()| drop(self.lock))).await;
    }
}

/// Locks the lock file of `dir`. Returns `None` when another process has the lock, or has just deleted the file.
fn lock(dir: &Path, try_lock: fn(&File) -> Result<(), TryLockError>) -> io::Result<Option<File>> {
    let file = File::options().read(true).append(true).create(true).open(dir.with_extension("lock"))?;
    match try_lock(&file) {
        Ok(()) => Ok((file.metadata()?.nlink() > 0).then_some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

/// Deletes an environment and its work directory. The marker goes first, so that a half-deleted environment is never
/// used.
fn remove(dir: &Path) -> io::Result<()> {
    unless_missing(fs::remove_file(dir.join(MARKER)))?;
    unless_missing(fs::remove_dir_all(dir))?;
    unless_missing(fs::remove_dir_all(dir.with_extension("work")))
}

/// Runs blocking file work, and words its error as a failure to write to the state directory.
pub async fn in_state_dir<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<T, String> {
    let done = blocking(work).await;
    done.map_err(|error| format!("cannot write under `state_dir`: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_a_finished_install_is_used_and_only_an_unheld_one_is_collected() {
        let root = tempfile::tempdir().unwrap();
        let [ours, theirs] = [(); 2].map(|()| Arc::new(EnvironmentCache::new(root.path().into())));
        let Ok(CacheLookup::Missing(crashed)) = ours.look_up("a").await else { panic!("nothing is installed yet") };
        fs::write(crashed.dir.join("half"), "").unwrap();
        assert!(theirs.try_look_up("a").unwrap().is_none());
        theirs.remove_unfinished();
        assert!(crashed.dir.join("half").exists());
        drop(crashed);

        let Ok(CacheLookup::Missing(pending)) = ours.look_up("a").await else { panic!("the install did not finish") };
        assert!(!pending.dir.join("half").exists());
        let installed = pending.finish().await.unwrap();
        assert!(matches!(theirs.look_up("a").await, Ok(CacheLookup::Installed(_))));
        theirs.remove_unused(Duration::ZERO);
        theirs.remove_unfinished();
        assert!(installed.is_intact());

        // Closing the file might not unlock it, since a process that another test is starting may have a copy.
        installed.unlock();
        theirs.remove_unused(Duration::from_hours(1));
        assert!(installed.is_intact());
        let deadline = Instant::now() + Duration::from_secs(30);
        while root.path().read_dir().unwrap().count() > 0 {
            assert!(Instant::now() < deadline, "it was not collected");
            theirs.remove_unused(Duration::ZERO);
        }
    }
}
