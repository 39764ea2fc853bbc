//! Why there is no plan, and what would give one.

use super::place::place_beside;
use super::{Demands, Footprint, Machine, Overflow, Streamed, Target};
use crate::{CacheType, Error, Result};

/// Fails if the layers asked for on GPUs would part a cache from a layer that reads it.
pub fn check_gpu_layers(footprint: &Footprint, demands: &Demands) -> Result<()> {
    let (Some(asked), layers) = (demands.gpu_layers, footprint.layers.len()) else { return Ok(()) };
    let first = layers.saturating_sub(asked);
    let Some(run) = footprint.runs().into_iter().find(|run| run.start < first && first < run.end) else {
        return Ok(());
    };
    Err(Error::InvalidOption(format!(
        "the last {asked} layers cannot go on GPUs alone: layers {} to {} share caches, so they stay on one device; \
         ask for {} or {} layers",
        run.start,
        run.end - 1,
        layers - run.end,
        layers - run.start,
    )))
}

pub fn does_not_fit(footprint: &Footprint, machine: &Machine, context: usize, demands: &Demands) -> Error {
    let layers = &footprint.layers;
    let unasked = Demands { gpu_layers: None, cpu_expert_layers: 0, ..*demands };
    if let Some(free) = place_beside(footprint, machine, &unasked, &Streamed::new()) {
        let on_cpu = |stage: usize| free.targets[stage] == Target::Cpu;
        let asked = [
            demands.gpu_layers.map(|asked| format!("{} layers on GPUs", asked.min(layers.len()))),
            Some(demands.cpu_expert_layers.min(layers.len()))
                .filter(|&asked| asked > 0 && footprint.has_experts())
                .map(|asked| format!("the experts of {asked} layers on the CPU")),
        ];
        let asked = asked.into_iter().flatten().collect::<Vec<_>>().join(" and ");
        let fits = if footprint.has_experts() {
            let experts = layers.iter().filter(|layer| layer.experts.is_some_and(on_cpu)).count();
            format!("without that demand, with the experts of {experts} layers on the CPU")
        } else {
            format!("with {}", layers.iter().filter(|layer| !on_cpu(layer.stages.start)).count())
        };
        return Error::DoesNotFit(format!(
            "the model does not fit with {asked} at a context of {context}; it does {fits}"
        ));
    }
    let needs = footprint.whole_on(Target::Cpu);
    let own = match machine.gpus.iter().map(|gpu| gpu.dedicated >> 20).sum::<u64>() {
        0 => String::new(),
        mib => format!(" and {mib} MiB of GPUs' own memory"),
    };
    let room = machine.ram + machine.gpus.iter().map(|gpu| gpu.dedicated).sum::<u64>();
    let other_remedies = match demands.cache_type {
        _ if needs.weights >= room => "",
        CacheType::F16 => "a shorter context, a q8_0 cache or ",
        CacheType::Q8_0 => "a shorter context or ",
    };
    Error::DoesNotFit(format!(
        "the model does not fit: at a context of {context} it needs {} MiB ({} for its cache), and there \
         are {} MiB of RAM{own} to use; close other programs, or use {other_remedies}a smaller file",
        needs.total() >> 20,
        needs.cache >> 20,
        machine.ram >> 20,
    ))
}

/// The error for a best plan that computes on the CPU, when the caller has forbidden that.
pub fn spills(footprint: &Footprint, machine: &Machine, demands: &Demands, overflow: Option<Overflow>) -> Error {
    let why = match (machine.gpus.first(), overflow) {
        (None, _) => "there is no GPU to use".into(),
        _ if demands.gpu_layers.is_some_and(|asked| asked < footprint.layers.len()) => {
            "fewer layers were asked for on the GPU than the model has".into()
        }
        _ if demands.cpu_expert_layers > 0 && footprint.has_experts() => "experts were asked for on the CPU".into(),
        (Some(gpu), Some(overflow)) => format!("{} is {overflow}", gpu.name),
        (Some(gpu), None) => format!("there is too little RAM beside what {} would take", gpu.name),
    };
    let what = if footprint.has_experts() { "layers and experts" } else { "layers" };
    Error::DoesNotFit(format!("{what} may not spill to the CPU, and {why}"))
}
