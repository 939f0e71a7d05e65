//! Makes the process's size follow what it uses, so that the budget bounds what an operator sees.
//!
//! Both allocators keep freed memory for reuse by default: mimalloc for seconds and until its next busy moment, and the
//! C library's, which SQLite uses, for good.

/// A freed block of this size or more goes back to the system at once.
const LARGE_BLOCK_BYTES: i32 = 1 << 20;

/// Call this when the gateway starts.
pub fn return_large_blocks_at_once() {
    // SAFETY: both calls only set a number that their allocator reads later.
    unsafe {
        let kibibytes = (LARGE_BLOCK_BYTES / 1024).into();
        libmimalloc_sys::mi_option_set(libmimalloc_sys::mi_option_arena_purge_immediate_size, kibibytes);
        #[cfg(target_env = "gnu")]
        libc::mallopt(libc::M_MMAP_THRESHOLD, LARGE_BLOCK_BYTES);
    }
}

/// Gives the system back the memory that has been freed.
pub fn return_freed_memory() {
    // SAFETY: both allocators allow these calls on any thread and at any time.
    unsafe {
        libmimalloc_sys::mi_collect(true);
        #[cfg(target_env = "gnu")]
        libc::malloc_trim(0);
    }
}
