//! A band is a part of the KV cache that is 32 lanes wide. Attention only ever adds up its lines, each times a number.

use std::ops::Range;

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::cpu::simd::{Floats, LANES, Simd, compiled_for};
use crate::program::MAX_KEY_SIZE;

/// The lanes in a band.
pub const BAND: usize = 2 * LANES;

/// One factor for each line of a band, or one result for each lane of several bands.
pub type Row = [f32; MAX_KEY_SIZE];

pub trait Band: Copy {
    /// The first or the second 16 lanes of a line.
    fn load<S: Simd>(self, simd: S, line: usize, side: usize) -> Floats<S>;
}

/// Brings a number within a half float's range. What is not finite becomes NaN, which no softmax can hide.
fn clamp(value: f32) -> f32 {
    const LARGEST: f32 = f16::MAX.to_f32_const();
    if value.is_finite() { value.clamp(-LARGEST, LARGEST) } else { f32::NAN }
}

pub fn to_halves(values: &[f32; BAND]) -> [[u8; 2]; BAND] {
    let mut halves = [f16::ZERO; BAND];
    halves.convert_from_f32_slice(&values.map(clamp));
    halves.map(f16::to_le_bytes)
}

/// Rounds `values` to signed bytes, and returns those and their half-float scale.
pub fn to_bytes(values: &[f32; BAND]) -> ([u8; BAND], [u8; 2]) {
    let values = values.map(clamp);
    // Compared as integers, NaN is larger than any number, so it becomes the scale.
    let largest = f32::from_bits(values.iter().fold(0, |largest, value| value.abs().to_bits().max(largest)));
    let scale = f16::from_f32(largest / 127.0);
    let inverse = scale.to_f32().recip();
    (values.map(|value| ((value * inverse + 0.5f32.copysign(value)) as i8).cast_unsigned()), scale.to_le_bytes())
}

/// Adds `lines` of `band`, each times a row's factor for it, to that row's 32 `sums` from `at` on.
#[inline(always)]
pub fn add_lines<S: Simd>(simd: S, band: impl Band, lines: Range<usize>, factors: &[Row], sums: &mut [Row], at: usize) {
    compiled_for!(simd, {
        let mut row = 0;
        while row < factors.len() {
            let (factors, sums) = (&factors[row..], &mut sums[row..]);
            row += match factors.len() {
                4.. => add_lines_to_rows::<S, 4>(simd, band, lines.clone(), factors, sums, at),
                2.. => add_lines_to_rows::<S, 2>(simd, band, lines.clone(), factors, sums, at),
                _ => add_lines_to_rows::<S, 1>(simd, band, lines.clone(), factors, sums, at),
            };
        }
    })
}

/// Does the first `R` rows, and returns `R`.
#[inline(always)]
fn add_lines_to_rows<S: Simd, const R: usize>(
    simd: S,
    band: impl Band,
    lines: Range<usize>,
    factors: &[Row],
    sums: &mut [Row],
    at: usize,
) -> usize {
    let (factors, sums) = (&factors[..R], &mut sums[..R]);
    // Both sides of the band are taken at once, if the registers hold them.
    let sides = if S::ROOMY || R < 4 { 2 } else { 1 };
    for pass in 0..2 / sides {
        let mut running = [[Floats::splat(simd, 0.0); R]; 2];
        for (side, running) in running[..sides].iter_mut().enumerate() {
            for row in 0..R {
                running[row] = Floats::load(simd, &sums[row][at + (pass + side) * LANES..]);
            }
        }
        for line in lines.clone() {
            for (side, running) in running[..sides].iter_mut().enumerate() {
                let lanes = band.load(simd, line, pass + side);
                for row in 0..R {
                    running[row] = lanes.mul_add(Floats::splat(simd, factors[row][line]), running[row]);
                }
            }
        }
        for (side, running) in running[..sides].iter().enumerate() {
            for row in 0..R {
                running[row].store(&mut sums[row][at + (pass + side) * LANES..]);
            }
        }
    }
    R
}

/// Combines lanes as a tree, which is four steps deep rather than fifteen.
#[inline(always)]
pub fn reduce(mut lanes: [f32; LANES], combine: impl Fn(f32, f32) -> f32) -> f32 {
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] = combine(lanes[lane], lanes[half + lane]);
        }
    }
    lanes[0]
}
