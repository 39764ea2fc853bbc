//! What the engine asks of the operating system: the clock, threads, memory, and the files or calls that list devices.

mod buffer;
mod private;
mod threads;

cfg_select! {
    windows => {
        mod windows;
        pub use self::windows::System;
    }
    apple => {
        mod apple;
        pub use self::apple::System;
    }
    browser => {
        mod browser;
        pub use self::browser::System;
    }
    linux => {
        pub mod linux;
        pub use self::linux::System;
    }
}

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use serde::Serialize;
/// The clock that the engine times itself by. It is the standard one, except in a browser, where that panics.
pub use web_time::Instant;

pub use self::buffer::Buffer;
pub use self::private::{create_private_file, create_private_folder};
pub use self::threads::{Threads, physical_cores};
use crate::Result;

/// Whether a thread can wait for a GPU. A browser tells what its GPU has done only once the page's code has returned.
pub const CAN_WAIT: bool = cfg!(not(browser));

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

/// Finds the most RAM that one piece of work holds, in a process that may have held more before it.
pub struct PeakWatch {
    /// A peak that is no higher than this is an earlier one.
    earlier: u64,
}

impl PeakWatch {
    /// The first watch in a process counts from its start. Only Linux can then forget a peak.
    pub fn start() -> Self {
        static HAS_BEGUN: AtomicBool = AtomicBool::new(false);
        let forget = || cfg!(target_os = "linux") && std::fs::write("/proc/self/clear_refs", "5").is_ok();
        let is_fresh = !HAS_BEGUN.swap(true, Ordering::Relaxed) || forget();
        Self { earlier: if is_fresh { 0 } else { peak_resident_bytes().unwrap_or(0) } }
    }

    /// The peak since its start, if that is known.
    pub fn bytes(&self) -> Option<u64> {
        peak_resident_bytes().filter(|&peak| peak > self.earlier)
    }
}
