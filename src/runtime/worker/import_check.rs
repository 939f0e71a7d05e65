//! Finds out whether a new revision's code imports, by starting a worker for it before it gets any call.
//! The same worker can describe the functions of a collection.

use std::{collections::HashSet, fs, sync::Arc, time::Duration};

use serde_json::Value;
use tokio::sync::Semaphore;

use super::{
    handle::{StartError, Worker},
    start::WorkerStart,
};
use crate::{
    disk::create_private_dir,
    hash,
    runtime::{
        described_secrets::{explain_failure, remove_secrets},
        dirs,
        launch::Launcher,
    },
    skill::{Diagnostic, Run, Skill, collection::DescribedFunction},
    task::{SharedWork, cores},
    trust::{Mask, ProxyVariables},
};

/// A check that takes longer than this stops counting against the limit on checks that run at once.
const SLOW_AFTER: Duration = Duration::from_millis(300);

pub struct ImportChecks {
    launcher: Arc<Launcher>,
    /// The members of a collection that share their workers also share one check.
    checks: SharedWork<Vec<Diagnostic>>,
    /// Limits the checks that run at once to about the number of cores.
    running: Semaphore,
    /// Limits the checks that have passed `SLOW_AFTER` and left `running`.
    slow: Semaphore,
}

impl ImportChecks {
    pub fn new(launcher: Arc<Launcher>) -> Self {
        let running = Semaphore::new(cores() + 1);
        Self { running, slow: Semaphore::new(launcher.config.workers.max), launcher, checks: SharedWork::default() }
    }

    /// Returns the errors that keep the skill from being imported, if there are any.
    pub async fn check(&self, skill: &Arc<Skill>) -> Vec<Diagnostic> {
        let check = async { self.check_unless_passed(skill).await.err().unwrap_or_default() };
        self.checks.run(skill.workers_id().into(), Box::pin(check)).await
    }

    /// A pass is remembered on disk with a digest of all that it depended on, so that a restart starts no process.
    async fn check_unless_passed(&self, skill: &Arc<Skill>) -> Result<(), Vec<Diagnostic>> {
        let launcher = &self.launcher;
        let environment = launcher.environment(skill).await.map_err(|error| vec![error])?;
        let toolchain = launcher.toolchain().await;
        let interpreter = if matches!(skill.run, Run::Python(_)) { &toolchain.python } else { &toolchain.node };
        let interpreter = &interpreter.as_ref().map_err(|error| vec![error.clone()])?.identity;
        let (installed, mode) = ((&environment.venv, &environment.node_modules), launcher.config.sandbox.mode);
        let conditions =
            hash::of_parts([&*format!("{interpreter} {installed:?} {:?} {mode:?}", launcher.dirs.runners)]);

        let pass_file = launcher.dirs.import_checks.join(skill.workers_id());
        if !fs::read_to_string(&pass_file).is_ok_and(|recorded| recorded == conditions) {
            self.import(skill, None).await?;
            _ = create_private_dir(&launcher.dirs.import_checks).and_then(|()| fs::write(pass_file, conditions));
        }
        Ok(())
    }

    /// Imports a collection's module, and describes its public functions and the `named` ones.
    pub async fn describe(
        &self,
        stand_in: &Arc<Skill>,
        named: &[String],
    ) -> Result<Vec<DescribedFunction>, Vec<Diagnostic>> {
        // The install comes first, since it must not count against the limit on checks.
        self.launcher.environment(stand_in).await.map_err(|error| vec![error])?;
        let unreadable = |error| vec![Diagnostic::error("import-failed", format!("cannot describe it: {error}"))];
        serde_json::from_value(self.import(stand_in, Some(named)).await?).map_err(unreadable)
    }

    /// Starts a worker and ends it, and returns its descriptions. Every caller may read what comes of this, so the
    /// secrets that the worker had are taken out.
    async fn import(&self, skill: &Arc<Skill>, describe: Option<&[String]>) -> Result<Value, Vec<Diagnostic>> {
        let settings = self.launcher.settings.current();
        let secrets = settings.grants.secrets_for_import(skill);
        let start = WorkerStart { project: None, secrets: &secrets, config: &settings.config, describe };
        // A slow check trades its permit for one of `slow`, so that an import that hangs delays only its own skill.
        let mut running = self.running.acquire().await.ok();
        let mut start = Box::pin(Worker::start(&self.launcher, skill, start));
        let in_time = tokio::time::timeout(SLOW_AFTER, &mut start).await;
        let started = match in_time {
            Ok(started) => started,
            Err(_) => {
                let _slow = self.slow.try_acquire().inspect(|_| drop(running.take()));
                start.await
            }
        };
        let mask = settings.grants.mask(&secrets, ProxyVariables::are_used_by(skill));
        let mut worker = started.map_err(|error| self.diagnose(skill, error, &mask))?;
        worker.end().await;
        let mut functions = worker.ready.functions.take();
        functions.as_array_mut().into_iter().flatten().for_each(|function| remove_secrets(function, &mask));
        Ok(functions)
    }

    fn diagnose(&self, skill: &Skill, error: StartError, mask: &Mask) -> Vec<Diagnostic> {
        let mut diagnostic = match error.is_disk_full {
            true => error.diagnostic.hint("the disk of `state_dir` is full; free some room").transient(),
            false => error.diagnostic,
        };
        let denial = self.launcher.sandbox.explain_denial(skill, None, &diagnostic.message);
        diagnostic.hint = denial.or(diagnostic.hint);
        explain_failure(diagnostic, skill, &self.launcher.settings.current().grants, mask)
    }

    /// Deletes the passes that are older than `scan.keep_unused`, except those of the live workers' ids. This blocks.
    pub fn delete_unused(&self, live: &HashSet<String>) {
        for entry in fs::read_dir(&self.launcher.dirs.import_checks).into_iter().flatten().flatten() {
            let is_live = entry.file_name().to_str().is_some_and(|id| live.contains(id));
            if !is_live && dirs::is_older(&entry, self.launcher.config.scan.keep_unused) {
                _ = fs::remove_file(entry.path());
            }
        }
    }
}
