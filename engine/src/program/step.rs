//! What executors are told about a step and its sizes, and what they answer about memory.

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
    /// The positions in one session's KV cache.
    pub context: usize,
    /// The most tokens in one step.
    pub batch: usize,
    pub cache_type: CacheType,
}

/// The most tokens in a step that a GPU's mat-vec kernels take. A lane keeps each token's sums in registers, so a
/// longer step goes through the matmul kernels.
pub const MAX_MATVEC_TOKENS: usize = 8;

/// The most rows of logits that one run of the output stage computes. Each row is as long as the vocabulary, and the
/// output stage has only mat-vec kernels. `step.wgsl` has room for just this many.
pub const MAX_LOGIT_ROWS: usize = 8;
const _: () = assert!(MAX_LOGIT_ROWS == 8 && MAX_LOGIT_ROWS <= MAX_MATVEC_TOKENS);

/// The most sequences that the scheduler puts in one step, since each of them may need a row of logits.
pub const MAX_STEP_SEQUENCES: usize = MAX_LOGIT_ROWS;

/// One session's consecutive tokens within a step. A step's rows are its sequences' tokens, in order.
#[derive(Debug)]
pub struct Sequence<'a, Cache> {
    pub cache: &'a mut Cache,
    /// The position of the first token. The cache holds the earlier positions; what it holds from here on is stale.
    pub position: usize,
    pub tokens: usize,
    /// Recurrent state has banks 0 and 1. A step reads this one (as zeros at position 0) and writes the other, so a
    /// step that fails or turns out unwanted has changed nothing.
    pub bank: usize,
}

/// The memory that one stage needs on one executor.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct StageBytes {
    pub weights: u64,
    /// One session's KV cache or recurrent state.
    pub cache: u64,
    /// What one checkpoint copies of the cache to the system's RAM: a ring, or a bank of recurrent state.
    pub checkpoint: u64,
    /// The size of each scratch buffer. An executor's stages share them, so each is as large as its largest use.
    pub scratch: Vec<u64>,
}
