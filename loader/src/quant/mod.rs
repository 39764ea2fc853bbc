//! The tensor formats that we compute with: their plain decoders, and the packed form that kernels read.
//!
//! Kernels take a row 64 weights at a time, a *span*. A row is packed in *units* of one span, or of one block where a
//! block is longer. A unit has exactly the bytes of its blocks, reordered so that a span's fields are aligned words.

mod codebooks;
mod encode;
mod fields;
mod float;
mod groups;
mod iq1;
mod iq2;
mod iq3;
mod q2_k;
mod q3_k;
mod q4_0;
mod q4_k;
mod q5_0;
mod q5_k;
mod q6_k;
mod q8_0;
mod random;
mod table;

use std::fmt;

use self::fields::{scales_last, unchanged};

struct Spec {
    name: &'static str,
    id: u32,
    weights: usize,
    bytes: usize,
    decode: fn(&[u8], &mut [f32]),
    pack: fn(&[u8], &mut [u8]),
}

/// The weights that a kernel decodes at once.
const SPAN: usize = 64;

macro_rules! formats {
    ($($name:ident = $id:literal: $weights:literal weights in $bytes:literal bytes, $decode:path, $pack:path;)*) => {
        /// How a tensor's values are stored: in blocks of a fixed size along each row.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[non_exhaustive]
        #[allow(non_camel_case_types, reason = "these are the formats' published names")]
        pub enum Format {
            $(#[doc = concat!($weights, " weights in ", $bytes, " bytes.")] $name,)*
        }

        impl Format {
            /// Every format.
            pub const ALL: &[Self] = &[$(Self::$name),*];

            const fn spec(self) -> Spec {
                match self {
                    $(Self::$name => Spec {
                        name: stringify!($name),
                        id: $id,
                        weights: $weights,
                        bytes: $bytes,
                        decode: |bytes, values| each_block::<$bytes, $weights>(bytes, values, $decode),
                        pack: $pack,
                    },)*
                }
            }
        }
    };
}

formats! {
    F32 = 0: 1 weights in 4 bytes, float::decode_f32, unchanged;
    F16 = 1: 1 weights in 2 bytes, float::decode_f16, unchanged;
    BF16 = 30: 1 weights in 2 bytes, float::decode_bf16, unchanged;
    Q4_0 = 2: 32 weights in 18 bytes, q4_0::decode, q4_0::pack::<18>;
    Q4_1 = 3: 32 weights in 20 bytes, q4_0::decode_with_min, q4_0::pack::<20>;
    Q5_0 = 6: 32 weights in 22 bytes, q5_0::decode, q5_0::pack::<22>;
    Q5_1 = 7: 32 weights in 24 bytes, q5_0::decode_with_min, q5_0::pack::<24>;
    Q8_0 = 8: 32 weights in 34 bytes, q8_0::decode, scales_last::<2, 32>;
    Q2_K = 10: 256 weights in 84 bytes, q2_k::decode, q2_k::pack;
    Q3_K = 11: 256 weights in 110 bytes, q3_k::decode, q3_k::pack;
    Q4_K = 12: 256 weights in 144 bytes, q4_k::decode, unchanged;
    Q5_K = 13: 256 weights in 176 bytes, q5_k::decode, unchanged;
    Q6_K = 14: 256 weights in 210 bytes, q6_k::decode, q6_k::pack;
    IQ4_NL = 20: 32 weights in 18 bytes, table::decode_iq4_nl, scales_last::<2, 16>;
    IQ4_XS = 23: 256 weights in 136 bytes, table::decode_iq4_xs, scales_last::<8, 128>;
    MXFP4 = 39: 32 weights in 17 bytes, table::decode_mxfp4, scales_last::<1, 16>;
    IQ3_S = 21: 256 weights in 110 bytes, iq3::decode_s, iq3::pack_s;
    IQ3_XXS = 18: 256 weights in 98 bytes, iq3::decode_xxs, iq3::pack_xxs;
    IQ2_S = 22: 256 weights in 82 bytes, iq2::decode_s, iq2::pack_s;
    IQ2_XS = 17: 256 weights in 74 bytes, iq2::decode_xs, iq2::pack_xs;
    IQ2_XXS = 16: 256 weights in 66 bytes, iq2::decode_xxs, iq2::pack_xxs;
    IQ1_M = 29: 256 weights in 56 bytes, iq1::decode_m, iq1::pack_m;
    IQ1_S = 19: 256 weights in 50 bytes, iq1::decode_s, iq1::pack_s;
}

impl Format {
    /// The published name: `Q4_K`.
    pub const fn name(self) -> &'static str {
        self.spec().name
    }

    /// Its number in a GGUF file.
    pub(crate) const fn number(self) -> u32 {
        self.spec().id
    }

    /// Weights in one block.
    pub const fn block_weights(self) -> usize {
        self.spec().weights
    }

    /// Bytes in one block.
    pub const fn block_bytes(self) -> usize {
        self.spec().bytes
    }

    /// Bytes that `weights` values take, for whole blocks, or `usize::MAX` if that is less.
    pub const fn bytes_for(self, weights: usize) -> usize {
        (weights / self.block_weights()).saturating_mul(self.block_bytes())
    }

    /// Expands whole blocks.
    ///
    /// # Panics
    /// If `bytes` and `values` do not hold the same whole number of blocks.
    pub fn decode(self, bytes: &[u8], values: &mut [f32]) {
        (self.spec().decode)(bytes, values);
    }

    /// Weights in one packed unit.
    #[doc(hidden)]
    pub const fn unit_weights(self) -> usize {
        self.block_weights().next_multiple_of(SPAN)
    }

    /// Bytes in one packed unit.
    #[doc(hidden)]
    pub const fn unit_bytes(self) -> usize {
        self.bytes_for(self.unit_weights())
    }

    /// Packs one unit from the file's `blocks`. Where a row ends inside the unit, the rest is zero weights.
    ///
    /// # Panics
    /// If `unit` is not [`Self::unit_bytes`] long, or `blocks` is longer.
    #[inline]
    #[doc(hidden)]
    pub fn pack(self, blocks: &[u8], unit: &mut [u8]) {
        assert!(unit.len() == self.unit_bytes() && blocks.len() <= unit.len(), "not one unit");
        if blocks.len() == unit.len() {
            return (self.spec().pack)(blocks, unit);
        }
        // In every format, a block of zero bytes is a block of zero weights.
        let mut padded = blocks.to_vec();
        padded.resize(unit.len(), 0);
        (self.spec().pack)(&padded, unit);
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

fn each_block<const BYTES: usize, const WEIGHTS: usize>(
    bytes: &[u8],
    values: &mut [f32],
    decode: impl Fn(&[u8; BYTES], &mut [f32; WEIGHTS]),
) {
    let ((blocks, spare_bytes), (outputs, spare_values)) = (bytes.as_chunks(), values.as_chunks_mut());
    assert!(blocks.len() == outputs.len() && spare_bytes.is_empty() && spare_values.is_empty(), "unequal blocks");
    blocks.iter().zip(outputs).for_each(|(block, output)| decode(block, output));
}
