//! A mixture of experts. Each expert that a step uses runs once, on all of its tokens.
//!
//! Experts run side by side, and a thread with none left takes strips of another's matrices, so one token's few experts
//! keep every thread busy. They go in *waves* of as many as the workspace has rows for. A token's results are added in
//! the order of the experts, so where the waves break changes nothing.

mod routing;
#[cfg(test)]
mod tests;

use std::ops::Range;

use rayon::prelude::*;

use self::routing::{Routes, choose};
use super::elementwise::{PARALLEL_GRAIN, gate_in_place};
use super::linear::LoadedLinear;
use super::matmul::{InputChunk, matmul_rows, quantize, quantized_bytes, takes_quantized_input};
use super::simd::{Backend, LANES, dispatch};
use crate::Result;
use crate::program::{Activation, Experts, Router, WeightReader};

pub struct LoadedExperts {
    sizes: Sizes,
    pub gate: LoadedLinear,
    pub up: LoadedLinear,
    pub down: LoadedLinear,
    activation: Activation,
    router: Router,
    pub choice_bias: Option<Vec<f32>>,
    pub scales: Option<Vec<f32>>,
}

#[derive(Debug, Clone, Copy)]
pub struct Sizes {
    count: usize,
    used: usize,
    width: usize,
    hidden: usize,
}

impl Sizes {
    pub fn of(experts: &Experts) -> Self {
        Self { count: experts.count, used: experts.used, width: experts.gate.matrix.columns, hidden: experts.hidden() }
    }

    /// The workspace of one wave, which has room for an expert that every token chose, and for all of one token's
    /// experts.
    pub fn workspace_bytes(self, batch: usize) -> u64 {
        let wave = (batch.max(self.used) as u64).saturating_mul(self.row_len() as u64);
        let routes = Routes::words(batch as u64, self.count, self.used).saturating_add(LANES as u64);
        wave.saturating_add(routes).saturating_mul(size_of::<f32>() as u64)
    }

    /// The floats that one token takes at one expert: its input and later its result, its gate, its up, and a matmul's
    /// input in 8 bits.
    fn row_len(self) -> usize {
        self.width + 2 * self.hidden + quantized_bytes(self.width.max(self.hidden)) / size_of::<f32>()
    }
}

impl LoadedExperts {
    pub fn load(experts: &Experts, reader: &WeightReader<'_>) -> Result<Self> {
        Ok(Self {
            sizes: Sizes::of(experts),
            gate: LoadedLinear::load(&experts.gate, reader)?,
            up: LoadedLinear::load(&experts.up, reader)?,
            down: LoadedLinear::load(&experts.down, reader)?,
            activation: experts.activation,
            router: experts.router,
            choice_bias: experts.choice_bias.as_ref().map(|bias| bias.read(reader.file)).transpose()?,
            scales: experts.scales.as_ref().map(|scales| scales.read(reader.file)).transpose()?,
        })
    }

    /// `input` and `output` are `[tokens, width]`, and `scores` is `[tokens, count]`.
    pub fn run(&self, backend: Backend, input: &[f32], scores: &[f32], workspace: &mut [f32], output: &mut [f32]) {
        let Sizes { count, used, width, .. } = self.sizes;
        let words = Routes::words((input.len() / width) as u64, count, used) as usize;
        let (routes, wave) = workspace.split_at_mut(words.next_multiple_of(LANES));
        let choose = |scores: &_, choices: &mut _| choose(self.router, self.choice_bias.as_deref(), scores, choices);
        let routes = Routes::new(scores, count, used, choose, bytemuck::cast_slice_mut(routes));
        let step = Step { experts: self, backend, input, routes };

        let (room, mut first) = (wave.len() / self.sizes.row_len(), 0);
        while first < count {
            let end = (first + 1..count).find(|&next| step.routes.load_of(first..next + 1) > room).unwrap_or(count);
            step.run_experts(first..end, wave);
            step.add_results(first..end, wave, output);
            first = end;
        }
    }
}

struct Step<'a> {
    experts: &'a LoadedExperts,
    backend: Backend,
    input: &'a [f32],
    routes: Routes<'a>,
}

impl Step<'_> {
    /// The floats that these experts take of a wave's memory.
    fn memory_of(&self, experts: Range<usize>) -> usize {
        self.routes.load_of(experts) * self.experts.sizes.row_len()
    }

    /// Each expert leaves its `[tokens, width]` of results at the start of its part of `memory`.
    fn run_experts(&self, experts: Range<usize>, memory: &mut [f32]) {
        let load = self.routes.load_of(experts.clone());
        let busy = |&expert: &usize| !self.routes.tokens_of(expert).is_empty();
        let (Some(first), Some(last)) = (experts.clone().find(busy), experts.clone().rfind(busy)) else { return };
        if first == last {
            return self.run_expert(first, &mut memory[..self.memory_of(experts)]);
        }
        let middle = (first + 1..last).find(|&end| 2 * self.routes.load_of(first..end) >= load).unwrap_or(last);
        let (left, right) = memory.split_at_mut(self.memory_of(first..middle));
        rayon::join(|| self.run_experts(first..middle, left), || self.run_experts(middle..last + 1, right));
    }

    fn run_expert(&self, expert: usize, memory: &mut [f32]) {
        let LoadedExperts { sizes: Sizes { width, hidden, .. }, ref gate, ref up, ref down, activation, .. } =
            *self.experts;
        let (backend, tokens) = (self.backend, self.routes.tokens_of(expert));
        let (rows, memory) = memory.split_at_mut(tokens.len() * width);
        let (gates, memory) = memory.split_at_mut(tokens.len() * hidden);
        let (ups, quantized) = memory.split_at_mut(tokens.len() * hidden);
        let quantized: &mut [InputChunk] = bytemuck::cast_slice_mut(quantized);
        let multiply = |linear: &LoadedLinear, input: &[f32], quantized: &[InputChunk], output: &mut [f32]| {
            let each = output.len() / tokens.len();
            let own = expert * each..(expert + 1) * each;
            matmul_rows(backend, &linear.matrix, own, linear.bias.as_deref(), input, quantized, output);
        };

        for (row, &token) in rows.chunks_exact_mut(width).zip(tokens) {
            row.copy_from_slice(&self.input[token as usize * width..][..width]);
        }
        if takes_quantized_input(gate.matrix.format) || takes_quantized_input(up.matrix.format) {
            quantize(backend, rows, width, quantized);
        }
        rayon::join(|| multiply(gate, rows, quantized, gates), || multiply(up, rows, quantized, ups));
        let shares = ups.par_chunks_mut(PARALLEL_GRAIN).zip(gates.par_chunks(PARALLEL_GRAIN));
        shares.for_each(|(ups, gates)| gate_in_place(backend, activation, gates, ups));
        if takes_quantized_input(down.matrix.format) {
            quantize(backend, ups, hidden, quantized);
        }
        multiply(down, ups, quantized, rows);
    }

    /// Adds what [`Self::run_experts`] left in `memory` to each token's output. The first wave clears it first.
    fn add_results(&self, wave: Range<usize>, memory: &[f32], output: &mut [f32]) {
        let Sizes { used, width, .. } = self.experts.sizes;
        let tokens = output.par_chunks_mut(width).zip(self.routes.choices.par_chunks(used));
        tokens.with_min_len(PARALLEL_GRAIN.div_ceil(width)).for_each(|(output, choices)| {
            if wave.start == 0 {
                output.fill(0.0);
            }
            for choice in choices.iter().filter(|choice| wave.contains(&(choice.expert as usize))) {
                let expert = choice.expert as usize;
                let results = &memory[self.memory_of(wave.start..expert) + choice.rank as usize * width..][..width];
                let weight = choice.weight * self.experts.scales.as_ref().map_or(1.0, |scales| scales[expert]);
                dispatch!(self.backend, |_simd| {
                    for (output, result) in output.iter_mut().zip(results) {
                        *output += result * weight;
                    }
                });
            }
        });
    }
}
