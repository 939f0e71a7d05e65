//! Notices when files that a pool's workers depend on have been deleted from the state directory.
//!
//! Putting the files back does not help those workers. Their working directory and their sandbox's rules refer to the
//! directories that are gone, and not to whatever has the same path later. So the workers have to be replaced.

use std::{
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, Instant, SystemTime},
};

/// The least time between two checks. A check takes several system calls, which a busy skill should not pay per call.
pub const RECHECK_AFTER: Duration = Duration::from_millis(10);

/// A file's inode and its time of creation. The time tells it from a later file at its path that gets the same inode.
type FileId = (u64, Option<SystemTime>);

pub struct RequiredFiles {
    /// Each path, with the file that was there when the worker started, if there was one.
    files: Vec<(PathBuf, Option<FileId>)>,
    checked_at: Instant,
}

impl RequiredFiles {
    /// Records which files are at these paths.
    pub fn record(paths: impl IntoIterator<Item = PathBuf>, now: Instant) -> Self {
        let files = paths.into_iter().map(|path| (path.clone(), file_id(&path))).collect();
        Self { files, checked_at: now }
    }

    /// Whether one of the files has been deleted or replaced. Within `RECHECK_AFTER` of the last check the answer is
    /// always no, so the caller has to remember a yes.
    pub fn any_lost(&mut self, now: Instant) -> bool {
        if now.saturating_duration_since(self.checked_at) < RECHECK_AFTER {
            return false;
        }
        self.checked_at = now;
        self.files.iter().any(|(path, recorded)| recorded.is_none() || file_id(path) != *recorded)
    }
}

fn file_id(path: &Path) -> Option<FileId> {
    path.metadata().ok().map(|file| (file.ino(), file.created().ok()))
}
