//! Decides what the process of a skill or of its installer may touch. `kernel` makes the system enforce it,
//! `namespaces` gives the process a `/tmp` and a `/proc` of its own, and `denial` explains what it was refused.

mod denial;
mod denial_text;
#[cfg_attr(not(target_os = "linux"), path = "no_kernel.rs")]
mod kernel;
#[cfg(target_os = "linux")]
mod mounts;
#[cfg_attr(not(target_os = "linux"), path = "no_namespaces.rs")]
mod namespaces;
mod paths;
mod private_dirs;
#[cfg(target_os = "linux")]
mod seccomp;
#[cfg(target_os = "linux")]
pub mod syscall;
#[cfg(target_os = "linux")]
mod user_namespace;

use std::{
    io,
    path::{Path, PathBuf},
};

use anyhow::ensure;
use namespaces::{Isolation, Namespaces};
use paths::GrantedPaths;
pub use paths::grants_digest;
use private_dirs::{NeededPaths, PrivateDir};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::Serialize;
use utoipa::ToSchema;

use crate::{
    config::{Config, SandboxMode},
    settings::LiveSettings,
    skill::{Diagnostic, Skill},
};

/// What the sandbox enforces on this kernel.
#[derive(Debug, Clone, Serialize, ToSchema)]
pub struct Confinement {
    /// Whether skills are kept from other files than their own.
    pub enabled: bool,
    /// What is not enforced, and why.
    pub gaps: Vec<String>,
}

/// The rule of the warning for a path that a skill declares and is not granted.
pub const PATH_NOT_GRANTED: &str = "path-not-granted";

pub struct Sandbox {
    pub settings: LiveSettings,
    kernel: kernel::Kernel,
    /// Absent if processes get no directories of their own in place of the machine's.
    namespaces: Option<Namespaces>,
    pub confinement: Confinement,
}

/// The paths that one process of a skill needs, beside the system's and those that its manifest declares.
pub struct AccessRequest<'a> {
    pub skill: &'a Skill,
    /// The project whose grants apply. It is `None` for the import check.
    pub project: Option<&'a str>,
    /// The settings that have those grants.
    pub config: &'a Config,
    /// Readable paths of the machine, such as an interpreter's. Any of the gateway's own files in them stay closed.
    pub shared: Vec<PathBuf>,
    /// Paths that the gateway made for the process to read, such as its snapshot. They are opened whole.
    pub read: Vec<&'a Path>,
    /// Paths that the gateway made for the process to write, such as its home. They are opened whole.
    pub write: Vec<&'a Path>,
    /// The process's scratch directory, which is to hold its private `/tmp`.
    pub scratch: &'a Path,
    pub work_dir: &'a Path,
}

/// The limits and rules for one process. They are prepared before the fork, because applying them must not allocate.
pub struct Restriction {
    limits: Vec<(Resource, u64)>,
    rules: kernel::KernelRules,
    isolation: Option<Isolation>,
    private_dirs: Vec<PrivateDir>,
}

impl Sandbox {
    pub fn new(settings: LiveSettings) -> anyhow::Result<Self> {
        let (config, kernel) = (settings.config(), kernel::Kernel::probe());
        let mut confinement = match config.sandbox.mode {
            SandboxMode::Off => Confinement { enabled: false, gaps: vec!["`sandbox.mode` is off".into()] },
            _ => Confinement { enabled: kernel.confines_files(), gaps: kernel.gaps() },
        };
        ensure!(
            config.sandbox.mode != SandboxMode::Required || confinement.gaps.is_empty(),
            "`sandbox.mode` is required, but {}",
            confinement.gaps.join("; ")
        );
        for gap in &confinement.gaps {
            tracing::warn!("skills are not fully confined: {gap}");
        }
        // Without namespaces a skill is denied more, and never less, so these gaps do not fail `required`.
        let (namespaces, gap) = if confinement.enabled { Namespaces::probe() } else { (None, None) };
        if let Some(gap) = gap {
            tracing::warn!("some programs cannot run in the sandbox: {gap}");
            confinement.gaps.push(gap);
        }
        Ok(Self { settings, kernel, namespaces, confinement })
    }

    /// Returns a warning for each path that the skill declares and no project is granted.
    pub fn check(&self, skill: &Skill) -> Vec<Diagnostic> {
        let ungranted = paths::declared(skill)
            .filter(|(path, write)| paths::granted(&self.settings.config(), skill, None, path, *write).is_none());
        let warn = |(path, write): (&Path, bool)| {
            let message = format!("`{}` does not exist, or is not granted to this skill", path.display());
            let grant = format!("{{path: {:?}, write: {write}, skills: [{:?}]}}", path.display(), skill.name);
            Diagnostic::warning(PATH_NOT_GRANTED, message).hint(format!("add to `sandbox.paths`: {grant}"))
        };
        ungranted.filter(|_| self.confinement.enabled).map(warn).collect()
    }

    /// Prepares the restriction for a process of a skill. There is none when the sandbox is off.
    pub fn restriction(&self, request: &AccessRequest) -> io::Result<Option<Restriction>> {
        let (config, settings) = (request.config, &request.config.sandbox);
        if settings.mode == SandboxMode::Off {
            return Ok(None);
        }
        let granted = GrantedPaths::of(config, request.skill, request.project);
        let read = paths::system().chain(request.shared.iter().chain(&granted.read).cloned()).collect();
        let private = paths::private(config);
        let (mut read, mut write) =
            (paths::excluding(read, &private), paths::excluding(granted.write.clone(), &private));
        read.extend(request.read.iter().map(PathBuf::from));
        write.extend(request.write.iter().copied().chain(paths::WRITABLE_DEVICES.map(Path::new)).map(PathBuf::from));

        let limits = vec![
            // The address space would be the wrong limit: Node reserves far more of it than it uses.
            (Resource::Data, settings.memory.as_u64()),
            (Resource::Fsize, settings.file_size.as_u64()),
            (Resource::Nofile, settings.open_files),
            (Resource::Core, 0),
        ];
        let as_named: Vec<_> = request.shared.iter().chain(&granted.as_declared).cloned().collect();
        let needed = NeededPaths { read: &read, write: &write, as_named: &as_named };
        let create = |(path, name)| PrivateDir::create(path, request.scratch.join(name), &needed);
        let private_dirs: Vec<_> = self.covered_dirs(&granted).into_iter().map(create).collect::<Result<_, _>>()?;
        let isolate = |namespaces: &Namespaces| namespaces.isolation(&private_dirs, request.work_dir, &granted);
        let isolation = self.namespaces.as_ref().map(isolate).transpose()?;

        let stand_ins: Vec<_> = private_dirs.iter().map(|dir| &dir.stand_in).collect();
        let (network, has_granted_writes) = (request.skill.permissions.network, !granted.write.is_empty());
        let rules = self.kernel.rules(&read, &write, &stand_ins, network, has_granted_writes)?;
        Ok(Some(Restriction { limits, rules, isolation, private_dirs }))
    }

    /// Lists the machine's temporary directories in whose place a process gets its own. A skill that is granted the
    /// whole of one means to share it with other programs, and so keeps the machine's.
    fn covered_dirs(&self, granted: &GrantedPaths) -> Vec<(PathBuf, &'static str)> {
        let mut dirs = if self.namespaces.is_some() { private_dirs::on_machine() } else { Vec::new() };
        dirs.retain(|(path, _)| !granted.contain(path));
        dirs
    }

    /// Prepares the restriction for an installer, which may read `shared` and what its skill is granted, and write only
    /// to `writable`. It always has the network, and it is not held to a skill's limits, which a compiler or a large
    /// wheel would exceed.
    pub fn installer_restriction(
        &self,
        skill: &Skill,
        shared: &[PathBuf],
        writable: &[&Path],
    ) -> io::Result<Option<Restriction>> {
        let config = &*self.settings.config();
        if config.sandbox.mode == SandboxMode::Off {
            return Ok(None);
        }
        let granted =
            paths::declared(skill).filter_map(|(path, write)| paths::granted(config, skill, None, path, write));
        let read = paths::system().chain(shared.iter().cloned()).chain(granted).collect();
        let write: Vec<_> =
            writable.iter().copied().chain(paths::WRITABLE_DEVICES.map(Path::new)).map(PathBuf::from).collect();
        let rules = self.kernel.rules(&paths::excluding(read, &paths::private(config)), &write, &[], true, false)?;
        Ok(Some(Restriction { limits: vec![(Resource::Core, 0)], rules, isolation: None, private_dirs: Vec::new() }))
    }
}

impl Restriction {
    /// One of the process's private temporary directories: the path that the process uses, and the gateway's for it.
    pub fn private_dir(&self) -> Option<(&Path, &Path)> {
        self.private_dirs.first().map(|dir| (&*dir.path, &*dir.stand_in))
    }

    /// The gateway's path for the directory that the process sees as `/tmp`.
    pub fn private_tmp(&self) -> Option<&Path> {
        self.private_dirs.iter().map(|dir| &*dir.stand_in).find(|dir| dir.ends_with(private_dirs::TMP_STAND_IN))
    }

    /// Whether `enter_namespaces` goes on in another process.
    pub fn forks_again(&self) -> bool {
        self.isolation.as_ref().is_some_and(Isolation::forks_again)
    }

    /// Gives the calling process its own directories. If it `forks_again`, this returns in a new child of the gateway,
    /// whose id is the last that is written to `forked`. Call it only between `fork` and `exec`, and before `apply`.
    pub fn enter_namespaces(&self, forked: Option<&io::PipeWriter>) -> io::Result<()> {
        self.isolation.as_ref().map_or(Ok(()), |isolation| isolation.enter(forked))
    }

    /// Confines the calling process. This is safe to call between `fork` and `exec`.
    pub fn apply(&self) -> io::Result<()> {
        self.rules.apply(self.isolation.as_ref())?;
        for &(resource, limit) in &self.limits {
            // A limit that the gateway inherited is never raised.
            let limit = Some(getrlimit(resource).maximum.map_or(limit, |inherited| inherited.min(limit)));
            setrlimit(resource, Rlimit { current: limit, maximum: limit })?;
        }
        Ok(())
    }
}
