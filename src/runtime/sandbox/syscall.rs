//! Reports the errors of the system calls that the sandbox makes through `libc`, because rustix does not have them.

use std::io;

/// Turns a system call's result of -1 into the error in `errno`. This does not allocate.
pub fn check_errno(returned: impl Into<i64>) -> io::Result<()> {
    if returned.into() < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
