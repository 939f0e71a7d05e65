//! Finds the paths in a local server's settings. The server will run in a snapshot of its skill, and in the sandbox.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{self, Component, Path, PathBuf},
};

use super::draft::Draft;

const HOW_TO_GRANT: &str = "The server is sandboxed, so add its directory to `permissions` and to `sandbox.paths`.";

/// The argument with any path in it made absolute. `dir` is where the client starts the server, or else empty.
pub fn resolve(word: &str, dir: &Path) -> String {
    let (flag, value) = split_flag(word);
    let in_dir = |rest: &str| path::absolute(dir.join(".").join(rest.trim_start_matches('/'))).ok();
    let resolved = match Path::new(value).components().next() {
        _ if let Some(rest) = value.strip_prefix("~/") => std::env::home_dir().map(|home| home.join(rest)),
        _ if let Some(rest) = value.strip_prefix("${workspaceFolder}") => in_dir(rest),
        Some(Component::CurDir | Component::ParentDir) => in_dir(value),
        // A plain word such as `test` may be a directory's name by chance.
        Some(Component::Normal(_)) if value.contains(['/', '.']) && dir.join(value).exists() => in_dir(value),
        _ => None,
    };
    let tidy = |path: PathBuf| path.canonicalize().unwrap_or(path);
    resolved.map_or(word.into(), |path| format!("{flag}{}", tidy(path).display()))
}

/// Declares the data that an argument names. A file that is not there yet would take a grant of its whole directory,
/// which is for a person to give.
pub fn declare(word: &str, draft: &mut Draft) {
    let path = Path::new(split_flag(word).1);
    if path.is_absolute() && path.parent().is_some() && is_data(path) {
        draft.paths.push(path.into());
    } else if is_still_to_be_made(path) {
        draft.notes.push(format!("{} does not exist yet. {HOW_TO_GRANT}", path.display()));
    }
}

/// A variable as often names a directory of programs or a certificate, so its path is not declared unasked.
pub fn note_on_variable(name: &str, value: &str) -> Option<String> {
    let path = Path::new(value);
    let names_data = path.is_absolute() && is_data(path) || is_still_to_be_made(path);
    (names_data && name != "PATH").then(|| format!("`{name}` names {value}. {HOW_TO_GRANT}"))
}

/// Splits `--root=DIR` after its `=`.
fn split_flag(word: &str) -> (&str, &str) {
    word.split_at(word.find('=').map_or(0, |at| at + 1))
}

/// A program that is named as an argument, such as a browser, is not something to write to.
fn is_data(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|it| it.is_dir() || it.is_file() && it.mode() & 0o111 == 0)
}

/// A word such as `/mcp` is more likely the path of a URL.
fn is_still_to_be_made(path: &Path) -> bool {
    path.is_absolute() && !path.exists() && path.parent().is_some_and(|dir| dir.is_dir() && dir != Path::new("/"))
}
