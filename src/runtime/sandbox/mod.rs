//! Decides what the process of a skill or of its installer may touch. `kernel` makes the system enforce it.

#[cfg_attr(not(target_os = "linux"), path = "no_kernel.rs")]
mod kernel;
mod paths;
#[cfg(target_os = "linux")]
mod seccomp;
#[cfg(target_os = "linux")]
mod syscall;

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::ensure;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::Serialize;
use utoipa::ToSchema;

use crate::{
    config::{Config, SandboxMode},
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

pub struct Sandbox {
    config: Arc<Config>,
    kernel: kernel::Kernel,
    pub confinement: Confinement,
}

/// The paths that one process of a skill needs, beside the system's and those that its manifest declares.
pub struct AccessRequest<'a> {
    pub skill: &'a Skill,
    /// The project whose grants apply. It is `None` for the import check.
    pub project: Option<&'a str>,
    /// Readable paths of the machine, such as an interpreter's. Any of the gateway's own files in them stay closed.
    pub shared: Vec<PathBuf>,
    /// Paths that the gateway made for the process to read, such as its snapshot. They are opened whole.
    pub read: Vec<&'a Path>,
    /// Paths that the gateway made for the process to write, such as its home. They are opened whole.
    pub write: Vec<&'a Path>,
}

/// The limits and rules for one process. They are prepared before the fork, because applying them must not allocate.
pub struct Restriction {
    limits: Vec<(Resource, u64)>,
    rules: kernel::KernelRules,
}

impl Sandbox {
    pub fn new(config: Arc<Config>) -> anyhow::Result<Self> {
        let kernel = kernel::Kernel::probe();
        let confinement = match config.sandbox.mode {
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
        Ok(Self { config, kernel, confinement })
    }

    /// Returns a warning for each path that the skill declares and no project is granted.
    pub fn check(&self, skill: &Skill) -> Vec<Diagnostic> {
        let ungranted = paths::declared(skill)
            .filter(|(path, write)| paths::granted(&self.config, skill, None, path, *write).is_none());
        let warn = |(path, write): (&Path, bool)| {
            let message = format!("`{}` does not exist, or is not granted to this skill", path.display());
            let grant = format!("{{path: {:?}, write: {write}, skills: [{:?}]}}", path.display(), skill.name);
            Diagnostic::warning("path-not-granted", message).hint(format!("add to `sandbox.paths`: {grant}"))
        };
        ungranted.filter(|_| self.confinement.enabled).map(warn).collect()
    }

    /// Prepares the restriction for a process of a skill. There is none when the sandbox is off.
    pub fn restriction(&self, request: &AccessRequest) -> io::Result<Option<Restriction>> {
        let (config, settings) = (&*self.config, &self.config.sandbox);
        if settings.mode == SandboxMode::Off {
            return Ok(None);
        }
        let mut read: Vec<_> = paths::system().chain(request.shared.iter().cloned()).collect();
        let mut write = Vec::new();
        for (path, writes) in paths::declared(request.skill) {
            // The import check has no project, and may read what any of them may.
            let is_writable = writes && request.project.is_some();
            let list = if is_writable { &mut write } else { &mut read };
            list.extend(paths::granted(config, request.skill, request.project, path, writes));
        }
        let has_granted_writes = !write.is_empty();
        let private = paths::private(config);
        let (mut read, mut write) = (paths::excluding(read, &private), paths::excluding(write, &private));
        read.extend(request.read.iter().map(PathBuf::from));
        write.extend(request.write.iter().copied().chain(paths::WRITABLE_DEVICES.map(Path::new)).map(PathBuf::from));

        let limits = vec![
            // The address space would be the wrong limit: Node reserves far more of it than it uses.
            (Resource::Data, settings.memory.as_u64()),
            (Resource::Fsize, settings.file_size.as_u64()),
            (Resource::Nofile, settings.open_files),
            (Resource::Core, 0),
        ];
        let rules = self.kernel.rules(&read, &write, request.skill.permissions.network, has_granted_writes)?;
        Ok(Some(Restriction { limits, rules }))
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
        let config = &*self.config;
        if config.sandbox.mode == SandboxMode::Off {
            return Ok(None);
        }
        let granted =
            paths::declared(skill).filter_map(|(path, write)| paths::granted(config, skill, None, path, write));
        let read = paths::system().chain(shared.iter().cloned()).chain(granted).collect();
        let write: Vec<_> =
            writable.iter().copied().chain(paths::WRITABLE_DEVICES.map(Path::new)).map(PathBuf::from).collect();
        let rules = self.kernel.rules(&paths::excluding(read, &paths::private(config)), &write, true, false)?;
        Ok(Some(Restriction { limits: vec![(Resource::Core, 0)], rules }))
    }
}

impl Restriction {
    /// Confines the calling process. This is safe to call between `fork` and `exec`.
    pub fn apply(&self) -> io::Result<()> {
        self.rules.apply()?;
        for &(resource, limit) in &self.limits {
            // A limit that the gateway inherited is never raised.
            let limit = Some(getrlimit(resource).maximum.map_or(limit, |inherited| inherited.min(limit)));
            setrlimit(resource, Rlimit { current: limit, maximum: limit })?;
        }
        Ok(())
    }
}
