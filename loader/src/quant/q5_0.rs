//! Q5_0 is `d: f16, high: u32, low: [u8; 16]`, and a weight is `d * (q - 16)`. Q5_1 has `m: f16` after `d`, and a
//! weight is `d * q + m`.
//!
//! The low nibbles are weights 0 to 15 and the high nibbles 16 to 31. Bit `i` of `high` is weight `i`'s fifth bit.

use super::fields::{half_at, nibble, pair_halves};

pub fn decode(block: &[u8; 22], values: &mut [f32; 32]) {
    let d = half_at(block, 0);
    *values = std::array::from_fn(|i| d * (five_bits(&block[2..], i) - 16.0));
}

pub fn decode_with_min(block: &[u8; 24], values: &mut [f32; 32]) {
    let (d, m) = (half_at(block, 0), half_at(block, 2));
    *values = std::array::from_fn(|i| d * five_bits(&block[4..], i) + m);
}

fn five_bits(high_and_low: &[u8], i: usize) -> f32 {
    f32::from(nibble(&high_and_low[4..], i) | (high_and_low[i / 8] >> (i % 8) & 1) << 4)
}

/// Two blocks of `N` bytes become `low: [[u8; 16]; 2], high: [u32; 2], d: [f16; 2]`, and then `m: [f16; 2]` if they
/// have it.
///
/// Bit `8 * b + i` of `high` is weight `4 * i + b`'s, so that one shift lines four bits up with their nibbles.
pub fn pack<const N: usize>(blocks: &[u8], unit: &mut [u8]) {
    for (i, block) in blocks.as_chunks::<N>().0.iter().enumerate() {
        let bits = u32::from_le_bytes(*block[N - 20..].first_chunk().expect("4 bytes"));
        // The product copies a nibble's bits 0 to 3 to bits 0, 8, 16 and 24.
        let high =
            (0..8).fold(0, |high, quad| high | (((bits >> (4 * quad) & 15) * 0x0020_4081) & 0x0101_0101) << quad);
        unit[16 * i..][..16].copy_from_slice(&block[N - 16..]);
        unit[32 + 4 * i..][..4].copy_from_slice(&u32::to_le_bytes(high));
    }
    pair_halves::<N>(blocks, N - 20, &mut unit[40..]);
}
