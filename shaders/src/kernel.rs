use std::fmt;

use minijinja::value::Serde;
use minijinja::{Value, context};
use serde::Serialize;

use crate::compose::compose;
use crate::{Attention, Heads, MatVec, Matmul, Norm, Operand, PackedMatrix, Probe, Tier};

/// Logits that one workgroup of [`Kernel::Scan`] summarises.
pub const SAMPLING_CHUNK: u32 = 256;

/// A finite `f32` that can be a hash key, and is written as a WGSL literal.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Float(u32);

impl From<f32> for Float {
    fn from(value: f32) -> Self {
        Self(value.to_bits())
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
    /// Those rows.
    pub table: PackedMatrix,
    /// A row's length.
    pub columns: u32,
    /// Rows interleaved in one tile.
    pub tile_rows: u32,
    /// The token whose row is first.
    pub first_row: u32,
    /// How many there are.
    pub rows: u32,
}

/// The making of a matmul's input.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Prepare {
    /// A row's length.
    pub columns: u32,
    /// Applied first.
    pub norm: Option<Norm>,
    /// The form to write.
    pub operand: Operand,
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
    Merge(Heads),
    Scan { vocabulary: u32 },
    Pick { vocabulary: u32 },
    Probe(Probe),
}

/// How a kernel uses a buffer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Binding {
    /// As uniforms.
    Uniform,
    /// As read-only storage.
    Read,
    /// As writable storage.
    Write,
}

impl Binding {
    /// Bind group 1 of a kernel that uses a cache: the sequence, then the cache's planes.
    pub fn of_cache(heads: &Heads) -> &'static [Self] {
        &[Self::Uniform, Self::Write, Self::Write, Self::Write][..1 + heads.plane_bytes().len()]
    }
}

impl Kernel {
    /// The name of its file.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Embed(_) => "embed",
            Self::MatVec(_) => "matvec",
            Self::Prepare(_) => "prepare",
            Self::Matmul(Matmul { tier: Tier::Portable { .. }, .. }) => "matmul",
            Self::Matmul(Matmul { tier: Tier::Int8 { .. }, .. }) => "matmul_int8",
            Self::Matmul(Matmul { tier: Tier::Cooperative { .. }, .. }) => "matmul_coop",
            Self::Append(_) => "append",
            Self::Attention(_) => "attention",
            Self::Merge(_) => "merge",
            Self::Scan { .. } => "scan",
            Self::Pick { .. } => "pick",
            Self::Probe(_) => "probe",
        }
    }

    /// The bindings of each of its bind groups. The second group, where there is one, belongs to a session.
    pub fn bind_groups(&self) -> Vec<&'static [Binding]> {
        use Binding::{Read, Uniform, Write};
        match self {
            Self::Embed(_) | Self::Prepare(_) => vec![&[Read, Read, Write]],
            Self::MatVec(_) | Self::Matmul(_) => vec![&[Read, Uniform, Read, Write]],
            Self::Append(heads) => vec![&[Read, Read], Binding::of_cache(heads)],
            Self::Attention(attention) => vec![&[Read, Read, Write, Write], Binding::of_cache(&attention.heads)],
            Self::Merge(heads) => vec![&[Read, Write], Binding::of_cache(heads)],
            Self::Scan { .. } => vec![&[Read, Write, Write]],
            Self::Pick { .. } => vec![&[Read, Write, Write, Write, Write]],
            Self::Probe(_) => vec![&[Write, Write]],
        }
    }

    /// Its WGSL, whose entry point is `main`.
    pub fn source(&self) -> String {
        let constants = match self {
            Self::Embed(embed) => context! { decoders => vec![embed.table.format.name], ..Value::from(Serde(embed)) },
            Self::MatVec(matvec) => matvec.constants(),
            Self::Prepare(Prepare { columns, norm, operand }) => {
                let (operand, side) = match *operand {
                    Operand::F32 => ("f32", 0),
                    Operand::Int8 => ("int8", 0),
                    Operand::F16 { side } => ("f16", side),
                };
                let decoders = Vec::<&str>::new();
                context! { columns => *columns, norm => Value::from(Serde(norm)), operand, side, decoders, tile_rows => 8 }
            }
            Self::Matmul(matmul) => matmul.constants(),
            Self::Probe(probe) => probe.constants(),
            Self::Append(heads) | Self::Merge(heads) => context! { heads => Value::from(Serde(heads)) },
            Self::Attention(attention) => Value::from(Serde(attention)),
            Self::Scan { vocabulary } | Self::Pick { vocabulary } => {
                context! { vocabulary => *vocabulary, chunk => SAMPLING_CHUNK }
            }
        };
        compose(self.name(), constants)
    }
}

/// Its name, and enough of its formats and shape to tell it from a model's other kernels.
impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())?;
        match self {
            Self::Embed(embed) => write!(f, " {}", embed.table.format.name),
            Self::MatVec(MatVec { projection, tokens: 1, .. }) | Self::Matmul(Matmul { projection, .. }) => {
                write!(f, " {projection}")
            }
            Self::MatVec(MatVec { projection, tokens, .. }) => write!(f, " {projection}, up to {tokens} tokens"),
            Self::Prepare(prepare) => {
                write!(f, " {}{}", prepare.columns, if prepare.norm.is_some() { " with norm" } else { "" })
            }
            Self::Attention(attention) => f.write_str(if attention.append { ", one token" } else { ", tiled" }),
            Self::Append(_) | Self::Merge(_) | Self::Scan { .. } | Self::Pick { .. } | Self::Probe(_) => Ok(()),
        }
    }
}
