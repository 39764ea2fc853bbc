//! What the kernels' tests share, and the tests of the executor and its small parts.

use std::sync::Arc;

use onecopy_loader::quant::Format;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::fixture::{Fixture, widened};
use super::footprint::{FIRST_VALUE, value_buffers};
use super::*;
use crate::program::{Activation, Attention, CacheType, Keys, Op, Rope, RopeLayout, Stage, Table, Value};
use crate::synthetic::Shape;

pub fn seeded() -> ChaCha8Rng {
    ChaCha8Rng::seed_from_u64(1)
}

pub fn floats(random: &mut ChaCha8Rng, count: usize) -> Vec<f32> {
    (0..count).map(|_| random.random_range(-1.0..1.0)).collect()
}

pub fn bits(values: &[f32]) -> &[u32] {
    bytemuck::cast_slice(values)
}

/// Blocks of random bytes, each drawn again until its weights are of a size that cannot drown the other blocks'.
pub fn random_blocks(random: &mut ChaCha8Rng, format: Format, weights: usize) -> Vec<u8> {
    let (mut blocks, mut values) = (vec![0; format.bytes_for(weights)], vec![0.0f32; format.block_weights()]);
    for block in blocks.chunks_exact_mut(format.block_bytes()) {
        while {
            random.fill(block);
            format.decode(block, &mut values);
            !values.iter().all(|value| value.abs() < 8.0) || values.iter().all(|value| value.abs() < 0.25)
        } {}
    }
    blocks
}

/// What `write` leaves in `count` floats that start as NaN and have sentinels on both sides.
pub fn guarded(count: usize, write: impl FnOnce(&mut [f32])) -> Vec<f32> {
    const SENTINELS: [f32; 67] = [-12_345.0; 67];
    let mut all = [&SENTINELS[..], &vec![f32::NAN; count], &SENTINELS].concat();
    write(&mut all[SENTINELS.len()..][..count]);
    assert!(all.starts_with(&SENTINELS) && all.ends_with(&SENTINELS), "written outside the output");
    all[SENTINELS.len()..][..count].to_vec()
}

fn assert_close(have: f32, want: f64, backend: Backend) {
    assert!((f64::from(have) - want).abs() <= 1e-6 * want.abs() + 1e-30, "{backend:?}: {have}, not {want}");
}

#[test]
fn rms_norm_matches_f64_arithmetic() {
    let random = &mut seeded();
    let norm = elementwise::LoadedNorm { gain: floats(random, 96), epsilon: 1e-5 };
    let rows = [1.0, 1e-3, 0.0, 1e30].repeat(100);
    let input: Vec<_> = rows.iter().flat_map(|size| floats(random, 96).into_iter().map(move |x| x * size)).collect();
    for backend in Backend::available() {
        let output = guarded(input.len(), |output| elementwise::rms_norm(backend, &input, &norm, output));
        for (output, input) in output.chunks(96).zip(input.chunks(96)) {
            let rms = (input.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>() / 96.0 + 1e-5).sqrt();
            for ((&have, &x), &gain) in output.iter().zip(input).zip(&norm.gain) {
                assert_close(have, f64::from(x) / rms * f64::from(gain), backend);
            }
        }
    }
}

const NOT_FINITE: [f32; 3] = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY];
const ACTIVATIONS: [Activation; 4] = [Activation::Silu, Activation::Gelu, Activation::Sigmoid, Activation::ClampedSilu];

/// Far past where an exponential overflows, and not a whole number of vectors.
fn wide_range() -> Vec<f32> {
    (-10_000..10_001).map(|step| step as f32 / 97.0).chain([1e30, -1e30]).collect()
}

#[test]
fn activations_match_f64_arithmetic() {
    let gates = wide_range();
    for (activation, width) in ACTIVATIONS.into_iter().flat_map(|activation| [(activation, 1), (activation, 19)]) {
        let gate: Vec<_> = gates.iter().rev().step_by(width).copied().collect();
        let up: Vec<_> = floats(&mut seeded(), gate.len() * width).iter().map(|x| x * 10.0).collect();
        for backend in Backend::available() {
            let output =
                guarded(up.len(), |output| elementwise::gated_activation(backend, activation, &gate, &up, output));
            for (at, (&have, &up)) in output.iter().zip(&up).enumerate() {
                let want = exact::activate(activation, gate[at / width].into(), up.into());
                let close = (f64::from(have) - want).abs() <= 2e-6 * want.abs() + 1e-7;
                assert!(close, "{backend:?} {activation:?} of {}, {up}: {have}, not {want}", gate[at / width]);
            }
        }
    }
}

#[test]
fn softcap_matches_f64_arithmetic() {
    let input = wide_range();
    for (backend, cap) in Backend::available().flat_map(|backend| [(backend, 30.0), (backend, 0.5)]) {
        let output = guarded(input.len(), |output| elementwise::softcap(backend, &input, cap, output));
        for (x, have) in widened(&input).into_iter().zip(widened(&output)) {
            let cap = f64::from(cap);
            assert!((have - cap * (x / cap).tanh()).abs() < 4e-7 * cap, "{backend:?}, {x}: {have}");
        }
    }
}

#[test]
fn no_bounded_function_hides_what_is_not_finite() {
    for backend in Backend::available() {
        let mut outputs = guarded(3, |output| elementwise::softcap(backend, &NOT_FINITE, 30.0, output));
        for activation in ACTIVATIONS {
            for [gate, up] in [[NOT_FINITE, [1.0; 3]], [[1.0; 3], NOT_FINITE]] {
                outputs.extend(guarded(3, |output| {
                    elementwise::gated_activation(backend, activation, &gate, &up, output)
                }));
            }
        }
        assert!(!outputs.iter().any(|value| value.is_finite()), "{backend:?} {outputs:?}");
    }
}

#[test]
fn a_buffer_is_reused_only_after_its_last_reader() {
    let ops = [[0, 0], [1, 1], [1, 1], [2, 3], [4, 4], [0, 5]]
        .map(|[left, right]| Op::Add { left: Value(left), right: Value(right) });
    let stage = Stage { role: Role::FeedForward { layer: 0 }, ops: ops.to_vec(), widths: vec![32; 7] };
    let mut expected = [0, 1, 2, 3, 1, 2].map(|buffer| Some(FIRST_VALUE + buffer)).to_vec();
    expected.push(None);
    assert_eq!(value_buffers(&stage), expected);
}

#[test]
fn memory_that_cannot_be_had_is_an_error() {
    assert!(matches!(Buffer::new(1 << 62), Err(Error::OutOfMemory { bytes, .. }) if bytes == 1 << 62));
}

#[test]
fn no_threads_is_an_error() {
    assert!(matches!(start_threads(Some(0)), Err(Error::InvalidOption(_))));
}

/// Stage 0 is the input, 1 to 4 are two layers, and 5 is the output.
fn load(stages: &[usize], threads: usize) -> (Program, Executor) {
    let sizes = Shape { layers: 2, width: WIDTH as u32, hidden: 512, heads: 4, kv_heads: 2, ..Shape::LLAMA_1B };
    let file = Arc::new(Shape { family: "qwen2", vocabulary: 75, ..sizes }.build().unwrap());
    let program = crate::families::build(file.header()).unwrap();
    let reader = WeightReader { file: &file, release: false, progress: &|_| true };
    let executor = Executor::load(&program, stages, CAPACITY, Some(threads), &reader).unwrap();
    (program, executor)
}

const WIDTH: usize = 256;
const CAPACITY: Capacity = Capacity { context: 300, batch: 6, cache_type: CacheType::F16 };

#[test]
fn sessions_in_one_step_across_executors_match_each_alone() {
    let (_, mut whole) = load(&[0, 1, 2, 3, 4, 5], 1);
    let mut alone = |tokens: &[u32]| {
        let (mut cache, mut residual) = (whole.new_cache().unwrap(), [0.0; WIDTH]);
        let step = |(position, &token)| {
            let sequences = &mut [Sequence { cache: &mut cache, position, tokens: 1, bank: 0 }];
            whole.run(0..5, &[token], sequences, &mut residual).unwrap();
            guarded(75, |logits| whole.logits(&residual, logits).unwrap())
        };
        tokens.iter().enumerate().map(step).collect::<Vec<_>>()
    };
    let (first, second) = (alone(&[3, 74, 0, 9, 9, 41]), alone(&[8, 3, 60]));

    let mut parts = [load(&[0, 1, 4], 3).1, load(&[2, 3, 5], 2).1];
    let mut caches = parts.each_ref().map(|part| [part.new_cache().unwrap(), part.new_cache().unwrap()]);
    let mut step = |tokens: &[u32], [a, b]: [Range<usize>; 2]| {
        let mut residual = vec![f32::NAN; tokens.len() * WIDTH];
        for (part, stages) in [(0, 0..2), (1, 2..4), (0, 4..5)] {
            let sequences = caches[part].iter_mut().zip([&a, &b]);
            let mut sequences: Vec<_> = sequences
                .map(|(cache, at)| Sequence { cache, position: at.start, tokens: at.len(), bank: 0 })
                .collect();
            parts[part].run(stages, tokens, &mut sequences, &mut residual).unwrap();
        }
        guarded(tokens.len() * 75, |logits| parts[1].logits(&residual, logits).unwrap())
    };
    let together = [step(&[3, 8, 3], [0..1, 0..2]), step(&[74, 0, 9, 9, 41, 60], [1..6, 2..3])].concat();
    let expected = [&first[..1], &second[..2], &first[1..], &second[2..]].concat().concat();
    assert!(expected.iter().all(|logit| logit.is_finite()) && first[3] != first[4]);
    assert_eq!(bits(&together), bits(&expected));
}

#[test]
fn the_input_stage_holds_nothing() {
    let (program, executor) = load(&[0], 4);
    let bytes = stage_bytes(&program, 0, CAPACITY);
    assert_eq!((bytes.weights, bytes.cache, bytes.scratch.iter().sum()), (0, 0, 0u64));
    assert!(executor.threads.is_none());
    assert!(executor.shared.scratch.iter().all(|buffer| buffer.as_slice::<u8>().is_empty()));
}

#[test]
fn only_the_last_tile_and_the_last_page_are_padded() {
    let (program, _) = load(&[], 1);
    // A gain, and 75 rows of one Q6_K block, padded to 80.
    assert_eq!(stage_bytes(&program, 5, CAPACITY).weights, 256 * 4 + 80 * 210);
    // Two pages of 256 positions, for the keys and values of 2 heads of 64 half floats.
    assert_eq!(stage_bytes(&program, 1, CAPACITY).cache, 512 * 2 * 2 * 64 * 2);
}

#[test]
fn a_copy_of_a_cache_ends_with_the_page_of_its_last_token() {
    let (program, executor) = load(&[1], 1);
    let page = stage_bytes(&program, 1, CAPACITY).cache as usize / 2;
    let mut from = executor.new_cache().unwrap();
    from.of_stage(1).as_mut_slice::<u8>().fill(7);
    for (len, pages) in [(0, 0), (1, 1), (256, 1), (257, 2), (300, 2)] {
        let mut to = executor.new_cache().unwrap();
        executor.copy_cache(&from, len, &mut to);
        assert!(to.of_stage(1).as_slice::<u8>() == [vec![7; pages * page], vec![0; (2 - pages) * page]].concat());
    }
}

/// An input stage with two tables, then stages with: lookups, a ring, that ring shared, and a DeltaNet.
fn stateful_program(fixture: &mut Fixture) -> Program {
    const WIDTH: usize = 32;
    let [embedding, first, second] = [WIDTH, 2 * WIDTH, 3 * WIDTH]
        .map(|columns| Table { matrix: fixture.matrix(Format::Q8_0, [9, columns]), scale: 4.0 });
    let (x, role) = (Value::RESIDUAL, Role::Attention { layer: 0 });
    let lookups = vec![
        Op::Lookup { table: 1, start: WIDTH },
        Op::Scale { input: Value(1), factor: fixture.vector(1, [2.0, 3.0]) },
        Op::Add { left: x, right: Value(2) },
    ];
    let attention = Attention {
        heads: 1,
        kv_heads: 1,
        head_size: WIDTH,
        scale: 0.1,
        query_norm: None,
        key_norm: None,
        value_norm: None,
        rope: Rope::plain(RopeLayout::Adjacent, WIDTH, 100.0),
        window: Some(3),
        sinks: None,
    };
    let attend = |keys| {
        let op = Op::Attention { query: x, keys, gate: None, attention: attention.clone().into() };
        Stage { role, ops: vec![op], widths: vec![WIDTH; 2] }
    };
    let net = fixture.delta_net([1, 1, WIDTH], true).into();
    let mut delta = Vec::from(
        [3 * WIDTH, 1].map(|rows| Op::Matmul { input: x, linear: fixture.linear(Format::Q8_0, [rows, WIDTH], true) }),
    );
    delta.push(Op::DeltaNet { mixed: Value(1), gate: x, alpha: Value(2), beta: Value(2), net });
    let stages = vec![
        Stage { role: Role::Input, ops: vec![Op::Embed { table: embedding }], widths: vec![WIDTH; 2] },
        Stage { role, ops: lookups, widths: vec![WIDTH; 4] },
        attend(Keys::Own { key: x, value: x }),
        attend(Keys::Shared { stage: 2 }),
        Stage { role, ops: delta, widths: vec![WIDTH, 3 * WIDTH, 1, WIDTH] },
    ];
    Program {
        stages,
        tables: vec![first, second],
        width: WIDTH,
        vocabulary: 9,
        context: CAPACITY.context,
        pooling: None,
    }
}

#[test]
fn the_input_stage_looks_up_every_table() {
    let mut fixture = Fixture::new();
    let program = stateful_program(&mut fixture);
    let mut executor = Executor::load(&program, &[0, 1], CAPACITY, Some(1), &fixture.reader()).unwrap();
    let tokens = [8, 0, 3, 8];
    let residual = guarded(4 * 32, |residual| executor.run(0..2, &tokens, &mut [], residual).unwrap());

    let rows = |table: &Table| {
        let (all, columns) = (fixture.weights(&table.matrix), table.matrix.columns);
        tokens
            .iter()
            .flat_map(|&token| &all[token as usize * columns..][..columns])
            .map(|x| x * 4.0)
            .collect::<Vec<_>>()
    };
    let tables: Vec<_> = program.tables.iter().map(rows).collect();
    assert_eq!(executor.tables(4).into_iter().map(widened).collect::<Vec<_>>(), tables);
    let (Op::Embed { table }, Op::Scale { factor, .. }) = (&program.stages[0].ops[0], &program.stages[1].ops[1]) else {
        unreachable!()
    };
    let (looked_up, factor) = (tables[1].chunks(96).flat_map(|row| &row[32..64]), fixture.values(factor)[0]);
    let expected: Vec<_> = rows(table).iter().zip(looked_up).map(|(x, y)| x + y * factor).collect();
    assert!(exact::relative_error(&residual, &expected) < 1e-6);
}

#[test]
fn a_snapshot_brings_back_rings_and_states_into_either_bank() {
    let mut fixture = Fixture::new();
    let program = stateful_program(&mut fixture);
    let sizes =
        [2, 3, 4].map(|stage| stage_bytes(&program, stage, CAPACITY)).map(|bytes| (bytes.cache, bytes.checkpoint));
    let (ring, bank) = (256 * 2 * 32 * 2, (3 * 96 + 32 * 32) * 4);
    assert_eq!(sizes, [(ring, ring), (0, 0), (2 * bank, bank)]);

    let mut executor = Executor::load(&program, &[0, 1, 2, 3, 4], CAPACITY, Some(2), &fixture.reader()).unwrap();
    let step = |executor: &mut Executor, cache: &mut Cache, position, bank, tokens: [u32; 6]| {
        let sequences = &mut [Sequence { cache, position, tokens: 6, bank }];
        guarded(6 * 32, |residual| executor.run(0..5, &tokens, sequences, residual).unwrap())
    };
    let mut cache = executor.new_cache().unwrap();
    step(&mut executor, &mut cache, 0, 0, [1, 2, 3, 4, 5, 6]);
    let snapshot = executor.save(&cache, 1).unwrap();
    let expected = step(&mut executor, &mut cache, 6, 1, [7, 8, 0, 1, 2, 3]);
    assert!(expected.iter().all(|value| value.is_finite()));
    for bank in [0, 1] {
        // All the way around the ring.
        for index in 2..50 {
            step(&mut executor, &mut cache, 6 * index, index % 2, [0; 6]);
        }
        executor.restore(&mut cache, bank, &snapshot);
        assert_eq!(bits(&step(&mut executor, &mut cache, 6, bank, [7, 8, 0, 1, 2, 3])), bits(&expected));
    }
}
