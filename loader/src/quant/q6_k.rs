//! `low: [u8; 128], high: [u8; 64], scales: [i8; 16], d: f16`; a weight is `d * scale * (q - 32)`.
//!
//! Each half of the block has 64 bytes of `low` (low nibbles, then high) and 32 of `high` (two bits at a time).

use super::fields::{BYTES, half_at, put_chunks, sixteen, span_pairs};

pub fn decode(block: &[u8; 210], values: &mut [f32; 256]) {
    let d = half_at(block, 208);
    for (i, value) in values.iter_mut().enumerate() {
        let (half, at) = (i / 128, i % 128);
        let low = block[half * 64 + at % 64] >> (at / 64 * 4) & 15;
        let high = block[128 + half * 32 + at % 32] >> (at / 32 * 2) & 3;
        *value = d * f32::from(block[192 + i / 16].cast_signed()) * (f32::from(low | high << 4) - 32.0);
    }
}

/// A block becomes `scales: [i8; 16], spans: [{low: [u8; 32], high: [u8; 16]}; 4], d: f16`.
///
/// Byte `j` of `low` has weights `j` and `32 + j`; byte `j` of `high` has weights `j`, `16 + j`, `32 + j` and `48 + j`.
pub fn pack(block: &[u8], unit: &mut [u8]) {
    unit[..16].copy_from_slice(&block[192..208]);
    unit[208..].copy_from_slice(&block[208..]);
    for (span, packed) in unit[16..208].chunks_exact_mut(48).enumerate() {
        let low = |quarter: usize| sixteen(block, span / 2 * 64 + quarter * 16) >> (span % 2 * 4) & (BYTES * 0x0f);
        put_chunks(packed, [low(0) | low(2) << 4, low(1) | low(3) << 4, span_pairs(&block[128..192], span)]);
    }
}
