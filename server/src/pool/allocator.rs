//! Has the C library give freed memory back to the system.
//!
//! glibc has a heap for each thread, and after a few large allocations each keeps up to 64 MiB that nothing uses.

#![allow(unsafe_code, reason = "the allocator's settings have no safe interface")]

/// Logits are allocated at each step and are smaller than this, so they cost no page faults.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
const MOST_KEPT: libc::c_int = 12 << 20;

/// Limits what the process's allocator keeps for later. Call it before any other thread is started.
pub fn limit_allocator() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    for (setting, value) in
        [(libc::M_MMAP_THRESHOLD, MOST_KEPT), (libc::M_TRIM_THRESHOLD, MOST_KEPT), (libc::M_ARENA_MAX, 4)]
    {
        // SAFETY: the values are within the documented ranges, and no other thread is allocating.
        unsafe { libc::mallopt(setting, value) };
    }
}

pub fn release_unused() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it takes each heap's lock, and touches only free memory.
    unsafe {
        libc::malloc_trim(0);
    }
}
