//! Stands in for `kernel.rs` on systems other than Linux, where only resource limits apply.

use std::{io, path::PathBuf};

use super::namespaces::Isolation;

pub struct Kernel;
pub struct KernelRules;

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

    pub fn allows_unix_sockets(&self, _: bool) -> bool {
        true
    }

    pub fn rules(&self, _: &[PathBuf], _: &[PathBuf], _: &[&PathBuf], _: bool, _: bool) -> io::Result<KernelRules> {
        Ok(KernelRules)
    }
}

impl KernelRules {
    pub fn apply(&self, _: Option<&Isolation>) -> io::Result<()> {
        Ok(())
    }
}
