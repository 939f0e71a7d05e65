//! Finds out which namespaces this system lets the gateway use, and puts each process of a skill in its own.
//!
//! A gateway with the right to mount needs only a mount namespace for each process. Any other first needs a
//! `user_namespace`.

use std::{
    fs,
    io::{self, Read},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use rustix::{
    process::{Pid, WaitOptions, waitpid},
    thread::{CapabilitySet, capabilities},
};

use super::{
    mounts::Mounts,
    paths::GrantedPaths,
    private_dirs::{self, PrivateDir, SHARED_MEMORY},
    syscall::{check_errno, exit},
    user_namespace::UserNamespace,
};

/// The namespaces that have been found to work.
pub struct Namespaces {
    /// Present if the gateway has no right to mount outside it.
    user: Option<Mutex<Arc<UserNamespace>>>,
    can_mount_terminals: bool,
    can_mount_proc: bool,
}

/// The namespaces and the mounts of one process.
pub struct Isolation {
    user: Option<Arc<UserNamespace>>,
    mounts: Mounts,
    has_own_ipc: bool,
}

impl Namespaces {
    /// Tries each kind of mount in a short-lived process. Returns what works, and a gap that describes what does not.
    pub fn probe() -> (Option<Self>, Option<String>) {
        let mut found = match Self::with_private_dirs() {
            Ok(found) => found,
            Err(error) => {
                let gap = format!(
                    "a skill has no private `/tmp`, `/var/tmp`, `/dev/shm` or terminals, and its child processes cannot \
                     read `/proc/self`, as mount namespaces are not available: {error}"
                );
                return (None, Some(gap));
            }
        };
        let (terminals, proc) = (found.try_out(true, false), found.try_out(false, true));
        (found.can_mount_terminals, found.can_mount_proc) = (terminals.is_ok(), proc.is_ok());
        let lacks = [
            (terminals, "a skill cannot open a terminal, as `/dev/pts` cannot be mounted"),
            (proc, "a skill's child processes cannot read `/proc/self`, as `/proc` cannot be mounted"),
        ];
        let gaps: Vec<_> =
            lacks.into_iter().filter_map(|(tried, gap)| Some(format!("{gap}: {}", tried.err()?))).collect();
        (Some(found), (!gaps.is_empty()).then(|| gaps.join("; ")))
    }

    fn with_private_dirs() -> io::Result<Self> {
        let rights = capabilities(None)?.effective;
        let user = if rights.contains(CapabilitySet::SYS_ADMIN) {
            None
        } else if rights.contains(CapabilitySet::DAC_OVERRIDE) {
            // In a user namespace, root's skills would lose the granted files that belong to other users.
            return Err(io::Error::other("the gateway runs as root without CAP_SYS_ADMIN"));
        } else {
            Some(Mutex::new(UserNamespace::create()?.into()))
        };
        let found = Self { user, can_mount_terminals: false, can_mount_proc: false };
        found.try_out(false, false).map(|()| found)
    }

    /// Makes the mounts in a forked process, and returns the error that it met. Each temporary directory stands in for
    /// itself there, so that nothing is written.
    fn try_out(&self, has_own_terminals: bool, has_own_proc: bool) -> io::Result<()> {
        let over_itself = |(path, _): (PathBuf, _)| PrivateDir {
            stand_in: path.clone(),
            path,
            carried: vec![(".".into(), false)],
            leading_dirs: Default::default(),
        };
        let dirs: Vec<_> = private_dirs::on_machine().into_iter().map(over_itself).collect();
        let mounts = Mounts::new(&dirs, Path::new("/"), has_own_terminals, has_own_proc)?;
        let isolation = Isolation { user: self.user_namespace()?, mounts, has_own_ipc: false };
        let (mut forked_reader, forked) = io::pipe()?;
        // SAFETY: the child makes only system calls, and never returns.
        let first = unsafe { libc::fork() };
        check_errno(first)?;
        if first == 0 {
            exit(isolation.enter(Some(&forked)).map_or_else(|error| error.raw_os_error().unwrap_or(libc::EIO), |()| 0));
        }
        drop(forked);
        let mut later = Vec::new();
        forked_reader.read_to_end(&mut later)?;
        let pids = [first].into_iter().chain(later.as_chunks().0.iter().map(|pid| i32::from_ne_bytes(*pid)));
        let mut result = Ok(());
        for pid in pids {
            let ended = rustix::io::retry_on_intr(|| waitpid(Pid::from_raw(pid), WaitOptions::empty()))?;
            match ended.and_then(|(_, status)| status.exit_status()) {
                Some(0) => {}
                Some(errno) => result = Err(io::Error::from_raw_os_error(errno)),
                None => result = Err(io::Error::other("the process that tried was killed")),
            }
        }
        result
    }

    pub fn has_own_proc(&self) -> bool {
        self.can_mount_proc
    }

    /// Prepares the isolation of one process. A skill that is granted the machine's `/proc`, terminals or shared memory
    /// keeps them.
    pub fn isolation(&self, dirs: &[PrivateDir], work_dir: &Path, granted: &GrantedPaths) -> io::Result<Isolation> {
        let keeps = |dir: &str| {
            fs::canonicalize(dir).is_ok_and(|dir| {
                granted.contain(&dir) || granted.read.iter().chain(&granted.write).any(|path| path.starts_with(&dir))
            })
        };
        let has_own_terminals = self.can_mount_terminals && !keeps("/dev/pts");
        let mounts = Mounts::new(dirs, work_dir, has_own_terminals, self.can_mount_proc && !keeps("/proc"))?;
        Ok(Isolation { user: self.user_namespace()?, mounts, has_own_ipc: !keeps(SHARED_MEMORY) })
    }

    /// The gateway's user namespace, which is made again if its keeper has been killed.
    fn user_namespace(&self) -> io::Result<Option<Arc<UserNamespace>>> {
        let Some(user) = &self.user else { return Ok(None) };
        let mut user = user.lock().unwrap();
        if !user.is_alive() {
            *user = UserNamespace::create()?.into();
        }
        Ok(Some(user.clone()))
    }
}

impl Isolation {
    pub fn has_own_proc(&self) -> bool {
        self.mounts.has_own_proc
    }

    pub fn has_own_terminals(&self) -> bool {
        self.mounts.has_own_terminals
    }

    pub fn forks_again(&self) -> bool {
        self.user.is_some() && self.has_own_proc()
    }

    /// This only makes system calls. `Restriction::enter_namespaces` says what it does.
    pub fn enter(&self, forked: Option<&io::PipeWriter>) -> io::Result<()> {
        if let Some(user) = &self.user {
            user.join()?;
            if let Some(forked) = forked.filter(|_| self.forks_again()) {
                user.continue_in_pid_namespace(forked)?;
            }
        }
        if self.has_own_ipc {
            // System V's shared memory has no files, so only a namespace keeps it from other skills. A kernel may have
            // been built without either.
            // SAFETY: the call takes only a number.
            unsafe { libc::unshare(libc::CLONE_NEWIPC) };
        }
        self.mounts.apply()
    }
}
