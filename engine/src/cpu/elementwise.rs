//! The ops that treat each token's row, or each element, apart.

use rayon::prelude::*;

use super::simd::{Backend, Floats, LANES, Simd, dispatch};
use crate::program::Activation;

/// The fewest elements worth handing to another thread.
const TASK: usize = 16 << 10;

pub fn rms_norm(backend: Backend, input: &[f32], gain: &[f32], epsilon: f32, output: &mut [f32]) {
    let width = gain.len();
    let rows = output.par_chunks_mut(width).zip(input.par_chunks(width)).with_min_len(TASK.div_ceil(width));
    rows.for_each(|(output, input)| {
        dispatch!(backend, |_simd| {
            // In f64 no sum of squares overflows, which would turn a huge row into zeros.
            let mut squares = [0.0; LANES];
            for values in input.as_chunks::<LANES>().0 {
                for (square, &value) in squares.iter_mut().zip(values) {
                    *square += f64::from(value) * f64::from(value);
                }
            }
            let scale = (squares.iter().sum::<f64>() / width as f64 + f64::from(epsilon)).sqrt().recip() as f32;
            for ((output, value), gain) in output.iter_mut().zip(input).zip(gain) {
                *output = value * scale * gain;
            }
        })
    });
}

pub fn gated_activation(backend: Backend, activation: Activation, gate: &[f32], up: &[f32], output: &mut [f32]) {
    (output.par_chunks_mut(TASK), gate.par_chunks(TASK), up.par_chunks(TASK)).into_par_iter().for_each(
        |(output, gate, up)| {
            let inputs = gate.chunks_exact(LANES).zip(up.chunks_exact(LANES));
            dispatch!(backend, |simd| {
                for (output, (gate, up)) in output.chunks_exact_mut(LANES).zip(inputs) {
                    (activate(activation, Floats::load(simd, gate)) * Floats::load(simd, up)).store(output);
                }
            })
        },
    );
}

#[inline(always)]
fn activate<S: Simd>(activation: Activation, x: Floats<S>) -> Floats<S> {
    match activation {
        Activation::Silu => x / ((x * -1.0).exp() + 1.0),
    }
}

pub fn add(left: &[f32], right: &[f32], output: &mut [f32]) {
    (output.par_chunks_mut(TASK), left.par_chunks(TASK), right.par_chunks(TASK)).into_par_iter().for_each(
        |(output, left, right)| {
            for ((output, left), right) in output.iter_mut().zip(left).zip(right) {
                *output = left + right;
            }
        },
    );
}

pub fn copy(input: &[f32], output: &mut [f32]) {
    output.par_chunks_mut(TASK).zip(input.par_chunks(TASK)).for_each(|(output, input)| output.copy_from_slice(input));
}
