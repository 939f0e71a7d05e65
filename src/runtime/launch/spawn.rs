//! Starts a prepared process in the sandbox, with the paths that it needs.

use std::{
    env,
    ffi::OsString,
    fs, io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use tokio::process::Command;

use super::{Launch, WorkPaths, variables::CERTIFICATE_VARIABLES};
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

/// The directory that a process sees as `/tmp`.
#[derive(Clone)]
pub struct PrivateTmp {
    pub path: PathBuf,
    /// The entries that the gateway makes there, for its mounts and links.
    reserved: Vec<OsString>,
}

impl PrivateTmp {
    pub fn is_reserved(&self, entry: &str) -> bool {
        self.reserved.iter().any(|reserved| reserved == entry)
    }
}

impl Launch<'_> {
    pub(super) fn own_dir(&self) -> PathBuf {
        self.home.path().join(OWN_DIR)
    }

    /// Gives the process a working directory, and lays out its sandbox now, so that files can be put in its `/tmp`.
    pub fn work_in(&mut self, paths: WorkPaths) -> io::Result<Option<PrivateTmp>> {
        self.work = Some(paths);
        self.restriction = self.prepare_restriction(self.work_dir())?.map(Box::new);
        let Some(path) = self.restriction.as_deref().and_then(Restriction::private_tmp) else { return Ok(None) };
        let entries = fs::read_dir(path)?.map(|entry| Ok(entry?.file_name()));
        let reserved = entries.chain([Ok(SCRATCH_LINK.into())]).collect::<io::Result<_>>()?;
        Ok(Some(PrivateTmp { path: path.into(), reserved }))
    }

    /// Starts the process in the sandbox. Only a worker has a `channel`.
    pub fn spawn(mut self, mut command: Command, channel: Option<Channel>) -> io::Result<Process> {
        fs::create_dir_all(self.own_dir())?;
        let restriction = match self.restriction.take() {
            Some(prepared) => Some(*prepared),
            None => self.prepare_restriction(command.as_std().get_current_dir().unwrap_or(self.work_dir()))?,
        };
        if let Some((private_dir, stand_in)) = restriction.as_ref().and_then(Restriction::private_dir) {
            self.shorten_tmpdir(&mut command, private_dir, stand_in)?;
        }
        let file_guards = FileGuards { _skill: self.skill.clone(), _environment: self.environment, _home: self.home };
        Process::spawn(command, channel, restriction, self.launcher.reaper.mark(), file_guards)
    }

    fn prepare_restriction(&self, work_dir: &Path) -> io::Result<Option<Restriction>> {
        let Environment { venv, node_modules, .. } = &*self.environment;
        let certificates = CERTIFICATE_VARIABLES.iter().filter_map(env::var_os).map(PathBuf::from);
        let reach = AccessRequest {
            skill: self.skill,
            project: self.project,
            config: &self.config,
            shared: self.interpreters().flat_map(|it| it.files.clone()).chain(certificates).collect(),
            read: [self.skill.snapshot.root(), &self.launcher.dirs.runners]
                .into_iter()
                .chain(venv)
                .chain(node_modules)
                .chain(&self.environment.support)
                .chain(&self.input_dir)
                .chain(self.work.as_ref().map(|work| &work.surroundings))
                .map(PathBuf::as_path)
                .collect(),
            write: [self.home.path(), &self.data_dir]
                .into_iter()
                .chain(self.work.as_ref().map(|work| &*work.dir))
                .collect(),
            scratch: self.home.path(),
            work_dir,
        };
        self.launcher.sandbox.restriction(&reach)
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
