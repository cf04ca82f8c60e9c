//! Gives freed memory back to the system.
//!
//! glibc keeps it for the thread that first took it, so one large change would set the
//! coordinator's size for good.

/// It locks each of the allocator's arenas in turn, so it is for a quiet moment.
#[cfg_attr(target_env = "gnu", expect(unsafe_code, reason = "it has no safe wrapper"))]
pub fn shrink() {
    // SAFETY: it takes no pointer, and any thread may call it at any time.
    #[cfg(target_env = "gnu")]
    unsafe {
        nix::libc::malloc_trim(0);
    }
}
