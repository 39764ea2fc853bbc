//! Holds a model's weights and pools of pages on one GPU, and turns each step into commands for the queue.

pub mod executor;
pub mod inputs;
pub mod interleave;
pub mod paging;
pub mod pool;
pub mod resident;
pub mod stream;
pub mod uniforms;
pub mod weights;
