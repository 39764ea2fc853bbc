//! The ops that treat each token's row, or each element, apart.

use onecopy_loader::gguf::Gguf;
use rayon::prelude::*;

use super::simd::{Backend, Floats, LANES, Simd, dispatch};
use crate::Result;
use crate::program::{Activation, Norm};

/// The fewest elements worth handing to another thread.
pub const PARALLEL_GRAIN: usize = 16 << 10;

pub struct LoadedNorm {
    pub gain: Vec<f32>,
    pub epsilon: f32,
}

impl LoadedNorm {
    pub fn load(norm: &Norm, file: &Gguf) -> Result<Self> {
        Ok(Self { gain: norm.gain.read(file)?, epsilon: norm.epsilon })
    }

    #[inline(always)]
    pub fn apply(&self, row: &mut [f32]) {
        let scale = inverse_rms(row, self.epsilon);
        for (value, gain) in row.iter_mut().zip(&self.gain) {
            *value = *value * scale * gain;
        }
    }
}

/// The sum is taken in `f64`, since an overflow would turn a huge row into zeros.
#[inline(always)]
pub fn sum_of_squares(row: &[f32]) -> f64 {
    let (mut squares, (vectors, rest)) = ([0.0; LANES], row.as_chunks::<LANES>());
    for values in vectors {
        for (square, &value) in squares.iter_mut().zip(values) {
            *square += f64::from(value) * f64::from(value);
        }
    }
    squares.iter().sum::<f64>() + rest.iter().map(|&value| f64::from(value) * f64::from(value)).sum::<f64>()
}

#[inline(always)]
pub fn inverse_rms(row: &[f32], epsilon: f32) -> f32 {
    (sum_of_squares(row) / row.len() as f64 + f64::from(epsilon)).sqrt().recip() as f32
}

#[inline(always)]
pub fn multiply(values: &mut [f32], factor: f32) {
    for value in values {
        *value *= factor;
    }
}

pub fn rms_norm(backend: Backend, input: &[f32], norm: &LoadedNorm, output: &mut [f32]) {
    let width = norm.gain.len();
    let rows = output.par_chunks_mut(width).zip(input.par_chunks(width)).with_min_len(PARALLEL_GRAIN.div_ceil(width));
    rows.for_each(|(output, input)| {
        output.copy_from_slice(input);
        dispatch!(backend, |_simd| norm.apply(output))
    });
}

pub fn layer_norm(backend: Backend, input: &[f32], norm: &LoadedNorm, bias: &[f32], output: &mut [f32]) {
    let width = bias.len();
    let rows = output.par_chunks_mut(width).zip(input.par_chunks(width)).with_min_len(PARALLEL_GRAIN.div_ceil(width));
    rows.for_each(|(output, input)| {
        dispatch!(backend, |simd| {
            let mut sums = Floats::splat(simd, 0.0);
            for values in input.chunks(LANES) {
                sums = sums + load_some(simd, values);
            }
            let mean = sums.to_array().iter().sum::<f32>() / width as f32;
            for (output, input) in output.iter_mut().zip(input) {
                *output = input - mean;
            }
            norm.apply(output);
            for (output, bias) in output.iter_mut().zip(bias) {
                *output += bias;
            }
        })
    });
}

/// As `gelu` in `activations.wgsl`.
pub fn gelu(backend: Backend, input: &[f32], output: &mut [f32]) {
    const SERIES: [f32; 5] = [0.530_702_7, -0.726_576, 0.710_706_9, -0.142_248_37, 0.127_414_8];
    output.par_chunks_mut(PARALLEL_GRAIN).zip(input.par_chunks(PARALLEL_GRAIN)).for_each(|(output, input)| {
        dispatch!(backend, |simd| {
            for (output, input) in output.chunks_mut(LANES).zip(input.chunks(LANES)) {
                let (x, zero) = (load_some(simd, input), Floats::splat(simd, 0.0));
                let size = x.max(zero - x);
                let t = Floats::splat(simd, 1.0) / (size * 0.231_641_9 + 1.0);
                let mut series = zero;
                for coefficient in SERIES {
                    series = series.mul_add(t, Floats::splat(simd, coefficient));
                }
                store_some(zero.max(x) - size * t * series * (x * x * -0.5).exp(), output);
            }
        })
    });
}

pub fn tanh_gelu(backend: Backend, input: &[f32], output: &mut [f32]) {
    output.par_chunks_mut(PARALLEL_GRAIN).zip(input.par_chunks(PARALLEL_GRAIN)).for_each(|(output, input)| {
        output.fill(1.0);
        gate_in_place(backend, Activation::Gelu, input, output);
    });
}

/// `gate` has as many numbers as `up`, or one for each of its rows.
pub fn gated_activation(backend: Backend, activation: Activation, gate: &[f32], up: &[f32], output: &mut [f32]) {
    if gate.len() == up.len() {
        let shares =
            (output.par_chunks_mut(PARALLEL_GRAIN), gate.par_chunks(PARALLEL_GRAIN), up.par_chunks(PARALLEL_GRAIN))
                .into_par_iter();
        return shares.for_each(|(output, gate, up)| {
            output.copy_from_slice(up);
            gate_in_place(backend, activation, gate, output);
        });
    }
    let width = up.len() / gate.len();
    let rows = (output.par_chunks_mut(width), gate, up.par_chunks(width)).into_par_iter();
    rows.with_min_len(PARALLEL_GRAIN.div_ceil(width)).for_each(|(output, &gate, up)| {
        dispatch!(backend, |simd| {
            for (output, up) in output.chunks_mut(LANES).zip(up.chunks(LANES)) {
                store_some(activate(simd, activation, Floats::splat(simd, gate), load_some(simd, up)), output);
            }
        })
    });
}

/// Replaces each up value with its gated activation, on this thread.
pub fn gate_in_place(backend: Backend, activation: Activation, gate: &[f32], up: &mut [f32]) {
    dispatch!(backend, |simd| {
        for (up, gate) in up.chunks_mut(LANES).zip(gate.chunks(LANES)) {
            store_some(activate(simd, activation, load_some(simd, gate), load_some(simd, up)), up);
        }
    })
}

#[inline(always)]
fn activate<S: Simd>(simd: S, activation: Activation, gate: Floats<S>, up: Floats<S>) -> Floats<S> {
    /// 2 √(2/π)
    const GELU: f32 = std::f32::consts::FRAC_2_SQRT_PI * std::f32::consts::SQRT_2;
    const LIMIT: f32 = 7.0;
    match activation {
        Activation::Silu => times_sigmoid(gate, gate) * up,
        Activation::Gelu => times_sigmoid(gate, gate * (gate * gate * (GELU * 0.044715) + GELU)) * up,
        Activation::Sigmoid => times_sigmoid(up, gate) + nan_unless_finite(gate),
        Activation::ClampedSilu => {
            let (highest, lowest) = (Floats::splat(simd, LIMIT), Floats::splat(simd, -LIMIT));
            let limited = highest.min(gate);
            times_sigmoid(limited, limited * 1.702) * (lowest.max(highest.min(up)) + 1.0)
                + (nan_unless_finite(gate) + nan_unless_finite(up))
        }
    }
}

/// `value σ(x)`. Where the exponential overflows, that is 0.
#[inline(always)]
pub fn times_sigmoid<S: Simd>(value: Floats<S>, x: Floats<S>) -> Floats<S> {
    value / ((x * -1.0).exp() + 1.0)
}

/// NaN where `x` is not finite, and otherwise 0. Adding it keeps a bounded function from hiding an infinity.
#[inline(always)]
fn nan_unless_finite<S: Simd>(x: Floats<S>) -> Floats<S> {
    x * 0.0
}

pub fn softcap(backend: Backend, input: &[f32], cap: f32, output: &mut [f32]) {
    output.par_chunks_mut(PARALLEL_GRAIN).zip(input.par_chunks(PARALLEL_GRAIN)).for_each(|(output, input)| {
        dispatch!(backend, |simd| {
            for (output, input) in output.chunks_mut(LANES).zip(input.chunks(LANES)) {
                store_some(capped(simd, load_some(simd, input), cap), output);
            }
        })
    });
}

/// `cap * tanh(x / cap)`, where `tanh y = 2 σ(2y) − 1`.
#[inline(always)]
pub fn capped<S: Simd>(simd: S, x: Floats<S>, cap: f32) -> Floats<S> {
    (times_sigmoid(Floats::splat(simd, 2.0), x * (2.0 / cap)) - 1.0) * cap + nan_unless_finite(x)
}

/// Loads up to 16 values, and fills the other lanes with zeros.
#[inline(always)]
fn load_some<S: Simd>(simd: S, values: &[f32]) -> Floats<S> {
    if values.len() >= LANES {
        return Floats::load(simd, values);
    }
    let mut padded = [0.0; LANES];
    padded[..values.len()].copy_from_slice(values);
    Floats::load(simd, &padded)
}

/// Stores as many lanes as `into` has room for.
#[inline(always)]
fn store_some<S: Simd>(values: Floats<S>, into: &mut [f32]) {
    match into {
        whole if whole.len() >= LANES => values.store(whole),
        part => part.copy_from_slice(&values.to_array()[..part.len()]),
    }
}

pub fn add(left: &[f32], right: &[f32], output: &mut [f32]) {
    (output.par_chunks_mut(PARALLEL_GRAIN), left.par_chunks(PARALLEL_GRAIN), right.par_chunks(PARALLEL_GRAIN))
        .into_par_iter()
        .for_each(|(output, left, right)| {
            for ((output, left), right) in output.iter_mut().zip(left).zip(right) {
                *output = left + right;
            }
        });
}

pub fn map(input: &[f32], output: &mut [f32], each: impl Fn(f32) -> f32 + Sync) {
    output.par_chunks_mut(PARALLEL_GRAIN).zip(input.par_chunks(PARALLEL_GRAIN)).for_each(|(output, input)| {
        for (output, input) in output.iter_mut().zip(input) {
            *output = each(*input);
        }
    });
}

pub fn copy(input: &[f32], output: &mut [f32]) {
    output
        .par_chunks_mut(PARALLEL_GRAIN)
        .zip(input.par_chunks(PARALLEL_GRAIN))
        .for_each(|(output, input)| output.copy_from_slice(input));
}
