//! Holds a model's weights and caches on one GPU, and turns each step into commands for the queue.

pub mod cache;
pub mod executor;
pub mod inputs;
pub mod interleave;
pub mod resident;
pub mod snapshot;
pub mod uniforms;
pub mod weights;
