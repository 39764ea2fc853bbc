//! Causal attention with grouped heads and no score matrix.
//!
//! A query's softmax is taken over each page of the cache apart, and the pages' results are merged in order. Pages can
//! therefore go to different threads, or not, without changing a bit of the result.

mod page;
mod rope;
#[cfg(test)]
mod tests;

use std::ops::Range;

use rayon::prelude::*;

use self::page::{BAND, PAGE, PageLayout, Row};
use self::rope::{Turn, fill_turns, rotate};
use super::simd::{Backend, Floats, LANES, Simd, dispatch};
use super::strips::{Strip, for_each_strip};
use crate::program::{Attention, CacheType, Capacity, MAX_HEAD_SIZE};

/// The queries that go over a page together.
const ROWS: usize = 8;

/// What one session's cache takes.
pub fn cache_bytes(attention: &Attention, capacity: Capacity) -> u64 {
    let layout = PageLayout { cache_type: capacity.cache_type, head_size: attention.head_size };
    (capacity.context.div_ceil(PAGE) as u64).saturating_mul((attention.kv_heads * layout.bytes()) as u64)
}

/// What [`attend`] needs for a step's turns, and for one token's result from each page.
pub fn workspace_bytes(attention: &Attention, capacity: Capacity) -> u64 {
    let turns = (capacity.batch as u64).saturating_mul((attention.rope.dimensions / 2 * size_of::<Turn>()) as u64);
    let page = attention.heads * (attention.head_size * size_of::<f32>() + size_of::<Softmax>());
    turns.saturating_add((capacity.context.div_ceil(PAGE) as u64).saturating_mul(page as u64))
}

/// One session's consecutive tokens at one attention op.
pub struct Tokens<'a> {
    pub attention: &'a Attention,
    pub frequencies: &'a [f64],
    pub cache_type: CacheType,
    /// Of the first token.
    pub position: usize,
    /// `[tokens, heads, head_size]`
    pub query: &'a [f32],
    /// `[tokens, kv_heads, head_size]`, as is `value`.
    pub key: &'a [f32],
    pub value: &'a [f32],
}

/// Appends the tokens to `cache` and attends over it. `output` has the query's shape.
pub fn attend(backend: Backend, tokens: &Tokens<'_>, cache: &mut [u8], workspace: &mut [f32], output: &mut [f32]) {
    let Attention { heads, kv_heads, head_size, .. } = *tokens.attention;
    let count = output.len() / (heads * head_size);
    let (turns, workspace) = workspace.split_at_mut(2 * count * tokens.frequencies.len());
    let turns = turns.as_chunks_mut().0;
    fill_turns(tokens.frequencies, tokens.position, turns);
    let layout = PageLayout { cache_type: tokens.cache_type, head_size };
    let step = Step { tokens, count, turns, layout, group: heads / kv_heads };
    step.append(cache);
    match count {
        1 => step.attend_by_page(backend, cache, workspace, output),
        _ => step.attend_by_token(backend, cache, output),
    }
}

struct Step<'a> {
    tokens: &'a Tokens<'a>,
    count: usize,
    turns: &'a [Turn],
    layout: PageLayout,
    /// The query heads that share a key-value head.
    group: usize,
}

impl Step<'_> {
    fn append(&self, cache: &mut [u8]) {
        let Tokens { attention, position, key, value, .. } = *self.tokens;
        let Attention { kv_heads, head_size, .. } = *attention;
        let end = position + self.count;
        let pages = cache.par_chunks_mut(self.layout.bytes()).enumerate();
        let touched = pages.take(end.div_ceil(PAGE) * kv_heads).skip(position / PAGE * kv_heads);
        touched.with_min_len(64usize.div_ceil(self.count)).for_each(|(index, page)| {
            let (start, head) = (index / kv_heads * PAGE, index % kv_heads);
            let rotated = &mut [0.0; MAX_HEAD_SIZE][..head_size];
            for at in position.max(start)..end.min(start + PAGE) {
                let offset = ((at - position) * kv_heads + head) * head_size;
                self.rotate_into(rotated, &key[offset..], at - position);
                self.layout.write(page, at - start, rotated, &value[offset..][..head_size]);
            }
        });
    }

    /// One token has too few heads to occupy every thread, so its pages are shared out too.
    fn attend_by_page(&self, backend: Backend, cache: &[u8], workspace: &mut [f32], output: &mut [f32]) {
        let Attention { heads, kv_heads, head_size, .. } = *self.tokens.attention;
        let (seen, pages) = (self.tokens.position + 1, (self.tokens.position + 1).div_ceil(PAGE));
        // `[pages, heads, head_size]` and `[pages, heads]`.
        let (sums, softmaxes) = workspace.split_at_mut(pages * heads * head_size);
        let softmaxes: &mut [Softmax] = bytemuck::cast_slice_mut(&mut softmaxes[..2 * pages * heads]);
        let results = sums.par_chunks_mut(self.group * head_size).zip(softmaxes.par_chunks_mut(self.group));
        let tasks = results.zip(cache.par_chunks(self.layout.bytes())).enumerate();
        tasks.for_each(|(index, ((sums, softmaxes), page))| {
            let (start, first_head) = (index / kv_heads * PAGE, index % kv_heads * self.group);
            dispatch!(backend, |simd| {
                let mut rows = Rows::new();
                for first in (0..self.group).step_by(ROWS) {
                    let count = ROWS.min(self.group - first);
                    for row in 0..count {
                        self.load_query(&mut rows.queries[row], 0, first_head + first + row);
                    }
                    rows.attend(simd, self.layout, page, &[PAGE.min(seen - start); ROWS][..count]);
                    softmaxes[first..][..count].copy_from_slice(&rows.softmaxes[..count]);
                    for (sums, row) in sums[first * head_size..].chunks_exact_mut(head_size).zip(&rows.sums) {
                        sums.copy_from_slice(&row[..head_size]);
                    }
                }
            });
        });
        let outputs = output.par_chunks_mut(head_size).enumerate();
        outputs.with_min_len(256usize.div_ceil(pages)).for_each(|(head, output)| {
            let mut merged = Softmax::start(output);
            for at in (head..pages * heads).step_by(heads) {
                merged.merge(output, softmaxes[at], &sums[at * head_size..]);
            }
            merged.finish(output);
        });
    }

    /// Each task is one key-value head for a few tokens.
    fn attend_by_token(&self, backend: Backend, cache: &[u8], output: &mut [f32]) {
        let Attention { heads, head_size, .. } = *self.tokens.attention;
        // The fewest tokens whose queries fill whole sets of rows.
        let tokens = ROWS >> self.group.trailing_zeros().min(ROWS.ilog2());
        output.par_chunks_mut(tokens * heads * head_size).enumerate().for_each(|(index, output)| {
            for_each_strip(output, heads * head_size, self.group * head_size, |mut strip| {
                dispatch!(backend, |simd| {
                    let (mut rows, queries) = (Rows::new(), strip.rows() * self.group);
                    for first in (0..queries).step_by(ROWS) {
                        let queries = first..queries.min(first + ROWS);
                        self.attend_queries(simd, cache, index * tokens, queries, &mut rows, &mut strip);
                    }
                });
            });
        });
    }

    /// `strip` is `[tokens, group, head_size]` from `first_token` on, and `queries` counts along its first two axes.
    #[inline(always)]
    fn attend_queries<S: Simd>(
        &self,
        simd: S,
        cache: &[u8],
        first_token: usize,
        queries: Range<usize>,
        rows: &mut Rows,
        strip: &mut Strip<'_>,
    ) {
        let Attention { kv_heads, head_size, .. } = *self.tokens.attention;
        let first_head = strip.columns().start / head_size;
        let (mut seen, mut merged) = ([0; ROWS], [Softmax::EMPTY; ROWS]);
        for (row, query) in queries.clone().enumerate() {
            let token = first_token + query / self.group;
            self.load_query(&mut rows.queries[row], token, first_head + query % self.group);
            seen[row] = self.tokens.position + token + 1;
            merged[row] = Softmax::start(self.output(strip, query));
        }
        let pages = cache.chunks_exact(self.layout.bytes()).skip(first_head / self.group).step_by(kv_heads);
        for (start, page) in (0..seen[queries.len() - 1]).step_by(PAGE).zip(pages) {
            let lengths = seen.map(|seen| seen.saturating_sub(start).min(PAGE));
            rows.attend(simd, self.layout, page, &lengths[..queries.len()]);
            for (row, query) in queries.clone().enumerate().filter(|&(row, _)| lengths[row] > 0) {
                merged[row].merge(self.output(strip, query), rows.softmaxes[row], &rows.sums[row]);
            }
        }
        for (merged, query) in merged.iter().zip(queries) {
            merged.finish(self.output(strip, query));
        }
    }

    #[inline(always)]
    fn output<'s>(&self, strip: &'s mut Strip<'_>, query: usize) -> &'s mut [f32] {
        let head_size = self.layout.head_size;
        &mut strip.row(query / self.group)[query % self.group * head_size..][..head_size]
    }

    #[inline(always)]
    fn load_query(&self, into: &mut Row, token: usize, head: usize) {
        let Attention { heads, head_size, scale, .. } = *self.tokens.attention;
        self.rotate_into(&mut into[..head_size], &self.tokens.query[(token * heads + head) * head_size..], token);
        for value in &mut into[..head_size] {
            *value *= scale;
        }
    }

    #[inline(always)]
    fn rotate_into(&self, into: &mut [f32], head: &[f32], token: usize) {
        let pairs = self.tokens.frequencies.len();
        into.copy_from_slice(&head[..into.len()]);
        rotate(&self.tokens.attention.rope, &self.turns[token * pairs..][..pairs], into);
    }
}

/// A few queries, and their results from one page.
#[repr(C, align(64))]
struct Rows {
    queries: [Row; ROWS],
    /// Each position's score, and then its weight.
    weights: [Row; ROWS],
    /// Of the weighted values.
    sums: [Row; ROWS],
    softmaxes: [Softmax; ROWS],
}

impl Rows {
    #[inline(always)]
    fn new() -> Self {
        let zeros = [[0.0; _]; ROWS];
        Self { queries: zeros, weights: zeros, sums: zeros, softmaxes: [Softmax::EMPTY; ROWS] }
    }

    /// Each query attends over as many of the page's positions as `lengths` says. They are in rising order.
    #[inline(always)]
    fn attend<S: Simd>(&mut self, simd: S, layout: PageLayout, page: &[u8], lengths: &[usize]) {
        let count = lengths.len();
        let (weights, sums) = (&mut self.weights[..count], &mut self.sums[..count]);
        let (shared, bands) = (lengths[0], lengths[count - 1].div_ceil(BAND));
        for row in 0..count {
            weights[row][..bands * BAND].fill(0.0);
            sums[row][..layout.head_size].fill(0.0);
        }
        for band in 0..bands {
            layout.add_scores(simd, page, band, &self.queries[..count], weights);
        }
        for row in 0..count {
            // The last band's other lanes scored later or stale keys.
            let scores = &mut weights[row][..lengths[row].next_multiple_of(LANES)];
            scores[lengths[row]..].fill(f32::NEG_INFINITY);
            self.softmaxes[row] = Softmax::weigh(simd, scores);
        }
        layout.add_values(simd, page, 0..shared, weights, sums);
        for row in (0..count).filter(|&row| lengths[row] > shared) {
            layout.add_values(simd, page, shared..lengths[row], &weights[row..=row], &mut sums[row..=row]);
        }
    }
}

/// A softmax over some positions, not yet divided: a position's weight is `exp(score - highest)`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Softmax {
    highest: f32,
    /// Of the weights.
    total: f32,
}

impl Softmax {
    const EMPTY: Self = Self { highest: f32::NEG_INFINITY, total: 0.0 };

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

    /// Over no positions.
    #[inline(always)]
    fn start(sums: &mut [f32]) -> Self {
        sums.fill(0.0);
        Self::EMPTY
    }

    /// Takes in further positions. Each softmax comes with its sums of weighted values.
    #[inline(always)]
    fn merge(&mut self, sums: &mut [f32], other: Self, other_sums: &[f32]) {
        let lower = (-(self.highest - other.highest).abs()).exp();
        let (mine, theirs) = if self.highest > other.highest { (1.0, lower) } else { (lower, 1.0) };
        for (sum, other) in sums.iter_mut().zip(other_sums) {
            *sum = *sum * mine + other * theirs;
        }
        *self = Self { highest: self.highest.max(other.highest), total: self.total * mine + other.total * theirs };
    }

    #[inline(always)]
    fn finish(self, sums: &mut [f32]) {
        for sum in sums {
            *sum /= self.total;
        }
    }
}

/// Combines lanes as a tree, which is four steps deep rather than fifteen.
#[inline(always)]
fn reduce(mut lanes: [f32; LANES], combine: impl Fn(f32, f32) -> f32) -> f32 {
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] = combine(lanes[lane], lanes[half + lane]);
        }
    }
    lanes[0]
}
