//! Which device runs each stage.

use std::collections::BTreeMap;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Target {
    /// The GPU at this index among the machine's.
    Gpu(usize),
    Cpu,
}

impl Target {
    /// The GPU that streams the CPU's stages, if any does: the best one.
    pub const STREAMING: Self = Self::Gpu(0);
}

/// The CPU's stages that are streamed for long batches, each with the fewest rows in such a batch.
pub type Streamed = BTreeMap<usize, usize>;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Placement {
    /// The device of each stage.
    pub targets: Vec<Target>,
    pub streamed: Streamed,
    /// Ranks placements, with larger being faster: the worth of the stages on all GPUs, then on each in order.
    pub merit: Vec<u64>,
}

impl Placement {
    pub fn stages_on(&self, target: Target) -> Vec<usize> {
        (0..self.targets.len()).filter(|&stage| self.targets[stage] == target).collect()
    }

    /// Whether `target` has anything beside the input stage.
    pub fn computes_on(&self, target: Target) -> bool {
        self.targets[1..].contains(&target)
    }

    pub fn is_whole_on(&self, target: Target) -> bool {
        self.targets[1..].iter().all(|&other| other == target)
    }
}
