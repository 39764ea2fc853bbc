//! The kernels for quantized weights: byte dot products, scaled once a group.

use std::array::from_fn;

use super::formats::{BLOCK, Block, Coding, Quantized};
use super::input::{CHUNK, InputBlock, InputChunk};
use super::tiles::Tiles;
use super::unit::Unit;
use super::{STRIP_TILES, store};
use crate::cpu::simd::{Floats, LANES, PREFETCH, Simd, Words, compiled_for};
use crate::cpu::strips::Strip;

/// The tokens that share one decoding of the weights. A chunk of their inputs is 24 KiB.
const PASS_TOKENS: usize = 64;

#[inline(always)]
pub fn multiply<S: Simd, D: Quantized>(simd: S, matrix: &Tiles, input: &[InputChunk], strip: &mut Strip<'_>) {
    const { assert!(CHUNK.is_multiple_of(D::FORMAT.unit_weights())) };
    match strip.rows() {
        1 => compiled_for!(simd, few_tokens::<S, D, 1>(simd, matrix, input, strip)),
        2 => compiled_for!(simd, few_tokens::<S, D, 2>(simd, matrix, input, strip)),
        3..=4 => compiled_for!(simd, few_tokens::<S, D, 4>(simd, matrix, input, strip)),
        _ => compiled_for!(simd, many_tokens::<S, D>(simd, matrix, input, strip)),
    }
}

/// The kernel for decode and for short guesses, of up to `T` tokens. Memory sets the pace, so the weights are read
/// straight through and decoded in registers.
#[inline(always)]
fn few_tokens<S: Simd, D: Quantized, const T: usize>(
    simd: S,
    matrix: &Tiles,
    input: &[InputChunk],
    strip: &mut Strip<'_>,
) {
    let (unit_bytes, unit_blocks) = const { (LANES * D::FORMAT.unit_bytes(), D::FORMAT.unit_weights() / BLOCK) };
    let (tokens, units_per_chunk) = (if T > 2 { strip.rows() } else { T }, CHUNK / BLOCK / unit_blocks);
    for (index, tile) in matrix.holding(strip.columns()).enumerate() {
        let mut totals = [Floats::splat(simd, 0.0); T];
        for (number, bytes) in tile.chunks_exact(unit_bytes).enumerate() {
            let (unit, chunk) = (Unit { simd, bytes }, &input[number / units_per_chunk * tokens..][..tokens]);
            // The last token stands in for any that is missing.
            let inputs: [_; T] =
                from_fn(|t| &chunk[t.min(tokens - 1)][number % units_per_chunk * unit_blocks..][..unit_blocks]);
            // Blocks are taken two at a time, since they often share bytes, a nibble each.
            for pair in 0..unit_blocks / 2 {
                unit.prefetch(pair, unit_blocks / 2, PREFETCH);
                let (even, odd) = (2 * pair, 2 * pair + 1);
                accumulate::<S, D::Coding, T>(simd, &D::block(unit, even), from_fn(|t| &inputs[t][even]), &mut totals);
                accumulate::<S, D::Coding, T>(simd, &D::block(unit, odd), from_fn(|t| &inputs[t][odd]), &mut totals);
            }
        }
        for (token, total) in totals.into_iter().enumerate().take(tokens) {
            store(total, strip, token, index);
        }
    }
}

/// The kernel for more tokens. Arithmetic sets the pace, so a chunk of a tile is decoded once, and then meets a few
/// tokens at a time.
#[inline(always)]
fn many_tokens<S: Simd, D: Quantized>(simd: S, matrix: &Tiles, input: &[InputChunk], strip: &mut Strip<'_>) {
    let (unit_bytes, unit_blocks) = const { (LANES * D::FORMAT.unit_bytes(), D::FORMAT.unit_weights() / BLOCK) };
    let chunk_bytes = const { LANES * D::FORMAT.bytes_for(CHUNK) };
    let (tokens, zero) = (strip.rows(), Floats::splat(simd, 0.0));
    let mut decoded = [Block { q: [Words::zero(simd); _], scales: [zero; 2], biases: [zero; 2] }; CHUNK / BLOCK];
    for first in (0..tokens).step_by(PASS_TOKENS) {
        let count = PASS_TOKENS.min(tokens - first);
        let mut totals = [[zero; PASS_TOKENS]; STRIP_TILES];
        for chunk in 0..matrix.columns.div_ceil(CHUNK) {
            let inputs = &input[chunk * tokens + first..][..count];
            for (tile, totals) in matrix.holding(strip.columns()).zip(&mut totals) {
                let mut blocks = 0;
                for bytes in tile[chunk * chunk_bytes..].chunks_exact(unit_bytes).take(decoded.len() / unit_blocks) {
                    let unit = Unit { simd, bytes };
                    for pair in 0..unit_blocks / 2 {
                        unit.prefetch(pair, unit_blocks / 2, chunk_bytes);
                        decoded[blocks + 2 * pair] = D::block(unit, 2 * pair);
                        decoded[blocks + 2 * pair + 1] = D::block(unit, 2 * pair + 1);
                    }
                    blocks += unit_blocks;
                }
                accumulate_tokens::<S, D::Coding>(simd, &decoded[..blocks], inputs, totals);
            }
        }
        for (tile, totals) in totals.iter().enumerate().take(strip.columns().len().div_ceil(LANES)) {
            for (token, total) in totals[..count].iter().enumerate() {
                store(*total, strip, first + token, tile);
            }
        }
    }
}

/// Adds a decoded chunk times each token's inputs. It is a function of its own, so that formats share it.
#[inline(always)]
fn accumulate_tokens<S: Simd, C: Coding>(
    simd: S,
    weights: &[Block<S>],
    inputs: &[InputChunk],
    totals: &mut [Floats<S>],
) {
    compiled_for!(simd, {
        let mut token = 0;
        while token < inputs.len() {
            let (inputs, totals) = (&inputs[token..], &mut totals[token..]);
            token += match inputs.len() {
                8.. if S::ROOMY => accumulate_chunk::<S, C, 8>(simd, weights, inputs, totals),
                4.. => accumulate_chunk::<S, C, 4>(simd, weights, inputs, totals),
                _ => accumulate_chunk::<S, C, 1>(simd, weights, inputs, totals),
            };
        }
    });
}

/// Accumulates the first `T` tokens, and returns `T`.
#[inline(always)]
fn accumulate_chunk<S: Simd, C: Coding, const T: usize>(
    simd: S,
    weights: &[Block<S>],
    inputs: &[InputChunk],
    totals: &mut [Floats<S>],
) -> usize {
    let inputs: &[_; T] = inputs.first_chunk().expect("T tokens");
    let totals: &mut [_; T] = totals.first_chunk_mut().expect("T tokens");
    let mut running = *totals;
    for (index, block) in (0..CHUNK / BLOCK).zip(weights) {
        accumulate::<S, C, T>(simd, block, from_fn(|t| &inputs[t][index]), &mut running);
    }
    *totals = running;
    T
}

/// Adds one block of weights times each token's block of inputs.
#[inline(always)]
fn accumulate<S: Simd, C: Coding, const T: usize>(
    simd: S,
    weights: &Block<S>,
    inputs: [&InputBlock; T],
    totals: &mut [Floats<S>; T],
) {
    // The words whose products can be summed before widening: a 16-bit sum takes two products a word.
    let (words, run) = const {
        let (words, largest) = (C::GROUP / 4, if C::BITS == 8 { 128 } else { (1 << C::BITS) - 1 });
        let fit = 1 << (i16::MAX as usize / (2 * 127 * largest)).ilog2();
        (words, if S::NARROW_SUMS && fit < words { fit } else { words })
    };
    for group in 0..BLOCK / C::GROUP {
        let mut dots = [Words::zero(simd); T];
        for start in 0..words / run {
            let mut sums = [Words::zero(simd); T];
            for word in 0..run {
                let word = group * words + start * run + word;
                for t in 0..T {
                    sums[t] = sums[t].add_dot(weights.q[word], inputs[t].q[word], C::BITS == 8);
                }
            }
            for t in 0..T {
                dots[t] = dots[t] + sums[t].widen();
            }
        }
        for t in 0..T {
            let sum = if C::GROUP == BLOCK { inputs[t].sum } else { inputs[t].half_sums[group] };
            totals[t] = dots[t].to_floats().mul_add(weights.scales[group] * inputs[t].scale, totals[t]);
            totals[t] = weights.biases[group].mul_add(Floats::splat(simd, sum), totals[t]);
        }
    }
}
