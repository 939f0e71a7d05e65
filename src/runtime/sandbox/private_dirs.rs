//! Lays out a process's own `/tmp`, `/var/tmp` and `/dev/shm` in its scratch directory. `mounts` puts them in place.
//!
//! Each of them covers the machine's directory of that name. The process may need paths in there, such as a granted
//! directory or the state directory, so those are *carried over*: they are mounted at their own paths again.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

/// The directories that every program takes to be writable, each with the name of its stand-in in a scratch directory.
const TEMPORARY_DIRS: [(&str, &str); 3] = [("/tmp", TMP_STAND_IN), ("/var/tmp", "var-tmp"), (SHARED_MEMORY, "shm")];
pub const TMP_STAND_IN: &str = "tmp";
pub const SHARED_MEMORY: &str = "/dev/shm";

/// Linux follows no more links than this in one path.
const MAX_LINKS: usize = 40;

/// A directory of the machine, and the directory that one process sees in its place.
pub struct PrivateDir {
    pub path: PathBuf,
    pub stand_in: PathBuf,
    /// The paths that are carried over, relative to `path`, each with whether it is writable. A parent comes before
    /// the paths in it.
    pub carried: Vec<(PathBuf, bool)>,
    /// The entries of `stand_in` that exist only to lead to a carried path. They must be read-only, or a write beside a
    /// granted path would seem to work and then be lost.
    pub leading_dirs: BTreeSet<PathBuf>,
}

/// The paths that a process may use.
pub struct NeededPaths<'a> {
    /// Paths with no links in them.
    pub read: &'a [PathBuf],
    pub write: &'a [PathBuf],
    /// The paths as the process knows them, which may lead through links.
    pub as_named: &'a [PathBuf],
}

/// Lists the machine's temporary directories by their real paths, each with the name of its stand-in.
pub fn on_machine() -> Vec<(PathBuf, &'static str)> {
    let mut found: Vec<(PathBuf, _)> = Vec::new();
    for (path, name) in TEMPORARY_DIRS {
        // On some systems one of them is a link to another.
        let is_new = |real: &PathBuf| real.is_dir() && !found.iter().any(|(earlier, _)| real.starts_with(earlier));
        found.extend(fs::canonicalize(path).ok().filter(is_new).map(|real| (real, name)));
    }
    found
}

impl PrivateDir {
    /// Makes the directory `stand_in`, with a place in it for each of the needed paths that are in `path`.
    pub fn create(path: PathBuf, stand_in: PathBuf, needed: &NeededPaths) -> io::Result<Self> {
        fs::create_dir(&stand_in)?;
        let mut dir = Self { carried: carried_paths(&path, needed), path, stand_in, leading_dirs: BTreeSet::new() };
        for (relative, _) in dir.carried.clone() {
            let place = dir.make_way_to(&relative)?;
            if dir.path.join(relative).is_dir() { fs::create_dir_all(place) } else { fs::write(place, "") }?;
        }
        let links: BTreeMap<_, _> = needed.as_named.iter().flat_map(|path| links_on_the_way(path)).collect();
        for (link, target) in links {
            let Ok(relative) = link.strip_prefix(&dir.path) else { continue };
            if !dir.carried.iter().any(|(carried, _)| relative.starts_with(carried)) {
                symlink(target, dir.make_way_to(relative)?)?;
            }
        }
        Ok(dir)
    }

    /// Makes the parents of a path in the stand-in, and returns that path.
    fn make_way_to(&mut self, relative: &Path) -> io::Result<PathBuf> {
        if let Some(parent) = relative.parent().filter(|parent| *parent != Path::new("")) {
            fs::create_dir_all(self.stand_in.join(parent))?;
            self.leading_dirs.extend(parent.iter().next().map(PathBuf::from));
        }
        Ok(self.stand_in.join(relative))
    }
}

/// Finds the needed paths that are in `dir`, and leaves out those that another one already gives.
fn carried_paths(dir: &Path, needed: &NeededPaths) -> Vec<(PathBuf, bool)> {
    let all = needed.read.iter().map(|path| (path, false)).chain(needed.write.iter().map(|path| (path, true)));
    let inside = all.filter(|(path, _)| path.starts_with(dir) && *path != dir && path.exists());
    let inside: BTreeMap<_, _> =
        inside.filter_map(|(path, is_writable)| Some((path.strip_prefix(dir).ok()?, is_writable))).collect();
    let is_given = |path: &Path, is_writable: bool| {
        path.ancestors().skip(1).any(|parent| inside.get(parent).is_some_and(|writable| *writable || !is_writable))
    };
    let kept = inside.iter().filter(|(path, is_writable)| !is_given(path, **is_writable));
    kept.map(|(path, is_writable)| (path.into(), *is_writable)).collect()
}

/// Lists the links that the kernel follows as it resolves `path`, each by its real path and with its target.
fn links_on_the_way(path: &Path) -> Vec<(PathBuf, PathBuf)> {
    let (mut links, mut resolved) = (Vec::new(), PathBuf::new());
    let mut pending: Vec<_> = path.iter().rev().map(PathBuf::from).collect();
    while let Some(part) = pending.pop().filter(|_| links.len() < MAX_LINKS) {
        if part == Path::new("..") {
            resolved.pop();
            continue;
        }
        resolved.push(part);
        if let Ok(target) = fs::read_link(&resolved) {
            pending.extend(target.iter().rev().map(PathBuf::from));
            links.push((resolved.clone(), target));
            resolved.pop();
        }
    }
    links
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stand_in_has_a_place_for_each_needed_path_and_for_nothing_else() {
        let root = tempfile::tempdir().unwrap();
        let at = |name: &str| root.path().canonicalize().unwrap().join(name);
        for dir in ["tmp/app/v2/out", "tmp/app/other", "tmp/all/part", "elsewhere"] {
            fs::create_dir_all(at(dir)).unwrap();
        }
        fs::write(at("tmp/ca.pem"), "text").unwrap();
        symlink("../app/v2", at("tmp/app/current")).unwrap();
        symlink(at("tmp/app/current"), at("link")).unwrap();
        let needed = NeededPaths {
            read: &["tmp/app/v2", "tmp/ca.pem", "tmp/all/part", "tmp/gone", "elsewhere"].map(at),
            write: &["tmp/app/v2/out", "tmp/all"].map(at),
            as_named: &[at("link/out")],
        };
        let dir = PrivateDir::create(at("tmp"), at("own"), &needed).unwrap();
        let carried = [("all", true), ("app/v2", false), ("app/v2/out", true), ("ca.pem", false)];
        assert_eq!(dir.carried, carried.map(|(path, is_writable)| (path.into(), is_writable)));
        assert_eq!(dir.leading_dirs, ["app".into()].into());
        assert!(at("own/app/current/out").is_dir() && !at("own/app/other").exists());
        assert_eq!(fs::read(at("own/ca.pem")).unwrap(), b"");
    }
}
