//! What Metal says of a device's memory.

#![allow(unsafe_code, reason = "wgpu has no query for budgets")]

use objc2_metal::MTLDevice;
use wgpu::hal::api::Metal;

use crate::device::heaps::{Budget, RawHeap};

/// Metal's working set, as a heap. It is the share of unified memory that the GPU may keep resident, or a card's memory.
pub fn heap(adapter: &wgpu::Adapter) -> Option<RawHeap> {
    // SAFETY: the device is only queried, and only while the adapter lives.
    let hal = unsafe { adapter.as_hal::<Metal>() }?;
    let device = hal.raw_device();
    let size = device.recommendedMaxWorkingSetSize();
    let budget = Budget { limit: size, used: device.currentAllocatedSize() as u64 };
    Some(RawHeap { mappable: device.hasUnifiedMemory(), budget: Some(budget), ..RawHeap::local(size) })
}
