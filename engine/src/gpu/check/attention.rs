//! RoPE, the cache and attention.

use super::{KernelCheck, Trial, noise, relative_error, trespass};
use crate::Result;
use crate::gpu::cache::Cache;
use crate::gpu::fuse::Attend;
use crate::gpu::inputs::{Feed, Inputs};
use crate::program::{Attention, CacheType, RopeLayout, Sequence};

/// The tokens in each step: several and one, first near the start, then deep enough for one to be split.
const STEPS: [usize; 11] = [1, 3, 1, 63, 59, 1, 61, 63, 20, 1, 1];

pub(super) fn check(trial: &mut Trial<'_>, cache: &mut Cache, job: &Attend) -> Result<KernelCheck> {
    let (attention, capacity) = (&job.attention, trial.executor.capacity);
    let width = attention.heads * attention.head_size;
    let row = width + 2 * attention.kv_heads * attention.head_size;
    let depth = STEPS.iter().sum::<usize>().min(capacity.context);
    let projected = noise(4, depth * row);
    let exact = Exact::new(attention, &attention.rope.frequencies(trial.file)?, projected.chunks(row));

    let (from, to) = (trial.scratch(job.input), trial.scratch(job.output));
    let (mut position, mut error) = (0, 0.0_f64);
    let mut steps = STEPS.into_iter();
    while position < depth {
        let tokens = steps.next().unwrap_or(63).min(capacity.batch).min(depth - position);
        let sequences = &[Sequence { cache, position, tokens }];
        let before = noise(5, (tokens + 1) * width);
        let buffers = [(&from, &projected[position * row..][..tokens * row]), (&to, &before[..])];
        let after = trial.run(&Inputs::new(Feed::Kept, sequences, &[]), sequences, &buffers, (&to, before.len()))?;
        error = error.max(trespass(&before, &after, tokens * width));
        for token in (0..tokens).rev().step_by(13) {
            let got = after[token * width..][..width].iter().map(|&got| f64::from(got));
            error = error.max(relative_error(got.zip(exact.output(position + token)), 1e-9));
        }
        position += tokens;
    }
    let tolerance = if capacity.cache_type == CacheType::Q8_0 { 2e-2 } else { 2e-3 };
    Ok(KernelCheck { kernel: "attention".into(), error, tolerance })
}

struct Exact<'a> {
    attention: &'a Attention,
    /// Each token's queries, keys and values, a head at a time, with the first two rotated.
    tokens: Vec<Vec<Vec<f64>>>,
}

impl<'a> Exact<'a> {
    fn new<'b>(attention: &'a Attention, frequencies: &[f64], rows: impl Iterator<Item = &'b [f32]>) -> Self {
        let token = |(position, row): (usize, &[f32])| {
            let mut heads: Vec<Vec<f64>> =
                row.chunks(attention.head_size).map(|head| head.iter().map(|&x| x.into()).collect()).collect();
            for (pair, frequency) in frequencies.iter().enumerate() {
                let (sin, cos) = (position as f64 * frequency).sin_cos();
                let (a, b) = match attention.rope.layout {
                    RopeLayout::Adjacent => (2 * pair, 2 * pair + 1),
                    RopeLayout::HalfSplit => (pair, pair + frequencies.len()),
                };
                for head in &mut heads[..attention.heads + attention.kv_heads] {
                    (head[a], head[b]) = (head[a] * cos - head[b] * sin, head[a] * sin + head[b] * cos);
                }
            }
            heads
        };
        Self { attention, tokens: rows.enumerate().map(token).collect() }
    }

    fn output(&self, position: usize) -> Vec<f64> {
        let Attention { heads, kv_heads, head_size, scale, .. } = *self.attention;
        let head = |head: usize| {
            let (query, shared) = (&self.tokens[position][head], head / (heads / kv_heads));
            let (mut mixed, mut total) = (vec![0.0; head_size], 0.0);
            for earlier in &self.tokens[..=position] {
                let score: f64 = query.iter().zip(&earlier[heads + shared]).map(|(q, k)| q * k).sum();
                let mass = (score * f64::from(scale)).exp();
                mixed.iter_mut().zip(&earlier[heads + kv_heads + shared]).for_each(|(sum, value)| *sum += mass * value);
                total += mass;
            }
            mixed.into_iter().map(move |sum| sum / total)
        };
        (0..heads).flat_map(head).collect()
    }
}
