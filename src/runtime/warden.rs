//! Finds and kills the descendants of a skill that left its process group, as `setsid`, `timeout` and daemons do.
//!
//! Each skill process gets a mark: a number stored as its `RLIMIT_LOCKS`, which Linux does not enforce and every
//! descendant inherits. The warden is a small forked process that kills all of this gateway's marks once it is gone.
//! An open gateway also knows the processes of skills, its own or another gateway's, by their marks.

use std::{
    io,
    ops::RangeInclusive,
    sync::{
        LazyLock,
        atomic::{AtomicU64, Ordering},
    },
};

/// The low bits of a mark number the process. The rest are random, and tell this gateway's marks from any other's.
const SERIAL: u64 = (1 << 24) - 1;

/// The marks of all gateways. They are far above any limit that a person would set, and below "unlimited".
const MARKS: RangeInclusive<u64> = 1 << 62..=(1 << 63) - 2;

pub struct Warden {
    first: u64,
    issued: AtomicU64,
    _lifeline: io::PipeWriter,
}

#[derive(Clone, Copy)]
pub struct Mark(u64);

impl Warden {
    pub fn start() -> io::Result<Self> {
        let first = (getrandom::u64().map_err(io::Error::other)? >> 2 | MARKS.start()) & !SERIAL;
        let (watched, lifeline) = io::pipe()?;
        system::watch(&watched, first..=first + SERIAL)?;
        Ok(Self { first, issued: 0.into(), _lifeline: lifeline })
    }

    pub fn mark(&self) -> Mark {
        Mark(self.first + (self.issued.fetch_add(1, Ordering::Relaxed) & SERIAL))
    }
}

/// Whether a process belongs to a skill or an installer of any gateway. `None` if it is gone.
pub fn is_marked(pid: i32) -> Option<bool> {
    system::limit_of(pid).map(|limit| MARKS.contains(&limit))
}

/// False if the gateway was started with a lower limit of its own, or on an emulated kernel that lacks this limit.
pub fn can_mark() -> bool {
    static CAN_MARK: LazyLock<bool> = LazyLock::new(system::can_mark);
    *CAN_MARK
}

/// Dropping it kills the processes that bear this mark.
pub struct Bearers(pub Mark);

impl Drop for Bearers {
    fn drop(&mut self) {
        self.0.kill_bearers();
    }
}

impl Mark {
    /// Marks the calling process. Safe between `fork` and `exec`.
    pub fn apply(self) {
        system::mark(self.0);
    }

    pub fn kill_bearers(self) {
        system::kill_marked(&(self.0..=self.0));
    }
}

#[cfg(target_os = "linux")]
mod system {
    use std::{mem::MaybeUninit, os::fd::AsRawFd, ptr};

    use rustix::{
        fs::{Mode, OFlags, RawDir},
        process::{Resource, Rlimit},
    };

    use super::*;

    /// Bounds the chase after processes that fork while they are being killed.
    const MAX_PASSES: usize = 32;

    pub fn mark(mark: u64) {
        _ = rustix::process::setrlimit(Resource::Locks, Rlimit { current: Some(mark), maximum: Some(mark) });
    }

    /// Setting the limit to what it already is shows whether the kernel lets it be set.
    pub fn can_mark() -> bool {
        let own = rustix::process::getrlimit(Resource::Locks);
        own.maximum.is_none() && rustix::process::setrlimit(Resource::Locks, own).is_ok()
    }

    pub fn limit_of(pid: i32) -> Option<u64> {
        // The system call is refused for another user's process, but anyone may read this file.
        ask_limit(pid).or_else(|| {
            let limits = std::fs::read_to_string(format!("/proc/{pid}/limits")).ok()?;
            let hard =
                limits.lines().find_map(|line| line.strip_prefix("Max file locks"))?.split_whitespace().nth(1)?;
            Some(hard.parse().unwrap_or(u64::MAX))
        })
    }

    fn ask_limit(pid: i32) -> Option<u64> {
        let mut limit = libc::rlimit64 { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: `limit` is valid for the write.
        (unsafe { libc::prlimit64(pid, libc::RLIMIT_LOCKS, ptr::null(), &mut limit) } == 0).then_some(limit.rlim_max)
    }

    /// Allocates nothing, since the warden calls it in a forked copy of a threaded process.
    pub fn kill_marked(marks: &RangeInclusive<u64>) {
        let mut before = 0;
        for _ in 0..MAX_PASSES {
            let Ok(all) = rustix::fs::open(c"/proc", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()) else {
                return;
            };
            let mut buffer = [MaybeUninit::uninit(); 8192];
            let mut entries = RawDir::new(all, &mut buffer);
            // The dead are listed until they are reaped, so stop when a pass finds nobody new.
            let mut found = 0;
            while let Some(Ok(entry)) = entries.next() {
                let Some(pid) = entry.file_name().to_str().ok().and_then(|name| name.parse().ok()) else { continue };
                if ask_limit(pid).is_some_and(|limit| marks.contains(&limit)) {
                    // SAFETY: the call takes only numbers.
                    unsafe { libc::kill(pid, libc::SIGKILL) };
                    found += i64::from(pid);
                }
            }
            if found == 0 || found == std::mem::replace(&mut before, found) {
                return;
            }
        }
    }

    pub fn watch(lifeline: &io::PipeReader, marks: RangeInclusive<u64>) -> io::Result<()> {
        // SAFETY: the child makes only system calls, and never returns.
        unsafe {
            match libc::fork() {
                0 => {}
                -1 => return Err(io::Error::last_os_error()),
                _ => return Ok(()),
            }
            // A signal for the gateway's group, or for every process of a service, must leave it to do its job.
            libc::setsid();
            let mut signals = MaybeUninit::uninit();
            libc::sigfillset(signals.as_mut_ptr());
            libc::sigprocmask(libc::SIG_SETMASK, signals.as_ptr(), ptr::null_mut());
            libc::prctl(libc::PR_SET_NAME, c"skill-warden".as_ptr());
            libc::dup2(lifeline.as_raw_fd(), 0);
            if libc::syscall(libc::SYS_close_range, 1, u32::MAX, 0) != 0 {
                (1..4096).for_each(|descriptor| _ = libc::close(descriptor));
            }
            libc::read(0, [0u8].as_mut_ptr().cast(), 1);
            kill_marked(&marks);
            libc::_exit(0)
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use super::*;

    pub fn mark(_: u64) {}

    pub fn can_mark() -> bool {
        false
    }

    pub fn limit_of(_: i32) -> Option<u64> {
        None
    }

    pub fn kill_marked(_: &RangeInclusive<u64>) {}

    pub fn watch(_: &io::PipeReader, _: RangeInclusive<u64>) -> io::Result<()> {
        Ok(())
    }
}
