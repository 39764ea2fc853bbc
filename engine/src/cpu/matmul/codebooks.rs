//! The decoders of the formats that have a codebook. Each lane gathers its own row's entries, a word at a time.

use super::formats::{
    BYTES, Bits, Block, IQ1_M, IQ1_S, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS, Layout, Quantized, words,
};
use super::unit::Unit;
use crate::cpu::simd::{Floats, Simd, Words};

impl Quantized for IQ3_S {
    type Coding = Bits<4, 32>;

    #[inline(always)]
    fn block<S: Simd>(unit: Unit<'_, S>, index: usize) -> Block<S> {
        let (rest, signs) = (unit.word(96 + index / 4 * 4) >> (index % 4 * 8), unit.word(64 + 4 * index));
        let first = four_entries::<S, Self>(unit.word(8 * index), rest);
        let entries = [first, four_entries::<S, Self>(unit.word(8 * index + 4), rest >> 4)];
        // An entry has `n` for the size `2n + 1`. This gives `8 + n` or `7 - n`: half of the signed size, from 7.5.
        let q = words!(|i| entries[i / 4][i % 4] ^ (Words::splat(unit.simd, 8 * BYTES) - sign_bytes(signs, i)));
        let scale = scale((unit.word(104) >> (4 * index)) & 15, unit.half(108) * 4.0);
        Block::uniform(q, scale, scale * -7.5)
    }
}

impl Quantized for IQ3_XXS {
    type Coding = Bits<7, 32>;

    #[inline(always)]
    fn block<S: Simd>(unit: Unit<'_, S>, index: usize) -> Block<S> {
        let (word, zero) = (unit.word(64 + 4 * index), Words::zero(unit.simd));
        let first = four_entries::<S, Self>(unit.word(8 * index), zero);
        let (entries, signs) = ([first, four_entries::<S, Self>(unit.word(8 * index + 4), zero)], complete_signs(word));
        let scale = scale(word >> 28, unit.half(96) * 0.5);
        Block::uniform(words!(|i| signed_sizes(unit.simd, entries[i / 4][i % 4], signs, i)), scale, scale * -64.0)
    }
}

impl Quantized for IQ2_S {
    type Coding = Bits<7, 16>;

    #[inline(always)]
    fn block<S: Simd>(unit: Unit<'_, S>, index: usize) -> Block<S> {
        let (word, shift) = (index / 4 * 4, index % 4 * 8);
        let entries = four_entries::<S, Self>(unit.word(8 * index), unit.word(64 + word) >> shift);
        let q = iq2_bytes(unit.simd, entries, unit.word(8 * index + 4));
        two_scales(q, unit.word(72 + word) >> shift, 4, unit.half(80) * 0.25, 64.0)
    }
}

impl Quantized for IQ2_XS {
    type Coding = Bits<7, 16>;

    #[inline(always)]
    fn block<S: Simd>(unit: Unit<'_, S>, index: usize) -> Block<S> {
        let word = unit.word(8 * index + 4);
        let q = iq2_bytes(unit.simd, four_entries::<S, Self>(unit.word(8 * index), word >> 28), complete_signs(word));
        two_scales(q, unit.word(64 + index / 4 * 4) >> (index % 4 * 8), 4, unit.half(72) * 0.25, 64.0)
    }
}

impl Quantized for IQ2_XXS {
    type Coding = Bits<7, 32>;

    #[inline(always)]
    fn block<S: Simd>(unit: Unit<'_, S>, index: usize) -> Block<S> {
        let entries = four_entries::<S, Self>(unit.word(8 * index), Words::zero(unit.simd));
        let word = unit.word(8 * index + 4);
        let scale = scale(word >> 28, unit.half(64) * 0.25);
        Block::uniform(iq2_bytes(unit.simd, entries, complete_signs(word)), scale, scale * -64.0)
    }
}

impl Quantized for IQ1_M {
    type Coding = Bits<4, 16>;

    #[inline(always)]
    fn block<S: Simd>(unit: Unit<'_, S>, index: usize) -> Block<S> {
        let rest = unit.word(32 + index / 2 * 4) >> (index % 2 * 16);
        let entries = four_entries::<S, Self>(unit.word(4 * index), rest);
        // An entry has `4 * (value + 1)`, and 1 more is added where the octet's bit is set.
        let q = words!(|i| {
            let adds = Words::zero(unit.simd) - ((rest >> (12 + i / 2)) & 1);
            ((entries[i / 2] | adds & 0x1111_1111) >> (i % 2 * 4)) & (15 * BYTES)
        });
        // The scales of four blocks are 24 bits, from byte 48 or from byte 51.
        let scales = unit.short(48 + index / 4 * 2) | unit.short(50 + index / 4 * 2) << 16;
        two_scales(q, scales >> (index / 4 * 8 + index % 4 * 6), 3, unit.half(54) * 0.5, 4.5)
    }
}

impl Quantized for IQ1_S {
    type Coding = Bits<4, 32>;

    #[inline(always)]
    fn block<S: Simd>(unit: Unit<'_, S>, index: usize) -> Block<S> {
        let rest = unit.word(32 + index / 2 * 4) >> (index % 2 * 16);
        let entries = four_entries::<S, Self>(unit.word(4 * index), rest);
        let scale = scale((rest >> 12) & 7, unit.half(48) * 0.5);
        // An entry has `4 * (value + 1)`, so an eighth is half of a step.
        let bias = scale * (((rest >> 15) & 1).to_floats() * -1.0 - 3.5);
        Block::uniform(words!(|i| (entries[i / 2] >> (i % 2 * 4)) & (15 * BYTES)), scale, bias)
    }
}

/// Looks up four indices that lie end to end in `first`, and then in the lowest bits of `rest`.
#[inline(always)]
fn four_entries<S: Simd, D: Layout>(first: Words<S>, rest: Words<S>) -> [Words<S>; 4] {
    let codebook = const { D::FORMAT.codebook().expect("a format with a codebook") };
    let bits = codebook.len().ilog2() as usize;
    let third = first >> (2 * bits) | rest << (32 - 2 * bits);
    let [second, fourth] = [first >> bits, third >> bits];
    [first.gather(codebook), second.gather(codebook), third.gather(codebook), fourth.gather(codebook)]
}

/// A byte for each weight of word `i` of a block, which is 1 if that weight is negative.
#[inline(always)]
fn sign_bytes<S: Simd>(signs: Words<S>, i: usize) -> Words<S> {
    (signs >> (i / 2 + i % 2 * 4)) & BYTES
}

/// Of each 8 weights, an even number are negative. That gives the signs that belong in the top nibble.
#[inline(always)]
fn complete_signs<S: Simd>(word: Words<S>) -> Words<S> {
    let parity = word << 4;
    let parity = parity ^ parity << 4;
    let parity = parity ^ parity << 8;
    (parity ^ parity << 16) & 0xf000_0000 | word & 0x0fff_ffff
}

/// 64 plus or minus the `sizes` of word `i` of a block. A size's complement, plus 1, is 64 minus that size.
#[inline(always)]
fn signed_sizes<S: Simd>(simd: S, sizes: Words<S>, signs: Words<S>, i: usize) -> Words<S> {
    let minus = sign_bytes(signs, i);
    (sizes ^ (Words::splat(simd, 64 * BYTES) - minus)) + minus
}

#[inline(always)]
fn iq2_bytes<S: Simd>(simd: S, entries: [Words<S>; 4], signs: Words<S>) -> [Words<S>; 8] {
    words!(|i| signed_sizes(simd, (entries[i / 2] >> (i % 2 * 2)) & (0x33 * BYTES) ^ (8 * BYTES), signs, i))
}

#[inline(always)]
fn scale<S: Simd>(field: Words<S>, step: Floats<S>) -> Floats<S> {
    (field.to_floats() + 0.5) * step
}

/// A block whose bytes stand for zero at `middle`, with its scales in the two lowest `fields` of `bits` bits.
#[inline(always)]
fn two_scales<S: Simd>(q: [Words<S>; 8], fields: Words<S>, bits: usize, step: Floats<S>, middle: f32) -> Block<S> {
    let mask = (1 << bits) - 1;
    let scales = [scale(fields & mask, step), scale((fields >> bits) & mask, step)];
    Block { q, scales, biases: [scales[0] * -middle, scales[1] * -middle] }
}
