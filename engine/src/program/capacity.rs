//! The sizes that executors reserve memory for, and what they answer.

use super::Keeping;

/// How the KV cache stores keys and values.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Default, serde::Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum CacheType {
    /// Half floats.
    #[default]
    F16,
    /// A signed byte each, and a half-float scale for every 32: 53% of the size.
    Q8_0,
}

/// The sizes that an executor reserves memory for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Capacity {
    /// The most positions in one sequence.
    pub context: usize,
    /// The positions that the pools of pages have room for from the start.
    pub reserved: usize,
    /// The most tokens in one step.
    pub batch: usize,
    pub cache_type: CacheType,
}

impl Capacity {
    /// The pools start with room for a whole context.
    pub const fn whole(context: usize, batch: usize, cache_type: CacheType) -> Self {
        Self { context, reserved: context, batch, cache_type }
    }
}

/// The memory that one stage needs on one executor.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct StageBytes {
    pub weights: u64,
    /// One sequence's share of the pool of KV pages or recurrent states.
    pub cache: u64,
    /// The most that one checkpoint moves to the system's RAM: a window's pages, or a recurrent state.
    pub checkpoint: u64,
    /// The kind of its pool, if it has one, and the bytes in one page of that.
    pub page: Option<(Keeping, u64)>,
    /// The size of each scratch buffer. An executor's stages share them, so each is as large as its largest use.
    pub scratch: Vec<u64>,
}

/// The memory that a GPU needs to stream one stage, whose weights and pages the CPU holds.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct StreamedBytes {
    /// The fewest rows in a batch for which it is streamed.
    pub least_rows: usize,
    /// As in [`StageBytes`], and shared with the GPU's own stages.
    pub scratch: Vec<u64>,
    /// The size of each part of the ring. Streamed stages share them in the same way.
    pub ring: Vec<u64>,
}

impl StageBytes {
    /// Counts a pool whose pages have `page_bytes` each.
    pub fn add_pool(&mut self, keeping: Keeping, page_bytes: u64, capacity: Capacity) {
        self.page = Some((keeping, page_bytes));
        self.cache += keeping.share(capacity) as u64 * page_bytes;
        self.checkpoint += keeping.checkpoint_pages() as u64 * page_bytes;
    }
}
