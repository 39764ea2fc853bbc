//! The formats in which an index stands for the sizes of 8 weights, an octet, and each weight has a sign. A weight is
//! `d * (scale + 0.5) / 4 * size`, with a 4-bit scale. A group is 32 weights.
//!
//! - IQ2_XXS is `d: f16` and 8 groups of `indices: [u8; 4], signs: u32`. That word has 7 signs for each octet, and then
//!   the group's scale.
//! - IQ2_XS is `d: f16, octets: [u16; 32], scales: [u8; 8]`. An octet has a 9-bit index and then 7 signs. Each 16 weights
//!   have a scale.
//! - IQ2_S is `d: f16, indices: [u8; 32], signs: [u8; 32], top_bits: [u8; 8], scales: [u8; 8]`. An index has two of the
//!   top bits, and each 16 weights have a scale.
//!
//! All are packed as a word of indices and a word of signs for each group, then the other fields, and then `d`.

use super::codebooks;
use super::fields::{field, half_at, put_word, short_at, word_at};
use super::groups::{eight_signs, join_indices, signed, spread_sevens, spread_signs};

pub fn decode_xxs(block: &[u8; 66], values: &mut [f32; 256]) {
    decode(block, values, |octet| {
        let (index, word) = (block[2 + octet / 4 * 8 + octet % 4], word_at(block, 6 + octet / 4 * 8));
        (codebooks::IQ2_XXS[usize::from(index)], eight_signs(word >> (octet % 4 * 7)), (word >> 28) as u8)
    });
}

pub fn decode_xs(block: &[u8; 74], values: &mut [f32; 256]) {
    decode(block, values, |octet| {
        let bits = short_at(block, 2 + 2 * octet);
        let entry = codebooks::IQ2_XS[usize::from(bits & 511)];
        (entry, eight_signs(u32::from(bits >> 9)), field(&block[66..], 4, octet / 2))
    });
}

pub fn decode_s(block: &[u8; 82], values: &mut [f32; 256]) {
    decode(block, values, |octet| {
        (codebooks::IQ2_S[index_s(block, octet)], block[34 + octet], field(&block[74..], 4, octet / 2))
    });
}

/// `fields` gives an octet's entry of the codebook, its signs and its scale.
fn decode(block: &[u8], values: &mut [f32; 256], fields: impl Fn(usize) -> (u32, u8, u8)) {
    let d = half_at(block, 0);
    for (octet, values) in values.as_chunks_mut::<8>().0.iter_mut().enumerate() {
        let (entry, signs, scale) = fields(octet);
        let size = |i: usize| (entry >> (i % 4 * 8 + i / 4 * 2) & 0x33 | 8) as f32;
        *values = std::array::from_fn(|i| signed(d * (f32::from(scale) + 0.5) / 4.0 * size(i), signs, i));
    }
}

#[inline]
fn index_s(block: &[u8], octet: usize) -> usize {
    usize::from(block[2 + octet]) | usize::from(field(&block[66..], 2, octet)) << 8
}

pub fn pack_xxs(block: &[u8], unit: &mut [u8]) {
    for at in (0..64).step_by(8) {
        put_word(unit, at, word_at(block, 2 + at));
        put_word(unit, at + 4, spread_sevens(word_at(block, 6 + at)));
    }
    unit[64..].copy_from_slice(&block[..2]);
}

/// A group's indices end in the top nibble of its signs.
pub fn pack_xs(block: &[u8], unit: &mut [u8]) {
    let (block, unit) = (&block[..74], &mut unit[..74]);
    for at in (0..64).step_by(8) {
        let (indices, rest) = join_indices(9, |i| usize::from(short_at(block, 2 + at + 2 * i) & 511));
        let signs = (0..4).fold(0, |signs, i| signs | u32::from(block[3 + at + 2 * i] >> 1) << (8 * i));
        put_word(unit, at, indices);
        put_word(unit, at + 4, spread_signs(signs) | rest << 28);
    }
    unit[64..72].copy_from_slice(&block[66..]);
    unit[72..].copy_from_slice(&block[..2]);
}

/// A group's indices end in a byte of the 8 that come before the scales.
pub fn pack_s(block: &[u8], unit: &mut [u8]) {
    let (block, unit) = (&block[..82], &mut unit[..82]);
    for group in 0..8 {
        let (indices, rest) = join_indices(10, |i| index_s(block, 4 * group + i));
        put_word(unit, 8 * group, indices);
        put_word(unit, 8 * group + 4, spread_signs(word_at(block, 34 + 4 * group)));
        unit[64 + group] = rest as u8;
    }
    unit[72..80].copy_from_slice(&block[74..]);
    unit[80..].copy_from_slice(&block[..2]);
}
