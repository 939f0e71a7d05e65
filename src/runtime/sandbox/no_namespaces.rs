//! Stands in for `namespaces.rs` on systems other than Linux, which have none.

use std::{io, path::Path};

use super::{paths::GrantedPaths, private_dirs::PrivateDir};

pub enum Namespaces {}
pub enum Isolation {}

impl Namespaces {
    pub fn probe() -> (Option<Self>, Option<String>) {
        (None, None)
    }

    pub fn has_own_proc(&self) -> bool {
        match *self {}
    }

    pub fn isolation(&self, _: &[PrivateDir], _: &Path, _: &GrantedPaths) -> io::Result<Isolation> {
        match *self {}
    }
}

impl Isolation {
    pub fn forks_again(&self) -> bool {
        match *self {}
    }

    pub fn enter(&self, _: Option<&io::PipeWriter>) -> io::Result<()> {
        match *self {}
    }
}
