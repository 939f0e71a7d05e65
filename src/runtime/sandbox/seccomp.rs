//! Seccomp filters, for what Landlock's own rules do not cover.
//!
//! The filters are classic BPF, written out here, because the `seccompiler` crate cannot express them:
//! - Each of its filters kills a process that makes a call of another architecture, such as a 32-bit call on x86-64.
//!   Here `deny_sockets` answers such a call with `EACCES`, and `protect_mark` has rules for it.
//! - It matches only exact call numbers, so it cannot deny the whole range of x32 calls, as `deny_sockets` does.

use std::{io, ptr};

use libc::{BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, BPF_W, sock_filter};

use super::syscall::check_errno;

/// The kernel's `AUDIT_ARCH_*` value for this build. It is `None` where these filters were not written for the
/// architecture.
const NATIVE_ARCH: Option<u32> = cfg_select! {
    target_arch = "x86_64" => Some(0xC000_003E),
    all(target_arch = "aarch64", target_endian = "little") => Some(0xC000_00B7),
    _ => None,
};
/// The x32 ABI shares the architecture value of x86-64, and numbers its calls from here.
const FIRST_X32_SYSCALL: u32 = 0x4000_0000;

/// The numbers of `setrlimit` and `prlimit64` in each ABI that a process can use on this machine, by architecture.
const LIMIT_CALLS: &[(u32, u32, u32)] = cfg_select! {
    // These are x86-64, x32 and i386.
    target_arch = "x86_64" => &[(0xC000_003E, 160, 302), (0xC000_003E, FIRST_X32_SYSCALL + 160, FIRST_X32_SYSCALL + 302), (0x4000_0003, 75, 340)],
    // These are AArch64 and 32-bit Arm.
    target_arch = "aarch64" => &[(0xC000_00B7, 164, 261), (0x4000_0028, 75, 369)],
    _ => &[],
};

// These are offsets into `seccomp_data`, the kernel's description of a call. An argument has 64 bits, and a load reads
// the lower 32.
const SYSCALL_OFFSET: u32 = 0;
const ARCH_OFFSET: u32 = 4;
const ARGUMENT_OFFSETS: [u32; 3] = [16, 24, 32];

/// A BPF program that the kernel runs for each system call. A call that it denies fails with `EACCES`.
pub struct SeccompFilter(Vec<sock_filter>);

impl SeccompFilter {
    pub fn is_supported() -> bool {
        // SAFETY: a kernel with filters fails to read the null program, and one without them never tries.
        let probe = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, ptr::null::<u8>()) };
        NATIVE_ARCH.is_some() && check_errno(probe).is_err_and(|error| error.raw_os_error() == Some(libc::EFAULT))
    }

    /// Denies new sockets, except for the kinds that the arguments allow. `socketpair`, which event loops need, is
    /// always allowed.
    pub fn deny_sockets(allow_network: bool, allow_unix: bool) -> Self {
        Self(vec![
            // Other architectures and x32 number their calls differently, so all their calls are denied.
            load(ARCH_OFFSET),
            skip_if_equal(NATIVE_ARCH.unwrap_or_default(), 0, 9),
            load(SYSCALL_OFFSET),
            instruction(BPF_JMP | BPF_JGE, FIRST_X32_SYSCALL, 7, 0),
            // io_uring is denied, because it opens sockets with no system call.
            skip_if_equal(libc::SYS_io_uring_setup as u32, 6, 0),
            // Any other call than `socket` is allowed. For `socket`, the address family decides.
            skip_if_equal(libc::SYS_socket as u32, 0, 4),
            load(ARGUMENT_OFFSETS[0]),
            skip_if_equal(libc::AF_UNIX as u32, 0, 1),
            allow_if(allow_unix),
            allow_if(allow_network),
            // The jumps above end at one of these two.
            allow_if(true),
            allow_if(false),
        ])
    }

    /// Denies changes to `RLIMIT_LOCKS`, the limit that holds the process's mark (see `process::reaper`).
    pub fn protect_mark() -> Self {
        const RLIMIT_LOCKS: u32 = 10;
        // Each ABI gets a block. A jump past the block's end goes on to the next one, and past the last allows the
        // call.
        let block = |&(arch, setrlimit, prlimit64): &(u32, u32, u32)| {
            [
                load(ARCH_OFFSET),
                skip_if_equal(arch, 0, 12),
                load(SYSCALL_OFFSET),
                // `setrlimit(resource, new)` is denied for this resource.
                skip_if_equal(setrlimit, 0, 2),
                load(ARGUMENT_OFFSETS[0]),
                skip_if_equal(RLIMIT_LOCKS, 7, 8),
                // `prlimit64(pid, resource, new, old)` is denied for this resource too, unless it only reads the limit.
                skip_if_equal(prlimit64, 0, 7),
                load(ARGUMENT_OFFSETS[1]),
                skip_if_equal(RLIMIT_LOCKS, 0, 5),
                // It only reads when both halves of the pointer `new` are zero.
                load(ARGUMENT_OFFSETS[2]),
                skip_if_equal(0, 0, 2),
                load(ARGUMENT_OFFSETS[2] + 4),
                skip_if_equal(0, 1, 0),
                allow_if(false),
            ]
        };
        Self(LIMIT_CALLS.iter().flat_map(block).chain([allow_if(true)]).collect())
    }

    /// Installs the filter in the calling thread, for good. This is safe to call between `fork` and `exec`.
    pub fn apply(&self) -> io::Result<()> {
        let program = libc::sock_fprog { len: self.0.len() as u16, filter: self.0.as_ptr().cast_mut() };
        // rustix can set the seccomp mode, but cannot pass a program with it.
        // SAFETY: the kernel copies the program, and does not write to it.
        check_errno(unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) })
    }
}

fn instruction(code: u32, operand: u32, skip_if_true: u8, skip_if_false: u8) -> sock_filter {
    sock_filter { code: code as u16, jt: skip_if_true, jf: skip_if_false, k: operand }
}

/// Loads the 32-bit word at this offset of `seccomp_data`, for the comparisons that follow.
fn load(offset: u32) -> sock_filter {
    instruction(BPF_LD | BPF_W | BPF_ABS, offset, 0, 0)
}

/// Skips `then` instructions if the loaded word is `value`, and `otherwise` instructions if it is not.
fn skip_if_equal(value: u32, then: u8, otherwise: u8) -> sock_filter {
    instruction(BPF_JMP | BPF_JEQ, value, then, otherwise)
}

/// Ends the program, and allows or denies the call.
fn allow_if(is_allowed: bool) -> sock_filter {
    let denial = libc::SECCOMP_RET_ERRNO | libc::EACCES as u32;
    instruction(BPF_RET, if is_allowed { libc::SECCOMP_RET_ALLOW } else { denial }, 0, 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs a filter as the kernel does. A real call would not do, because a kernel may lack the other ABIs.
    fn allows(filter: &SeccompFilter, arch: u32, syscall: u32, arguments: [u64; 3]) -> bool {
        let halves = arguments.into_iter().flat_map(|argument| [argument as u32, (argument >> 32) as u32]);
        let data: Vec<_> = [syscall, arch, 0, 0].into_iter().chain(halves).collect();
        let (mut next, mut loaded) = (0, 0);
        loop {
            let sock_filter { code, jt, jf, k } = filter.0[next];
            next += 1;
            match u32::from(code) {
                BPF_RET => return k == libc::SECCOMP_RET_ALLOW,
                code if code == BPF_JMP | BPF_JEQ => next += usize::from(if loaded == k { jt } else { jf }),
                _ => loaded = data[k as usize / 4],
            }
        }
    }

    #[test]
    fn the_mark_can_be_read_but_not_changed_through_any_abi() {
        let (filter, locks, files) = (SeccompFilter::protect_mark(), 10, 7);
        assert_eq!(LIMIT_CALLS[0], (NATIVE_ARCH.unwrap(), libc::SYS_setrlimit as u32, libc::SYS_prlimit64 as u32));
        for &(arch, setrlimit, prlimit64) in LIMIT_CALLS {
            assert!(!allows(&filter, arch, setrlimit, [locks, 1, 0]));
            assert!(!allows(&filter, arch, prlimit64, [0, locks, 1]));
            assert!(!allows(&filter, arch, prlimit64, [0, locks, 1 << 32]));
            assert!(allows(&filter, arch, prlimit64, [0, locks, 0]));
            assert!(allows(&filter, arch, setrlimit, [files, 1, 0]));
            assert!(allows(&filter, arch, prlimit64, [0, files, 1]));
            assert!(allows(&filter, arch, setrlimit + 1, [locks, locks, 1]));
        }
    }
}
