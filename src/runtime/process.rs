//! One skill process with all that it starts. Dropping it kills them, and so does the gateway's death.

use std::{
    io,
    os::{
        fd::{AsRawFd, OwnedFd, RawFd},
        unix::process::ExitStatusExt,
    },
    process::ExitStatus,
    sync::Arc,
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::{Child, Command};

use super::{
    dirs::Scratch,
    environment::Environment,
    sandbox::Restriction,
    warden::{Bearers, Mark},
};
use crate::{
    envelope::{Code, Failure},
    skill::Skill,
};

/// Where a worker finds its end of the protocol's socket.
const CHANNEL: RawFd = 3;
/// How long to wait for a process that was killed or is on its way out.
pub const LAST_WORDS: Duration = Duration::from_secs(1);

/// What must stay on disk while the process runs.
pub struct Holdings {
    pub _skill: Arc<Skill>,
    pub _environment: Arc<Environment>,
    pub _home: Scratch,
}

pub struct Process {
    child: Child,
    /// `None` once the group has been killed, after which its number may be someone else's.
    group: Option<Pid>,
    mark: Mark,
    _lifeline: io::PipeWriter,
    _holdings: Holdings,
}

impl Process {
    pub fn spawn(
        mut command: Command,
        channel: Option<OwnedFd>,
        restriction: Option<Restriction>,
        mark: Mark,
        holdings: Holdings,
    ) -> io::Result<Self> {
        let (watched, lifeline) = io::pipe()?;
        let set_up = move || {
            rustix::process::setsid()?;
            mark.apply();
            #[cfg(target_os = "linux")]
            die_when_closed(watched.as_raw_fd())?;
            restriction.as_ref().map_or(Ok(()), Restriction::apply)?;
            // The gateway's reactor has held the lowest descriptors since before any of these were opened.
            // SAFETY: both are plain descriptor numbers.
            channel.as_ref().map_or(Ok(()), |channel| check(unsafe { libc::dup2(channel.as_raw_fd(), CHANNEL) }))
        };
        // SAFETY: `set_up` only makes system calls. It neither allocates nor locks.
        let child = unsafe { command.pre_exec(set_up) }.spawn()?;
        let group = child.id().and_then(|id| Pid::from_raw(id.cast_signed()));
        Ok(Self { child, group, mark, _lifeline: lifeline, _holdings: holdings })
    }

    /// Waits for the process itself, then kills whatever it left behind. Cancel-safe.
    pub async fn exited(&mut self) -> Option<ExitStatus> {
        let status = self.child.wait().await.ok();
        self.kill();
        status
    }

    pub fn kill(&mut self) {
        if let Some(group) = self.group.take() {
            _ = kill_process_group(group, Signal::KILL);
            self.mark.kill_bearers();
        }
    }

    pub async fn end(&mut self) {
        self.kill();
        _ = tokio::time::timeout(LAST_WORDS, self.child.wait()).await;
    }
}

impl Drop for Process {
    /// Tokio reaps a dropped child.
    fn drop(&mut self) {
        self.kill();
    }
}

/// Has a tool's process marked and confined like a skill's. Dropping the result kills all that it has started.
pub fn confine(command: &mut Command, restriction: Option<Restriction>, mark: Mark) -> Bearers {
    let set_up = move || {
        mark.apply();
        #[cfg(target_os = "linux")]
        withhold_inherited_descriptors();
        restriction.as_ref().map_or(Ok(()), Restriction::apply)
    };
    // SAFETY: `set_up` only makes system calls. It neither allocates nor locks.
    unsafe { command.pre_exec(set_up) };
    Bearers(mark)
}

/// Whatever the gateway itself inherited stays out of its children. Kernels before 5.11 refuse this.
#[cfg(target_os = "linux")]
fn withhold_inherited_descriptors() {
    // SAFETY: the call takes only numbers.
    unsafe { libc::syscall(libc::SYS_close_range, CHANNEL, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
}

/// Has the kernel kill this process group when the pipe's other end closes. Unlike a parent-death signal, this reaches
/// the children too, and does not depend on which of the gateway's threads forked.
#[cfg(target_os = "linux")]
fn die_when_closed(pipe: RawFd) -> io::Result<()> {
    const F_SETSIG: libc::c_int = 10;
    withhold_inherited_descriptors();
    // SAFETY: these calls take only numbers.
    unsafe {
        // Emulated kernels may lack this pair, which leaves the job to the warden.
        if libc::fcntl(pipe, F_SETSIG, libc::SIGKILL) == 0 && libc::fcntl(pipe, libc::F_SETOWN, -libc::getpid()) == 0 {
            libc::fcntl(pipe, libc::F_SETFL, libc::O_ASYNC);
        }
        check(libc::fcntl(pipe, libc::F_SETFD, 0))
    }
}

/// Turns a system call's -1 into its error.
pub fn check(returned: impl Into<i64>) -> io::Result<()> {
    if returned.into() < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// How a process ended, to follow "it".
pub fn ending(status: Option<ExitStatus>) -> String {
    match status.map(|status| (status, status.code(), status.signal())) {
        Some((_, Some(code), _)) => format!("exited with code {code}"),
        Some((_, _, Some(libc::SIGXFSZ))) => "wrote a file larger than the `sandbox.file_size` setting".into(),
        Some((status, ..)) => format!("was ended by {status}").replace("signal:", "signal"),
        None => "closed its connection to the gateway".into(),
    }
}

pub fn crashed(how: &str) -> Failure {
    Failure::new(Code::SkillCrashed, format!("The skill crashed before it answered: it {how}."))
}

pub fn timed_out(timeout: Duration) -> Failure {
    let timeout = humantime::format_duration(Duration::from_millis(timeout.as_millis() as u64));
    Failure::new(Code::Timeout, format!("The skill did not finish within {timeout} and was stopped."))
}
