//! Adds up what a worker has in its temporary directory.

use std::{os::unix::fs::MetadataExt, path::Path};

use walkdir::WalkDir;

use crate::disk::FreeSpace;

/// The unit in which `stat` counts a file's blocks.
const BLOCK_BYTES: u64 = 512;

pub struct TemporaryFiles {
    /// The room that the files take on the disk, which for a small file is more than its length.
    pub bytes: u64,
    /// Directories count as files.
    pub files: u64,
    /// What the disk has left, for this worker and everything else.
    pub free: FreeSpace,
}

impl TemporaryFiles {
    /// Stops after `max_files`. Links are not followed, so a skill cannot make this walk another directory.
    pub fn measure(dir: &Path, max_files: u64) -> Self {
        let mut found = Self { bytes: 0, files: 0, free: FreeSpace::at(dir) };
        let entries = WalkDir::new(dir).follow_root_links(false).min_depth(1).into_iter().flatten();
        for entry in entries.take(max_files as usize) {
            found.bytes += entry.metadata().map_or(0, |file| file.blocks() * BLOCK_BYTES);
            found.files += 1;
        }
        found
    }
}
