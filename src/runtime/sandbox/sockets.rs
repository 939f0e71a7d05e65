//! A seccomp filter that refuses new sockets. Landlock's own rules cover only some protocols, on recent kernels.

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

pub struct Filter([sock_filter; 12]);

impl Filter {
    pub fn is_supported() -> bool {
        // SAFETY: a kernel with filters fails to read the null program, and one without them never tries.
        let tried = check(unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, ptr::null::<u8>()) });
        ARCHITECTURE.is_some() && tried.is_err_and(|error| error.raw_os_error() == Some(libc::EFAULT))
    }

    /// `socketpair`, which event loops need, is always allowed.
    pub fn new(network: bool, unix: bool) -> Self {
        let step = |code: u32, k, jt, jf| sock_filter { code: code as u16, jt, jf, k };
        // `seccomp_data` has the call's number at 0, the architecture at 4 and the first argument at 16.
        let load = |offset| step(BPF_LD | BPF_W | BPF_ABS, offset, 0, 0);
        let skip_if = |value, then, otherwise| step(BPF_JMP | BPF_JEQ, value, then, otherwise);
        let refusal = libc::SECCOMP_RET_ERRNO | libc::EACCES as u32;
        let allow_if = |allowed| step(BPF_RET, if allowed { libc::SECCOMP_RET_ALLOW } else { refusal }, 0, 0);
        Self([
            load(4),
            skip_if(ARCHITECTURE.unwrap_or_default(), 0, 9),
            load(0),
            step(BPF_JMP | BPF_JGE, FOREIGN_CALLS, 7, 0),
            // io_uring opens sockets with no system call.
            skip_if(libc::SYS_io_uring_setup as u32, 6, 0),
            skip_if(libc::SYS_socket as u32, 0, 4),
            load(16),
            skip_if(libc::AF_UNIX as u32, 0, 1),
            allow_if(unix),
            allow_if(network),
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
