//! The kernels that multiply by weights.

use std::fmt;

use minijinja::value::merge_maps;
use minijinja::{Value, context};
use serde::Serialize;

use crate::unroll::{SpanRead, elements, value};
use crate::{Activation, Decoder, DecoderKind, ExpertStack, Float, Tiling, codebooks};

/// A matrix within a dispatch's weights. Offsets count 16-byte chunks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
pub struct PackedMatrix {
    /// The format that its weights are stored in.
    pub format: &'static Decoder,
    /// The offset of its first tile.
    pub at: u32,
    /// The packed units in one row.
    pub row_units: u32,
    /// The offset of its `f32` bias, one value for each row.
    pub bias_at: Option<u32>,
}

/// An RMS norm of a kernel's input.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
pub struct Norm {
    /// The offset of its `f32` gain within the dispatch's weights, in 16-byte chunks.
    pub gain_at: u32,
    /// The constant that is added to the mean square.
    pub epsilon: Float,
}

/// Rows that a projection writes side by side.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize)]
pub struct Part {
    /// One matrix, or a gate and an up matrix.
    pub matrices: Vec<PackedMatrix>,
    /// The rows in each matrix, or in each expert's matrix.
    pub rows: u32,
    /// Where its first row goes in a token's output.
    pub output_column: u32,
}

/// What becomes of a row's product.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase", tag = "kind", content = "by")]
pub enum Epilogue {
    /// The product is the output.
    Store,
    /// The product is added to the output.
    Accumulate,
    /// The gate's product and the up matrix's are combined by this activation.
    Gated(Activation),
    /// The output is the product's GELU.
    Gelu,
    /// The same in GELU's tanh form.
    #[serde(rename = "tanh_gelu")]
    TanhGelu,
    /// The output is `cap * tanh(product / cap)`.
    Softcap(Float),
}

/// Matrices that read one input and write one output.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Projection {
    /// The input's width, a multiple of 32.
    pub columns: u32,
    /// The rows that are interleaved in one tile of weights: 8, 16 or 32.
    pub tile_rows: u32,
    /// There is at least one part, and each has as many matrices as the epilogue takes.
    pub parts: Vec<Part>,
    /// What becomes of each product.
    pub epilogue: Epilogue,
    /// The output's width.
    pub output_width: u32,
    /// The experts that it holds, if its one part is a stack of them.
    pub experts: Option<ExpertStack>,
    /// Whether each workgroup copies the formats' codebooks to its own memory. If not, they are read where they lie: at
    /// the start of the weights, in the order in which the matrices first need them.
    pub stages_codebooks: bool,
}

impl Projection {
    /// Every matrix of every part.
    pub fn matrices(&self) -> impl Iterator<Item = &PackedMatrix> {
        self.parts.iter().flat_map(|part| &part.matrices)
    }

    /// Whether it binds the tokens' choices of experts.
    pub fn has_routes(&self) -> bool {
        self.experts.is_some_and(|stack| stack.heads.is_none())
    }

    /// The matrices in one part: two if it is gated, and otherwise one.
    pub fn part_matrices(&self) -> u32 {
        self.parts[0].matrices.len() as u32
    }

    /// The workgroups that are needed when each takes `rows` rows of one part.
    pub fn groups(&self, rows: u32) -> u32 {
        self.parts.iter().map(|part| part.rows.div_ceil(rows)).sum()
    }

    /// Whether every format dequantizes to bytes.
    pub fn is_integer(&self) -> bool {
        self.matrices().all(|matrix| matrix.format.kind != DecoderKind::Float)
    }

    /// The same, with its codebooks staged if it has any and they take no more than `room` bytes.
    #[must_use]
    pub fn staging_within(&self, room: u32) -> Self {
        let staged = Self { stages_codebooks: true, ..self.clone() };
        Self { stages_codebooks: (1..=room).contains(&staged.shared_bytes()), ..staged }
    }

    /// The workgroup memory that its codebooks take.
    pub fn shared_bytes(&self) -> u32 {
        if self.stages_codebooks { 4 * codebooks::words(self.matrices().map(|matrix| matrix.format)) } else { 0 }
    }

    fn formats(&self) -> Vec<&'static str> {
        let mut names: Vec<_> = self.matrices().map(|matrix| matrix.format.name).collect();
        names.sort_unstable();
        names.dedup();
        names
    }

    /// What `common/projection.wgsl` takes. `unroll` adds the kernel's own constants to each part, given its streams.
    pub(crate) fn constants(&self, lanes: u32, rows_per_lane: u32, unroll: impl Fn(&[Stream]) -> Value) -> Value {
        let mut end_group = 0;
        let parts = self.parts.iter().enumerate().map(|(index, part)| {
            let first_group = end_group;
            end_group += part.rows.div_ceil(lanes * rows_per_lane);
            let streams = (0..rows_per_lane).flat_map(|row| part.matrices.iter().map(move |&matrix| (row, matrix)));
            let streams =
                Vec::from_iter((0..).zip(streams).map(|(index, (row, matrix))| Stream { index, row, matrix }));
            let rest = merge_maps([value(part), unroll(&streams)]);
            context! { index, first_group, end_group, last_row => part.rows - 1, streams => value(&streams), ..rest }
        });
        context! {
            lanes,
            rows_per_lane,
            streams => rows_per_lane * self.part_matrices(),
            decoders => self.formats(),
            codebooks => codebooks::constants(self.matrices().map(|matrix| matrix.format), self.stages_codebooks),
            stages_codebooks => self.shared_bytes() > 0,
            parts => parts.collect::<Value>(),
            columns => self.columns,
            tile_rows => self.tile_rows,
            output_width => self.output_width,
            experts => value(self.experts),
            epilogue => value(self.epilogue),
            biased => self.matrices().any(|matrix| matrix.format.biased),
        }
    }
}

/// One row of one matrix, as a lane sees it. A lane has a stream, and so a sum, for each of its rows and matrices.
#[derive(Serialize)]
pub struct Stream {
    pub index: u32,
    /// Which of the lane's rows it is.
    pub row: u32,
    pub matrix: PackedMatrix,
}

/// Its formats, then its rows by its columns: `q4_k+q6_k 3072×2048`.
impl fmt::Display for Projection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows = self.groups(1) * self.part_matrices();
        let kind = if self.has_routes() { "experts" } else { "heads" };
        let experts = self.experts.map(|stack| format!(" of {} {kind}", stack.count)).unwrap_or_default();
        write!(f, "{} {rows}×{}{experts}", self.formats().join("+"), self.columns)
    }
}

/// The arithmetic that a matmul uses.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Tier {
    /// `f32` register tiles.
    Portable {
        /// The rows of each matrix that one lane takes.
        rows_per_lane: u32,
    },
    /// Register tiles of packed int8 dot products, for formats that dequantize to bytes.
    Int8 {
        /// The rows of each matrix that one lane takes.
        rows_per_lane: u32,
    },
    /// `f16` cooperative matrices with `f32` sums.
    Cooperative(Tiling),
}

/// The form in which a matmul reads its input.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Operand {
    /// Plain `f32` rows, as every other kernel reads them.
    F32,
    /// Signed bytes, with a scale for every 32 and sums for the biases.
    Int8,
    /// Halves in square tiles, which a cooperative matrix loads whole.
    F16 {
        /// The side of a tile.
        side: u32,
        /// Each token is scaled so that its largest value is just below this power of two.
        top: u32,
    },
}

impl Operand {
    /// The bytes that one token's row takes in this form.
    pub fn row_bytes(self, columns: u32) -> u32 {
        match self {
            Self::F32 => 4 * columns,
            Self::Int8 => 96 * columns.div_ceil(64),
            Self::F16 { side, .. } => 2 * (columns.next_multiple_of(64) + side),
        }
    }
}

/// A projection of many tokens, which is the kernel of prefill.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Matmul {
    /// The matrices that it multiplies by, and what becomes of the products.
    pub projection: Projection,
    /// The arithmetic that it uses.
    pub tier: Tier,
    /// The tokens in a workgroup's tile. The input must have room for a whole last tile.
    pub tokens: u32,
}

impl Matmul {
    /// The form of its input.
    pub fn operand(&self) -> Operand {
        match self.tier {
            Tier::Portable { .. } => Operand::F32,
            Tier::Int8 { .. } => Operand::Int8,
            // A half holds the sum of 64 products of inputs below 8 with weights up to 127.
            Tier::Cooperative(Tiling { matrices, half_sums, .. }) => {
                Operand::F16 { side: matrices.side, top: if half_sums { 3 } else { 14 } }
            }
        }
    }

    /// Its workgroups for one tile of tokens.
    pub fn groups(&self) -> u32 {
        let (lanes, rows_per_lane) = self.rows();
        self.projection.groups(lanes * rows_per_lane)
    }

    fn rows(&self) -> (u32, u32) {
        match self.tier {
            Tier::Portable { rows_per_lane } | Tier::Int8 { rows_per_lane } => (64, rows_per_lane),
            Tier::Cooperative(tiling) => (tiling.rows / self.projection.part_matrices(), 1),
        }
    }

    pub(crate) fn constants(&self) -> Value {
        match self.tier {
            Tier::Cooperative(tiling) => tiling.constants(&self.projection, self.tokens),
            Tier::Portable { .. } => {
                let quarters = (0..4).map(|at| context! { column => 16 * at, quads => elements(4 * at..4 * at + 4) });
                context! { quarters => quarters.collect::<Value>(), ..self.register_tile_constants() }
            }
            Tier::Int8 { .. } => {
                // Each half of a span has a scale of the input's, and two quarters: `a` and `b`.
                let halves = (0..2).map(|index| context! { index, a => 2 * index, b => 2 * index + 1 });
                context! { dot4 => true, signed_bytes => true, halves => halves.collect::<Value>(), ..self.register_tile_constants() }
            }
        }
    }

    fn register_tile_constants(&self) -> Value {
        let (lanes, rows_per_lane) = self.rows();
        let read = |&Stream { index, matrix, .. }: &Stream| {
            value(SpanRead::new(index, index, matrix, &format!("expert_row + row_{index}"), "span"))
        };
        let row = |streams: &[Stream]| {
            let sums = |token| Vec::from_iter(streams.iter().map(|stream| format!("sums[{token}][{}]", stream.index)));
            let sums = (0..self.tokens).map(|token| sums(token).join(", "));
            context! { index => streams[0].row, stream => streams[0].index, sums => sums.collect::<Value>() }
        };
        let shared = self.projection.constants(lanes, rows_per_lane, |streams| {
            let lane_rows = streams.chunk_by(|a, b| a.row == b.row).map(row).collect::<Value>();
            context! { lane_rows, reads => streams.iter().map(read).collect::<Value>() }
        });
        context! { tokens => self.tokens, ..shared }
    }
}
