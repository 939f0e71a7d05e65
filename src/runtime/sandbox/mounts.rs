//! The mounts that give a process its own temporary directories, terminals and `/proc`.
//!
//! They are planned before the fork, and made after it in a new mount namespace. The calls go through `libc`, because
//! rustix lacks `mount_setattr`, and would have to be built with another feature for the rest.

use std::{
    ffi::{CStr, CString},
    io,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
    ptr,
};

use rustix::fs::{CWD, Mode, OFlags};

use super::{private_dirs::PrivateDir, syscall::check_errno};
use crate::disk::unless_missing;

/// The most directories that `private_dirs` covers.
const MAX_PRIVATE_DIRS: usize = 3;

/// Files of `/proc` that describe the machine and may hold its secrets. An empty file is put over each.
const HIDDEN_IN_PROC: [&CStr; 3] = [c"/proc/cmdline", c"/proc/bootconfig", c"/proc/keys"];

/// What one process is to see in place of the machine's directories.
pub struct Mounts {
    dirs: Vec<DirMounts>,
    pub has_own_terminals: bool,
    pub has_own_proc: bool,
    work_dir: CString,
}

/// A `PrivateDir`, in the form that system calls take.
struct DirMounts {
    path: CString,
    stand_in: CString,
    leading_dirs: Vec<CString>,
    carried: Vec<(CString, bool)>,
}

impl Mounts {
    pub fn new(dirs: &[PrivateDir], work_dir: &Path, has_own_terminals: bool, has_own_proc: bool) -> io::Result<Self> {
        assert!(dirs.len() <= MAX_PRIVATE_DIRS);
        let c_path = |path: &Path| CString::new(path.as_os_str().as_bytes());
        let convert = |dir: &PrivateDir| {
            let carried = dir.carried.iter().map(|(path, is_writable)| Ok((c_path(path)?, *is_writable)));
            Ok(DirMounts {
                path: c_path(&dir.path)?,
                stand_in: c_path(&dir.stand_in)?,
                leading_dirs: dir.leading_dirs.iter().map(|path| c_path(path)).collect::<Result<_, _>>()?,
                carried: carried.collect::<io::Result<_>>()?,
            })
        };
        let dirs = dirs.iter().map(convert).collect::<io::Result<_>>()?;
        Ok(Self { dirs, has_own_terminals, has_own_proc, work_dir: c_path(work_dir)? })
    }

    /// Moves the calling process to a new mount namespace, and makes the mounts there. This only makes system calls, so
    /// it is safe between `fork` and `exec`.
    pub fn apply(&self) -> io::Result<()> {
        // SAFETY: the call takes only a number.
        check_errno(unsafe { libc::unshare(libc::CLONE_NEWNS) })?;
        // The machine's later mounts still reach the process, and none of the process's reaches the machine.
        mount(c"none", c"/", libc::MS_REC | libc::MS_SLAVE, c"")?;

        // The scratch directory may itself be in one of these directories, so all is opened before any is covered.
        let mut opened = [const { None }; MAX_PRIVATE_DIRS];
        for (dir, opened) in self.dirs.iter().zip(&mut opened) {
            *opened = Some((open_dir(&dir.path)?, copy_mount(CWD, &dir.stand_in, true)?));
        }
        for (dir, (covered, stand_in)) in self.dirs.iter().zip(opened.iter().flatten()) {
            attach(stand_in, CWD, &dir.path)?;
            for leading in &dir.leading_dirs {
                attach(&copy_mount(stand_in.as_fd(), leading, false)?, stand_in.as_fd(), leading)?;
            }
            // Landlock's right to write in the stand-in reaches all that is mounted in it, so here it is the mount
            // that keeps a path read-only.
            for (path, is_writable) in &dir.carried {
                let copy = copy_mount(covered.as_fd(), path, *is_writable);
                // A path may have been deleted since it was planned for.
                unless_missing(copy.and_then(|copy| attach(&copy, stand_in.as_fd(), path)))?;
            }
        }
        if self.has_own_terminals {
            mount(c"devpts", c"/dev/pts", libc::MS_NOSUID | libc::MS_NOEXEC, c"newinstance,ptmxmode=0666,mode=0600")?;
        }
        if self.has_own_proc {
            // Landlock lets a process trace only those in its own sandbox, so this `/proc` lists no others.
            mount(c"proc", c"/proc", libc::MS_NOSUID | libc::MS_NODEV | libc::MS_NOEXEC, c"hidepid=ptraceable")?;
            for file in HIDDEN_IN_PROC {
                unless_missing(mount(c"/dev/null", file, libc::MS_BIND, c""))?;
            }
        }
        // The working directory was entered before the mounts, and may be one that they have covered.
        Ok(rustix::process::chdir(&*self.work_dir)?)
    }
}

fn open_dir(path: &CStr) -> io::Result<OwnedFd> {
    Ok(rustix::fs::open(path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?)
}

/// `source` is the type of a new file system, or the path to bind.
fn mount(source: &CStr, target: &CStr, flags: libc::c_ulong, options: &CStr) -> io::Result<()> {
    let options = if options.is_empty() { ptr::null() } else { options.as_ptr().cast() };
    // SAFETY: each pointer is null or that of a string which ends with a NUL.
    check_errno(unsafe { libc::mount(source.as_ptr(), target.as_ptr(), source.as_ptr(), flags, options) })
}

/// Makes a mount of `path` and of the mounts in it, which is not attached anywhere yet.
fn copy_mount(dir: BorrowedFd, path: &CStr, is_writable: bool) -> io::Result<OwnedFd> {
    const OPEN_TREE_CLONE: libc::c_int = 1;
    const MOUNT_ATTR_RDONLY: u64 = 1;
    let flags = OPEN_TREE_CLONE | libc::O_CLOEXEC | libc::AT_RECURSIVE | libc::AT_SYMLINK_NOFOLLOW;
    // SAFETY: `path` ends with a NUL.
    let descriptor = unsafe { libc::syscall(libc::SYS_open_tree, dir.as_raw_fd(), path.as_ptr(), flags) };
    check_errno(descriptor)?;
    // SAFETY: the call has just opened this descriptor, and nothing else owns it.
    let copy = unsafe { OwnedFd::from_raw_fd(descriptor as libc::c_int) };
    if !is_writable {
        let (attributes, flags) = ([MOUNT_ATTR_RDONLY, 0, 0, 0], libc::AT_EMPTY_PATH | libc::AT_RECURSIVE);
        let (empty, size) = (c"".as_ptr(), size_of_val(&attributes));
        // SAFETY: `attributes` has the layout of `mount_attr`, whose first field holds the attributes to set.
        check_errno(unsafe { libc::syscall(libc::SYS_mount_setattr, descriptor, empty, flags, &attributes, size) })?;
    }
    Ok(copy)
}

fn attach(copy: &OwnedFd, dir: BorrowedFd, path: &CStr) -> io::Result<()> {
    const MOVE_MOUNT_F_EMPTY_PATH: libc::c_int = 4;
    let (from, to) = (copy.as_raw_fd(), dir.as_raw_fd());
    // SAFETY: both strings end with a NUL.
    check_errno(unsafe {
        libc::syscall(libc::SYS_move_mount, from, c"".as_ptr(), to, path.as_ptr(), MOVE_MOUNT_F_EMPTY_PATH)
    })
}
