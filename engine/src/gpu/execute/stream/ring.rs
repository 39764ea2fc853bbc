//! The buffers that all streamed stages take turns with, beside the window.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use super::layout::{BufferBytes, STAGING_BUFFERS, are_alike, readback_buffers};
use super::visits::pages_needed;
use crate::Result;
use crate::gpu::device::context::Context;
use crate::gpu::device::memory::{Allocation, Backing};
use crate::gpu::device::pipelines::Pipelines;
use crate::gpu::execute::pool::StagePool;
use crate::gpu::execute::resident::Resident;
use crate::gpu::queue::recorder::ListNumber;
use crate::gpu::queue::transfer::{readback_buffer, upload_buffer};
use crate::program::Capacity;

/// It is empty on a GPU that streams nothing.
#[derive(Default)]
pub struct Ring {
    /// Each streamed stage, with the fewest rows for which it is streamed.
    least_rows: BTreeMap<usize, usize>,
    /// The pool that each stage's pages visit. It has room for one sequence, and stages that are alike share it.
    pub pools: BTreeMap<usize, StagePool>,
    /// The oldest is first. Each is mapped once its list is done.
    pub(super) staging: VecDeque<(Allocation, ListNumber)>,
    /// The readback buffers that are not in use.
    pub(super) readback: Vec<Allocation>,
}

impl Ring {
    pub fn allocate(
        context: &Context,
        pipelines: &mut Pipelines,
        resident: &Resident,
        least_rows: &BTreeMap<usize, usize>,
        capacity: Capacity,
    ) -> Result<Self> {
        let layouts = || least_rows.keys().map(|stage| (*stage, &resident.stages[stage].layout));
        let mut pools = BTreeMap::<usize, StagePool>::new();
        for (stage, layout) in layouts().filter_map(|(stage, layout)| Some((stage, layout.pool.as_ref()?))) {
            let pool = match pools.values().find(|pool| are_alike(&pool.layout, layout)) {
                Some(pool) => pool.clone(),
                None => StagePool::new(context, pipelines, layout, layout.keeping.share(capacity))?,
            };
            pools.insert(stage, pool);
        }
        // wgpu puts a staging buffer in the card's own memory where the host can reach that. Filling it is then the trip
        // over the bus, and the GPU computes meanwhile.
        let buffers = |count, bytes: fn(BufferBytes) -> u64, make: fn(&Context, u64) -> Result<wgpu::Buffer>| {
            let size = layouts().map(|(_, layout)| bytes(BufferBytes::of(layout))).max();
            let each = size.into_iter().cycle().take(count).map(|size| {
                context.require_budget("staging", size)?;
                Ok(context.allocator.count(Backing::Portable(make(context, size)?)))
            });
            each.collect::<Result<Vec<_>>>()
        };
        let staging = buffers(STAGING_BUFFERS, |bytes| bytes.staging, upload_buffer)?;
        Ok(Self {
            least_rows: least_rows.clone(),
            pools,
            staging: staging.into_iter().map(|buffer| (buffer, ListNumber::default())).collect(),
            readback: buffers(readback_buffers(capacity), |bytes| bytes.readback, readback_buffer)?,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.least_rows.is_empty()
    }

    /// Whether `stage` is streamed for a matmul batch that counts as `rows` long, and has these positions of its
    /// sequences. It is not if they need more pages between them than one sequence can.
    pub fn takes(&self, stage: usize, rows: usize, sequences: &[Range<usize>]) -> bool {
        let has_room = |pool: &StagePool| pages_needed(pool.layout.keeping, sequences) <= pool.pages;
        self.least_rows.get(&stage).is_some_and(|&least| rows >= least) && self.pools.get(&stage).is_none_or(has_room)
    }
}
