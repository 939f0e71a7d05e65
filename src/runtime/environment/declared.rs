//! What a skill asks to have installed, and where it asks for it.

use std::{fs::File, io::Read, os::unix::fs::MetadataExt, path::Path};

use bytesize::ByteSize;
use sha2::{Digest, Sha256};

use crate::skill::{Diagnostic, Snapshot};

pub const RULE: &str = "install-failed";

/// Where a skill's dependency files are looked for.
pub const FOLDERS: [&str; 2] = ["", "scripts/"];

#[derive(Debug, Clone, Copy)]
pub enum Ecosystem {
    Python,
    Node,
}

pub struct Declared {
    pub ecosystem: Ecosystem,
    pub packages: Vec<Package>,
    /// The files that the installer reads, by name.
    pub inputs: Vec<(&'static str, String)>,
    /// Set when a package comes from the skill's own files: the folder that such paths start in.
    pub local_folder: Option<String>,
}

pub struct Package {
    pub name: String,
    pub file: String,
    pub line: Option<usize>,
}

impl Declared {
    pub fn new(ecosystem: Ecosystem) -> Self {
        Self { ecosystem, packages: Vec::new(), inputs: Vec::new(), local_folder: None }
    }

    /// Names the environment. An interpreter that is upgraded in place counts as another.
    pub fn key(&self, interpreter: &Path, revision: &str) -> String {
        let build = interpreter.metadata().map(|file| (file.len(), file.mtime())).ok();
        let local = self.local_folder.as_ref().map(|_| revision);
        let content = serde_json::json!([interpreter.to_string_lossy(), build, self.inputs, local]);
        let hash = hex::encode(&Sha256::digest(content.to_string())[..12]);
        format!("{:?}-{hash}", self.ecosystem).to_lowercase()
    }

    /// Points at the package that the installer's complaint names first.
    pub fn blame(&self, complaint: &str) -> Diagnostic {
        let fold = |text: &str| text.to_lowercase().replace(['_', '.'], "-").replace("%2f", "/");
        let folded = fold(complaint);
        let continues = |c: char| c.is_alphanumeric() || c == '-';
        let mention = |package: &Package| {
            let name = fold(&package.name);
            let mut starts = folded.match_indices(&name).map(|(start, _)| start);
            starts.find(|&at| !folded[..at].ends_with(continues) && !folded[at + name.len()..].starts_with(continues))
        };
        let named = self.packages.iter().filter_map(|package| Some((mention(package)?, package)));
        let named = named.min_by_key(|(at, _)| *at).map(|(_, package)| package);
        let first = &self.packages[0];
        let (what, package, line) = match named.or((self.packages.len() == 1).then_some(first)) {
            Some(package) => (format!("`{}`", package.name), package, package.line),
            None => ("the packages".into(), first, None),
        };
        let settings = match self.ecosystem {
            Ecosystem::Python => "`dependencies.python_index` or `dependencies.wheelhouse`",
            Ecosystem::Node => "`dependencies.npm_registry`",
        };
        let hint = match ["Permission denied", "EACCES"].iter().any(|refusal| complaint.contains(refusal)) {
            true => {
                "installers are confined; use a built package, or have `permissions.read` and `sandbox.paths` open \
                     the path that it needs"
                    .into()
            }
            false => format!("check the name and version, and that {settings} offers it"),
        };
        Diagnostic::error(RULE, format!("cannot install {what} from {}: {complaint}", package.file))
            .at(&package.file, line)
            .hint(hint)
    }
}

pub fn unreadable(file: &str, line: Option<usize>, problem: impl std::fmt::Display) -> Diagnostic {
    let problem = crate::program::without_credentials(&problem.to_string());
    Diagnostic::error(RULE, format!("cannot read the dependencies in {file}: {problem}")).at(file, line)
}

/// A bundled file's text, if there is such a file.
pub fn read(snapshot: &Snapshot, file: &str, limit: ByteSize) -> Result<Option<String>, Diagnostic> {
    let Some(path) = snapshot.file(file) else { return Ok(None) };
    if path.metadata().is_ok_and(|metadata| metadata.len() > limit.as_u64()) {
        return Err(unreadable(file, None, format!("it is larger than {limit} (the `limits.manifest` setting)")));
    }
    read_start(snapshot, file, limit).map(Some)
}

pub fn read_start(snapshot: &Snapshot, file: &str, limit: ByteSize) -> Result<String, Diagnostic> {
    let mut bytes = Vec::new();
    let read = File::open(snapshot.dir.join(file)).and_then(|file| file.take(limit.as_u64()).read_to_end(&mut bytes));
    read.map_err(|error| unreadable(file, None, error))?;
    // This follows a byte-order mark, which `pip freeze > requirements.txt` writes in Windows PowerShell.
    Ok(encoding_rs::UTF_8.decode(&bytes).0.replace("\r\n", "\n"))
}

/// The first line that holds `needle`.
pub fn line_of(text: &str, needle: &str) -> Option<usize> {
    text.lines().position(|line| line.contains(needle)).map(|index| index + 1)
}
