//! Copies what a session cannot rewind to the system's RAM, and back.

use std::ops::Range;

use super::cache::Cache;
use super::context::WGPU_BLOCK_BYTES;
use super::executor::Executor;
use super::frame::Frame;
use crate::{Error, Result};

/// A session's rings and recurrent state on one GPU.
pub struct Snapshot(Vec<u8>);

impl Executor {
    pub fn save(&mut self, cache: &Cache, bank: usize) -> Result<Snapshot> {
        let (context, mut saved) = (&*self.context, Vec::new());
        let bytes = stretches(cache, bank).map(|(_, range)| range.end - range.start).sum();
        saved.try_reserve_exact(bytes as usize).map_err(|_| Error::OutOfMemory { device: "the CPU".into(), bytes })?;
        let mut frame = Frame::new(context)?;
        for (buffer, range) in stretches(cache, bank) {
            let start = saved.len();
            saved.resize(start + (range.end - range.start) as usize, 0);
            context.checked(0, || {
                let encoder = context.device.create_command_encoder(&Default::default());
                let fetch = |encoder: &mut _| frame.fetch(context, encoder, buffer, range);
                let submission = self.recorder.submit(context, encoder, &[], fetch)?;
                self.recorder.wait(context, submission)?;
                frame.receive(context, &mut saved[start..])
            })?;
        }
        Ok(Snapshot(saved))
    }

    /// `bank` need not be the one that was saved.
    pub fn restore(&mut self, cache: &mut Cache, bank: usize, snapshot: &Snapshot) -> Result<()> {
        let (context, mut rest) = (&*self.context, &snapshot.0[..]);
        let mut frame = Frame::new(context)?;
        for (buffer, range) in stretches(cache, bank) {
            let bytes = rest.split_off(..(range.end - range.start) as usize).expect("it was saved from such a cache");
            context.checked(0, || {
                let mut encoder = context.device.create_command_encoder(&Default::default());
                frame.send_at(context, &mut encoder, range.start, &[(buffer, bytes)])?;
                let submission = self.recorder.submit(context, encoder, &[], |_| Ok(()))?;
                self.recorder.wait(context, submission)
            })?;
        }
        Ok(())
    }
}

/// What a checkpoint copies, in stretches that keep the staging small.
fn stretches(cache: &Cache, bank: usize) -> impl Iterator<Item = (&wgpu::Buffer, Range<u64>)> {
    cache.pieces.values().flatten().flat_map(move |piece| {
        let range = piece.layout.checkpointed(bank);
        let starts = range.clone().step_by(WGPU_BLOCK_BYTES as usize);
        starts.map(move |start| (piece.allocation.buffer(), start..range.end.min(start + WGPU_BLOCK_BYTES)))
    })
}
