//! The runtime's part of the state directory: the runners, scratch space, skills' data and passed import checks.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use super::runners::RUNNERS;
use crate::{disk::create_private_dir, hash, json::JsonText};

/// The directory that holds the scratch space of every gateway with this state directory.
const SCRATCH: &str = "scratch";
/// A process that has just been killed may still finish making a file, so a deletion is tried this many times.
const DELETION_TRIES: u32 = 5;
const DELETION_PAUSE: Duration = Duration::from_millis(50);

pub struct RuntimeDirs {
    /// The directory of the runners. It is named for their content, so that two versions of the gateway can share a
    /// state directory.
    pub runners: PathBuf,
    /// Holds one file for each revision that has passed its import check.
    pub import_checks: PathBuf,
    /// Holds each skill's `data_dir`, by skill and then by project.
    pub data: PathBuf,
    /// This gateway's own directory for temporary files. Other gateways have theirs beside it.
    scratch: PathBuf,
    /// The number that names the next directory in `scratch`.
    next_scratch: AtomicU64,
    /// `scratch`, opened and locked, which tells other gateways that it is in use. The mutex lets only one thread at a
    /// time `restore`.
    lock: Mutex<File>,
}

impl RuntimeDirs {
    pub fn create(state_dir: &Path) -> io::Result<Self> {
        let make = |name: &str| {
            let dir = state_dir.join(name);
            create_private_dir(&dir).and_then(|()| fs::canonicalize(dir))
        };
        let runners = make(&format!("runners/{}", hash::of_parts(RUNNERS.map(|(_, source)| source))))?;
        let scratch = make(SCRATCH)?.join(format!("{:08x}", fastrand::u32(..)));
        let lock = Mutex::new(create_locked(&scratch)?);
        let dirs = Self {
            runners,
            import_checks: make("checks")?,
            data: make("data")?,
            scratch,
            next_scratch: 0.into(),
            lock,
        };
        dirs.restore().map(|()| dirs)
    }

    /// Writes the runners that are missing or damaged, and makes the directories that are missing.
    pub fn restore(&self) -> io::Result<()> {
        let mut held = self.lock.lock().unwrap();
        for (name, source) in RUNNERS {
            if fs::read(self.runners.join(name)).ok().as_deref() != Some(source.as_bytes()) {
                create_private_dir(&self.runners)?;
                let mut file = tempfile::NamedTempFile::new_in(&self.runners)?;
                file.write_all(source.as_bytes())?;
                file.persist(self.runners.join(name))?;
            }
        }
        if !self.scratch.exists() {
            *held = create_locked(&self.scratch)?;
        }
        Ok(())
    }

    /// Deletes this gateway's scratch space, once it runs no more processes. This blocks.
    pub fn delete_scratch(&self) {
        force_remove(&self.scratch);
    }

    /// The `data_dir` of a skill and a project, which is made if it is missing.
    pub fn data(&self, skill: &str, project: &str) -> io::Result<PathBuf> {
        let dir = self.data_path(skill, project);
        create_private_dir(&dir).map(|()| dir)
    }

    /// The `data_dir` that only one [`personal_owner`] of the project has.
    pub fn personal_data(&self, skill: &str, project: &str, owner: &str) -> io::Result<PathBuf> {
        self.data(skill, &personal_name(project, owner))
    }

    /// Deletes the directories that these owners have, for every skill. This blocks.
    pub fn delete_personal_data(&self, project: &str, owners: &[String]) {
        let names = Vec::from_iter(owners.iter().map(|owner| safe_name(&personal_name(project, owner))));
        for skill in fs::read_dir(&self.data).into_iter().flatten().flatten() {
            names.iter().for_each(|name| force_remove(&skill.path().join(name)));
        }
    }

    fn data_path(&self, skill: &str, project: &str) -> PathBuf {
        self.data.join(safe_name(skill)).join(safe_name(project))
    }

    /// The paths here that a worker of this skill and project needs for as long as it runs.
    pub fn required_by_worker(&self, skill: &str, project: &str) -> impl Iterator<Item = PathBuf> + use<> {
        let runners = RUNNERS.map(|(name, _)| self.runners.join(name));
        runners.into_iter().chain([self.scratch.clone(), self.data_path(skill, project)])
    }

    /// Makes a temporary directory. Every process gets one, so this is also the moment to restore deleted files.
    pub fn scratch(&self) -> io::Result<Scratch> {
        self.restore()?;
        let dir = self.scratch.join(self.next_scratch.fetch_add(1, Ordering::Relaxed).to_string());
        fs::create_dir_all(&dir).map(|()| Scratch(dir))
    }
}

impl Drop for RuntimeDirs {
    fn drop(&mut self) {
        self.delete_scratch();
    }
}

/// A directory that is deleted when it is dropped.
pub struct Scratch(PathBuf);

impl Scratch {
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Makes a temporary directory in this one. Its name cannot be guessed.
    pub fn subdirectory(&self) -> io::Result<Self> {
        let dir = self.0.join(format!("{:016x}", getrandom::u64().map_err(io::Error::other)?));
        fs::create_dir(&dir).map(|()| Self(dir))
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if fs::remove_dir(&self.0).is_err() {
            let dir = std::mem::take(&mut self.0);
            match tokio::runtime::Handle::try_current() {
                Ok(tokio) => drop(tokio.spawn_blocking(move || force_remove(&dir))),
                Err(_) => force_remove(&dir),
            }
        }
    }
}

/// Deletes the scratch space of the gateways that are gone. This blocks, and needs no room on the disk.
pub fn delete_abandoned_scratch(state_dir: &Path) {
    let all = state_dir.join(SCRATCH);
    let try_lock = |dir: &Path| File::open(dir).ok().filter(|file| file.try_lock().is_ok());
    let Some(listing) = File::open(&all).ok().filter(|file| file.lock().is_ok()) else { return };
    let dirs = fs::read_dir(&all).into_iter().flatten().flatten().map(|entry| entry.path());
    let abandoned: Vec<_> = dirs.filter(|dir| try_lock(dir).is_some()).collect();
    _ = listing.unlock();
    abandoned.iter().for_each(|dir| force_remove(dir));
}

/// Makes a gateway's scratch space, and returns it opened and locked.
fn create_locked(dir: &Path) -> io::Result<File> {
    let all = dir.parent().expect("scratch space is in the state directory");
    create_private_dir(all)?;
    // This lock keeps `delete_abandoned_scratch` from finding the directory before it has a lock of its own.
    let creating = File::open(all)?;
    _ = creating.lock_shared();
    create_private_dir(dir)?;
    let file = File::open(dir)?;
    // Some network file systems cannot lock. No other gateway can take the lock there either, so none deletes `dir`.
    _ = file.try_lock();
    Ok(file)
}

/// Deletes a tree. A skill may leave directories whose mode keeps even their owner out, so those are opened up first.
fn force_remove(dir: &Path) {
    for tries in 0..DELETION_TRIES {
        if fs::remove_dir_all(dir).is_ok() || dir.symlink_metadata().is_err() {
            return;
        }
        std::thread::sleep(DELETION_PAUSE * tries);
        let mut pending = vec![dir.to_owned()];
        while let Some(dir) = pending.pop() {
            _ = fs::set_permissions(&dir, fs::Permissions::from_mode(0o700));
            let entries = fs::read_dir(dir).into_iter().flatten().flatten();
            pending.extend(entries.filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir())).map(|it| it.path()));
        }
    }
    tracing::warn!(dir = %dir.display(), "cannot delete a directory");
}

pub fn is_older(entry: &fs::DirEntry, age: Duration) -> bool {
    entry.metadata().and_then(|it| it.modified()).is_ok_and(|time| time.elapsed().is_ok_and(|since| since > age))
}

/// Stands for a caller and its end user in the name of their own `data_dir`.
pub fn personal_owner(caller: &str, user: Option<&str>) -> String {
    hash::of_parts([JsonText::of(&(caller, user)).json()])
}

fn personal_name(project: &str, owner: &str) -> String {
    format!("{project}\n{owner}")
}

/// A file name that is readable, and is distinct for distinct names even where the file system ignores case.
fn safe_name(name: &str) -> String {
    let readable: String = name.chars().take(48).map(|c| if c.is_ascii_alphanumeric() { c } else { '_' }).collect();
    format!("{readable}-{}", hash::of_parts([name]))
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn scratch_space_that_comes_back_is_not_taken_for_abandoned() {
        let state = tempfile::tempdir().unwrap();
        let dirs = RuntimeDirs::create(state.path()).unwrap();
        fs::remove_dir_all(state.path()).unwrap();
        let scratch = dirs.scratch().unwrap();
        delete_abandoned_scratch(state.path());
        assert!(scratch.path().exists());
    }

    #[test]
    fn every_name_gets_its_own_directory_one_level_down() {
        let state = tempfile::tempdir().unwrap();
        let dirs = RuntimeDirs::create(state.path()).unwrap();
        let names = ["", ".", "..", "a/b", "a:b", "a_b", "A_b", "库存", "价格", "nul\0", &"x".repeat(999)];
        let made: HashSet<_> =
            names.iter().map(|name| dirs.data(name, name).unwrap().canonicalize().unwrap()).collect();
        assert_eq!(made.len(), names.len());
        assert!(made.iter().all(|dir| dir.ancestors().nth(2) == Some(&dirs.data)));
    }
}
