//! The executors of the skills that run outside the gateway's own code, and what they need in order to start processes.
//!
//! [`Runtime::executor`] chooses a skill's executor. The kinds are in `worker`, `command`, `http`, `mcp`, `openapi`,
//! `prompt` and `instructions`.
//! Each makes one attempt at a time: retries, keys and records belong to the call path.

mod backoff;
mod capture;
mod command;
mod context;
mod definitions;
mod described_secrets;
mod dirs;
pub mod environment;
mod erasure;
mod files;
pub mod http;
pub mod instructions;
mod interpreter;
mod launch;
mod lines;
pub mod mcp;
mod not_started;
mod one_shot;
mod openapi;
mod operator_values;
mod output;
pub mod peer;
mod process;
mod prompt;
mod runners;
mod sandbox;
mod script;
mod worker;

use std::{
    collections::HashSet,
    path::Path,
    sync::{Arc, Weak},
    time::Duration,
};

use arc_swap::ArcSwapOption;
use command::CommandExecutor;
pub use definitions::DefinitionSource;
use futures_util::future::join_all;
use http::HttpExecutor;
use instructions::InstructionsExecutor;
use launch::Launcher;
use mcp::McpExecutor;
pub use mcp::{KEY_FIELD as MCP_KEY_FIELD, SessionTools, ToolsHoldFor};
use openapi::OpenApiExecutor;
pub use operator_values::OperatorValues;
use prompt::PromptExecutor;
pub use sandbox::{Confinement, PATH_NOT_GRANTED};
use script::Scripts;
pub use script::{
    KeptContent, KeptFile, Leftovers, Listing, Script, ScriptFile, StoredAs, bundled_name, script_name, unwritable,
};
use worker::{WorkerExecutor, pool::Pools};

use crate::{
    executor::{Attempt, Executor, Outcome},
    settings::LiveSettings,
    skill::{Diagnostic, Run, Skill, collection::DescribedFunction},
    task::{blocking, cleanup_interval},
};

pub struct Runtime {
    workers: WorkerExecutor,
    commands: CommandExecutor,
    http: HttpExecutor,
    prompts: PromptExecutor,
    mcp: McpExecutor,
    openapi: OpenApiExecutor,
    instructions: InstructionsExecutor,
    scripts: Scripts,
    launcher: Arc<Launcher>,
    /// Workers, commands and scripts share the pools, because `workers.max` bounds their processes together.
    pools: Arc<Pools>,
    /// The revisions given to the latest `retain`, and their workers' ids. Before the first one, nothing is known to be unused.
    live_revisions: ArcSwapOption<HashSet<String>>,
}

impl Runtime {
    /// `client` is the gateway's one HTTP client. It follows no redirects.
    pub fn start(settings: LiveSettings, client: reqwest::Client) -> anyhow::Result<Arc<Self>> {
        let (config, launcher) = (settings.config(), Arc::new(Launcher::new(settings)?));
        let pools = Pools::start(launcher.clone());
        let runtime = Arc::new(Self {
            workers: WorkerExecutor::new(launcher.clone(), pools.clone()),
            commands: CommandExecutor::new(launcher.clone(), pools.clone()),
            mcp: McpExecutor::start(launcher.clone(), client.clone()),
            openapi: OpenApiExecutor::new(client.clone(), &config.limits),
            http: HttpExecutor::new(client, &config.limits),
            prompts: PromptExecutor,
            instructions: InstructionsExecutor::new(launcher.clone()),
            scripts: Scripts::new(launcher.clone(), pools.clone()),
            launcher,
            pools,
            live_revisions: ArcSwapOption::empty(),
        });
        tokio::spawn(delete_unused_files(Arc::downgrade(&runtime), config.scan.keep_unused));
        Ok(runtime)
    }

    /// The executor of a skill. Pipelines and built-in tools have theirs in the layers above, and a skill with no code
    /// never runs.
    pub fn executor(&self, skill: &Skill) -> Option<&dyn Executor> {
        match skill.run {
            Run::Python(_) | Run::Node(_) => Some(&self.workers),
            Run::Command(_) => Some(&self.commands),
            Run::Http(_) => Some(&self.http),
            Run::Prompt(_) => Some(&self.prompts),
            Run::Mcp(_) => Some(&self.mcp),
            Run::OpenApi(_) => Some(&self.openapi),
            Run::Instructions(_) => Some(&self.instructions),
            Run::Pipeline(_) | Run::NoCode | Run::Builtin => None,
        }
    }

    /// The pattern names every field, so that a new executor which is left out here does not compile.
    fn all_executors(&self) -> [&dyn Executor; 7] {
        let Self {
            workers,
            commands,
            http,
            prompts,
            mcp,
            openapi,
            instructions,
            scripts: _,
            launcher: _,
            pools: _,
            live_revisions: _,
        } = self;
        [workers, commands, http, prompts, mcp, openapi, instructions]
    }

    /// Installs a revision's dependencies and checks that it can run. Any error keeps the revision from serving.
    pub async fn prepare(&self, skill: &Arc<Skill>) -> Vec<Diagnostic> {
        match self.executor(skill) {
            Some(executor) => executor.prepare(skill).await,
            // There is nothing to install, but the manifest may still declare paths that nobody has granted.
            None => self.launcher.sandbox.check(skill),
        }
    }

    /// Warns of each path that the skill declares and that no project is granted at present.
    pub fn check_paths(&self, skill: &Skill) -> Vec<Diagnostic> {
        self.launcher.sandbox.check(skill)
    }

    /// Imports a collection's module as its `stand_in`, and describes its public functions and the `named` ones.
    pub async fn describe(
        &self,
        stand_in: &Arc<Skill>,
        named: &[String],
    ) -> Result<Vec<DescribedFunction>, Vec<Diagnostic>> {
        let described = self.workers.import_checks.describe(stand_in, named).await;
        described.map_err(|errors| [errors, self.launcher.sandbox.check(stand_in)].concat())
    }

    /// What gives the definitions of an MCP server or an OpenAPI service, as their collection's `stand_in`.
    pub fn definitions(&self, stand_in: &Arc<Skill>) -> DefinitionSource {
        DefinitionSource::new(stand_in.clone(), &self.mcp.connector)
    }

    /// Installs a collection's dependencies, which only a local MCP server has among the remote sources.
    pub async fn install(&self, stand_in: &Skill) -> Result<(), Diagnostic> {
        self.launcher.environment(stand_in).await.map(drop)
    }

    /// Installs the packages of an instruction skill's scripts, which `prepare` does not wait for. It gives only
    /// warnings, and tries again what has failed before.
    pub async fn install_for_scripts(&self, skill: &Arc<Skill>) -> Vec<Diagnostic> {
        let has_scripts = matches!(skill.run, Run::Instructions(_)) && skill.snapshot.scripts().next().is_some();
        if has_scripts { self.scripts.installs.install_all(skill).await } else { Vec::new() }
    }

    /// Names the revisions that serve or are being prepared. The others lose their idle workers at once, and their
    /// environments after `scan.keep_unused`. A call that already holds one of the others can still run it.
    ///
    /// A revision that `is_stopped` keeps its environment, so that it can serve again at once, but no idle process.
    pub fn retain(&self, skills: &[Arc<Skill>], is_stopped: impl Fn(&Skill) -> bool) {
        let ids = |skill: &Arc<Skill>| [&skill.revision, skill.workers_id()].map(String::from);
        let live: HashSet<_> = skills.iter().flat_map(ids).collect();
        let running: HashSet<_> = skills.iter().filter(|skill| !is_stopped(skill)).flat_map(ids).collect();
        self.all_executors().iter().for_each(|executor| executor.retain(&running));
        self.scripts.retain(&live);
        self.pools.retain(|skill| running.contains(skill.workers_id()));
        self.launcher.retain(|revision| live.contains(revision));
        self.live_revisions.store(Some(Arc::new(live)));
    }

    /// Runs a script that an instruction skill bundles. Whatever its exit code, the data is
    /// `{exit_code, stdout, stderr}`. Dropping the future kills the script's process group.
    pub async fn run_script(
        &self,
        skill: &Arc<Skill>,
        script: Script<'_>,
        attempt: Attempt<'_>,
    ) -> (Outcome, Option<Leftovers>) {
        self.scripts.run(skill, script, attempt).await
    }

    /// Whether bundled scripts may run. They need the sandbox, unless `sandbox.unconfined_scripts` is set.
    pub fn runs_scripts(&self) -> bool {
        self.confinement().enabled || self.launcher.config.sandbox.unconfined_scripts
    }

    pub fn confinement(&self) -> &Confinement {
        &self.launcher.sandbox.confinement
    }

    /// Stops every executor, and deletes what their processes have left in their temporary directories.
    pub async fn stop(&self) {
        join_all(self.all_executors().map(Executor::stop)).await;
        self.scripts.retain(&HashSet::new());
        let launcher = self.launcher.clone();
        blocking(move || launcher.dirs.delete_scratch()).await;
    }
}

/// Deletes the temporary files and unfinished installs of gateways that are gone. This blocks. A start does it before
/// it writes anything, because those files may be what has filled the disk.
pub fn delete_abandoned_files(state_dir: &Path) {
    dirs::delete_abandoned_scratch(state_dir);
    environment::delete_unfinished(state_dir);
}

/// Periodically deletes the environments and import checks that no revision uses, and the temporary files of
/// gateways that are gone. It ends when the runtime has been dropped.
async fn delete_unused_files(runtime: Weak<Runtime>, keep_unused: Duration) {
    loop {
        tokio::time::sleep(cleanup_interval(keep_unused)).await;
        let Some(runtime) = runtime.upgrade() else { return };
        let Some(live) = runtime.live_revisions.load_full() else { continue };
        runtime.launcher.toolchain().await.environments.remove_unused().await;
        let delete = move || {
            runtime.workers.import_checks.delete_unused(&live);
            delete_abandoned_files(&runtime.launcher.config.state_dir);
        };
        blocking(delete).await;
    }
}
