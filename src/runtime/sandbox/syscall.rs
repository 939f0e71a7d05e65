//! System calls for forked copies of the gateway, which must neither allocate nor lock.
//!
//! They go through `libc`. rustix has no `close_range`, and has signal masks and `_exit` only in an unstable module that
//! is not meant for programs that link a libc.

use std::{ffi::CStr, io, mem::MaybeUninit, os::fd::BorrowedFd, ptr};

/// Turns a system call's result of -1 into the error in `errno`.
pub fn check_errno(returned: impl Into<i64>) -> io::Result<()> {
    if returned.into() < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Ends the calling process without running the gateway's exit handlers.
pub fn exit(code: i32) -> ! {
    // SAFETY: the call takes only a number.
    unsafe { libc::_exit(code) }
}

/// Detaches a forked helper from the gateway, and returns when the lifeline's other end has closed. The helper has no
/// other descriptor left then, so it must end with `exit`. `name` is what operators see in `ps`.
pub fn wait_until_closed(lifeline: BorrowedFd, name: &CStr) {
    // A signal for the gateway's group, or for every process of a service, must leave the helper to do its job.
    _ = rustix::process::setsid();
    let mut signals = MaybeUninit::uninit();
    // SAFETY: the first call initializes the set that the second reads.
    unsafe {
        libc::sigfillset(signals.as_mut_ptr());
        libc::sigprocmask(libc::SIG_SETMASK, signals.as_ptr(), ptr::null_mut());
    }
    _ = rustix::thread::set_name(name);

    // Only this end of the lifeline stays open. With a copy of the other, the helper would never wake.
    _ = rustix::stdio::dup2_stdin(lifeline);
    // SAFETY: this process never uses the closed descriptors again, and runs no destructor that would.
    unsafe {
        if libc::syscall(libc::SYS_close_range, 1, u32::MAX, 0) != 0 {
            // Kernels before 5.9 lack that call. rustix's `close` may be given only descriptors that are open.
            (1..4096).for_each(|descriptor| _ = libc::close(descriptor));
        }
    }

    // Nothing is ever written, so this returns when the other end closes.
    _ = rustix::io::read(rustix::stdio::stdin(), &mut [0u8]);
}
