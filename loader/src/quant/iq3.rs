//! The formats in which an index stands for the sizes of 4 weights, and each weight has a sign. A group is 32 weights.
//!
//! - IQ3_XXS is `d: f16, indices: [u8; 64], signs: [u32; 8]`. A group's word has 7 signs for each 8 weights, and then a
//!   4-bit scale. A weight is `d * (scale + 0.5) / 2 * size`.
//! - IQ3_S is `d: f16, indices: [u8; 64], ninth_bits: [u8; 8], signs: [u8; 32], scales: [u8; 4]`, with a nibble of
//!   `scales` for each group. A weight is `d * (2 * scale + 1) * size`.
//!
//! Both are packed as indices, signs, the other fields, and `d`.

use super::codebooks;
use super::fields::{field, half_at, put_word, word_at};
use super::groups::{eight_signs, join_indices, signed, spread_sevens, spread_signs};

pub fn decode_xxs(block: &[u8; 98], values: &mut [f32; 256]) {
    let d = half_at(block, 0);
    for (quad, values) in values.as_chunks_mut::<4>().0.iter_mut().enumerate() {
        let word = word_at(block, 66 + quad / 8 * 4);
        let (scale, signs) = (d * ((word >> 28) as f32 + 0.5) / 2.0, eight_signs(word >> (quad % 8 / 2 * 7)));
        let sizes = codebooks::IQ3_XXS[usize::from(block[2 + quad])].to_le_bytes();
        *values = std::array::from_fn(|i| signed(scale * f32::from(sizes[i]), signs, quad % 2 * 4 + i));
    }
}

pub fn decode_s(block: &[u8; 110], values: &mut [f32; 256]) {
    let d = half_at(block, 0);
    for (quad, values) in values.as_chunks_mut::<4>().0.iter_mut().enumerate() {
        let (scale, signs) = (d * f32::from(2 * field(&block[106..], 4, quad / 8) + 1), block[74 + quad / 2]);
        let halves = codebooks::IQ3_S[index_s(block, quad)].to_le_bytes();
        *values = std::array::from_fn(|i| signed(scale * f32::from(2 * halves[i] + 1), signs, quad % 2 * 4 + i));
    }
}

#[inline]
fn index_s(block: &[u8], quad: usize) -> usize {
    usize::from(block[2 + quad]) | usize::from(field(&block[66..], 1, quad)) << 8
}

pub fn pack_xxs(block: &[u8], unit: &mut [u8]) {
    unit[..64].copy_from_slice(&block[2..66]);
    for at in (64..96).step_by(4) {
        put_word(unit, at, spread_sevens(word_at(block, 2 + at)));
    }
    unit[96..].copy_from_slice(&block[..2]);
}

/// Each four indices are a word, and a nibble of the 8 bytes that follow the signs.
pub fn pack_s(block: &[u8], unit: &mut [u8]) {
    let (block, unit) = (&block[..110], &mut unit[..110]);
    for group in 0..8 {
        let first = join_indices(9, |i| index_s(block, 8 * group + i));
        let second = join_indices(9, |i| index_s(block, 8 * group + 4 + i));
        put_word(unit, 8 * group, first.0);
        put_word(unit, 8 * group + 4, second.0);
        put_word(unit, 64 + 4 * group, spread_signs(word_at(block, 74 + 4 * group)));
        unit[96 + group] = (first.1 | second.1 << 4) as u8;
    }
    unit[104..108].copy_from_slice(&block[106..]);
    unit[108..].copy_from_slice(&block[..2]);
}
