//! Systems other than Linux, where only resource limits apply.

use std::{io, path::PathBuf};

pub struct Kernel;
pub struct Rules;

impl Kernel {
    pub fn probe() -> Self {
        Self
    }

    pub fn confines_files(&self) -> bool {
        false
    }

    pub fn gaps(&self) -> Vec<String> {
        vec![
            "files, signals and the network are confined only on Linux".into(),
            "until there is a key, a skill's process is served as an admin, as only Linux can trace a connection"
                .into(),
        ]
    }

    pub fn rules(&self, _: &[PathBuf], _: &[PathBuf], _: bool, _: bool) -> io::Result<Rules> {
        Ok(Rules)
    }
}

impl Rules {
    pub fn apply(&self) -> io::Result<()> {
        Ok(())
    }
}
