//! A device's cooperative matrices, and how a matmul shares its work among subgroups.

use minijinja::{Value, context};
use serde::Serialize;

use crate::Projection;
use crate::projection::Stream;
use crate::unroll::{SpanRead, value};

/// The matrices that a device's subgroups multiply, with `f16` factors and `f32` sums.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
pub struct Matrices {
    /// The rows of the left factor and of the sums: `side`, or 8.
    pub height: u32,
    /// Every other side: 8 or 16.
    pub side: u32,
    /// The most lanes that a kernel's subgroups may have.
    pub subgroup: u32,
    /// Whether halves are stored to workgroup memory as 32-bit words.
    pub stages_words: bool,
}

impl Matrices {
    /// The entry point of a kernel that must be given subgroups of 16, on a device that also has larger ones.
    pub const NARROW_ENTRY_POINT: &str = "in_subgroups_of_16";

    /// Whether they are Intel's, whose kernels have that entry point.
    pub fn is_narrow(self) -> bool {
        self.height < self.side
    }
}

/// How a workgroup of the cooperative matmul divides its tile. Every count is a power of two.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
pub struct Tiling {
    /// What it multiplies with.
    pub matrices: Matrices,
    /// The rows of weights in the tile, over all of a part's matrices.
    pub rows: u32,
    /// The spans of each row that are multiplied side by side.
    pub slices: u32,
    /// The rows that one subgroup takes.
    pub share_rows: u32,
    /// The tokens that one subgroup takes.
    pub share_tokens: u32,
    /// Whether the input comes through workgroup memory, a round ahead. There must then be just one slice.
    pub stages_input: bool,
    /// Whether each span's products are summed in `f16`, before they join the `f32` sums.
    pub half_sums: bool,
}

impl Tiling {
    /// The lanes in a workgroup whose tile has this many tokens.
    pub fn threads(&self, tokens: u32) -> u32 {
        let slots = self.rows * self.slices;
        slots.max(slots / self.share_rows * (tokens / self.share_tokens) * self.matrices.subgroup)
    }

    /// How many of the last lanes stage the input. If half of the lanes dequantize nothing, it is left to them.
    pub fn stagers(&self, tokens: u32) -> u32 {
        let (threads, slots) = (self.threads(tokens), self.rows * self.slices);
        if threads == 2 * slots && slots >= 8 * self.matrices.side { slots } else { threads }
    }

    /// The workgroup memory that it declares.
    pub fn shared_bytes(&self, tokens: u32) -> u32 {
        let slots = self.rows * self.slices;
        (slots + if self.stages_input { tokens } else { 0 }) * 144 + self.matrices.side * (slots + 4) * 4
    }

    pub(crate) fn constants(&self, projection: &Projection, tokens: u32) -> Value {
        let (Matrices { height, side, .. }, threads) = (self.matrices, self.threads(tokens));
        let lanes = self.rows / projection.part_matrices();
        context! {
            threads,
            tokens,
            side,
            row_tiles => self.share_rows / height,
            token_tiles => self.share_tokens / side,
            span_tiles => 64 / side,
            stagers => self.stagers(tokens),
            stage_turns => tokens * 8 / self.stagers(tokens),
            finish_turns => (side * lanes).div_ceil(threads),
            signed_bytes => true,
            // The weights become halves again, so nothing is gained by unpacking them exactly.
            rounds_weights => true,
            ..minijinja::value::merge_maps([value(self), projection.constants(lanes, 1, reads)])
        }
    }
}

/// How a lane finds its span. A gate and an up matrix of one format share their code, so that lanes never diverge.
fn reads(streams: &[Stream]) -> Value {
    let read = |stream: &Stream| SpanRead::new(0, stream.index, stream.matrix, "expert_row + row", "span");
    let reads = match streams {
        [gate, up] if gate.matrix.format == up.matrix.format => {
            let at = format!("select({}u, {}u, stream == 1u)", gate.matrix.at, up.matrix.at);
            vec![context! { is_mine => "true", ..value(SpanRead { at, ..read(gate) }) }]
        }
        [only] => vec![context! { is_mine => "true", ..value(read(only)) }],
        _ => Vec::from_iter(
            streams.iter().map(|own| context! { is_mine => format!("stream == {}u", own.index), ..value(read(own)) }),
        ),
    };
    context! { reads }
}
