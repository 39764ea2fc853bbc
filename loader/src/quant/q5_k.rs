//! Q4_K with `high: [u8; 32]` before its nibbles. Bit `g` of byte `j` is the fifth bit of weight `j` of group `g`.

use super::fields::half_at;
use super::q4_k::scale_and_min;

pub fn decode(block: &[u8; 176], values: &mut [f32; 256]) {
    let (d, dmin) = (half_at(block, 0), half_at(block, 2));
    for (group, values) in values.chunks_exact_mut(32).enumerate() {
        let (scale, min) = scale_and_min(&block[4..16], group);
        for (j, value) in values.iter_mut().enumerate() {
            let low = block[48 + group / 2 * 32 + j] >> (group % 2 * 4) & 15;
            let high = block[16 + j] >> group & 1;
            *value = d * f32::from(scale) * f32::from(low | high << 4) - dmin * f32::from(min);
        }
    }
}
