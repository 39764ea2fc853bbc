//! What Direct3D 12 says of a device's memory.

#![allow(unsafe_code, reason = "wgpu has no query for budgets")]

use wgpu::hal::api::Dx12;
use windows::Win32::Graphics::Dxgi::DXGI_MEMORY_SEGMENT_GROUP_LOCAL;

use crate::device::heaps::{Budget, RawHeap};

/// DXGI's local segment group, as a heap. It is a card's own memory, or all that an integrated GPU can use.
pub fn heap(adapter: &wgpu::Adapter) -> Option<RawHeap> {
    // SAFETY: the adapter is only queried, and only while it lives.
    let (sizes, now) = unsafe {
        let hal = adapter.as_hal::<Dx12>()?;
        let raw = hal.raw_adapter();
        (raw.GetDesc1().ok()?, raw.query_video_memory_info(DXGI_MEMORY_SEGMENT_GROUP_LOCAL).ok()?)
    };
    let is_discrete = adapter.get_info().device_type == wgpu::DeviceType::DiscreteGpu;
    let size = sizes.DedicatedVideoMemory + if is_discrete { 0 } else { sizes.SharedSystemMemory };
    Some(RawHeap { budget: Some(Budget { limit: now.Budget, used: now.CurrentUsage }), ..RawHeap::local(size as u64) })
}
