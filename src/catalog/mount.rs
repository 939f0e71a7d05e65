//! Reads directories on a mount: what is skipped, which links are followed, and how a change shows.

use std::{
    collections::HashMap,
    ffi::OsStr,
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

pub const NOT_IN_ROOTS: &str = "the skill directories have no such file or directory";

pub fn is_skipped(name: &str) -> bool {
    SKIPPED.contains(&name)
        || ["..", "._", ".#", ".nfs", ".Trash", "~$"].iter().any(|start| name.starts_with(start))
        || ["~", ".swp", ".swo", ".swx", ".pyc", "___jb_tmp___", "___jb_old___"].iter().any(|end| name.ends_with(end))
        || (name.starts_with('#') && name.ends_with('#'))
}

/// Kubernetes keeps a volume's files in a directory such as `..2024_03_13_09_00_00.1`, and links to them from the mount
/// point. The name changes with each update, and authors write their paths as if it were not there.
fn is_generation(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(b"..")
}

/// The names in a canonical path, as authors know it.
pub fn lasting_names(path: &Path) -> impl Iterator<Item = &OsStr> {
    path.iter().skip(1).filter(|name| !is_generation(name))
}

/// The directory that is so many levels above a canonical one. Returns `None` if a snapshot could not hold the way
/// there.
pub fn above(mut dir: &Path, levels: usize) -> Option<&Path> {
    for _ in 0..levels {
        if is_generation(dir.file_name()?) {
            dir = dir.parent()?;
        }
        dir = dir.parent().filter(|_| dir.file_name().and_then(OsStr::to_str).is_some_and(|name| !is_skipped(name)))?;
    }
    Some(dir)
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

    /// The stamp that a path had when this walk first saw it.
    pub fn stamp(&self, path: &Path) -> Option<FileStamp> {
        *self.stamps.get(path)?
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
    /// The files of the gateway's secrets and of its database, which are no part of a library.
    confidential: Vec<PathBuf>,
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
        let confidential = config.confidential_files().filter_map(|path| path.canonicalize().ok());
        Self { roots, private: private.collect(), confidential: confidential.collect() }
    }

    pub fn is_confidential(&self, path: &Path) -> bool {
        self.confidential.iter().any(|confidential| confidential == path)
    }

    /// The canonical path of a library and whether it is a directory, or else why `path` cannot be one.
    pub fn resolve_library(&self, path: &Path, visited: &mut VisitedPaths) -> Result<(PathBuf, bool), &'static str> {
        let found = visited.stat(path).and_then(|metadata| Ok((path.canonicalize()?, metadata)));
        match found {
            Ok((real, _)) if !self.contains(&real) || self.is_confidential(&real) => Err(NOT_IN_ROOTS),
            Ok((real, _)) if real.join("pyvenv.cfg").exists() => Err("it is a virtual environment"),
            Ok((real, metadata)) if metadata.is_dir() || metadata.is_file() => Ok((real, metadata.is_dir())),
            // The answer must not tell which paths exist outside the roots.
            _ => Err(NOT_IN_ROOTS),
        }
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
