//! The file that says where the skill and its libraries lie in a snapshot that has both.
//!
//! It is hashed, stored and restored with the other files, so a replica that never saw the mount learns the layout from
//! it. A snapshot without libraries has no such file, and its top is the skill's directory.

use std::{
    fs,
    path::{Component, Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::skill::{Snapshot, SnapshotLibraries};

/// Scans skip every name that starts with two dots, so no file from a mount can pose as this one.
pub const LAYOUT_FILE: &str = "..layout.json";

/// Every path here but `skill_dir` is relative to the skill's directory.
#[derive(Debug, Default, Clone, Hash, Serialize, Deserialize)]
pub struct Layout {
    /// The skill's directory, relative to the top of the snapshot.
    pub skill_dir: PathBuf,
    /// The one file of a single-file skill. Anything else in its directory belongs to a library.
    pub single_file: Option<String>,
    /// The libraries that are directories.
    pub library_dirs: Vec<String>,
    pub import_dirs: Vec<PathBuf>,
}

impl Layout {
    /// A path that is relative to the skill's directory, made relative to the top of the snapshot.
    pub fn place(&self, path: impl AsRef<Path>) -> PathBuf {
        normalize(&self.skill_dir.join(path))
    }

    /// A path that is relative to the top of the snapshot, made relative to the skill's directory.
    fn seen_from_skill(&self, path: &str) -> String {
        let ancestors = (0..).zip(self.skill_dir.ancestors());
        let mut below = ancestors.filter_map(|(ups, dir)| Some((ups, Path::new(path).strip_prefix(dir).ok()?)));
        below.next().map_or_else(|| path.into(), |(ups, rest)| "../".repeat(ups) + &rest.to_string_lossy())
    }
}

/// Describes the snapshot in `root`, which has the files with these `names`. This blocks.
pub fn snapshot(root: PathBuf, names: impl Iterator<Item = String>) -> Snapshot {
    // The skill's own code may read a `.env`, but a model is not offered it.
    let names = names.filter(|name| name != LAYOUT_FILE && name != ".env" && !name.ends_with("/.env"));
    let layout = fs::read(root.join(LAYOUT_FILE)).ok().and_then(|json| serde_json::from_slice::<Layout>(&json).ok());
    let Some(layout) = layout else { return Snapshot { dir: root, files: names.collect(), libraries: None } };
    let is_own = |name: &String| layout.single_file.as_ref().map_or(!name.starts_with("../"), |own| own == name);
    let (files, library_files) = names.map(|name| layout.seen_from_skill(&name)).partition(is_own);
    let absolute = |path: &Path| normalize(&root.join(layout.place(path)));
    let (dir, import_dirs) = (absolute(Path::new("")), layout.import_dirs.iter().map(|dir| absolute(dir)).collect());
    let dirs = layout.library_dirs.iter().map(|dir| layout.seen_from_skill(&layout.place(dir).to_string_lossy()));
    let libraries = SnapshotLibraries { dirs: dirs.collect(), root, files: library_files, import_dirs };
    Snapshot { dir, files, libraries: Some(libraries) }
}

/// Resolves `.` and `..` without looking at the disk. Only a relative path can keep any `..`, at its start.
pub fn normalize(path: &Path) -> PathBuf {
    let mut normal = PathBuf::new();
    for component in path.components() {
        match component {
            Component::CurDir => {}
            Component::ParentDir if normal.file_name().is_some() => _ = normal.pop(),
            other => normal.push(other),
        }
    }
    normal
}

/// How many levels a normalized path goes up before it goes down.
pub fn levels_up(path: &Path) -> usize {
    path.components().take_while(|component| *component == Component::ParentDir).count()
}
