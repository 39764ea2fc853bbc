//! The formats in which an 11-bit index stands for 8 values, an octet, of -1, 0 or 1. A weight is
//! `d * (2 * scale + 1) * (value ± 1 / 8)`, with a 3-bit scale, and a bit that is set for minus. A group is 32 weights.
//!
//! - IQ1_S is `d: f16, indices: [u8; 32], groups: [u16; 8]`. A group has the top 3 bits of its four indices, then its
//!   scale, and then its minus.
//! - IQ1_M is `indices: [u8; 32], octets: [u8; 16], scales: [u16; 4]`. An octet's nibble has the top 3 bits of its index,
//!   and its minus. Each `u16` has four scales, one for each 16 weights, and then a nibble of `d`.
//!
//! Both are packed as a word of indices for each group, and then a `u16` for each group that starts with the other 12 bits
//! of those indices.

use half::f16;

use super::codebooks;
use super::fields::{field, half_at, put_short, put_word, short_at};
use super::groups::join_indices;

pub fn decode_s(block: &[u8; 50], values: &mut [f32; 256]) {
    decode(half_at(block, 0), values, |octet| {
        let group = short_at(block, 34 + octet / 4 * 2);
        (index_s(block, octet), group >> 12 & 7, group >> 15 == 1)
    });
}

pub fn decode_m(block: &[u8; 56], values: &mut [f32; 256]) {
    decode(scattered_scale(block).to_f32(), values, |octet| {
        let scale = short_at(block, 48 + octet / 8 * 2) >> (octet % 8 / 2 * 3) & 7;
        (index_m(block, octet), scale, field(&block[32..], 4, octet) >= 8)
    });
}

/// `fields` gives an octet's index, its scale and its minus.
fn decode(d: f32, values: &mut [f32; 256], fields: impl Fn(usize) -> (usize, u16, bool)) {
    for (octet, values) in values.as_chunks_mut::<8>().0.iter_mut().enumerate() {
        let (index, scale, minus) = fields(octet);
        let value = |i: usize| (codebooks::IQ1[index] >> (i % 4 * 8 + i / 4 * 4) & 15) as f32 / 4.0 - 1.0;
        let shift = if minus { -0.125 } else { 0.125 };
        *values = std::array::from_fn(|i| d * f32::from(2 * scale + 1) * (value(i) + shift));
    }
}

#[inline]
fn index_s(block: &[u8], octet: usize) -> usize {
    usize::from(block[2 + octet]) | usize::from(short_at(block, 34 + octet / 4 * 2) >> (octet % 4 * 3) & 7) << 8
}

#[inline]
fn index_m(block: &[u8], octet: usize) -> usize {
    usize::from(block[octet]) | usize::from(field(&block[32..], 4, octet) & 7) << 8
}

/// IQ1_M's `d`.
#[inline]
fn scattered_scale(block: &[u8]) -> f16 {
    f16::from_bits((0..4).fold(0, |d, i| d | short_at(block, 48 + 2 * i) >> 12 << (4 * i)))
}

pub fn set_scattered_scale(block: &mut [u8], d: f16) {
    for i in 0..4 {
        put_short(block, 48 + 2 * i, short_at(block, 48 + 2 * i) & 0xfff | d.to_bits() >> (4 * i) << 12);
    }
}

/// A group's `u16` keeps its scale and its minus, and `d` comes last.
pub fn pack_s(block: &[u8], unit: &mut [u8]) {
    let (block, unit) = (&block[..50], &mut unit[..50]);
    for group in 0..8 {
        let (indices, rest) = join_indices(11, |i| index_s(block, 4 * group + i));
        put_word(unit, 4 * group, indices);
        put_short(unit, 32 + 2 * group, rest as u16 | short_at(block, 34 + 2 * group) & 0xf000);
    }
    unit[48..].copy_from_slice(&block[..2]);
}

/// A group's `u16` ends with a bit for each octet that is set for plus. The 16 scales follow end to end, and then `d`.
pub fn pack_m(block: &[u8], unit: &mut [u8]) {
    let (block, unit) = (&block[..56], &mut unit[..56]);
    for group in 0..8 {
        let (indices, rest) = join_indices(11, |i| index_m(block, 4 * group + i));
        let pluses = (0..4).fold(0, |pluses, i| pluses | (!short_at(block, 32 + 2 * group) >> (4 * i + 3) & 1) << i);
        put_word(unit, 4 * group, indices);
        put_short(unit, 32 + 2 * group, rest as u16 | pluses << 12);
    }
    let scales = (0..4).fold(0, |scales, i| scales | u64::from(short_at(block, 48 + 2 * i) & 0xfff) << (12 * i));
    unit[48..].copy_from_slice(&(scales | u64::from(scattered_scale(block).to_bits()) << 48).to_le_bytes());
}
