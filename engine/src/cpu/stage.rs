//! One stage, loaded and run op by op.

use std::ops::Range;
use std::sync::Arc;

use onecopy_loader::gguf::Gguf;

use super::attention::{self, LoadedAttention};
use super::delta::{self, LoadedNet};
use super::elementwise::{self, LoadedNorm};
use super::experts::LoadedExperts;
use super::footprint::{FIRST_VALUE, QUANTIZED, WORKSPACE, value_buffers};
use super::linear::LoadedLinear;
use super::pools::StagePools;
use super::simd::Backend;
use super::tables::Tables;
use super::{by_head, matmul};
use crate::Result;
use crate::platform::Buffer;
use crate::program::{Batch, Capacity, Keys, Op, Stage, Value, WeightReader};

/// What an executor's stages share.
pub struct Shared {
    pub backend: Backend,
    /// The model's file, if this executor has the input stage, which reads from it.
    pub file: Option<Arc<Gguf>>,
    pub tables: Tables,
    pub scratch: Vec<Buffer>,
}

pub struct LoadedStage {
    /// Its place in the program.
    pub index: usize,
    pub stage: Stage,
    /// The weights of each op.
    pub(super) weights: Vec<Weights>,
    /// The scratch buffer of each value, if it needs one.
    buffers: Vec<Option<usize>>,
}

/// What one op holds. An embedding stays in the file.
pub(super) enum Weights {
    None,
    Factor(f32),
    Limits([f32; 2]),
    Norm(LoadedNorm),
    /// A norm and its bias.
    LayerNorm(LoadedNorm, Vec<f32>),
    /// A head may share the model's output matrix.
    Linear(Arc<LoadedLinear>),
    Attention(Box<LoadedAttention>),
    DeltaNet(Box<LoadedNet>),
    Experts(Box<LoadedExperts>),
}

impl Weights {
    fn load(op: &Op, capacity: Capacity, reader: &WeightReader<'_>) -> Result<Self> {
        let file = reader.file;
        Ok(match op {
            Op::Scale { factor, .. } => Self::Factor(factor.read(file)?[0]),
            Op::Clamp { limits, .. } => Self::Limits([limits[0].read(file)?[0], limits[1].read(file)?[0]]),
            Op::RmsNorm { norm, .. } => Self::Norm(LoadedNorm::load(norm, file)?),
            Op::LayerNorm { norm, .. } => Self::LayerNorm(LoadedNorm::load(&norm.norm, file)?, norm.bias.read(file)?),
            Op::Matmul { linear, .. } | Op::MatmulByHead { linear, .. } => {
                Self::Linear(LoadedLinear::load(linear, reader)?.into())
            }
            Op::Attention { attention, .. } => {
                Self::Attention(LoadedAttention::load(attention, capacity, file)?.into())
            }
            Op::DeltaNet { net, .. } => Self::DeltaNet(LoadedNet::load(net, file)?.into()),
            Op::Experts { experts, .. } => Self::Experts(LoadedExperts::load(experts, reader)?.into()),
            Op::Embed { .. }
            | Op::Lookup { .. }
            | Op::GatedActivation { .. }
            | Op::Gelu { .. }
            | Op::Add { .. }
            | Op::Softcap { .. } => Self::None,
        })
    }
}

impl LoadedStage {
    /// A stage that has a `lender` takes that one's matrix.
    pub fn load(
        index: usize,
        stage: &Stage,
        lender: Option<&Self>,
        capacity: Capacity,
        reader: &WeightReader<'_>,
    ) -> Result<Self> {
        let lent = lender.into_iter().flat_map(|lender| &lender.weights).find_map(|weights| match weights {
            Weights::Linear(linear) => Some(linear),
            _ => None,
        });
        let load =
            |op| lent.map_or_else(|| Weights::load(op, capacity, reader), |lent| Ok(Weights::Linear(lent.clone())));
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
        batch: &Batch,
        pools: &mut StagePools,
        table_rows: &mut [f32],
        result: &mut [f32],
    ) -> Result<()> {
        let Shared { backend, ref file, ref tables, ref mut scratch } = *shared;
        let widths = &self.stage.widths;
        let rows = result.len() / widths[self.stage.result().0];
        // The value that the 8-bit buffer holds: neighbouring matmuls often share an input.
        let mut quantized_value = None;
        for ((value, op), weights) in self.stage.definitions().zip(&self.weights) {
            let (output, [quantized, workspace], values) = split(scratch, self.buffers[value.0]);
            let output = output.map_or(&mut *result, |buffer| &mut buffer.as_mut_slice()[..rows * widths[value.0]]);
            let span = |value: Value, rows: &Range<usize>| rows.start * widths[value.0]..rows.end * widths[value.0];
            let read_rows = |value: Value, rows: &Range<usize>| {
                let buffer = values(self.buffers[value.0].expect("a value that is read has a buffer"));
                &buffer.as_slice::<f32>()[span(value, rows)]
            };
            let read = |value: Value| read_rows(value, &(0..rows));
            match (op, weights) {
                (Op::Embed { table }, _) => {
                    let file = file.as_ref().expect("the input stage keeps the file");
                    let tokens = &batch.tokens();
                    table.look_up(file, tokens, output)?;
                    tables.look_up(file, tokens, table_rows)?;
                }
                (&Op::Lookup { table, start }, _) => {
                    tables.copy_columns(table, start..start + widths[value.0], table_rows, output);
                }
                (&Op::RmsNorm { input, .. }, Weights::Norm(norm)) => {
                    elementwise::rms_norm(backend, read(input), norm, output);
                }
                (&Op::LayerNorm { input, .. }, Weights::LayerNorm(norm, bias)) => {
                    elementwise::layer_norm(backend, read(input), norm, bias, output);
                }
                (&Op::Matmul { input, .. }, Weights::Linear(linear)) => {
                    let LoadedLinear { matrix, bias } = &**linear;
                    if matmul::takes_quantized_input(matrix.format) && quantized_value.replace(input) != Some(input) {
                        matmul::quantize(backend, read(input), matrix.columns, quantized.as_mut_slice());
                    }
                    matmul::matmul(backend, matrix, bias.as_deref(), read(input), quantized.as_slice(), output);
                }
                (&Op::MatmulByHead { input, heads, .. }, Weights::Linear(linear)) => {
                    by_head::run(backend, linear, heads, read(input), workspace.as_mut_slice(), output);
                }
                (
                    &Op::Attention { query, keys: Keys::Own { key, value }, attention: ref own, .. },
                    Weights::Attention(attention),
                ) if own.is_bidirectional => {
                    attention.run_texts(
                        backend,
                        batch,
                        [query, key, value].map(read),
                        workspace.as_mut_slice(),
                        output,
                    );
                }
                (&Op::Attention { query, rotating, keys, gate, .. }, Weights::Attention(attention)) => {
                    for (sequence, own) in batch.with_rows() {
                        let (owner, appended) = match keys {
                            Keys::Own { key, value } => {
                                (self.index, Some([key, value].map(|part| read_rows(part, &own))))
                            }
                            Keys::Shared { stage } => (stage, None),
                        };
                        let (query, gate) = (read_rows(query, &own), gate.map(|gate| read_rows(gate, &own)));
                        let (position, is_long, table) =
                            (sequence.position, sequence.is_long, sequence.pages.table(attention.keeping));
                        let tokens = attention::Tokens {
                            position,
                            lead: sequence.lead(),
                            is_long,
                            sight: &sequence.sight,
                            table,
                            query,
                            rotating: rotating.map(|rotating| read_rows(rotating, &own)),
                            appended,
                            gate,
                        };
                        let (pool, output) = (pools.of_stage(owner), &mut output[span(value, &own)]);
                        attention.run(backend, tokens, pool.as_mut_slice(), workspace.as_mut_slice(), output);
                    }
                }
                (&Op::DeltaNet { mixed, gate, alpha, beta, .. }, Weights::DeltaNet(net)) => {
                    for (sequence, own) in batch.with_rows() {
                        let [mixed, gate, alpha, beta] = [mixed, gate, alpha, beta].map(|part| read_rows(part, &own));
                        let tokens = delta::Tokens { pages: sequence.pages.recurrence(), mixed, gate, alpha, beta };
                        let (pool, output) = (pools.of_stage(self.index), &mut output[span(value, &own)]);
                        net.run(backend, tokens, pool.as_mut_slice(), workspace.as_mut_slice(), output);
                    }
                }
                (&Op::Experts { input, scores, .. }, Weights::Experts(experts)) => {
                    experts.run(backend, read(input), read(scores), workspace.as_mut_slice(), output);
                }
                (&Op::GatedActivation { gate, up, activation }, _) => {
                    elementwise::gated_activation(backend, activation, read(gate), read(up), output);
                }
                (&Op::Gelu { input, is_tanh_form: false }, _) => elementwise::gelu(backend, read(input), output),
                (&Op::Gelu { input, .. }, _) => elementwise::tanh_gelu(backend, read(input), output),
                (&Op::Clamp { input, .. }, &Weights::Limits([least, most])) => {
                    elementwise::map(read(input), output, |value| value.max(least).min(most));
                }
                (&Op::Add { left, right }, _) => elementwise::add(read(left), read(right), output),
                (&Op::Scale { input, .. }, &Weights::Factor(factor)) => {
                    elementwise::map(read(input), output, |value| value * factor)
                }
                (&Op::Softcap { input, cap }, _) => elementwise::softcap(backend, read(input), cap, output),
                _ => unreachable!("an op is loaded with its own kind of weights"),
            }
        }
        Ok(())
    }
}

/// Lends the `output` buffer and the working buffers to write, and looks the others up to read.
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
