//! The `skillgate` binary, which sets the allocator and runs the library's command line.

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Takes the place of the C library's `fsync` in this program, so that SQLite's commits do not wait for a file's times.
///
/// SQLite calls `fdatasync` itself only when it is compiled with a flag, which `Cargo.toml` has no way to pass. The two
/// are equally safe for a file's content and length, and nothing in the gateway needs its other metadata to be durable.
#[cfg(target_os = "linux")]
#[unsafe(no_mangle)]
extern "C" fn fsync(descriptor: libc::c_int) -> libc::c_int {
    // SAFETY: the call touches no memory, and the kernel checks the descriptor.
    unsafe { libc::fdatasync(descriptor) }
}

fn main() -> std::process::ExitCode {
    skillgate::run()
}
