//! The softmax of a few queries over one page of the cache, and the merging of pages' results.

use std::ops::Range;

use super::band::{BAND, Row, reduce};
use super::page::SheetLayout;
use crate::cpu::elementwise::capped;
use crate::cpu::simd::{Floats, LANES, Simd};

/// The queries that go over a page together.
pub const ROWS: usize = 8;

/// A few queries, and their results from one page.
#[repr(C, align(64))]
pub struct Rows {
    pub queries: [Row; ROWS],
    /// Each position's score, and then its weight.
    weights: [Row; ROWS],
    /// Each query's sum of the weighted values.
    pub sums: [Row; ROWS],
    pub softmaxes: [Softmax; ROWS],
}

impl Rows {
    #[inline(always)]
    pub fn new() -> Self {
        let zeros = [[0.0; _]; ROWS];
        Self { queries: zeros, weights: zeros, sums: zeros, softmaxes: [Softmax::EMPTY; ROWS] }
    }

    /// Each query attends over its span of the page's positions. Neither end of a span is before the last one's.
    #[inline(always)]
    pub fn attend<S: Simd>(
        &mut self,
        simd: S,
        layout: SheetLayout,
        cap: Option<f32>,
        sheet: &[u8],
        spans: &[Range<usize>],
    ) {
        let count = spans.len();
        let (weights, sums) = (&mut self.weights[..count], &mut self.sums[..count]);
        let (first, last) = (&spans[0], &spans[count - 1]);
        let bands = first.start / BAND..last.end.div_ceil(BAND);
        for row in 0..count {
            weights[row][bands.start * BAND..bands.end * BAND].fill(0.0);
            sums[row][..layout.head_size].fill(0.0);
        }
        for band in bands {
            layout.add_scores(simd, sheet, band, &self.queries[..count], weights);
        }
        for (row, span) in spans.iter().enumerate() {
            // The other lanes of the first and last vectors scored keys that this query does not see, or stale ones.
            let whole = span.start / LANES * LANES..span.end.next_multiple_of(LANES);
            if let Some(cap) = cap {
                for scores in weights[row][whole.clone()].chunks_exact_mut(LANES) {
                    capped(simd, Floats::load(simd, scores), cap).store(scores);
                }
            }
            weights[row][whole.start..span.start].fill(f32::NEG_INFINITY);
            weights[row][span.end..whole.end].fill(f32::NEG_INFINITY);
            self.softmaxes[row] = Softmax::weigh(simd, &mut weights[row][whole]);
        }
        // Each row adds its values in order: those before what all rows see, those, and the rest.
        let shared = last.start..first.end.max(last.start);
        for (row, span) in spans.iter().enumerate() {
            let before = span.start..span.end.min(shared.start);
            if !before.is_empty() {
                layout.add_values(simd, sheet, before, &weights[row..=row], &mut sums[row..=row]);
            }
        }
        layout.add_values(simd, sheet, shared.clone(), weights, sums);
        for (row, span) in spans.iter().enumerate().filter(|(_, span)| span.end > shared.end) {
            layout.add_values(simd, sheet, shared.end..span.end, &weights[row..=row], &mut sums[row..=row]);
        }
    }
}

/// A softmax over some positions, not yet divided: a position's weight is `exp(score - highest)`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Softmax {
    pub highest: f32,
    /// The sum of the weights.
    pub total: f32,
}

impl Softmax {
    pub const EMPTY: Self = Self { highest: f32::NEG_INFINITY, total: 0.0 };

    /// Turns scores into weights.
    #[inline(always)]
    fn weigh<S: Simd>(simd: S, scores: &mut [f32]) -> Self {
        let mut highest = Floats::splat(simd, f32::NEG_INFINITY);
        for scores in scores.chunks_exact(LANES) {
            highest = highest.max(Floats::load(simd, scores));
        }
        let highest = reduce(highest.to_array(), |a, b| if a > b { a } else { b });
        let mut total = Floats::splat(simd, 0.0);
        for scores in scores.chunks_exact_mut(LANES) {
            let weights = (Floats::load(simd, scores) - highest).exp();
            weights.store(scores);
            total = total + weights;
        }
        Self { highest, total: reduce(total.to_array(), |a, b| a + b) }
    }

    /// Takes in further positions. Each softmax comes with its sums of weighted values.
    #[inline(always)]
    pub fn merge(&mut self, sums: &mut [f32], other: Self, other_sums: &[f32]) {
        let lower = (-(self.highest - other.highest).abs()).exp();
        let (mine, theirs) = if self.highest > other.highest { (1.0, lower) } else { (lower, 1.0) };
        for (sum, other) in sums.iter_mut().zip(other_sums) {
            *sum = *sum * mine + other * theirs;
        }
        *self = Self { highest: self.highest.max(other.highest), total: self.total * mine + other.total * theirs };
    }

    #[inline(always)]
    pub fn finish(self, sums: &mut [f32]) {
        for sum in sums {
            *sum /= self.total;
        }
    }
}
