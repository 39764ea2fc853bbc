//! What the engine asks of the operating system: the clock, threads, memory, and the files or calls that list devices.

mod buffer;
#[cfg(not(windows))]
pub mod linux;
mod private;
mod threads;
#[cfg(windows)]
mod windows;

use std::sync::atomic::{AtomicU64, Ordering};
/// The clock that the engine times itself by.
pub use std::time::Instant;

use serde::Serialize;

pub use self::buffer::Buffer;
#[cfg(not(windows))]
pub use self::linux::System;
pub use self::private::{create_private_file, create_private_folder};
pub use self::threads::{Threads, physical_cores};
#[cfg(windows)]
pub use self::windows::System;
use crate::Result;

/// The system's RAM as this process may use it, in bytes. A firmware carve-out is no part of it.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[non_exhaustive]
pub struct HostMemory {
    /// All the RAM, or the limit of this process's control group if that is less.
    pub total: u64,
    /// What can be had without swapping, counting file cache that the system would give up.
    pub available: u64,
}

/// The system's RAM as of now.
pub fn host_memory() -> Result<HostMemory> {
    System::real().host_memory()
}

/// A number that no other call in this process returns.
pub fn unique_number() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// The most RAM that this process has held at once, if the system says.
pub fn peak_resident_bytes() -> Option<u64> {
    System::real().peak_resident_bytes()
}
