//! Stands for raw Vulkan on systems that have none. No [`Raw`] can be made, so everything goes through wgpu.

use std::time::Duration;

use super::memory::Fault;

pub enum Raw {}

pub struct RawBuffer {
    pub buffer: wgpu::Buffer,
    pub mappable: bool,
}

impl Raw {
    pub fn new(_: &wgpu::Device, _: &wgpu::Queue) -> Option<Self> {
        None
    }

    pub fn allocate(&self, _: &str, _: u64, _: usize, _: bool) -> Result<RawBuffer, Fault> {
        match *self {}
    }

    pub fn fill<T>(&self, _: &mut RawBuffer, _: impl FnOnce(wgpu::WriteOnly<'_, [u8]>) -> T) -> Result<T, Fault> {
        match *self {}
    }

    pub fn signalling<T>(&self, _: u64, _: impl FnOnce() -> T) -> T {
        match *self {}
    }

    pub fn wait(&self, _: u64, _: Duration) -> Result<bool, Fault> {
        match *self {}
    }
}
