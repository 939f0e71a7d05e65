//! Keeps a checkout of each configured git repository, to be scanned as a root.
//!
//! Each commit is fetched shallowly into a directory of its own, without its repository, and then the `current` link
//! is replaced. Nothing carries over between pulls, so a crash leaves nothing to repair and nothing grows.

mod remote;

use std::{
    fs::{self, File, TryLockError},
    io,
    path::{Component, Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use remote::GitRemote;
use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    config::{Config, GitSource},
    disk::{self, create_private_dir, unless_missing},
    hash, program,
    task::blocking,
};

const MAX_PULL: Duration = Duration::from_mins(5);
const CURRENT: &str = "current";
const LOCK: &str = "lock";
/// The directories in which a pull writes a commit's files and its repository.
const INCOMING: &str = "incoming";
const REPOSITORY: &str = "repository";

/// One repository, pulled in the background for as long as this lives.
pub struct Checkout {
    puller: Arc<Puller>,
    _pulling: AbortOnDropHandle<()>,
}

struct Puller {
    settings: GitSource,
    dir: PathBuf,
    error: Mutex<Option<String>>,
    wake: Notify,
    pulls: watch::Sender<PullCounts>,
}

/// Counts pulls, so that a caller can wait for one that began after it asked.
#[derive(Default)]
struct PullCounts {
    started: u64,
    ended: u64,
}

impl Checkout {
    /// Starts one checkout for each entry of `git`. `changed` is called after a pull brings a new commit or changes
    /// the error.
    pub fn start_all(config: &Config, changed: Arc<dyn Fn() + Send + Sync>) -> Vec<Self> {
        let dirs: Arc<[_]> =
            config.git.iter().map(|settings| config.state_dir.join("git").join(directory_name(settings))).collect();
        let start = |(settings, dir): (&GitSource, &PathBuf)| {
            let puller = Arc::new(Puller {
                settings: settings.clone(),
                dir: dir.clone(),
                error: Mutex::default(),
                wake: Notify::new(),
                pulls: watch::Sender::default(),
            });
            let pulling = tokio::spawn(puller.clone().keep_pulling(changed.clone(), dirs.clone()));
            Self { puller, _pulling: AbortOnDropHandle::new(pulling) }
        };
        config.git.iter().zip(dirs.iter()).map(start).collect()
    }

    /// The directory to scan. It passes through a link that each new commit replaces atomically, and does not exist
    /// before the first pull.
    pub fn root(&self) -> PathBuf {
        self.puller.dir.join(CURRENT).join(self.puller.path())
    }

    /// The URL without credentials, with the ref.
    pub fn label(&self) -> String {
        label(&self.puller.settings)
    }

    /// Why the last pull failed.
    pub fn error(&self) -> Option<String> {
        self.puller.error.lock().unwrap().clone()
    }

    /// Returns when the first pull has ended, well or badly, or at once if an earlier checkout is on disk.
    pub async fn first_pull(&self) {
        if !self.root().exists() {
            _ = self.puller.pulls.subscribe().wait_for(|pulls| pulls.ended > 0).await;
        }
    }

    /// Starts a pull if the checkout has been deleted. After a failed pull, the next one waits for its interval.
    pub fn pull_if_deleted(&self) {
        if self.error().is_none() && !self.root().exists() {
            self.puller.wake.notify_one();
        }
    }

    /// Pulls now, and returns when that has ended.
    pub async fn pull(&self) {
        // A pull that is under way may have asked the remote before the caller's push.
        let started = self.puller.pulls.borrow().started;
        self.puller.wake.notify_one();
        _ = self.puller.pulls.subscribe().wait_for(|pulls| pulls.ended > started).await;
    }
}

impl Puller {
    async fn keep_pulling(self: Arc<Self>, changed: Arc<dyn Fn() + Send + Sync>, configured: Arc<[PathBuf]>) {
        loop {
            self.pulls.send_modify(|pulls| pulls.started += 1);
            let too_slow = |_| format!("it took over {}", humantime::format_duration(MAX_PULL));
            let pulled = timeout(MAX_PULL, self.pull(&configured)).await.map_err(too_slow).flatten();
            let repository = label(&self.settings);
            let error = pulled.as_ref().err().map(|complaint| {
                format!(
                    "cannot pull {repository}: {}",
                    program::summarize_error(complaint, [self.settings.url.expose()])
                )
            });
            let earlier = std::mem::replace(&mut *self.error.lock().unwrap(), error.clone());
            match (&pulled, &error) {
                (Ok(Some(commit)), _) => tracing::info!(source = repository, commit, "pulled a new commit"),
                (_, Some(message)) if error != earlier => tracing::warn!("{message}"),
                _ => {}
            }
            if matches!(pulled, Ok(Some(_))) || error != earlier {
                changed();
            }
            self.pulls.send_modify(|pulls| pulls.ended += 1);
            tokio::select! {
                _ = timeout(self.settings.interval, self.wake.notified()) => {}
                () = disk::wait_for_more_room(&self.dir), if pulled.is_err() => {}
            }
        }
    }

    /// Pulls once, and returns the commit if it is new. Checkouts that are not among `configured` are deleted.
    async fn pull(&self, configured: &Arc<[PathBuf]>) -> Result<Option<String>, String> {
        if self.path().components().any(|part| part == Component::ParentDir) {
            return Err("`path` must stay inside the repository".into());
        }
        let remote = GitRemote::new(self.settings.url.expose());
        let _lock = self.lock().await.map_err(disk_error)?;
        let link = self.dir.join(CURRENT);
        let current = fs::read_link(&link).ok().filter(|_| link.exists());

        // The commit before the current one is deleted only now, so that a scan that was reading it could finish.
        let kept = [link.clone(), self.dir.join(LOCK), self.dir.join(current.as_deref().unwrap_or(CURRENT.as_ref()))];
        let (dir, configured) = (self.dir.clone(), configured.clone());
        let tidy = move || remove_all_but(&dir, &kept).and(remove_all_but(dir.parent().unwrap_or(&dir), &configured));
        blocking(tidy).await.map_err(disk_error)?;

        let (name, commit) = remote.resolve(&self.settings.reference).await?;
        if current.as_deref() == Some(commit.as_ref()) {
            return Ok(None);
        }
        let fetched = self.fetch(&remote, &name, commit.len(), current.as_deref()).await;
        // What a failed fetch has written may be what fills the disk, so it does not wait for the next pull.
        for unfinished in [INCOMING, REPOSITORY] {
            _ = tokio::fs::remove_dir_all(self.dir.join(unfinished)).await;
        }
        fetched
    }

    /// Fetches `name`, and makes its commit the current one. Returns that commit, unless it is `current` already.
    async fn fetch(
        &self,
        remote: &GitRemote,
        name: &str,
        id_digits: usize,
        current: Option<&Path>,
    ) -> Result<Option<String>, String> {
        let incoming = self.dir.join(INCOMING);
        fs::create_dir(&incoming).map_err(disk_error)?;
        let commit = remote.check_out(name, id_digits, &self.dir.join(REPOSITORY), &incoming).await?;
        if current == Some(commit.as_ref()) {
            return Ok(None);
        }
        let inside = incoming.canonicalize().map_err(disk_error)?;
        if !incoming.join(self.path()).canonicalize().is_ok_and(|root| root.is_dir() && root.starts_with(inside)) {
            return Err(format!("commit {commit} has no directory `{}`", self.path().display()));
        }

        let (dir, target) = (self.dir.clone(), commit.clone());
        let publish = move || {
            fs::rename(incoming, dir.join(&target))?;
            // Without a sync, a power cut could keep the link and lose the files, which would then count as up to date.
            #[cfg(target_os = "linux")]
            rustix::fs::syncfs(File::open(&dir)?)?;
            std::os::unix::fs::symlink(target, dir.join("next"))?;
            fs::rename(dir.join("next"), dir.join(CURRENT))
        };
        blocking(publish).await.map_err(disk_error)?;
        Ok(Some(commit))
    }

    /// Locks the checkout, because another process may have the same state directory.
    async fn lock(&self) -> io::Result<File> {
        create_private_dir(&self.dir)?;
        let file = File::create(self.dir.join(LOCK))?;
        loop {
            match file.try_lock() {
                Err(TryLockError::WouldBlock) => sleep(Duration::from_millis(100)).await,
                locked => return Ok(locked.map(|()| file)?),
            }
        }
    }

    fn path(&self) -> &Path {
        self.settings.path.strip_prefix("/").unwrap_or(&self.settings.path)
    }
}

fn label(settings: &GitSource) -> String {
    format!("{}#{}", program::without_credentials(settings.url.expose()), settings.reference)
}

/// Names a checkout's directory. The credentials are left out, so that a new token keeps the checkout.
fn directory_name(settings: &GitSource) -> String {
    hash::short(format!("{}\0{}", label(settings), settings.path.display()), 8)
}

fn disk_error(error: io::Error) -> String {
    format!("cannot write under `state_dir`: {error}")
}

fn remove_all_but(dir: &Path, kept: &[PathBuf]) -> io::Result<()> {
    for entry in fs::read_dir(dir)? {
        let path = entry?.path();
        if !kept.contains(&path) {
            let removed = if path.is_dir() { fs::remove_dir_all(&path) } else { fs::remove_file(&path) };
            // Another checkout may be deleting it too.
            unless_missing(removed)?;
        }
    }
    Ok(())
}
