//! Each format's decoder, written once for all instruction sets. The loader's `quant` module describes the units.

use std::ops::Range;

use onecopy_loader::quant::Format;

use super::tiles::Unit;
use crate::cpu::simd::{Floats, Simd, Words};

/// The weights in a [`Block`], and the inputs that share a scale.
pub const BLOCK: usize = 32;

/// The lowest bit of each byte of a word.
const BYTES: u32 = 0x0101_0101;

/// 32 weights of each of 16 rows. A weight is `scale * q + bias`.
#[derive(Clone, Copy)]
pub struct Block<S: Simd> {
    /// Four unsigned bytes a word.
    pub q: [Words<S>; BLOCK / 4],
    /// Of each [`Quantized::GROUP`]; the second is unused where that is the whole block.
    pub scales: [Floats<S>; 2],
    pub biases: [Floats<S>; 2],
}

pub trait Layout {
    const FORMAT: Format;
    /// The bytes of a unit that are read two at a time. The rest are read four at a time.
    const HALVES: Range<usize>;
}

/// A format that multiplies 8-bit inputs.
pub trait Quantized: Layout {
    /// Of each `q`.
    const BITS: u32;
    /// The weights that share a scale and a bias: 16 or 32.
    const GROUP: usize;

    fn block<S: Simd>(unit: Unit<'_, S>, index: usize) -> Block<S>;
}

/// A format that multiplies `f32` inputs.
pub trait Float: Layout {
    fn weight<S: Simd>(unit: Unit<'_, S>, index: usize) -> Floats<S>;
}

/// Evaluates `$float` or `$quantized` with `$decoder` as the type that decodes `$format`.
macro_rules! with_decoder {
    ($format:expr, $decoder:ident, float => $float:expr, quantized => $quantized:expr) => {
        with_decoder!(@match $format, $decoder, [F32 F16] $float, [Q5_0 Q8_0 Q4_K Q6_K] $quantized)
    };
    (@match $format:expr, $decoder:ident, $([$($name:ident)*] $body:expr),*) => {
        match $format {
            $($(onecopy_loader::quant::Format::$name => {
                #[allow(dead_code, reason = "a caller may need only the kind of format")]
                type $decoder = $crate::cpu::matmul::formats::$name;
                $body
            })*)*
        }
    };
}

pub(super) use with_decoder;

pub fn half_fields(format: Format) -> Range<usize> {
    with_decoder!(format, D, float => D::HALVES, quantized => D::HALVES)
}

macro_rules! layouts {
    ($($name:ident has halves at $halves:expr;)*) => {$(
        #[allow(non_camel_case_types, reason = "the format's published name")]
        pub struct $name;

        impl Layout for $name {
            const FORMAT: Format = Format::$name;
            const HALVES: Range<usize> = $halves;
        }
    )*};
}

layouts! {
    F32 has halves at 0..0;
    F16 has halves at 0..128;
    Q5_0 has halves at 40..44;
    Q8_0 has halves at 64..68;
    Q4_K has halves at 0..4;
    Q6_K has halves at 208..210;
}

/// A block's eight words, with no closure or loop for the compiler to leave in place.
macro_rules! words {
    (|$i:ident| $word:expr) => { words!($i, $word, 0 1 2 3 4 5 6 7) };
    ($i:ident, $word:expr, $($index:literal)*) => { [$({ let $i: usize = $index; $word }),*] };
}

impl Float for F32 {
    #[inline(always)]
    fn weight<S: Simd>(unit: Unit<'_, S>, index: usize) -> Floats<S> {
        unit.float(4 * index)
    }
}

impl Float for F16 {
    #[inline(always)]
    fn weight<S: Simd>(unit: Unit<'_, S>, index: usize) -> Floats<S> {
        unit.half(2 * index)
    }
}

impl Quantized for Q5_0 {
    const BITS: u32 = 5;
    const GROUP: usize = 32;

    #[inline(always)]
    fn block<S: Simd>(unit: Unit<'_, S>, index: usize) -> Block<S> {
        let (high, d) = (unit.word(32 + 4 * index), unit.half(40 + 2 * index));
        let q =
            words!(|i| (unit.word(16 * index + i % 4 * 4) >> (i / 4 * 4)) & (15 * BYTES) | ((high >> i) & BYTES) << 4);
        Block { q, scales: [d; 2], biases: [d * -16.0; 2] }
    }
}

impl Quantized for Q8_0 {
    const BITS: u32 = 8;
    const GROUP: usize = 32;

    #[inline(always)]
    fn block<S: Simd>(unit: Unit<'_, S>, index: usize) -> Block<S> {
        let d = unit.half(64 + 2 * index);
        Block { q: words!(|i| unit.word(32 * index + 4 * i) ^ (128 * BYTES)), scales: [d; 2], biases: [d * -128.0; 2] }
    }
}

impl Quantized for Q4_K {
    const BITS: u32 = 4;
    const GROUP: usize = 32;

    #[inline(always)]
    fn block<S: Simd>(unit: Unit<'_, S>, index: usize) -> Block<S> {
        let byte = index % 4 * 8;
        let (scale, min, nibbles) = (unit.word(4) >> byte, unit.word(8) >> byte, unit.word(12) >> byte);
        let (scale, min) = match index {
            ..4 => (scale & 63, min & 63),
            4.. => (nibbles & 15 | (scale >> 2) & 48, (nibbles >> 4) & 15 | (min >> 2) & 48),
        };
        Block {
            q: words!(|i| (unit.word(16 + index / 2 * 32 + 4 * i) >> (index % 2 * 4)) & (15 * BYTES)),
            scales: [unit.half(0) * scale.to_floats(); 2],
            biases: [unit.half(2) * -1.0 * min.to_floats(); 2],
        }
    }
}

impl Quantized for Q6_K {
    const BITS: u32 = 6;
    const GROUP: usize = 16;

    #[inline(always)]
    fn block<S: Simd>(unit: Unit<'_, S>, index: usize) -> Block<S> {
        let (span, shift) = (16 + index / 2 * 48, index % 2 * 4);
        let q = words!(|i| {
            let high = unit.word(span + 32 + i % 4 * 4) >> shift;
            (unit.word(span + 4 * i) >> shift) & (15 * BYTES) | (high << (4 - i / 4 * 2)) & (48 * BYTES)
        });
        // Flipping a signed byte's top bit adds 128.
        let (d, bytes) = (unit.half(208), (unit.word(index / 2 * 4) ^ (128 * BYTES)) >> (index % 2 * 16));
        let scales = [d * ((bytes & 255).to_floats() - 128.0), d * (((bytes >> 8) & 255).to_floats() - 128.0)];
        Block { q, scales, biases: [scales[0] * -32.0, scales[1] * -32.0] }
    }
}
