//! The namespaces in which a gateway with no privilege may mount file systems for its skills.
//!
//! Linux lets anyone mount inside a user namespace of their own. For a new `/proc` it also asks for a pid namespace,
//! and that lasts only while its first process does. So the gateway starts one small process, the *keeper*, in both
//! namespaces, and every process of a skill joins it there. Landlock keeps those processes apart as it does elsewhere.

use std::{
    ffi::CStr,
    fs::{self, File},
    io::{self, Read},
    os::{
        fd::{AsFd, AsRawFd},
        unix::net::UnixStream,
    },
};

use rustix::{
    fs::{Mode, OFlags},
    process::{Pid, Signal, WaitOptions, getegid, geteuid, getpid, kill_process, waitpid},
};

use super::syscall::{check_errno, exit, wait_until_closed};

/// Holds the id that the reader's pid namespace gave out last.
const LAST_PID: &CStr = c"/proc/sys/kernel/ns_last_pid";
/// How many times a process is forked in order to give it the same id inside the pid namespace as outside.
const MAX_FORKS: usize = 16;

pub struct UserNamespace {
    user: File,
    pids: File,
    keeper: Keeper,
}

/// Dropping this ends the keeper, and with it every process in its pid namespace.
struct Keeper {
    pid: Pid,
    /// The keeper exits when this end closes, however the gateway ends.
    lifeline: UnixStream,
}

impl UserNamespace {
    pub fn create() -> io::Result<Self> {
        let (lifeline, keepers_end) = UnixStream::pair()?;
        lifeline.set_nonblocking(true)?;
        let flags = (libc::CLONE_NEWUSER | libc::CLONE_NEWPID) as u64;
        // SAFETY: the child makes only system calls, and never returns.
        let Some(pid) = (unsafe { fork(flags, libc::SIGCHLD as u64, None) })? else {
            // The keeper inherits the orphans of skills. With this signal ignored, they leave no zombies.
            // SAFETY: the call takes only numbers.
            unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
            wait_until_closed(keepers_end.as_fd(), c"skill-keeper");
            exit(0)
        };
        let keeper = Keeper { pid, lifeline };
        let file = |name: &str| format!("/proc/{}/{name}", pid.as_raw_pid());
        // The user and the group keep their numbers, so a skill sees the same owner on its files as the gateway does.
        fs::write(file("uid_map"), format!("{0} {0} 1", geteuid().as_raw()))?;
        fs::write(file("setgroups"), "deny")?;
        fs::write(file("gid_map"), format!("{0} {0} 1", getegid().as_raw()))?;
        Ok(Self { user: File::open(file("ns/user"))?, pids: File::open(file("ns/pid"))?, keeper })
    }

    /// Whether the keeper still runs. No process can join once it has been killed.
    pub fn is_alive(&self) -> bool {
        (&self.keeper.lifeline).read(&mut [0]).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }

    /// Moves the calling process into the user namespace. This is safe between `fork` and `exec`.
    pub fn join(&self) -> io::Result<()> {
        // SAFETY: the call takes only numbers.
        check_errno(unsafe { libc::setns(self.user.as_raw_fd(), libc::CLONE_NEWUSER) })
    }

    /// Returns in a new process, which is in the pid namespace and has the caller's parent. The calling process writes
    /// the id of each process that it forks to `forked`, and exits. The last of those is the one that goes on. Call this
    /// only between `fork` and `exec`, and after `join`.
    ///
    /// A process cannot enter a pid namespace in any other way. The new one asks for the id that the machine is about
    /// to give it, so that a pid in a skill's log or lock file is the one that `ps` shows. If another process takes
    /// that id first, the fork is made again.
    pub fn continue_in_pid_namespace(&self, forked: &io::PipeWriter) -> io::Result<()> {
        // SAFETY: the call takes only numbers.
        check_errno(unsafe { libc::setns(self.pids.as_raw_fd(), libc::CLONE_NEWPID) })?;
        for forks in 1..=MAX_FORKS {
            let wanted = last_pid().filter(|_| forks < MAX_FORKS).map(|last| last + 1);
            // SAFETY: the caller is between `fork` and `exec`, so it has one thread and makes only system calls.
            match unsafe { fork(libc::CLONE_PARENT as u64, 0, wanted) } {
                Ok(None) if wanted.is_none() || pid_outside() == Some(getpid().as_raw_pid()) => return Ok(()),
                Ok(None) => exit(0),
                Ok(Some(pid)) => {
                    rustix::io::write(forked, &pid.as_raw_pid().to_ne_bytes())?;
                    if wanted.is_none_or(|wanted| wanted == pid.as_raw_pid()) {
                        exit(0)
                    }
                }
                Err(error) if wanted.is_none() => return Err(error),
                // The id is taken inside the namespace, or is beyond the highest.
                Err(_) => {}
            }
        }
        // The last fork asks for no id, so it has returned.
        Err(io::ErrorKind::Other.into())
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        let pid = self.pid;
        _ = kill_process(pid, Signal::KILL);
        // The keeper is not gone until the gateway has waited for every other process in its namespace.
        _ = std::thread::Builder::new().spawn(move || waitpid(Some(pid), WaitOptions::empty()));
    }
}

fn last_pid() -> Option<i32> {
    let mut text = [0; 16];
    let file = rustix::fs::open(LAST_PID, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let length = rustix::io::read(file, &mut text).ok()?;
    str::from_utf8(&text[..length]).ok()?.trim_end().parse().ok()
}

/// The id of the calling process in the gateway's pid namespace, whose `/proc` it still sees.
fn pid_outside() -> Option<i32> {
    let mut text = [0; 16];
    let length = rustix::fs::readlinkat_raw(rustix::fs::CWD, c"/proc/self", &mut text).ok()?;
    str::from_utf8(&text[..length]).ok()?.parse().ok()
}

/// Forks with `clone3`, and returns `None` in the child. `wanted` is the child's id in its own pid namespace.
///
/// # Safety
///
/// The child may only make system calls until it executes a program or exits.
unsafe fn fork(flags: u64, exit_signal: u64, wanted: Option<i32>) -> io::Result<Option<Pid>> {
    /// The start of the kernel's `clone_args`.
    #[repr(C)]
    #[derive(Default)]
    struct CloneArgs {
        flags: u64,
        _descriptor_and_thread_ids: [u64; 3],
        exit_signal: u64,
        _stack_and_thread_storage: [u64; 3],
        set_tid: u64,
        set_tid_size: u64,
    }
    let set_tid = wanted.as_ref().map_or(0, |pid| std::ptr::from_ref(pid).expose_provenance() as u64);
    let arguments =
        CloneArgs { flags, exit_signal, set_tid, set_tid_size: wanted.is_some().into(), ..Default::default() };
    // SAFETY: the kernel only reads `arguments` and `wanted`. With no stack given, the child has a copy of this one.
    let pid = unsafe { libc::syscall(libc::SYS_clone3, &arguments, size_of::<CloneArgs>()) };
    check_errno(pid).map(|()| Pid::from_raw(pid as i32))
}
