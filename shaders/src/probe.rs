//! The kernel that measures a device.

use minijinja::{Value, context};
use serde::Serialize;

use crate::unroll::value;

const THREADS: u32 = 256;
/// The loads of 16 bytes that each lane makes.
const LOADS: u32 = 16;
const MULTIPLY_ADDS: u32 = 16_384;

/// A kernel that does one thing as fast as the device can.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
pub struct Probe {
    /// The thing that is measured.
    pub task: ProbeTask,
    /// The lanes that read side by side, as they do in a tile of weights.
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
    /// The bytes that one workgroup fills or reads.
    pub const GROUP_BYTES: u64 = (THREADS * LOADS * 16) as u64;
    /// The operations of one workgroup, with a multiply-add counted as two.
    pub const GROUP_FLOPS: u64 = (THREADS * MULTIPLY_ADDS * 2) as u64;

    pub(crate) fn constants(&self) -> Value {
        context! { threads => THREADS, loads => LOADS, multiply_adds => MULTIPLY_ADDS, ..value(self) }
    }
}
