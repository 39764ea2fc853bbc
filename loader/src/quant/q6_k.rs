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

/// A block becomes `scales: [i8; 16], spans: [{low: [u8; 32], high: [u8; 16]}; 4], d: f16`.
///
/// Byte `j` of `low` has weights `j` and `32 + j`; byte `j` of `high` has weights `j`, `16 + j`, `32 + j` and `48 + j`.
pub fn pack(block: &[u8], unit: &mut [u8]) {
    const BYTES: u128 = u128::MAX / 255;
    let sixteen = |at: usize| u128::from_le_bytes(block[at..at + 16].try_into().expect("16 bytes"));
    unit[..16].copy_from_slice(&block[192..208]);
    unit[208..].copy_from_slice(&block[208..]);
    for (span, packed) in unit[16..208].chunks_exact_mut(48).enumerate() {
        let (half, shift) = (span / 2, span % 2 * 4);
        let low = |quarter: usize| sixteen(half * 64 + quarter * 16) >> shift & (BYTES * 0x0f);
        let high = |quarter: usize| sixteen(128 + half * 32 + quarter * 16) >> shift;
        let words = [low(0) | low(2) << 4, low(1) | low(3) << 4, {
            let spread = |bits: u128| bits & (BYTES * 0x03) | (bits & (BYTES * 0x0c)) << 2;
            spread(high(0)) | spread(high(1)) << 2
        }];
        for (bytes, word) in packed.chunks_exact_mut(16).zip(words) {
            bytes.copy_from_slice(&word.to_le_bytes());
        }
    }
}
