//! The files of one skill on the mount, found without reading any of them.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use super::mount::{Mount, Probes, Stamp};
use crate::{config::Limits, skill::Diagnostic};

const MAX_NOTES: usize = 10;

pub struct File {
    /// Relative to the skill's directory.
    pub name: String,
    pub path: PathBuf,
    pub size: u64,
}

pub struct Listing {
    /// Sorted by name.
    pub files: Vec<File>,
    /// What was left out, or an error if the listing is incomplete.
    pub notes: Vec<Diagnostic>,
    /// Differs whenever a file may have changed.
    pub fingerprint: u64,
    /// Time since any of the files last changed.
    pub age: Duration,
}

struct Lister<'a> {
    mount: &'a Mount,
    limits: &'a Limits,
    probes: &'a mut Probes,
    listing: Listing,
    hasher: DefaultHasher,
    /// The directories being read, to which a link would be a loop.
    open: Vec<PathBuf>,
    directories: usize,
    bytes: u64,
}

impl Listing {
    /// `file_name` is that of a single-file skill, whose `path` is then the file.
    pub fn of(path: &Path, file_name: Option<&str>, mount: &Mount, limits: &Limits, probes: &mut Probes) -> Self {
        let listing = Self { files: Vec::new(), notes: Vec::new(), fingerprint: 0, age: Duration::MAX };
        let hasher = DefaultHasher::new();
        let mut lister = Lister { mount, limits, probes, listing, hasher, open: Vec::new(), directories: 0, bytes: 0 };
        let result = match file_name {
            Some(name) => lister.file(name.into(), path.into()),
            None => lister.directory("", path),
        };
        let Lister { mut listing, mut hasher, .. } = lister;
        listing.notes.extend(result.err());
        listing.notes.iter().for_each(|note| (&note.file, &note.message).hash(&mut hasher));
        listing.fingerprint = hasher.finish();
        listing.files.sort_by(|a, b| a.name.cmp(&b.name));
        listing
    }
}

impl Lister<'_> {
    fn directory(&mut self, prefix: &str, path: &Path) -> Result<(), Diagnostic> {
        // Links between directories can multiply them without adding a file.
        self.directories += 1;
        self.check_count(self.directories.saturating_sub(1))?;
        if self.open.len() == self.limits.nesting {
            let message = format!("directories nest more than {} deep (the `limits.nesting` setting)", self.open.len());
            return Err(Diagnostic::error("too-large", message).at(prefix, None).hint("flatten them"));
        }
        let directory = self.mount.read(path, self.probes).map_err(|error| unreadable(prefix, &error))?;
        for (name, reason) in directory.left_out {
            // It could hold the guards for the manifest beside it.
            if prefix.is_empty() && crate::skill::manifest::is_manifest_name(&name) {
                let diagnostic = Diagnostic::error("unreadable", format!("the manifest cannot be used: {reason}"));
                return Err(diagnostic.at(name, None).hint("put the file itself in its place"));
            }
            self.leave_out(format!("{prefix}{name}"), reason);
        }
        self.open.push(path.into());
        for child in directory.children {
            let name = format!("{prefix}{}", child.name);
            if !child.is_dir {
                self.file(name, child.path)?;
            } else if self.open.iter().any(|open| open.starts_with(&child.path)) {
                self.leave_out(name, "it is a link to a directory around it");
            } else {
                self.directory(&format!("{name}/"), &child.path)?;
            }
        }
        self.open.pop();
        Ok(())
    }

    fn file(&mut self, name: String, path: PathBuf) -> Result<(), Diagnostic> {
        self.check_count(self.listing.files.len() + 1)?;
        let stamp = Stamp::of(&self.probes.stat(&path).map_err(|error| unreadable(&name, &error))?);
        self.bytes = self.bytes.saturating_add(stamp.size);
        if self.bytes > self.limits.skill_size.as_u64() {
            let message =
                format!("the skill is larger than {} (the `limits.skill_size` setting)", self.limits.skill_size);
            let hint = "keep large data outside the skill, and name it under `permissions.read`";
            return Err(Diagnostic::error("too-large", message).at(name, None).hint(hint));
        }
        (&name, stamp).hash(&mut self.hasher);
        self.listing.age = self.listing.age.min(stamp.age());
        self.listing.files.push(File { name, path, size: stamp.size });
        Ok(())
    }

    fn check_count(&self, count: usize) -> Result<(), Diagnostic> {
        let limit = self.limits.skill_files;
        if count <= limit {
            return Ok(());
        }
        let message = format!("the skill has more than {limit} files (the `limits.skill_files` setting)");
        Err(Diagnostic::error("too-large", message).hint("declare dependencies instead of bundling them"))
    }

    fn leave_out(&mut self, name: String, reason: &str) {
        if self.listing.notes.len() < MAX_NOTES {
            let diagnostic = Diagnostic::warning("left-out", format!("this is not part of the skill: {reason}"));
            self.listing.notes.push(diagnostic.at(name, None).hint("if the skill needs it, put a copy in its place"));
        }
    }
}

pub fn unreadable(name: &str, error: &io::Error) -> Diagnostic {
    Diagnostic::error("unreadable", format!("cannot read it: {error}"))
        .at(if name.is_empty() { "." } else { name }, None)
        .hint("let the gateway's user read it")
        .transient()
}
