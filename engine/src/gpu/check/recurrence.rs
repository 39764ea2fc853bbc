//! Gated DeltaNet.

use onecopy_loader::gguf::Gguf;
use onecopy_shaders::Activation;

use super::KernelCheck;
use super::trial::{ExactNorm, Trial, dot, gated, noise, read, row_error, sigmoid, widen};
use crate::Result;
use crate::gpu::execute::cache::Cache;
use crate::gpu::lower::fused::Recur;
use crate::program::{DeltaNet, Sequence, TAPS};

/// The tokens in each step: fewer than the convolution spans, and more than a chunk but no multiple of one.
const STEPS: [usize; 6] = [1, 1, 2, 19, 1, 3];

pub(super) fn check(trial: &mut Trial<'_>, cache: &mut Cache, op: &Recur) -> Result<KernelCheck> {
    let (row, width) = (op.mixed.width, op.net.value_heads * op.net.size);
    let mut exact = Exact::new(trial.file, op)?;
    let mut error = 0.0_f64;
    for (step, tokens) in STEPS.into_iter().enumerate() {
        let tokens = tokens.min(trial.executor.capacity.batch);
        let sequences = &[Sequence { cache, position: exact.rows.len(), tokens, bank: step % 2 }];
        let input = noise(step as u64, tokens * row);
        let (output, trespass) = trial.transform(sequences, (op.mixed.slot, &input), (op.output, tokens * width))?;
        for (input, got) in input.chunks(row).zip(output.chunks(width)) {
            error = error.max(trespass).max(row_error(got, exact.step(widen(input))));
        }
    }
    Ok(trial.verdict(error, 2e-3))
}

struct Exact<'a> {
    op: &'a Recur,
    taps: Vec<f64>,
    decay: Vec<f64>,
    alpha_bias: Vec<f64>,
    norm: ExactNorm,
    /// Every token's input so far.
    rows: Vec<Vec<f64>>,
    /// `[value head][value dimension][key dimension]`
    state: Vec<f64>,
}

impl<'a> Exact<'a> {
    fn new(file: &Gguf, op: &'a Recur) -> Result<Self> {
        let net = &op.net;
        Ok(Self {
            op,
            taps: read(file, &net.taps)?,
            decay: read(file, &net.decay)?,
            alpha_bias: read(file, &net.alpha_bias)?,
            norm: ExactNorm::read(file, &net.norm)?,
            rows: Vec::new(),
            state: vec![0.0; net.value_heads * net.size * net.size],
        })
    }

    fn step(&mut self, row: Vec<f64>) -> Vec<f64> {
        let (op, DeltaNet { key_heads, value_heads, size, tiled, .. }) = (self.op, &self.op.net);
        self.rows.push(row.clone());
        let convolved = self.taps.chunks(TAPS).enumerate().map(|(channel, taps)| {
            let inputs = self.rows.iter().rev().map(|row| row[op.mixed.column + channel]);
            gated(Activation::Silu, inputs.zip(taps.iter().rev()).map(|(input, tap)| input * tap).sum(), 1.0)
        });
        let convolved: Vec<_> = convolved.collect();
        let unit = |index: usize| {
            let head = &convolved[index * size..][..*size];
            let length = (dot(head, head) + f64::from(self.norm.epsilon)).sqrt();
            head.iter().map(|x| x / length).collect::<Vec<_>>()
        };
        let mut output = Vec::new();
        for (head, state) in self.state.chunks_mut(size * size).enumerate() {
            let key_head = if *tiled { head % key_heads } else { head / (value_heads / key_heads) };
            let (query, key) = (unit(key_head), unit(key_heads + key_head));
            let decay = (self.decay[head] * (row[op.alpha + head] + self.alpha_bias[head]).exp().ln_1p()).exp();
            let columns = state.chunks_mut(*size).zip(&convolved[(2 * key_heads + head) * size..]);
            let answers = columns.map(|(column, value)| {
                let change = sigmoid(row[op.beta + head]) * (value - decay * dot(column, &key));
                column.iter_mut().zip(&key).for_each(|(held, key)| *held = *held * decay + key * change);
                dot(column, &query) / (*size as f64).sqrt()
            });
            let mut answers: Vec<_> = answers.collect();
            self.norm.apply(&mut answers);
            let gates = &row[op.gate + head * size..];
            output.extend(answers.into_iter().zip(gates).map(|(answer, &gate)| gated(Activation::Silu, gate, answer)));
        }
        output
    }
}
