//! Random weights in any format, for benchmarks and checks that need no model.

use half::{bf16, f16};

use super::{Format, iq1};

impl Format {
    /// Fills `bytes` with whole blocks, from block `first` on, of a random tensor whose values have a mean near zero
    /// and a root mean square near `spread`. A block depends only on `seed` and its place, on every platform.
    #[doc(hidden)]
    pub fn fill_random(self, seed: u64, first: u64, spread: f32, bytes: &mut [u8]) {
        // Where a block's half-float scales are, and what each is for a spread of 1. Any bits are valid in the rest.
        let scales: &[(usize, f32)] = match self {
            Self::F32 | Self::F16 | Self::BF16 | Self::MXFP4 => &[],
            Self::Q4_0 => &[(0, 1.0 / 4.64)],
            Self::Q4_1 => &[(0, 1.0 / 4.61), (2, -7.5 / 4.61)],
            Self::Q5_0 => &[(0, 1.0 / 9.2)],
            Self::Q5_1 => &[(0, 1.0 / 9.23), (2, -15.5 / 9.23)],
            Self::Q8_0 => &[(0, 1.0 / 74.0)],
            Self::Q2_K => &[(80, 1.0 / 13.9), (82, 1.5 / 13.9)],
            Self::Q3_K => &[(108, 1.0 / 43.3)],
            Self::Q4_K => &[(0, 1.0 / 258.0), (2, 7.5 / 258.0)],
            Self::Q5_K => &[(0, 1.0 / 527.0), (2, 15.5 / 527.0)],
            Self::Q6_K => &[(208, 1.0 / 1366.0)],
            Self::IQ4_NL => &[(0, 1.0 / 67.4)],
            Self::IQ4_XS => &[(0, 1.0 / 1246.0)],
            Self::IQ3_S => &[(0, 1.0 / 140.2)],
            Self::IQ3_XXS => &[(0, 1.0 / 142.4)],
            Self::IQ2_S => &[(0, 1.0 / 56.4)],
            Self::IQ2_XS => &[(0, 1.0 / 55.9)],
            Self::IQ2_XXS => &[(0, 1.0 / 53.4)],
            Self::IQ1_M | Self::IQ1_S => &[(0, 1.0 / 7.20)],
        };
        let words = self.block_bytes().div_ceil(8) as u64;
        for (index, block) in (first..).zip(bytes.chunks_exact_mut(self.block_bytes())) {
            let word = |at: u64| split_mix(seed, index * words + at);
            let uniform = |bits: u64| (bits >> 40) as f32 / 8_388_608.0 - 1.0;
            match self {
                Self::F32 => block.copy_from_slice(&(uniform(word(0)) * spread * 1.732).to_le_bytes()),
                Self::F16 => block.copy_from_slice(&f16::from_f32(uniform(word(0)) * spread * 1.732).to_le_bytes()),
                Self::BF16 => block.copy_from_slice(&bf16::from_f32(uniform(word(0)) * spread * 1.732).to_le_bytes()),
                _ => {
                    let (whole, rest) = block.as_chunks_mut::<8>();
                    (0..).zip(whole).for_each(|(at, bytes)| *bytes = word(at).to_le_bytes());
                    rest.copy_from_slice(&word(words - 1).to_le_bytes()[..rest.len()]);
                }
            }
            let chance = split_mix(!seed, index);
            for &(at, scale) in scales {
                let varied = scale * spread * (1.0 + uniform(chance) / 4.0);
                match self {
                    Self::IQ1_M => iq1::set_scattered_scale(block, f16::from_f32(varied)),
                    _ => block[at..at + 2].copy_from_slice(&f16::from_f32(varied).to_le_bytes()),
                }
            }
            match self {
                // These formats' values lean to one side, which a scale of either sign evens out.
                Self::Q4_0 | Self::IQ4_NL => block[1] ^= chance as u8 & 0x80,
                Self::MXFP4 => block[0] = nearby_exponent(spread / 2.926, uniform(chance).abs()),
                _ => {}
            }
        }
    }
}

/// The biased exponent of the power of two below `scale` or above it, such that the mean square is `scale`'s over
/// `chance`s from 0 to 1.
fn nearby_exponent(scale: f32, chance: f32) -> u8 {
    let significand = f32::from_bits(scale.to_bits() & 0x007f_ffff | 1f32.to_bits());
    ((scale.to_bits() >> 23) as u8).saturating_add(u8::from(3.0 * chance < significand * significand - 1.0))
}

/// The `index`th output of SplitMix64.
fn split_mix(seed: u64, index: u64) -> u64 {
    let x = seed.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_have_the_spread_asked_for_however_they_are_read() {
        for &format in Format::ALL {
            let mut bytes = vec![0; format.bytes_for(1 << 16)];
            format.fill_random(7, 0, 0.05, &mut bytes);
            let mut values = vec![0.0; 1 << 16];
            format.decode(&bytes, &mut values);
            let mean = values.iter().sum::<f32>() / values.len() as f32;
            let spread = (values.iter().map(|value| value * value).sum::<f32>() / values.len() as f32).sqrt();
            assert!(mean.abs() < 0.005 && (spread - 0.05).abs() < 0.005, "{format}: mean {mean}, spread {spread}");

            let mut later = vec![0; format.block_bytes()];
            format.fill_random(7, 3, 0.05, &mut later);
            assert_eq!(later, bytes[3 * format.block_bytes()..][..later.len()], "{format}");
        }
    }
}
