//! `d: f16, q: [i8; 32]`; a weight is `d * q`.

use super::fields::half_at;

pub fn decode(block: &[u8; 34], values: &mut [f32; 32]) {
    let d = half_at(block, 0);
    for (value, &q) in values.iter_mut().zip(&block[2..]) {
        *value = d * f32::from(q.cast_signed());
    }
}
