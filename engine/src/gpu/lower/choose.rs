//! The shapes of the kernels that take one token or a few: mat-vec and the attention of decode.

use onecopy_shaders::{Attention, Heads, MatVec};

use super::fused::{Project, ScratchSlot};
use super::pack::ProjectionPiece;
use super::profile::Profile;
use super::splits::TILE;
use super::styles::MatVecStyle;

/// More workgroup memory than this would leave a compute unit with too few workgroups.
pub fn shared_budget(profile: &Profile) -> u32 {
    profile.shared_bytes.min(32 << 10)
}

pub fn matvec(op: &Project, piece: &ProjectionPiece, tokens: u32, style: MatVecStyle, profile: &Profile) -> MatVec {
    const THREADS: u32 = 256;
    let (projection, gather) = (piece.projection.clone(), op.output == ScratchSlot::Logits);
    let row_spans = projection.columns.div_ceil(64);
    let fills = |lanes: &u32| projection.groups(*lanes) * op.rows_per_token() as u32 >= 2 * profile.compute_units;
    let widest = [64, 32].into_iter().find(fills).unwrap_or(16);
    // A lane holds the loads of a whole round, so a gated part has fewer spans.
    let spans = match (projection.part_matrices(), profile.has_few_registers) {
        (1, _) => 4,
        (_, false) => 2,
        (_, true) => 1,
    };
    let (lanes, threads, spans) = match style {
        MatVecStyle::Sliced => (widest, THREADS, spans),
        MatVecStyle::Deep => (16.max(widest / 2), THREADS, 1.max(spans / 2)),
        MatVecStyle::Whole => (128, 128, 4),
    };
    // The code is unrolled over tokens and spans, and several spans of floats would not fit in registers.
    // Nor does a whole short row: given one run and no slices, AMD's compiler decodes all of it first, and spills.
    let is_one_run = row_spans <= spans && threads > lanes;
    let spans = if tokens > 1 || !projection.is_integer() || is_one_run { 1 } else { spans };
    // One token needs dot products only on a card whose memory outruns its conversions, so timing decides. One style stays
    // in `f32`, in case a driver gets them wrong. With a codebook, weights are so small that most cards' memory does.
    let has_codebook = projection.matrices().any(|matrix| matrix.format.codebook_words > 0);
    let wants_dot4 = style == MatVecStyle::Deep || style == MatVecStyle::Sliced && (tokens > 1 || has_codebook);
    let dot4 = wants_dot4 && profile.fast_dot4 && projection.is_integer();
    let mut kernel = MatVec { projection, norm: piece.norm, gather, tokens, lanes, slices: 1, spans, dot4 };
    kernel.projection = kernel.projection.staging_within(shared_budget(profile).saturating_sub(kernel.shared_bytes()));
    let mut most_slices = threads / lanes;
    loop {
        // As few slices as finish in the same number of rounds, so that none is idle.
        let runs = row_spans.div_ceil(spans);
        kernel.slices = runs.div_ceil(runs.div_ceil(most_slices));
        if kernel.shared_bytes() <= shared_budget(profile) || most_slices == 1 {
            return kernel;
        }
        most_slices /= 2;
    }
}

/// The attention for one token, whose queries are just a group of heads.
pub fn attention(heads: Heads, scale: f32, profile: &Profile) -> Attention {
    let mut most_queries = if profile.has_few_registers && heads.head_size > 128 { 4 } else { 16 };
    loop {
        let queries = heads.group.div_ceil(heads.group.div_ceil(most_queries));
        let kernel = Attention { heads, scale: scale.into(), coherent: false, queries, threads: TILE as u32 };
        if kernel.shared_bytes() <= shared_budget(profile) || most_queries == 1 {
            return Attention { coherent: kernel.appends() && profile.coherent, ..kernel };
        }
        most_queries /= 2;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::families;
    use crate::gpu::lower::launch::{Mode, launches};
    use crate::gpu::lower::layout::{LoweredOp, StageLayout};
    use crate::gpu::lower::styles::Styles;
    use crate::program::{CacheType, Capacity};
    use crate::synthetic::Shape;

    #[test]
    fn a_short_row_is_sliced_by_spans() {
        let program =
            families::build(Shape::awkward(crate::Format::Q4_K, crate::Format::Q4_K).build().unwrap().header());
        let (capacity, profile) = (Capacity::whole(64, 8, CacheType::F16), Profile::example());
        let layout = StageLayout::new(&program.unwrap(), 1, true, capacity, &profile).unwrap();
        let LoweredOp::Project { op, pieces, .. } = &layout.ops[0] else { panic!("a layer starts with a projection") };
        let kernel = matvec(op, &pieces[0], 1, MatVecStyle::Sliced, &profile);
        assert_eq!((kernel.projection.columns, kernel.slices, kernel.spans), (256, 4, 1));
    }

    /// The GPU tests run on a software device, and are worth less if its kernels are not those of hardware.
    #[test]
    fn each_matvec_style_has_the_same_tiles_on_a_software_device() {
        let program = families::build(Shape::LLAMA_1B.build().unwrap().header()).unwrap();
        let (capacity, profile) = (Capacity::whole(64, 8, CacheType::F16), Profile::example());
        let layout = StageLayout::new(&program, 1, true, capacity, &profile).unwrap();
        let [matvecs, ..] = Styles::supported(&profile);
        for (styles, mode) in matvecs.into_iter().flat_map(|styles| [(styles, Mode::One), (styles, Mode::Few)]) {
            let kernels = |software| {
                let profile = Profile { software, ..profile };
                let all = layout.ops.iter().flat_map(|op| launches(op, 1, mode, styles, &profile));
                Vec::from_iter(all.map(|launch| launch.kernel))
            };
            assert_eq!(kernels(true), kernels(false));
        }
    }

    /// A Radeon RX 7900 XTX has 96 compute units of two SIMDs, and runs compute in waves of 64.
    #[test]
    fn every_matrix_gives_each_simd_of_a_large_card_a_wave() {
        let profile = Profile { compute_units: 96, shared_bytes: 64 << 10, ..Profile::example() };
        let capacity = Capacity::whole(4096, 512, CacheType::F16);
        for shape in [Shape::LLAMA_1B, Shape::LLAMA_8B] {
            let program = families::build(shape.build().unwrap().header()).unwrap();
            let layouts =
                (1..program.stages.len()).map(|stage| StageLayout::new(&program, stage, true, capacity, &profile));
            let mut projections = 0;
            for lowered in layouts.flat_map(|layout| layout.unwrap().ops) {
                let LoweredOp::Project { op, pieces, .. } = lowered else { continue };
                let kernel = matvec(&op, &pieces[0], 1, Styles::by_rule(&profile).matvec, &profile);
                let waves = kernel.groups() * (kernel.lanes * kernel.slices / 64);
                assert!(kernel.groups() >= 96 && waves >= 192, "{kernel:?}");
                projections += 1;
            }
            assert_eq!(projections, 4 * shape.layers + 1);
        }
    }
}
