//! The copy of a revision's files, and what their names say about them.

use std::path::{Path, PathBuf};

/// The immutable copy of a revision's files. It stays on disk while anything holds it.
#[derive(Debug, Default)]
pub struct Snapshot {
    /// The skill's own directory.
    pub dir: PathBuf,
    /// Every file of the skill's own, relative to `dir`, sorted.
    pub files: Vec<String>,
    pub libraries: Option<SnapshotLibraries>,
}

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
    /// Where a bundled file is. Only a listed name has a path, so no name leads outside the skill.
    pub fn file(&self, name: &str) -> Option<PathBuf> {
        let name = name.strip_prefix("./").unwrap_or(name);
        self.files.iter().any(|file| file == name).then(|| self.dir.join(name))
    }

    /// The bundled files that `skillgate_run_script` can run.
    pub fn scripts(&self) -> impl Iterator<Item = &str> {
        self.files.iter().map(String::as_str).filter(|file| Language::of(file).is_some())
    }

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

/// The language of a bundled script, as its extension tells it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Language {
    Python,
    Shell,
    Node,
}

impl Language {
    pub fn of(file: &str) -> Option<Self> {
        match Path::new(file).extension()?.to_str()? {
            "py" => Some(Self::Python),
            "sh" | "bash" => Some(Self::Shell),
            "js" | "mjs" | "cjs" => Some(Self::Node),
            _ => Self::is_typescript(file).then_some(Self::Node),
        }
    }

    /// A file of declarations has no code to run.
    pub fn is_typescript(file: &str) -> bool {
        [".ts", ".mts", ".cts"]
            .iter()
            .filter_map(|extension| file.strip_suffix(extension))
            .any(|it| !it.ends_with(".d"))
    }
}

/// Whether a file of this name holds eval cases.
pub fn is_cases_name(file: &str) -> bool {
    ["evals.yaml", "evals.yml"].iter().any(|name| file.eq_ignore_ascii_case(name))
}
