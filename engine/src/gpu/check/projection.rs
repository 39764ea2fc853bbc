//! The kernels that read weights.

use onecopy_loader::gguf::Gguf;
use onecopy_shaders::{Epilogue, Kernel, Tier};
use rayon::prelude::*;

use super::{KernelCheck, Trial, noise, relative_error, trespass};
use crate::gpu::cache::Cache;
use crate::gpu::fuse::{Linear, Project, Slot};
use crate::gpu::inputs::{Feed, Inputs};
use crate::gpu::schedule::Mode;
use crate::program::{Matrix, Sequence};
use crate::{Error, Result};

/// All of a small matrix, and of a large one enough rows to meet every lane and piece.
fn some_rows(rows: usize) -> Vec<usize> {
    let step = if rows < 1024 { 1 } else { (rows / 128) | 1 };
    (0..rows - 1).step_by(step).chain([rows - 1]).collect()
}

fn decode_row(file: &Gguf, matrix: &Matrix, row: usize) -> Result<Vec<f32>> {
    let (mut bytes, mut values) = (Vec::new(), vec![0.0; matrix.columns]);
    matrix.read_rows(file, row..row + 1, &mut bytes)?;
    matrix.format.decode(&bytes, &mut values);
    finite(values, &matrix.tensor.name)
}

/// A damaged file must not be taken for a faulty kernel.
fn finite(values: Vec<f32>, tensor: &str) -> Result<Vec<f32>> {
    if values.iter().all(|value| value.is_finite()) {
        return Ok(values);
    }
    Err(Error::InvalidModel(format!("tensor {tensor:?} has values that are not finite")))
}

pub(super) fn check_embed(trial: &mut Trial<'_>, cache: &mut Cache, table: &Matrix) -> Result<KernelCheck> {
    let (output, width) = (trial.scratch(Slot::Residual), table.columns);
    let mut error = 0.0_f64;
    for rows in some_rows(table.rows).chunks(trial.executor.capacity.batch.min(63)) {
        let tokens: Vec<_> = rows.iter().map(|&row| row as u32).collect();
        let sequences = &[Sequence { cache, position: 0, tokens: tokens.len() }];
        let before = noise(1, (rows.len() + 1) * width);
        let inputs = Inputs::new(Feed::Tokens(&tokens), sequences, &[]);
        let after = trial.run(&inputs, sequences, &[(&output, &before)], (&output, before.len()))?;
        error = error.max(trespass(&before, &after, rows.len() * width));
        for (&row, got) in rows.iter().zip(after.chunks(width)) {
            let pairs =
                got.iter().zip(decode_row(trial.file, table, row)?).map(|(&got, exact)| (got.into(), exact.into()));
            error = error.max(relative_error(pairs, 1e-9));
        }
    }
    Ok(trial.verdict(error, 1e-5))
}

pub(super) fn check(trial: &mut Trial<'_>, cache: &mut Cache, job: &Project, mode: Mode) -> Result<KernelCheck> {
    let counts: &[usize] = match mode {
        Mode::One => &[1],
        Mode::Few => &[3, 8],
        // More than one tile of every tier, and not a whole number of any.
        Mode::Many => &[69],
    };
    let mut error = 0.0_f64;
    for &tokens in counts {
        error = error.max(error_with(trial, cache, job, tokens.min(trial.executor.capacity.batch))?);
    }
    let tolerance = |kernel: &Kernel| match kernel {
        Kernel::Matmul(matmul) if matches!(matmul.tier, Tier::Int8 { .. }) => 3e-2,
        Kernel::Matmul(matmul) if matches!(matmul.tier, Tier::Cooperative { .. }) => 4e-3,
        _ => 1e-4,
    };
    let tolerance = trial.dispatches.iter().map(|dispatch| tolerance(&dispatch.launch.kernel)).fold(0.0, f64::max);
    Ok(trial.verdict(error, tolerance))
}

fn error_with(trial: &mut Trial<'_>, cache: &mut Cache, job: &Project, tokens: usize) -> Result<f64> {
    let (columns, width) = (job.columns(), job.output_width());
    let mut input = noise(2, tokens * columns);
    // Real activations pass the range of a half float.
    input.chunks_mut(columns).skip(1).step_by(2).flatten().for_each(|value| *value *= 1e6);
    // The output stage reads whichever rows it is told to.
    let rows: Vec<_> = if job.output == Slot::Logits { (0..tokens).rev().collect() } else { (0..tokens).collect() };
    let outputs = if job.output == Slot::Logits { &rows[..] } else { &[] };

    let (from, to) = (trial.scratch(job.input), trial.scratch(job.output));
    let before = noise(3, ((tokens + 1) * width).min(to.size() as usize / 4));
    let sequences = &[Sequence { cache, position: 0, tokens }];
    let inputs = Inputs::new(Feed::Kept, sequences, outputs);
    let after: Vec<f32> = trial.run(&inputs, sequences, &[(&from, &input), (&to, &before)], (&to, before.len()))?;

    let normed = normed(trial.file, job, rows.iter().map(|row| &input[row * columns..][..columns]))?;
    let (mut error, mut column) = (trespass(&before, &after, tokens * width), 0);
    for part in &job.parts {
        let rows = some_rows(part[0].matrix.rows);
        let products = part.iter().map(|linear| products(trial.file, linear, &rows, &normed));
        let products = products.collect::<Result<Vec<_>>>()?;
        for (token, first_at) in (column..tokens * width).step_by(width).enumerate() {
            let pairs = rows.iter().enumerate().map(|(index, row)| {
                let at = first_at + row;
                let (got, first) = (f64::from(after[at]), products[0][index][token]);
                match job.epilogue {
                    Epilogue::Store => (got, first),
                    Epilogue::Accumulate => (got - f64::from(before[at]), first),
                    Epilogue::Silu => (got, first / (1.0 + (-first).exp()) * products[1][index][token]),
                }
            });
            // What is added to a number of size 1 is rounded to that size.
            error = error.max(relative_error(pairs, if job.epilogue == Epilogue::Accumulate { 0.1 } else { 1e-9 }));
        }
        column += part[0].matrix.rows;
    }
    Ok(error)
}

fn normed<'a>(file: &Gguf, job: &Project, tokens: impl Iterator<Item = &'a [f32]>) -> Result<Vec<Vec<f64>>> {
    let mut tokens: Vec<Vec<f64>> = tokens.map(|token| token.iter().map(|&x| x.into()).collect()).collect();
    if let Some((gain, epsilon)) = &job.norm {
        let gains = finite(gain.read(file)?, &gain.tensor.name)?;
        for token in &mut tokens {
            let size = (token.iter().map(|x| x * x).sum::<f64>() / token.len() as f64 + f64::from(*epsilon)).sqrt();
            token.iter_mut().zip(&gains).for_each(|(x, &gain)| *x *= f64::from(gain) / size);
        }
    }
    Ok(tokens)
}

/// `[row][token]`
fn products(file: &Gguf, linear: &Linear, rows: &[usize], tokens: &[Vec<f64>]) -> Result<Vec<Vec<f64>>> {
    let biases = linear.bias.as_ref().map(|bias| finite(bias.read(file)?, &bias.tensor.name)).transpose()?;
    let row = |&row: &usize| {
        let weights = decode_row(file, &linear.matrix, row)?;
        let bias = biases.as_ref().map_or(0.0, |biases| biases[row].into());
        Ok(tokens.iter().map(|token| dot(token, &weights) + bias).collect())
    };
    rows.par_iter().map(row).collect()
}

/// In eight chains, so that it is quick enough to do at a first load. A row is a multiple of 32 long.
fn dot(inputs: &[f64], weights: &[f32]) -> f64 {
    let mut sums = [0.0; 8];
    for (inputs, weights) in inputs.as_chunks::<8>().0.iter().zip(weights.as_chunks::<8>().0) {
        sums = std::array::from_fn(|lane| sums[lane] + inputs[lane] * f64::from(weights[lane]));
    }
    sums.iter().sum()
}
