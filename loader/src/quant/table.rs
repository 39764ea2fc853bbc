//! The formats whose weights are a scale times one of 16 values. The indices of 32 weights are 16 bytes: the low
//! nibbles are weights 0 to 15 and the high nibbles 16 to 31.
//!
//! - IQ4_NL is `d: f16` and the indices.
//! - IQ4_XS is `d: f16, high: u16, low: u32` and 8 groups of indices. A group's scale is `d * (scale - 32)`, with four
//!   bits from `low` and two from `high`.
//! - MXFP4 is `e: u8` and the indices, which are 4-bit floats. The scale is `2^(e - 127)`.

use super::Format;
use super::fields::{half_at, nibble};

const IQ4: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// The values of 4-bit floats, doubled to make them whole.
const FP4: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

impl Format {
    /// The values that its 4-bit weights stand for, if they are indices. MXFP4's are doubled, to make them whole.
    #[doc(hidden)]
    pub const fn table(self) -> Option<&'static [i8; 16]> {
        match self {
            Self::IQ4_NL | Self::IQ4_XS => Some(&IQ4),
            Self::MXFP4 => Some(&FP4),
            _ => None,
        }
    }

    /// Turns each 32 indices of a packed unit into four words, one for each of their bits, for a processor that has no
    /// byte shuffle to look them up with. Bit `8 * b + i` of a word is weight `4 * i + b`'s. A format with no
    /// [`Self::table`] is left as it is.
    ///
    /// # Panics
    /// If `unit` is shorter than its indices.
    #[inline]
    #[doc(hidden)]
    pub fn split_into_planes(self, unit: &mut [u8]) {
        if self.table().is_none() {
            return;
        }
        // Bit `k` of a nibble of word `i` trades places with bit `i` of that nibble of word `k`.
        for [first, second] in unit[..self.unit_weights() / 2].as_chunks_mut::<8>().0.as_chunks_mut().0 {
            let (low, high) = (u64::from_le_bytes(*first), u64::from_le_bytes(*second));
            let pairs = (low >> 2 ^ high) & 0x3333_3333_3333_3333;
            [*first, *second] = [low ^ pairs << 2, high ^ pairs].map(|words| {
                let bits = (words >> 31 ^ words) & 0xaaaa_aaaa;
                (words ^ bits ^ bits << 31).to_le_bytes()
            });
        }
    }
}

pub fn decode_iq4_nl(block: &[u8; 18], values: &mut [f32; 32]) {
    look_up(&IQ4, half_at(block, 0), &block[2..], values);
}

pub fn decode_iq4_xs(block: &[u8; 136], values: &mut [f32; 256]) {
    let d = half_at(block, 0);
    for (group, values) in values.as_chunks_mut().0.iter_mut().enumerate() {
        let scale = block[4 + group / 2] >> (group % 2 * 4) & 15 | (block[2 + group / 4] >> (group % 4 * 2) & 3) << 4;
        look_up(&IQ4, d * (f32::from(scale) - 32.0), &block[8 + 16 * group..], values);
    }
}

pub fn decode_mxfp4(block: &[u8; 17], values: &mut [f32; 32]) {
    // Half the scale, by way of an `f64`, in which no exponent is too small.
    let scale = f64::from_bits((u64::from(block[0]) + 1023 - 128) << 52);
    look_up(&FP4, scale as f32, &block[1..], values);
}

fn look_up(table: &[i8; 16], scale: f32, indices: &[u8], values: &mut [f32; 32]) {
    *values = std::array::from_fn(|i| scale * f32::from(table[usize::from(nibble(indices, i))]));
}
