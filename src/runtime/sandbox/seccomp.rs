//! Seccomp filters, for what Landlock's own rules do not cover.

use std::{io, ptr};

use libc::{BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, BPF_W, sock_filter};

use crate::runtime::process::check;

/// The kernel's `AUDIT_ARCH_*`, where calls are numbered as this filter expects.
const ARCHITECTURE: Option<u32> = cfg_select! {
    target_arch = "x86_64" => Some(0xC000_003E),
    all(target_arch = "aarch64", target_endian = "little") => Some(0xC000_00B7),
    _ => None,
};
/// The x32 calls are numbered from here.
const FOREIGN_CALLS: u32 = 0x4000_0000;

/// Where `seccomp_data` has the call's number, the architecture and the arguments.
const CALL: u32 = 0;
const CALLING_ARCHITECTURE: u32 = 4;
const ARGUMENTS: [u32; 3] = [16, 24, 32];

pub struct Filter(Vec<sock_filter>);

impl Filter {
    pub fn is_supported() -> bool {
        // SAFETY: a kernel with filters fails to read the null program, and one without them never tries.
        let tried = check(unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, ptr::null::<u8>()) });
        ARCHITECTURE.is_some() && tried.is_err_and(|error| error.raw_os_error() == Some(libc::EFAULT))
    }

    /// Refuses new sockets. `socketpair`, which event loops need, is always allowed.
    pub fn sockets(network: bool, unix: bool) -> Self {
        Self(vec![
            load(CALLING_ARCHITECTURE),
            skip_if(ARCHITECTURE.unwrap_or_default(), 0, 9),
            load(CALL),
            step(BPF_JMP | BPF_JGE, FOREIGN_CALLS, 7, 0),
            // io_uring opens sockets with no system call.
            skip_if(libc::SYS_io_uring_setup as u32, 6, 0),
            skip_if(libc::SYS_socket as u32, 0, 4),
            load(ARGUMENTS[0]),
            skip_if(libc::AF_UNIX as u32, 0, 1),
            allow_if(unix),
            allow_if(network),
            allow_if(true),
            allow_if(false),
        ])
    }

    /// Refuses to change the limit that holds the warden's mark.
    pub fn keep_mark() -> Self {
        const RLIMIT_LOCKS: u32 = 10;
        Self(vec![
            load(CALLING_ARCHITECTURE),
            skip_if(ARCHITECTURE.unwrap_or_default(), 0, 11),
            load(CALL),
            skip_if(libc::SYS_setrlimit as u32, 0, 2),
            load(ARGUMENTS[0]),
            skip_if(RLIMIT_LOCKS, 8, 7),
            skip_if(libc::SYS_prlimit64 as u32, 0, 6),
            load(ARGUMENTS[1]),
            skip_if(RLIMIT_LOCKS, 0, 4),
            // The call only reads the limit when both halves of its pointer to a new one are zero.
            load(ARGUMENTS[2]),
            skip_if(0, 0, 3),
            load(ARGUMENTS[2] + 4),
            skip_if(0, 0, 1),
            allow_if(true),
            allow_if(false),
        ])
    }

    pub fn apply(&self) -> io::Result<()> {
        let program = libc::sock_fprog { len: self.0.len() as u16, filter: self.0.as_ptr().cast_mut() };
        // SAFETY: the kernel copies the program, and does not write to it.
        check(unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) })
    }
}

fn step(code: u32, k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter { code: code as u16, jt, jf, k }
}

fn load(offset: u32) -> sock_filter {
    step(BPF_LD | BPF_W | BPF_ABS, offset, 0, 0)
}

/// Skips `then` instructions if the loaded word is `value`, and `otherwise` instructions if it is not.
fn skip_if(value: u32, then: u8, otherwise: u8) -> sock_filter {
    step(BPF_JMP | BPF_JEQ, value, then, otherwise)
}

fn allow_if(is_allowed: bool) -> sock_filter {
    let refusal = libc::SECCOMP_RET_ERRNO | libc::EACCES as u32;
    step(BPF_RET, if is_allowed { libc::SECCOMP_RET_ALLOW } else { refusal }, 0, 0)
}
