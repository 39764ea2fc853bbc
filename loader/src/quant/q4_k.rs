//! `d: f16, dmin: f16, scales: [u8; 12], q: [u8; 128]`; a weight is `d * scale * q - dmin * min`.
//!
//! Each group of 32 has a 6-bit scale and min. Each 32 bytes of `q` hold two groups: low nibbles, then high.

use super::fields::half_at;

pub fn decode(block: &[u8; 144], values: &mut [f32; 256]) {
    let (d, dmin) = (half_at(block, 0), half_at(block, 2));
    for (group, values) in values.chunks_exact_mut(32).enumerate() {
        let (scale, min) = scale_and_min(&block[4..16], group);
        for (value, byte) in values.iter_mut().zip(&block[16 + group / 2 * 32..]) {
            *value = d * f32::from(scale) * f32::from(byte >> (group % 2 * 4) & 15) - dmin * f32::from(min);
        }
    }
}

/// Groups 0 to 3 take the low 6 bits of bytes 0 to 7. Groups 4 to 7 take a nibble of bytes 8 to 11 and the spare bits.
pub fn scale_and_min(packed: &[u8], group: usize) -> (u8, u8) {
    let (scale, min, nibbles) = (packed[group % 4], packed[4 + group % 4], packed[8 + group % 4]);
    if group < 4 { (scale & 63, min & 63) } else { (nibbles & 15 | scale >> 6 << 4, nibbles >> 4 | min >> 6 << 4) }
}
