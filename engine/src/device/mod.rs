//! The machine's GPUs: what they are, and which to use.

mod info;

pub use info::{DeviceInfo, DeviceKind, Heap};

/// A Vulkan device that can be opened.
#[derive(Debug, Clone)]
pub struct Gpu {
    pub(crate) info: DeviceInfo,
    pub(crate) adapter: wgpu::Adapter,
}

impl Gpu {
    /// What it is, and its memory when it was found.
    pub fn info(&self) -> &DeviceInfo {
        &self.info
    }
}
