//! The KV cache. A stage's pool is `[pages, kv_heads]` sheets.
//!
//! A sheet is one head's keys for 256 positions, then its values. Both are cut into [bands](super::band):
//!
//! | | A band | A line | A lane |
//! |---|---|---|---|
//! | Keys | 32 positions | A dimension | A position |
//! | Values | 32 dimensions | A position | A dimension |
//!
//! A Q8_0 band has signed bytes for lines, and after them a half-float scale for every 32 dimensions of a position.
//! `latent.rs` has the sheet of a cache that holds only keys.

use std::ops::Range;

use super::band::{BAND, Band, Row, add_lines, to_bytes, to_halves};
use super::latent::LatentLayout;
use crate::cpu::simd::{Floats, LANES, PREFETCH, Simd};
use crate::program::{Attention, CacheType, PAGE};

#[derive(Clone, Copy)]
pub struct SheetLayout {
    pub cache_type: CacheType,
    pub head_size: usize,
    latent: Option<LatentLayout>,
}

impl SheetLayout {
    pub fn of(attention: &Attention, cache_type: CacheType) -> Self {
        let latent = attention.is_latent.then(|| LatentLayout { cache_type, key_size: attention.key_size() });
        Self { cache_type, head_size: attention.head_size, latent }
    }

    pub fn bytes(self) -> usize {
        self.latent.map_or(2 * self.band_bytes(self.head_size) * (PAGE / BAND), LatentLayout::bytes)
    }

    fn band_bytes(self, lines: usize) -> usize {
        match self.cache_type {
            CacheType::F16 => lines * BAND * 2,
            CacheType::Q8_0 => lines * (BAND + 2),
        }
    }

    /// Where the keys of positions `32 * index..` are.
    fn key_band(self, index: usize) -> Range<usize> {
        let bytes = self.band_bytes(self.head_size);
        index * bytes..(index + 1) * bytes
    }

    /// Where the values' dimensions `32 * index..` are.
    fn value_band(self, index: usize) -> Range<usize> {
        let (start, bytes) = (self.bytes() / 2, self.band_bytes(PAGE));
        start + index * bytes..start + (index + 1) * bytes
    }

    /// Stores a key and a value at `position` within `sheet`.
    pub fn write(self, sheet: &mut [u8], position: usize, key: &[f32], value: &[f32]) {
        if let Some(latent) = self.latent {
            return latent.write(sheet, position, key);
        }
        let lane = position % BAND;
        for (index, (key, value)) in key.as_chunks().0.iter().zip(value.as_chunks().0).enumerate() {
            let [keys, values] = sheet
                .get_disjoint_mut([self.key_band(position / BAND), self.value_band(index)])
                .expect("keys and values lie apart in the sheet");
            match self.cache_type {
                CacheType::F16 => {
                    write_lane(&mut keys.as_chunks_mut().0[index * BAND * BAND..], lane, to_halves(key));
                    values.as_chunks_mut().0[position * BAND..][..BAND].copy_from_slice(&to_halves(value));
                }
                CacheType::Q8_0 => {
                    let ((lines, scales), (bytes, scale)) = (keys.split_at_mut(self.head_size * BAND), to_bytes(key));
                    write_lane(&mut lines[index * BAND * BAND..], lane, bytes);
                    scales.as_chunks_mut().0[index * BAND + lane] = scale;
                    let ((lines, scales), (bytes, scale)) = (values.split_at_mut(PAGE * BAND), to_bytes(value));
                    lines.as_chunks_mut().0[position] = bytes;
                    scales.as_chunks_mut().0[position] = scale;
                }
            }
        }
    }

    /// Adds each query's products with the keys of band `index` to its `scores`.
    #[inline(always)]
    pub fn add_scores<S: Simd>(self, simd: S, sheet: &[u8], index: usize, queries: &[Row], scores: &mut [Row]) {
        if let Some(latent) = self.latent {
            return latent.score(simd, sheet, index * BAND..(index + 1) * BAND, queries, scores);
        }
        let (band, lines, at) = (&sheet[self.key_band(index)], 0..self.head_size, index * BAND);
        match self.cache_type {
            CacheType::F16 => add_lines(simd, Halves(band.as_chunks().0), lines, queries, scores, at),
            CacheType::Q8_0 => {
                let (bytes, scales) = band.split_at(self.head_size * BAND);
                add_lines(simd, KeyBytes(bytes.as_chunks().0, &widen(simd, scales)), lines, queries, scores, at);
            }
        }
    }

    /// Adds the values at `positions`, each times its weight, to each row's `sums`.
    #[inline(always)]
    pub fn add_values<S: Simd>(
        self,
        simd: S,
        sheet: &[u8],
        positions: Range<usize>,
        weights: &[Row],
        sums: &mut [Row],
    ) {
        for index in 0..self.head_size / BAND {
            if let Some(latent) = self.latent {
                latent.add_band(simd, (sheet, index), positions.clone(), weights, sums);
                continue;
            }
            let (band, lines, at) = (&sheet[self.value_band(index)], positions.clone(), index * BAND);
            match self.cache_type {
                CacheType::F16 => add_lines(simd, Halves(band.as_chunks().0), lines, weights, sums, at),
                CacheType::Q8_0 => {
                    let (bytes, scales) = band.split_at(PAGE * BAND);
                    add_lines(simd, ValueBytes(bytes.as_chunks().0, &widen(simd, scales)), lines, weights, sums, at);
                }
            }
        }
    }
}

fn write_lane<T>(lines: &mut [T], lane: usize, values: [T; BAND]) {
    for (line, value) in lines.chunks_exact_mut(BAND).zip(values) {
        line[lane] = value;
    }
}

#[inline(always)]
fn widen<S: Simd>(simd: S, halves: &[u8]) -> Row {
    let mut floats = [0.0; _];
    for (floats, halves) in floats.chunks_exact_mut(LANES).zip(halves.chunks_exact(2 * LANES)) {
        Floats::load_halves(simd, halves).store(floats);
    }
    floats
}

#[derive(Clone, Copy)]
struct Halves<'a>(&'a [[u8; 2 * BAND]]);

/// A Q8_0 band of keys. Each lane has a scale for every 32 lines.
#[derive(Clone, Copy)]
struct KeyBytes<'a>(&'a [[u8; BAND]], &'a Row);

/// A Q8_0 band of values. Each line has a scale.
#[derive(Clone, Copy)]
struct ValueBytes<'a>(&'a [[u8; BAND]], &'a Row);

impl Band for Halves<'_> {
    #[inline(always)]
    fn load<S: Simd>(self, simd: S, line: usize, side: usize) -> Floats<S> {
        simd.prefetch(self.0[line].as_ptr().wrapping_add(PREFETCH));
        Floats::load_halves(simd, &self.0[line][side * 2 * LANES..])
    }
}

impl Band for KeyBytes<'_> {
    #[inline(always)]
    fn load<S: Simd>(self, simd: S, line: usize, side: usize) -> Floats<S> {
        simd.prefetch(self.0[line].as_ptr().wrapping_add(PREFETCH));
        let scales = Floats::load(simd, &self.1.as_chunks::<BAND>().0[line / BAND][side * LANES..]);
        Floats::load_signed_bytes(simd, &self.0[line][side * LANES..]) * scales
    }
}

impl Band for ValueBytes<'_> {
    #[inline(always)]
    fn load<S: Simd>(self, simd: S, line: usize, side: usize) -> Floats<S> {
        simd.prefetch(self.0[line].as_ptr().wrapping_add(PREFETCH));
        Floats::load_signed_bytes(simd, &self.0[line][side * LANES..]) * self.1[line]
    }
}
