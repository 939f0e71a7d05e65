//! Sets up a script's working directory, and remembers what was put there so that the script's changes can be found.
//!
//! The skill's files are copied, because a script may write over them, and a link would pass that on to the snapshot.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    fs::{self, Metadata},
    io::{self, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, symlink},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use sha2::{Digest, Sha256};
use walkdir::WalkDir;

use super::{EarlierRun, KeptFile, Listing};
use crate::{
    envelope::{Code, Failure},
    executor::File,
    runtime::dirs::Scratch,
    skill::Skill,
    task::blocking,
    text,
};

/// A copy of a skill with more files or more bytes than these is kept for the next run.
const SMALL_SKILL_FILES: usize = 100;
const SMALL_SKILL_BYTES: u64 = 1024 * 1024;
/// The most copies that are kept, of all skills together.
const MAX_SPARE_DIRS: usize = 16;
/// New files are dated back by this much, so that a write shows even within one tick of the file system's clock.
const BACKDATING: Duration = Duration::from_secs(2);

pub struct WorkDir {
    pub path: PathBuf,
    pub skill: Arc<Skill>,
    /// The files that were put there, by name.
    pub placed: HashMap<String, PlacedFile>,
    _scratch: Scratch,
}

pub struct PlacedFile {
    pub stamp: Stamp,
    pub origin: FileOrigin,
}

pub enum FileOrigin {
    Bundled,
    Given(Vec<u8>),
    Earlier { file: KeptFile, sha256: [u8; 32] },
}

/// What `stat` says of a file. No program can set `changed`, so a file with the same stamp has not been touched.
#[derive(Clone, Copy, PartialEq)]
pub struct Stamp {
    inode: u64,
    pub size: u64,
    pub is_executable: bool,
    pub modified: SystemTime,
    changed: (i64, i64),
}

impl Stamp {
    pub fn of(file: &Metadata) -> Self {
        Self {
            inode: file.ino(),
            size: file.len(),
            is_executable: file.mode() & 0o100 != 0,
            modified: file.modified().unwrap_or(SystemTime::UNIX_EPOCH),
            changed: (file.ctime(), file.ctime_nsec()),
        }
    }
}

/// Puts the skill's files, those of the earlier run and the caller's in `spare`, or else in `empty`. Where two have the
/// same name, the later in that order wins.
pub async fn fill(
    spare: Option<WorkDir>,
    empty: WorkDir,
    given: Vec<File>,
    earlier: Option<&dyn EarlierRun>,
) -> Result<WorkDir, Failure> {
    let nothing = Listing::default();
    let listing = earlier.map_or(&nothing, EarlierRun::listing);
    let given_names: HashSet<_> = given.iter().map(|file| file.name.clone()).collect();
    let wanted = wanted_bundled_files(&empty.skill, &given_names, listing);
    let copy = move || {
        let reused = spare.and_then(|mut dir| dir.keep_only(|name| wanted.contains(name)).ok().map(|()| dir));
        let mut dir = reused.unwrap_or(empty);
        dir.copy_bundled(wanted).map_err(|error| {
            let message = format!("The skill cannot start: its files cannot be copied: {}.", error.kind());
            Failure::new(Code::SkillUnavailable, message)
        })?;
        Ok::<_, Failure>(dir)
    };
    let mut dir = blocking(copy).await?;

    if let Some(earlier) = earlier {
        for file in listing.files.iter().filter(|file| !given_names.contains(&file.name)) {
            let ((content, _memory), file) = (earlier.read(file).await?, file.clone());
            dir = blocking(move || dir.add_earlier(file, &content).map(|()| dir)).await?;
        }
    }
    let (empty_dirs, mut links) = (listing.empty_dirs.clone(), listing.links.clone());
    links.retain(|(name, _)| !given_names.contains(name));
    blocking(move || {
        given.into_iter().try_for_each(|file| dir.add_given(file))?;
        for name in empty_dirs.iter().filter(|name| !given_names.contains(*name)) {
            fs::create_dir_all(dir.path.join(name)).map_err(|error| unwritable(name, &error))?;
        }
        // The gateway is not confined, so the links come last: it must write nothing through one.
        for (name, target) in &links {
            let linked = dir.create_parent(name).and_then(|path| symlink(target, path));
            linked.map_err(|error| unwritable(name, &error))?;
        }
        Ok(dir)
    })
    .await
}

/// The skill's files, except those that an earlier run of it deleted and those that are in the way of other files.
fn wanted_bundled_files(skill: &Skill, given: &HashSet<String>, earlier: &Listing) -> HashSet<String> {
    let files: HashSet<_> = given.iter().map(String::as_str).chain(earlier.file_names()).collect();
    let empty_dirs = earlier.empty_dirs.iter().map(String::as_str);
    let dirs = files.iter().copied().chain(empty_dirs.clone()).flat_map(ancestors).chain(empty_dirs);
    let deleted = earlier.deleted.iter().map(String::as_str).filter(|_| earlier.skill == skill.name);
    let taken: HashSet<_> = dirs.chain(deleted).chain(files.iter().copied()).collect();
    let is_free = |name: &&String| !taken.contains(name.as_str()) && !ancestors(name).any(|dir| files.contains(dir));
    skill.snapshot.files.iter().filter(is_free).cloned().collect()
}

/// The directories that lead to a file, such as `a` and `a/b` for `a/b/c`.
pub fn ancestors(name: &str) -> impl Iterator<Item = &str> {
    name.match_indices('/').map(|(end, _)| &name[..end])
}

fn unwritable(name: &str, error: &io::Error) -> Failure {
    use io::ErrorKind::{QuotaExceeded, StorageFull};
    let is_full = matches!(error.kind(), StorageFull | QuotaExceeded);
    let message = format!("The file `{}` cannot be written: {}.", text::clip(name, 100), error.kind());
    Failure::new(if is_full { Code::SkillUnavailable } else { Code::InvalidArguments }, message)
}

impl WorkDir {
    /// Makes an empty working directory in `scratch`.
    pub fn create(scratch: Scratch, skill: &Arc<Skill>) -> io::Result<Self> {
        let path = mirror_surroundings(skill.snapshot.root(), &skill.snapshot.dir, scratch.path())?;
        Ok(Self { path, skill: skill.clone(), placed: HashMap::new(), _scratch: scratch })
    }

    fn copy_bundled(&mut self, names: HashSet<String>) -> io::Result<()> {
        let modified = SystemTime::now() - BACKDATING;
        for name in names {
            if !self.placed.contains_key(&name) {
                let mut original = fs::File::open(self.skill.snapshot.dir.join(&name))?;
                let is_executable = Stamp::of(&original.metadata()?).is_executable;
                let stamp =
                    self.write(&name, is_executable, modified, |copy| io::copy(&mut original, copy).map(drop))?;
                self.placed.insert(name, PlacedFile { stamp, origin: FileOrigin::Bundled });
            }
        }
        Ok(())
    }

    fn add_earlier(&mut self, file: KeptFile, content: &[u8]) -> Result<(), Failure> {
        let modified = SystemTime::UNIX_EPOCH + Duration::from_micros(file.modified);
        let written = self.write(&file.name, file.is_executable, modified, |copy| copy.write_all(content));
        let stamp = written.map_err(|error| unwritable(&file.name, &error))?;
        let (name, sha256) = (file.name.clone(), Sha256::digest(content).into());
        self.placed.insert(name, PlacedFile { stamp, origin: FileOrigin::Earlier { file, sha256 } });
        Ok(())
    }

    /// A given file is not dated back, since it must look newer than the files of the run before. Its content is at
    /// hand, so it is compared in full after the run.
    fn add_given(&mut self, File { name, content }: File) -> Result<(), Failure> {
        let written = self.write(&name, false, SystemTime::now(), |copy| copy.write_all(&content));
        let stamp = written.map_err(|error| unwritable(&name, &error))?;
        self.placed.insert(name, PlacedFile { stamp, origin: FileOrigin::Given(content) });
        Ok(())
    }

    fn write(
        &self,
        name: &str,
        is_executable: bool,
        modified: SystemTime,
        fill: impl FnOnce(&mut fs::File) -> io::Result<()>,
    ) -> io::Result<Stamp> {
        let (path, mode) = (self.create_parent(name)?, if is_executable { 0o755 } else { 0o644 });
        let mut file = fs::File::options().write(true).create(true).truncate(true).mode(mode).open(path)?;
        fill(&mut file)?;
        file.set_modified(modified)?;
        Ok(Stamp::of(&file.metadata()?))
    }

    /// Returns the full path of `name`, after making the directories that lead to it.
    fn create_parent(&self, name: &str) -> io::Result<PathBuf> {
        let path = self.path.join(name);
        path.parent().map_or(Ok(()), fs::create_dir_all).map(|()| path)
    }

    /// Deletes everything but the untouched copies of the skill's files that are wanted. After an error, the directory
    /// may still hold a caller's files and must not be used again.
    fn keep_only(&mut self, is_wanted: impl Fn(&str) -> bool) -> io::Result<()> {
        let mut kept = HashMap::new();
        for entry in WalkDir::new(&self.path).follow_root_links(false).contents_first(true) {
            let entry = entry?;
            let name = entry.path().strip_prefix(&self.path).ok().and_then(Path::to_str).unwrap_or_default();
            if entry.file_type().is_dir() {
                match entry.depth() == 0 || fs::read_dir(entry.path())?.next().is_some() {
                    true => fs::set_permissions(entry.path(), fs::Permissions::from_mode(0o755))?,
                    false => fs::remove_dir(entry.path())?,
                }
                continue;
            }
            let stamp = Stamp::of(&entry.metadata()?);
            let is_untouched = |file: &PlacedFile| matches!(file.origin, FileOrigin::Bundled) && file.stamp == stamp;
            match self.placed.remove_entry(name).filter(|(_, file)| is_untouched(file) && is_wanted(name)) {
                Some((name, file)) => _ = kept.insert(name, file),
                None => fs::remove_file(entry.path())?,
            }
        }
        self.placed = kept;
        Ok(())
    }
}

/// Makes the place in `scratch` that `dir` has in `root`, with links to all that is beside it, so that a path such as
/// `../_common` leads to the same files from both. Returns that place.
fn mirror_surroundings(root: &Path, dir: &Path, scratch: &Path) -> io::Result<PathBuf> {
    let (mut original, mut mirror) = (root.to_owned(), scratch.to_owned());
    for part in dir.strip_prefix(root).into_iter().flatten() {
        for entry in fs::read_dir(&original)? {
            let entry = entry?;
            if entry.file_name() != part {
                symlink(entry.path(), mirror.join(entry.file_name()))?;
            }
        }
        original.push(part);
        mirror.push(part);
        fs::create_dir(&mirror)?;
    }
    Ok(mirror)
}

/// Copies of large skills that a run has finished with. The next run copies only the files that the last one touched.
///
/// A copy serves one project, as the skill's `data_dir` does, because a script could leave marks on its directories.
#[derive(Default)]
pub struct SpareDirs(Mutex<VecDeque<(String, WorkDir)>>);

impl SpareDirs {
    pub fn take(&self, skill: &Skill, project: &str) -> Option<WorkDir> {
        let mut spares = self.0.lock().unwrap();
        let index = spares.iter().position(|(owner, dir)| owner == project && dir.skill.revision == skill.revision)?;
        spares.remove(index).map(|(_, dir)| dir)
    }

    /// Clears a run's files out of its directory and keeps that, or else deletes it. This blocks.
    pub fn offer(&self, mut dir: WorkDir, project: String) {
        let bundled = dir.placed.values().filter(|file| matches!(file.origin, FileOrigin::Bundled));
        let is_large = bundled.clone().count() > SMALL_SKILL_FILES
            || bundled.map(|file| file.stamp.size).sum::<u64>() > SMALL_SKILL_BYTES;
        if is_large && dir.keep_only(|_| true).is_ok() {
            let mut spares = self.0.lock().unwrap();
            spares.push_front((project, dir));
            spares.truncate(MAX_SPARE_DIRS);
        }
    }

    pub fn retain(&self, live_revisions: &HashSet<String>) {
        self.0.lock().unwrap().retain(|(_, dir)| live_revisions.contains(&dir.skill.revision));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_beside_a_skill_is_beside_its_working_directory() {
        let (root, scratch) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        ["team/report", "team/_common"].iter().for_each(|dir| fs::create_dir_all(root.path().join(dir)).unwrap());
        fs::write(root.path().join("team/_common/lib.sh"), "shared").unwrap();
        let dir = mirror_surroundings(root.path(), &root.path().join("team/report"), scratch.path()).unwrap();
        assert_eq!(fs::read_to_string(dir.join("../_common/lib.sh")).unwrap(), "shared");
        assert!(dir.canonicalize().unwrap().starts_with(scratch.path().canonicalize().unwrap()));
    }
}
