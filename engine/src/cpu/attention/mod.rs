//! Attention with grouped heads and no score matrix.
//!
//! A query's softmax is taken over each page of the cache apart, and the pages' results are merged in order. Pages can
//! therefore go to different threads, or not, without changing a bit of the result.

mod band;
mod latent;
mod page;
mod rope;
mod softmax;
#[cfg(test)]
mod tests;
mod texts;

use std::borrow::Cow;
use std::ops::Range;

use onecopy_loader::gguf::Gguf;
use rayon::prelude::*;

use self::band::Row;
use self::page::SheetLayout;
use self::rope::{Rotation, fill_rotations, rotate};
use self::softmax::{ROWS, Rows, Softmax};
use super::elementwise::{LoadedNorm, PARALLEL_GRAIN, gate_in_place, inverse_rms, multiply};
use super::simd::{Backend, Simd, dispatch};
use super::strips::{Strip, for_each_strip};
use crate::Result;
use crate::program::{
    Activation, Attention, Capacity, Keeping, MAX_HEAD_SIZE, MAX_KEY_SIZE, Norm, PAGE, PageTable, Sight, Vector,
    scratch_pages,
};

/// The bytes in one page of its KV cache.
pub fn page_bytes(attention: &Attention, capacity: Capacity) -> u64 {
    (attention.kv_heads * SheetLayout::of(attention, capacity.cache_type).bytes()) as u64
}

/// The bytes that [`LoadedAttention::run`] needs for a step's RoPE angles, and for one token's result from each page.
pub fn workspace_bytes(attention: &Attention, capacity: Capacity) -> u64 {
    let rotations =
        (capacity.batch as u64).saturating_mul((attention.rope.dimensions / 2 * size_of::<Rotation>()) as u64);
    let page = attention.heads * (attention.head_size * size_of::<f32>() + size_of::<Softmax>());
    // An encoder's pages are in the workspace too.
    let (pages, page) = match attention.is_bidirectional {
        true => (scratch_pages(capacity), page + page_bytes(attention, capacity) as usize),
        false => (attention.keeping(capacity).share(capacity), page),
    };
    rotations.saturating_add((pages as u64).saturating_mul(page as u64))
}

pub struct LoadedAttention {
    attention: Attention,
    layout: SheetLayout,
    /// Which of a sequence's page tables it uses.
    pub keeping: Keeping,
    /// RoPE's frequencies for a short text and for a long one.
    pub frequencies: [Vec<f64>; 2],
    query_norm: Option<LoadedNorm>,
    key_norm: Option<LoadedNorm>,
    sinks: Option<Vec<f32>>,
}

/// One sequence's consecutive tokens at one attention op.
#[derive(Clone, Copy)]
pub struct Tokens<'a> {
    /// The position of the first token.
    pub position: usize,
    /// As [`Sequence::lead`](crate::program::Sequence::lead).
    pub lead: usize,
    /// Whether RoPE takes its factors for a long text.
    pub is_long: bool,
    pub sight: &'a Sight,
    pub table: &'a PageTable,
    /// `[tokens, heads, head_size]`, as is `gate`.
    pub query: &'a [f32],
    pub gate: Option<&'a [f32]>,
    /// If attention is latent, the rest of each query, as `[tokens, heads, rotated dimensions]`.
    pub rotating: Option<&'a [f32]>,
    /// Their keys and their values, each `[tokens, kv_heads, dimensions]`, unless the cache already has them.
    pub appended: Option<[&'a [f32]; 2]>,
}

impl LoadedAttention {
    pub fn load(attention: &Attention, capacity: Capacity, file: &Gguf) -> Result<Self> {
        let norm = |norm: &Option<Norm>| norm.as_ref().map(|norm| LoadedNorm::load(norm, file)).transpose();
        Ok(Self {
            attention: attention.clone(),
            layout: SheetLayout::of(attention, capacity.cache_type),
            keeping: attention.keeping(capacity),
            frequencies: [attention.rope.frequencies(file, false)?, attention.rope.frequencies(file, true)?],
            query_norm: norm(&attention.query_norm)?,
            key_norm: norm(&attention.key_norm)?,
            sinks: attention.sinks.as_ref().map(|sinks| sinks.read(file)).transpose()?,
        })
    }

    /// Each vector of `attention`, which it was loaded from, with its values.
    pub fn vectors<'a>(&'a self, attention: &'a Attention) -> Vec<(&'a Vector, Cow<'a, [f32]>)> {
        let norms = [(&attention.query_norm, &self.query_norm), (&attention.key_norm, &self.key_norm)];
        let gains = norms.into_iter().filter_map(|(norm, held)| Some((&norm.as_ref()?.gain, &held.as_ref()?.gain)));
        let all = gains.chain(attention.sinks.as_ref().zip(self.sinks.as_ref()));
        all.map(|(vector, held)| (vector, held.into())).collect()
    }

    /// Appends the tokens to their pages of `pool`, and attends. `output` has the query's shape.
    pub fn run(
        &self,
        backend: Backend,
        tokens: Tokens<'_>,
        pool: &mut [u8],
        workspace: &mut [f32],
        output: &mut [f32],
    ) {
        let Attention { heads, kv_heads, head_size, ref rope, .. } = self.attention;
        let count = output.len() / (heads * head_size);
        let frequencies = &self.frequencies[usize::from(tokens.is_long)];
        let (rotations, workspace) = workspace.split_at_mut(count * rope.dimensions);
        let rotations = rotations.as_chunks_mut().0;
        fill_rotations(rope, frequencies, tokens.sight, tokens.position + tokens.lead, rotations);
        let step = Step { op: self, tokens, count, rotations, group: heads / kv_heads };
        if let Some(appended) = tokens.appended {
            let positions = tokens.position..tokens.position + count;
            pages_of(&positions)
                .for_each(|number| step.append(backend, number, within(&positions, number), appended, pool));
        }
        match count {
            1 => step.attend_by_page(backend, pool, workspace, output),
            _ => step.attend_by_token(backend, pool, output),
        }
        if let Some(gate) = tokens.gate {
            let shares = output.par_chunks_mut(PARALLEL_GRAIN).zip(gate.par_chunks(PARALLEL_GRAIN));
            shares.for_each(|(output, gate)| gate_in_place(backend, Activation::Sigmoid, gate, output));
        }
    }

    /// A head's softmax over no positions. A sink counts as one whose value is zero.
    #[inline(always)]
    fn start(&self, head: usize, sums: &mut [f32]) -> Softmax {
        sums.fill(0.0);
        // A sink times 0 is NaN if the sink is not finite, which the softmax could otherwise hide.
        self.sinks
            .as_ref()
            .map_or(Softmax::EMPTY, |sinks| Softmax { highest: sinks[head], total: 1.0 + sinks[head] * 0.0 })
    }
}

struct Step<'a> {
    op: &'a LoadedAttention,
    tokens: Tokens<'a>,
    count: usize,
    rotations: &'a [Rotation],
    /// The query heads that share a key-value head.
    group: usize,
}

impl Step<'_> {
    /// One head's part of the page that has the positions from `number * PAGE` on.
    #[inline(always)]
    fn sheet<'p>(&self, pool: &'p [u8], number: usize, kv_head: usize) -> &'p [u8] {
        let bytes = self.op.layout.bytes();
        &pool[(self.tokens.table.page(number) as usize * self.op.attention.kv_heads + kv_head) * bytes..][..bytes]
    }

    /// Writes keys and values to these `slots` of the page that has the positions from `number * PAGE` on.
    fn append(
        &self,
        backend: Backend,
        number: usize,
        slots: Range<usize>,
        [keys, values]: [&[f32]; 2],
        pool: &mut [u8],
    ) {
        let (&Attention { kv_heads, head_size, value_norm, is_latent, .. }, layout) =
            (&self.op.attention, self.op.layout);
        let page = &mut pool[self.tokens.table.page(number) as usize * kv_heads * layout.bytes()..];
        let sheets = page[..kv_heads * layout.bytes()].par_chunks_mut(layout.bytes()).enumerate();
        sheets.with_min_len(64usize.div_ceil(slots.len())).for_each(|(head, sheet)| {
            dispatch!(backend, |_simd| {
                let key = &mut [0.0; MAX_KEY_SIZE][..self.op.attention.key_size()];
                let value = &mut [0.0; MAX_HEAD_SIZE][..head_size];
                for at in slots.clone() {
                    let token = number * PAGE + at - self.tokens.position;
                    let offset = (token * kv_heads + head) * head_size;
                    let rotating = is_latent.then(|| &keys[token * self.op.attention.rope.dimensions..]);
                    let start = if is_latent { values } else { keys };
                    self.prepare(key, &start[offset..], rotating, self.op.key_norm.as_ref(), token);
                    value.copy_from_slice(&values[offset..][..head_size]);
                    if let Some(epsilon) = value_norm {
                        let scale = inverse_rms(value, epsilon);
                        multiply(value, scale);
                    }
                    layout.write(sheet, at, key, value);
                }
            })
        });
    }

    /// The positions that the step's token number `token` sees.
    #[inline(always)]
    fn seen(&self, token: usize) -> Range<usize> {
        let (Attention { window, is_bidirectional, .. }, end) = (&self.op.attention, self.tokens.position + token + 1);
        let ahead = match is_bidirectional {
            true => (self.count - token).min(window.unwrap_or(usize::MAX)) - 1,
            false if self.tokens.sight.is_mutual(window.is_some()) => self.count - token - 1,
            false => 0,
        };
        window.map_or(0, |window| (end + self.tokens.lead).saturating_sub(window))..end + ahead
    }

    /// One token has too few heads to occupy every thread, so its pages, and a large group's sets of rows, are shared
    /// out too.
    fn attend_by_page(&self, backend: Backend, pool: &[u8], workspace: &mut [f32], output: &mut [f32]) {
        let Attention { heads, kv_heads, head_size, .. } = self.op.attention;
        let seen = self.seen(0);
        let (first_page, pages) = (pages_of(&seen).start, pages_of(&seen).len());
        // `[pages, heads, head_size]` and `[pages, heads]`.
        let (sums, softmaxes) = workspace.split_at_mut(pages * heads * head_size);
        let softmaxes: &mut [Softmax] = bytemuck::cast_slice_mut(&mut softmaxes[..2 * pages * heads]);
        let shares = sums.par_chunks_mut(self.group * head_size).zip(softmaxes.par_chunks_mut(self.group));
        shares.enumerate().for_each(|(index, (sums, softmaxes))| {
            let (number, kv_head) = (first_page + index / kv_heads, index % kv_heads);
            let sheet = self.sheet(pool, number, kv_head);
            let spans: [_; ROWS] = std::array::from_fn(|_| within(&seen, number));
            let sets = sums.par_chunks_mut(ROWS * head_size).zip(softmaxes.par_chunks_mut(ROWS));
            sets.enumerate().for_each(|(set, (sums, softmaxes))| {
                dispatch!(backend, |simd| {
                    let (mut rows, count) = (Rows::new(), softmaxes.len());
                    for row in 0..count {
                        self.load_query(&mut rows.queries[row], 0, kv_head * self.group + set * ROWS + row);
                    }
                    rows.attend(simd, self.op.layout, self.op.attention.score_cap, sheet, &spans[..count]);
                    softmaxes.copy_from_slice(&rows.softmaxes[..count]);
                    for (sums, row) in sums.chunks_exact_mut(head_size).zip(&rows.sums) {
                        sums.copy_from_slice(&row[..head_size]);
                    }
                });
            });
        });
        let outputs = output.par_chunks_mut(head_size).enumerate();
        outputs.with_min_len(256usize.div_ceil(pages)).for_each(|(head, output)| {
            let mut merged = self.op.start(head, output);
            for at in (head..pages * heads).step_by(heads) {
                merged.merge(output, softmaxes[at], &sums[at * head_size..]);
            }
            merged.finish(output);
        });
    }

    /// Attends for several tokens. A thread takes one key-value head for a few of them at a time.
    fn attend_by_token(&self, backend: Backend, pool: &[u8], output: &mut [f32]) {
        let Attention { heads, head_size, .. } = self.op.attention;
        // The fewest tokens whose queries fill whole sets of rows.
        let tokens = ROWS >> self.group.trailing_zeros().min(ROWS.ilog2());
        output.par_chunks_mut(tokens * heads * head_size).enumerate().for_each(|(index, output)| {
            for_each_strip(output, heads * head_size, self.group * head_size, |mut strip| {
                dispatch!(backend, |simd| {
                    let (mut rows, queries) = (Rows::new(), strip.rows() * self.group);
                    for first in (0..queries).step_by(ROWS) {
                        let queries = first..queries.min(first + ROWS);
                        self.attend_queries(simd, pool, index * tokens, queries, &mut rows, &mut strip);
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
        pool: &[u8],
        first_token: usize,
        queries: Range<usize>,
        rows: &mut Rows,
        strip: &mut Strip<'_>,
    ) {
        let first_head = strip.columns().start / self.op.layout.head_size;
        let (mut seen, mut merged) = ([const { 0..0 }; ROWS], [Softmax::EMPTY; ROWS]);
        for (row, query) in queries.clone().enumerate() {
            let (token, head) = (first_token + query / self.group, first_head + query % self.group);
            self.load_query(&mut rows.queries[row], token, head);
            seen[row] = self.seen(token);
            merged[row] = self.op.start(head, self.output(strip, query));
        }
        for number in pages_of(&(seen[0].start..seen[queries.len() - 1].end)) {
            let spans = seen.each_ref().map(|seen| within(seen, number));
            let sheet = self.sheet(pool, number, first_head / self.group);
            rows.attend(simd, self.op.layout, self.op.attention.score_cap, sheet, &spans[..queries.len()]);
            for (row, query) in queries.clone().enumerate().filter(|&(row, _)| !spans[row].is_empty()) {
                merged[row].merge(self.output(strip, query), rows.softmaxes[row], &rows.sums[row]);
            }
        }
        for (merged, query) in merged.iter().zip(queries) {
            merged.finish(self.output(strip, query));
        }
    }

    #[inline(always)]
    fn output<'s>(&self, strip: &'s mut Strip<'_>, query: usize) -> &'s mut [f32] {
        let head_size = self.op.layout.head_size;
        &mut strip.row(query / self.group)[query % self.group * head_size..][..head_size]
    }

    #[inline(always)]
    fn load_query(&self, into: &mut Row, token: usize, head: usize) {
        let Attention { heads, head_size, scale, ref rope, .. } = self.op.attention;
        let (into, index) = (&mut into[..self.op.attention.key_size()], token * heads + head);
        let rotating = self.tokens.rotating.map(|all| &all[index * rope.dimensions..]);
        self.prepare(into, &self.tokens.query[index * head_size..], rotating, self.op.query_norm.as_ref(), token);
        let [time, ..] = self.tokens.sight.spot(self.tokens.position + self.tokens.lead + token).on_axes();
        multiply(into, scale * rope.query_factor(time));
    }

    /// Copies a query or a key, normed and rotated. A latent one ends with the dimensions that are `rotating`.
    #[inline(always)]
    fn prepare(
        &self,
        into: &mut [f32],
        head: &[f32],
        rotating: Option<&[f32]>,
        norm: Option<&LoadedNorm>,
        token: usize,
    ) {
        let Attention { head_size, ref rope, .. } = self.op.attention;
        let ((start, rest), pairs) = (into.split_at_mut(head_size), rope.dimensions / 2);
        start.copy_from_slice(&head[..head_size]);
        if let Some(norm) = norm {
            norm.apply(start);
        }
        if let Some(rotating) = rotating {
            rest.copy_from_slice(&rotating[..rest.len()]);
        }
        rotate(rope, &self.rotations[token * pairs..][..pairs], if rotating.is_some() { rest } else { start });
    }
}

/// The pages that `positions` touch, numbered from the start of the sequence.
#[inline(always)]
fn pages_of(positions: &Range<usize>) -> Range<usize> {
    positions.start / PAGE..positions.end.div_ceil(PAGE)
}

/// Those of `positions` that are in page `number`, counted from its start.
#[inline(always)]
fn within(positions: &Range<usize>, number: usize) -> Range<usize> {
    let [start, end] =
        [positions.start, positions.end].map(|position| position.saturating_sub(number * PAGE).min(PAGE));
    start..end
}
