//! What a page can know of memory: its own, and nothing of the machine's.

use super::HostMemory;
use crate::Result;

/// All that a 32-bit module can address.
const ADDRESS_SPACE: u64 = 1 << 32;
const PAGE_BYTES: u64 = 64 << 10;

pub struct System;

impl System {
    pub fn real() -> Self {
        Self
    }

    pub fn host_memory(&self) -> Result<HostMemory> {
        Ok(HostMemory { total: ADDRESS_SPACE, available: ADDRESS_SPACE - module_bytes() })
    }

    pub fn peak_resident_bytes(&self) -> Option<u64> {
        Some(module_bytes())
    }
}

/// The size of the module's memory, which never shrinks.
fn module_bytes() -> u64 {
    std::arch::wasm32::memory_size(0) as u64 * PAGE_BYTES
}
