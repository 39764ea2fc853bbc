//! Which variant of each kernel to use.

use onecopy_shaders::{Attention, Heads, MatVec, Matmul, Tier};
use serde::{Deserialize, Serialize};

use super::fused::{Project, ScratchSlot};
use super::pack::ProjectionPiece;
use super::profile::Profile;
use super::work::TILE;

/// How mat-vec, the kernel of decoding, divides its work.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum MatVecStyle {
    /// Several lanes share a row, in workgroups narrow enough to give every compute unit some.
    Sliced,
    /// The same, with twice the lanes on each row.
    Deep,
    /// A lane has a whole row: the least overhead, where there are rows enough.
    Whole,
}

/// The arithmetic of matmul, the kernel of prefill. A matrix that a style cannot take is done in `f32`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum MatmulStyle {
    /// Cooperative matrices: both factors are rounded to `f16`, and sums are `f32`.
    Cooperative,
    /// Packed dot products: activations are rounded to bytes, with a scale for every 32.
    Int8,
    /// `f32`, in register tiles of 16 tokens.
    Portable,
    /// `f32`, in tiles of 8 tokens, for devices with few registers.
    Narrow,
}

impl MatmulStyle {
    /// The tokens in a tile of an expert's matmul. An expert gets few, so this is no more than pays for decoding it.
    pub(in crate::gpu) fn expert_tile(self) -> u32 {
        match self {
            Self::Cooperative => 32,
            Self::Int8 | Self::Portable => 16,
            Self::Narrow => 8,
        }
    }
}

/// The kernels in use on one GPU.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct KernelChoice {
    /// The GPU's name.
    pub device: String,
    /// The kernel for decode, and for a prompt of up to 8 tokens.
    pub matvec: MatVecStyle,
    /// The kernel for a longer prompt.
    pub matmul: MatmulStyle,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Styles {
    #[serde(with = "StoredMatVec")]
    pub matvec: MatVecStyle,
    #[serde(with = "StoredMatmul")]
    pub matmul: MatmulStyle,
}

/// The styles as the tuning file has them. `Deserialize` on the public types would be a promise to read old names.
#[derive(Serialize, Deserialize)]
#[serde(remote = "MatVecStyle", rename_all = "snake_case")]
enum StoredMatVec {
    Sliced,
    Deep,
    Whole,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "MatmulStyle", rename_all = "snake_case")]
enum StoredMatmul {
    Cooperative,
    Int8,
    Portable,
    Narrow,
}

impl Styles {
    /// The best choice that can be argued from the device's features alone.
    pub fn by_rule(profile: &Profile) -> Self {
        let (matvec, matmul) = match profile {
            // Its cooperative matrices and dot products are emulated.
            Profile { software: true, .. } => (MatVecStyle::Whole, MatmulStyle::Narrow),
            Profile { cooperative: Some(_), .. } => (MatVecStyle::Sliced, MatmulStyle::Cooperative),
            Profile { fast_dot4: true, .. } => (MatVecStyle::Sliced, MatmulStyle::Int8),
            _ => (MatVecStyle::Sliced, MatmulStyle::Portable),
        };
        Self { matvec, matmul }
    }

    pub fn is_supported(&self, profile: &Profile) -> bool {
        self.matmul != MatmulStyle::Cooperative || profile.cooperative.is_some()
    }

    /// The rule's choice with each mat-vec style, and with each matmul style that the device can run. It comes first.
    pub fn supported(profile: &Profile) -> [Vec<Self>; 2] {
        use {MatVecStyle::*, MatmulStyle::*};
        let rule = Self::by_rule(profile);
        let matvecs = [Sliced, Deep, Whole].map(|matvec| Self { matvec, ..rule }).to_vec();
        let matmuls = [Cooperative, Int8, Portable, Narrow].map(|matmul| Self { matmul, ..rule }).to_vec();
        [matvecs, matmuls].map(|mut styles| {
            styles.retain(|styles| styles.is_supported(profile));
            styles.sort_by_key(|&styles| styles != rule);
            styles
        })
    }

    /// The supported styles that could be the fastest. Emulated arithmetic cannot, nor can narrow tiles on hardware.
    pub fn worth_timing(profile: &Profile) -> [Vec<Self>; 2] {
        let [matvecs, mut matmuls] = Self::supported(profile);
        matmuls.retain(|styles| match styles.matmul {
            MatmulStyle::Cooperative => !profile.software,
            MatmulStyle::Int8 => profile.fast_dot4 && !profile.software,
            MatmulStyle::Portable => true,
            MatmulStyle::Narrow => profile.software,
        });
        [matvecs, matmuls]
    }

    /// The matmul style that is not timed, but is checked and used if none of those that are timed is right.
    /// Narrow tiles need the fewest registers and the least code, so a driver that fails the others may manage them.
    pub fn last_resort(profile: &Profile) -> Option<Self> {
        (!profile.software).then(|| Self { matmul: MatmulStyle::Narrow, ..Self::by_rule(profile) })
    }
}

/// More workgroup memory than this would leave a compute unit with too few workgroups.
fn shared_budget(profile: &Profile) -> u32 {
    profile.shared_bytes.min(32 << 10)
}

pub fn matvec(op: &Project, piece: &ProjectionPiece, tokens: u32, style: MatVecStyle, profile: &Profile) -> MatVec {
    const THREADS: u32 = 256;
    let (projection, gather) = (piece.projection.clone(), op.output == ScratchSlot::Logits);
    let row_spans = projection.columns.div_ceil(64);
    let fills = |lanes: &u32| projection.groups(*lanes) * op.rows_per_token() as u32 >= 2 * profile.compute_units;
    let widest = [64, 32].into_iter().find(fills).unwrap_or(16);
    let (lanes, threads, spans) = match style {
        MatVecStyle::Sliced => (widest, THREADS, 4),
        MatVecStyle::Deep => (16.max(widest / 2), THREADS, 2),
        MatVecStyle::Whole => (128, 128, 4),
    };
    // The code is unrolled over tokens and spans, and several spans of floats would not fit in registers.
    // Nor does a whole short row: given one run and no slices, AMD's compiler decodes all of it first, and spills.
    let is_one_run = row_spans <= spans && threads > lanes;
    let spans = if tokens > 1 || !projection.is_integer() || is_one_run { 1 } else { spans };
    let mut kernel = MatVec { projection, norm: piece.norm, gather, tokens, lanes, slices: 1, spans };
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

pub fn matmul(piece: &ProjectionPiece, style: MatmulStyle, profile: &Profile) -> Matmul {
    let projection = piece.projection.clone();
    // Two rows a lane halve the loads of the input for each multiply-add.
    let rows_per_lane = 2 / projection.part_matrices();
    // Halves would lose the range or the precision of `f32` weights.
    let fits_halves = projection.matrices().all(|matrix| matrix.format.name != "f32");
    let (tier, tokens) = match (style, profile.cooperative) {
        (MatmulStyle::Cooperative, Some(matrices)) if fits_halves => {
            let tokens = if projection.experts.is_some() { style.expert_tile() } else { 4 * matrices.side };
            (Tier::Cooperative { side: matrices.side, subgroup: matrices.largest_subgroup }, tokens)
        }
        (MatmulStyle::Int8, _) if projection.is_integer() => (Tier::Int8 { rows_per_lane }, 16),
        (MatmulStyle::Narrow, _) => (Tier::Portable { rows_per_lane }, 8),
        _ => (Tier::Portable { rows_per_lane }, 16),
    };
    Matmul { projection, tier, tokens }
}

/// With `decode`, the sequence has one token, whose queries are just a group of heads.
pub fn attention(heads: Heads, scale: f32, decode: bool, profile: &Profile) -> Attention {
    let mut most_queries = if decode { 16 } else { 8 };
    loop {
        let queries = if decode { heads.group.div_ceil(heads.group.div_ceil(most_queries)) } else { most_queries };
        let kernel = Attention { heads, scale: scale.into(), decode, coherent: false, queries, threads: TILE as u32 };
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
    use crate::program::{CacheType, Capacity};
    use crate::synthetic::Shape;

    #[test]
    fn a_short_row_is_sliced_by_spans() {
        let program =
            families::build(Shape::awkward(crate::Format::Q4_K, crate::Format::Q4_K).build().unwrap().header());
        let (capacity, profile) = (Capacity { context: 64, batch: 8, cache_type: CacheType::F16 }, Profile::example());
        let layout = StageLayout::new(&program.unwrap(), 1, true, capacity, &profile).unwrap();
        let LoweredOp::Project { op, pieces } = &layout.ops[0] else { panic!("a layer starts with a projection") };
        let kernel = matvec(op, &pieces[0], 1, MatVecStyle::Sliced, &profile);
        assert_eq!((kernel.projection.columns, kernel.slices, kernel.spans), (256, 4, 1));
    }

    /// The GPU tests run on a software device, and are worth less if its kernels are not those of hardware.
    #[test]
    fn each_matvec_style_has_the_same_tiles_on_a_software_device() {
        let program = families::build(Shape::LLAMA_1B.build().unwrap().header()).unwrap();
        let (capacity, profile) = (Capacity { context: 64, batch: 8, cache_type: CacheType::F16 }, Profile::example());
        let layout = StageLayout::new(&program, 1, true, capacity, &profile).unwrap();
        let [matvecs, _] = Styles::supported(&profile);
        for (styles, mode) in matvecs.into_iter().flat_map(|styles| [(styles, Mode::One), (styles, Mode::Few)]) {
            let kernels = |software| {
                let profile = Profile { software, ..profile };
                let all = layout.ops.iter().flat_map(|op| launches(op, 1, mode, styles, &profile));
                Vec::from_iter(all.map(|launch| launch.kernel))
            };
            assert_eq!(kernels(true), kernels(false));
        }
    }

    #[test]
    fn narrow_tiles_are_timed_only_on_a_software_device() {
        use MatmulStyle::*;
        let matmuls = |[_, all]: [Vec<Styles>; 2]| Vec::from_iter(all.iter().map(|styles| styles.matmul));
        let (hardware, software) = (Profile::example(), Profile { software: true, ..Profile::example() });
        assert_eq!(matmuls(Styles::supported(&hardware)), [Int8, Portable, Narrow]);
        assert_eq!(matmuls(Styles::worth_timing(&hardware)), [Int8, Portable]);
        assert_eq!(matmuls(Styles::worth_timing(&software)), [Narrow, Portable]);
    }

    /// A Radeon RX 7900 XTX has 96 compute units of two SIMDs, and runs compute in waves of 64.
    #[test]
    fn every_matrix_gives_each_simd_of_a_large_card_a_wave() {
        let profile = Profile { compute_units: 96, shared_bytes: 64 << 10, ..Profile::example() };
        let capacity = Capacity { context: 4096, batch: 512, cache_type: CacheType::F16 };
        for shape in [Shape::LLAMA_1B, Shape::LLAMA_8B] {
            let program = families::build(shape.build().unwrap().header()).unwrap();
            let layouts =
                (1..program.stages.len()).map(|stage| StageLayout::new(&program, stage, true, capacity, &profile));
            let mut projections = 0;
            for lowered in layouts.flat_map(|layout| layout.unwrap().ops) {
                let LoweredOp::Project { op, pieces } = lowered else { continue };
                let kernel = matvec(&op, &pieces[0], 1, Styles::by_rule(&profile).matvec, &profile);
                let waves = kernel.groups() * (kernel.lanes * kernel.slices / 64);
                assert!(kernel.groups() >= 96 && waves >= 192, "{kernel:?}");
                projections += 1;
            }
            assert_eq!(projections, 4 * shape.layers + 1);
        }
    }
}
