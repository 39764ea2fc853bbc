//! A sheet of latent keys, whose first dimensions are the values too. It is `[position][block of 32 dimensions]`.
//!
//! A block is 32 halves, or 32 signed bytes and an `f32` scale. A band of values is one block of every position.

use std::ops::Range;

use half::f16;

use super::band::{BAND, Band, Row, add_lines, reduce, to_bytes, to_halves};
use crate::cpu::simd::{Floats, LANES, Simd, compiled_for};
use crate::program::{CacheType, PAGE};

#[derive(Clone, Copy)]
pub struct LatentLayout {
    pub cache_type: CacheType,
    pub key_size: usize,
}

/// One block of every position, which are `stride` bytes apart.
#[derive(Clone, Copy)]
struct Blocks<'a, const Q8_0: bool> {
    from_first: &'a [u8],
    stride: usize,
}

impl<const Q8_0: bool> Band for Blocks<'_, Q8_0> {
    #[inline(always)]
    fn load<S: Simd>(self, simd: S, position: usize, side: usize) -> Floats<S> {
        let block = &self.from_first[position * self.stride..];
        if !Q8_0 {
            return Floats::load_halves(simd, &block[side * 2 * LANES..]);
        }
        let scale = block[BAND..].first_chunk().expect("a scale follows its bytes");
        Floats::load_signed_bytes(simd, &block[side * LANES..]) * f32::from_le_bytes(*scale)
    }
}

impl LatentLayout {
    pub fn bytes(self) -> usize {
        PAGE * self.stride()
    }

    #[inline(always)]
    fn block_bytes(self) -> usize {
        match self.cache_type {
            CacheType::F16 => 2 * BAND,
            CacheType::Q8_0 => BAND + size_of::<f32>(),
        }
    }

    #[inline(always)]
    fn stride(self) -> usize {
        self.key_size / BAND * self.block_bytes()
    }

    #[inline(always)]
    fn blocks<const Q8_0: bool>(self, sheet: &[u8], index: usize) -> Blocks<'_, Q8_0> {
        Blocks { from_first: &sheet[index * self.block_bytes()..], stride: self.stride() }
    }

    pub fn write(self, sheet: &mut [u8], position: usize, key: &[f32]) {
        let blocks = sheet[position * self.stride()..].chunks_exact_mut(self.block_bytes());
        for (block, values) in blocks.zip(key.as_chunks().0) {
            if self.cache_type == CacheType::F16 {
                block.copy_from_slice(to_halves(values).as_flattened());
            } else {
                let (bytes, scale) = to_bytes(values);
                block[..BAND].copy_from_slice(&bytes);
                block[BAND..].copy_from_slice(&f16::from_le_bytes(scale).to_f32().to_le_bytes());
            }
        }
    }

    /// Sets each query's `scores` with the keys at `positions`.
    #[inline(always)]
    pub fn score<S: Simd>(self, simd: S, sheet: &[u8], positions: Range<usize>, queries: &[Row], scores: &mut [Row]) {
        compiled_for!(simd, {
            // Rows past the last repeat it, so that four always share each load of a key.
            for (queries, scores) in queries.chunks(4).zip(scores.chunks_mut(4)) {
                let queries = [0, 1, 2, 3].map(|row| &queries[row.min(queries.len() - 1)]);
                for position in positions.clone() {
                    let sums = match self.cache_type {
                        CacheType::F16 => self.products::<S, false>(simd, sheet, position, queries),
                        CacheType::Q8_0 => self.products::<S, true>(simd, sheet, position, queries),
                    };
                    for (scores, sum) in scores.iter_mut().zip(sums) {
                        scores[position] = reduce(sum.to_array(), |a, b| a + b);
                    }
                }
            }
        })
    }

    /// One key's product with each query, with its lanes yet to be added up.
    #[inline(always)]
    fn products<S: Simd, const Q8_0: bool>(
        self,
        simd: S,
        sheet: &[u8],
        position: usize,
        queries: [&Row; 4],
    ) -> [Floats<S>; 4] {
        let mut sums = [Floats::splat(simd, 0.0); 4];
        for index in 0..self.key_size / BAND {
            for side in 0..2 {
                let key = self.blocks::<Q8_0>(sheet, index).load(simd, position, side);
                for row in 0..4 {
                    sums[row] =
                        key.mul_add(Floats::load(simd, &queries[row][index * BAND + side * LANES..]), sums[row]);
                }
            }
        }
        sums
    }

    /// Adds the values' band `index` at `positions`, each times its weight, to each row's `sums`.
    #[inline(always)]
    pub fn add_band<S: Simd>(
        self,
        simd: S,
        (sheet, index): (&[u8], usize),
        positions: Range<usize>,
        weights: &[Row],
        sums: &mut [Row],
    ) {
        match self.cache_type {
            CacheType::F16 => {
                add_lines(simd, self.blocks::<false>(sheet, index), positions, weights, sums, index * BAND)
            }
            CacheType::Q8_0 => {
                add_lines(simd, self.blocks::<true>(sheet, index), positions, weights, sums, index * BAND)
            }
        }
    }
}
