//! Norms of heads, RoPE, the cache and attention.

use onecopy_loader::gguf::Gguf;

use super::KernelCheck;
use super::trial::{ExactNorm, Trial, dot, noise, read, row_error, sigmoid, widen};
use crate::Result;
use crate::gpu::cache::Cache;
use crate::gpu::job::{Attend, KeySource};
use crate::program::{Attention, CacheType, Norm, RopeLayout, Sequence};

/// The tokens in each step: several and one, first near the start, then deep enough for one to be split.
const STEPS: [usize; 11] = [1, 3, 1, 63, 59, 1, 61, 63, 20, 1, 1];

/// `owner` is the job that fills the cache: this one, or else the prelude's.
pub(super) fn check(trial: &mut Trial<'_>, cache: &mut Cache, job: &Attend, owner: &Attend) -> Result<KernelCheck> {
    let capacity = trial.executor.capacity;
    let width = job.attention.heads * job.attention.head_size;
    let depth = STEPS.iter().sum::<usize>().min(capacity.context);
    let [own, owners] = [job, owner].map(|job| Rows { job, values: noise(4, depth * job.query.width) });
    let mut exact = Exact::new(trial.file, capacity.context, &own, &owners)?;

    let (mut position, mut error) = (0, 0.0_f64);
    let mut steps = STEPS.into_iter();
    while position < depth {
        let tokens = steps.next().unwrap_or(63).min(capacity.batch).min(depth - position);
        let sequences = &[Sequence { cache, position, tokens, bank: 0 }];
        if !trial.prelude.is_empty() {
            trial.run_prelude(sequences, owner.query.slot, owners.of(position, tokens))?;
        }
        let input = (job.query.slot, own.of(position, tokens));
        let (output, trespass) = trial.transform(sequences, input, (job.output, tokens * width))?;
        for token in (0..tokens).rev().step_by(13) {
            error =
                error.max(trespass).max(row_error(&output[token * width..][..width], exact.output(position + token)));
        }
        position += tokens;
    }
    // A key's rounding moves a score by a share of its size, which a model's gains can make large.
    let rounding = if capacity.cache_type == CacheType::Q8_0 { 2e-2 } else { 2e-3 };
    let tolerance = (rounding * exact.score_size()).clamp(rounding, 0.5);
    Ok(KernelCheck { kernel: "attention".into(), error, tolerance })
}

/// A job's input for every position.
struct Rows<'a> {
    job: &'a Attend,
    values: Vec<f32>,
}

/// `[position][head][dimension]`
type Heads = Vec<Vec<Vec<f64>>>;

impl Rows<'_> {
    fn of(&self, position: usize, tokens: usize) -> &[f32] {
        &self.values[position * self.job.query.width..][..tokens * self.job.query.width]
    }

    fn heads(&self, column: usize, count: usize, norm: Option<ExactNorm>) -> Heads {
        let size = self.job.attention.head_size;
        let rows = self.values.chunks(self.job.query.width);
        let mut heads: Heads = rows.map(|row| row[column..].chunks(size).take(count).map(widen).collect()).collect();
        norm.inspect(|norm| heads.iter_mut().flatten().for_each(|head| norm.apply(head)));
        heads
    }

    fn rotated(&self, file: &Gguf, context: usize, column: usize, count: usize, norm: &Option<Norm>) -> Result<Heads> {
        let mut all = self.heads(column, count, norm.as_ref().map(|norm| ExactNorm::read(file, norm)).transpose()?);
        let rope = &self.job.attention.rope;
        let (frequencies, magnitude) = (rope.frequencies(file, context)?, f64::from(rope.magnitude));
        for (position, heads) in all.iter_mut().enumerate() {
            for (pair, frequency) in frequencies.iter().enumerate() {
                let (sin, cos) = (position as f64 * frequency).sin_cos();
                let (a, b) = match rope.layout {
                    RopeLayout::Adjacent => (2 * pair, 2 * pair + 1),
                    RopeLayout::HalfSplit => (pair, pair + frequencies.len()),
                };
                for head in heads.iter_mut() {
                    let [x, y] = [head[a], head[b]].map(|value| value * magnitude);
                    (head[a], head[b]) = (x * cos - y * sin, x * sin + y * cos);
                }
            }
        }
        Ok(all)
    }
}

struct Exact<'a> {
    attention: &'a Attention,
    queries: Heads,
    keys: Heads,
    values: Heads,
    gates: Option<Heads>,
    sinks: Option<Vec<f64>>,
    /// The sum of the squares of the scores so far, and their count.
    scores: (f64, f64),
}

impl<'a> Exact<'a> {
    fn new(file: &Gguf, context: usize, own: &Rows<'a>, owners: &Rows<'_>) -> Result<Self> {
        let (attention, owner) = (&own.job.attention, &owners.job.attention);
        let KeySource::Columns { key, value } = owners.job.keys else { unreachable!("an owner has keys") };
        let value_norm = owner.value_norm.map(|epsilon| ExactNorm { gains: Vec::new(), epsilon });
        Ok(Self {
            attention,
            queries: own.rotated(file, context, own.job.query.column, attention.heads, &attention.query_norm)?,
            keys: owners.rotated(file, context, key, owner.kv_heads, &owner.key_norm)?,
            values: owners.heads(value, owner.kv_heads, value_norm),
            gates: own.job.gate.map(|column| own.heads(column, attention.heads, None)),
            sinks: attention.sinks.as_ref().map(|sinks| read(file, sinks)).transpose()?,
            scores: (0.0, 0.0),
        })
    }

    fn output(&mut self, position: usize) -> Vec<f64> {
        let Attention { heads, kv_heads, head_size, scale, window, .. } = *self.attention;
        let seen = window.map_or(0, |window| (position + 1).saturating_sub(window))..=position;
        let mut output = vec![0.0; heads * head_size];
        for (head, mixed) in output.chunks_mut(head_size).enumerate() {
            let (query, shared) = (&self.queries[position][head], head / (heads / kv_heads));
            let mut scores: Vec<_> =
                seen.clone().map(|at| dot(query, &self.keys[at][shared]) * f64::from(scale)).collect();
            self.scores = (self.scores.0 + dot(&scores, &scores), self.scores.1 + scores.len() as f64);
            scores.extend(self.sinks.as_ref().map(|sinks| sinks[head]));
            let peak = scores.iter().copied().fold(f64::MIN, f64::max);
            let total: f64 = scores.iter().map(|score| (score - peak).exp()).sum();
            for (at, score) in seen.clone().zip(scores) {
                let weight = (score - peak).exp() / total;
                mixed.iter_mut().zip(&self.values[at][shared]).for_each(|(sum, value)| *sum += weight * value);
            }
            if let Some(gates) = &self.gates {
                mixed.iter_mut().zip(&gates[position][head]).for_each(|(value, &gate)| *value *= sigmoid(gate));
            }
        }
        output
    }

    /// The root mean square of the scores, or what it would be if the dimensions were all of one size.
    fn score_size(&self) -> f64 {
        let size = |heads: &Heads| {
            let all: Vec<_> = heads.iter().flatten().map(|head| dot(head, head)).collect();
            (all.iter().sum::<f64>() / all.len() as f64).sqrt()
        };
        let spread = f64::from(self.attention.scale) / (self.attention.head_size as f64).sqrt();
        (self.scores.0 / self.scores.1).sqrt().max(size(&self.queries) * size(&self.keys) * spread)
    }
}
