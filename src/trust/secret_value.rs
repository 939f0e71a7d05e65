//! A secret's value that the operator keeps in an environment variable or a file.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use arc_swap::ArcSwapOption;

/// A secret's file is read again after this long. That costs about as much as asking whether a small file has changed,
/// and cannot miss a change.
const REREAD_AFTER: Duration = Duration::from_millis(250);
const MAX_FILE_BYTES: u64 = 1 << 20;

pub enum SecretValue {
    /// An environment variable, which is read once at start. `value` is `None` if it is unset or empty.
    Variable { name: String, value: Option<String> },
    /// A file, which may change while the gateway runs. `cached` has the time and the result of the last good read.
    File { path: PathBuf, cached: ArcSwapOption<(Instant, String)> },
}

impl SecretValue {
    /// Returns `None` unless exactly one of the two is given.
    pub fn new(variable: Option<&String>, file: Option<&PathBuf>) -> Option<Self> {
        match (variable, file) {
            (Some(name), None) => {
                let value = std::env::var(name).ok().and_then(|text| trim_value(&text));
                Some(Self::Variable { name: name.clone(), value })
            }
            (None, Some(path)) => Some(Self::File { path: path.clone(), cached: ArcSwapOption::empty() }),
            _ => None,
        }
    }

    pub fn read(&self) -> anyhow::Result<String> {
        match self {
            Self::Variable { name, value } => {
                value.clone().with_context(|| format!("the gateway's variable {name} is not set, or is empty"))
            }
            Self::File { path, cached } => {
                if let Some((_, value)) =
                    cached.load().as_deref().filter(|(read_at, _)| read_at.elapsed() < REREAD_AFTER)
                {
                    return Ok(value.clone());
                }
                let value = read_secret_file(path).with_context(|| format!("cannot use {}", path.display()))?;
                cached.store(Some(Arc::new((Instant::now(), value.clone()))));
                Ok(value)
            }
        }
    }
}

fn read_secret_file(path: &Path) -> anyhow::Result<String> {
    let metadata = fs::metadata(path)?;
    ensure!(metadata.is_file(), "it is not a regular file");
    ensure!(metadata.len() <= MAX_FILE_BYTES, "it is larger than 1 MiB");
    trim_value(&fs::read_to_string(path)?).context("it is empty")
}

/// Drops the byte order mark and the line breaks that editors and `echo` add. Returns `None` if nothing is left.
fn trim_value(text: &str) -> Option<String> {
    let value = text.trim_start_matches('\u{FEFF}').trim_end_matches(['\r', '\n']);
    (!value.is_empty()).then(|| value.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_gives_the_same_value_however_it_was_saved() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for saved in ["pass word", "pass word\n", "\u{FEFF}pass word\r\n"] {
            fs::write(&file, saved).unwrap();
            assert_eq!(read_secret_file(file.path()).unwrap(), "pass word");
        }
        fs::write(&file, "\n").unwrap();
        assert_eq!(read_secret_file(file.path()).unwrap_err().to_string(), "it is empty");
    }
}
