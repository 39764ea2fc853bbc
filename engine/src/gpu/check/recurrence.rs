//! Gated DeltaNet.

use onecopy_loader::gguf::Gguf;
use onecopy_shaders::Activation;

use super::KernelCheck;
use super::trial::{ExactNorm, Trial, dot, gated, noise, read, row_error, sigmoid, widen};
use crate::Result;
use crate::gpu::lower::fused::Recur;
use crate::program::{Batch, DeltaNet, MAX_GUESS, Recurrence, Sequence, TAPS};

/// The tokens in each step, and how many are accepted if it is a guess. Some steps are shorter than the convolution,
/// and some are more than a chunk but no multiple of one.
const STEPS: [(usize, Option<usize>); 9] = [
    (2, Some(1)),
    (1, None),
    (2, None),
    (19, None),
    (MAX_GUESS, Some(11)),
    (3, Some(3)),
    (5, Some(1)),
    (1, None),
    (3, None),
];

pub(super) fn check(trial: &mut Trial<'_>, op: &Recur) -> Result<KernelCheck> {
    let (row, width) = (op.mixed.width, op.net.value_heads * op.net.size);
    let mut exact = Exact::new(trial.file, op)?;
    let (mut error, mut source, mut unfolded) = (0.0_f64, None, 0);
    for (step, (tokens, accepted)) in (0..).zip(STEPS) {
        let tokens = tokens.min(trial.executor.capacity.batch);
        let pages = Recurrence { source, unfolded, destination: step % 2, is_guess: accepted.is_some() };
        let mut sequence = Sequence::in_first_pages(0..tokens, []);
        sequence.pages.recurrence = Some(pages);
        let (batch, input) = (&Batch::of(sequence), noise(step.into(), tokens * row));
        let (output, trespass) = trial.transform(batch, &[(op.mixed.slot, &input)], (op.output, tokens * width))?;
        (source, unfolded) = (Some(pages.destination), accepted.unwrap_or(0).min(tokens));
        // Rows after the accepted ones are compared on a copy, which the next step does not see.
        let mut rejected = None;
        for (token, (input, got)) in input.chunks(row).zip(output.chunks(width)).enumerate() {
            let exact = if pages.is_guess && token >= unfolded {
                rejected.get_or_insert_with(|| exact.clone())
            } else {
                &mut exact
            };
            error = error.max(trespass).max(row_error(got, exact.step(widen(input))));
        }
    }
    Ok(trial.verdict(error, 2e-3))
}

#[derive(Clone)]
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
