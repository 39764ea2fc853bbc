//! Q4_0 is `d: f16, q: [u8; 16]`, and a weight is `d * (q - 8)`. Q4_1 has `m: f16` after `d`, and a weight is `d * q + m`.
//!
//! The low nibbles are weights 0 to 15 and the high nibbles 16 to 31.

use super::fields::{BYTES, half_at, nibble, pair_halves, put_chunks, sixteen};

pub fn decode(block: &[u8; 18], values: &mut [f32; 32]) {
    let d = half_at(block, 0);
    *values = std::array::from_fn(|i| d * (f32::from(nibble(&block[2..], i)) - 8.0));
}

pub fn decode_with_min(block: &[u8; 20], values: &mut [f32; 32]) {
    let (d, m) = (half_at(block, 0), half_at(block, 2));
    *values = std::array::from_fn(|i| d * f32::from(nibble(&block[4..], i)) + m);
}

/// Two blocks of `N` bytes become `q: [u8; 32], d: [f16; 2]`, and then `m: [f16; 2]` if they have it.
///
/// Byte `j` of `q` has weight `j` of each block, as in Q4_K, so that the second's scale can stand in for a shift.
pub fn pack<const N: usize>(blocks: &[u8], unit: &mut [u8]) {
    let (first, second, low) = (sixteen(blocks, N - 16), sixteen(blocks, 2 * N - 16), BYTES * 0x0f);
    put_chunks(unit, [first & low | (second & low) << 4, first >> 4 & low | second & !low]);
    pair_halves::<N>(blocks, N - 16, &mut unit[32..]);
}
