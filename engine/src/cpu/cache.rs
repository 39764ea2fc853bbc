//! What a session keeps between steps, and copies of the parts that cannot be rewound.

use std::collections::BTreeMap;
use std::ops::Range;

use super::attention::PAGE;
use crate::Result;
use crate::platform::Buffer;
use crate::program::StageBytes;

/// One session's KV cache and recurrent states.
#[derive(Debug)]
pub struct Cache {
    stages: BTreeMap<usize, Buffer>,
    /// Whether its keys are rotated by a model's factors for long texts.
    pub is_long: bool,
}

/// A copy of every ring, and of one bank of every recurrent state, by stage.
#[derive(Debug)]
pub struct Snapshot(BTreeMap<usize, Buffer>);

pub struct CacheLayout {
    /// The sizes of each stage that has a cache.
    stages: BTreeMap<usize, StageBytes>,
    context: usize,
}

impl Cache {
    pub(super) fn of_stage(&mut self, stage: usize) -> &mut Buffer {
        self.stages.get_mut(&stage).expect("the cache was made by this executor")
    }
}

impl CacheLayout {
    pub fn new(context: usize) -> Self {
        Self { stages: BTreeMap::new(), context }
    }

    pub fn add(&mut self, stage: usize, bytes: StageBytes) {
        self.stages.extend((bytes.cache > 0).then_some((stage, bytes)));
    }

    pub fn new_cache(&self) -> Result<Cache> {
        let buffers = self.stages.iter().map(|(&stage, bytes)| Ok((stage, Buffer::new(bytes.cache)?)));
        Ok(Cache { stages: buffers.collect::<Result<_>>()?, is_long: false })
    }

    /// Copies a cache of `len` tokens. It writes only the system's pages that differ, so that those which neither has
    /// used take no RAM.
    pub fn copy(&self, from: &Cache, len: usize, to: &mut Cache) {
        const SYSTEM_PAGE: usize = 4096;
        for (&stage, bytes) in &self.stages {
            // A cache that needs no checkpoint has every position, in order.
            let used = match bytes.checkpoint {
                0 => bytes.cache as usize / self.context.div_ceil(PAGE) * len.div_ceil(PAGE),
                _ => bytes.cache as usize,
            };
            let (to, from) = (to.of_stage(stage).as_mut_slice::<u8>(), &from.stages[&stage].as_slice::<u8>()[..used]);
            let pages = to[..used].chunks_mut(SYSTEM_PAGE).zip(from.chunks(SYSTEM_PAGE));
            pages.filter(|(to, from)| to != from).for_each(|(to, from)| to.copy_from_slice(from));
        }
    }

    pub fn save(&self, cache: &Cache, bank: usize) -> Result<Snapshot> {
        let copy = |(&stage, bytes): (&usize, &StageBytes)| {
            let mut copy = Buffer::with_large_pages(bytes.checkpoint)?;
            copy.as_mut_slice::<u8>().copy_from_slice(&cache.stages[&stage].as_slice()[saved_part(bytes, bank)]);
            Ok((stage, copy))
        };
        self.stages.iter().filter(|(_, bytes)| bytes.checkpoint > 0).map(copy).collect::<Result<_>>().map(Snapshot)
    }

    pub fn restore(&self, cache: &mut Cache, bank: usize, snapshot: &Snapshot) {
        for (&stage, copy) in &snapshot.0 {
            let part = saved_part(&self.stages[&stage], bank);
            cache.of_stage(stage).as_mut_slice::<u8>()[part].copy_from_slice(copy.as_slice());
        }
    }
}

/// The bytes that a checkpoint copies: all of a ring, or one half of a recurrent state.
fn saved_part(bytes: &StageBytes, bank: usize) -> Range<usize> {
    let len = bytes.checkpoint as usize;
    let start = if bytes.checkpoint == bytes.cache { 0 } else { bank * len };
    start..start + len
}
