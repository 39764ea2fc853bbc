//! The kernel that measures a device.

use minijinja::{Value, context};
use serde::Serialize;

use crate::unroll::value;

const THREADS: u32 = 256;
/// Of 16 bytes, by each lane.
const LOADS: u32 = 16;
const MULTIPLY_ADDS: u32 = 16_384;

/// A kernel that does one thing as fast as the device can.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
pub struct Probe {
    /// Which thing.
    pub task: ProbeTask,
    /// Lanes that read side by side.
    pub tile_rows: u32,
}

/// What a [`Probe`] does.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ProbeTask {
    /// Writes its buffer.
    Fill,
    /// Reads its buffer.
    Read,
    /// Multiplies and adds in registers.
    Multiply,
}

impl Probe {
    /// What one workgroup fills or reads.
    pub const GROUP_BYTES: u64 = (THREADS * LOADS * 16) as u64;
    /// What one workgroup multiplies and adds, counting both.
    pub const GROUP_FLOPS: u64 = (THREADS * MULTIPLY_ADDS * 2) as u64;

    pub(crate) fn constants(&self) -> Value {
        context! { threads => THREADS, loads => LOADS, multiply_adds => MULTIPLY_ADDS, ..value(self) }
    }
}
