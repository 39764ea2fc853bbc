//! Each format's decoder, written once for all instruction sets. The loader's `quant` module describes the units.

use std::ops::Range;

use onecopy_loader::quant::Format;

use super::unit::Unit;
use crate::cpu::simd::{Floats, Simd, Words};

/// The weights in a [`Block`], and the inputs that share a scale.
pub const BLOCK: usize = 32;

/// The lowest bit of each byte of a word.
pub const BYTES: u32 = 0x0101_0101;

/// 32 weights of each of 16 rows. A weight is `scale * q + bias`.
#[derive(Clone, Copy)]
pub struct Block<S: Simd> {
    /// Four bytes a word: unsigned, unless they take all 8 bits and [`Simd::SIGNED_BYTES`] holds.
    pub q: [Words<S>; BLOCK / 4],
    /// The scale of each [`Coding::GROUP`]. The second is unused where that is the whole block.
    pub scales: [Floats<S>; 2],
    pub biases: [Floats<S>; 2],
}

pub trait Layout {
    const FORMAT: Format;
    /// The bytes of a unit that are read two at a time. The rest are read four at a time.
    const HALVES: Range<usize>;
}

/// All that the arithmetic needs to know of a [`Block`]. Formats that agree on it share their compiled kernels.
pub trait Coding {
    /// The bits in each `q`.
    const BITS: u32;
    /// The weights that share a scale and a bias: 16 or 32.
    const GROUP: usize;
}

pub struct Bits<const BITS: u32, const GROUP: usize>;

impl<const BITS: u32, const GROUP: usize> Coding for Bits<BITS, GROUP> {
    const BITS: u32 = BITS;
    const GROUP: usize = GROUP;
}

/// A format that multiplies 8-bit inputs.
pub trait Quantized: Layout {
    type Coding: Coding;

    fn block<S: Simd>(unit: Unit<'_, S>, index: usize) -> Block<S>;
}

/// A format that multiplies `f32` inputs.
pub trait Float: Layout {
    fn weight<S: Simd>(unit: Unit<'_, S>, index: usize) -> Floats<S>;
}

/// Evaluates `$float` or `$quantized` with `$decoder` as the type that decodes `$format`.
macro_rules! with_decoder {
    ($format:expr, $decoder:ident, float => $float:expr, quantized => $quantized:expr) => {
        with_decoder!(@match $format, $decoder,
            [F32 F16 BF16] $float,
            [Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4
                IQ3_S IQ3_XXS IQ2_S IQ2_XS IQ2_XXS IQ1_M IQ1_S] $quantized)
    };
    (@match $format:expr, $decoder:ident, $([$($name:ident)*] $body:expr),*) => {
        match $format {
            $($(onecopy_loader::quant::Format::$name => {
                #[allow(dead_code, reason = "a caller may need only the kind of format")]
                type $decoder = $crate::cpu::matmul::formats::$name;
                $body
            })*)*
            // `Format` is another crate's, so it is the tests that find a missing arm.
            other => unreachable!("{other} has no decoder for the CPU"),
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
    BF16 has halves at 0..0;
    Q4_0 has halves at 32..36;
    Q4_1 has halves at 32..40;
    Q5_0 has halves at 40..44;
    Q5_1 has halves at 40..48;
    Q8_0 has halves at 64..68;
    Q2_K has halves at 80..84;
    Q3_K has halves at 108..110;
    Q4_K has halves at 0..4;
    Q5_K has halves at 0..4;
    Q6_K has halves at 208..210;
    IQ4_NL has halves at 32..36;
    IQ4_XS has halves at 128..132;
    MXFP4 has halves at 32..34;
    IQ3_S has halves at 108..110;
    IQ3_XXS has halves at 96..98;
    IQ2_S has halves at 80..82;
    IQ2_XS has halves at 72..74;
    IQ2_XXS has halves at 64..66;
    IQ1_M has halves at 48..56;
    IQ1_S has halves at 48..50;
}

/// A block's eight words, with no closure or loop for the compiler to leave in place.
macro_rules! words {
    (|$i:ident| $word:expr) => { words!($i, $word, 0 1 2 3 4 5 6 7) };
    ($i:ident, $word:expr, $($index:literal)*) => { [$({ let $i: usize = $index; $word }),*] };
}

pub(super) use words;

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

impl Float for BF16 {
    #[inline(always)]
    fn weight<S: Simd>(unit: Unit<'_, S>, index: usize) -> Floats<S> {
        let pair = unit.word(index / 2 * 4);
        if index.is_multiple_of(2) { pair << 16 } else { pair & 0xffff_0000 }.bits_to_floats()
    }
}

impl Quantized for Q4_0 {
    type Coding = Bits<4, 32>;

    #[inline(always)]
    fn block<S: Simd>(unit: Unit<'_, S>, index: usize) -> Block<S> {
        let d = unit.half(32 + 2 * index);
        Block::uniform(shared_nibbles(unit, 0, index), d, d * -8.0)
    }
}

impl Quantized for Q4_1 {
    type Coding = Bits<4, 32>;

    #[inline(always)]
    fn block<S: Simd>(unit: Unit<'_, S>, index: usize) -> Block<S> {
        Block::uniform(shared_nibbles(unit, 0, index), unit.half(32 + 2 * index), unit.half(36 + 2 * index))
    }
}

impl Quantized for Q5_0 {
    type Coding = Bits<5, 32>;

    #[inline(always)]
    fn block<S: Simd>(unit: Unit<'_, S>, index: usize) -> Block<S> {
        let d = unit.half(40 + 2 * index);
        Block::uniform(five_bits(unit, index), d, d * -16.0)
    }
}

impl Quantized for Q5_1 {
    type Coding = Bits<5, 32>;

    #[inline(always)]
    fn block<S: Simd>(unit: Unit<'_, S>, index: usize) -> Block<S> {
        Block::uniform(five_bits(unit, index), unit.half(40 + 2 * index), unit.half(44 + 2 * index))
    }
}

impl Quantized for Q8_0 {
    type Coding = Bits<8, 32>;

    #[inline(always)]
    fn block<S: Simd>(unit: Unit<'_, S>, index: usize) -> Block<S> {
        let (d, offset) = (unit.half(64 + 2 * index), byte_offset::<S>());
        let q = words!(|i| unit.word(32 * index + 4 * i) ^ (u32::from(offset) * BYTES));
        Block::uniform(q, d, d * -f32::from(offset))
    }
}

impl Quantized for Q2_K {
    type Coding = Bits<4, 16>;

    #[inline(always)]
    fn block<S: Simd>(unit: Unit<'_, S>, index: usize) -> Block<S> {
        // The second group's bits stay 4 times too large, and the mins 16 times, which saves shifts.
        let (span, factors) = (16 + index / 2 * 16, unit.word(index / 2 * 4) >> (index % 2 * 16));
        let (d, dmin, second) = (unit.half(80), unit.half(82) * (-1.0 / 16.0), factors >> 8);
        Block {
            q: words!(|i| (unit.word(span + i % 4 * 4) >> (index % 2 * 4)) & ((3 << (i / 4 * 2)) * BYTES)),
            scales: [d * (factors & 15).to_floats(), d * 0.25 * (second & 15).to_floats()],
            biases: [dmin * (factors & 0xf0).to_floats(), dmin * (second & 0xf0).to_floats()],
        }
    }
}

impl Quantized for Q3_K {
    type Coding = Bits<4, 16>;

    #[inline(always)]
    fn block<S: Simd>(unit: Unit<'_, S>, index: usize) -> Block<S> {
        let span = index / 2;
        let q = words!(|i| {
            let own = unit.word(16 * span + i % 4 * 4);
            let shared = unit.word(64 + span / 2 * 16 + i % 4 * 4) >> (span % 2 * 4);
            match (index % 2, i / 4) {
                (0, group) => (own >> (3 * group)) & (7 * BYTES),
                (_, 0) => shared & (7 * BYTES),
                _ => (own >> 5) & (6 * BYTES) | (shared >> 3) & BYTES,
            }
        });
        let low = (unit.word(96 + span % 2 * 4) >> (span / 2 * 4)) & (15 * BYTES);
        let bytes = (low | ((unit.word(104) >> (2 * span)) & (3 * BYTES)) << 4) >> (index % 2 * 16);
        let scales = two_scales(unit.half(108), bytes, 32.0);
        Block { q, scales, biases: [scales[0] * -4.0, scales[1] * -4.0] }
    }
}

impl Quantized for Q4_K {
    type Coding = Bits<4, 32>;

    #[inline(always)]
    fn block<S: Simd>(unit: Unit<'_, S>, index: usize) -> Block<S> {
        k_block(unit, index, shared_nibbles(unit, 16, index))
    }
}

impl Quantized for Q5_K {
    type Coding = Bits<5, 32>;

    #[inline(always)]
    fn block<S: Simd>(unit: Unit<'_, S>, index: usize) -> Block<S> {
        let low = shared_nibbles(unit, 48, index);
        k_block(unit, index, words!(|i| low[i] | ((unit.word(16 + 4 * i) >> index) & BYTES) << 4))
    }
}

impl Quantized for Q6_K {
    type Coding = Bits<6, 16>;

    #[inline(always)]
    fn block<S: Simd>(unit: Unit<'_, S>, index: usize) -> Block<S> {
        let (span, shift) = (16 + index / 2 * 48, index % 2 * 4);
        let q = words!(|i| {
            let high = unit.word(span + 32 + i % 4 * 4) >> shift;
            (unit.word(span + 4 * i) >> shift) & (15 * BYTES) | (high << (4 - i / 4 * 2)) & (48 * BYTES)
        });
        // Flipping a signed byte's top bit adds 128.
        let bytes = (unit.word(index / 2 * 4) ^ (128 * BYTES)) >> (index % 2 * 16);
        let scales = two_scales(unit.half(208), bytes, 128.0);
        Block { q, scales, biases: [scales[0] * -32.0, scales[1] * -32.0] }
    }
}

impl Quantized for IQ4_NL {
    type Coding = Bits<8, 32>;

    #[inline(always)]
    fn block<S: Simd>(unit: Unit<'_, S>, index: usize) -> Block<S> {
        table_block::<S, Self>(unit, index, unit.half(32 + 2 * index))
    }
}

impl Quantized for IQ4_XS {
    type Coding = Bits<8, 32>;

    #[inline(always)]
    fn block<S: Simd>(unit: Unit<'_, S>, index: usize) -> Block<S> {
        let scale = (unit.word(132) >> (4 * index)) & 15 | ((unit.short(130) >> (2 * index)) & 3) << 4;
        table_block::<S, Self>(unit, index, unit.half(128) * (scale.to_floats() - 32.0))
    }
}

impl Quantized for MXFP4 {
    type Coding = Bits<5, 32>;

    #[inline(always)]
    fn block<S: Simd>(unit: Unit<'_, S>, index: usize) -> Block<S> {
        let power = (unit.short(32) << (23 - 8 * index)) & 0x7f80_0000;
        table_block::<S, Self>(unit, index, power.bits_to_floats() * 0.5)
    }
}

impl<S: Simd> Block<S> {
    /// A block with one scale and one bias for all its weights.
    #[inline(always)]
    pub fn uniform(q: [Words<S>; 8], scale: Floats<S>, bias: Floats<S>) -> Self {
        Self { q, scales: [scale; 2], biases: [bias; 2] }
    }
}

/// What to add to a signed byte for this instruction set's dot product.
const fn byte_offset<S: Simd>() -> u8 {
    if S::SIGNED_BYTES { 0 } else { 128 }
}

/// Block `index`, where each 32 bytes from `at` on hold two blocks: one in the low nibbles and one in the high.
#[inline(always)]
fn shared_nibbles<S: Simd>(unit: Unit<'_, S>, at: usize, index: usize) -> [Words<S>; 8] {
    words!(|i| (unit.word(at + index / 2 * 32 + 4 * i) >> (index % 2 * 4)) & (15 * BYTES))
}

/// Block `index`, where each 16 bytes hold one block: the low nibbles, then the high.
#[inline(always)]
fn own_nibbles<S: Simd>(unit: Unit<'_, S>, index: usize) -> [Words<S>; 8] {
    words!(|i| (unit.word(16 * index + i % 4 * 4) >> (i / 4 * 4)) & (15 * BYTES))
}

/// The 5-bit weights of block `index` of Q5_0 or Q5_1.
#[inline(always)]
fn five_bits<S: Simd>(unit: Unit<'_, S>, index: usize) -> [Words<S>; 8] {
    let (low, high) = (own_nibbles(unit, index), unit.word(32 + 4 * index));
    words!(|i| low[i] | ((high >> i) & BYTES) << 4)
}

/// `d * (byte - offset)` for the two lowest `bytes`.
#[inline(always)]
fn two_scales<S: Simd>(d: Floats<S>, bytes: Words<S>, offset: f32) -> [Floats<S>; 2] {
    [d * ((bytes & 255).to_floats() - offset), d * (((bytes >> 8) & 255).to_floats() - offset)]
}

/// A block with the scale and the min that Q4_K and Q5_K keep in their first 16 bytes.
#[inline(always)]
fn k_block<S: Simd>(unit: Unit<'_, S>, index: usize, q: [Words<S>; 8]) -> Block<S> {
    let byte = index % 4 * 8;
    let (scale, min, nibbles) = (unit.word(4) >> byte, unit.word(8) >> byte, unit.word(12) >> byte);
    let (scale, min) = match index {
        ..4 => (scale & 63, min & 63),
        4.. => (nibbles & 15 | (scale >> 2) & 48, (nibbles >> 4) & 15 | (min >> 2) & 48),
    };
    Block::uniform(q, unit.half(0) * scale.to_floats(), unit.half(2) * -1.0 * min.to_floats())
}

/// Looks indices up with a byte shuffle, in a table that is moved to the range that the dot product takes.
#[inline(always)]
fn table_block<S: Simd, D: Quantized>(unit: Unit<'_, S>, index: usize, scale: Floats<S>) -> Block<S> {
    let (table, offset) = const {
        let offset = if D::Coding::BITS == 8 { byte_offset::<S>() } else { 1 << (D::Coding::BITS - 1) };
        let (values, mut table, mut i) = (D::FORMAT.table().expect("a table format"), [0; 16], 0);
        while i < table.len() {
            table[i] = offset.wrapping_add_signed(values[i]);
            i += 1;
        }
        (table, offset)
    };
    let indices = own_nibbles(unit, index);
    Block::uniform(words!(|i| indices[i].look_up(&table)), scale, scale * -f32::from(offset))
}
