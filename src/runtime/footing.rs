//! Notices when files that a pool's workers depend on have been deleted from the state directory.
//!
//! Putting the files back does not help those workers, because their working directory and their sandbox's rules
//! name the directories that are gone, not the paths.

use std::{
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, Instant, SystemTime},
};

/// A check takes several system calls, which a busy skill should not pay on every call.
const RECHECK_AFTER: Duration = Duration::from_millis(10);

/// Tells a file from a later one at the same path, which may get the same inode.
type Identity = (u64, Option<SystemTime>);

pub struct Footing {
    files: Vec<(PathBuf, Option<Identity>)>,
    checked: Instant,
}

impl Footing {
    pub fn of(paths: impl IntoIterator<Item = PathBuf>) -> Self {
        let files = paths.into_iter().map(|path| (path.clone(), identity(&path))).collect();
        Self { files, checked: Instant::now() }
    }

    pub fn is_lost(&mut self, now: Instant) -> bool {
        if now.saturating_duration_since(self.checked) < RECHECK_AFTER {
            return false;
        }
        self.checked = now;
        self.files.iter().any(|(path, known)| known.is_none() || identity(path) != *known)
    }
}

fn identity(path: &Path) -> Option<Identity> {
    path.metadata().ok().map(|file| (file.ino(), file.created().ok()))
}
