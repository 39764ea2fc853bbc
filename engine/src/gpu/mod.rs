//! The GPU executor.
//!
//! A stage goes through pure steps first: [`fuse`] joins its ops into jobs, [`layout`] cuts them to fit the device's
//! bindings, and [`schedule`] lists the dispatches, with variants from [`choose`]. The rest owns wgpu objects.

mod cache;
mod ceilings;
mod check;
pub mod choose;
mod command;
mod context;
mod executor;
mod forecast;
mod frame;
mod fuse;
mod inputs;
pub mod job;
pub mod layout;
pub mod memory;
mod opened;
mod pace;
pub mod pack;
pub mod pipelines;
mod profile;
mod recorder;
mod resident;
pub mod schedule;
mod snapshot;
mod stopwatch;
mod timestamps;
mod tune;
pub mod uniforms;
mod vulkan;
pub mod weights;
pub mod work;

pub use cache::Cache;
pub use ceilings::{Ceilings, ceilings};
pub use check::{KernelCheck, Workbench};
pub use choose::{KernelChoice, MatVecStyle, MatmulStyle};
pub use context::Context;
pub use executor::{Executor, Fetch, Ticket};
pub use inputs::Feed;
pub use pace::SUBMISSION;
pub use profile::Profile;
pub use snapshot::{Snapshot, Transfer};
pub use stopwatch::KernelTime;
pub use tune::{PATIENCE, Progress, Setback, Store, Tuning};

use crate::Result;
use crate::program::{Capacity, OUTPUT_ROWS, Program, StageBytes};

/// What a device holds whichever stages it has: one of wgpu's blocks each for small buffers, uploads and readback.
pub const FIXED_BYTES: u64 = 3 * opened::WGPU_BLOCK_BYTES;

/// The memory that `stage` needs on a device. A tied embedding is counted as if it were not.
pub fn stage_bytes(program: &Program, stage: usize, capacity: Capacity, profile: &Profile) -> Result<StageBytes> {
    Ok(layout::StageLayout::new(program, stage, false, capacity, profile)?.bytes())
}

/// The most that uploads and readback can take beside that: the staging of a load or a checkpoint, and two steps'.
pub fn transfer_bytes(program: &Program, batch: usize) -> u64 {
    let looked_up: usize = program.tables.iter().map(|table| table.matrix.columns).sum();
    let step = batch * (2 * program.width + looked_up) + OUTPUT_ROWS * program.vocabulary;
    6 * opened::WGPU_BLOCK_BYTES + 2 * 4 * step as u64
}
