//! The packages that a skill declares, and the files and lines that declare them. `python` and `node` fill this in.

use std::{fs::File, io::Read, os::unix::fs::MetadataExt, path::Path};

use bytesize::ByteSize;

use crate::{
    hash,
    skill::{Diagnostic, Snapshot},
};

const RULE: &str = "install-failed";

/// The folders of a skill in which its dependency files are looked for.
pub const DEPENDENCY_FOLDERS: [&str; 2] = ["", "scripts/"];

#[derive(Debug, Clone, Copy)]
pub enum Ecosystem {
    Python,
    Node,
}

/// All that one skill needs from one ecosystem.
#[derive(Clone)]
pub struct Dependencies {
    pub ecosystem: Ecosystem,
    pub packages: Vec<Package>,
    /// The name and the text of each file to write for the installer.
    pub inputs: Vec<(&'static str, String)>,
    /// The folder of the skill that paths to its own packages are relative to, if any package comes from its own files.
    pub local_folder: Option<String>,
}

/// One declared package, and where it is declared, so that a failed install can point there.
#[derive(Clone)]
pub struct Package {
    pub name: String,
    pub declared_in: Place,
}

#[derive(Clone)]
pub enum Place {
    /// A file of the skill, and the line in it.
    File(String, Option<usize>),
    /// A list that is not the skill's. The text completes "cannot install this from ...".
    List(&'static str),
}

impl Dependencies {
    pub fn new(ecosystem: Ecosystem) -> Self {
        Self { ecosystem, packages: Vec::new(), inputs: Vec::new(), local_folder: None }
    }

    /// The environment's key in the cache. It changes with the installer's inputs and with the interpreter, even one
    /// that is upgraded in place. It changes with the skill's files only if a package comes from those.
    pub fn key(&self, interpreter: &Path, snapshot: &Snapshot) -> String {
        let build = interpreter.metadata().map(|file| (file.len(), file.mtime())).ok();
        let local = self.local_folder.as_ref().map(|_| snapshot.dir.to_string_lossy());
        let content = serde_json::json!([interpreter.to_string_lossy(), build, self.inputs, local]);
        let hash = hash::short(content.to_string(), 12);
        format!("{:?}-{hash}", self.ecosystem).to_lowercase()
    }

    /// Describes a failed install, and points at the package that the installer's error names first.
    pub fn diagnose_failure(&self, error_text: &str) -> Diagnostic {
        let normalize = |text: &str| text.to_lowercase().replace(['_', '.'], "-").replace("%2f", "/");
        let normalized = normalize(error_text);
        let is_name_char = |c: char| c.is_alphanumeric() || c == '-';
        let first_mention = |package: &Package| {
            let name = normalize(&package.name);
            let mut starts = normalized.match_indices(&name).map(|(start, _)| start);
            starts.find(|&at| {
                !normalized[..at].ends_with(is_name_char) && !normalized[at + name.len()..].starts_with(is_name_char)
            })
        };
        let named = self.packages.iter().filter_map(|package| Some((first_mention(package)?, package)));
        let named = named.min_by_key(|(at, _)| *at).map(|(_, package)| package);
        let first = &self.packages[0];
        let named = named.or((self.packages.len() == 1).then_some(first));
        let what = named.map_or("the packages".into(), |package| format!("`{}`", package.name));
        let settings = match self.ecosystem {
            Ecosystem::Python => "`dependencies.python_index` or `dependencies.wheelhouse`",
            Ecosystem::Node => "`dependencies.npm_registry`",
        };
        let hint = match ["Permission denied", "EACCES"].iter().any(|refusal| error_text.contains(refusal)) {
            true => {
                "installers are confined; use a built package, or have `permissions.read` and `sandbox.paths` open \
                     the path that it needs"
                    .into()
            }
            false => format!("check the name and version, and that {settings} offers it"),
        };
        let error = |place: &str| Diagnostic::error(RULE, format!("cannot install {what} from {place}: {error_text}"));
        match &named.unwrap_or(first).declared_in {
            Place::File(file, line) => error(file).at(file, line.filter(|_| named.is_some())).hint(hint),
            Place::List(list) => error(list).hint(hint),
        }
    }
}

/// The diagnostic for a dependency file that cannot be read or understood.
pub fn unreadable(file: &str, line: Option<usize>, problem: impl std::fmt::Display) -> Diagnostic {
    let problem = crate::program::without_credentials(&problem.to_string());
    Diagnostic::error(RULE, format!("cannot read the dependencies in {file}: {problem}")).at(file, line)
}

/// Where a file of the skill, or of one of its libraries, is.
pub fn path(snapshot: &Snapshot, file: &str) -> Option<std::path::PathBuf> {
    snapshot.file(file).or_else(|| snapshot.library_file(file))
}

/// Reads a file of the skill, if there is one by this name. A file that is larger than `limit` is an error.
pub fn read(snapshot: &Snapshot, file: &str, limit: ByteSize) -> Result<Option<String>, Diagnostic> {
    let Some(path) = path(snapshot, file) else { return Ok(None) };
    if path.metadata().is_ok_and(|metadata| metadata.len() > limit.as_u64()) {
        return Err(unreadable(file, None, format!("it is larger than {limit} (the `limits.manifest` setting)")));
    }
    read_start(snapshot, file, limit).map(Some)
}

/// Reads at most the first `limit` bytes of a file of the skill.
pub fn read_start(snapshot: &Snapshot, file: &str, limit: ByteSize) -> Result<String, Diagnostic> {
    let mut bytes = Vec::new();
    let read = File::open(snapshot.dir.join(file)).and_then(|file| file.take(limit.as_u64()).read_to_end(&mut bytes));
    read.map_err(|error| unreadable(file, None, error))?;
    // A byte-order mark overrides UTF-8 here. `pip freeze > requirements.txt` writes UTF-16 in Windows PowerShell.
    Ok(encoding_rs::UTF_8.decode(&bytes).0.replace("\r\n", "\n"))
}

/// The number of the first line that holds `needle`, counting from 1.
pub fn line_of(text: &str, needle: &str) -> Option<usize> {
    text.lines().position(|line| line.contains(needle)).map(|index| index + 1)
}
