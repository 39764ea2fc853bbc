//! Which variant of each kernel to use.

use onecopy_shaders::{Attention, Heads, MatVec, Matmul, Tier};

use super::Profile;
use super::layout::Piece;

/// How mat-vec divides its work.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MatVecStyle {
    /// Several lanes share a row, as many as it takes to give every compute unit work.
    Sliced,
    /// The same, with twice the lanes on each row.
    Deep,
    /// A lane has whole rows: the least overhead, where there are rows enough.
    Whole,
}

/// The arithmetic that prefill uses.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MatmulStyle {
    Cooperative,
    Int8,
    Portable,
}

/// The choices that depend on the device.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Styles {
    pub matvec: MatVecStyle,
    pub matmul: MatmulStyle,
}

impl Styles {
    /// The best choice that can be argued from the device's features alone.
    pub fn by_rule(profile: &Profile) -> Self {
        if profile.software {
            // Its cooperative matrices and dot products are emulated.
            return Self { matvec: MatVecStyle::Whole, matmul: MatmulStyle::Portable };
        }
        let matmul = match profile {
            Profile { cooperative: Some(_), .. } => MatmulStyle::Cooperative,
            Profile { fast_dot4: true, .. } => MatmulStyle::Int8,
            _ => MatmulStyle::Portable,
        };
        Self { matvec: MatVecStyle::Sliced, matmul }
    }
}

pub fn knob(name: &str, default: u32) -> u32 {
    std::env::var(name).map_or(default, |v| v.parse().unwrap())
}

pub fn matvec(piece: &Piece, gather: bool, tokens: u32, style: MatVecStyle, profile: &Profile) -> MatVec {
    const THREADS: u32 = 256;
    let projection = piece.projection.clone();
    let row_spans = projection.columns.div_ceil(64);
    let fills = |lanes: &u32| projection.groups(*lanes) >= 2 * profile.compute_units;
    let sliced_lanes = [64, 32].into_iter().find(fills).unwrap_or(16);
    let (lanes, mut most_slices, mut spans) = match style {
        MatVecStyle::Sliced => (sliced_lanes, THREADS / sliced_lanes, 4),
        MatVecStyle::Deep => (16.max(sliced_lanes / 2), THREADS / 16.max(sliced_lanes / 2), 2),
        MatVecStyle::Whole => (knob("L", 128), 1, knob("S", 4)),
    };
    // The code is unrolled over tokens and spans, and 4 spans of floats would not fit in registers.
    if tokens > 1 || !projection.is_integer() {
        spans = 1;
    }
    let rows_per_lane = (knob("R", 1) / projection.part_matrices()).max(1);
    let mut kernel = MatVec { projection, norm: piece.norm, gather, tokens, lanes, rows_per_lane, slices: 1, spans };
    loop {
        // As few slices as finish in the same number of rounds, so that none is idle.
        let runs = row_spans.div_ceil(spans);
        kernel.slices = runs.div_ceil(runs.div_ceil(most_slices));
        if kernel.shared_bytes() <= profile.shared_bytes.min(32 << 10) || most_slices == 1 {
            return kernel;
        }
        most_slices /= 2;
    }
}

pub fn matmul(piece: &Piece, style: MatmulStyle, profile: &Profile) -> Matmul {
    let projection = piece.projection.clone();
    // Two streams a lane halve the loads of the input for each multiply-add.
    let rows_per_lane = (knob("MR", 2) / projection.part_matrices()).max(1);
    // Halves would lose the range or the precision of `f32` weights.
    let fits_halves = projection.matrices().all(|matrix| matrix.format.name != "f32");
    let (tier, tokens) = match (style, profile.cooperative) {
        (MatmulStyle::Cooperative, Some(matrices)) if fits_halves => {
            (Tier::Cooperative { side: matrices.side, subgroup: matrices.largest_subgroup }, 4 * matrices.side)
        }
        (MatmulStyle::Int8, _) if projection.is_integer() => (Tier::Int8 { rows_per_lane }, 16),
        _ => (Tier::Portable { rows_per_lane }, knob("MT", 16)),
    };
    Matmul { projection, tier, tokens }
}

/// `lone` is for a sequence of one token, whose queries are just a group of heads.
pub fn attention(heads: Heads, scale: f32, lone: bool, profile: &Profile) -> Attention {
    let mut most_queries = if lone { 16 } else { 8 };
    loop {
        let queries = if lone { heads.group.div_ceil(heads.group.div_ceil(most_queries)) } else { most_queries };
        let kernel = Attention { heads, scale: scale.into(), append: lone, queries, threads: 128 };
        if kernel.shared_bytes() <= profile.shared_bytes.min(32 << 10) || most_queries == 1 {
            return kernel;
        }
        most_queries /= 2;
    }
}
