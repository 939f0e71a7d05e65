//! Lists the files of one source and of its libraries, within the size limits and without reading any of them.

use std::{
    collections::HashSet,
    fs::File,
    hash::{DefaultHasher, Hash, Hasher},
    io::{self, Read},
    path::{Path, PathBuf},
    time::Duration,
};

use super::{
    layout::{LAYOUT_FILE, Layout},
    mount::{FileStamp, Mount, VisitedPaths},
};
use crate::{config::Limits, skill::Diagnostic};

const MAX_WARNINGS: usize = 10;

pub struct ListedFile {
    /// The path relative to the top of the snapshot, which is the source's directory unless it has libraries.
    pub name: String,
    pub path: PathBuf,
    pub size: u64,
    /// The content of a file that the gateway adds, and that so has no `path`.
    pub generated: Option<String>,
}

impl ListedFile {
    /// Reads no more than the size that was listed.
    pub fn open(&self) -> io::Result<Box<dyn Read + '_>> {
        Ok(match &self.generated {
            Some(content) => Box::new(content.as_bytes()),
            None => Box::new(File::open(&self.path)?.take(self.size)),
        })
    }
}

/// A directory or a file outside a source that its snapshot holds too.
#[derive(Debug)]
pub struct Library {
    /// The path relative to the source's directory.
    pub place: PathBuf,
    /// The canonical path.
    pub path: PathBuf,
    pub is_dir: bool,
}

/// What a walk found out about a source's libraries.
#[derive(Debug, Default)]
pub struct Libraries {
    pub found: Vec<Library>,
    pub layout: Layout,
    /// Whether the manifest names them. Otherwise they were found in the code.
    pub are_declared: bool,
    pub diagnostics: Vec<Diagnostic>,
}

impl Libraries {
    pub fn add(&mut self, library: Library) {
        if library.is_dir {
            self.layout.library_dirs.push(library.place.to_string_lossy().into());
        }
        self.found.push(library);
    }

    /// Whether a listing with these is that of the source alone.
    pub fn is_empty(&self) -> bool {
        self.found.is_empty() && self.diagnostics.is_empty()
    }
}

pub struct FileListing {
    /// The files, sorted by name.
    pub files: Vec<ListedFile>,
    /// A warning for each file that was left out, and an error if the listing is incomplete.
    pub diagnostics: Vec<Diagnostic>,
    /// A hash of the files' metadata, which differs whenever a file may have changed.
    pub fingerprint: u64,
    /// The time since any of the files last changed.
    pub age: Duration,
}

struct Lister<'a> {
    mount: &'a Mount,
    limits: &'a Limits,
    visited: &'a mut VisitedPaths,
    listing: FileListing,
    hasher: DefaultHasher,
    /// The directories that are being read, outermost first. A link to one of them would be a loop.
    stack: Vec<PathBuf>,
    directories: usize,
    bytes: u64,
    /// This is set while the libraries are listed.
    in_libraries: Option<LibraryListing<'a>>,
}

struct LibraryListing<'a> {
    libraries: &'a Libraries,
    /// Where in the snapshot the files so far lie. Libraries may overlap each other, and the source.
    taken: HashSet<PathBuf>,
}

impl FileListing {
    /// Lists the directory at `path`. For a source that is a single file, `path` is that file and `file_name` is set.
    pub fn of(
        path: &Path,
        file_name: Option<&str>,
        mount: &Mount,
        limits: &Limits,
        visited: &mut VisitedPaths,
    ) -> Self {
        Self::with_libraries(path, file_name, &Libraries::default(), mount, limits, visited)
    }

    /// Lists a source as `of` does, and then its libraries, which count towards the same limits.
    pub fn with_libraries(
        path: &Path,
        file_name: Option<&str>,
        libraries: &Libraries,
        mount: &Mount,
        limits: &Limits,
        visited: &mut VisitedPaths,
    ) -> Self {
        let listing = Self { files: Vec::new(), diagnostics: Vec::new(), fingerprint: 0, age: Duration::MAX };
        let hasher = DefaultHasher::new();
        let mut lister = Lister {
            mount,
            limits,
            visited,
            listing,
            hasher,
            stack: Vec::new(),
            directories: 0,
            bytes: 0,
            in_libraries: None,
        };
        let result = match file_name {
            Some(name) => lister.file(name.into(), path.into()),
            None => lister.directory("", path),
        };
        let result = result.and_then(|()| lister.libraries(libraries));
        let Lister { mut listing, mut hasher, .. } = lister;
        listing.diagnostics.extend(result.err().into_iter().chain(libraries.diagnostics.iter().cloned()));
        listing.diagnostics.iter().for_each(|diagnostic| (&diagnostic.file, &diagnostic.message).hash(&mut hasher));
        listing.fingerprint = hasher.finish();
        listing.files.sort_by(|a, b| a.name.cmp(&b.name));
        listing
    }

    /// Why the listing is incomplete, if it is.
    pub fn error(&self) -> Option<&Diagnostic> {
        self.diagnostics.iter().find(|diagnostic| diagnostic.is_error())
    }
}

impl<'a> Lister<'a> {
    /// Adds the libraries' files and the file with the layout, and names every file from the top of the snapshot.
    fn libraries(&mut self, libraries: &'a Libraries) -> Result<(), Diagnostic> {
        let Libraries { found, layout, .. } = libraries;
        if found.is_empty() {
            return Ok(());
        }
        let taken = self.listing.files.iter().map(|file| layout.place(&file.name)).collect();
        self.in_libraries = Some(LibraryListing { libraries, taken });
        for Library { place, path, is_dir } in found {
            let name = place.to_string_lossy();
            match is_dir {
                true => self.directory(format!("{name}/").trim_start_matches('/'), path)?,
                false => self.file(name.into(), path.clone())?,
            }
        }
        for file in &mut self.listing.files {
            file.name = layout.place(&file.name).to_string_lossy().into();
        }
        layout.hash(&mut self.hasher);
        let json = serde_json::to_string(layout).map_err(|error| unreadable("", &error.into()))?;
        let (name, size) = (LAYOUT_FILE.into(), json.len() as u64);
        self.listing.files.push(ListedFile { name, path: PathBuf::new(), size, generated: Some(json) });
        Ok(())
    }

    fn directory(&mut self, prefix: &str, path: &Path) -> Result<(), Diagnostic> {
        // Links between directories can multiply them without adding a file.
        self.directories += 1;
        self.check_count(self.directories.saturating_sub(1))?;
        if self.stack.len() == self.limits.nesting {
            let message =
                format!("directories nest more than {} deep (the `limits.nesting` setting)", self.stack.len());
            return Err(Diagnostic::error("too-large", message).at(prefix, None).hint("flatten them"));
        }
        let directory = self.mount.read(path, self.visited).map_err(|error| unreadable(prefix, &error))?;
        for (name, reason) in directory.left_out {
            // A manifest that is left out could hold the guards for the one beside it, so this is an error.
            if prefix.is_empty() && crate::skill::manifest::is_manifest_name(&name) {
                let diagnostic = Diagnostic::error("unreadable", format!("the manifest cannot be used: {reason}"));
                return Err(diagnostic.at(name, None).hint("put the file itself in its place"));
            }
            self.leave_out(format!("{prefix}{name}"), reason);
        }
        self.stack.push(path.into());
        for child in directory.children {
            let name = format!("{prefix}{}", child.name);
            if !child.is_dir {
                self.file(name, child.path)?;
            } else if self.stack.iter().any(|outer| outer.starts_with(&child.path)) {
                self.leave_out(name, "it is a link to a directory around it");
            } else {
                self.directory(&format!("{name}/"), &child.path)?;
            }
        }
        self.stack.pop();
        Ok(())
    }

    fn file(&mut self, name: String, path: PathBuf) -> Result<(), Diagnostic> {
        if let Some(LibraryListing { libraries, taken }) = &mut self.in_libraries {
            // Code that was not declared has not asked for the credentials that lie beside it.
            let is_withheld = self.mount.is_confidential(&path) || !libraries.are_declared && name.contains("/.env");
            if is_withheld || !taken.insert(libraries.layout.place(&name)) {
                return Ok(());
            }
        }
        self.check_count(self.listing.files.len() + 1)?;
        let stamp = FileStamp::of(&self.visited.stat(&path).map_err(|error| unreadable(&name, &error))?);
        self.bytes = self.bytes.saturating_add(stamp.size);
        if self.bytes > self.limits.skill_size.as_u64() {
            let message =
                format!("the skill is larger than {} (the `limits.skill_size` setting)", self.limits.skill_size);
            let hint = "keep large data outside the skill, and name it under `permissions.read`";
            return Err(Diagnostic::error("too-large", message).at(name, None).hint(hint));
        }
        (&name, stamp).hash(&mut self.hasher);
        self.listing.age = self.listing.age.min(stamp.age());
        self.listing.files.push(ListedFile { name, path, size: stamp.size, generated: None });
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
        if self.listing.diagnostics.len() < MAX_WARNINGS {
            let diagnostic = Diagnostic::warning("left-out", format!("this is not part of the skill: {reason}"));
            self.listing
                .diagnostics
                .push(diagnostic.at(name, None).hint("if the skill needs it, put a copy in its place"));
        }
    }
}

pub fn unreadable(name: &str, error: &io::Error) -> Diagnostic {
    Diagnostic::error("unreadable", format!("cannot read it: {error}"))
        .at(if name.is_empty() { "." } else { name }, None)
        .hint("let the gateway's user read it")
        .transient()
}
