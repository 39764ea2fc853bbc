//! `high: [u8; 32], low: [u8; 64], scales: [u8; 12], d: f16`; a weight is `d * (scale - 32) * (q - 4)`.
//!
//! Byte `j` of `high` has the third bits of weights `j`, `32 + j` and so on. `low` is laid out as Q2_K's weights are.
//! Each group of 16 has a 6-bit scale: a nibble of the first 8 bytes, and two bits of the last 4.

use super::fields::{BYTES, half_at, put_chunks, sixteen};

pub fn decode(block: &[u8; 110], values: &mut [f32; 256]) {
    let d = half_at(block, 108);
    for (i, value) in values.iter_mut().enumerate() {
        let group = i / 16;
        let scale =
            block[96 + group % 8] >> (group / 8 * 4) & 15 | (block[104 + group % 4] >> (group / 4 * 2) & 3) << 4;
        let low = block[32 + i / 128 * 32 + i % 32] >> (i % 128 / 32 * 2) & 3;
        let high = block[i % 32] >> (i / 32) & 1;
        *value = d * (f32::from(scale) - 32.0) * (f32::from(low | high << 2) - 4.0);
    }
}

/// A block becomes `own: [[u8; 16]; 4], shared: [[u8; 16]; 2], scales, d`, so that three weights in four are whole.
///
/// From its lowest bit up, byte `j` of a span's `own` has weights `j` and `16 + j`, and the top two bits of `48 + j`.
/// The span also has a nibble of byte `j` of `shared`, with weight `32 + j` and the lowest bit of `48 + j`.
pub fn pack(block: &[u8], unit: &mut [u8]) {
    for half in 0..2 {
        let [(first, low), (second, high)] = [0, 1].map(|span| {
            let [a, b, c, d] = [0, 1, 2, 3].map(|quarter| {
                let (group, at) = (2 * span + quarter / 2, quarter % 2 * 16);
                let low = sixteen(block, 32 + 32 * half + at) >> (2 * group) & (BYTES * 3);
                low | (sixteen(block, at) >> (4 * half + group) & BYTES) << 2
            });
            (a | b << 3 | (d & (BYTES * 6)) << 5, c | (d & BYTES) << 3)
        });
        put_chunks(&mut unit[32 * half..], [first, second]);
        put_chunks(&mut unit[64 + 16 * half..], [low | high << 4]);
    }
    unit[96..].copy_from_slice(&block[96..110]);
}
