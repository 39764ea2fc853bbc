//! What the kernels' tests share, and the tests of the executor and its small parts.

use std::sync::Arc;

use onecopy_loader::quant::Format;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::footprint::{FIRST_VALUE, value_buffers};
use super::*;
use crate::Shape;
use crate::program::{Activation, CacheType, Op, Stage, Value};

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

#[test]
fn silu_matches_f64_arithmetic() {
    let mut gate: Vec<_> = (-10_000..10_000).map(|step| step as f32 / 97.0).collect();
    gate[..5].copy_from_slice(&[f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 1e30, -1e30]);
    let up = floats(&mut seeded(), gate.len());
    for backend in Backend::available() {
        let output =
            guarded(gate.len(), |output| elementwise::gated_activation(backend, Activation::Silu, &gate, &up, output));
        assert!(!output[..3].iter().any(|value| value.is_finite()), "{backend:?}");
        for ((&have, &x), &up) in output.iter().zip(&gate).zip(&up).skip(3) {
            assert_close(have, f64::from(x) / (1.0 + f64::from(-x).exp()) * f64::from(up), backend);
        }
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
    let program = crate::models::build(file.header()).unwrap();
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
            guarded(75, |logits| whole.logits(&residual, logits))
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
        guarded(tokens.len() * 75, |logits| parts[1].logits(&residual, logits))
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
    assert!(executor.pool.is_none());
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
