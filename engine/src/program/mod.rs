//! A model as plain data: stages of coarse ops over `[tokens, width]` values.

mod builder;
mod rope;
mod weights;

pub use builder::{Builder, StageBuilder};
pub use rope::{Rope, RopeLayout};
pub use weights::{Matrix, Vector};

/// Every width is a multiple of this, so that kernels need no ragged edge along a row.
pub const WIDTH_MULTIPLE: usize = 32;
/// The most dimensions in an attention head.
pub const MAX_HEAD_SIZE: usize = 512;

/// What a model computes.
#[derive(Debug, Clone)]
pub struct Program {
    /// The input stage, each layer's stages, then the output stage. Only the residual stream passes between them.
    pub stages: Vec<Stage>,
    /// Of the residual stream.
    pub width: usize,
    pub vocabulary: usize,
    /// The longest context that the model was trained for.
    pub context: usize,
}

/// The part of a model that is placed as a whole.
#[derive(Debug, Clone)]
pub struct Stage {
    pub role: Role,
    /// Op `i` defines `Value(i + 1)`. The last one is the result: the new residual stream, or the logits.
    pub ops: Vec<Op>,
    /// Of each value.
    pub widths: Vec<usize>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Input,
    Attention { layer: usize },
    FeedForward { layer: usize },
    Output,
}

/// An `f32` matrix of `[tokens, width]`, named within its stage.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Value(pub usize);

impl Value {
    /// The residual stream as it enters the stage.
    pub const RESIDUAL: Self = Self(0);
}

#[derive(Debug, Clone)]
pub enum Op {
    /// Each token's row of `table`.
    Embed { table: Matrix },
    /// `input / sqrt(mean(input²) + epsilon) * gain`
    RmsNorm { input: Value, gain: Vector, epsilon: f32 },
    /// `matrix · input + bias`
    Matmul { input: Value, matrix: Matrix, bias: Option<Vector> },
    /// Rotates `query` and `key`, appends `key` and `value` to the stage's cache, and attends causally over it.
    Attention { query: Value, key: Value, value: Value, attention: Attention },
    /// `activation(gate) * up`
    GatedActivation { gate: Value, up: Value, activation: Activation },
    /// `left + right`
    Add { left: Value, right: Value },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Activation {
    Silu,
}

#[derive(Debug, Clone)]
pub struct Attention {
    pub heads: usize,
    /// Query head `h` reads key and value head `h / (heads / kv_heads)`.
    pub kv_heads: usize,
    pub head_size: usize,
    /// Multiplies each query-key product.
    pub scale: f32,
    pub rope: Rope,
}

/// How cached keys and values are stored.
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
    /// Positions in one session's cache.
    pub context: usize,
    /// Tokens in one step.
    pub batch: usize,
    pub cache_type: CacheType,
}

/// The most rows of logits that one pass over the output stage computes.
pub const OUTPUT_ROWS: usize = 8;

/// One session's consecutive tokens within a step. A step's rows are its sequences' tokens, in order.
#[derive(Debug)]
pub struct Sequence<'a, Cache> {
    pub cache: &'a mut Cache,
    /// Of the first token. The cache holds every earlier position; what it holds from here on is stale.
    pub position: usize,
    pub tokens: usize,
}

/// The memory that one stage needs on one executor.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct StageBytes {
    pub weights: u64,
    /// For one session.
    pub cache: u64,
    /// Of each scratch buffer. An executor's stages share them, so each is as large as its largest use.
    pub scratch: Vec<u64>,
}

impl Program {
    /// Whether the embedding is the output matrix too.
    pub fn ties_embedding(&self) -> bool {
        let last_matrix = |stage: &'_ Stage| stage.ops.iter().rev().find_map(Op::matrix).cloned();
        self.stages.first().and_then(last_matrix) == self.stages.last().and_then(last_matrix)
    }
}

impl Op {
    pub fn inputs(&self) -> Vec<Value> {
        match *self {
            Self::Embed { .. } => vec![],
            Self::RmsNorm { input, .. } | Self::Matmul { input, .. } => vec![input],
            Self::Attention { query, key, value, .. } => vec![query, key, value],
            Self::GatedActivation { gate, up, .. } => vec![gate, up],
            Self::Add { left, right } => vec![left, right],
        }
    }

    pub fn matrix(&self) -> Option<&Matrix> {
        match self {
            Self::Embed { table: matrix } | Self::Matmul { matrix, .. } => Some(matrix),
            _ => None,
        }
    }
}

impl Stage {
    /// The op that defines `value`; none for the incoming residual stream.
    pub fn source(&self, value: Value) -> Option<&Op> {
        self.ops.get(value.0.checked_sub(1)?)
    }

    pub fn result(&self) -> Value {
        Value(self.ops.len())
    }

    /// Each op with the value that it defines.
    pub fn definitions(&self) -> impl Iterator<Item = (Value, &Op)> {
        self.ops.iter().enumerate().map(|(index, op)| (Value(index + 1), op))
    }
}
