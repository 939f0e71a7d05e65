//! Copies of sources under the state directory, each named for the hash of its content. None changes once it is made.

use std::{
    collections::HashMap,
    fs::{self, OpenOptions},
    io::{self, Read, Seek, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock, Weak},
    time::{Duration, SystemTime},
};

use sha2::{Digest, Sha256};
use tempfile::TempDir;
use walkdir::WalkDir;

use super::{
    layout::{self, LAYOUT_FILE},
    listing::{ListedFile, unreadable},
    mount::is_skipped,
};
use crate::{
    disk::create_private_dir,
    hash,
    skill::{Diagnostic, Snapshot},
};

const STAGING: &str = "staging-";

/// How much of each snapshot to look for on disk.
#[derive(Clone, Copy)]
pub enum DamageCheck {
    FirstFile,
    AllFiles,
}

pub struct Snapshots {
    dir: PathBuf,
    /// The snapshots that are in use in this process, by digest.
    held: Mutex<HashMap<String, Weak<Snapshot>>>,
    /// This is read-locked while a snapshot is on its way into `held`, to keep the collector off it.
    opening: RwLock<()>,
}

/// The hash of the files' names and bytes. Modes are left out, because mounts and checkouts disagree on them.
pub fn digest(files: &[ListedFile]) -> Result<String, Diagnostic> {
    let mut hasher = Sha256::new();
    for file in files {
        hasher.update(format!("{}\0{}\0", file.name, file.size));
        let hashed = file.open().and_then(|opened| hash::update(&mut hasher, opened));
        hashed.map_err(|error| unreadable(&file.name, &error))?;
    }
    Ok(hex::encode(&hasher.finalize()[..16]))
}

impl Snapshots {
    pub fn new(state_dir: &Path) -> io::Result<Self> {
        let snapshots = Self { dir: state_dir.join("snapshots"), held: Mutex::default(), opening: RwLock::default() };
        snapshots.create_dir()?;
        Ok(snapshots)
    }

    /// The snapshot, if it is on disk and whole.
    pub fn open(&self, digest: &str) -> Option<Arc<Snapshot>> {
        let _opening = self.opening.read();
        let dir = self.dir.join(digest);
        touch(&dir).ok()?;
        let held = self.held().get(digest).and_then(Weak::upgrade);
        let held = held.filter(|snapshot| has_files(snapshot, DamageCheck::AllFiles));
        // Copies are not synced to disk, so one from before a power cut may be damaged.
        held.or_else(|| Some(self.hold(digest, verified(&dir, digest)?)))
    }

    /// Copies files from the mount. Fails if they no longer have this digest.
    pub fn copy(&self, digest: &str, files: &[ListedFile]) -> io::Result<Arc<Snapshot>> {
        let staging = self.staging()?;
        for file in files {
            write(staging.path(), &file.name, file.open()?)?;
        }
        self.commit(digest, &staging)
    }

    /// Makes a snapshot from an archive that `pack` wrote. Fails if its files do not have this digest.
    pub fn unpack(&self, digest: &str, mut archive: fs::File) -> io::Result<Arc<Snapshot>> {
        let staging = self.staging()?;
        archive.rewind()?;
        tar::Archive::new(archive).unpack(staging.path().join("skill"))?;
        self.commit(digest, &staging)
    }

    /// Writes a tar archive with the same bytes on every replica, so that several can store its parts at once.
    pub fn pack(&self, snapshot: &Snapshot, digest: &str) -> io::Result<fs::File> {
        let files = verified(snapshot.root(), digest).ok_or_else(|| io::Error::other("the snapshot is damaged"))?;
        let mut archive = tar::Builder::new(io::BufWriter::new(self.temporary_file()?));
        archive.mode(tar::HeaderMode::Deterministic);
        archive.sparse(false);
        files.iter().try_for_each(|file| archive.append_path_with_name(&file.path, &file.name))?;
        let mut archive = archive.into_inner()?.into_inner()?;
        archive.rewind()?;
        Ok(archive)
    }

    /// Creates a file with no name, on the state directory's disk.
    pub fn temporary_file(&self) -> io::Result<fs::File> {
        self.create_dir()?;
        tempfile::tempfile_in(&self.dir)
    }

    /// The digests of the snapshots in use from which a file has been deleted.
    pub fn damaged(&self, check: DamageCheck) -> Vec<String> {
        let held: Vec<_> =
            self.held().iter().filter_map(|(digest, it)| Some((digest.clone(), it.upgrade()?))).collect();
        held.into_iter().filter(|(_, snapshot)| !has_files(snapshot, check)).map(|(digest, _)| digest).collect()
    }

    /// Deletes what nothing has held for `keep_unused`. Use is marked on disk, so that processes can share a directory.
    pub fn collect(&self, keep_unused: Duration) -> io::Result<()> {
        self.held().retain(|_, snapshot| snapshot.strong_count() > 0);
        for entry in fs::read_dir(&self.dir)? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            let keep = if name.starts_with(STAGING) { keep_unused.max(Duration::from_hours(1)) } else { keep_unused };
            let Ok(collecting) = self.opening.try_write() else { continue };
            if self.held().contains_key(&name) {
                _ = touch(&entry.path());
            } else if entry.metadata()?.modified()?.elapsed().is_ok_and(|unused| unused >= keep) {
                // The snapshot is moved aside without making a directory for it, which a full disk would refuse.
                let unused = self.dir.join(format!("{STAGING}{:016x}", fastrand::u64(..)));
                fs::rename(entry.path(), &unused)?;
                drop(collecting);
                _ = fs::remove_dir_all(unused);
            }
        }
        Ok(())
    }

    /// Verifies a staged copy, and moves it into place.
    fn commit(&self, digest: &str, staging: &TempDir) -> io::Result<Arc<Snapshot>> {
        let (copy, dir) = (staging.path().join("skill"), self.dir.join(digest));
        let files = verified(&copy, digest).ok_or_else(|| io::Error::other("the copy differs from the original"))?;
        let _opening = self.opening.read();
        // The rename fails if an identical copy got there first, or if a damaged one is in the way.
        if fs::rename(&copy, &dir).is_err() && verified(&dir, digest).is_none() {
            _ = fs::rename(&dir, staging.path().join("damaged"));
            fs::rename(&copy, &dir)?;
        }
        Ok(self.hold(digest, files))
    }

    fn hold(&self, digest: &str, files: Vec<ListedFile>) -> Arc<Snapshot> {
        let mut held = self.held();
        held.get(digest).and_then(Weak::upgrade).unwrap_or_else(|| {
            let snapshot = Arc::new(layout::snapshot(self.dir.join(digest), files.into_iter().map(|file| file.name)));
            held.insert(digest.into(), Arc::downgrade(&snapshot));
            snapshot
        })
    }

    fn held(&self) -> MutexGuard<'_, HashMap<String, Weak<Snapshot>>> {
        self.held.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn staging(&self) -> io::Result<TempDir> {
        self.create_dir()?;
        tempfile::Builder::new().prefix(STAGING).tempdir_in(&self.dir)
    }

    fn create_dir(&self) -> io::Result<()> {
        create_private_dir(&self.dir)
    }
}

/// Writes one file of a copy. Most published scripts have lost their execute bit, so the content decides the mode.
fn write(staging: &Path, name: &str, mut content: impl Read) -> io::Result<()> {
    let mut head = Vec::new();
    content.by_ref().take(4).read_to_end(&mut head)?;
    let programs: [&[u8]; 4] = [b"#!", b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe"];
    let is_program = programs.iter().any(|magic| head.starts_with(magic)) || name.ends_with(".sh");
    let path = staging.join("skill").join(name);
    fs::create_dir_all(path.parent().unwrap_or(staging))?;
    let mut copy =
        OpenOptions::new().write(true).create_new(true).mode(if is_program { 0o755 } else { 0o644 }).open(path)?;
    copy.write_all(&head)?;
    io::copy(&mut content, &mut copy).map(drop)
}

/// A directory's files, if they have this digest.
fn verified(dir: &Path, expected: &str) -> Option<Vec<ListedFile>> {
    let is_kept = |entry: &walkdir::DirEntry| {
        let is_layout = entry.depth() == 1 && entry.file_name() == LAYOUT_FILE;
        entry.depth() == 0 || is_layout || !is_skipped(&entry.file_name().to_string_lossy())
    };
    let mut files = Vec::new();
    for entry in WalkDir::new(dir).into_iter().filter_entry(is_kept) {
        let entry = entry.ok()?;
        if entry.file_type().is_file() {
            let name = entry.path().strip_prefix(dir).ok()?.to_str()?.into();
            files.push(ListedFile {
                name,
                size: entry.metadata().ok()?.len(),
                path: entry.into_path(),
                generated: None,
            });
        } else if !entry.file_type().is_dir() {
            return None;
        }
    }
    files.sort_by(|a, b| a.name.cmp(&b.name));
    (digest(&files).ok()? == expected).then_some(files)
}

fn has_files(snapshot: &Snapshot, check: DamageCheck) -> bool {
    let exists = |file: &String| snapshot.dir.join(file).exists();
    match check {
        DamageCheck::FirstFile => snapshot.files.first().is_none_or(exists),
        DamageCheck::AllFiles => snapshot.files.iter().chain(snapshot.library_files()).all(exists),
    }
}

fn touch(dir: &Path) -> io::Result<()> {
    fs::File::open(dir)?.set_modified(SystemTime::now())
}
