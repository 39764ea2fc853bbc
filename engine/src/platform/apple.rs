//! What Apple's systems say of memory.

use super::HostMemory;
use crate::{Error, Result};

pub struct System;

impl System {
    pub fn real() -> Self {
        Self
    }

    pub fn host_memory(&self) -> Result<HostMemory> {
        let mut system = sysinfo::System::new().map_err(|cause| Error::UnknownMemory(cause.to_string()))?;
        system.refresh_memory_specifics(sysinfo::MemoryRefreshKind::nothing().with_ram());
        match (system.total_memory(), system.used_memory()) {
            (0, _) | (_, 0) => Err(Error::UnknownMemory("the kernel gave no count of its pages".into())),
            // "Used" is as in Activity Monitor. The crate's own "available" counts other programs' active pages as free.
            (total, used) => Ok(HostMemory { total, available: total.saturating_sub(used) }),
        }
    }

    #[allow(unsafe_code, reason = "the standard library has no query for memory")]
    pub fn peak_resident_bytes(&self) -> Option<u64> {
        // SAFETY: the structure is all integers, so zeros are a value of it, and it is writable.
        let (status, usage) = unsafe {
            let mut usage: libc::rusage = std::mem::zeroed();
            (libc::getrusage(libc::RUSAGE_SELF, &mut usage), usage)
        };
        // Apple counts this in bytes, where other systems count kibibytes.
        (status == 0).then_some(usage.ru_maxrss as u64)
    }
}
