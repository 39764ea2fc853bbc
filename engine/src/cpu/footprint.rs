//! What a stage needs in memory. The planner's estimate and the executor's allocations both come from here.

use super::attention::{cache_bytes, workspace_bytes};
use super::matmul::{Tiles, quantized_bytes, takes_quantized_input};
use crate::program::{Capacity, Matrix, OUTPUT_ROWS, Op, Program, Role, Stage, StageBytes, Value, Vector};

/// The scratch buffer of a matmul's 8-bit input.
pub const QUANTIZED: usize = 0;
/// The scratch buffer that attention works in.
pub const WORKSPACE: usize = 1;
/// The first scratch buffer that holds values.
pub const FIRST_VALUE: usize = 2;

/// The memory that `program`'s stage number `stage` takes on the CPU.
pub fn stage_bytes(program: &Program, stage: usize, capacity: Capacity) -> StageBytes {
    let stage = &program.stages[stage];
    let tokens = if stage.role == Role::Output { OUTPUT_ROWS } else { capacity.batch } as u64;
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
    for op in &stage.ops {
        let (matrix, vector) = held_weights(op);
        bytes.weights +=
            matrix.map_or(0, Tiles::bytes) + vector.map_or(0, |vector| vector.len * size_of::<f32>()) as u64;
        if let Some(matrix) = matrix.filter(|matrix| takes_quantized_input(matrix.format)) {
            scratch(QUANTIZED, tokens.saturating_mul(quantized_bytes(matrix.columns) as u64));
        }
        if let Op::Attention { attention, .. } = op {
            scratch(WORKSPACE, workspace_bytes(attention, capacity));
            bytes.cache = cache_bytes(attention, capacity);
        }
    }
    bytes
}

/// The weights that the executor keeps for `op`. An embedding stays in the file.
pub fn held_weights(op: &Op) -> (Option<&Matrix>, Option<&Vector>) {
    match op {
        Op::Matmul { matrix, bias, .. } => (Some(matrix), bias.as_ref()),
        Op::RmsNorm { gain, .. } => (None, Some(gain)),
        Op::Embed { .. } | Op::Attention { .. } | Op::GatedActivation { .. } | Op::Add { .. } => (None, None),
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
