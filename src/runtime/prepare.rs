//! Finds out whether a revision can run, before it gets any call.

use std::{collections::HashSet, fs, sync::Arc, time::Duration};

use super::{Runtime, command, dirs, worker::Worker};
use crate::skill::{Diagnostic, Run, Skill};

const TURN: Duration = Duration::from_millis(300);

impl Runtime {
    /// Installs the skill's dependencies and checks that its code loads. Any error keeps the revision from serving.
    pub async fn prepare(&self, skill: &Arc<Skill>) -> Vec<Diagnostic> {
        let mut diagnostics = self.launcher.sandbox.check(skill);
        let checked = match &skill.run {
            Run::Http(request) => return self.http.prepare(skill, request),
            Run::Builtin | Run::Pipeline(_) | Run::Draft => Ok(()),
            Run::Python(_) | Run::Node(_) => self.check_import(skill).await,
            Run::Command(words) => {
                diagnostics.extend(words.iter().filter_map(|word| command::line_endings(skill, word)));
                let launch = self.launcher.launch(skill, None).await;
                launch.and_then(|launch| command::of(&launch, skill, words)).map(drop)
            }
            Run::Instructions(_) => {
                diagnostics.extend(skill.snapshot.scripts().filter_map(|script| command::line_endings(skill, script)));
                self.launcher.environment(skill).await.map(drop)
            }
        };
        diagnostics.extend(checked.err());
        diagnostics
    }

    /// A pass is remembered on disk, with all that it depended on, so that a restart starts no process.
    async fn check_import(&self, skill: &Arc<Skill>) -> Result<(), Diagnostic> {
        let launcher = &self.launcher;
        let (environment, tools) = (launcher.environment(skill).await?, launcher.tools().await);
        let interpreter = if matches!(skill.run, Run::Python(_)) { &tools.python } else { &tools.node };
        let interpreter = &interpreter.as_ref().map_err(Clone::clone)?.identity;
        let (installed, mode) = ((&environment.venv, &environment.node_modules), launcher.config.sandbox.mode);
        let conditions = dirs::digest([&*format!("{interpreter} {installed:?} {:?} {mode:?}", launcher.dirs.runners)]);

        let passed = launcher.dirs.checks.join(&skill.revision);
        if fs::read_to_string(&passed).is_ok_and(|known| known == conditions) {
            return Ok(());
        }
        // A check that hangs gives up its turn, so that it delays only its own skill.
        let mut turn = self.checks.acquire().await.ok();
        let mut start = std::pin::pin!(Worker::start(launcher, skill, None));
        let early = tokio::time::timeout(TURN, &mut start).await;
        let started = match early {
            Ok(started) => started,
            Err(_) => {
                let _slow = self.slow_checks.try_acquire().inspect(|_| drop(turn.take()));
                start.await
            }
        };
        started.map_err(|broken| broken.diagnostic)?.end().await;
        _ = dirs::create_private(&launcher.dirs.checks).and_then(|()| fs::write(passed, conditions));
        Ok(())
    }

    /// Blocking.
    pub(super) fn forget_checks(&self, live: &HashSet<String>) {
        for entry in fs::read_dir(&self.launcher.dirs.checks).into_iter().flatten().flatten() {
            let is_live = entry.file_name().to_str().is_some_and(|revision| live.contains(revision));
            if !is_live && dirs::is_older(&entry, self.launcher.config.scan.keep_unused) {
                _ = fs::remove_file(entry.path());
            }
        }
    }
}
