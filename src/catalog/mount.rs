//! Reads directories on a mount: what is skipped, which links are followed, and how a change shows.

use std::{
    collections::HashMap,
    fs::{self, Metadata},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use crate::config::Config;

/// Names that are never part of a skill: dependencies, caches, and the files of version control, editors and servers.
#[rustfmt::skip]
const SKIPPED: [&str; 23] = [
    "$RECYCLE.BIN", ".DS_Store", ".git", ".hg", ".idea", ".ipynb_checkpoints", ".mypy_cache", ".pytest_cache",
    ".ruff_cache", ".skillgate", ".snapshot", ".svn", ".tox", ".venv", ".worktrees", ".zfs", "@eaDir",
    "Thumbs.db", "__MACOSX", "__pycache__", "desktop.ini", "lost+found", "node_modules",
];

pub fn is_skipped(name: &str) -> bool {
    SKIPPED.contains(&name)
        || ["..", "._", ".#", ".nfs", ".Trash", "~$"].iter().any(|start| name.starts_with(start))
        || ["~", ".swp", ".swo", ".swx", ".pyc", "___jb_tmp___", "___jb_old___"].iter().any(|end| name.ends_with(end))
        || (name.starts_with('#') && name.ends_with('#'))
}

/// What `stat` says of a file. No program can set `ctime`, so it shows an edit whose size and `mtime` were kept.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct FileStamp {
    inode: u64,
    pub size: u64,
    /// The `mtime` and the `ctime`, each in seconds and nanoseconds.
    modified: (i64, i64),
    changed: (i64, i64),
    /// With whole-second times, a second edit could hide behind the first. This flips once it no longer could,
    /// which makes the scan look again.
    is_racy: bool,
}

impl FileStamp {
    pub fn of(metadata: &Metadata) -> Self {
        let mut stamp = Self {
            inode: metadata.ino(),
            size: metadata.len(),
            modified: (metadata.mtime(), metadata.mtime_nsec()),
            changed: (metadata.ctime(), metadata.ctime_nsec()),
            is_racy: false,
        };
        stamp.is_racy = stamp.changed.1 == 0 && stamp.age() < Duration::from_secs(3);
        stamp
    }

    fn at(path: &Path) -> Option<Self> {
        fs::metadata(path).ok().as_ref().map(Self::of)
    }

    /// The time since the last change. It is zero if a file server's clock puts it in the future.
    pub fn age(&self) -> Duration {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let (seconds, nanos) = self.changed;
        now.saturating_sub(Duration::new(seconds.try_into().unwrap_or(0), nanos.try_into().unwrap_or(0)))
    }
}

/// Every path that a walk depended on. While none of them changes, another walk would find the same.
#[derive(Default)]
pub struct VisitedPaths {
    stamps: HashMap<PathBuf, Option<FileStamp>>,
    /// The directories that were read, outermost first.
    pub directories: Vec<PathBuf>,
}

impl VisitedPaths {
    /// Remembers the path's stamp. Call this before reading the path, so that a change during the read is not missed.
    pub fn stat(&mut self, path: &Path) -> io::Result<Metadata> {
        let metadata = fs::metadata(path);
        if !self.stamps.contains_key(path) {
            self.stamps.insert(path.into(), metadata.as_ref().ok().map(FileStamp::of));
        }
        metadata
    }

    pub fn any_changed(&self) -> bool {
        self.stamps.iter().any(|(path, stamp)| FileStamp::at(path) != *stamp)
    }
}

/// The directories that a skill's files may come from, as canonical paths.
#[derive(Debug)]
pub struct Mount {
    roots: Vec<PathBuf>,
    /// The gateway's own state and settings, which are no part of a skill even when they lie in a root.
    private: Vec<PathBuf>,
}

pub struct DirectoryEntry {
    pub name: String,
    /// The canonical path, which for a link is that of its target.
    pub path: PathBuf,
    pub is_dir: bool,
    pub is_link: bool,
}

#[derive(Default)]
pub struct Directory {
    /// The files and directories that count, sorted by name.
    pub children: Vec<DirectoryEntry>,
    /// Names that a user would expect to count, each with the reason why it does not.
    pub left_out: Vec<(String, &'static str)>,
    pub has_dangling_link: bool,
    /// Whether the directory holds nothing at all, like a mount point without its volume.
    pub is_empty: bool,
}

impl Mount {
    pub fn new(roots: Vec<PathBuf>, config: &Config) -> Self {
        let private = [&config.state_dir].into_iter().chain(&config.file).filter_map(|path| path.canonicalize().ok());
        Self { roots, private: private.collect() }
    }

    fn contains(&self, path: &Path) -> bool {
        // Git checkouts are roots inside the state directory.
        let hides = |root: &Path| self.private.iter().any(|own| path.starts_with(own) && !root.starts_with(own));
        self.roots.iter().any(|root| path.starts_with(root) && !hides(root))
    }

    /// Lists a directory. Links are followed only if they stay inside the roots.
    pub fn read(&self, dir: &Path, visited: &mut VisitedPaths) -> io::Result<Directory> {
        if !visited.stamps.contains_key(dir) {
            visited.directories.push(dir.into());
        }
        visited.stat(dir)?;
        let mut directory = Directory { is_empty: true, ..Directory::default() };
        for entry in fs::read_dir(dir)? {
            let entry = entry?;
            directory.is_empty &= entry.file_name() == "lost+found";
            let Ok(name) = entry.file_name().into_string() else {
                directory.left_out.push((entry.file_name().to_string_lossy().into(), "its name is not UTF-8"));
                continue;
            };
            if is_skipped(&name) {
                continue;
            }
            let (mut path, mut kind) = (entry.path(), entry.file_type()?);
            let is_link = kind.is_symlink();
            if is_link {
                let Ok((target, real)) = visited.stat(&path).and_then(|target| Ok((target, path.canonicalize()?)))
                else {
                    directory.has_dangling_link = true;
                    directory.left_out.push((name, "it is a link that leads nowhere"));
                    continue;
                };
                (path, kind) = (real, target.file_type());
                if !self.contains(&path) {
                    directory.left_out.push((name, "it is a link that leads outside the skill directories"));
                    continue;
                }
            }
            let is_virtualenv = kind.is_dir() && path.join("pyvenv.cfg").exists();
            if (kind.is_dir() || kind.is_file()) && !is_virtualenv && !self.private.contains(&path) {
                directory.children.push(DirectoryEntry { name, path, is_dir: kind.is_dir(), is_link });
            }
        }
        directory.children.sort_by(|a, b| a.name.cmp(&b.name));
        directory.left_out.sort();
        Ok(directory)
    }
}
