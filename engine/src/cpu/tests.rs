//! What the kernels' tests share, and the tests of the executor and its small parts.

use std::sync::Arc;

use onecopy_loader::quant::Format;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::fixture::{Fixture, widened};
use super::footprint::{FIRST_VALUE, value_buffers};
use super::*;
use crate::program::{
    Activation, Arithmetic, Attention, CacheType, Input, Keeping, Keys, Op, Recurrence, Rope, RopeLayout, Sequence,
    Stage, Table, Value, Wanted,
};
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
const CAPACITY: Capacity = Capacity::whole(300, 6, CacheType::F16);

/// These tokens from `position` on, all within `page` of the KV cache. Every row's logits are wanted.
fn sequence(tokens: &[u32], position: usize, page: u32) -> Sequence {
    let mut sequence = Sequence::in_first_pages(position..position + tokens.len(), [Keeping::Everything]);
    sequence.pages.tables[0].pages = vec![page];
    Sequence { input: Input::Tokens(tokens.to_vec()), wanted: Wanted::Logits(tokens.len()), ..sequence }
}

fn logits(executor: &mut Executor, batch: &Batch, residual: &[f32]) -> Vec<f32> {
    let row =
        |outcome: Result<Outcome>| if let Ok(Outcome::Logits(row)) = outcome { row } else { panic!("{outcome:?}") };
    let output = *executor.stages.keys().last().unwrap();
    executor.outcomes(output, batch, residual, &batch.outputs()).unwrap().into_iter().flat_map(row).collect()
}

#[test]
fn sequences_in_one_batch_across_executors_match_each_alone() {
    let (_, mut whole) = load(&[0, 1, 2, 3, 4, 5], 1);
    let mut alone = |tokens: &[u32]| {
        let step = |(position, &token)| {
            let batch = Batch::of(sequence(&[token], position, 0));
            let residual = guarded(WIDTH, |residual| whole.run(0..5, &batch, &mut [], residual).unwrap());
            logits(&mut whole, &batch, &residual)
        };
        tokens.iter().enumerate().map(step).collect::<Vec<_>>()
    };
    let (first, second) = (alone(&[3, 74, 0, 9, 9, 41]), alone(&[8, 3, 60]));

    let mut parts = [load(&[0, 1, 4], 3).1, load(&[2, 3, 5], 2).1];
    let mut step = |sequences: [Sequence; 2]| {
        let batch = Batch { sequences: sequences.into(), arithmetic: Arithmetic::MatVec, uncut: None };
        let mut residual = vec![f32::NAN; batch.rows() * WIDTH];
        for (part, stages) in [(0, 0..2), (1, 2..4), (0, 4..5)] {
            parts[part].run(stages, &batch, &mut [], &mut residual).unwrap();
        }
        logits(&mut parts[1], &batch, &residual)
    };
    let mut together = step([sequence(&[3], 0, 1), sequence(&[8, 3], 0, 0)]);
    together.extend(step([sequence(&[74, 0, 9, 9, 41], 1, 1), sequence(&[60], 2, 0)]));
    let expected = [&first[..1], &second[..2], &first[1..], &second[2..]].concat().concat();
    assert!(first[3] != first[4]);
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

/// An input stage with two tables, then stages with: lookups, a window, that window shared, and a DeltaNet.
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
    let plain = Attention::plain(1, 1, WIDTH, Rope::plain(RopeLayout::Adjacent, WIDTH, 100.0));
    let attention = Attention { scale: 0.1, window: Some(3), ..plain };
    let attend = |keys| {
        let op = Op::Attention { query: x, rotating: None, keys, gate: None, attention: attention.clone().into() };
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
        least_batch: 1,
        head: None,
        stages,
        tables: vec![first, second],
        width: WIDTH,
        vocabulary: 9,
        context: CAPACITY.context,
        pooling: None,
        encoder: None,
        readout: None,
    }
}

#[test]
fn the_input_stage_looks_up_every_table() {
    let mut fixture = Fixture::new();
    let program = stateful_program(&mut fixture);
    let mut executor = Executor::load(&program, &[0, 1], CAPACITY, Some(1), &fixture.reader()).unwrap();
    let (tokens, mut table_rows) = ([8, 0, 3, 8], [f32::NAN; 4 * 5 * 32]);
    let residual = guarded(4 * 32, |residual| {
        executor.run(0..2, &Batch::of(sequence(&tokens, 0, 0)), &mut table_rows, residual).unwrap()
    });

    let rows = |table: &Table| {
        let (all, columns) = (fixture.weights(&table.matrix), table.matrix.columns);
        tokens
            .iter()
            .flat_map(|&token| &all[token as usize * columns..][..columns])
            .map(|x| x * 4.0)
            .collect::<Vec<_>>()
    };
    let tables: Vec<_> = program.tables.iter().map(rows).collect();
    assert_eq!(
        Tables(program.tables.clone()).split(&table_rows, 4).into_iter().map(widened).collect::<Vec<_>>(),
        tables
    );
    let (Op::Embed { table }, Op::Scale { factor, .. }) = (&program.stages[0].ops[0], &program.stages[1].ops[1]) else {
        unreachable!()
    };
    let (looked_up, factor) = (tables[1].chunks(96).flat_map(|row| &row[32..64]), fixture.values(factor)[0]);
    let expected: Vec<_> = rows(table).iter().zip(looked_up).map(|(x, y)| x + y * factor).collect();
    assert!(exact::relative_error(&residual, &expected) < 1e-6);
}

#[test]
fn a_page_survives_growth_a_copy_and_a_stay_in_ram() {
    let (mut fixture, capacity) = (Fixture::new(), Capacity { context: 1000, reserved: 1000, ..CAPACITY });
    let (program, keepings) = (stateful_program(&mut fixture), [Keeping::Window(3), Keeping::Recurrent]);
    let sizes =
        [2, 3, 4].map(|stage| stage_bytes(&program, stage, capacity)).map(|bytes| (bytes.cache, bytes.checkpoint));
    let (window, state) = (256 * 2 * 32 * 2, (3 * 96 + 32 * 32 + 16 * (96 + 4)) * 4);
    assert_eq!(sizes, [(2 * window, 2 * window), (0, 0), (2 * state, state)]);

    let mut executor = Executor::load(&program, &[0, 1, 2, 3, 4], capacity, Some(2), &fixture.reader()).unwrap();
    // A step reads both kinds of state from `page`, and writes its recurrent state to page 0 or, at first, to `page`.
    let step = |executor: &mut Executor, position: usize, page: u32| {
        let mut sequence = sequence(&[1, 2, 3, 4, 5, 6], position, page);
        let (source, destination) = if position == 0 { (None, page) } else { (Some(page), 0) };
        sequence.pages.tables[0].keeping = keepings[0];
        sequence.pages.recurrence = Some(Recurrence { source, unfolded: 0, destination, is_guess: false });
        guarded(6 * 32, |residual| executor.run(0..5, &Batch::of(sequence), &mut [0.0; 6 * 5 * 32], residual).unwrap())
    };
    let first = step(&mut executor, 0, 1);
    let expected = step(&mut executor, 6, 1);
    assert!(expected.iter().all(|value| value.is_finite()) && first != expected);
    for keeping in keepings {
        let (mut stored, pools) = (vec![0; executor.pools.page_bytes(keeping)], &mut executor.pools);
        pools.resize(keeping, 4, 2).unwrap();
        pools.copy_page(keeping, 1, 2);
        pools.zip_page(keeping, 1, &mut stored, |part, stored| stored.copy_from_slice(part));
        pools.zip_page(keeping, 3, &mut stored, |part, stored| part.copy_from_slice(stored));
    }
    (1..4).for_each(|page| assert_eq!(bits(&step(&mut executor, 6, page)), bits(&expected)));
}
