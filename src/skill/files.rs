//! The names of a manifest's files and of those that it names, and reading them within `limits.manifest`.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use super::{Diagnostic, Snapshot};
use crate::{
    config::Limits,
    text::{clip, did_you_mean},
    yaml,
};

/// Whether a file of this name makes its directory a skill.
pub fn is_manifest_name(file: &str) -> bool {
    ["skill.md", "skill.yaml", "skill.yml"].iter().any(|name| file.eq_ignore_ascii_case(name))
}

pub fn is_yaml_name(file: &str) -> bool {
    let extension = Path::new(file).extension().unwrap_or_default();
    extension.eq_ignore_ascii_case("yaml") || extension.eq_ignore_ascii_case("yml")
}

/// Reads one byte past the limit, so that the caller can tell that the file is too large.
pub fn read_limited(path: &Path, limits: &Limits) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(limits.manifest.as_u64().saturating_add(1)).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Reads a text file within `limits.manifest`, and so blocks. `file` is its name in a diagnostic.
pub fn read_text(path: &Path, file: &str, limits: &Limits) -> Result<String, Diagnostic> {
    let bytes = read_limited(path, limits).map_err(|error| {
        Diagnostic::error("unreadable", format!("cannot read it: {error}")).at(file, None).transient()
    })?;
    if bytes.len() as u64 > limits.manifest.as_u64() {
        let message = format!("the file is larger than {} (the `limits.manifest` setting)", limits.manifest);
        return Err(Diagnostic::error("too-large", message).at(file, None).hint("move long text to other files"));
    }
    yaml::decode(bytes).map_err(|error| {
        Diagnostic::error("encoding", error.message).at(file, error.line).hint("choose UTF-8 in the editor")
    })
}

/// The name under which the snapshot lists a file.
pub fn bundled(snapshot: &Snapshot, file: &str) -> Result<String, Diagnostic> {
    let file = file.replace('\\', "/");
    let file = file.strip_prefix("./").unwrap_or(&file);
    if snapshot.file(file).is_some() {
        return Ok(file.into());
    }
    let hint = did_you_mean(file, snapshot.files.iter().map(String::as_str))
        .unwrap_or("a skill's files are in its own directory, beside `skill.yaml`; paths start there".into());
    Err(Diagnostic::error("missing-entry-point", format!("the skill has no file `{}`", clip(file, 200))).hint(hint))
}
