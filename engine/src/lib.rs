//! Run GGUF language models on any GPU through wgpu.

mod cpu;
pub mod device;
mod error;
mod load;
mod models;
mod program;

pub use error::{Error, Result};
pub use program::CacheType;
