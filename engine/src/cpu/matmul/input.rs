//! A matmul's input in 8 bits.

use bytemuck::{Pod, Zeroable};
use rayon::prelude::*;

use super::formats::BLOCK;
use crate::cpu::simd::{Backend, dispatch};

/// The columns that a kernel takes for all tokens before it moves on. Every format's unit divides it.
pub const CHUNK: usize = 256;

/// 32 inputs. An input is `scale * q`, and the scale is not finite if any input was not.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct InputBlock {
    /// Four signed bytes a word.
    pub q: [i32; BLOCK / 4],
    pub scale: f32,
    /// The sum of the rounded inputs, which multiplies the weights' biases.
    pub sum: f32,
    pub half_sums: [f32; 2],
}

/// One token's chunk. A matrix is `[chunks, tokens]` of them, and zero past its width.
pub type InputChunk = [InputBlock; CHUNK / BLOCK];

/// The bytes that one token's input takes in 8 bits.
pub fn quantized_bytes(width: usize) -> usize {
    width.div_ceil(CHUNK) * size_of::<InputChunk>()
}

/// Rounds `input`, which is `[tokens, width]`, into the start of `into`.
pub fn quantize(backend: Backend, input: &[f32], width: usize, into: &mut [InputChunk]) {
    let tokens = input.len() / width;
    let chunks = into[..width.div_ceil(CHUNK) * tokens].par_chunks_mut(tokens).enumerate();
    chunks.with_min_len(64usize.div_ceil(tokens)).for_each(|(index, chunks)| {
        let columns = index * CHUNK..width.min((index + 1) * CHUNK);
        dispatch!(backend, |_simd| {
            for (row, chunk) in input.chunks_exact(width).zip(chunks) {
                let (used, spare) = chunk.split_at_mut(columns.len() / BLOCK);
                for (values, block) in row[columns.clone()].as_chunks().0.iter().zip(used) {
                    *block = quantize_block(values);
                }
                spare.fill(InputBlock::zeroed());
            }
        })
    });
}

/// This is written as plain loops, which the compiler vectorises.
#[inline(always)]
fn quantize_block(values: &[f32; BLOCK]) -> InputBlock {
    /// Adding it rounds to a whole number, and leaves that in the lowest bits.
    const ROUND: f32 = (3 << 22) as f32;

    // Compared as integers, NaN is larger than any number, so it is not lost.
    let mut largest = 0;
    for value in values {
        largest = largest.max(value.abs().to_bits());
    }
    let scale = f32::from_bits(largest) / 127.0;
    let inverse = if scale.is_normal() { scale.recip() } else { 0.0 };
    let mut rounded = [0; BLOCK];
    for (rounded, value) in rounded.iter_mut().zip(values) {
        *rounded = (value * inverse + ROUND).to_bits().wrapping_sub(ROUND.to_bits()).cast_signed();
    }
    let (mut bytes, mut low, mut high) = ([0; BLOCK], 0i32, 0i32);
    for (byte, rounded) in bytes.iter_mut().zip(&rounded) {
        *byte = *rounded as u8;
    }
    for i in 0..BLOCK / 2 {
        (low, high) = (low.wrapping_add(rounded[i]), high.wrapping_add(rounded[BLOCK / 2 + i]));
    }
    InputBlock {
        q: bytemuck::cast::<_, [i32; BLOCK / 4]>(bytes).map(i32::from_le),
        scale,
        sum: scale * low.wrapping_add(high) as f32,
        half_sums: [scale * low as f32, scale * high as f32],
    }
}
