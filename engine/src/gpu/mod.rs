//! The GPU executor, in layers. Each folder imports only from those below it.
//!
//! | Folder | Does |
//! |---|---|
//! | [`tune`] | Times the kernels' variants on this device, and remembers the fastest |
//! | [`check`] | Compares kernels with `f64` arithmetic |
//! | [`execute`] | Holds a model's weights and pools of pages, and turns a batch into commands |
//! | [`queue`] | Submits commands in slices of bounded length, and follows them until they are done |
//! | [`device`] | Opens a device, allocates its buffers and compiles its kernels |
//! | [`lower`] | Turns a stage into a list of dispatches, as plain data and without wgpu |

mod check;
pub mod device;
pub mod execute;
pub mod lower;
mod queue;
mod tune;

pub use check::{KernelCheck, Workbench};
pub use device::ceilings::{Ceilings, ceilings};
pub use device::context::{Context, cannot_wait};
pub use execute::executor::{Executor, Fetched, QueuedStep};
pub use execute::inputs::{Inputs, Start};
pub use execute::paging::PageStaging;
pub use execute::stream::layout::{STREAM_TOKENS, streamed_bytes};
pub use execute::stream::ring::Ring;
pub use execute::weights::Upload;
pub use lower::profile::Profile;
pub use lower::styles::{AttentionStyle, KernelChoice, MatVecStyle, MatmulStyle};
pub use queue::pace::SUBMISSION;
pub use queue::stopwatch::KernelTime;
pub use tune::{PATIENCE, Progress, Setback, Store, Tuning, digest};

use self::device::opened::WGPU_BLOCK_BYTES;
use self::lower::layout::StageLayout;
use crate::Result;
use crate::program::{Capacity, MAX_LOGIT_ROWS, Program, StageBytes};

/// What a device holds whichever stages it has: one of wgpu's blocks each for small buffers, uploads and readback.
pub const FIXED_BYTES: u64 = 3 * WGPU_BLOCK_BYTES;

/// The memory that `stage` needs on a device. A tied embedding is counted as if it were not.
pub fn stage_bytes(program: &Program, stage: usize, capacity: Capacity, profile: &Profile) -> Result<StageBytes> {
    Ok(StageLayout::new(program, stage, false, capacity, profile)?.bytes(capacity))
}

/// The most memory that uploads and readback add: the staging of a load or a checkpoint, and the transfers of two
/// steps.
pub fn transfer_bytes(program: &Program, batch: usize) -> u64 {
    let looked_up: usize = program.tables.iter().map(|table| table.matrix.columns).sum();
    // A head takes two rows for each token.
    let rows = if program.head.is_some() { 3 } else { 2 };
    let step = batch * (rows * program.width + looked_up) + MAX_LOGIT_ROWS * program.vocabulary;
    6 * WGPU_BLOCK_BYTES + 2 * 4 * step as u64
}
