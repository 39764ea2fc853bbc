//! `scales: [u8; 16], q: [u8; 64], d: f16, dmin: f16`; a weight is `d * scale * q - dmin * min`.
//!
//! Each group of 16 has a byte of `scales`: the scale, then the min. Each 32 bytes of `q` hold 128 weights, two bits
//! at a time.

use super::fields::{half_at, put_chunks, span_pairs};

pub fn decode(block: &[u8; 84], values: &mut [f32; 256]) {
    let (d, dmin) = (half_at(block, 80), half_at(block, 82));
    for (i, value) in values.iter_mut().enumerate() {
        let (factors, q) = (block[i / 16], block[16 + i / 128 * 32 + i % 32] >> (i % 128 / 32 * 2) & 3);
        *value = d * f32::from(factors & 15) * f32::from(q) - dmin * f32::from(factors >> 4);
    }
}

/// Each span's weights move together: byte `j` of its 16 has weights `j`, `16 + j`, `32 + j` and `48 + j`.
pub fn pack(block: &[u8], unit: &mut [u8]) {
    unit[..16].copy_from_slice(&block[..16]);
    put_chunks(&mut unit[16..], [0, 1, 2, 3].map(|span| span_pairs(&block[16..80], span)));
    unit[80..].copy_from_slice(&block[80..84]);
}
