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
        let allocate = |size| match context.profile.maps_weights {
            true => context.allocate_in_wgpu("weights", size, wgpu::BufferUsages::MAP_WRITE),
            false => context.allocate("weights", size),
        };
        Ok(Self { slabs: sizes.into_iter().map(allocate).collect::<Result<_>>()?, places })
    }

    pub fn binding(&self, pack: usize) -> wgpu::BindingResource<'_> {
        let (slab, bytes) = &self.places[pack];
        self.slabs[*slab].range(bytes.clone())
    }

    /// Reads `packs` straight into memory that the host can write, and through `ring` into any other.
    pub fn fill(&mut self, packs: &[Pack], source: &dyn Source, ring: &mut StagingRing<'_>) -> Result<()> {
        let context = ring.context;
        for (index, slab) in self.slabs.iter_mut().enumerate() {
            let items = items_in(index, &self.places, packs);
            let write_all = |memory: WriteOnly<'_, [u8]>| write(&items, 0, source, memory);
            match (slab.raw_and_mappable(), &context.raw) {
                (Some(buffer), Some(raw)) => {
                    raw.fill(buffer, write_all).map_err(|fault| context.raw_error(fault, 0))??
                }
                _ if context.profile.maps_weights => fill_mapped(context, slab.buffer(), write_all)?,
                _ => ring.upload(&items, source, slab.buffer())?,
            }
        }
        Ok(())
    }

    /// What [`Self::fill`] would write, for a caller that writes it in an order of its own.
    pub fn uploads(&self, packs: &[Pack]) -> impl Iterator<Item = Upload> {
        self.slabs.iter().enumerate().flat_map(|(index, slab)| {
            items_in(index, &self.places, packs)
                .into_iter()
                .map(|placed| Upload { slab: slab.buffer().clone(), placed })
        })
    }
}

/// An item and its bytes in a slab.
struct Placed {
    bytes: Range<u64>,
    item: Item,
}

/// The items of one slab in their order there, each small enough for one read.
fn items_in(slab: usize, places: &[(usize, Range<u64>)], packs: &[Pack]) -> Vec<Placed> {
    let mut items = Vec::new();
    for (pack, (_, bytes)) in packs.iter().zip(places).filter(|(_, (own, _))| *own == slab) {
        for (offset, item) in &pack.items {
            let mut at = bytes.start + offset;
            for item in item.split_for_reading() {
                let start = at;
                at += item.bytes();
                items.push(Placed { bytes: start..at, item });
            }
        }
    }
    items
}

/// Lends `write` all of a buffer that wgpu can map.
fn fill_mapped(
    context: &Context,
    buffer: &wgpu::Buffer,
    write: impl FnOnce(WriteOnly<'_, [u8]>) -> Result<()>,
) -> Result<()> {
    context.checked(0, || {
        let encoder = context.device.create_command_encoder(&Default::default());
        encoder.map_buffer_on_submit(buffer, wgpu::MapMode::Write, .., |_| ());
        context.wait(&context.submit([encoder.finish()])?)?;
        write(buffer.get_mapped_range_mut(..).map_err(|error| context.failure(error))?.slice(..))?;
        buffer.unmap();
        Ok(())
    })
}

/// An item that is yet to be written to its slab.
pub struct Upload {
    slab: wgpu::Buffer,
    placed: Placed,
}

impl Upload {
    pub fn item(&self) -> &Item {
        &self.placed.item
    }

    /// Writes it ahead of the queue's next submission. The vectors are for its bytes in the file and on the device.
    pub fn write(&self, context: &Context, source: &dyn Source, [read, packed]: &mut [Vec<u8>; 2]) -> Result<()> {
        let Placed { bytes, item } = &self.placed;
        packed.resize(item.bytes() as usize, 0);
        item.write(source, read, WriteOnly::from_mut(&mut packed[..]))?;
        context.checked(item.bytes(), || {
            context.queue.write_buffer(&self.slab, bytes.start, packed);
            Ok(())
        })
    }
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
