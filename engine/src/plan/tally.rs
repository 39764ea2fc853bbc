//! Adds up what a placement takes on each device and in each pool of memory.

use super::{
    ContextChoice, Costs, Demands, DevicePlan, Footprint, Layer, Machine, Overflow, Placement, Plan, Pool, Streaming,
    Target, Usage,
};
use crate::device::DeviceKind;
use crate::program::{CHECKPOINTS, Capacity};

impl Plan {
    pub(super) fn new(
        footprint: &Footprint,
        machine: &Machine,
        placement: Placement,
        capacity: Capacity,
        context_choice: ContextChoice,
        demands: &Demands,
        overflow: Option<Overflow>,
    ) -> Self {
        let (mut devices, mut pools, mut in_ram) = (Vec::new(), Vec::new(), Usage::default());
        let (ram, mut token_bytes) = (machine.ram, Vec::new());
        let gpus = machine.gpus.iter().enumerate().map(|(index, gpu)| (Target::Gpu(index), Some(gpu)));
        for (target, gpu) in gpus.chain([(Target::Cpu, None)]) {
            let stages = placement.stages_on(target);
            let bytes = footprint.usage(target, &stages, &placement.streamed);
            token_bytes.push(stages.iter().filter_map(|&stage| footprint.token_bytes.get(stage)).sum());
            let (own, shared) = bytes.split(gpu.map_or(0, |gpu| gpu.dedicated));
            in_ram = in_ram + shared;
            if let Some(gpu) = gpu.filter(|gpu| gpu.dedicated > 0) {
                let name = if gpu.kind == DeviceKind::Integrated {
                    format!("{} carve-out", gpu.name)
                } else {
                    gpu.name.clone()
                };
                pools.push(Pool { name, bytes: own, checkpoint_bytes: 0, free: gpu.dedicated - own.total() });
            }
            if stages.is_empty() {
                continue;
            }
            let layers_with = |stage: fn(&Layer) -> Option<usize>| {
                let has = |layer: &Layer| stage(layer).is_some_and(|stage| placement.targets[stage] == target);
                let ends = footprint.layers.iter().position(has).zip(footprint.layers.iter().rposition(has));
                ends.map_or(0..0, |(first, last)| first..last + 1)
            };
            devices.push(DevicePlan {
                name: gpu.map_or("CPU".into(), |gpu| gpu.name.clone()),
                index: gpu.map(|gpu| gpu.index),
                kind: gpu.map(|gpu| gpu.kind),
                layers: layers_with(|layer| Some(layer.stages.start)),
                experts: layers_with(|layer| layer.experts),
                input: stages[0] == 0,
                output: stages.contains(&footprint.output_stage()),
                bytes,
                room: gpu.map_or(ram, |gpu| gpu.room(ram)),
                in_ram: shared.total(),
            });
        }
        // Checkpoints only save time, so they get what is left.
        let (each, left) = (footprint.checkpoint_bytes(&placement.targets), ram - in_ram.total());
        let checkpoints = left.checked_div(each).map(|room| room.min(CHECKPOINTS as u64) as usize);
        let taken = checkpoints.unwrap_or(0) as u64 * each;
        pools.push(Pool { name: "system RAM".into(), bytes: in_ram, checkpoint_bytes: taken, free: left - taken });
        let least_rows = |of_experts: bool| {
            let has_experts = |stage| footprint.layers.iter().any(|layer| layer.experts == Some(stage));
            let own = placement.streamed.iter().filter(|&(&stage, _)| has_experts(stage) == of_experts);
            own.map(|(_, &rows)| rows).max()
        };
        let streaming = (!placement.streamed.is_empty()).then(|| Streaming {
            ring_bytes: footprint.for_streaming(Target::STREAMING, &placement.streamed).ring_bytes(),
            layer_tokens: least_rows(false),
            expert_tokens: least_rows(true),
        });
        let Capacity { context, reserved, batch, cache_type } = capacity;
        let layers = footprint.layers.len();
        Self {
            context,
            reserved_context: reserved,
            context_choice,
            model_context: demands.model_context,
            batch,
            cache_type,
            checkpoints,
            layers,
            devices,
            pools,
            overflow,
            streaming,
            drafter: None,
            tower: None,
            slower_than_cpu: Vec::new(),
            token_bytes,
            costs: Costs::of_each_device(footprint, &placement),
            may_move_layers: demands.spill && demands.gpu_layers.is_none(),
            placement,
        }
    }
}
