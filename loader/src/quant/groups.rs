//! The fields of a group of 32 weights, in the formats that have a codebook: its signs and its indices.

/// Eight signs from seven, since an even number of them are negative. A set bit is a negative weight.
pub fn eight_signs(seven: u32) -> u8 {
    (seven & 127 | ((seven & 127).count_ones() % 2) << 7) as u8
}

pub fn signed(size: f32, signs: u8, weight: usize) -> f32 {
    if signs >> weight & 1 == 1 { -size } else { size }
}

/// Reorders a byte of signs for each 8 weights, so that one shift and one mask give the signs of four weights in four
/// bytes: the sign of weight `8 * k + 4 * h + b` moves to bit `8 * b + 4 * h + k`. So the top nibble has the last sign
/// of each 8.
#[inline]
pub fn spread_signs(signs: u32) -> u32 {
    let swap = |word: u32, shift: u32, mask: u32| {
        let bits = (word >> shift ^ word) & mask;
        word ^ bits ^ bits << shift
    };
    swap(swap(signs, 14, 0x0000_cccc), 7, 0x00aa_00aa)
}

/// [`spread_signs`] for a word with four fields of seven signs. Its top nibble stays, in place of the signs that follow
/// from the others.
#[inline]
pub fn spread_sevens(word: u32) -> u32 {
    spread_signs((0..4).fold(0, |bytes, k| bytes | (word >> (7 * k) & 127) << (8 * k))) | word & 0xf000_0000
}

/// Puts four indices of `bits` bits end to end, so that a shift and a mask give each. Returns the first 32 bits, and the
/// rest.
#[inline]
pub fn join_indices(bits: usize, index: impl Fn(usize) -> usize) -> (u32, u32) {
    let joined = (0..4).fold(0, |joined, i| joined | (index(i) as u64) << (bits * i));
    (joined as u32, (joined >> 32) as u32)
}
