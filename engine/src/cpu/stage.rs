//! One stage, loaded and run op by op.

use std::sync::Arc;

use onecopy_loader::gguf::Gguf;

use super::footprint::{FIRST_VALUE, QUANTIZED, WORKSPACE, held_weights, value_buffers};
use super::matmul::{self, Tiles};
use super::memory::Buffer;
use super::simd::Backend;
use super::{Cache, attention, elementwise};
use crate::Result;
use crate::program::{CacheType, Matrix, Op, Sequence, Stage, Value};
use crate::reader::WeightReader;

/// What an executor's stages share.
pub struct Shared {
    pub backend: Backend,
    pub file: Arc<Gguf>,
    pub cache_type: CacheType,
    pub scratch: Vec<Buffer>,
}

pub struct LoadedStage {
    /// Its place in the program.
    pub index: usize,
    pub stage: Stage,
    /// For each op.
    weights: Vec<Weights>,
    /// For each value.
    buffers: Vec<Option<usize>>,
}

/// What one op holds, where it has such a thing.
struct Weights {
    matrix: Option<Tiles>,
    vector: Option<Vec<f32>>,
    frequencies: Vec<f64>,
}

impl LoadedStage {
    pub fn load(index: usize, stage: &Stage, reader: &WeightReader<'_>) -> Result<Self> {
        let load = |op| {
            let (matrix, vector) = held_weights(op);
            let tiles = |matrix: &Matrix| {
                Tiles::load(matrix.format, [matrix.rows, matrix.columns], |rows, into| {
                    reader.read_rows(matrix, rows, into)
                })
            };
            Ok(Weights {
                matrix: matrix.map(tiles).transpose()?,
                vector: vector.map(|vector| vector.read(reader.file)).transpose()?,
                frequencies: match op {
                    Op::Attention { attention, .. } => attention.rope.frequencies(reader.file)?,
                    _ => Vec::new(),
                },
            })
        };
        let weights = stage.ops.iter().map(load).collect::<Result<_>>()?;
        Ok(Self { index, stage: stage.clone(), weights, buffers: value_buffers(stage) })
    }

    /// Takes a copy of the incoming residual stream, so that [`Self::run`] can write its result over it.
    pub fn receive(&self, shared: &mut Shared, residual: &[f32]) {
        if let Some(buffer) = self.buffers[Value::RESIDUAL.0] {
            elementwise::copy(residual, &mut shared.scratch[buffer].as_mut_slice()[..residual.len()]);
        }
    }

    pub fn run(
        &self,
        shared: &mut Shared,
        tokens: &[u32],
        sequences: &mut [Sequence<'_, Cache>],
        result: &mut [f32],
    ) -> Result<()> {
        let Shared { backend, ref file, cache_type, ref mut scratch } = *shared;
        let widths = &self.stage.widths;
        let rows = result.len() / widths[self.stage.result().0];
        // The value that the 8-bit buffer holds: neighbouring matmuls often share an input.
        let mut quantized_value = None;
        for ((value, op), weights) in self.stage.definitions().zip(&self.weights) {
            let (output, [quantized, workspace], values) = split(scratch, self.buffers[value.0]);
            let output = output.map_or(&mut *result, |buffer| &mut buffer.as_mut_slice()[..rows * widths[value.0]]);
            let read = |value: Value| {
                let buffer = values(self.buffers[value.0].expect("a value that is read has a buffer"));
                &buffer.as_slice::<f32>()[..rows * widths[value.0]]
            };
            match *op {
                Op::Embed { ref table } => embed(file, table, tokens, output)?,
                Op::RmsNorm { input, epsilon, .. } => {
                    let gain = weights.vector.as_ref().expect("loaded with the op");
                    elementwise::rms_norm(backend, read(input), gain, epsilon, output);
                }
                Op::Matmul { input, .. } => {
                    let matrix = weights.matrix.as_ref().expect("loaded with the op");
                    if matmul::takes_quantized_input(matrix.format) && quantized_value.replace(input) != Some(input) {
                        matmul::quantize(backend, read(input), matrix.columns, quantized.as_mut_slice());
                    }
                    matmul::matmul(
                        backend,
                        matrix,
                        weights.vector.as_deref(),
                        read(input),
                        quantized.as_slice(),
                        output,
                    );
                }
                Op::Attention { query, key, value: values, ref attention } => {
                    let mut first = 0;
                    for sequence in sequences.iter_mut().filter(|sequence| sequence.tokens > 0) {
                        let own = |value: Value| first * widths[value.0]..(first + sequence.tokens) * widths[value.0];
                        let tokens = attention::Tokens {
                            attention,
                            frequencies: &weights.frequencies,
                            cache_type,
                            position: sequence.position,
                            query: &read(query)[own(query)],
                            key: &read(key)[own(key)],
                            value: &read(values)[own(values)],
                        };
                        let (output, cache) = (&mut output[own(value)], sequence.cache.of_stage(self.index));
                        attention::attend(backend, &tokens, cache, workspace.as_mut_slice(), output);
                        first += sequence.tokens;
                    }
                }
                Op::GatedActivation { gate, up, activation } => {
                    elementwise::gated_activation(backend, activation, read(gate), read(up), output);
                }
                Op::Add { left, right } => elementwise::add(read(left), read(right), output),
            }
        }
        Ok(())
    }
}

/// Lends the `output` buffer and the two working buffers to write, and looks the others up to read.
fn split<'a>(
    scratch: &'a mut [Buffer],
    output: Option<usize>,
) -> (Option<&'a mut Buffer>, [&'a mut Buffer; 2], impl Fn(usize) -> &'a Buffer) {
    let (working, values) = scratch.split_at_mut(FIRST_VALUE);
    let at = output.map_or(values.len(), |output| output - FIRST_VALUE);
    let (before, rest) = values.split_at_mut(at);
    let (output, after) = rest.split_at_mut(rest.len().min(1));
    let (before, after) = (&*before, &*after);
    let working = working.get_disjoint_mut([QUANTIZED, WORKSPACE]).expect("they come before the values");
    let read =
        move |buffer: usize| before.get(buffer - FIRST_VALUE).unwrap_or_else(|| &after[buffer - FIRST_VALUE - at - 1]);
    (output.first_mut(), working, read)
}

/// Reads each token's row from the file, so that the table takes no memory.
fn embed(file: &Gguf, table: &Matrix, tokens: &[u32], output: &mut [f32]) -> Result<()> {
    let mut bytes = Vec::new();
    for (&token, output) in tokens.iter().zip(output.chunks_exact_mut(table.columns)) {
        table.read_rows(file, token as usize..token as usize + 1, &mut bytes)?;
        table.format.decode(&bytes, output);
    }
    Ok(())
}
