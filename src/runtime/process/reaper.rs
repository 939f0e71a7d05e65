//! Finds and kills the descendants of a skill that left its process group, as `setsid`, `timeout` and daemons do.
//!
//! Each skill process gets a mark: a number stored as its `RLIMIT_LOCKS`, which Linux does not enforce and every
//! descendant inherits. The reaper is a small forked process that waits for the gateway to end, and then kills every
//! process with one of that gateway's marks. An open gateway also uses marks to recognize the processes of skills, its
//! own or another gateway's (see `peer`).

use std::{
    io,
    ops::RangeInclusive,
    sync::{
        LazyLock,
        atomic::{AtomicU64, Ordering},
    },
};

/// The low bits of a mark number the process. The rest are random, and tell this gateway's marks from any other's.
const SERIAL_MASK: u64 = (1 << 24) - 1;

/// The marks of all gateways. They are far above any limit that a person would set, and below "unlimited".
const ALL_MARKS: RangeInclusive<u64> = 1 << 62..=(1 << 63) - 2;

/// The gateway's handle on its reaper process, and the source of its marks.
pub struct Reaper {
    first_mark: u64,
    marks_issued: AtomicU64,
    /// The reaper process wakes when this pipe closes, which happens however the gateway ends.
    _lifeline: io::PipeWriter,
}

/// Identifies one process that the gateway started, and all its descendants.
#[derive(Clone, Copy)]
pub struct Mark(u64);

impl Reaper {
    pub fn start() -> io::Result<Self> {
        let first_mark = (getrandom::u64().map_err(io::Error::other)? >> 2 | ALL_MARKS.start()) & !SERIAL_MASK;
        let (lifeline_reader, lifeline) = io::pipe()?;
        system::fork_reaper(&lifeline_reader, first_mark..=first_mark + SERIAL_MASK)?;
        Ok(Self { first_mark, marks_issued: 0.into(), _lifeline: lifeline })
    }

    /// Issues the mark for one new process.
    pub fn mark(&self) -> Mark {
        Mark(self.first_mark + (self.marks_issued.fetch_add(1, Ordering::Relaxed) & SERIAL_MASK))
    }
}

/// Whether a process belongs to a skill or an installer of any gateway. `None` means that the process is gone.
pub fn is_marked(pid: i32) -> Option<bool> {
    system::locks_limit(pid).map(|limit| ALL_MARKS.contains(&limit))
}

/// Whether marks work here. They do not if the gateway was started with a finite `RLIMIT_LOCKS` of its own, or on an
/// emulated kernel that lacks this limit.
pub fn can_mark() -> bool {
    static CAN_MARK: LazyLock<bool> = LazyLock::new(system::can_mark);
    *CAN_MARK
}

/// A guard that kills the processes with this mark when it is dropped.
pub struct KillOnDrop(pub Mark);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        self.0.kill_processes();
    }
}

impl Mark {
    /// Marks the calling process. This is safe to call between `fork` and `exec`.
    pub fn apply(self) {
        system::set_mark(self.0);
    }

    /// Kills every process that has this mark.
    pub fn kill_processes(self) {
        system::kill_marked(&(self.0..=self.0));
    }
}

#[cfg(target_os = "linux")]
mod system {
    use std::{io, mem::MaybeUninit, ops::RangeInclusive, os::fd::AsFd, ptr};

    use rustix::{
        fs::{Mode, OFlags, RawDir},
        process::{Pid, Resource, Rlimit, Signal},
    };

    use crate::runtime::sandbox::syscall::{exit, wait_until_closed};

    /// The most scans of `/proc` for one kill. A process that forks while it is being killed makes another scan needed.
    const MAX_SCANS: usize = 32;

    pub fn set_mark(mark: u64) {
        _ = rustix::process::setrlimit(Resource::Locks, Rlimit { current: Some(mark), maximum: Some(mark) });
    }

    /// Setting the limit to what it already is shows whether the kernel lets it be set.
    pub fn can_mark() -> bool {
        let own = rustix::process::getrlimit(Resource::Locks);
        own.maximum.is_none() && rustix::process::setrlimit(Resource::Locks, own).is_ok()
    }

    /// The hard `RLIMIT_LOCKS` of any user's process.
    pub fn locks_limit(pid: i32) -> Option<u64> {
        // The system call is refused for another user's process, but anyone may read this file.
        locks_limit_by_syscall(pid).or_else(|| {
            let limits = std::fs::read_to_string(format!("/proc/{pid}/limits")).ok()?;
            let hard =
                limits.lines().find_map(|line| line.strip_prefix("Max file locks"))?.split_whitespace().nth(1)?;
            Some(hard.parse().unwrap_or(u64::MAX))
        })
    }

    fn locks_limit_by_syscall(pid: i32) -> Option<u64> {
        let mut limit = libc::rlimit64 { rlim_cur: 0, rlim_max: 0 };
        // rustix's `prlimit` cannot read another process's limit without also setting it.
        // SAFETY: `limit` is valid for the write.
        (unsafe { libc::prlimit64(pid, libc::RLIMIT_LOCKS, ptr::null(), &mut limit) } == 0).then_some(limit.rlim_max)
    }

    /// Kills every process whose mark is in the range. This must not allocate, since the reaper calls it in a forked
    /// copy of a threaded process.
    pub fn kill_marked(marks: &RangeInclusive<u64>) {
        let mut previous_pid_sum = 0;
        for _ in 0..MAX_SCANS {
            let Ok(proc) = rustix::fs::open(c"/proc", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()) else {
                return;
            };
            let mut buffer = [MaybeUninit::uninit(); 8192];
            let mut entries = RawDir::new(proc, &mut buffer);
            let mut pid_sum = 0;
            while let Some(Ok(entry)) = entries.next() {
                let number = entry.file_name().to_str().ok().and_then(|name| name.parse().ok());
                let Some(pid) = number.and_then(Pid::from_raw) else { continue };
                if locks_limit_by_syscall(pid.as_raw_pid()).is_some_and(|limit| marks.contains(&limit)) {
                    _ = rustix::process::kill_process(pid, Signal::KILL);
                    pid_sum += i64::from(pid.as_raw_pid());
                }
            }
            // A killed process stays listed until its parent waits for it, so the work is also done when two scans find
            // the same processes. Comparing the sums of their ids needs no list.
            if pid_sum == 0 || pid_sum == previous_pid_sum {
                return;
            }
            previous_pid_sum = pid_sum;
        }
    }

    /// Starts the reaper process, which kills the processes with these marks once the lifeline's other end has closed.
    pub fn fork_reaper(lifeline: &io::PipeReader, marks: RangeInclusive<u64>) -> io::Result<()> {
        // SAFETY: the child makes only system calls, and never returns.
        match unsafe { libc::fork() } {
            0 => run_reaper(lifeline, marks),
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(()),
        }
    }

    /// The whole life of the reaper process. Like `kill_marked`, this must not allocate or lock.
    fn run_reaper(lifeline: &io::PipeReader, marks: RangeInclusive<u64>) -> ! {
        wait_until_closed(lifeline.as_fd(), c"skill-warden");
        kill_marked(&marks);
        exit(0)
    }
}

/// Other systems have no marks and no reaper process.
#[cfg(not(target_os = "linux"))]
mod system {
    use std::{io, ops::RangeInclusive};

    pub fn set_mark(_: u64) {}

    pub fn can_mark() -> bool {
        false
    }

    pub fn locks_limit(_: i32) -> Option<u64> {
        None
    }

    pub fn kill_marked(_: &RangeInclusive<u64>) {}

    pub fn fork_reaper(_: &io::PipeReader, _: RangeInclusive<u64>) -> io::Result<()> {
        Ok(())
    }
}
