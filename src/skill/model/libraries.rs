//! Where a skill and its libraries lie in a snapshot.

use std::path::{Path, PathBuf};

use super::Snapshot;

/// What a snapshot holds outside the skill's own directory. A *library* is a directory or a file elsewhere on the mount
/// that the skill's code uses. It is copied to the same place relative to the skill, so that paths to it keep working.
#[derive(Debug)]
pub struct SnapshotLibraries {
    /// The directory that holds both the skill and its libraries.
    pub root: PathBuf,
    /// The libraries' files, relative to the skill's directory, such as `../lib/orders.py`.
    pub files: Vec<String>,
    /// The libraries that are directories, relative to the skill's directory.
    pub dirs: Vec<String>,
    pub import_dirs: Vec<PathBuf>,
}

impl Snapshot {
    /// The directory that holds all of the snapshot, and that the skill's processes may read.
    pub fn root(&self) -> &PathBuf {
        self.libraries.as_ref().map_or(&self.dir, |libraries| &libraries.root)
    }

    /// The directories from which Python code imports, beside the one that its own file is in.
    pub fn import_dirs(&self) -> Vec<PathBuf> {
        self.libraries.as_ref().map(|libraries| libraries.import_dirs.clone()).unwrap_or_default()
    }

    /// The libraries' files, relative to `dir`.
    pub fn library_files(&self) -> &[String] {
        self.libraries.as_ref().map_or(&[], |libraries| &libraries.files)
    }

    /// Where a library's file is. `name` is relative to `dir`, and only a listed one has a path.
    pub fn library_file(&self, name: &str) -> Option<PathBuf> {
        self.library_files().iter().any(|file| file == name).then(|| self.dir.join(name))
    }

    /// The `requirements.txt` at the top of each library that has one, relative to `dir`.
    pub fn library_requirements(&self) -> impl Iterator<Item = &str> {
        let dirs = || self.libraries.iter().flat_map(|libraries| &libraries.dirs);
        let is_at_top = move |file: &&str| dirs().any(|dir| Path::new(dir).join("requirements.txt") == Path::new(file));
        self.library_files().iter().map(String::as_str).filter(is_at_top)
    }
}
