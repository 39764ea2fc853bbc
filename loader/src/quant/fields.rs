//! Reading and moving the fields that several formats share.

use half::f16;

/// The lowest bit of each of 16 bytes.
pub const BYTES: u128 = u128::MAX / 255;

pub fn half_at(block: &[u8], at: usize) -> f32 {
    f16::from_le_bytes([block[at], block[at + 1]]).to_f32()
}

#[inline]
pub fn short_at(block: &[u8], at: usize) -> u16 {
    u16::from_le_bytes([block[at], block[at + 1]])
}

#[inline]
pub fn word_at(block: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(*block[at..].first_chunk().expect("4 bytes"))
}

#[inline]
pub fn put_short(unit: &mut [u8], at: usize, short: u16) {
    unit[at..at + 2].copy_from_slice(&short.to_le_bytes());
}

#[inline]
pub fn put_word(unit: &mut [u8], at: usize, word: u32) {
    unit[at..at + 4].copy_from_slice(&word.to_le_bytes());
}

/// Field `index` of `bytes` that are cut into fields of 1, 2 or 4 `bits`, lowest first.
#[inline]
pub fn field(bytes: &[u8], bits: usize, index: usize) -> u8 {
    bytes[index * bits / 8] >> (index * bits % 8) & ((1 << bits) - 1)
}

/// The nibble at `index` of the 32 in 16 bytes, which are the low nibbles, then the high.
pub fn nibble(bytes: &[u8], index: usize) -> u8 {
    bytes[index % 16] >> (index / 16 * 4) & 15
}

#[inline]
pub fn sixteen(bytes: &[u8], at: usize) -> u128 {
    u128::from_le_bytes(*bytes[at..].first_chunk().expect("16 bytes"))
}

#[inline]
pub fn put_chunks<const N: usize>(into: &mut [u8], chunks: [u128; N]) {
    into[..16 * N].copy_from_slice(chunks.map(u128::to_le_bytes).as_flattened());
}

/// One span of 256 pairs of bits, of which each 32 `bytes` hold 128, lowest bits first. Byte `j` of the result has the
/// span's pairs `j`, `16 + j`, `32 + j` and `48 + j`.
#[inline]
pub fn span_pairs(bytes: &[u8], span: usize) -> u128 {
    let spread = |at: usize| {
        let bits = sixteen(bytes, span / 2 * 32 + at) >> (span % 2 * 4);
        bits & (BYTES * 0x03) | (bits & (BYTES * 0x0c)) << 2
    };
    spread(0) | spread(16) << 2
}

/// Puts the half floats in the first `head` bytes of two blocks of `N` bytes side by side: `d, d, m, m`.
#[inline]
pub fn pair_halves<const N: usize>(blocks: &[u8], head: usize, into: &mut [u8]) {
    for at in (0..head).step_by(2) {
        into[2 * at..][..2].copy_from_slice(&blocks[at..][..2]);
        into[2 * at + 2..][..2].copy_from_slice(&blocks[N + at..][..2]);
    }
}

pub fn unchanged(blocks: &[u8], unit: &mut [u8]) {
    unit.copy_from_slice(blocks);
}

/// Packs blocks of `SCALES` bytes and then `WEIGHTS` bytes: all their weights, and then all their scales.
pub fn scales_last<const SCALES: usize, const WEIGHTS: usize>(blocks: &[u8], unit: &mut [u8]) {
    let (weights, scales) = unit.split_at_mut(blocks.len() / (SCALES + WEIGHTS) * WEIGHTS);
    for (i, block) in blocks.chunks_exact(SCALES + WEIGHTS).enumerate() {
        weights[WEIGHTS * i..][..WEIGHTS].copy_from_slice(&block[SCALES..]);
        scales[SCALES * i..][..SCALES].copy_from_slice(&block[..SCALES]);
    }
}
