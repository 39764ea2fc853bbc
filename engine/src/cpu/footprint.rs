//! What a stage needs in memory. The planner's estimate and the executor's allocations both come from here.

use super::matmul::{Tiles, quantized_bytes, takes_quantized_input};
use super::tables::Tables;
use super::{attention, by_head, experts};
use crate::program::{
    Capacity, Linear, MAX_GUESS, MAX_LOGIT_ROWS, Op, Program, Role, Stage, StageBytes, Value, Vector,
};

/// The scratch buffer of a matmul's 8-bit input.
pub const QUANTIZED: usize = 0;
/// The scratch buffer that attention, DeltaNet and experts work in.
pub const WORKSPACE: usize = 1;
/// What is counted for a batch's rows of the program's tables. The batch holds them, so this buffer stays empty.
pub const TABLES: usize = 2;
/// The first scratch buffer that holds values.
pub const FIRST_VALUE: usize = 3;

/// The memory that `program`'s stage number `stage` takes on the CPU.
pub fn stage_bytes(program: &Program, stage: usize, capacity: Capacity) -> StageBytes {
    let (stage, has_weights) = (program.stage(stage), stage > 0 && program.lender(stage).is_none());
    let tokens = if stage.role == Role::Output { MAX_LOGIT_ROWS } else { stage.capacity(capacity).batch } as u64;
    let mut bytes = StageBytes { scratch: vec![0; FIRST_VALUE], ..StageBytes::default() };
    let mut scratch = |buffer: usize, needed: u64| {
        bytes.scratch.resize(bytes.scratch.len().max(buffer + 1), 0);
        bytes.scratch[buffer] = bytes.scratch[buffer].max(needed);
    };
    for (buffer, width) in value_buffers(stage).into_iter().zip(&stage.widths) {
        if let Some(buffer) = buffer {
            scratch(buffer, tokens.saturating_mul((width * size_of::<f32>()) as u64));
        }
    }
    if stage.role == Role::Input {
        bytes.weights += program.readout_layers().map(|linear| Tiles::bytes(&linear.matrix)).sum::<u64>();
    }
    for op in &stage.ops {
        if has_weights {
            bytes.weights += op.matrices().into_iter().map(Tiles::bytes).sum::<u64>();
            bytes.weights += vectors(op).into_iter().map(|vector| (vector.len * size_of::<f32>()) as u64).sum::<u64>();
        }
        match op {
            Op::Embed { .. } => {
                scratch(TABLES, (Tables(program.tables.clone()).len(capacity.batch) * size_of::<f32>()) as u64)
            }
            Op::Matmul { linear, .. } if takes_quantized_input(linear.matrix.format) => {
                scratch(QUANTIZED, tokens.saturating_mul(quantized_bytes(linear.matrix.columns) as u64));
            }
            &Op::MatmulByHead { linear: Linear { ref matrix, .. }, heads, .. } => {
                scratch(WORKSPACE, by_head::workspace_bytes([matrix.rows, matrix.columns], heads, capacity.batch));
            }
            Op::Attention { attention, .. } => scratch(WORKSPACE, attention::workspace_bytes(attention, capacity)),
            Op::DeltaNet { net, .. } => {
                scratch(
                    WORKSPACE,
                    (tokens + MAX_GUESS as u64).saturating_mul((net.channels() * size_of::<f32>()) as u64),
                );
            }
            Op::Experts { experts, .. } => {
                scratch(WORKSPACE, experts::Sizes::of(experts).workspace_bytes(capacity.batch))
            }
            _ => {}
        }
    }
    for (op, keeping) in stage.ops.iter().filter_map(|op| Some((op, op.keeping(capacity)?))) {
        bytes.add_pool(keeping, page_bytes(op, capacity), capacity);
    }
    bytes
}

/// The bytes in one page of an op that keeps state.
pub fn page_bytes(op: &Op, capacity: Capacity) -> u64 {
    match op {
        Op::Attention { attention, .. } => attention::page_bytes(attention, capacity),
        Op::DeltaNet { net, .. } => (net.page_len() * size_of::<f32>()) as u64,
        _ => unreachable!("no other op keeps state"),
    }
}

/// The vectors that the executor keeps for `op`.
fn vectors(op: &Op) -> Vec<&Vector> {
    match op {
        Op::RmsNorm { norm, .. } => vec![&norm.gain],
        Op::LayerNorm { norm, .. } => vec![&norm.norm.gain, &norm.bias],
        Op::Matmul { linear, .. } | Op::MatmulByHead { linear, .. } => linear.bias.iter().collect(),
        Op::Attention { attention, .. } => {
            let norms = attention.query_norm.iter().chain(&attention.key_norm);
            norms.map(|norm| &norm.gain).chain(&attention.sinks).collect()
        }
        Op::DeltaNet { net, .. } => vec![&net.taps, &net.decay, &net.alpha_bias, &net.norm.gain],
        Op::Experts { experts, .. } => {
            [&experts.gate.bias, &experts.up.bias, &experts.down.bias, &experts.scales, &experts.choice_bias]
                .into_iter()
                .flatten()
                .collect()
        }
        Op::Scale { factor, .. } => vec![factor],
        Op::Clamp { limits, .. } => limits.iter().collect(),
        Op::Embed { .. }
        | Op::Lookup { .. }
        | Op::GatedActivation { .. }
        | Op::Gelu { .. }
        | Op::Add { .. }
        | Op::Softcap { .. } => {
            vec![]
        }
    }
}

/// Each value's scratch buffer: the first that holds nothing still to be read.
///
/// The result has none, since it goes straight to the caller, and neither has a residual stream that nothing reads.
pub fn value_buffers(stage: &Stage) -> Vec<Option<usize>> {
    let mut last_reader = vec![None; stage.widths.len()];
    for (reader, op) in stage.definitions() {
        op.inputs().into_iter().for_each(|input| last_reader[input.0] = Some(reader.0));
    }
    let mut buffers = vec![last_reader[Value::RESIDUAL.0].map(|_| FIRST_VALUE)];
    for value in 1..stage.result().0 {
        let live = |buffer| (0..value).any(|held| buffers[held] == Some(buffer) && last_reader[held] >= Some(value));
        buffers.push((FIRST_VALUE..).find(|&buffer| !live(buffer)));
    }
    buffers.push(None);
    buffers
}
