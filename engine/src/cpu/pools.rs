//! Each stage's pool of KV pages or recurrent states, which all sequences share.
//!
//! A page has a part in the pool of every stage that keeps its state the same way.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::Result;
use crate::platform::Buffer;
use crate::program::Keeping;

/// The pools by stage. They take RAM only as their pages are written.
#[derive(Default)]
pub struct StagePools(BTreeMap<usize, StagePool>);

struct StagePool {
    keeping: Keeping,
    page_bytes: usize,
    memory: Buffer,
}

impl StagePool {
    fn place(&self, page: u32) -> Range<usize> {
        page as usize * self.page_bytes..(page as usize + 1) * self.page_bytes
    }
}

impl StagePools {
    pub(super) fn add(&mut self, stage: usize, keeping: Keeping, page_bytes: u64, pages: usize) -> Result<()> {
        let memory = Buffer::new(page_bytes * pages as u64)?;
        self.0.insert(stage, StagePool { keeping, page_bytes: page_bytes as usize, memory });
        Ok(())
    }

    pub(super) fn of_stage(&mut self, stage: usize) -> &mut Buffer {
        &mut self.0.get_mut(&stage).expect("a stage that keeps state has a pool").memory
    }

    /// One stage's part of a page.
    pub fn page(&self, stage: usize, page: u32) -> &[u8] {
        &self.0[&stage].memory.as_slice()[self.0[&stage].place(page)]
    }

    pub(super) fn page_mut(&mut self, stage: usize, page: u32) -> &mut [u8] {
        let place = self.0[&stage].place(page);
        &mut self.of_stage(stage).as_mut_slice()[place]
    }

    fn of_kind(&mut self, keeping: Keeping) -> impl Iterator<Item = &mut StagePool> {
        self.0.values_mut().filter(move |pool| pool.keeping == keeping)
    }

    pub fn page_bytes(&self, keeping: Keeping) -> usize {
        self.0.values().filter(|pool| pool.keeping == keeping).map(|pool| pool.page_bytes).sum()
    }

    /// Gives the pools room for `pages`, and keeps the first `used`. After an error some may have the new size.
    pub fn resize(&mut self, keeping: Keeping, pages: usize, used: usize) -> Result<()> {
        for pool in self.of_kind(keeping).filter(|pool| pool.memory.as_slice::<u8>().len() != pages * pool.page_bytes) {
            let (mut memory, kept) = (Buffer::new((pages * pool.page_bytes) as u64)?, ..used * pool.page_bytes);
            memory.as_mut_slice::<u8>()[kept].copy_from_slice(&pool.memory.as_slice()[kept]);
            pool.memory = memory;
        }
        Ok(())
    }

    pub fn copy_page(&mut self, keeping: Keeping, from: u32, to: u32) {
        for pool in self.of_kind(keeping) {
            let (from, to) = (pool.place(from), pool.place(to));
            pool.memory.as_mut_slice::<u8>().copy_within(from, to.start);
        }
    }

    /// Calls `each` with every part of a page, and with as many of the next `bytes`.
    pub fn zip_page(&mut self, keeping: Keeping, page: u32, mut bytes: &mut [u8], each: fn(&mut [u8], &mut [u8])) {
        for pool in self.of_kind(keeping) {
            let (place, next) = (pool.place(page), bytes.split_off_mut(..pool.page_bytes).expect("they are a page"));
            each(&mut pool.memory.as_mut_slice()[place], next);
        }
    }
}
