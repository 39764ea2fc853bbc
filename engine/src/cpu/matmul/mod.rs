//! `matrix · input + bias`. Each thread takes a strip of the matrix's rows for all tokens.
//!
//! Whatever the number of tokens, a result is made by the same operations in the same order.

mod codebooks;
mod float;
mod formats;
mod input;
mod quantized;
#[cfg(test)]
mod tests;
mod tiles;
mod unit;

use std::ops::Range;

use onecopy_loader::quant::Format;

use self::formats::with_decoder;
pub use self::input::{InputChunk, quantize, quantized_bytes};
pub use self::tiles::Tiles;
use super::simd::{Backend, Floats, LANES, Simd, dispatch};
use super::strips::{Strip, for_each_strip};

/// The tiles in a strip. They take turns on inputs that are in the first-level cache.
const STRIP_TILES: usize = 4;

/// Whether [`matmul`] reads its `quantized` argument for such a matrix, rather than `input`.
pub fn takes_quantized_input(format: Format) -> bool {
    with_decoder!(format, D, float => false, quantized => true)
}

/// `input` is `[tokens, columns]`, `quantized` is what [`quantize`] made of it, and `output` is `[tokens, rows]`.
pub fn matmul(
    backend: Backend,
    matrix: &Tiles,
    bias: Option<&[f32]>,
    input: &[f32],
    quantized: &[InputChunk],
    output: &mut [f32],
) {
    matmul_rows(backend, matrix, 0..matrix.rows, bias, input, quantized, output);
}

/// [`matmul`] with only these `rows` of the matrix and the bias. They start at a tile's edge.
pub fn matmul_rows(
    backend: Backend,
    matrix: &Tiles,
    rows: Range<usize>,
    bias: Option<&[f32]>,
    input: &[f32],
    quantized: &[InputChunk],
    output: &mut [f32],
) {
    // A router has too few rows to give every thread a whole strip.
    let tiles = if matrix.rows <= 256 { 1 } else { STRIP_TILES };
    for_each_strip(output, rows.len(), tiles * LANES, |strip| {
        let mut strip = strip.shifted(rows.start);
        with_decoder!(matrix.format, D,
            float => dispatch!(backend, |simd| float::multiply::<_, D>(simd, matrix, input, &mut strip)),
            quantized => dispatch!(backend, |simd| quantized::multiply::<_, D>(simd, matrix, quantized, &mut strip))
        );
        if let Some(bias) = bias {
            let bias = &bias[strip.columns()];
            for token in 0..strip.rows() {
                strip.row(token).iter_mut().zip(bias).for_each(|(value, bias)| *value += bias);
            }
        }
    });
}

/// Writes one token's results for one of the strip's tiles, less any lanes past the matrix's last row.
#[inline(always)]
fn store<S: Simd>(results: Floats<S>, strip: &mut Strip<'_>, token: usize, tile: usize) {
    match &mut strip.row(token)[tile * LANES..] {
        whole if whole.len() >= LANES => results.store(whole),
        part => part.copy_from_slice(&results.to_array()[..part.len()]),
    }
}
