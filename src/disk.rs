//! Helpers for files: private directories, and how much room a disk has left, so that work which failed on a full one
//! is tried again once there is room.

use std::{fs, io, os::unix::fs::DirBuilderExt, path::Path, time::Duration};

/// With less room than this, a disk counts as full. File systems refuse some writes before their last block is gone.
const MIN_BYTES: u64 = 256 << 10;
const MIN_FILES: u64 = 16;
/// This much more room is worth another try however much there was before, since an install can need gigabytes.
const AMPLE_BYTES: u64 = 256 << 20;
const AMPLE_FILES: u64 = 10_000;
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// What the gateway's user may still add to a disk. A number that the file system does not state is `u64::MAX`.
#[derive(Debug, Clone, Copy)]
pub struct FreeSpace {
    pub bytes: u64,
    pub files: u64,
}

impl FreeSpace {
    /// The room on the disk that holds `path`, or would hold it once it is made.
    pub fn at(path: &Path) -> Self {
        let Some(disk) = path.ancestors().find_map(|dir| rustix::fs::statvfs(dir).ok()) else {
            return Self { bytes: u64::MAX, files: u64::MAX };
        };
        // Root may also use the blocks that are reserved for it.
        let blocks = if rustix::process::geteuid().is_root() { disk.f_bfree } else { disk.f_bavail };
        Self {
            bytes: if disk.f_blocks == 0 { u64::MAX } else { blocks.saturating_mul(disk.f_frsize) },
            files: if disk.f_files == 0 { u64::MAX } else { disk.f_favail },
        }
    }

    pub fn is_full(self) -> bool {
        self.bytes < MIN_BYTES || self.files < MIN_FILES
    }

    /// Whether so much has been freed since `earlier` that what did not fit then may fit now.
    pub fn is_much_more_than(self, earlier: Self) -> bool {
        let has_grown = |now: u64, then: u64, least, ample| now.saturating_sub(then) >= then.clamp(least, ample);
        has_grown(self.bytes, earlier.bytes, MIN_BYTES, AMPLE_BYTES)
            || has_grown(self.files, earlier.files, MIN_FILES, AMPLE_FILES)
    }
}

/// Returns once the disk that holds `path` has much more room than it has now. Call it after the work that failed has
/// deleted its own files, or their room would count as freed.
pub async fn wait_for_more_room(path: &Path) {
    let at_first = FreeSpace::at(path);
    while !FreeSpace::at(path).is_much_more_than(at_first) {
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// Makes a directory and its missing parents, for the gateway's user alone. The state directory itself may be among
/// those parents, if someone has deleted it.
pub fn create_private_dir(dir: &Path) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(dir)
}

/// Counts a missing file as a success. It does not allocate, so it is safe between `fork` and `exec`.
pub fn unless_missing(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
