//! Remembers what walks have read from files, so that each file is read again only after a change.

use std::{
    collections::HashMap,
    convert::Infallible,
    path::{Path, PathBuf},
};

use super::mount::FileStamp;

pub struct StampedCache<T> {
    /// What this walk has asked for.
    current: HashMap<PathBuf, (FileStamp, T)>,
    /// What the previous walk asked for, and this one has not yet.
    previous: HashMap<PathBuf, (FileStamp, T)>,
}

impl<T> Default for StampedCache<T> {
    fn default() -> Self {
        Self { current: HashMap::new(), previous: HashMap::new() }
    }
}

impl<T: Clone> StampedCache<T> {
    /// What `read` gives for the file. Take `stamp` before this, so that a change during the read is not missed.
    pub fn get(&mut self, path: &Path, stamp: FileStamp, read: impl FnOnce() -> T) -> T {
        let Ok(value) = self.try_get(path, stamp, || Ok::<_, Infallible>(read()));
        value
    }

    /// As `get`, and an error is not remembered.
    pub fn try_get<E>(&mut self, path: &Path, stamp: FileStamp, read: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        let known = self.current.remove_entry(path).or_else(|| self.previous.remove_entry(path));
        let (path, value) = match known {
            Some((path, (known_stamp, value))) if known_stamp == stamp => (path, value),
            _ => (path.into(), read()?),
        };
        self.current.insert(path, (stamp, value.clone()));
        Ok(value)
    }

    /// Forgets the files that the walk did not ask for.
    pub fn end_walk(&mut self) {
        self.previous = std::mem::take(&mut self.current);
    }
}
