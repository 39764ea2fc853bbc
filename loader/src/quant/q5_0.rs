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

/// Two blocks become `low: [[u8; 16]; 2], high: [u32; 2], d: [f16; 2]`.
///
/// Bit `8 * b + i` of `high` is weight `4 * i + b`'s, so that one shift lines four bits up with their nibbles.
pub fn pack(blocks: &[u8], unit: &mut [u8]) {
    for (i, block) in blocks.chunks_exact(22).enumerate() {
        let bits = u32::from_le_bytes([block[2], block[3], block[4], block[5]]);
        // The product copies a nibble's bits 0 to 3 to bits 0, 8, 16 and 24.
        let high =
            (0..8).fold(0, |high, quad| high | (((bits >> (4 * quad) & 15) * 0x0020_4081) & 0x0101_0101) << quad);
        unit[16 * i..][..16].copy_from_slice(&block[6..]);
        unit[32 + 4 * i..][..4].copy_from_slice(&u32::to_le_bytes(high));
        unit[40 + 2 * i..][..2].copy_from_slice(&block[..2]);
    }
}
