//! Resizes a GPU's pools, copies a page within them, and moves one to the system's RAM and back.
//!
//! A page has a part in the pool of every stage that keeps its state the same way.

use std::ops::Range;
use std::task::{Poll, ready};

use super::executor::Executor;
use super::pool::StagePool;
use crate::Result;
use crate::gpu::device::opened::WGPU_BLOCK_BYTES;
use crate::gpu::lower::fused::ScratchSlot;
use crate::gpu::queue::command::CommandList;
use crate::gpu::queue::recorder::ListNumber;
use crate::gpu::queue::transfer::{Region, TransferBuffers};
use crate::platform::CAN_WAIT;
use crate::program::Keeping;

/// The buffers through which parts of pages go, one at a time.
pub struct PageStaging {
    transfers: TransferBuffers,
    under_way: Option<ListNumber>,
}

impl PageStaging {
    /// The most bytes in one part.
    pub const BYTES: usize = WGPU_BLOCK_BYTES as usize;
}

impl Executor {
    fn pools_of(&self, keeping: Keeping) -> impl Iterator<Item = &StagePool> {
        self.pools.values().filter(move |pool| pool.layout.keeping == keeping)
    }

    pub fn page_bytes(&self, keeping: Keeping) -> usize {
        self.pools_of(keeping).map(|pool| pool.layout.page_bytes() as usize).sum()
    }

    /// Gives the pools room for `pages`, and keeps the first `used`. Each waits until the last one's old buffers are
    /// free, so that only one layer is ever held twice. After an error some may have the new size, and all are whole.
    pub fn resize(&mut self, keeping: Keeping, pages: usize, used: usize) -> Poll<Result<()>> {
        // A browser frees the old buffers in its own time, and a new session there must not have to wait.
        if CAN_WAIT || !self.recorder.has_submitted(self.last_resize) {
            ready!(self.recorder.status(self.last_resize))?;
        }
        let mut left = Vec::from_iter(
            self.pools.values_mut().filter(|pool| pool.layout.keeping == keeping && pool.pages != pages),
        );
        // The budget is asked about the peak, so that a growth which it cannot hold is refused before anything is copied.
        let [old, new] = [None, Some(pages)]
            .map(|size| left.iter().map(move |pool| size.unwrap_or(pool.pages) as u64 * pool.layout.page_bytes()));
        let peak = (new.sum::<u64>() + old.clone().max().unwrap_or(0)).saturating_sub(old.sum());
        self.context.require_budget("cache", peak)?;
        let Some(pool) = left.first_mut() else { return Poll::Ready(Ok(())) };
        let resized = StagePool::new(&self.context, &mut self.pipelines, &pool.layout, pages)?;
        self.last_resize = self.recorder.enqueue(CommandList::of_copies(pool.copies_to(&resized, used)))?;
        **pool = resized;
        self.resize(keeping, pages, used)
    }

    /// Queues a copy of one page to another. wgpu copies nothing within one buffer, so the bytes go by way of scratch,
    /// which holds nothing once the last batch's outputs are all queued.
    pub fn copy_page(&mut self, keeping: Keeping, from: u32, to: u32) -> Result<()> {
        let pairs = self.pools_of(keeping).flat_map(|pool| pool.regions(from).zip(pool.regions(to)));
        let pairs: Vec<_> = pairs.map(|((buffer, from), (_, to))| (buffer.clone(), from, to.start)).collect();
        let scratch = self.resident.scratch(ScratchSlot::Residual).clone();
        let copies = move |encoder: &mut wgpu::CommandEncoder| {
            for (buffer, from, to) in pairs {
                for start in from.clone().step_by(scratch.size() as usize) {
                    let size = scratch.size().min(from.end - start);
                    encoder.copy_buffer_to_buffer(&buffer, start, &scratch, 0, size);
                    encoder.copy_buffer_to_buffer(&scratch, 0, &buffer, to + (start - from.start), size);
                }
            }
        };
        self.recorder.enqueue(CommandList::of_copies(Box::new(copies))).map(drop)
    }

    pub fn page_staging(&self) -> Result<PageStaging> {
        Ok(PageStaging {
            transfers: TransferBuffers::with_size(&self.context, PageStaging::BYTES as u64)?,
            under_way: None,
        })
    }

    /// Fills `into` from a page, from its byte `start` on. It is to be asked again while it is pending.
    pub fn read_page(
        &mut self,
        staging: &mut PageStaging,
        keeping: Keeping,
        page: u32,
        start: usize,
        into: &mut [u8],
    ) -> Poll<Result<()>> {
        let regions = start..start + into.len();
        ready!(self.transfer(staging, |this, transfers| {
            Ok(CommandList::of_copies(transfers.fetch(&this.context, &this.part_of_page(keeping, page, regions))?))
        }))?;
        Poll::Ready(self.context.checked(0, || staging.transfers.receive(&self.context, into)))
    }

    /// The reverse of [`Self::read_page`].
    pub fn write_page(
        &mut self,
        staging: &mut PageStaging,
        keeping: Keeping,
        page: u32,
        start: usize,
        mut bytes: &[u8],
    ) -> Poll<Result<()>> {
        self.transfer(staging, |this, transfers| {
            let writes =
                this.part_of_page(keeping, page, start..start + bytes.len()).into_iter().map(|(buffer, range)| {
                    (
                        buffer,
                        range.start,
                        bytes.split_off(..(range.end - range.start) as usize).expect("the regions add up"),
                    )
                });
            let mut opening = this.context.device.create_command_encoder(&Default::default());
            transfers.send(&this.context, &mut opening, &writes.collect::<Vec<_>>())?;
            Ok(CommandList { opening: Some(opening), commands: Vec::new(), closing: None })
        })
    }

    /// Queues the `list` unless it is under way, and is ready once it is done.
    fn transfer(
        &mut self,
        staging: &mut PageStaging,
        list: impl FnOnce(&Self, &mut TransferBuffers) -> Result<CommandList>,
    ) -> Poll<Result<()>> {
        let number = match staging.under_way {
            Some(number) => number,
            None => self.recorder.enqueue(self.context.checked(0, || list(self, &mut staging.transfers))?)?,
        };
        let status = self.recorder.status(number);
        staging.under_way = status.is_pending().then_some(number);
        status
    }

    /// Where these `bytes` of a page are, counting through its parts in the order of the stages.
    fn part_of_page(&self, keeping: Keeping, page: u32, bytes: Range<usize>) -> Vec<Region<'_>> {
        let mut passed = 0;
        let parts = self.pools_of(keeping).flat_map(|pool| pool.regions(page)).map(|(buffer, range)| {
            let within = |at: usize| range.end.min(range.start + (at as u64).saturating_sub(passed));
            let part = (buffer, within(bytes.start)..within(bytes.end));
            passed += range.end - range.start;
            part
        });
        parts.collect()
    }
}
