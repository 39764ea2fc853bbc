//! Norms of heads, RoPE, the cache and attention.
//!
//! The inputs are noise, of which any part can be made again. So the host holds one step's rows and one head's cache,
//! however many heads a file claims.

use std::ops::Range;

use onecopy_loader::gguf::Gguf;
use onecopy_shaders::Kernel;

use super::KernelCheck;
use super::trial::{ExactNorm, Trial, dot, noise_from, read, row_error, sigmoid, widen};
use crate::Result;
use crate::gpu::lower::fused::{Attend, KeySource, Place};
use crate::program::{
    Arithmetic, Attention, Axes, Batch, CacheType, Grid, Keeping, Mutual, Norm, PAGE, RopeLayout, Sequence, Sight, View,
};

/// The tokens in each step: several and one, first near the start, then deep enough for one to be split.
const STEPS: [usize; 11] = [1, 3, 1, 63, 59, 1, 61, 63, 20, 1, 1];
const SEED: u64 = 4;

/// The factor of the keys at a position. A few are loud, so that a score leaps far above all the earlier ones.
fn loudness(position: usize) -> f32 {
    if position % 70 == 69 { 5.0 } else { 1.0 }
}

/// Checks attention. `owner` is the op that fills the KV cache: this one, or else the prelude's.
pub(super) fn check(trial: &mut Trial<'_>, op: &Attend, owner: &Attend, keeping: Keeping) -> Result<KernelCheck> {
    let capacity = trial.executor.capacity;
    let width = op.attention.heads * op.attention.head_size;
    let depth = STEPS.iter().sum::<usize>().min(capacity.context);
    let mut exact = Exact::new(trial.file, depth, op, owner)?;

    let mut error = 0.0_f64;
    let mut all = if op.attention.is_bidirectional {
        texts(depth.min(capacity.batch))
    } else {
        batches(depth, capacity.batch, keeping)
    };
    for sequence in all.iter_mut().flat_map(|batch| &mut batch.sequences) {
        // The tokens of one long step see each other, as an image's do.
        let mutual = if sequence.tokens() == STEPS[4] && !op.attention.is_bidirectional {
            Mutual::Everywhere
        } else {
            Mutual::Nowhere
        };
        sequence.sight = sight(op, mutual);
    }
    for batch in &all {
        let positions = || batch.sequences.iter().flat_map(Sequence::positions);
        let rows = |op, buffer| Vec::from_iter(positions().flat_map(|position| input_row(op, buffer, position)));
        if !trial.prelude.is_empty() {
            trial.run_first(trial.prelude, batch, owner.query.slot, &rows(owner, owner.query))?;
        }
        let buffers = [op.query].into_iter().chain(op.latent.iter().flat_map(|latent| [latent.keys, latent.rotating]));
        let inputs = Vec::from_iter(buffers.map(|buffer| (buffer.slot, rows(op, buffer))));
        let inputs = Vec::from_iter(inputs.iter().map(|(slot, rows)| (*slot, &rows[..])));
        let (output, trespass) = trial.transform(batch, &inputs, (op.output, batch.rows() * width))?;
        for (sequence, rows) in batch.with_rows() {
            let (rows, positions): (Vec<_>, Vec<_>) = rows.zip(sequence.positions()).rev().step_by(13).unzip();
            for (row, exact) in rows.into_iter().zip(exact.outputs(&positions, sequence.sight.is_mutual(false))) {
                error = error.max(trespass).max(row_error(&output[row * width..][..width], exact));
            }
        }
    }
    // A key's rounding moves a score by a share of its size, which a model's gains can make large.
    let rounding = if capacity.cache_type == CacheType::Q8_0 { 3e-2 } else { 3e-3 };
    let tolerance = (rounding * exact.score_size(depth)).clamp(rounding, 0.5);
    let mut kernels = trial.dispatches.iter().map(|dispatch| &dispatch.launch.kernel);
    let tiled = kernels.find(|kernel| matches!(kernel, Kernel::TiledAttention(_)));
    Ok(KernelCheck { kernel: tiled.map_or("attention".into(), Kernel::to_string), error, tolerance })
}

/// The whole text is one view. If RoPE goes by rows and columns, it has those.
fn sight(op: &Attend, mutual: Mutual) -> Sight {
    let (grid, is_spatial) = (Grid { rows: 18, columns: 19, group: 1 }, op.attention.rope.axes != Axes::Time);
    Sight { lag: 0, view: Some(View { start: 0, grid, is_spatial, mutual, features: None }) }
}

fn input_row(op: &Attend, buffer: Place, position: usize) -> Vec<f32> {
    input_columns(op, buffer, position, 0..buffer.width)
}

/// These `columns` of a position's row in one of the op's buffers.
fn input_columns(op: &Attend, buffer: Place, position: usize, columns: Range<usize>) -> Vec<f32> {
    let seed = SEED + u64::from(buffer.slot != op.query.slot);
    let mut values = noise_from(seed, position * buffer.width + columns.start, columns.len());
    if let (KeySource::Columns { key, .. }, true) = (op.keys, buffer.slot == op.key_buffer().slot) {
        let Attention { kv_heads, head_size, is_latent, ref rope, .. } = op.attention;
        let keys = key..key + if is_latent { rope.dimensions } else { kv_heads * head_size };
        let loud = columns.zip(&mut values).filter(|(column, _)| keys.contains(column));
        loud.for_each(|(_, value)| *value *= loudness(position));
    }
    values
}

/// Steps of one text of `depth` tokens, whose pages are in reverse order. In the first three, the page that it has
/// yet to reach holds another sequence, which has the same text and goes a token at a time.
fn batches(depth: usize, most_rows: usize, keeping: Keeping) -> Vec<Batch> {
    let in_pages = |positions, pages: Vec<u32>| {
        let mut sequence = Sequence::in_first_pages(positions, [keeping]);
        sequence.pages.tables[0].pages = pages;
        sequence
    };
    let (mut batches, mut position, mut steps) = (Vec::new(), 0, STEPS.into_iter());
    while position < depth {
        let (tokens, step) = (steps.next().unwrap_or(63).min(most_rows).min(depth - position), batches.len());
        let mut batch =
            Batch::of(in_pages(position..position + tokens, (0..depth.div_ceil(PAGE) as u32).rev().collect()));
        if step < 3 && depth > PAGE && most_rows > STEPS[1] {
            batch.sequences.insert(0, in_pages(step..step + 1, vec![0]));
        }
        batches.push(batch);
        position += tokens;
    }
    batches
}

/// An encoder's steps: one text of `longest` tokens, and then as many of a few short ones as that would hold.
fn texts(longest: usize) -> Vec<Batch> {
    let short = [1, 3, 14, 1, 70].into_iter().scan(0, |rows, len| {
        *rows += len;
        (*rows <= longest).then_some(len)
    });
    let step = |lens: Vec<usize>| {
        let sequences = lens.into_iter().map(|len| Sequence::in_first_pages(0..len, [])).collect();
        let mut batch = Batch { sequences, arithmetic: Arithmetic::Matmul, uncut: None };
        batch.deal_scratch_pages();
        batch
    };
    vec![step(vec![longest]), step(short.collect())]
}

/// The queries, keys, values or gates in an op's input.
struct Heads<'a> {
    op: &'a Attend,
    /// Where each head's first `head_size` dimensions are, and where the rest are if it is latent.
    place: Place,
    rotating: Option<Place>,
    count: usize,
    norm: Option<ExactNorm>,
    /// RoPE's sine and cosine, `[position][pair]`. Empty for heads that do not rotate.
    turns: Vec<Vec<(f64, f64)>>,
}

impl<'a> Heads<'a> {
    fn plain(op: &'a Attend, place: Place, count: usize) -> Self {
        Self { op, place, rotating: None, count, norm: None, turns: Vec::new() }
    }

    fn rotated(self, file: &Gguf, depth: usize, norm: &Option<Norm>) -> Result<Self> {
        let norm = norm.as_ref().map(|norm| ExactNorm::read(file, norm)).transpose()?;
        let frequencies = self.op.attention.rope.frequencies(file, false)?;
        let (sight, pairs) = (sight(self.op, Mutual::Nowhere), self.op.attention.rope.dimensions / 2);
        let angle = |position, pair| -> f64 {
            let on_axes = frequencies[pair..].iter().step_by(pairs).zip(sight.spot(position).on_axes());
            on_axes.map(|(frequency, at)| at as f64 * frequency).sum()
        };
        let turns = |position| (0..pairs).map(|pair| angle(position, pair).sin_cos()).collect();
        Ok(Self { norm, turns: (0..depth).map(turns).collect(), ..self })
    }

    fn get(&self, position: usize, index: usize) -> Vec<f64> {
        let Attention { head_size, ref rope, .. } = self.op.attention;
        let read = |place: Place, size: usize| {
            widen(&input_columns(
                self.op,
                place,
                position,
                place.column + index * size..place.column + (index + 1) * size,
            ))
        };
        let mut head = read(self.place, head_size);
        if let Some(norm) = &self.norm {
            norm.apply(&mut head);
        }
        head.extend(self.rotating.into_iter().flat_map(|place| read(place, rope.dimensions)));
        let first = self.rotating.map_or(0, |_| head_size);
        for (pair, (sin, cos)) in self.turns.get(position).into_iter().flatten().enumerate() {
            let (a, b) = match rope.layout {
                RopeLayout::Adjacent => (first + 2 * pair, first + 2 * pair + 1),
                RopeLayout::HalfSplit => (pair, pair + rope.dimensions / 2),
            };
            let [x, y] = [head[a], head[b]].map(|value| value * f64::from(rope.magnitude));
            (head[a], head[b]) = (x * cos - y * sin, x * sin + y * cos);
        }
        head
    }

    /// The root mean square of their lengths, over the first `depth` positions.
    fn size(&self, depth: usize) -> f64 {
        let all = (0..depth).flat_map(|position| (0..self.count).map(move |index| self.get(position, index)));
        (all.map(|head| dot(&head, &head)).sum::<f64>() / (depth * self.count) as f64).sqrt()
    }
}

struct Exact<'a> {
    attention: &'a Attention,
    queries: Heads<'a>,
    keys: Heads<'a>,
    values: Heads<'a>,
    gates: Option<Heads<'a>>,
    sinks: Option<Vec<f64>>,
    /// The sum of the squares of the scores so far, and their count.
    scores: (f64, f64),
}

impl<'a> Exact<'a> {
    /// Prepares the exact results for the first `depth` positions.
    fn new(file: &Gguf, depth: usize, op: &'a Attend, owner: &'a Attend) -> Result<Self> {
        let (attention, Attention { kv_heads, key_norm, value_norm, .. }) = (&op.attention, &owner.attention);
        let KeySource::Columns { key, value } = owner.keys else { unreachable!("an owner has keys") };
        let [key, value] = [key, value].map(|column| Place { column, ..owner.key_buffer() });
        let rotating = op.latent.map(|latent| latent.rotating);
        let queries = Heads { rotating, ..Heads::plain(op, op.query, attention.heads) };
        let keys = match attention.is_latent {
            true => Heads { rotating: Some(key), ..Heads::plain(owner, value, 1) },
            false => Heads::plain(owner, key, *kv_heads),
        };
        let keys = keys.rotated(file, depth, key_norm)?;
        let value_norm = value_norm.map(|epsilon| ExactNorm { gains: Vec::new(), epsilon });
        let value_norm = if attention.is_latent { keys.norm.clone() } else { value_norm };
        Ok(Self {
            attention,
            queries: queries.rotated(file, depth, &attention.query_norm)?,
            keys,
            values: Heads { norm: value_norm, ..Heads::plain(owner, value, *kv_heads) },
            gates: op.gate.map(|column| Heads::plain(op, Place { column, ..op.query }, attention.heads)),
            sinks: attention.sinks.as_ref().map(|sinks| read(file, sinks)).transpose()?,
            scores: (0.0, 0.0),
        })
    }

    /// The exact outputs at `positions`, of which the greatest ends the text so far, as `[position][head × dimension]`.
    fn outputs(&mut self, positions: &[usize], is_mutual: bool) -> Vec<Vec<f64>> {
        let Attention { heads, kv_heads, window, is_bidirectional, .. } = *self.attention;
        let (group, end) = (heads / kv_heads, positions.iter().max().map_or(0, |last| last + 1));
        let mut outputs = vec![Vec::new(); positions.len()];
        for shared in 0..kv_heads {
            let cache: Vec<_> = (0..end).map(|at| [self.keys.get(at, shared), self.values.get(at, shared)]).collect();
            for (&position, output) in positions.iter().zip(&mut outputs) {
                let reach = window.unwrap_or(end);
                let last = if is_bidirectional {
                    end.min(position + reach) - 1
                } else if is_mutual {
                    end - 1
                } else {
                    position
                };
                let seen = &cache[(position + 1).saturating_sub(reach)..=last];
                output.extend((shared * group..).take(group).flat_map(|head| self.attend(position, head, seen)));
            }
        }
        outputs
    }

    /// One head's result, over the keys and values that it has `seen`.
    fn attend(&mut self, position: usize, head: usize, seen: &[[Vec<f64>; 2]]) -> Vec<f64> {
        let (query, Attention { score_cap, rope, .. }) = (self.queries.get(position, head), self.attention);
        let scale = f64::from(self.attention.scale * rope.query_factor(position));
        let mut scores: Vec<_> = seen.iter().map(|[key, _]| dot(&query, key) * scale).collect();
        self.scores = (self.scores.0 + dot(&scores, &scores), self.scores.1 + scores.len() as f64);
        if let Some(cap) = score_cap.map(f64::from) {
            scores.iter_mut().for_each(|score| *score = cap * (*score / cap).tanh());
        }
        scores.extend(self.sinks.as_ref().map(|sinks| sinks[head]));
        let peak = scores.iter().copied().fold(f64::MIN, f64::max);
        let total: f64 = scores.iter().map(|score| (score - peak).exp()).sum();
        let mut mixed = vec![0.0; self.attention.head_size];
        for ([_, value], score) in seen.iter().zip(scores) {
            let weight = (score - peak).exp() / total;
            mixed.iter_mut().zip(value).for_each(|(sum, value)| *sum += weight * value);
        }
        if let Some(gates) = &self.gates {
            mixed.iter_mut().zip(gates.get(position, head)).for_each(|(value, gate)| *value *= sigmoid(gate));
        }
        mixed
    }

    /// The root mean square of the scores, or what it would be if the dimensions were all of one size.
    fn score_size(&self, depth: usize) -> f64 {
        let spread = f64::from(self.attention.scale) / (self.attention.key_size() as f64).sqrt();
        (self.scores.0 / self.scores.1).sqrt().max(self.queries.size(depth) * self.keys.size(depth) * spread)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::families;
    use crate::gpu::lower::fuse::fuse;
    use crate::gpu::lower::fused::FusedOp;
    use crate::synthetic::Shape;

    /// All of these heads at every position would be 13 GB.
    #[test]
    fn the_reference_for_the_most_heads_is_made_as_it_is_needed() {
        let narrow = Shape { width: 32, head_size: 32, rope_dimensions: 32, ..Shape::small("llama") };
        let file = Shape { heads: 65_535, kv_heads: 65_535, ..narrow }.build().unwrap();
        let fused = fuse(&families::build(file.header()).unwrap(), 1).unwrap();
        let FusedOp::Attend(op @ Attend { keys: KeySource::Columns { value, .. }, .. }) = &fused[1] else {
            panic!("attention follows its projection")
        };
        let mut exact = Exact::new(&file, STEPS.iter().sum(), op, op).unwrap();
        // The first token sees only itself, so its results are its values.
        assert!(exact.outputs(&[0], false) == [widen(&noise_from(SEED, *value, 65_535 * 32))]);
    }
}
