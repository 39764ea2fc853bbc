//! One open GPU: its buffers, its compiled kernels and its errors. Nothing here knows of a model's ops.

pub mod ceilings;
pub mod context;
mod limits;
pub mod memory;
pub mod opened;
pub mod pipelines;
mod promises;
#[cfg_attr(not(vulkan), path = "vulkan/absent.rs")]
mod vulkan;
