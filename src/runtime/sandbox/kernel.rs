//! Confinement on Linux: Landlock for files and signals, a socket filter for the network, and no capabilities.

use std::{
    io,
    os::fd::{AsRawFd, OwnedFd},
    path::PathBuf,
    ptr,
};

use landlock::{ABI, Access, AccessFs, Ruleset, RulesetAttr, RulesetCreatedAttr, Scope, path_beneath_rules};
use rustix::fs::{Mode, OFlags};

use super::seccomp::Filter;
use crate::runtime::process::check;

/// The newest version whose rights these rules were written for.
const KNOWN: ABI = ABI::V9;

pub struct Kernel {
    /// Zero without Landlock.
    landlock: i64,
    filters: bool,
}

pub struct Rules {
    ruleset: Option<OwnedFd>,
    filters: Vec<Filter>,
}

impl Kernel {
    pub fn probe() -> Self {
        const VERSION: u32 = 1;
        // SAFETY: with this flag the call reads no memory.
        let version = unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, ptr::null::<u8>(), 0, VERSION) };
        Self { landlock: version.max(0), filters: Filter::is_supported() }
    }

    pub fn confines_files(&self) -> bool {
        self.landlock > 0
    }

    pub fn gaps(&self) -> Vec<String> {
        let gaps = [
            (self.landlock == 0, "a skill can use any file of the gateway's user, as Landlock is missing or blocked"),
            ((1..3).contains(&self.landlock), "a skill can empty any file of the gateway's user before Linux 6.2"),
            (self.landlock < 6, "a skill can signal the gateway without the Landlock of Linux 6.12"),
            (!self.filters, "`network: false` has no effect, as seccomp filters are not available"),
        ];
        gaps.into_iter().filter(|(is_open, _)| *is_open).map(|(_, gap)| gap.into()).collect()
    }

    /// `has_granted_writes`: the operator has granted a path, which may be that of a Unix socket.
    pub fn rules(
        &self,
        read: &[PathBuf],
        write: &[PathBuf],
        network: bool,
        has_granted_writes: bool,
    ) -> io::Result<Rules> {
        let ruleset = || {
            let all = AccessFs::from_all(KNOWN);
            Ruleset::default()
                .handle_access(all)?
                .scope(Scope::from_all(KNOWN))?
                .create()?
                .add_rules(path_beneath_rules(read, AccessFs::from_read(KNOWN)))?
                .add_rules(path_beneath_rules(write, all & !(AccessFs::MakeBlock | AccessFs::MakeChar)))
        };
        let ruleset = if self.confines_files() { ruleset().map_err(io::Error::other)?.into() } else { None };
        // An older Landlock lets a process connect to any Unix socket, such as the database's or Docker's.
        let unix = self.landlock >= 9 || has_granted_writes;
        let sockets = (self.filters && !(network && unix)).then(|| Filter::sockets(network, unix));
        Ok(Rules { ruleset, filters: self.filters.then(Filter::keep_mark).into_iter().chain(sockets).collect() })
    }
}

impl Rules {
    /// Only makes system calls.
    pub fn apply(&self) -> io::Result<()> {
        // SAFETY: the call takes only numbers.
        check(unsafe { libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) })?;
        drop_capabilities()?;
        if let Some(ruleset) = &self.ruleset {
            allow_own_proc(ruleset);
            // SAFETY: the call takes only numbers.
            check(unsafe { libc::syscall(libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0) })?;
        }
        self.filters.iter().try_for_each(Filter::apply)
    }
}

/// Root could otherwise lift its limits or load a module. It keeps only its way past file modes, which Landlock bounds.
fn drop_capabilities() -> io::Result<()> {
    const VERSION_3: u32 = 0x2008_0522;
    const DAC_OVERRIDE: u32 = 1 << 1;
    // SAFETY: the kernel reads a header of two words, and two sets of three.
    let keep =
        |kept: u32| check(unsafe { libc::syscall(libc::SYS_capset, &mut [VERSION_3, 0], &[kept, kept, 0, 0, 0, 0]) });
    keep(DAC_OVERRIDE).or_else(|_| keep(0))
}

/// Runtimes read their own memory use there. The path exists only once the process does.
fn allow_own_proc(ruleset: &OwnedFd) {
    const PATH_BENEATH: u32 = 1;
    #[repr(C, packed)]
    struct Rule {
        access: u64,
        directory: i32,
    }
    let Ok(own) = rustix::fs::open(c"/proc/self", OFlags::PATH | OFlags::CLOEXEC, Mode::empty()) else { return };
    let rule = Rule { access: (AccessFs::ReadFile | AccessFs::ReadDir).bits(), directory: own.as_raw_fd() };
    // SAFETY: `rule` has the layout of `landlock_path_beneath_attr`.
    unsafe { libc::syscall(libc::SYS_landlock_add_rule, ruleset.as_raw_fd(), PATH_BENEATH, &rule, 0) };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_older_kernel_names_what_it_lacks() {
        let gaps = |landlock| Kernel { landlock, filters: true }.gaps().join("; ");
        assert!(gaps(0).contains("use any file") && gaps(0).contains("signal"));
        assert!(gaps(2).contains("empty any file") && !gaps(2).contains("use any file"));
        assert!(gaps(5).contains("signal") && !gaps(5).contains("file"));
        assert_eq!(gaps(6), "");
    }
}
