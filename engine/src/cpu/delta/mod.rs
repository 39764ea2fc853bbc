//! Gated DeltaNet, a token after another, with each value head on one thread.
//!
//! A page has each head's `S`, then the convolution's inputs as `[TAPS - 1 + MAX_GUESS, channels]`, and then alpha and
//! beta as `[MAX_GUESS, value_heads, 2]`. The inputs are those before the state, and then those that a guess has kept.
//! A column of `S` never meets another, so `S` is cut into bands of 32 columns, which fit the first-level cache:
//! `[size / 32, size, 32]`.

#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::ops::Range;

use onecopy_loader::gguf::Gguf;
use rayon::prelude::*;

use super::elementwise::{LoadedNorm, PARALLEL_GRAIN, gate_in_place, multiply, sum_of_squares, times_sigmoid};
use super::simd::{Backend, Floats, LANES, Simd, dispatch};
use super::strips::{Strip, for_each_strip_beside};
use crate::Result;
use crate::program::{Activation, DeltaNet, MAX_GUESS, Recurrence, TAPS, Vector};

const BAND: usize = 2 * LANES;
/// The tokens that a band takes in before the next band's turn.
const PASS_TOKENS: usize = 4;

pub struct LoadedNet {
    key_heads: usize,
    value_heads: usize,
    size: usize,
    tiled: bool,
    page_len: usize,
    /// `[TAPS, channels]`
    taps: Vec<f32>,
    decay: Vec<f32>,
    alpha_bias: Vec<f32>,
    norm: LoadedNorm,
}

/// One sequence's consecutive tokens at one DeltaNet op.
#[derive(Clone, Copy)]
pub struct Tokens<'a> {
    pub pages: Recurrence,
    /// `[tokens, channels]`
    pub mixed: &'a [f32],
    /// `[tokens, value_heads, size]`
    pub gate: &'a [f32],
    /// `[tokens, value_heads]`, as is `beta`.
    pub alpha: &'a [f32],
    pub beta: &'a [f32],
}

/// How much of its state a head keeps at a token, and how much of its error it corrects.
#[derive(Clone, Copy, Default)]
struct Rates {
    kept: f32,
    corrected: f32,
}

/// What every head reads of a step. Tokens are counted from the first that is folded in.
#[derive(Clone, Copy)]
struct Inputs<'a> {
    /// `[tokens, channels]`
    convolved: &'a [f32],
    /// Alpha and beta, as `[tokens, value_heads]`.
    rates: &'a [[f32; 2]],
}

impl LoadedNet {
    pub fn load(net: &DeltaNet, file: &Gguf) -> Result<Self> {
        let DeltaNet { key_heads, value_heads, size, tiled, .. } = *net;
        let by_channel = net.taps.read(file)?;
        let taps = (0..TAPS).flat_map(|tap| by_channel.iter().skip(tap).step_by(TAPS).copied()).collect();
        let (decay, alpha_bias) = (net.decay.read(file)?, net.alpha_bias.read(file)?);
        let norm = LoadedNorm::load(&net.norm, file)?;
        Ok(Self { key_heads, value_heads, size, tiled, page_len: net.page_len(), taps, decay, alpha_bias, norm })
    }

    /// Each vector of `net`, which it was loaded from, with its values in the file's order.
    pub fn vectors<'a>(&'a self, net: &'a DeltaNet) -> Vec<(&'a Vector, Cow<'a, [f32]>)> {
        let taps = (0..self.taps.len()).map(|at| self.taps[at % TAPS * self.channels() + at / TAPS]);
        vec![
            (&net.taps, taps.collect()),
            (&net.decay, self.decay[..].into()),
            (&net.alpha_bias, self.alpha_bias[..].into()),
            (&net.norm.gain, self.norm.gain[..].into()),
        ]
    }

    /// `workspace` holds `mixed` and a guess more, and `output` has the gate's shape.
    pub fn run(
        &self,
        backend: Backend,
        tokens: Tokens<'_>,
        pool: &mut [f32],
        workspace: &mut [f32],
        output: &mut [f32],
    ) {
        let (Recurrence { source, unfolded, destination, is_guess }, value_heads) = (tokens.pages, self.value_heads);
        let (channels, area) = (self.channels(), self.size * self.size);
        let (before, [states, inputs_after, rates_after]) = match source {
            Some(source) => {
                let pages = pool.get_disjoint_mut([source, destination].map(|page| self.place(page)));
                let [before, after] =
                    pages.expect("a step reads one page and writes another").map(|page| self.parts(page));
                (Some(before.map(|part| &*part)), after)
            }
            None => (None, self.parts(&mut pool[self.place(destination)])),
        };
        let all = unfolded + tokens.mixed.len() / channels;
        // The state is written once it has taken in this many tokens, and the inputs of the others are kept.
        let settled = if is_guess { unfolded } else { all };

        // Row `row` of the page's inputs followed by this step's, unless it is from before position 0.
        let input = |row: usize| match row.checked_sub(TAPS - 1 + unfolded) {
            Some(token) => Some(&tokens.mixed[token * channels..][..channels]),
            None => before.map(|[_, inputs, _]| &inputs[row * channels..][..channels]),
        };
        let convolved = &mut workspace[..all * channels];
        let rows = convolved.par_chunks_mut(channels).enumerate().with_min_len(PARALLEL_GRAIN.div_ceil(channels));
        rows.for_each(|(token, row)| {
            let inputs = std::array::from_fn(|tap| input(token + tap));
            dispatch!(backend, |simd| self.convolve(simd, inputs, row))
        });
        for (row, kept) in (settled..all + TAPS - 1).zip(inputs_after.chunks_exact_mut(channels)) {
            copy_or_clear(input(row), kept);
        }
        let earlier = before.map_or(&[][..], |[_, _, rates]| &rates.as_chunks().0[..unfolded * value_heads]);
        let own = tokens.alpha.iter().zip(tokens.beta).map(|(&alpha, &beta)| [alpha, beta]);
        let rates: Vec<_> = earlier.iter().copied().chain(own).collect();
        let kept = rates[settled * value_heads..].as_flattened();
        rates_after[..kept.len()].copy_from_slice(kept);

        let (inputs, width) = (Inputs { convolved, rates: &rates }, value_heads * self.size);
        for_each_strip_beside(output, width, self.size, states, |mut strip, state| {
            let head = strip.columns().start / self.size;
            copy_or_clear(before.map(|[states, ..]| &states[head * area..][..area]), state);
            let run = |tokens: Range<usize>, state: &mut [f32], strip: Option<&mut Strip<'_>>| {
                dispatch!(backend, |simd| self.run_head(simd, head, tokens, inputs, state, strip));
            };
            run(0..unfolded, state, None);
            let mut copy = is_guess.then(|| state.to_vec());
            run(unfolded..all, copy.as_deref_mut().unwrap_or(state), Some(&mut strip));
            for (token, gate) in tokens.gate.chunks_exact(width).enumerate() {
                gate_in_place(backend, Activation::Silu, &gate[strip.columns()], strip.row(token));
            }
        });
    }

    fn place(&self, page: u32) -> Range<usize> {
        page as usize * self.page_len..(page as usize + 1) * self.page_len
    }

    /// A page's states, inputs and rates.
    fn parts<'p>(&self, page: &'p mut [f32]) -> [&'p mut [f32]; 3] {
        let (states, rest) = page.split_at_mut(self.value_heads * self.size * self.size);
        let (inputs, rates) = rest.split_at_mut((TAPS - 1 + MAX_GUESS) * self.channels());
        [states, inputs, rates]
    }

    fn channels(&self) -> usize {
        self.taps.len() / TAPS
    }

    /// One token's queries, keys and values, from each tap's input. A query is divided by √size too.
    #[inline(always)]
    fn convolve<S: Simd>(&self, simd: S, inputs: [Option<&[f32]>; TAPS], row: &mut [f32]) {
        let channels = row.len();
        for at in (0..channels).step_by(LANES) {
            let mut sum = Floats::splat(simd, 0.0);
            for (tap, input) in inputs.into_iter().enumerate() {
                let input = match input {
                    Some(input) => Floats::load(simd, &input[at..]),
                    None => Floats::splat(simd, 0.0),
                };
                sum = input.mul_add(Floats::load(simd, &self.taps[tap * channels + at..]), sum);
            }
            times_sigmoid(sum, sum).store(&mut row[at..]);
        }
        for (index, head) in row.chunks_exact_mut(self.size).take(2 * self.key_heads).enumerate() {
            let size = if index < self.key_heads { self.size as f64 } else { 1.0 };
            let length = ((sum_of_squares(head) + f64::from(self.norm.epsilon)) * size).sqrt();
            multiply(head, length.recip() as f32);
        }
    }

    /// Takes `tokens` into one head's `state`, and leaves each one's normed result in `strip`, if there is one.
    #[inline(always)]
    fn run_head<S: Simd>(
        &self,
        simd: S,
        head: usize,
        tokens: Range<usize>,
        inputs: Inputs<'_>,
        state: &mut [f32],
        mut strip: Option<&mut Strip<'_>>,
    ) {
        let (&Self { key_heads, value_heads, size, .. }, channels) = (self, self.channels());
        let key_head = if self.tiled { head % key_heads } else { head / (value_heads / key_heads) };
        let [query, key, value] = [key_head, key_heads + key_head, 2 * key_heads + head].map(|index| index * size);
        let mut unwanted = [0.0; BAND];
        for first in tokens.clone().step_by(PASS_TOKENS) {
            let (pass, mut rates) = (first..tokens.end.min(first + PASS_TOKENS), [Rates::default(); PASS_TOKENS]);
            for (rates, token) in rates.iter_mut().zip(pass.clone()) {
                *rates = self.rates(head, inputs.rates[token * value_heads + head]);
            }
            for (column, band) in (0..size).step_by(BAND).zip(state.chunks_exact_mut(size * BAND)) {
                for (&rates, token) in rates.iter().zip(pass.clone()) {
                    let row = &inputs.convolved[token * channels..][..channels];
                    let parts = [&row[query..][..size], &row[key..][..size], &row[value + column..][..BAND]];
                    let results = match &mut strip {
                        Some(strip) => &mut strip.row(token - tokens.start)[column..],
                        None => &mut unwanted,
                    };
                    update(simd, band, parts, rates, results);
                }
            }
            if let Some(strip) = &mut strip {
                pass.for_each(|token| self.norm.apply(strip.row(token - tokens.start)));
            }
        }
    }

    fn rates(&self, head: usize, [alpha, beta]: [f32; 2]) -> Rates {
        /// Keeping less than this would only fill the state with subnormal numbers, which are slow.
        const LEAST_KEPT: f32 = 1e-20;
        let x = alpha + self.alpha_bias[head];
        let softplus = x.max(0.0) + (-x.abs()).exp().ln_1p();
        let kept = (self.decay[head] * softplus).exp();
        // Both rates are bounded, and would hide an infinity.
        let nan_unless_finite = x * 0.0 + beta * 0.0 + self.decay[head] * 0.0;
        let corrected = (1.0 + (-beta).exp()).recip() + nan_unless_finite;
        Rates { kept: if kept < LEAST_KEPT { 0.0 } else { kept }, corrected }
    }
}

fn copy_or_clear(from: Option<&[f32]>, into: &mut [f32]) {
    match from {
        Some(from) => into.copy_from_slice(from),
        None => into.fill(0.0),
    }
}

/// Takes one token into a band of `S`, and writes those 32 of its results.
///
/// Even and odd lines are summed apart, so that a sum need not wait for the line before.
#[inline(always)]
fn update<S: Simd>(simd: S, band: &mut [f32], [query, key, value]: [&[f32]; 3], rates: Rates, results: &mut [f32]) {
    let pairs = band.as_chunks_mut::<BAND>().0.as_chunks_mut::<2>().0;
    let (queries, keys) = (query.as_chunks::<2>().0, key.as_chunks::<2>().0);
    let zero = Floats::splat(simd, 0.0);

    let mut recalled = [[zero; 2]; 2];
    for (lines, keys) in pairs.iter().zip(keys) {
        for line in 0..2 {
            for side in 0..2 {
                let held = Floats::load(simd, &lines[line][side * LANES..]);
                recalled[line][side] = held.mul_add(Floats::splat(simd, keys[line]), recalled[line][side]);
            }
        }
    }
    let mut corrections = [zero; 2];
    for (side, correction) in corrections.iter_mut().enumerate() {
        let recalled = (recalled[0][side] + recalled[1][side]) * rates.kept;
        *correction = (Floats::load(simd, &value[side * LANES..]) - recalled) * rates.corrected;
    }

    let mut sums = [[zero; 2]; 2];
    for ((lines, keys), queries) in pairs.iter_mut().zip(keys).zip(queries) {
        for line in 0..2 {
            for side in 0..2 {
                let held = &mut lines[line][side * LANES..];
                let new =
                    corrections[side].mul_add(Floats::splat(simd, keys[line]), Floats::load(simd, held) * rates.kept);
                new.store(held);
                sums[line][side] = new.mul_add(Floats::splat(simd, queries[line]), sums[line][side]);
            }
        }
    }
    (sums[0][0] + sums[1][0]).store(results);
    (sums[0][1] + sums[1][1]).store(&mut results[LANES..]);
}
