//! The kernels that read weights.

use std::collections::BTreeSet;

use onecopy_loader::gguf::Gguf;
use onecopy_shaders::{Epilogue, Kernel, Tier};
use rayon::prelude::*;

use super::KernelCheck;
use super::trial::{
    ExactNorm, Trial, batch_of, finite, gated, gelu, noise, read, relative_error, row_error, sentinels, trespass, widen,
};
use crate::Result;
use crate::gpu::execute::inputs::{Inputs, Start};
use crate::gpu::lower::fused::{Project, Routing, ScratchSlot};
use crate::gpu::lower::launch::Mode;
use crate::gpu::lower::tiles::Length;
use crate::program::{Input, Linear, Matrix, Output, Table};

/// The rows to check: all of a small matrix, and about `enough` of a large one, spread over every lane and piece.
fn some_rows(rows: usize, enough: usize) -> Vec<usize> {
    let step = if rows < 8 * enough { 1 } else { (rows / enough) | 1 };
    (0..rows - 1).step_by(step).chain([rows - 1]).collect()
}

fn decode_row(file: &Gguf, matrix: &Matrix, row: usize) -> Result<Vec<f32>> {
    let (mut bytes, mut values) = (Vec::new(), vec![0.0; matrix.columns]);
    matrix.read_rows(file, row..row + 1, &mut bytes)?;
    matrix.format.decode(&bytes, &mut values);
    finite(values, &matrix.tensor.name)
}

pub(super) fn check_embed(trial: &mut Trial<'_>, table: &Table) -> Result<KernelCheck> {
    let (output, width) = (trial.scratch(ScratchSlot::Residual), table.matrix.columns);
    let mut error = 0.0_f64;
    for rows in some_rows(table.matrix.rows, 128).chunks(trial.executor.capacity.batch.min(63)) {
        let mut batch = batch_of(rows.len());
        batch.sequences[0].input = Input::Tokens(rows.iter().map(|&row| row as u32).collect());
        let before = sentinels(&output, rows.len() * width);
        trial.run_first(&[], &batch, ScratchSlot::Residual, &before)?;
        let after = trial.run(Inputs { batch: &batch, start: Start::Tokens, outputs: &[] }, &output, before.len())?;
        error = error.max(trespass(&before, &after, rows.len() * width));
        for (&row, got) in rows.iter().zip(after.chunks(width)) {
            let exact = widen(&decode_row(trial.file, &table.matrix, row)?);
            error = error.max(row_error(got, exact.into_iter().map(|value| value * f64::from(table.scale)).collect()));
        }
    }
    Ok(trial.verdict(error, 1e-5))
}

pub(super) fn check(trial: &mut Trial<'_>, op: &Project, mode: Mode) -> Result<KernelCheck> {
    let counts: &[usize] = match mode {
        // Experts take one token or a few with the same kernel.
        Mode::One if op.routed.is_some() => &[1, 3],
        Mode::One => &[1],
        Mode::Few if op.output == ScratchSlot::Logits => &[3, 7, 8],
        // The last is two whole tiles and a part of one.
        Mode::Few => &[3, 7, 18],
        // Each is more than one tile of every tier, and not a whole number of any.
        Mode::Many(Length::Short) => &[21],
        Mode::Many(Length::Medium) => &[37],
        Mode::Many(Length::Long) => &[133],
    };
    let mut error = 0.0_f64;
    for &tokens in counts {
        error = error.max(error_with(trial, op, tokens.min(trial.executor.capacity.batch))?);
    }
    let tolerance = |kernel: &Kernel| match kernel {
        Kernel::Matmul(matmul) if matches!(matmul.tier, Tier::Int8 { .. }) => 3e-2,
        Kernel::Matmul(matmul) if matches!(matmul.tier, Tier::Cooperative(_)) => 4e-3,
        Kernel::MatVec(matvec) if matvec.dot4 => 1e-3,
        _ => 1e-4,
    };
    let tolerance = trial.dispatches.iter().map(|dispatch| tolerance(&dispatch.launch.kernel)).fold(0.0, f64::max);
    Ok(trial.verdict(error, tolerance))
}

fn error_with(trial: &mut Trial<'_>, op: &Project, tokens: usize) -> Result<f64> {
    let (columns, width, count) = (op.columns(), op.output_width(), tokens * op.rows_per_token());
    // For each row of the output, the row of the input and the expert. The output stage reads the rows that it is told.
    let sources: Vec<_> = match op.routed {
        Some(routed) => {
            (0..count).map(|row| (row / routed.choices_per_input, expert_for(row, routed.routing))).collect()
        }
        None if op.output == ScratchSlot::Logits => (0..tokens).rev().map(|row| (row, 0)).collect(),
        None => (0..tokens).map(|row| (row, 0)).collect(),
    };
    let gathered = sources.iter().filter(|_| op.output == ScratchSlot::Logits);
    let outputs: Vec<_> = gathered.map(|&(row, _)| Output { sequence: 0, row, draw: None }).collect();
    let mut input = noise(2, count / op.routed.map_or(1, |routed| routed.choices_per_input) * columns);
    let norm = op.norm.as_ref().map(|norm| ExactNorm::read(trial.file, norm)).transpose()?;
    norm.iter().for_each(|norm| offset_gains(&mut input, &norm.gains));
    // Real activations pass the range of a half float.
    input.chunks_mut(columns).skip(1).step_by(2).flatten().for_each(|value| *value *= 1e6);

    let batch = &batch_of(tokens);
    if op.routed.is_some_and(|routed| !routed.routing.is_by_head) {
        let choices: Vec<_> = sources.iter().flat_map(|&(_, expert)| [f32::from_bits(expert as u32), 1.0]).collect();
        trial.run_first(trial.prelude, batch, ScratchSlot::Choices, &choices)?;
    }
    let to = trial.scratch(op.output);
    let before = sentinels(&to, count * width);
    let start = Start::Scratch(&[(op.input, &input), (op.output, &before)]);
    let after: Vec<f32> = trial.run(Inputs { batch, start, outputs: &outputs }, &to, before.len())?;

    let mut normed: Vec<_> = input.chunks(columns).map(widen).collect();
    if let Some(norm) = norm {
        normed.iter_mut().for_each(|row| norm.apply(row));
    }
    // For each row of the output, pairs of the number that it has and the exact one.
    let mut pairs = vec![Vec::new(); count];
    for (part, column) in op.parts.iter().zip(op.output_columns()) {
        let each = op.part_width(part);
        let rows = some_rows(each, if op.routed.is_some() { 48 } else { 128 });
        for expert in sources.iter().map(|&(_, expert)| expert).collect::<BTreeSet<_>>() {
            let own: Vec<_> = (0..count).filter(|&row| sources[row].1 == expert).collect();
            let inputs: Vec<_> = own.iter().map(|&row| &normed[sources[row].0][..]).collect();
            let products = part.iter().map(|linear| products(trial.file, linear, expert * each, &rows, &inputs));
            let products = products.collect::<Result<Vec<_>>>()?;
            for (index, row) in rows.iter().enumerate() {
                for (input, &output) in own.iter().enumerate() {
                    let at = output * width + column + row;
                    let (got, first) = (f64::from(after[at]), products[0][index][input]);
                    pairs[output].push(match op.epilogue {
                        Epilogue::Store => (got, first),
                        Epilogue::Accumulate => (got - f64::from(before[at]), first),
                        Epilogue::Gated(activation) => (got, gated(activation, first, products[1][index][input])),
                        Epilogue::Gelu => (got, gelu(first)),
                        Epilogue::TanhGelu => (got, gated(onecopy_shaders::Activation::Gelu, first, 1.0)),
                        Epilogue::Softcap(cap) => {
                            (got, f64::from(f32::from(cap)) * (first / f64::from(f32::from(cap))).tanh())
                        }
                    });
                }
            }
        }
    }
    // What is added to a number of size 1 is rounded to that size.
    let floor = if op.epilogue == Epilogue::Accumulate { 0.1 } else { 1e-9 };
    let errors = pairs.into_iter().map(|pairs| relative_error(pairs.into_iter(), floor));
    Ok(errors.fold(trespass(&before, &after, count * width), f64::max))
}

/// Scales each column against its gain, so that a kernel rounds numbers of one size. A trained model's gains differ a
/// hundredfold, and the error would otherwise tell of them and not of the kernel.
fn offset_gains(input: &mut [f32], gains: &[f64]) {
    let mut sizes = Vec::from_iter(gains.iter().map(|gain| gain.abs()));
    let median = sizes.select_nth_unstable_by(gains.len() / 2, f64::total_cmp).1.max(1e-9);
    for (value, gain) in input.iter_mut().zip(gains.iter().cycle()) {
        *value *= (median / gain.abs().max(median / 16.0)) as f32;
    }
}

/// One of eight experts from the first to the last, of which some get several tiles of choices and some few. Heads
/// come in order.
fn expert_for(choice: usize, routing: Routing) -> usize {
    if routing.is_by_head {
        return choice % routing.experts;
    }
    [7, 0, 3, 7, 5, 1, 7, 2, 7, 4, 0, 7, 6][choice % 13] * (routing.experts - 1) / 7
}

/// The exact products as `[row][input]`, for `rows` counted from `first`.
fn products(file: &Gguf, linear: &Linear, first: usize, rows: &[usize], inputs: &[&[f64]]) -> Result<Vec<Vec<f64>>> {
    let biases = linear.bias.as_ref().map(|bias| read(file, bias)).transpose()?;
    let row = |&row: &usize| {
        let weights = decode_row(file, &linear.matrix, first + row)?;
        let bias = biases.as_ref().map_or(0.0, |biases| biases[first + row]);
        Ok(inputs.iter().map(|input| dot(input, &weights) + bias).collect())
    };
    rows.par_iter().map(row).collect()
}

/// The sum is taken in eight chains, so that it is quick enough to do at a first load. A row is a multiple of 32 long.
fn dot(inputs: &[f64], weights: &[f32]) -> f64 {
    let mut sums = [0.0; 8];
    for (inputs, weights) in inputs.as_chunks::<8>().0.iter().zip(weights.as_chunks::<8>().0) {
        sums = std::array::from_fn(|lane| sums[lane] + inputs[lane] * f64::from(weights[lane]));
    }
    sums.iter().sum()
}
