//! One open GPU: its buffers, its compiled kernels and its errors. Nothing here knows of a model's ops.

pub mod ceilings;
pub mod context;
mod creation;
mod limits;
pub mod memory;
pub mod opened;
pub mod pipelines;
mod vulkan;
