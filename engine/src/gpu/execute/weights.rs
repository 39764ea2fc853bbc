//! A stage's weights on the device, and their one trip there from the file.

use std::collections::VecDeque;
use std::ops::Range;

use rayon::prelude::*;
use wgpu::WriteOnly;

use super::interleave::Source;
use crate::Result;
use crate::gpu::device::context::{Context, Submission};
use crate::gpu::device::memory::Allocation;
use crate::gpu::device::opened::WGPU_BLOCK_BYTES;
use crate::gpu::lower::pack::{Item, Pack};
use crate::gpu::queue::transfer::upload_buffer;
use crate::wgpu_versions::Share;

/// The size of a staging buffer. Being larger than wgpu's blocks, each is really freed when the load ends.
const STAGING_BYTES: u64 = 2 * WGPU_BLOCK_BYTES;
/// One staging buffer is filled while the other is copied.
const STAGING_BUFFERS: usize = 2;

/// One stage's packs on the device. They share large buffers, the slabs, since drivers limit the number of allocations
/// and round each one up.
pub struct Weights {
    slabs: Vec<Allocation>,
    /// Each pack's slab, and its bytes there.
    places: Vec<(usize, Range<u64>)>,
}

impl Weights {
    pub fn allocate(context: &Context, packs: &[Pack]) -> Result<Self> {
        let (mut sizes, mut places) = (Vec::<u64>::new(), Vec::new());
        for pack in packs {
            if sizes.last().is_none_or(|size| size + pack.bytes > context.profile.max_buffer) {
                sizes.push(0);
            }
            let slab = sizes.len() - 1;
            places.push((slab, sizes[slab]..sizes[slab] + pack.bytes));
            sizes[slab] += pack.bytes;
        }
        let slabs = sizes.into_iter().map(|size| context.allocate("weights", size)).collect::<Result<_>>()?;
        Ok(Self { slabs, places })
    }

    pub fn binding(&self, pack: usize) -> wgpu::BindingResource<'_> {
        let (slab, bytes) = &self.places[pack];
        self.slabs[*slab].range(bytes.clone())
    }

    /// Reads `packs` straight into memory that the host can write, and through `ring` into any other.
    pub fn fill(&mut self, packs: &[Pack], source: &dyn Source, ring: &mut StagingRing<'_>) -> Result<()> {
        let context = ring.context;
        for (index, slab) in self.slabs.iter_mut().enumerate() {
            let mut items = Vec::new();
            for (pack, (_, bytes)) in packs.iter().zip(&self.places).filter(|(_, (slab, _))| *slab == index) {
                for (offset, item) in &pack.items {
                    let mut at = bytes.start + offset;
                    for item in item.split_for_reading() {
                        let start = at;
                        at += item.bytes();
                        items.push(Placed { bytes: start..at, item });
                    }
                }
            }
            match (slab.mappable(), &context.raw) {
                (Some(buffer), Some(raw)) => raw
                    .fill(buffer, |memory| write(&items, 0, source, memory))
                    .map_err(|code| context.vulkan_error(code, 0))??,
                _ => ring.upload(&items, source, slab.buffer())?,
            }
        }
        Ok(())
    }
}

/// An item and its bytes in a slab.
struct Placed {
    bytes: Range<u64>,
    item: Item,
}

/// Writes `items` on all cores into `memory`, which stands for the slab from `start` on.
fn write(items: &[Placed], mut start: u64, source: &dyn Source, mut memory: WriteOnly<'_, [u8]>) -> Result<()> {
    let shares = items.iter().map(|placed| {
        let mut share = memory.split_off(..(placed.bytes.end - start) as usize).expect("the items fit");
        share.split_off(..(placed.bytes.start - start) as usize);
        start = placed.bytes.end;
        (&placed.item, Share::new(share))
    });
    // `par_bridge` makes threads take the items in the file's order so that a disk is read from start to end.
    let shares: Vec<_> = shares.collect();
    shares
        .into_iter()
        .par_bridge()
        .try_for_each_init(Vec::new, |spare, (item, share)| item.write(source, spare, share.memory()))
}

/// The staging buffers of one load.
pub struct StagingRing<'a> {
    context: &'a Context,
    /// The buffers in use, oldest first, each with the submission after which it is mapped again.
    busy: VecDeque<(wgpu::Buffer, Submission)>,
}

impl<'a> StagingRing<'a> {
    pub fn new(context: &'a Context) -> Self {
        Self { context, busy: VecDeque::new() }
    }

    fn upload(&mut self, mut items: &[Placed], source: &dyn Source, to: &wgpu::Buffer) -> Result<()> {
        let context = self.context;
        while let Some(first) = items.first() {
            let start = first.bytes.start;
            let count = items.partition_point(|placed| placed.bytes.end - start <= STAGING_BYTES).max(1);
            let (now, later) = items.split_at(count);
            let size = now[count - 1].bytes.end - start;
            let staging = self.take(size.max(STAGING_BYTES))?;
            let submission = context.checked(size, || {
                let mut mapped = staging.get_mapped_range_mut(..).map_err(|error| context.failure(error))?;
                write(now, start, source, mapped.slice(..))?;
                drop(mapped);
                staging.unmap();
                let mut encoder = context.device.create_command_encoder(&Default::default());
                encoder.copy_buffer_to_buffer(&staging, 0, to, start, size);
                encoder.map_buffer_on_submit(&staging, wgpu::MapMode::Write, .., |_| ());
                context.submit([encoder.finish()])
            })?;
            self.busy.push_back((staging, submission));
            items = later;
        }
        Ok(())
    }

    /// A mapped buffer of at least `size` bytes.
    fn take(&mut self, size: u64) -> Result<wgpu::Buffer> {
        if self.busy.len() == STAGING_BUFFERS
            && let Some((buffer, submission)) = self.busy.pop_front()
        {
            self.context.wait(&submission)?;
            if buffer.size() >= size {
                return Ok(buffer);
            }
        }
        upload_buffer(self.context, size)
    }

    /// Waits for the last copies.
    pub fn finish(self) -> Result<()> {
        self.busy.back().map_or(Ok(()), |(_, submission)| self.context.wait(submission))
    }
}
