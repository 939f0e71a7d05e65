//! Starts a prepared process in the sandbox, with the paths that it needs.

use std::{env, io, path::PathBuf};

use tokio::process::Command;

use super::{Launch, variables::CERTIFICATE_VARIABLES};
use crate::runtime::{
    environment::Environment,
    process::{Channel, FileGuards, Process},
    sandbox::AccessRequest,
};

impl Launch<'_> {
    /// Starts the process in the sandbox. Only a worker has a `channel`.
    pub fn spawn(self, command: Command, channel: Option<Channel>) -> io::Result<Process> {
        let Environment { venv, node_modules, .. } = &*self.environment;
        let certificates = CERTIFICATE_VARIABLES.iter().filter_map(env::var_os).map(PathBuf::from);
        let reach = AccessRequest {
            skill: self.skill,
            project: self.project,
            shared: self.interpreters().flat_map(|it| it.files.clone()).chain(certificates).collect(),
            read: [self.skill.snapshot.root(), &self.launcher.dirs.runners]
                .into_iter()
                .chain(venv)
                .chain(node_modules)
                .chain(&self.environment.support)
                .map(PathBuf::as_path)
                .collect(),
            write: [self.home.path(), &self.data_dir].into_iter().chain(self.work_dir.as_deref()).collect(),
        };
        let restriction = self.launcher.sandbox.restriction(&reach)?;
        let file_guards = FileGuards { _skill: self.skill.clone(), _environment: self.environment, _home: self.home };
        Process::spawn(command, channel, restriction, self.launcher.reaper.mark(), file_guards)
    }
}
