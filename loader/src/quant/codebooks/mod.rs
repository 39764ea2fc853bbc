//! The codebooks of the IQ1, IQ2 and IQ3 formats, in which an index stands for 8 or 4 weights.
//!
//! They are data of the formats, chosen by Iwan Kawrakow for llama.cpp (MIT licence, copyright the ggml authors).
//! `tests/record/codebooks.py` takes the files from the `gguf` package. There, an entry is 16 bits with a code for each
//! weight, lowest first. Here it becomes the word that every decoder reads, on the CPU and on a GPU.

use super::Format;

/// Byte `b` has weight `b` in its low nibble and weight `4 + b` in its high, each as `4 * (value + 1)`.
const TERNARY: Spelling = Spelling { values: &[0, 4, 8], second_quad: 4 };
/// The sizes are 0x08, 0x19 and 0x2b, less the 8 that all have. Byte `b` has weight `b` in the bits 0x33, and weight
/// `4 + b` in the others.
const THREE_SIZES: Spelling = Spelling { values: &[0x00, 0x11, 0x23], second_quad: 2 };
/// Byte `b` is the size of weight `b`.
const EIGHT_SIZES: Spelling = Spelling { values: &[4, 12, 20, 28, 36, 44, 52, 62], second_quad: 0 };
/// Byte `b` is `n`, where the size of weight `b` is `2 * n + 1`.
const ODD_SIZES: Spelling = Spelling { values: &[0, 1, 2, 3, 4, 5, 6, 7], second_quad: 0 };

pub static IQ1: [u32; 2048] = TERNARY.words(include_bytes!("iq1_s.bin"));
pub static IQ2_XXS: [u32; 256] = THREE_SIZES.words(include_bytes!("iq2_xxs.bin"));
pub static IQ2_XS: [u32; 512] = THREE_SIZES.words(include_bytes!("iq2_xs.bin"));
pub static IQ2_S: [u32; 1024] = THREE_SIZES.words(include_bytes!("iq2_s.bin"));
pub static IQ3_XXS: [u32; 256] = EIGHT_SIZES.words(include_bytes!("iq3_xxs.bin"));
pub static IQ3_S: [u32; 512] = ODD_SIZES.words(include_bytes!("iq3_s.bin"));

impl Format {
    /// The words that its indices stand for, if it has a codebook. Their number is a power of two.
    #[doc(hidden)]
    pub const fn codebook(self) -> Option<&'static [u32]> {
        match self {
            Self::IQ1_S | Self::IQ1_M => Some(&IQ1),
            Self::IQ2_XXS => Some(&IQ2_XXS),
            Self::IQ2_XS => Some(&IQ2_XS),
            Self::IQ2_S => Some(&IQ2_S),
            Self::IQ3_XXS => Some(&IQ3_XXS),
            Self::IQ3_S => Some(&IQ3_S),
            _ => None,
        }
    }
}

/// How an entry's codes are written in a word.
struct Spelling {
    /// What each code becomes. With up to four, an entry has 8 weights, and otherwise 4.
    values: &'static [u32],
    /// How far up their bytes the last four of 8 weights are.
    second_quad: usize,
}

impl Spelling {
    const fn words<const N: usize>(&self, entries: &[u8]) -> [u32; N] {
        assert!(entries.len() == 2 * N && N.is_power_of_two());
        let bits = if self.values.len() <= 4 { 2 } else { 4 };
        let (mut words, mut at) = ([0; N], 0);
        while at < 16 * N {
            let (code, weight) = (entries[at / 8] as usize >> (at % 8) & ((1 << bits) - 1), at % 16 / bits);
            words[at / 16] |= self.values[code] << (weight % 4 * 8 + weight / 4 * self.second_quad);
            at += bits;
        }
        words
    }
}
