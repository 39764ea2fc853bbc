//! Copies of pages, within the pools and between them and the system's RAM, that wait for their turn.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::task::{Poll, ready};

use super::devices::Devices;
use crate::plan::Target;
use crate::program::Keeping;
use crate::state::StoredPage;
use crate::{Result, gpu};

#[derive(Default)]
pub struct Moves {
    queue: VecDeque<Move>,
    /// Each GPU's staging, by its index. It is taken when a move is asked for, since a refusal then loses nothing.
    staging: BTreeMap<usize, gpu::PageStaging>,
}

enum Move {
    Copy { keeping: Keeping, from: u32, to: u32 },
    Transfer(Transfer),
}

/// Some bytes of one executor's part of a page. A stored page has each GPU's part, and then the CPU's.
struct Transfer {
    keeping: Keeping,
    page: u32,
    target: Target,
    /// Where the bytes start in the executor's part, and where they are in `stored`.
    start: usize,
    place: Range<usize>,
    stored: StoredPage,
    direction: Direction,
}

#[derive(Clone, Copy)]
pub enum Direction {
    ToRam,
    ToPool,
}

impl Moves {
    pub fn copy(&mut self, keeping: Keeping, from: u32, to: u32) {
        self.queue.push_back(Move::Copy { keeping, from, to });
    }

    pub fn transfer(
        &mut self,
        devices: &Devices,
        keeping: Keeping,
        page: u32,
        stored: &StoredPage,
        direction: Direction,
    ) -> Result<()> {
        for (index, gpu) in devices.numbered_gpus() {
            if let Entry::Vacant(entry) = self.staging.entry(index) {
                entry.insert(gpu.page_staging()?);
            }
        }
        let mut at = 0;
        for (target, bytes) in parts(devices, keeping) {
            // A GPU's part goes a little at a time, which keeps its staging small and fits a frame.
            let most = if target == Target::Cpu { bytes } else { gpu::PageStaging::BYTES };
            self.queue.extend((0..bytes).step_by(most).map(|start| {
                let (place, stored) = (at + start..at + bytes.min(start + most), stored.clone());
                Move::Transfer(Transfer { keeping, page, target, start, place, stored, direction })
            }));
            at += bytes;
        }
        Ok(())
    }

    /// Ready once all have been made, or at least queued on a GPU.
    pub fn advance(&mut self, devices: &mut Devices) -> Poll<Result<()>> {
        while let Some(next) = self.queue.front() {
            match *next {
                Move::Copy { keeping, from, to } => {
                    devices.gpus().try_for_each(|gpu| gpu.copy_page(keeping, from, to))?;
                    devices.cpu.pools.copy_page(keeping, from, to);
                }
                Move::Transfer(ref transfer) => ready!(transfer.advance(devices, &mut self.staging))?,
            }
            self.queue.pop_front();
        }
        self.staging.clear();
        Poll::Ready(Ok(()))
    }
}

/// Each executor that has a part of a page, with the bytes of that part.
fn parts(devices: &Devices, keeping: Keeping) -> impl Iterator<Item = (Target, usize)> {
    let gpus = devices.numbered_gpus().map(move |(index, gpu)| (Target::Gpu(index), gpu.page_bytes(keeping)));
    gpus.chain([(Target::Cpu, devices.cpu.pools.page_bytes(keeping))]).filter(|&(_, bytes)| bytes > 0)
}

impl Transfer {
    fn advance(&self, devices: &mut Devices, staging: &mut BTreeMap<usize, gpu::PageStaging>) -> Poll<Result<()>> {
        let Self { keeping, page, target, start, direction, .. } = *self;
        let mut stored = self.stored.bytes();
        let bytes = &mut stored.as_mut_slice()[self.place.clone()];
        let Target::Gpu(index) = target else {
            devices.cpu.pools.zip_page(
                keeping,
                page,
                bytes,
                match direction {
                    Direction::ToRam => |part, stored| stored.copy_from_slice(part),
                    Direction::ToPool => |part, stored| part.copy_from_slice(stored),
                },
            );
            return Poll::Ready(Ok(()));
        };
        let (gpu, staging) = (devices.gpu(index), staging.get_mut(&index).expect("it was taken with the move"));
        let progress = match direction {
            Direction::ToRam => gpu.read_page(staging, keeping, page, start, bytes),
            Direction::ToPool => gpu.write_page(staging, keeping, page, start, bytes),
        };
        progress.map_err(|error| gpu.fatal(error))
    }
}
