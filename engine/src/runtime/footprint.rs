//! A program's sizes on each executor, for the planner.

use crate::gpu::{self, Profile};
use crate::plan::{DeviceFootprint, Footprint, Layer};
use crate::program::{Capacity, Keys, Op, Program, Role};
use crate::{Result, cpu};

/// `stream_tokens` is as in [`Options`](crate::Options).
pub fn footprint(
    program: &Program,
    capacity: Capacity,
    profiles: &[Profile],
    stream_tokens: Option<usize>,
) -> Result<Footprint> {
    let stages = 0..program.all_stages().count();
    let on_gpu = |profile| {
        let stages = stages.clone().map(|stage| gpu::stage_bytes(program, stage, capacity, profile));
        Ok(DeviceFootprint { stages: stages.collect::<Result<_>>()?, fixed: gpu::FIXED_BYTES })
    };
    let on_cpu = stages.clone().map(|stage| cpu::stage_bytes(program, stage, capacity)).collect();
    // A software device runs on the CPU's own cores, and is slower than the CPU's kernels. An encoder has no pages to stream.
    let streaming = profiles
        .first()
        .filter(|_| program.encoder.is_none())
        .and_then(|best| Some((best, stream_tokens.or((!best.software).then_some(gpu::STREAM_TOKENS))?)));
    let streamable = streaming.map(|(profile, tokens)| gpu::streamed_bytes(program, capacity, profile, tokens));
    Ok(Footprint {
        streamable: streamable.transpose()?.unwrap_or_default(),
        layers: layers(program),
        token_bytes: program.stages.iter().map(|stage| stage.ops.iter().map(Op::token_bytes).sum()).collect(),
        head: stages.clone().skip(program.stages.len()).map(|stage| program.companion(stage)).collect(),
        tied: program.ties_embedding(),
        input_on_cpu: !program.tables.is_empty() || program.readout.is_some(),
        gpus: profiles.iter().map(on_gpu).collect::<Result<_>>()?,
        cpu: DeviceFootprint { stages: on_cpu, fixed: 0 },
    })
}

fn layers(program: &Program) -> Vec<Layer> {
    // A tower is not split between devices.
    if program.stages.iter().any(|stage| stage.role == Role::Projector) {
        return vec![Layer { stages: 1..program.stages.len() - 1, experts: None, cache_owner: 0 }];
    }
    let mut layers: Vec<Layer> = Vec::new();
    for (index, stage) in program.stages.iter().enumerate() {
        let (Role::Attention { layer } | Role::FeedForward { layer }) = stage.role else { continue };
        layers.resize(layer + 1, Layer { stages: index..index, experts: None, cache_owner: layer });
        layers[layer].stages.end = index + 1;
        if stage.ops.iter().any(|op| matches!(op, Op::Experts { .. })) {
            layers[layer].experts = Some(index);
        }
        if let Some((_, Keys::Shared { stage: owner })) = stage.attention() {
            layers[layer].cache_owner = layers.partition_point(|earlier| earlier.stages.end <= owner);
        }
    }
    layers
}
