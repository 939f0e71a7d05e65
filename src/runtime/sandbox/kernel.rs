//! Confinement on Linux: Landlock for files and signals, seccomp for sockets, and dropped capabilities.
//!
//! The `landlock` crate builds each ruleset before the fork. Three Landlock calls go through `libc`, as rustix has
//! none: the crate keeps its query of the kernel's version private, and its `add_rule` and `restrict_self` consume the
//! ruleset and do not promise to be safe between `fork` and `exec`.

use std::{
    ffi::CStr,
    io,
    os::fd::{AsRawFd, OwnedFd},
    path::PathBuf,
    ptr,
};

use landlock::{ABI, Access, AccessFs, BitFlags, Ruleset, RulesetAttr, RulesetCreatedAttr, Scope, path_beneath_rules};
use rustix::{
    fs::{Mode, OFlags},
    thread::{CapabilitySet, CapabilitySets, set_capabilities, set_no_new_privs},
};

use super::{namespaces::Isolation, seccomp::SeccompFilter, syscall::check_errno};

/// The newest version of Landlock whose rights these rules were written for.
const TARGET_ABI: ABI = ABI::V9;

// These are the first versions of Landlock that control truncation, devices, signals and connections to Unix sockets.
const TRUNCATE_ABI: i64 = 3;
const IOCTL_ABI: i64 = 5;
const SIGNAL_ABI: i64 = 6;
const UNIX_SOCKET_ABI: i64 = 9;

/// What the running kernel can enforce.
pub struct Kernel {
    /// The version of Landlock, or `None` if Landlock is missing or blocked.
    landlock_abi: Option<i64>,
    has_seccomp: bool,
}

/// The Landlock ruleset and the seccomp filters for one process.
pub struct KernelRules {
    ruleset: Option<OwnedFd>,
    /// Whether Landlock knows the right to control a device. It refuses a rule with a right that it does not know.
    has_ioctl_right: bool,
    filters: Vec<SeccompFilter>,
}

impl Kernel {
    pub fn probe() -> Self {
        const LANDLOCK_CREATE_RULESET_VERSION: u32 = 1;
        // SAFETY: with this flag the call reads no memory.
        let version = unsafe {
            libc::syscall(libc::SYS_landlock_create_ruleset, ptr::null::<u8>(), 0, LANDLOCK_CREATE_RULESET_VERSION)
        };
        Self { landlock_abi: (version > 0).then_some(version), has_seccomp: SeccompFilter::is_supported() }
    }

    pub fn confines_files(&self) -> bool {
        self.landlock_abi.is_some()
    }

    fn has_landlock_abi(&self, version: i64) -> bool {
        self.landlock_abi.is_some_and(|abi| abi >= version)
    }

    /// Describes, for the operator, each protection that this kernel cannot give.
    pub fn gaps(&self) -> Vec<String> {
        let gaps = [
            (
                !self.confines_files(),
                "a skill can use any file of the gateway's user, as Landlock is missing or blocked",
            ),
            (
                self.confines_files() && !self.has_landlock_abi(TRUNCATE_ABI),
                "a skill can empty any file of the gateway's user before Linux 6.2",
            ),
            (!self.has_landlock_abi(SIGNAL_ABI), "a skill can signal the gateway without the Landlock of Linux 6.12"),
            (!self.has_seccomp, "`network: false` has no effect, as seccomp filters are not available"),
        ];
        gaps.into_iter().filter(|(is_open, _)| *is_open).map(|(_, gap)| gap.into()).collect()
    }

    /// Whether a process may open Unix sockets. An older Landlock would let it connect to any of them, such as the
    /// database's or Docker's. There they are denied altogether, unless the skill may have been granted one.
    pub fn allows_unix_sockets(&self, has_granted_writes: bool) -> bool {
        !self.has_seccomp || self.has_landlock_abi(UNIX_SOCKET_ABI) || has_granted_writes
    }

    /// Builds the rules for a process that may use only these paths. `stand_ins` are its private temporary directories.
    /// `has_granted_writes` says that the operator has granted it a path for writing.
    pub fn rules(
        &self,
        read: &[PathBuf],
        write: &[PathBuf],
        stand_ins: &[&PathBuf],
        allow_network: bool,
        has_granted_writes: bool,
    ) -> io::Result<KernelRules> {
        let ruleset = || {
            let all = AccessFs::from_all(TARGET_ABI);
            let writing = all & !(AccessFs::MakeBlock | AccessFs::MakeChar);
            Ruleset::default()
                .handle_access(all)?
                .scope(Scope::from_all(TARGET_ABI))?
                .create()?
                .add_rules(path_beneath_rules(read, AccessFs::from_read(TARGET_ABI)))?
                .add_rules(path_beneath_rules(write, writing))?
                // A process needs no right for its own sockets, and the right would reach those in a path that is
                // carried over for reading.
                .add_rules(path_beneath_rules(stand_ins, writing & !(AccessFs::ResolveUnix | AccessFs::IoctlDev)))
        };
        let ruleset = if self.confines_files() { ruleset().map_err(io::Error::other)?.into() } else { None };
        let allow_unix = self.allows_unix_sockets(has_granted_writes);
        let mut filters = Vec::new();
        if self.has_seccomp {
            filters.push(SeccompFilter::protect_mark());
            if !(allow_network && allow_unix) {
                filters.push(SeccompFilter::deny_sockets(allow_network, allow_unix));
            }
        }
        Ok(KernelRules { ruleset, has_ioctl_right: self.has_landlock_abi(IOCTL_ABI), filters })
    }
}

impl KernelRules {
    /// Confines the calling process. This only makes system calls, so it is safe between `fork` and `exec`.
    pub fn apply(&self, isolation: Option<&Isolation>) -> io::Result<()> {
        set_no_new_privs(true)?;
        drop_capabilities()?;
        if let Some(ruleset) = &self.ruleset {
            allow_own_dirs(ruleset, isolation, self.has_ioctl_right);
            // SAFETY: the call takes only numbers.
            check_errno(unsafe { libc::syscall(libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0) })?;
        }
        self.filters.iter().try_for_each(SeccompFilter::apply)
    }
}

/// A skill that runs as root could otherwise raise its limits or load a kernel module. It keeps only the right to
/// ignore file modes, which Landlock bounds.
fn drop_capabilities() -> io::Result<()> {
    let keep_only = |kept| {
        set_capabilities(None, CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() })
    };
    // The first call fails for a process that does not have that right to begin with.
    Ok(keep_only(CapabilitySet::DAC_OVERRIDE).or_else(|_| keep_only(CapabilitySet::empty()))?)
}

/// Adds the rules for the directories that do not exist before the fork.
fn allow_own_dirs(ruleset: &OwnedFd, isolation: Option<&Isolation>, has_ioctl_right: bool) {
    let reading = AccessFs::ReadFile | AccessFs::ReadDir;
    if isolation.is_some_and(Isolation::has_own_proc) {
        allow(ruleset, c"/proc", reading);
    } else {
        // The machine's `/proc` has other processes' command lines, so only the first process can read its own files.
        // Listings show nothing but numbers, and Chromium's processes do not start without them.
        allow(ruleset, c"/proc/self", reading);
        allow(ruleset, c"/proc", AccessFs::ReadDir.into());
    }
    if isolation.is_some_and(Isolation::has_own_terminals) {
        let ioctl = if has_ioctl_right { AccessFs::IoctlDev.into() } else { BitFlags::EMPTY };
        allow(ruleset, c"/dev/pts", reading | AccessFs::WriteFile | ioctl);
        for device in [c"/dev/ptmx", c"/dev/tty"] {
            allow(ruleset, device, AccessFs::ReadFile | AccessFs::WriteFile | ioctl);
        }
    }
}

fn allow(ruleset: &OwnedFd, path: &CStr, access: BitFlags<AccessFs>) {
    const LANDLOCK_RULE_PATH_BENEATH: u32 = 1;
    #[repr(C, packed)]
    struct PathBeneathAttr {
        access: u64,
        directory: i32,
    }
    let Ok(opened) = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()) else { return };
    let rule = PathBeneathAttr { access: access.bits(), directory: opened.as_raw_fd() };
    // SAFETY: `rule` has the layout of `landlock_path_beneath_attr`.
    unsafe { libc::syscall(libc::SYS_landlock_add_rule, ruleset.as_raw_fd(), LANDLOCK_RULE_PATH_BENEATH, &rule, 0) };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_older_kernel_names_what_it_lacks() {
        let gaps = |landlock_abi| Kernel { landlock_abi, has_seccomp: true }.gaps().join("; ");
        assert!(gaps(None).contains("use any file") && gaps(None).contains("signal"));
        assert!(!gaps(None).contains("empty any file"));
        assert!(gaps(Some(2)).contains("empty any file") && !gaps(Some(2)).contains("use any file"));
        assert!(gaps(Some(5)).contains("signal") && !gaps(Some(5)).contains("file"));
        assert_eq!(gaps(Some(6)), "");
    }
}
