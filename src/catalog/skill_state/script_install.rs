//! Installs the packages of an instruction skill's scripts after the skill has begun to serve, and retries a failure.

use std::{sync::Arc, time::Duration};

use crate::{
    catalog::{
        job::{Job, RetryTimer},
        stages::StageRunner,
    },
    skill::{Diagnostic, Run, Skill},
};

#[derive(Default)]
pub struct ScriptInstall {
    /// The revision that the other fields are about.
    revision: Option<String>,
    job: Option<Job<Vec<Diagnostic>>>,
    pub retry: RetryTimer,
    /// What the last attempt found. It stays in view during the next.
    pub warnings: Vec<Diagnostic>,
}

impl ScriptInstall {
    /// Starts, or takes in, the install for the revision that serves. Returns whether the warnings have changed.
    pub fn advance(&mut self, serving: Option<&Arc<Skill>>, runner: &StageRunner) -> bool {
        let serving = serving.filter(|skill| matches!(skill.run, Run::Instructions(_)));
        if self.revision.as_ref() != serving.map(|skill| &skill.revision) {
            let (revision, had_warnings) = (serving.map(|skill| skill.revision.clone()), !self.warnings.is_empty());
            let job = serving.map(|skill| runner.install_for_scripts(skill.clone()));
            *self = Self { revision, job, ..Self::default() };
            return had_warnings;
        }
        if self.job.is_none() && self.retry.take_due() {
            self.job = serving.map(|skill| runner.install_for_scripts(skill.clone()));
        }
        let Some(warnings) = Job::take_finished(&mut self.job) else { return false };
        if warnings.iter().any(|warning| warning.is_transient) {
            self.retry.fail_transiently();
        } else if !warnings.is_empty() {
            self.retry.fail(Duration::from_mins(1), Duration::from_hours(1));
        }
        std::mem::replace(&mut self.warnings, warnings) != self.warnings
    }

    /// Makes the next `advance` try again, if the last attempt found anything.
    pub fn retry_now(&mut self) {
        self.retry = RetryTimer::default();
        if !self.warnings.is_empty() {
            self.retry.fail(Duration::ZERO, Duration::ZERO);
        }
    }
}
