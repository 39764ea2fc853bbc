//! The kernel for weights that are floats.

use super::formats::{BLOCK, Float};
use super::store;
use super::tiles::Tiles;
use super::unit::Unit;
use crate::cpu::simd::{Floats, LANES, PREFETCH, Simd};
use crate::cpu::strips::Strip;

#[inline(always)]
pub fn multiply<S: Simd, D: Float>(simd: S, matrix: &Tiles, input: &[f32], strip: &mut Strip<'_>) {
    let mut token = 0;
    while token < strip.rows() {
        token += match strip.rows() - token {
            8.. if S::ROOMY => multiply_tokens::<S, D, 8>(simd, matrix, input, token, strip),
            4.. => multiply_tokens::<S, D, 4>(simd, matrix, input, token, strip),
            _ => multiply_tokens::<S, D, 1>(simd, matrix, input, token, strip),
        };
    }
}

/// Multiplies `T` tokens from `first` on, and returns `T`.
#[inline(always)]
fn multiply_tokens<S: Simd, D: Float, const T: usize>(
    simd: S,
    matrix: &Tiles,
    input: &[f32],
    first: usize,
    strip: &mut Strip<'_>,
) -> usize {
    let (zero, blocks) = (Floats::splat(simd, 0.0), matrix.columns / BLOCK);
    let rows: [&[[f32; BLOCK]]; T] = std::array::from_fn(|t| &input.as_chunks().0[(first + t) * blocks..][..blocks]);
    for (index, tile) in matrix.holding(strip.columns()).enumerate() {
        let mut totals = [zero; T];
        // A float format's unit is its weights in order, so any run of them reads as a unit.
        for (block, bytes) in (0..blocks).zip(tile.chunks_exact(const { LANES * D::FORMAT.bytes_for(BLOCK) })) {
            let unit = Unit { simd, bytes };
            if T == 1 {
                unit.prefetch(0, 1, PREFETCH);
            }
            // Each block is summed apart, so that its chain of additions need not wait for the last one's.
            let mut sums = [zero; T];
            for column in 0..BLOCK {
                let weights = D::weight(unit, column);
                for (sum, row) in sums.iter_mut().zip(&rows) {
                    *sum = weights.mul_add(Floats::splat(simd, row[block][column]), *sum);
                }
            }
            for (total, sum) in totals.iter_mut().zip(&sums) {
                *total = *total + *sum;
            }
        }
        for (t, total) in totals.iter().enumerate() {
            store(*total, strip, first + t, index);
        }
    }
    T
}
