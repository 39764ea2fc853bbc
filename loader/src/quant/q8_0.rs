//! `d: f16, q: [i8; 32]`; a weight is `d * q`.

pub fn decode(block: &[u8; 34], values: &mut [f32; 32]) {
    let d = super::half_at(block, 0);
    for (value, &q) in values.iter_mut().zip(&block[2..]) {
        *value = d * f32::from(q.cast_signed());
    }
}

/// Two blocks become `q: [i8; 64], d: [f16; 2]`.
pub fn pack(blocks: &[u8], unit: &mut [u8]) {
    for (i, block) in blocks.chunks_exact(34).enumerate() {
        unit[32 * i..][..32].copy_from_slice(&block[2..]);
        unit[64 + 2 * i..][..2].copy_from_slice(&block[..2]);
    }
}
