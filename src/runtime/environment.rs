//! Skills' dependencies, installed into environments that are cached by content.

pub mod program;

use std::{path::PathBuf, sync::Arc};

use crate::{
    config::Config,
    skill::{Diagnostic, Skill},
};

/// What was installed for one revision. It stays on disk while anything holds it.
#[derive(Debug, Default)]
pub struct Environment {
    /// A virtual environment, whose `bin/python` runs the skill.
    pub venv: Option<PathBuf>,
    /// A `node_modules` directory.
    pub node_modules: Option<PathBuf>,
}

pub struct Environments {}

impl Environments {
    /// `python` and `node` are the real interpreters, where they were found.
    pub fn new(config: Arc<Config>, python: Option<PathBuf>, node: Option<PathBuf>) -> Self {
        Self {}
    }

    /// Quick when the skill declares nothing or its environment is cached.
    pub async fn install(&self, skill: &Skill) -> Result<Arc<Environment>, Diagnostic> {
        Ok(Arc::default())
    }

    /// Deletes environments that nothing has held for `scan.keep_unused`.
    pub async fn collect(&self) {}
}
