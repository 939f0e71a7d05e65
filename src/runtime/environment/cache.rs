//! Environments on disk, safe against crashes and against other processes with the same state directory.
//!
//! `KEY/` counts only once it holds the marker, which is written last; a virtual environment cannot be built elsewhere
//! and renamed. `KEY.lock` is locked shared by those who use it, and exclusively to install or delete it.

use std::{
    collections::HashMap,
    fs::{self, File, TryLockError},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use crate::{runtime::dirs::create_private, task::blocking};

const MARKER: &str = ".complete";

pub struct Cache {
    root: PathBuf,
    /// Not kept on disk, so that time spent switched off does not count as unused.
    unused_since: Mutex<HashMap<String, Instant>>,
}

pub enum Claim {
    Installed(Hold),
    Vacant(Vacancy),
}

/// Keeps an environment from being collected.
#[derive(Debug)]
pub struct Hold {
    pub dir: PathBuf,
    lock: File,
}

/// The right to install into `dir`.
pub struct Vacancy {
    pub dir: PathBuf,
    /// Empty, private, and deleted afterwards.
    pub work: PathBuf,
    lock: File,
}

impl Cache {
    pub fn new(root: PathBuf) -> Self {
        Self { root, unused_since: Mutex::default() }
    }

    /// Waits while another process installs or deletes this environment.
    pub async fn claim(self: &Arc<Self>, key: &str) -> Result<Claim, String> {
        loop {
            let (cache, key) = (self.clone(), key.to_owned());
            if let Some(claim) = on_disk(move || cache.try_claim(&key)).await? {
                return Ok(claim);
            }
            tokio::time::sleep(Duration::from_millis(fastrand::u64(50..150))).await;
        }
    }

    fn try_claim(&self, key: &str) -> io::Result<Option<Claim>> {
        self.unused_since.lock().unwrap().remove(key);
        create_private(&self.root)?;
        let dir = self.root.join(key);
        let is_installed = dir.join(MARKER).exists();
        let lock = lock(&dir, if is_installed { File::try_lock_shared } else { File::try_lock })?;
        let Some(lock) = lock.filter(|_| dir.join(MARKER).exists() == is_installed) else { return Ok(None) };
        if is_installed {
            return Ok(Some(Claim::Installed(Hold { dir, lock })));
        }
        let work = dir.with_extension("work");
        remove(&dir)?;
        fs::create_dir(&dir)?;
        fs::DirBuilder::new().mode(0o700).create(&work)?;
        Ok(Some(Claim::Vacant(Vacancy { dir, work, lock })))
    }

    /// Blocking.
    pub fn collect(&self, keep_unused: Duration) {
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

impl Hold {
    /// False if someone has emptied the cache by hand.
    pub fn is_intact(&self) -> bool {
        self.marker().exists()
    }

    pub fn marker(&self) -> PathBuf {
        self.dir.join(MARKER)
    }

    /// Lets a deleted environment be installed again while its old workers are still running.
    pub fn release(&self) {
        _ = self.lock.unlock();
    }
}

impl Vacancy {
    pub async fn finish(self) -> Result<Hold, String> {
        on_disk(move || {
            fs::remove_dir_all(&self.work)?;
            // Or a power cut could keep the marker and lose the packages.
            #[cfg(target_os = "linux")]
            rustix::fs::syncfs(&self.lock)?;
            // Build code may have left a link by this name, and the gateway must not write through it.
            _ = fs::remove_file(self.dir.join(MARKER));
            File::create_new(self.dir.join(MARKER))?;
            self.lock.lock_shared()?;
            Ok(Hold { dir: self.dir, lock: self.lock })
        })
        .await
    }

    pub async fn discard(self) {
        // What cannot be deleted now has no marker, so it is deleted before the next install or when it is collected.
        _ = on_disk(move || remove(&self.dir).map(|()| drop(self.lock))).await;
    }
}

/// `None` when someone else has it, or has just collected it.
fn lock(dir: &Path, try_lock: fn(&File) -> Result<(), TryLockError>) -> io::Result<Option<File>> {
    let file = File::options().read(true).append(true).create(true).open(dir.with_extension("lock"))?;
    match try_lock(&file) {
        Ok(()) => Ok((file.metadata()?.nlink() > 0).then_some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

/// The marker goes first, so that a half-deleted environment is never used.
fn remove(dir: &Path) -> io::Result<()> {
    let unless_gone = |removed: io::Result<()>| match removed {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other,
    };
    unless_gone(fs::remove_file(dir.join(MARKER)))?;
    unless_gone(fs::remove_dir_all(dir))?;
    unless_gone(fs::remove_dir_all(dir.with_extension("work")))
}

pub async fn on_disk<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> Result<T, String> {
    let done = blocking(work).await;
    done.map_err(|error| format!("cannot write under `state_dir`: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_a_finished_install_is_used_and_only_an_unheld_one_is_collected() {
        let root = tempfile::tempdir().unwrap();
        let [ours, theirs] = [(); 2].map(|()| Arc::new(Cache::new(root.path().into())));
        let Ok(Claim::Vacant(crashed)) = ours.claim("a").await else { panic!("nothing is installed yet") };
        fs::write(crashed.dir.join("half"), "").unwrap();
        assert!(theirs.try_claim("a").unwrap().is_none());
        drop(crashed);

        let Ok(Claim::Vacant(vacancy)) = ours.claim("a").await else { panic!("the install did not finish") };
        assert!(!vacancy.dir.join("half").exists());
        let hold = vacancy.finish().await.unwrap();
        assert!(matches!(theirs.claim("a").await, Ok(Claim::Installed(_))));
        theirs.collect(Duration::ZERO);
        assert!(hold.is_intact());

        // Unlocked rather than closed, since a process that another test is starting may have a copy of the file.
        hold.release();
        theirs.collect(Duration::from_hours(1));
        assert!(hold.is_intact());
        let deadline = Instant::now() + Duration::from_secs(30);
        while root.path().read_dir().unwrap().count() > 0 {
            assert!(Instant::now() < deadline, "it was not collected");
            theirs.collect(Duration::ZERO);
        }
    }
}
