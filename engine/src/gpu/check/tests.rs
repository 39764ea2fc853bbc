//! Every format, kernel and awkward shape against `f64` arithmetic, with sentinels after each output.

use std::sync::Arc;

use onecopy_loader::gguf::Gguf;
use onecopy_loader::quant::Format;
use onecopy_shaders::{Decoder, DecoderKind, Kernel, Matmul, Matrices, Tier};

use super::{Group, KernelCheck, Subject, Workbench};
use crate::device::DeviceKind;
use crate::gpu::device::context::Context;
use crate::gpu::lower::launch::Mode;
use crate::gpu::lower::layout::LoweredOp;
use crate::gpu::lower::profile::Profile;
use crate::gpu::lower::styles::{MatmulStyle, Styles};
use crate::gpu::lower::tiles::Length;
use crate::program::{CacheType, Capacity};
use crate::synthetic::Shape;
use crate::testing;

pub const CAPACITY: Capacity = Capacity::whole(320, 136, CacheType::F16);

/// The test device, lowered as a hardware GPU would be.
pub fn as_hardware() -> Profile {
    let gpu = testing::gpu();
    Profile {
        software: false,
        fast_dot4: true,
        has_few_registers: false,
        tile_rows: 32,
        compute_units: 4,
        ..Profile::of(&gpu)
    }
}

/// The same, with any matrices' factors staged as on NVIDIA's cards, or as on the others.
fn staging(stages_words: bool) -> Profile {
    let profile = as_hardware();
    Profile { cooperative: profile.cooperative.map(|matrices| Matrices { stages_words, ..matrices }), ..profile }
}

/// The kernels of a software device, which compile soonest.
pub fn as_software() -> Profile {
    Profile { software: true, fast_dot4: false, tile_rows: 8, ..as_hardware() }
}

pub fn bench(profile: Profile, shape: &Shape, capacity: Capacity) -> Workbench {
    Workbench::new(&testing::gpu(), profile, shape, capacity).unwrap()
}

fn run(bench: &mut Workbench, subjects: &[Subject]) -> Vec<KernelCheck> {
    assert!(!subjects.is_empty());
    bench.executor.check(subjects, &bench.file).unwrap()
}

#[track_caller]
fn assert_passed(checks: &[KernelCheck]) {
    let wrong: Vec<_> = checks.iter().filter(|check| !check.passed()).collect();
    assert!(!checks.is_empty() && wrong.is_empty(), "{wrong:#?}");
}

fn poison_cache(bench: &Workbench) {
    for buffer in bench
        .executor
        .pools
        .values()
        .chain(&bench.executor.scratch_pool)
        .flat_map(|pool| &pool.pieces)
        .map(|piece| piece.allocation.buffer())
    {
        bench.executor.context.queue.write_buffer(buffer, 0, &vec![0xff; buffer.size() as usize]);
    }
}

fn named(bench: &Workbench, name: &str) -> Vec<Subject> {
    let mut subjects = bench.executor.subjects(Group::Fixed, bench.executor.styles);
    subjects.retain(|subject| subject.launches.iter().any(|launch| launch.kernel.name() == name));
    subjects
}

/// Attention for a prompt in the rule's style, which is the one with matrices if the device has any.
fn prefill_attention(bench: &Workbench) -> impl Iterator<Item = Subject> + use<> {
    let subjects = bench.executor.subjects(Group::Attention, bench.executor.styles);
    subjects.into_iter().filter(|subject| subject.mode == Mode::Many(Length::Long))
}

#[test]
fn the_two_tables_of_formats_agree() {
    assert_eq!(Decoder::ALL.len(), Format::ALL.len());
    for format in Format::ALL {
        let decoder = Decoder::named(format.name()).unwrap();
        assert_eq!(
            (decoder.unit_spans as usize * 64, decoder.unit_bytes as usize),
            (format.unit_weights(), format.unit_bytes())
        );
        assert_eq!(decoder.codebook_words as usize, format.codebook().map_or(0, <[u32]>::len));
    }
}

/// A software driver takes seconds to compile a kernel, so each format meets each kernel that decodes it once, in the
/// projection and the tile with the least code. `doctor --thorough` runs every format in every variant.
#[test]
fn every_format_in_every_kernel() {
    for (turn, &format) in Format::ALL.iter().enumerate() {
        let mut bench = bench(as_hardware(), &Shape::awkward(format, format), CAPACITY);
        let [matvecs, mut matmuls, _] = Styles::supported(&bench.executor.context.profile);
        // Portable differs from narrow only in its tile and halves from cooperative in its sums, and floats have no int8
        // kernel.
        let float = Decoder::named(format.name()).unwrap().kind == DecoderKind::Float;
        matmuls.retain(|styles| match styles.matmul {
            MatmulStyle::Int8 => !float,
            style => matches!(style, MatmulStyle::Cooperative | MatmulStyle::Narrow),
        });
        let down = |group, styles| {
            bench.executor.subjects(group, styles).into_iter().filter(|subject| subject.lowered == Some((2, 1)))
        };
        let mut subjects = named(&bench, "embed");
        let one = down(Group::MatVec, matvecs[turn % matvecs.len()]).find(|subject| subject.mode == Mode::One).unwrap();
        let mut with_dot4 = one.clone();
        let Kernel::MatVec(matvec) = &mut with_dot4.launches[0].kernel else { panic!("decode is mat-vec") };
        matvec.dot4 = !float;
        subjects.extend([one, with_dot4]);
        subjects.extend(matmuls.into_iter().flat_map(|styles| down(Group::Matmul, styles).next()));
        for launch in subjects.iter_mut().flat_map(|subject| &mut subject.launches) {
            match &mut launch.kernel {
                Kernel::MatVec(matvec) => matvec.spans = 1,
                Kernel::Matmul(Matmul { tier: Tier::Cooperative(tiling), tokens, .. }) => {
                    let side = tiling.matrices.side;
                    (*tokens, tiling.share_tokens, tiling.stages_input) = (side, side, false);
                }
                Kernel::Matmul(matmul) => matmul.tokens = 1,
                _ => {}
            }
        }
        assert_passed(&run(&mut bench, &subjects));
    }
}

/// Floats and long blocks meet each variant in one projection, and the projections (with and without norm, bias, gate
/// and addition) take turns.
#[test]
fn every_variant_at_full_size() {
    for (turn, format) in [Format::F16, Format::Q4_K].into_iter().enumerate() {
        let mut bench =
            bench(staging(turn == 1), &Shape { family: "qwen2", ..Shape::awkward(format, format) }, CAPACITY);
        let [matvecs, matmuls, _] = Styles::supported(&bench.executor.context.profile);
        let mut subjects = Vec::new();
        for (index, styles) in matvecs.into_iter().enumerate() {
            // The subjects come in pairs: a few tokens, then one.
            let all = bench.executor.subjects(Group::MatVec, styles);
            subjects.extend([2 * (turn + index), 2 * (turn + index + 2) + 1].map(|at| all[at % all.len()].clone()));
        }
        for (index, styles) in matmuls.into_iter().enumerate() {
            let all = bench.executor.subjects(Group::Matmul, styles);
            for (length, mode) in Mode::ALL.into_iter().enumerate() {
                let own = Vec::from_iter(all.iter().filter(|subject| subject.mode == mode));
                subjects.extend(own.iter().cycle().nth(turn + index + length).map(|&subject| subject.clone()));
            }
        }
        assert_passed(&run(&mut bench, &subjects));
    }
}

#[test]
fn mixed_formats_split_across_bindings_and_staged_as_on_a_card() {
    let mut gpu = testing::gpu();
    gpu.info.kind = DeviceKind::Discrete;
    let profile = Profile { max_binding: 200 << 10, max_buffer: 300 << 10, cooperative: None, ..as_software() };
    let shape = Shape { vocabulary: 1500, kv_heads: 2, tied: false, ..Shape::awkward(Format::Q4_K, Format::Q6_K) };
    let mut bench = Workbench::new(&gpu, profile, &shape, Capacity::whole(1024, 64, CAPACITY.cache_type)).unwrap();
    let pieces = |lowered: &LoweredOp| match lowered {
        LoweredOp::Embed { pieces, .. } | LoweredOp::Project { pieces, .. } => pieces.len(),
        LoweredOp::Attend { .. } => bench.executor.pools[&1].pieces.len(),
        _ => 1,
    };
    let ops = bench.executor.resident.stages.values().flat_map(|stage| &stage.layout.ops);
    // The embedding; query, key and value; the cache; the attention's output; gate and up; down; the output.
    assert_eq!(ops.map(pieces).collect::<Vec<_>>(), [2, 1, 2, 1, 2, 1, 2]);
    assert_passed(&bench.check(false).unwrap());
}

/// The values' format differs from the queries', so their codebook is the second. With 6 KiB, neither is staged.
#[test]
fn two_codebooks_in_one_projection_with_room_to_stage_them_and_without() {
    for (shared_bytes, staged_bytes) in [(32 << 10, 10 << 10), (6 << 10, 0)] {
        let profile = Profile { shared_bytes, cooperative: None, ..as_hardware() };
        let mut bench = bench(profile, &Shape { width: 512, ..Shape::awkward(Format::IQ3_S, Format::IQ1_M) }, CAPACITY);
        let mut subjects = bench.executor.subjects(Group::MatVec, bench.executor.styles);
        subjects.retain(|subject| subject.lowered == Some((1, 0)) && subject.mode == Mode::One);
        let Kernel::MatVec(matvec) = &subjects[0].launches[0].kernel else { panic!("decode is mat-vec") };
        assert_eq!((matvec.projection.shared_bytes(), matvec.dot4), (staged_bytes, true));
        assert_passed(&run(&mut bench, &subjects));
    }
}

#[test]
fn a_device_with_no_raw_access_default_limits_and_every_guard() {
    let limits = wgpu::Limits::default();
    let shared_bytes = limits.max_compute_workgroup_storage_size;
    let profile = Profile {
        guarded: true,
        coherent: false,
        cooperative: None,
        fast_dot4: false,
        shared_bytes,
        tile_rows: 16,
        ..as_hardware()
    };
    let mut context = Context::open(&testing::gpu(), profile).unwrap();
    context.raw = None;
    let mut bench =
        Workbench::on(context, Shape::awkward(Format::Q8_0, Format::Q8_0).build().unwrap(), CAPACITY).unwrap();
    let mut subjects = bench.executor.subjects(Group::Fixed, bench.executor.styles);
    subjects.extend(bench.executor.subjects(Group::MatVec, bench.executor.styles).into_iter().take(2));
    subjects.extend(bench.executor.subjects(Group::Matmul, bench.executor.styles).into_iter().skip(1).take(1));
    assert_passed(&run(&mut bench, &subjects));
}

#[test]
fn a_row_takes_several_rounds() {
    // 37 blocks of 256: more than any style takes in one round, and a multiple of no number of slices.
    let mut bench =
        bench(as_hardware(), &Shape { hidden: 37 * 256, ..Shape::awkward(Format::Q4_K, Format::Q4_K) }, CAPACITY);
    let [matvecs, ..] = Styles::supported(&bench.executor.context.profile);
    let mut subjects: Vec<_> =
        matvecs[..2].iter().flat_map(|&styles| bench.executor.subjects(Group::MatVec, styles)).collect();
    subjects.retain(|subject| subject.lowered == Some((2, 1)));
    assert_passed(&run(&mut bench, &subjects));
}

#[test]
fn attention_of_every_shape_over_a_cache_full_of_nan() {
    use CacheType::{F16, Q8_0};
    for (family, heads, kv_heads, head_size, rope_dimensions, cache_type) in [
        ("llama", 2, 2, 32, 32, Q8_0),
        ("qwen2", 14, 2, 64, 64, F16),
        ("qwen2", 6, 2, 96, 48, Q8_0),
        ("llama", 18, 1, 128, 64, F16),
        ("llama", 4, 2, 256, 256, Q8_0),
        ("qwen2", 2, 1, 512, 128, F16),
    ] {
        let shape =
            Shape { family, heads, kv_heads, head_size, rope_dimensions, ..Shape::awkward(Format::Q8_0, Format::Q8_0) };
        let capacity = Capacity { cache_type, ..CAPACITY };
        let mut least = bench(Profile { shared_bytes: 16 << 10, cooperative: None, ..as_hardware() }, &shape, capacity);
        let mut best = bench(staging(head_size > 64), &shape, capacity);
        for (subjects, bench) in
            [(named(&least, "attention"), &mut least), (prefill_attention(&best).collect(), &mut best)]
        {
            poison_cache(bench);
            assert_passed(&run(bench, &subjects));
        }
    }
}

/// Windows, shared caches, norms of heads, caps, growing queries, sinks, gates, recurrence, routing and formulas.
#[test]
fn what_each_family_adds_over_a_cache_full_of_nan() {
    for (kind, cache_type) in [
        ("gemma4-e", CacheType::F16),
        ("gemma4-moe", CacheType::Q8_0),
        ("qwen35moe", CacheType::F16),
        ("gpt-oss", CacheType::F16),
        ("gemma2", CacheType::F16),
        ("mistral3", CacheType::F16),
        ("bert", CacheType::F16),
        ("gemma-embedding", CacheType::Q8_0),
    ] {
        let profile = as_hardware();
        let profile = Profile { shared_bytes: profile.cooperative.map_or(16 << 10, |_| 32 << 10), ..profile };
        let mut bench = bench(profile, &Shape::small(kind), Capacity { cache_type, ..CAPACITY });
        poison_cache(&bench);
        let mut subjects = Vec::from_iter(prefill_attention(&bench));
        subjects.extend(bench.executor.subjects(Group::Fixed, bench.executor.styles));
        subjects.retain(|subject| subject.lowered.is_some());
        assert_passed(&run(&mut bench, &subjects));
    }
}

/// The first has GLM-4.7-Flash's heads and a sigmoid router with groups, and the second a softmax that is not normalised.
#[test]
fn latent_attention_and_its_routers_over_a_cache_full_of_nan() {
    let glm = Shape { heads: 20, latent: 512, rope_dimensions: 64, ..Shape::small("deepseek2") };
    for (shape, cache_type) in [(glm, CacheType::F16), (Shape::small("deepseek2-lite"), CacheType::Q8_0)] {
        let mut bench = bench(as_hardware(), &shape, Capacity { cache_type, ..CAPACITY });
        poison_cache(&bench);
        let subjects = [named(&bench, "attention"), named(&bench, "route"), prefill_attention(&bench).collect()];
        assert_passed(&run(&mut bench, &subjects.concat()));
    }
}

#[test]
fn a_matrix_for_each_head_in_every_kind_of_tile() {
    let shape = Shape::small("deepseek2");
    let mut bench = bench(as_hardware(), &shape, CAPACITY);
    let [matvecs, mut matmuls, _] = Styles::supported(&bench.executor.context.profile);
    matmuls.retain(|styles| matches!(styles.matmul, MatmulStyle::Cooperative | MatmulStyle::Narrow));
    let by_head = |subject: &Subject| subject.launches[0].grouping.is_some_and(|grouping| grouping.is_by_head);
    let all =
        [(Group::MatVec, matvecs[0])].into_iter().chain(matmuls.into_iter().map(|styles| (Group::Matmul, styles)));
    let subjects = Vec::from_iter(
        all.filter_map(|(group, styles)| bench.executor.subjects(group, styles).into_iter().find(by_head)),
    );
    assert!(subjects.len() >= 2);
    assert_passed(&run(&mut bench, &subjects));
}

#[test]
fn a_large_card_takes_a_recurrence_in_strips() {
    let shape = Shape { delta_size: 128, ..Shape::small("qwen35") };
    let mut bench = bench(Profile { compute_units: 96, ..as_hardware() }, &shape, CAPACITY);
    poison_cache(&bench);
    let subjects = named(&bench, "delta_gate");
    assert_passed(&run(&mut bench, &subjects));
}

#[test]
fn experts_in_every_variant_and_split_across_bindings() {
    let routed = |subject: &Subject| subject.launches[0].grouping.is_some();
    let mut whole = bench(as_hardware(), &Shape::small("gpt-oss"), CAPACITY);
    let [matvecs, matmuls, _] = Styles::supported(&whole.executor.context.profile);
    let mut subjects = Vec::new();
    for (group, all) in [(Group::MatVec, matvecs), (Group::Matmul, matmuls)] {
        for (turn, styles) in all.into_iter().enumerate() {
            subjects.extend(whole.executor.subjects(group, styles).into_iter().filter(routed).nth(turn % 2));
        }
    }
    assert_passed(&run(&mut whole, &subjects));

    let shape = Shape { format: Format::F32, richer_format: Format::F32, ..Shape::small("qwen3moe") };
    let profile = Profile { max_binding: 600 << 10, cooperative: None, ..as_software() };
    let mut split = bench(profile, &shape, Capacity { batch: 20, ..CAPACITY });
    let first_routed = |group| split.executor.subjects(group, split.executor.styles).into_iter().find(routed).unwrap();
    let subjects = [Group::MatVec, Group::Matmul].map(first_routed);
    assert!(subjects[0].launches.len() > 1);
    assert_passed(&run(&mut split, &subjects));
}

/// In a trained model, a column with a huge gain may have weights that all but ignore it.
#[test]
fn outlying_gains_fail_no_kernel_that_rounds_its_input() {
    let shape = Shape::awkward(Format::Q8_0, Format::Q8_0);
    let file = testing::altered(
        &shape,
        |_| (),
        |name, bytes| {
            if name.ends_with("attn_norm.weight") {
                bytes.chunks_mut(4 * 32).for_each(|block| block[..4].copy_from_slice(&300_f32.to_le_bytes()));
            } else if name.contains("attn_") {
                // A block is a half and 32 bytes.
                bytes.chunks_mut(34).for_each(|block| block[2] = 0);
            }
        },
    );
    let context = Context::open(&testing::gpu(), Profile { cooperative: None, ..as_hardware() }).unwrap();
    let mut bench = Workbench::on(context, file, CAPACITY).unwrap();
    let first = |group| bench.executor.subjects(group, bench.executor.styles).remove(0);
    let subjects = [Group::MatVec, Group::Matmul].map(first);
    let names = subjects.each_ref().map(|subject| subject.launches.last().unwrap().kernel.name());
    assert_eq!(names, ["matvec_dot4", "matmul_int8"]);
    assert_passed(&run(&mut bench, &subjects));
}

#[test]
fn a_check_fails_when_the_weights_are_not_the_files() {
    let shape = Shape::awkward(Format::Q8_0, Format::Q8_0);
    let (mut bench, same) = (bench(as_software(), &shape, CAPACITY), shape.build().unwrap());
    bench.file = Arc::new(Gguf::generated(same.header().clone(), move |tensor, start, into| {
        same.read(tensor, start, into).unwrap();
        // One weight of one row.
        if start == 0 && tensor.dims.len() == 2 {
            into[2] ^= 0x80;
        }
    }));
    let mut subjects = named(&bench, "embed");
    subjects.push(bench.executor.subjects(Group::MatVec, bench.executor.styles).remove(0));
    assert!(run(&mut bench, &subjects).iter().all(|check| !check.passed()));
}

#[test]
fn a_destroyed_device_is_an_error() {
    let mut bench = bench(as_software(), &Shape::awkward(Format::Q8_0, Format::Q8_0), CAPACITY);
    let subjects = named(&bench, "embed");
    assert_passed(&run(&mut bench, &subjects));
    bench.executor.context.device.destroy();
    let error = bench.executor.check(&subjects, &bench.file).unwrap_err();
    assert!(matches!(error, crate::Error::DeviceLost { .. } | crate::Error::Device { .. }), "{error}");
}
