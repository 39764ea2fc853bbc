//! The tiles of the kernels that take many tokens: matmul and attention.

use onecopy_shaders::{Heads, Matmul, Matrices, Projection, Tier, TiledAttention, Tiling};

use super::choose::shared_budget;
use super::profile::Profile;
use super::styles::{AttentionStyle, MatmulStyle};

/// The most tokens in a matmul's tile.
pub const LONGEST_TILE: u32 = 128;
/// The most queries in attention's tile.
pub const MOST_QUERIES: u32 = 64;
/// The lanes in a workgroup that every device allows.
const MOST_THREADS: u32 = 256;

/// How many tokens a matmul is shaped for. Each shape takes any number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Length {
    Short,
    Medium,
    Long,
}

impl Length {
    pub fn of(tokens: usize) -> Self {
        match tokens {
            ..=16 => Self::Short,
            17..=96 => Self::Medium,
            _ => Self::Long,
        }
    }

    fn usual_tokens(self) -> u32 {
        match self {
            Self::Short => 16,
            Self::Medium => 32,
            Self::Long => 512,
        }
    }
}

/// The matmul for a projection, or `None` if it would leave most of the GPU idle. Register tiles never split a row, so
/// mat-vec, which does, is then faster.
pub fn matmul(projection: &Projection, length: Length, style: MatmulStyle, profile: &Profile) -> Option<Matmul> {
    // Two rows a lane halve the loads of the input for each multiply-add.
    let rows_per_lane = 2 / projection.part_matrices();
    // Halves would lose the range or the precision of `f32` weights.
    let fits_halves = projection.matrices().all(|matrix| matrix.format.name != "f32");
    let (tier, tokens) = match (style, profile.cooperative) {
        (MatmulStyle::Cooperative | MatmulStyle::Halves, Some(matrices)) if fits_halves => {
            // Few tokens are bound by memory, so they keep the more exact sums.
            let half_sums = style == MatmulStyle::Halves && length == Length::Long;
            return Some(cooperative(projection, length, half_sums, matrices, profile));
        }
        (MatmulStyle::Int8, _) if projection.is_integer() => (Tier::Int8 { rows_per_lane }, 16),
        (MatmulStyle::Narrow, _) => (Tier::Portable { rows_per_lane }, 8),
        _ => (Tier::Portable { rows_per_lane }, 16),
    };
    let kernel = Matmul { projection: projection.staging_within(profile.shared_bytes), tier, tokens };
    let fills = kernel.groups() * (length.usual_tokens() / tokens) >= 4 * profile.compute_units;
    (fills || projection.experts.is_some() || style == MatmulStyle::Narrow || profile.software).then_some(kernel)
}

fn cooperative(
    projection: &Projection,
    length: Length,
    half_sums: bool,
    matrices: Matrices,
    profile: &Profile,
) -> Matmul {
    let tokens = match length {
        _ if projection.experts.is_some() => MatmulStyle::Cooperative.expert_tile(),
        Length::Long => LONGEST_TILE.min(8 * matrices.side),
        Length::Short | Length::Medium => length.usual_tokens(),
    };
    // A subgroup has registers for the sums of 64 × 64, or for half as many in two precisions. Intel's have fewer.
    // Subgroups of 32 take half as many too, so that there are lanes to stage the input while the others dequantize.
    let (share_rows, share_tokens) = match (matrices.height, tokens) {
        (8, ..=32) => (16, 16),
        (8, _) => (16, 2 * matrices.side),
        (_, ..=32) => (32, tokens),
        _ => (64, if half_sums || matrices.subgroup == 32 { 32 } else { 64 }),
    };
    let mut tiling =
        Tiling { matrices, rows: 128, slices: 1, share_rows, share_tokens, stages_input: false, half_sums };
    while tiling.threads(tokens) > MOST_THREADS {
        tiling.rows /= 2;
    }
    // Few tokens are bound by memory, which needs every compute unit at work.
    let fills = |rows| projection.groups(rows / projection.part_matrices()) >= 2 * profile.compute_units;
    while length != Length::Long && projection.experts.is_none() && tiling.rows > 32 && !fills(tiling.rows) {
        (tiling.rows, tiling.slices) = (tiling.rows / 2, tiling.slices * 2);
    }
    // Staging the input takes registers, which Intel's lack, workgroup memory, and lanes for a whole tile of it.
    let staged = Tiling { stages_input: true, ..tiling };
    let has_lanes = tiling.threads(tokens) >= 8 * matrices.side;
    if tokens > 32 && !matrices.is_narrow() && has_lanes && staged.shared_bytes(tokens) <= profile.shared_bytes {
        tiling = staged;
    }
    let projection = projection.staging_within(profile.shared_bytes.saturating_sub(tiling.shared_bytes(tokens)));
    Matmul { projection, tier: Tier::Cooperative(tiling), tokens }
}

/// With `is_short`, the step has just a few tokens, and nothing of it may be rounded to halves.
pub fn attention(heads: Heads, scale: f32, is_short: bool, style: AttentionStyle, profile: &Profile) -> TiledAttention {
    let tiles =
        |queries, positions, matrices| TiledAttention { heads, scale: scale.into(), queries, positions, matrices };
    if let (AttentionStyle::Cooperative, false, Some(matrices)) = (style, is_short, profile.cooperative) {
        let lane_sums = if matrices.is_narrow() { 32 } else { 64 };
        let fits = |kernel: &TiledAttention| {
            kernel.shared_bytes() <= profile.shared_bytes.min(48 << 10)
                && kernel.queries * heads.head_size <= lane_sums * kernel.threads()
        };
        let sizes = [(MOST_QUERIES, 64), (MOST_QUERIES, 32), (32, 32)];
        if let Some(kernel) =
            sizes.map(|(queries, positions)| tiles(queries, positions, Some(matrices))).into_iter().find(fits)
        {
            return kernel;
        }
    }
    // A lane has the sums of this many queries, in four dimensions.
    let lane_queries = if profile.has_few_registers { 4 } else { 8 };
    let lanes = if heads.head_size <= 64 { 64 } else { 128 };
    let mut queries =
        (lane_queries << (4 * lanes / heads.head_size).ilog2()).min(if is_short { 16 } else { 4 * lane_queries });
    while tiles(queries, lanes, None).shared_bytes() > shared_budget(profile) {
        queries /= 2;
    }
    tiles(queries, lanes, None)
}

#[cfg(test)]
mod tests {
    use onecopy_shaders::{Decoder, Epilogue, PackedMatrix, Part};

    use super::*;

    fn projection(format: &str, rows: u32, columns: u32) -> Projection {
        let matrix = PackedMatrix { format: Decoder::named(format).unwrap(), at: 0, row_units: 1, bias_at: None };
        let parts = vec![Part { matrices: vec![matrix], rows, output_column: 0 }];
        Projection {
            columns,
            tile_rows: 32,
            parts,
            epilogue: Epilogue::Store,
            output_width: rows,
            experts: None,
            stages_codebooks: false,
        }
    }

    fn card(height: u32, subgroup: u32, compute_units: u32) -> Profile {
        let cooperative = Some(Matrices { height, side: 16, subgroup, stages_words: false });
        Profile { cooperative, compute_units, shared_bytes: 48 << 10, ..Profile::example() }
    }

    /// An RTX 4060, a Radeon RX 7900 XTX and an Arc B580, whose driver does not count its units.
    #[test]
    fn a_down_projection_has_four_passes_for_512_tokens_and_many_workgroups_for_32() {
        for profile in [card(16, 32, 24), card(16, 64, 96), card(8, 16, 96)] {
            for (down, tokens) in [(4096, 14_336), (2048, 8192)].into_iter().flat_map(|down| [(down, 32), (down, 512)])
            {
                let length = Length::of(tokens as usize);
                let kernel = matmul(&projection("q4_k", down.0, down.1), length, MatmulStyle::Cooperative, &profile);
                let (passes, groups) = kernel.map(|kernel| (tokens / kernel.tokens, kernel.groups())).unwrap();
                assert!(passes <= 4 && passes * groups >= profile.compute_units.min(64), "{profile:?}");
            }
        }
    }

    #[test]
    fn a_router_is_left_to_mat_vec() {
        let [router, wide] = [128, 4096].map(|rows| projection("f32", rows, 2048));
        let takes =
            |projection| matmul(projection, Length::Long, MatmulStyle::Cooperative, &card(16, 32, 24)).is_some();
        assert_eq!([takes(&router), takes(&wide)], [false, true]);
    }
}
