use std::fmt;

use minijinja::{Value, context};
use serde::Serialize;

use crate::compose::compose;
use crate::unroll::{SpanRead, value};
use crate::{
    Attention, DeltaNet, Grouping, Heads, MatVec, Matmul, Matrices, Merge, Norm, Operand, PackedMatrix, Probe, Rotate,
    Route, Rowwise, Tier, TiledAttention, codebooks,
};

/// Logits that one workgroup of [`Kernel::Scan`] summarises.
pub const SAMPLING_CHUNK: u32 = 256;
/// The log-probabilities that [`Kernel::Logprobs`] has room for in each draw: its token's, and the likeliest tokens'.
pub const LOGPROBS: u32 = 21;

/// A finite `f32` that can be a hash key, and is written as a WGSL literal.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Float(u32);

impl From<f32> for Float {
    fn from(value: f32) -> Self {
        Self(value.to_bits())
    }
}

impl From<Float> for f32 {
    fn from(value: Float) -> Self {
        Self::from_bits(value.0)
    }
}

impl Serialize for Float {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{:e}f", f32::from_bits(self.0)))
    }
}

/// The lookup of tokens in some rows of a table.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
pub struct Embed {
    /// The rows of the embedding table that this dispatch holds.
    pub table: PackedMatrix,
    /// The values in one row.
    pub columns: u32,
    /// The rows that are interleaved in one tile of weights.
    pub tile_rows: u32,
    /// The token whose row is first in `table`.
    pub first_row: u32,
    /// The rows in `table`.
    pub rows: u32,
    /// The factor that multiplies every value.
    pub scale: Float,
}

impl Embed {
    fn constants(&self) -> Value {
        let read = value(SpanRead::new(0, 0, self.table, "row", "id.x"));
        let codebooks = codebooks::constants([self.table.format].into_iter(), false);
        context! { read, codebooks, decoders => vec![self.table.format.name], ..value(self) }
    }
}

/// The making of a matmul's input.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Prepare {
    /// The values in one token's row.
    pub columns: u32,
    /// The RMS norm that is applied before the conversion.
    pub norm: Option<Norm>,
    /// The form in which the matmul reads its input.
    pub operand: Operand,
    /// The order in which its rows are written.
    pub order: RowOrder,
}

/// The order of the rows in a matmul's input.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum RowOrder {
    /// Each token has one row.
    ByToken,
    /// The rows are gathered in the order of experts.
    ByExpert {
        /// How many consecutive choices read one row.
        choices_per_input: u32,
    },
    /// Each head has a matrix of its own, and the heads take turns by these tiles.
    ByHead(Grouping),
}

impl Prepare {
    fn constants(&self) -> Value {
        let (choices_per_input, by_head) = match self.order {
            RowOrder::ByToken => (None, None),
            RowOrder::ByExpert { choices_per_input } => (Some(choices_per_input), None),
            RowOrder::ByHead(heads) => (None, Some(heads)),
        };
        let (operand, side, top) = match self.operand {
            Operand::F32 => ("f32", 0, 0),
            Operand::Int8 => ("int8", 0, 0),
            Operand::F16 { side, top } => ("f16", side, top),
        };
        // These are the quads in each of a span's two blocks of 32 values.
        let blocks = value([0..8, 8..16].map(Vec::<u32>::from_iter));
        let (columns, by_head, norm) = (self.columns, value(by_head), value(self.norm));
        context! { columns, operand, side, top, choices_per_input, blocks, by_head, norm }
    }
}

/// A shader with everything that it is specialised for. Each one's file gives its grid and its buffers.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "each is described at the top of its file")]
pub enum Kernel {
    Embed(Embed),
    MatVec(MatVec),
    Prepare(Prepare),
    Matmul(Matmul),
    Append(Heads),
    Attention(Attention),
    Rotate(Rotate),
    TiledAttention(TiledAttention),
    Merge(Merge),
    DeltaNet(DeltaNet),
    DeltaGate(DeltaNet),
    Route(Route),
    Group(Grouping),
    Rowwise(Rowwise),
    Scan { vocabulary: u32 },
    Sample { vocabulary: u32 },
    Logprobs { vocabulary: u32 },
    Probe(Probe),
    Halves,
}

/// How a kernel uses a buffer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Binding {
    /// The buffer is bound as uniforms.
    Uniform,
    /// The buffer is bound as read-only storage.
    Read,
    /// The buffer is bound as writable storage.
    Write,
}

impl Binding {
    /// Bind group 1 of a kernel that keeps state: the heads in a piece of the pool, then its planes.
    pub fn of_pool(planes: usize) -> &'static [Self] {
        &[Self::Uniform, Self::Write, Self::Write, Self::Write][..1 + planes]
    }
}

impl Kernel {
    /// The name that checks and profiles print. It is also the name of its file, except that `sample.wgsl` is `pick`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Embed(_) => "embed",
            Self::MatVec(MatVec { dot4: true, .. }) => "matvec_dot4",
            Self::MatVec(_) => "matvec",
            Self::Prepare(_) => "prepare",
            Self::Matmul(Matmul { tier: Tier::Portable { .. }, .. }) => "matmul",
            Self::Matmul(Matmul { tier: Tier::Int8 { .. }, .. }) => "matmul_int8",
            Self::Matmul(Matmul { tier: Tier::Cooperative(_), .. }) => "matmul_coop",
            Self::Append(_) => "append",
            Self::Attention(_) => "attention",
            Self::Rotate(_) => "rotate",
            Self::TiledAttention(TiledAttention { matrices: None, .. }) => "attention_tiled",
            Self::TiledAttention(_) => "attention_coop",
            Self::Merge(_) => "merge",
            Self::DeltaNet(_) => "delta_net",
            Self::DeltaGate(_) => "delta_gate",
            Self::Route(_) => "route",
            Self::Group(_) => "group",
            Self::Rowwise(_) => "rowwise",
            Self::Scan { .. } => "scan",
            Self::Sample { .. } => "pick",
            Self::Logprobs { .. } => "logprobs",
            Self::Probe(_) => "probe",
            Self::Halves => "halves",
        }
    }

    /// The bindings of each of its bind groups. The second group, where there is one, is a piece of a pool of pages.
    pub fn bind_groups(&self) -> Vec<&'static [Binding]> {
        use Binding::{Read, Uniform, Write};
        let pool = |heads: &Heads| Binding::of_pool(heads.plane_bytes().len());
        let with_latent = |heads: &Heads| 5 + usize::from(heads.inputs.latent.is_some());
        match self {
            Self::Prepare(Prepare { order: RowOrder::ByExpert { .. }, .. }) => vec![&[Read, Read, Write, Read]],
            Self::Embed(_) | Self::Prepare(_) | Self::DeltaGate(_) | Self::Route(_) => vec![&[Read, Read, Write]],
            Self::MatVec(MatVec { projection, .. }) | Self::Matmul(Matmul { projection, .. }) => {
                vec![&[Read, Uniform, Read, Write, Read][..4 + usize::from(projection.has_routes())]]
            }
            Self::Append(heads) => vec![&[Read, Read, Read], pool(heads)],
            Self::Attention(Attention { heads, .. }) => {
                vec![&[Read, Read, Read, Write, Write, Read][..with_latent(heads)], pool(heads)]
            }
            Self::Rotate(Rotate { heads, .. }) => vec![&[Read, Read, Read, Write, Uniform, Read][..with_latent(heads)]],
            Self::TiledAttention(TiledAttention { heads, .. }) => vec![&[Read, Uniform, Read, Write], pool(heads)],
            Self::Merge(_) => vec![&[Read, Read, Read, Write, Write]],
            Self::DeltaNet(_) => vec![&[Read, Read, Read, Write], Binding::of_pool(1)],
            Self::Group(_) => vec![&[Read, Uniform, Write]],
            Self::Rowwise(rowwise) => {
                vec![&[Read, Write, Read, Read, Read, Read, Read, Read][..1 + rowwise.buffers as usize]]
            }
            Self::Scan { .. } => vec![&[Read, Uniform, Write, Write, Read]],
            Self::Sample { .. } => vec![&[Read, Uniform, Write, Write, Write, Write]],
            Self::Logprobs { .. } => vec![&[Read, Uniform, Write, Write, Read, Write]],
            Self::Probe(_) => vec![&[Write, Write]],
            Self::Halves => vec![&[Write]],
        }
    }

    /// Its WGSL, whose entry point is `main`.
    pub fn source(&self) -> String {
        let constants = match self {
            Self::Embed(embed) => embed.constants(),
            Self::MatVec(matvec) => matvec.constants(),
            Self::Prepare(prepare) => prepare.constants(),
            Self::Matmul(matmul) => matmul.constants(),
            Self::Probe(probe) => probe.constants(),
            Self::Halves => context! {},
            Self::Append(heads) => heads.constants(),
            Self::Rotate(rotate) => rotate.constants(),
            Self::TiledAttention(attention) => attention.constants(),
            Self::Merge(merge) => merge.constants(),
            Self::Attention(attention) => attention.constants(),
            Self::DeltaNet(net) | Self::DeltaGate(net) => net.constants(),
            Self::Route(route) => value(route),
            Self::Group(grouping) => value(grouping),
            Self::Rowwise(rowwise) => rowwise.constants(),
            Self::Scan { vocabulary } | Self::Sample { vocabulary } | Self::Logprobs { vocabulary } => {
                context! { vocabulary => *vocabulary, chunk => SAMPLING_CHUNK, logprobs => LOGPROBS }
            }
        };
        compose(if matches!(self, Self::Sample { .. }) { "sample" } else { self.name() }, constants)
    }

    /// The cooperative matrices that it uses, if any.
    pub fn matrices(&self) -> Option<Matrices> {
        match self {
            Self::Matmul(Matmul { tier: Tier::Cooperative(tiling), .. }) => Some(tiling.matrices),
            Self::TiledAttention(attention) => attention.matrices,
            _ => None,
        }
    }

    /// Its SPIR-V, if it uses cooperative matrices. Such a kernel is not valid as WGSL alone.
    pub fn spirv(&self) -> Option<Vec<u32>> {
        self.matrices().map(|matrices| crate::spirv::compile(&self.source(), self.entry_point(), matrices))
    }

    /// The name by which a pipeline is to call it.
    pub fn entry_point(&self) -> &'static str {
        if self.matrices().is_some_and(Matrices::is_narrow) { Matrices::NARROW_ENTRY_POINT } else { "main" }
    }
}

/// Its name, and enough of its formats and shape to tell it from a model's other kernels.
impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())?;
        match self {
            Self::Embed(embed) => write!(f, " {}", embed.table.format.name),
            Self::MatVec(MatVec { projection, tokens: 1, .. }) => write!(f, " {projection}"),
            Self::MatVec(MatVec { projection, tokens, .. }) | Self::Matmul(Matmul { projection, tokens, .. }) => {
                write!(f, " {projection}, tiles of {tokens} tokens")
            }
            Self::Prepare(prepare) => {
                write!(f, " {}{}", prepare.columns, if prepare.norm.is_some() { " with norm" } else { "" })
            }
            Self::Attention(_) => f.write_str(", one token"),
            Self::TiledAttention(attention) => write!(f, ", tiles of {} queries", attention.queries),
            Self::Rowwise(rowwise) => write!(f, " {}, {} terms", rowwise.width, rowwise.terms.len()),
            _ => Ok(()),
        }
    }
}
