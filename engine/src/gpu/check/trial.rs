//! Running dispatches on inputs of our choosing, and measuring their error.

use onecopy_loader::gguf::Gguf;
use onecopy_loader::quant::Format;
use onecopy_shaders::Activation;

use super::KernelCheck;
use crate::gpu::execute::executor::Executor;
use crate::gpu::execute::inputs::{Inputs, Start};
use crate::gpu::lower::fused::ScratchSlot;
use crate::gpu::queue::command::Dispatch;
use crate::gpu::queue::transfer::TransferBuffers;
use crate::program::{Batch, Norm, Sequence, Vector};
use crate::{Error, Result};

pub struct Trial<'a> {
    pub executor: &'a mut Executor,
    pub transfers: &'a mut TransferBuffers,
    pub dispatches: &'a [Dispatch],
    /// The dispatches whose results `dispatches` need.
    pub prelude: &'a [Dispatch],
    pub file: &'a Gguf,
}

impl Trial<'_> {
    /// Runs, and returns the first `count` numbers of `result`.
    pub fn run<T: bytemuck::Pod>(&mut self, inputs: Inputs<'_>, result: &wgpu::Buffer, count: usize) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); count];
        let mut list = self.executor.command_list(inputs, &[(self.dispatches, inputs.batch.rows())], self.transfers)?;
        let context = &self.executor.context.clone();
        context.checked(0, || {
            list.closing = Some(self.transfers.fetch(context, &[(result, 0..size_of_val(&values[..]) as u64)])?);
            self.executor.run_from_file(list, inputs.batch.rows(), self.file)?;
            self.transfers.receive(context, bytemuck::cast_slice_mut(&mut values))
        })?;
        Ok(values)
    }

    /// Runs other `dispatches` alone, after setting the start of `slot`.
    pub fn run_first(
        &mut self,
        dispatches: &[Dispatch],
        batch: &Batch,
        slot: ScratchSlot,
        values: &[f32],
    ) -> Result<()> {
        let (buffer, slots) = (self.scratch(slot), [(slot, values)]);
        let (executor, transfers) = (&mut *self.executor, &mut *self.transfers);
        let mut first = Trial { executor, transfers, dispatches, prelude: &[], file: self.file };
        first.run::<u32>(Inputs { batch, start: Start::Scratch(&slots), outputs: &[] }, &buffer, 1).map(drop)
    }

    /// Runs on `inputs`, and returns `count` numbers from `to`, and 1 if it wrote past them.
    pub fn transform(
        &mut self,
        batch: &Batch,
        inputs: &[(ScratchSlot, &[f32])],
        (to, count): (ScratchSlot, usize),
    ) -> Result<(Vec<f32>, f64)> {
        let buffer = self.scratch(to);
        let before = sentinels(&buffer, count);
        let writes = [inputs, &[(to, &before[..])]].concat();
        let inputs = Inputs { batch, start: Start::Scratch(&writes), outputs: &[] };
        let mut after = self.run(inputs, &buffer, before.len())?;
        let trespass = trespass(&before, &after, count);
        after.truncate(count);
        Ok((after, trespass))
    }

    pub fn scratch(&self, slot: ScratchSlot) -> wgpu::Buffer {
        self.executor.resident.scratch(slot).clone()
    }

    /// The result of the trial, named after its last kernel.
    pub fn verdict(&self, error: f64, tolerance: f64) -> KernelCheck {
        let kernel = self.dispatches.last().map(|dispatch| dispatch.launch.kernel.to_string()).unwrap_or_default();
        KernelCheck { kernel, error, tolerance }
    }
}

/// A batch of this many rows, for kernels that keep no state.
pub fn batch_of(tokens: usize) -> Batch {
    Batch::of(Sequence::in_first_pages(0..tokens, []))
}

/// Random numbers with a root mean square of 1, which are the same for the same seed.
pub fn noise(seed: u64, count: usize) -> Vec<f32> {
    noise_from(seed, 0, count)
}

/// The numbers of [`noise`] from index `first` on.
pub fn noise_from(seed: u64, first: usize, count: usize) -> Vec<f32> {
    let mut values = vec![0.0; count];
    Format::F32.fill_random(seed, first as u64, 1.0, bytemuck::cast_slice_mut(&mut values));
    values
}

/// Noise for the `written` numbers of `buffer` and as many after them, if it has the room.
pub fn sentinels(buffer: &wgpu::Buffer, written: usize) -> Vec<f32> {
    noise(3, (written + written.min(16 << 10)).min(buffer.size() as usize / 4))
}

/// An error of 1 if anything after the first `written` numbers has changed, and otherwise 0.
pub fn trespass(before: &[f32], after: &[f32], written: usize) -> f64 {
    f64::from(before[written..] != after[written..])
}

/// The distance between each `(got, exact)`, relative to the size of the exact ones plus `floor`.
pub fn relative_error(pairs: impl Iterator<Item = (f64, f64)>, floor: f64) -> f64 {
    let (distance, size) = pairs
        .fold((0.0, 0.0), |(distance, size), (got, exact)| (distance + (got - exact).powi(2), size + exact * exact));
    let error = f64::sqrt(distance) / (f64::sqrt(size) + floor);
    if error.is_finite() { error } else { 1.0 }
}

pub fn row_error(got: &[f32], exact: Vec<f64>) -> f64 {
    relative_error(widen(got).into_iter().zip(exact), 1e-9)
}

pub fn widen(values: &[f32]) -> Vec<f64> {
    values.iter().map(|&value| value.into()).collect()
}

/// Refuses weights that are not finite, since a damaged file must not be taken for a faulty kernel.
pub fn finite(values: Vec<f32>, tensor: &str) -> Result<Vec<f32>> {
    if values.iter().all(|value| value.is_finite()) {
        return Ok(values);
    }
    Err(Error::InvalidModel(format!("tensor {tensor:?} has values that are not finite")))
}

pub fn read(file: &Gguf, vector: &Vector) -> Result<Vec<f64>> {
    Ok(widen(&finite(vector.read(file)?, &vector.tensor.name)?))
}

/// An RMS norm in `f64`. It has no gain if `gains` is empty.
#[derive(Clone)]
pub struct ExactNorm {
    pub gains: Vec<f64>,
    pub epsilon: f32,
}

impl ExactNorm {
    pub fn read(file: &Gguf, norm: &Norm) -> Result<Self> {
        Ok(Self { gains: read(file, &norm.gain)?, epsilon: norm.epsilon })
    }

    pub fn apply(&self, row: &mut [f64]) {
        let size = (dot(row, row) / row.len() as f64 + f64::from(self.epsilon)).sqrt();
        row.iter_mut().enumerate().for_each(|(at, x)| *x *= self.gains.get(at).unwrap_or(&1.0) / size);
    }
}

pub fn dot(left: &[f64], right: &[f64]) -> f64 {
    left.iter().zip(right).map(|(left, right)| left * right).sum()
}

pub fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

pub fn gated(activation: Activation, gate: f64, up: f64) -> f64 {
    match activation {
        Activation::Silu => gate * sigmoid(gate) * up,
        Activation::Gelu => {
            gate / 2.0 * (1.0 + (std::f64::consts::FRAC_2_PI.sqrt() * (gate + 0.044715 * gate.powi(3))).tanh()) * up
        }
        Activation::Sigmoid => sigmoid(gate) * up,
        Activation::ClampedSilu => gate.min(7.0) * sigmoid(1.702 * gate.min(7.0)) * (up.clamp(-7.0, 7.0) + 1.0),
    }
}

/// `x Φ(x)`, by the series `Φ(x) = 1/2 + φ(x) (x + x³/3 + x⁵/15 + …)`.
pub fn gelu(x: f64) -> f64 {
    let near = x.clamp(-8.0, 8.0);
    let terms =
        (1..150).scan(near, |term, n| Some(std::mem::replace(term, *term * near * near / f64::from(2 * n + 1))));
    x * (0.5 + (-near * near / 2.0).exp() / std::f64::consts::TAU.sqrt() * terms.sum::<f64>())
}
