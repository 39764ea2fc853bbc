//! Copies a session's cache to another session's, and copies the parts that cannot be rewound to RAM and back.

use std::ops::Range;
use std::task::Poll;

use super::cache::Cache;
use super::executor::Executor;
use crate::gpu::device::opened::WGPU_BLOCK_BYTES;
use crate::gpu::queue::command::CommandList;
use crate::gpu::queue::recorder::ListNumber;
use crate::gpu::queue::transfer::TransferBuffers;
use crate::{Error, Result};

/// A session's rings and recurrent state on one GPU.
#[derive(Default)]
pub struct Snapshot(Vec<u8>);

/// How far the saving or restoring of a snapshot has come.
#[derive(Default)]
pub struct SnapshotCopy {
    stretches: usize,
    bytes: usize,
    transfers: Option<TransferBuffers>,
    /// The list that copies the next stretch, once it is queued.
    under_way: Option<ListNumber>,
}

impl SnapshotCopy {
    /// Takes each stretch in turn: `start` gives its command list, and `finish` is called once that is done. Both are
    /// told its place in the snapshot.
    fn advance<'a>(
        &mut self,
        executor: &mut Executor,
        stretches: impl Iterator<Item = Stretch<'a>>,
        mut start: impl FnMut(&mut TransferBuffers, Stretch<'a>, Range<usize>) -> Result<CommandList>,
        mut finish: impl FnMut(&mut TransferBuffers, Range<usize>) -> Result<()>,
    ) -> Poll<Result<()>> {
        let Executor { context, recorder, .. } = executor;
        for stretch in stretches.skip(self.stretches) {
            let place = self.bytes..self.bytes + (stretch.1.end - stretch.1.start) as usize;
            let mut transfers = self.transfers.take().map_or_else(|| TransferBuffers::new(context), Ok)?;
            let list = match self.under_way.take() {
                Some(list) => list,
                None => recorder.enqueue(context.checked(0, || start(&mut transfers, stretch, place.clone()))?)?,
            };
            if recorder.status(list)?.is_pending() {
                (self.transfers, self.under_way) = (Some(transfers), Some(list));
                return Poll::Pending;
            }
            context.checked(0, || finish(&mut transfers, place.clone()))?;
            (self.transfers, self.stretches, self.bytes) = (Some(transfers), self.stretches + 1, place.end);
        }
        Poll::Ready(Ok(()))
    }
}

impl Executor {
    pub fn save(
        &mut self,
        cache: &Cache,
        bank: usize,
        copy: &mut SnapshotCopy,
        into: &mut Snapshot,
    ) -> Poll<Result<()>> {
        let (context, saved) = (&*self.context.clone(), &mut into.0);
        let bytes = stretches(cache, bank).map(|(_, range)| range.end - range.start).sum();
        let reserved = saved.try_reserve_exact(bytes as usize - saved.len());
        reserved.map_err(|_| Error::OutOfMemory { device: "the CPU".into(), bytes })?;
        let start = |transfers: &mut TransferBuffers, (buffer, range), _| {
            Ok(CommandList {
                opening: None,
                commands: Vec::new(),
                closing: Some(transfers.fetch(context, buffer, range)?),
            })
        };
        let finish = |transfers: &mut TransferBuffers, place: Range<usize>| {
            saved.resize(place.end, 0);
            transfers.receive(context, &mut saved[place])
        };
        copy.advance(self, stretches(cache, bank), start, finish)
    }

    /// Puts back what [`Self::save`] copied. `bank` need not be the one that was saved.
    pub fn restore(
        &mut self,
        cache: &Cache,
        bank: usize,
        copy: &mut SnapshotCopy,
        from: &Snapshot,
    ) -> Poll<Result<()>> {
        let context = &*self.context.clone();
        let start = |transfers: &mut TransferBuffers, (buffer, range): Stretch<'_>, place: Range<usize>| {
            let mut opening = context.device.create_command_encoder(&Default::default());
            transfers.send_at(context, &mut opening, range.start, &[(buffer, &from.0[place])])?;
            Ok(CommandList { opening: Some(opening), commands: Vec::new(), closing: None })
        };
        copy.advance(self, stretches(cache, bank), start, |_, _| Ok(()))
    }

    /// Copies all of one cache to another, and waits for that.
    pub fn copy_cache(&mut self, from: &Cache, to: &mut Cache) -> Result<()> {
        for (from, to) in from.pieces.values().flatten().zip(to.pieces.values().flatten()) {
            let [from, to] = [from, to].map(|piece| piece.allocation.buffer().clone());
            let copy = move |encoder: &mut wgpu::CommandEncoder| encoder.copy_buffer_to_buffer(&from, 0, &to, 0, None);
            let list = CommandList { opening: None, commands: Vec::new(), closing: Some(Box::new(copy)) };
            self.recorder.run(&self.context, list)?;
        }
        Ok(())
    }
}

type Stretch<'a> = (&'a wgpu::Buffer, Range<u64>);

/// What a checkpoint copies, in stretches that keep the staging small.
fn stretches(cache: &Cache, bank: usize) -> impl Iterator<Item = Stretch<'_>> {
    cache.pieces.values().flatten().flat_map(move |piece| {
        let range = piece.layout.checkpointed(bank);
        let starts = range.clone().step_by(WGPU_BLOCK_BYTES as usize);
        starts.map(move |start| (piece.allocation.buffer(), start..range.end.min(start + WGPU_BLOCK_BYTES)))
    })
}
