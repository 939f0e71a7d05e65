//! Runs one attempt at a skill. Retries, keys and records belong to the call path.

mod attempt;
mod environment;
mod http;

use std::sync::Arc;

pub use attempt::*;
use serde::Serialize;
use utoipa::ToSchema;

use crate::{
    config::Config,
    skill::{Diagnostic, Skill},
};

pub struct Runtime {}

/// What the sandbox enforces on this kernel.
#[derive(Debug, Clone, Serialize, ToSchema)]
pub struct Confinement {
    pub enabled: bool,
    /// What is not enforced, and why.
    pub gaps: Vec<String>,
}

impl Runtime {
    /// `client` is the gateway's one HTTP client. It follows no redirects.
    pub async fn start(config: Arc<Config>, client: reqwest::Client) -> anyhow::Result<Arc<Self>> {
        todo!()
    }

    /// Installs the skill's dependencies and checks that its code loads. Any error keeps the revision from serving.
    /// A success is remembered on disk, so that a restart starts no process. Safe to call for many skills at once.
    pub async fn prepare(&self, skill: &Arc<Skill>) -> Vec<Diagnostic> {
        todo!()
    }

    /// Tells which revisions serve or are being prepared. Others lose their idle workers now, and their environments
    /// after `scan.keep_unused`. A call that already holds one can still run it.
    pub fn retain(&self, skills: &[Arc<Skill>]) {}

    /// How many calls of this skill may run at once when it states no `concurrency`.
    pub fn default_concurrency(&self, skill: &Skill) -> usize {
        todo!()
    }

    /// Dropping the future kills the skill's process group.
    pub async fn run(&self, skill: &Arc<Skill>, attempt: Attempt<'_>) -> Ran {
        todo!()
    }

    /// On any exit code the data is `{exit_code, stdout, stderr}`. Dropping the future kills the process group.
    pub async fn run_script(
        &self,
        skill: &Arc<Skill>,
        script: Script,
        context: Context<'_>,
        timeout: std::time::Duration,
    ) -> Ran {
        todo!()
    }

    pub fn runs_scripts(&self) -> bool {
        todo!()
    }

    pub fn confinement(&self) -> &Confinement {
        todo!()
    }

    /// Ends every worker.
    pub async fn stop(&self) {}
}
