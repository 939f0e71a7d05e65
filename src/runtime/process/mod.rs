//! Starts and stops one process of a skill, together with everything that the process starts.
//!
//! No such process may outlive its `Process` or the gateway. Three mechanisms see to that:
//! - The process leads a process group, which is killed when the `Process` is dropped.
//! - It holds one end of a pipe, the lifeline. If the gateway dies, the other end closes and Linux kills the group.
//! - It carries a mark, by which `reaper` finds the descendants that have left the group.

mod child;
pub mod reaper;

use std::{
    io,
    mem::ManuallyDrop,
    os::{
        fd::{FromRawFd, OwnedFd},
        unix::process::ExitStatusExt,
    },
    process::ExitStatus,
    sync::{Arc, Mutex},
    time::Duration,
};

use child::Child;
use reaper::{KillOnDrop, Mark};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::Command;

use super::{dirs::Scratch, sandbox::Restriction};
use crate::{
    envelope::{Code, Failure},
    skill::Skill,
};

/// How long to wait for a process that was killed or is on its way out.
pub const EXIT_WAIT: Duration = Duration::from_secs(1);

/// A worker's ends of the protocol's pipes.
pub struct Channel {
    /// Becomes its descriptor 3.
    pub to_gateway: OwnedFd,
    /// Becomes its descriptor 4.
    pub from_gateway: OwnedFd,
}

/// The values that keep a process's files on disk. Its snapshot, dependencies and home may be deleted once these drop.
pub struct FileGuards {
    pub _skill: Arc<Skill>,
    /// The skill's `Environment`. The type is not named, because `environment` uses this module to run installers.
    pub _environment: Arc<dyn Send + Sync>,
    pub _home: Scratch,
}

/// A running process of a skill. Dropping it kills the process and all its descendants.
pub struct Process {
    child: Child,
    killer: Killer,
    _lifeline: io::PipeWriter,
    _files: FileGuards,
}

/// Kills a process and its descendants, from wherever its `Process` is.
#[derive(Clone)]
pub struct Killer {
    /// The process group, until it has been killed. After that the system may give its id to another group.
    group: Arc<Mutex<Option<Pid>>>,
    mark: Mark,
}

impl Killer {
    /// The id of the process, unless it has been killed. It leads its group, so the two have the same id.
    pub fn pid(&self) -> Option<Pid> {
        *self.group.lock().unwrap()
    }

    /// It does not wait for them to be gone, but none of them runs any more once it returns.
    pub fn kill(&self) {
        let mut group = self.group.lock().unwrap();
        if let Some(group) = group.take() {
            _ = kill_process_group(group, Signal::KILL);
            self.mark.kill_processes();
        }
    }
}

impl Process {
    /// Starts `command` in a session of its own.
    pub fn spawn(
        mut command: Command,
        channel: Option<Channel>,
        restriction: Option<Restriction>,
        mark: Mark,
        files: FileGuards,
    ) -> io::Result<Self> {
        #[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
        let (lifeline_reader, lifeline) = io::pipe()?;
        let forks_again = restriction.as_ref().is_some_and(Restriction::forks_again);
        let (forked_reader, forked) = forks_again.then(io::pipe).transpose()?.unzip();
        let before_exec = move || {
            restriction.as_ref().map_or(Ok(()), |restriction| restriction.enter_namespaces(forked.as_ref()))?;
            rustix::process::setsid()?;
            mark.apply();
            #[cfg(target_os = "linux")]
            {
                close_inherited_descriptors_on_exec();
                kill_group_when_closed(&lifeline_reader)?;
            }
            restriction.as_ref().map_or(Ok(()), Restriction::apply)?;
            channel.as_ref().map_or(Ok(()), install_channel)
        };
        // SAFETY: `before_exec` only makes system calls. It neither allocates nor locks.
        unsafe { command.pre_exec(before_exec) };
        let child = Child::spawn(command, forked_reader)?;
        let group = child.pid();
        Ok(Self { child, killer: Killer { group: Arc::new(group.into()), mark }, _lifeline: lifeline, _files: files })
    }

    /// Waits for the process itself to exit, then kills whatever it left behind. This is cancel-safe.
    pub async fn exited(&mut self) -> Option<ExitStatus> {
        let status = self.child.wait().await.ok();
        self.kill();
        status
    }

    pub fn kill(&self) {
        self.killer.kill();
    }

    pub fn killer(&self) -> Killer {
        self.killer.clone()
    }
}

impl Drop for Process {
    /// No zombie remains, because a dropped `Child` is waited for in the background.
    fn drop(&mut self) {
        self.kill();
    }
}

/// Arranges for an installer's process to be marked and confined like a skill's. Dropping the result kills the process
/// and all that it has started.
pub fn confine(command: &mut Command, restriction: Option<Restriction>, mark: Mark) -> KillOnDrop {
    let before_exec = move || {
        mark.apply();
        #[cfg(target_os = "linux")]
        close_inherited_descriptors_on_exec();
        restriction.as_ref().map_or(Ok(()), Restriction::apply)
    };
    // SAFETY: `before_exec` only makes system calls. It neither allocates nor locks.
    unsafe { command.pre_exec(before_exec) };
    KillOnDrop(mark)
}

/// Copies the pipes to their descriptors. Call it only between `fork` and `exec`.
fn install_channel(channel: &Channel) -> io::Result<()> {
    for (pipe, descriptor) in [(&channel.to_gateway, 3), (&channel.from_gateway, 4)] {
        // SAFETY: the descriptor is open, and is none of those that `spawn` uses, because the gateway has held the
        // lowest descriptors since its reactor started. The forked child has no use for it, and this value never
        // closes it.
        let mut target = ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(descriptor) });
        rustix::io::dup2(pipe, &mut target)?;
    }
    Ok(())
}

/// Keeps the descriptors that the gateway itself inherited out of its children. Kernels before 5.11 refuse this.
#[cfg(target_os = "linux")]
fn close_inherited_descriptors_on_exec() {
    const FIRST_AFTER_STDERR: libc::c_int = 3;
    // rustix has no `close_range`.
    // SAFETY: the call takes only numbers.
    unsafe { libc::syscall(libc::SYS_close_range, FIRST_AFTER_STDERR, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
}

/// Has the kernel kill the calling process's group when the pipe's other end closes. Unlike a parent-death signal, this
/// reaches the children too, and does not depend on which of the gateway's threads forked.
#[cfg(target_os = "linux")]
fn kill_group_when_closed(lifeline: &io::PipeReader) -> io::Result<()> {
    use std::os::fd::AsRawFd;

    use rustix::{fs::OFlags, io::FdFlags};

    const F_SETSIG: libc::c_int = 10;
    // A negative owner means a process group, and after `setsid` the group's id is that of this process.
    let (fd, group) = (lifeline.as_raw_fd(), -rustix::process::getpid().as_raw_pid());
    // rustix has neither of these two `fcntl` commands. Emulated kernels may lack them too, which leaves the job to
    // the reaper.
    // SAFETY: the calls take only numbers.
    if unsafe { libc::fcntl(fd, F_SETSIG, libc::SIGKILL) == 0 && libc::fcntl(fd, libc::F_SETOWN, group) == 0 } {
        _ = rustix::fs::fcntl_setfl(lifeline, OFlags::ASYNC);
    }
    // The pipe must stay open across `exec`.
    Ok(rustix::io::fcntl_setfd(lifeline, FdFlags::empty())?)
}

/// Says how a process ended, in words that can follow "it". With no status, the process has only closed its channel.
pub fn describe_exit(status: Option<ExitStatus>) -> String {
    let Some(status) = status else { return "closed its connection to the gateway".into() };
    if let Some(code) = status.code() {
        format!("exited with code {code}")
    } else if status.signal() == Some(Signal::XFSZ.as_raw()) {
        "wrote a file larger than the `sandbox.file_size` setting".into()
    } else {
        format!("was ended by {status}").replace("signal:", "signal")
    }
}

/// The failure of a call whose process ended without an answer. `how` follows "it", as `describe_exit` words it.
pub fn crashed(how: &str) -> Failure {
    Failure::new(Code::SkillCrashed, format!("The skill crashed before it answered: it {how}."))
}

/// `what_was_done` follows "was".
pub fn timed_out(timeout: Duration, what_was_done: &str) -> Failure {
    let timeout = humantime::format_duration(Duration::from_millis(timeout.as_millis() as u64));
    Failure::new(Code::Timeout, format!("The skill did not finish within {timeout} and was {what_was_done}."))
}
