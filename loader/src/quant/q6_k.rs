//! `low: [u8; 128], high: [u8; 64], scales: [i8; 16], d: f16`; a weight is `d * scale * (q - 32)`.
//!
//! Each half of the block has 64 bytes of `low` (low nibbles, then high) and 32 of `high` (two bits at a time).

pub fn decode(block: &[u8; 210], values: &mut [f32; 256]) {
    let d = super::half_at(block, 208);
    for (i, value) in values.iter_mut().enumerate() {
        let (half, at) = (i / 128, i % 128);
        let low = block[half * 64 + at % 64] >> (at / 64 * 4) & 15;
        let high = block[128 + half * 32 + at % 32] >> (at / 32 * 2) & 3;
        *value = d * f32::from(block[192 + i / 16].cast_signed()) * (f32::from(low | high << 4) - 32.0);
    }
}
