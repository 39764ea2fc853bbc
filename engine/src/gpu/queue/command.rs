//! Dispatches that are bound to their buffers, and the lists in which they are queued.

use std::ops::Range;
use std::sync::Arc;

use crate::gpu::device::memory::Allocation;
use crate::gpu::lower::launch::Launch;
use crate::gpu::lower::workload::Workload;

/// A launch with its pipeline and its buffers bound.
#[derive(Clone)]
pub struct Dispatch {
    pub launch: Arc<Launch>,
    pub pipeline: wgpu::ComputePipeline,
    pub group: wgpu::BindGroup,
}

/// One buffer of a stage's pool of pages, with the bind group through which kernels reach it.
pub struct PoolPiece {
    /// The key-value heads that it has of every page.
    pub heads: Range<u32>,
    pub allocation: Allocation,
    pub group: wgpu::BindGroup,
}

/// One use of a dispatch. While it waits to be submitted its piece of a pool stays allocated, and counted.
pub struct Command {
    pub dispatch: Dispatch,
    pub piece: Option<Arc<PoolPiece>>,
    pub workload: Workload,
}

impl Command {
    pub fn record(&self, pass: &mut wgpu::ComputePass<'_>) {
        pass.set_pipeline(&self.dispatch.pipeline);
        pass.set_bind_group(0, &self.dispatch.group, &[]);
        if let Some(piece) = &self.piece {
            pass.set_bind_group(1, &piece.group, &[]);
        }
        let [x, y, z] = self.workload.grid;
        pass.dispatch_workgroups(x, y, z);
    }
}

/// Records the copies that follow a list's commands.
pub type Closing = Box<dyn FnOnce(&mut wgpu::CommandEncoder) + Send>;

/// Commands that run in order, in one submission or in several.
pub struct CommandList {
    /// An encoder with the copies that come before the commands.
    pub opening: Option<wgpu::CommandEncoder>,
    pub commands: Vec<Command>,
    pub closing: Option<Closing>,
}

impl CommandList {
    /// A list that has only copies.
    pub fn of_copies(closing: Closing) -> Self {
        Self { opening: None, commands: Vec::new(), closing: Some(closing) }
    }
}
