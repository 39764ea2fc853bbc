//! Deals layers out to devices.
//!
//! The best GPU takes the last layers, the next GPU those before them, and the CPU the first, so that the residual
//! stream crosses each boundary once and ends on the best one. The output stage is tried on every
//! device. The input stage reads one row a token, so it leaves the file only when that costs nothing else its place.
//!
//! A token reads few of a layer's experts, so they gain the least from a GPU's memory, and are dealt after all else.

use super::{Demands, Footprint, Machine, Placement, Streamed, Target};

/// Stages that go to one device together.
struct StageGroup {
    stages: Vec<usize>,
    /// Whether the group is just the stage that has a layer's experts.
    experts: bool,
}

/// The fastest placement that fits and is as `demands` ask.
///
/// If that leaves layers on the CPU, the best GPU makes room for a ring to stream them through, unless it would then
/// hold no layer, or not those that were asked for.
pub fn place(footprint: &Footprint, machine: &Machine, demands: &Demands) -> Option<Placement> {
    let streamable = |placement: &Placement| -> Streamed {
        let on_cpu = footprint.streamable.iter().filter(|&(&stage, _)| placement.targets[stage] == Target::Cpu);
        on_cpu.map(|(&stage, bytes)| (stage, bytes.least_rows)).collect()
    };
    let holds_a_layer =
        |placement: &Placement| placement.targets[1..footprint.output_stage()].contains(&Target::STREAMING);
    let plain = place_beside(footprint, machine, demands, &Streamed::new())?;
    let mut reserved = streamable(&plain);
    if reserved.is_empty() || !holds_a_layer(&plain) {
        return Some(plain);
    }
    // The ring may push further stages out, which may need a larger one.
    while let Some(placement) = place_beside(footprint, machine, demands, &reserved).filter(holds_a_layer) {
        let streamed = streamable(&placement);
        if streamed.keys().all(|stage| reserved.contains_key(stage)) {
            return Some(Placement { streamed, ..placement });
        }
        reserved.extend(streamed);
    }
    Some(plain)
}

/// The fastest placement that leaves room for streaming the `reserved` stages.
pub fn place_beside(
    footprint: &Footprint,
    machine: &Machine,
    demands: &Demands,
    reserved: &Streamed,
) -> Option<Placement> {
    let (groups, all_or_none) = (groups(footprint, demands), demands.gpu_layers.is_some());
    let gpus = if demands.gpu_layers == Some(0) { 0 } else { machine.gpus.len() };
    let outputs = (0..gpus).map(Target::Gpu).chain([Target::Cpu]);
    // A GPU that shares RAM adds its scratch to it, so where RAM is what runs out, the CPU alone may still manage.
    let tries = outputs.flat_map(|output| {
        [true, false].map(|share_ram| deal(footprint, machine, &groups, all_or_none, output, share_ram, reserved))
    });
    // An output stage with no matrix is no reason to open another GPU.
    let is_idle = |placement: &Placement| {
        let (stage, targets) = (footprint.output_stage(), &placement.targets);
        footprint.token_bytes[stage] == 0 && ![Target::Cpu, targets[stage - 1]].contains(&targets[stage])
    };
    let mut best = tries
        .flatten()
        .filter(|placement| !is_idle(placement))
        .reduce(|best, next| if next.merit > best.merit { next } else { best })?;

    let first = best.targets[1];
    if first != Target::Cpu && best.is_whole_on(first) && !footprint.input_on_cpu {
        let targets = vec![first; best.targets.len()];
        if fits(footprint, machine, &targets, &Streamed::new()) {
            best.targets = targets;
        }
    }
    Some(best)
}

/// `placement` with the stages of the model's head, if they fit in what it leaves. They go with the stages whose caches or
/// weights they read. Or else as many as can go on the CPU, unless that would be all that a step has to wait for there.
pub fn add_head(footprint: &Footprint, machine: &Machine, placement: Placement) -> Option<Placement> {
    if footprint.head.is_empty() {
        return Some(placement);
    }
    let home = footprint.head.iter().flatten().next().map_or(footprint.output_stage(), |&stage| stage);
    let with_the_free_on = |target| {
        let own = footprint.head.iter().map(|companion| companion.map_or(target, |stage| placement.targets[stage]));
        Vec::from_iter(placement.targets.iter().copied().chain(own))
    };
    let mut tries = [placement.targets[home]]
        .into_iter()
        .chain(placement.computes_on(Target::Cpu).then_some(Target::Cpu))
        .map(with_the_free_on);
    let targets = tries.find(|targets| fits(footprint, machine, targets, &placement.streamed))?;
    Some(Placement { targets, ..placement })
}

/// What may go on GPUs, in the order in which they take it. Layers that were asked for by number stay whole.
fn groups(footprint: &Footprint, demands: &Demands) -> Vec<StageGroup> {
    let layers = &footprint.layers;
    let first = demands.gpu_layers.map_or(0, |count| layers.len().saturating_sub(count));
    let keeps_experts = |layer| demands.gpu_layers.is_some() && layer >= demands.cpu_expert_layers;
    let stages_of = |layer: usize| {
        layers[layer].stages.clone().filter(move |&stage| keeps_experts(layer) || layers[layer].experts != Some(stage))
    };
    let runs = footprint.runs().into_iter().take_while(|run| run.start >= first);
    let mut groups: Vec<_> =
        runs.map(|run| StageGroup { stages: run.flat_map(stages_of).collect(), experts: false }).collect();
    if demands.gpu_layers.is_none() {
        let experts = layers.iter().skip(demands.cpu_expert_layers).rev().filter_map(|layer| layer.experts);
        groups.extend(experts.map(|stage| StageGroup { stages: vec![stage], experts: true }));
    }
    groups
}

fn deal(
    footprint: &Footprint,
    machine: &Machine,
    groups: &[StageGroup],
    all_or_none: bool,
    output: Target,
    share_ram: bool,
    reserved: &Streamed,
) -> Option<Placement> {
    let output_stage = footprint.output_stage();
    let mut targets = vec![Target::Cpu; output_stage + 1];
    targets[output_stage] = output;
    let mut groups = groups.iter().peekable();
    let mut ram = if share_ram { machine.ram } else { 0 };
    for (index, (gpu, device)) in machine.gpus.iter().zip(&footprint.gpus).enumerate() {
        let mut total_so_far = footprint
            .for_streaming(Target::Gpu(index), reserved)
            .with(device, (output == Target::Gpu(index)).then_some(output_stage));
        // Experts never take the output's place.
        let output_is_placed = matches!(output, Target::Gpu(other) if other <= index);
        while let Some(group) = groups.peek().filter(|group| !group.experts || output_is_placed) {
            let larger = total_so_far.clone().with(device, group.stages.iter().copied());
            if larger.usage().total() > gpu.room(ram) {
                break;
            }
            group.stages.iter().for_each(|&stage| targets[stage] = Target::Gpu(index));
            total_so_far = larger;
            groups.next();
        }
        ram = ram.saturating_sub(total_so_far.usage().total().saturating_sub(gpu.dedicated));
    }
    if all_or_none && groups.next().is_some() || !fits(footprint, machine, &targets, reserved) {
        return None;
    }
    // A stage is worth the bytes that a token reads of it. The output stage is worth a quarter less, because a GPU
    // does nothing for it in prefill.
    let worth = |stage: usize| footprint.token_bytes[stage] * if stage == output_stage { 3 } else { 4 };
    let read_on = |gpu| (0..=output_stage).filter(|&stage| targets[stage] == Target::Gpu(gpu)).map(worth).sum();
    let each: Vec<u64> = (0..machine.gpus.len()).map(read_on).collect();
    Some(Placement { merit: [each.iter().sum()].into_iter().chain(each).collect(), targets, streamed: Streamed::new() })
}

fn fits(footprint: &Footprint, machine: &Machine, targets: &[Target], streamed: &Streamed) -> bool {
    let total = |target| {
        let stages: Vec<_> = (0..targets.len()).filter(|&stage| targets[stage] == target).collect();
        footprint.usage(target, &stages, streamed).total()
    };
    machine.holds(&Vec::from_iter((0..machine.gpus.len()).map(Target::Gpu).chain([Target::Cpu]).map(total)))
}
