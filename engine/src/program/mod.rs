//! A model as plain data: stages of coarse ops over `[tokens, width]` values.

mod batch;
mod builder;
mod capacity;
mod contents;
mod encoder;
mod head;
mod keeping;
mod op;
mod pooling;
mod reader;
mod rearranged;
mod rope;
mod stage_builder;
mod tower;
mod view;
mod weights;

pub use batch::{
    Arithmetic, Batch, CUT_MULTIPLE, Input, MATVEC_TILE, MAX_GUESS, MAX_LOGIT_ROWS, MAX_SEQUENCES, Outcome, Output,
    PageTable, Pages, Recurrence, Sequence, Wanted, first_rows, rows_of_each,
};
pub use builder::{Builder, MAX_DIMENSION, has_shape};
pub use capacity::{CacheType, Capacity, StageBytes, StreamedBytes};
pub use contents::Contents;
pub use encoder::{Encoder, MAX_ENCODED, scratch_pages};
pub use head::Head;
pub use keeping::{Keeping, PAGE};
pub use op::{
    Activation, Attention, DeltaNet, Experts, Keys, MAX_DELTA_SIZE, MAX_EXPERTS, MAX_HEAD_SIZE, MAX_KEY_SIZE,
    MAX_USED_EXPERTS, Op, Router, TAPS,
};
pub use pooling::{EmbeddingSum, Pooling, Readout};
pub use reader::WeightReader;
pub use rearranged::{Rearranged, Spread};
pub use rope::{Axes, Rope, RopeLayout, Yarn};
pub use stage_builder::{Fusion, StageBuilder};
pub use tower::{Design, ImageLayout, Level, MAX_PATCHES, Merging, PROJECTED_ROWS, Positions, Sizing, Tower};
pub use view::{FIRST_VIEW_TOKEN, Features, Grid, Mutual, Sight, Spot, VIEW_NAME_TOKENS, View};
pub use weights::{LayerNorm, Linear, Matrix, Norm, Selection, Table, Vector, spanning};

/// Every row of a matrix is a multiple of this long, so that kernels need no ragged edge along a row.
pub const WIDTH_MULTIPLE: usize = 32;

/// The most tables that a program leaves in the file.
pub const MAX_TABLES: usize = 2;
/// The longest context. It is far above any model's, and small enough that positions times heads fit a kernel's 32
/// bits.
pub const MAX_CONTEXT: usize = 1 << 22;
/// The most checkpoints that a session keeps.
pub const CHECKPOINTS: usize = 3;

/// What a model computes.
#[derive(Debug, Clone)]
pub struct Program {
    /// The input stage, each layer's stages, then the output stage. Only the residual stream passes between them.
    pub stages: Vec<Stage>,
    /// Tables that stay in the file. If there are any, the input stage is on the CPU, and reads each step's rows.
    pub tables: Vec<Table>,
    /// The width of the residual stream.
    pub width: usize,
    pub vocabulary: usize,
    /// The longest context that the model was trained for, or that its YaRN scaling gives.
    pub context: usize,
    /// The most tokens that must be in one batch, since they see each other both ways.
    pub least_batch: usize,
    /// How hidden states are pooled, if it is a model for embeddings.
    pub pooling: Option<Pooling>,
    pub encoder: Option<Encoder>,
    /// A model that has this has no logits, and its output stage is at most a norm.
    pub readout: Option<Readout>,
    pub head: Option<Head>,
}

/// The part of a model that is placed as a whole. At most one of its ops has a cache or a state.
#[derive(Debug, Clone)]
pub struct Stage {
    pub role: Role,
    /// Op `i` defines `Value(i + 1)`. The last one is the result: the new residual stream, or the logits.
    pub ops: Vec<Op>,
    /// The width of each value.
    pub widths: Vec<usize>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Input,
    /// Mixes tokens, by attention or by recurrence.
    Attention {
        layer: usize,
    },
    FeedForward {
        layer: usize,
    },
    Output,
    /// A norm or a change of width in a [`Head`] or a [`Tower`].
    Bridge,
    /// Takes up to [`PROJECTED_ROWS`] of a tower's merged patches to its model's width.
    Projector,
}

/// An `f32` matrix of `[tokens, width]`, named within its stage.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Value(pub usize);

impl Value {
    /// The residual stream as it enters the stage.
    pub const RESIDUAL: Self = Self(0);
}

impl Program {
    /// The norm that turns the last layer's residual stream into hidden states. BERT's last layer has its own.
    pub fn final_norm(&self) -> Option<&Norm> {
        match self.stages.last()?.ops.first()? {
            Op::RmsNorm { norm, .. } => Some(norm),
            _ => None,
        }
    }

    /// The layers that follow pooling.
    pub fn readout_layers(&self) -> impl Iterator<Item = &Linear> {
        self.readout.iter().flat_map(|readout| &readout.layers)
    }

    /// How many numbers an embedding has.
    pub fn embedding_width(&self) -> usize {
        let last = self.readout_layers().last().map_or(self.width, |linear| linear.matrix.rows);
        if self.pooling == Some(Pooling::Rank) { 1 } else { last }
    }

    /// The most tokens that a text can have before RoPE takes its long factors, if it has any.
    pub fn longest_short_text(&self) -> Option<usize> {
        self.stages.iter().find_map(|stage| Some(stage.attention()?.0.rope.long_factors.as_ref()?.0))
    }

    pub fn embedding(&self) -> &Table {
        match self.stages[0].ops.first() {
            Some(Op::Embed { table }) => table,
            _ => unreachable!("every family's input stage is the embedding"),
        }
    }

    pub fn output_matrix(&self) -> &Matrix {
        self.stages.last().and_then(Stage::last_matrix).expect("a model that has logits has an output matrix")
    }

    /// Whether the embedding is the output matrix too.
    pub fn ties_embedding(&self) -> bool {
        self.stages.first().and_then(Stage::last_matrix) == self.stages.last().and_then(Stage::last_matrix)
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

    /// What it needs memory for, in a program that has this `capacity`.
    pub fn capacity(&self, capacity: Capacity) -> Capacity {
        let most = if self.role == Role::Projector { PROJECTED_ROWS } else { usize::MAX };
        Capacity { batch: capacity.batch.min(most), ..capacity }
    }

    /// The width of the residual stream after it.
    pub fn stream_width(&self) -> usize {
        self.widths[if self.role == Role::Output { Value::RESIDUAL } else { self.result() }.0]
    }

    /// Each op with the value that it defines.
    pub fn definitions(&self) -> impl Iterator<Item = (Value, &Op)> {
        self.ops.iter().enumerate().map(|(index, op)| (Value(index + 1), op))
    }

    pub fn matrices(&self) -> impl Iterator<Item = &Matrix> {
        self.ops.iter().flat_map(Op::matrices)
    }

    /// Its attention, if it has any, and the cache that it reads.
    pub fn attention(&self) -> Option<(&Attention, Keys)> {
        self.ops.iter().find_map(|op| match op {
            Op::Attention { attention, keys, .. } => Some((&**attention, *keys)),
            _ => None,
        })
    }

    fn last_matrix(&self) -> Option<&Matrix> {
        self.matrices().last()
    }
}
