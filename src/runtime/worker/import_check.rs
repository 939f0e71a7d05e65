//! Finds out whether a new revision's code imports, by starting a worker for it before it gets any call.

use std::{collections::HashSet, fs, sync::Arc, time::Duration};

use tokio::sync::Semaphore;

use super::handle::{StartError, Worker};
use crate::{
    runtime::{dirs, launch::Launcher},
    skill::{Diagnostic, Run, Skill},
};

/// A check that takes longer than this stops counting against the limit on checks that run at once.
const SLOW_AFTER: Duration = Duration::from_millis(300);

pub struct ImportChecks {
    launcher: Arc<Launcher>,
    /// Limits the checks that run at once to about the number of cores.
    running: Semaphore,
    /// Limits the checks that have passed `SLOW_AFTER` and left `running`.
    slow: Semaphore,
}

impl ImportChecks {
    pub fn new(launcher: Arc<Launcher>) -> Self {
        let running = Semaphore::new(std::thread::available_parallelism().map_or(1, usize::from) + 1);
        Self { running, slow: Semaphore::new(launcher.config.workers.max), launcher }
    }

    /// A pass is remembered on disk with a digest of all that it depended on, so that a restart starts no process.
    pub async fn check(&self, skill: &Arc<Skill>) -> Result<(), Diagnostic> {
        let launcher = &self.launcher;
        let (environment, toolchain) = (launcher.environment(skill).await?, launcher.toolchain().await);
        let interpreter = if matches!(skill.run, Run::Python(_)) { &toolchain.python } else { &toolchain.node };
        let interpreter = &interpreter.as_ref().map_err(Clone::clone)?.identity;
        let (installed, mode) = ((&environment.venv, &environment.node_modules), launcher.config.sandbox.mode);
        let conditions = dirs::digest([&*format!("{interpreter} {installed:?} {:?} {mode:?}", launcher.dirs.runners)]);

        let pass_file = launcher.dirs.import_checks.join(&skill.revision);
        if fs::read_to_string(&pass_file).is_ok_and(|recorded| recorded == conditions) {
            return Ok(());
        }
        // A slow check trades its permit for one of `slow`, so that an import that hangs delays only its own skill.
        let mut running = self.running.acquire().await.ok();
        let mut start = std::pin::pin!(Worker::start(launcher, skill, None));
        let in_time = tokio::time::timeout(SLOW_AFTER, &mut start).await;
        let started = match in_time {
            Ok(started) => started,
            Err(_) => {
                let _slow = self.slow.try_acquire().inspect(|_| drop(running.take()));
                start.await
            }
        };
        let diagnose = |error: StartError| match error.is_disk_full {
            true => error.diagnostic.hint("the disk of `state_dir` is full; free some room").transient(),
            false => error.diagnostic,
        };
        started.map_err(diagnose)?.end().await;
        _ = dirs::create_private(&launcher.dirs.import_checks).and_then(|()| fs::write(pass_file, conditions));
        Ok(())
    }

    /// Deletes the passes that are older than `scan.keep_unused`, except those of live revisions. This blocks.
    pub fn delete_unused(&self, live: &HashSet<String>) {
        for entry in fs::read_dir(&self.launcher.dirs.import_checks).into_iter().flatten().flatten() {
            let is_live = entry.file_name().to_str().is_some_and(|revision| live.contains(revision));
            if !is_live && dirs::is_older(&entry, self.launcher.config.scan.keep_unused) {
                _ = fs::remove_file(entry.path());
            }
        }
    }
}
