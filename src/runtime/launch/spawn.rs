//! Starts a prepared process in the sandbox, with the paths that it needs.

use std::{
    env, fs, io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use tokio::process::Command;

use super::{Launch, variables::CERTIFICATE_VARIABLES};
use crate::runtime::{
    environment::Environment,
    process::{Channel, FileGuards, Process},
    sandbox::{AccessRequest, Restriction},
};

/// The directory in a process's scratch directory that is its `HOME` and `TMPDIR`. Its private `/tmp` is beside it.
const OWN_DIR: &str = "own";

/// The path of a Unix socket has at most 107 bytes, and Chromium adds 46 to `TMPDIR` for one of its own.
const MAX_TMPDIR_BYTES: usize = 107 - 46;
/// The name of the link in a private `/tmp` that leads to the scratch directory.
const SCRATCH_LINK: &str = ".scratch";

impl Launch<'_> {
    pub(super) fn own_dir(&self) -> PathBuf {
        self.home.path().join(OWN_DIR)
    }

    /// Starts the process in the sandbox. Only a worker has a `channel`.
    pub fn spawn(self, mut command: Command, channel: Option<Channel>) -> io::Result<Process> {
        fs::create_dir_all(self.own_dir())?;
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
            scratch: self.home.path(),
            work_dir: command.as_std().get_current_dir().unwrap_or(&self.skill.snapshot.dir),
        };
        let restriction = self.launcher.sandbox.restriction(&reach)?;
        if let Some((private_dir, stand_in)) = restriction.as_ref().and_then(Restriction::private_dir) {
            self.shorten_tmpdir(&mut command, private_dir, stand_in)?;
        }
        let file_guards = FileGuards { _skill: self.skill.clone(), _environment: self.environment, _home: self.home };
        Process::spawn(command, channel, restriction, self.launcher.reaper.mark(), file_guards)
    }

    /// Names a deep `TMPDIR` by way of a link, to leave room for the paths of sockets. `/tmp` itself would not do: it is
    /// another mount, so a file made there could not be renamed into `data_dir`.
    fn shorten_tmpdir(&self, command: &mut Command, private_dir: &Path, stand_in: &Path) -> io::Result<()> {
        if self.own_dir().as_os_str().len() > MAX_TMPDIR_BYTES {
            symlink(self.home.path(), stand_in.join(SCRATCH_LINK))?;
            command.env("TMPDIR", private_dir.join(SCRATCH_LINK).join(OWN_DIR));
        }
        Ok(())
    }
}
