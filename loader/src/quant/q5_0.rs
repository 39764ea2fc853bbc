//! `d: f16, high: u32, low: [u8; 16]`; a weight is `d * (q - 16)`.
//!
//! The low nibbles are weights 0 to 15 and the high nibbles 16 to 31. Bit `i` of `high` is weight `i`'s fifth bit.

pub fn decode(block: &[u8; 22], values: &mut [f32; 32]) {
    let d = super::half_at(block, 0);
    for (i, value) in values.iter_mut().enumerate() {
        let low = block[6 + i % 16] >> (i / 16 * 4) & 15;
        let high = block[2 + i / 8] >> (i % 8) & 1;
        *value = d * (f32::from(low | high << 4) - 16.0);
    }
}
