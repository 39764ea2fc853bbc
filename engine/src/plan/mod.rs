//! The parts of a [`Plan`], which says where a model runs and what it takes. [`plan`](crate::plan()) makes one.

// Everything here is a pure function of sizes.

mod footprint;
mod machine;
mod place;
mod placement;
mod refusal;
mod report;
mod tally;
#[cfg(test)]
mod tests;

pub(crate) use footprint::{DeviceFootprint, Footprint, Layer};
pub(crate) use machine::Machine;
pub(crate) use placement::{Placement, Streamed, Target};
pub use report::{ContextChoice, DevicePlan, Overflow, Plan, Pool, Streaming, Usage};

use crate::program::{CacheType, Capacity};
use crate::{Error, Result};

/// With no context asked for, a plan takes the first of these that keeps as much on the GPU as the last does.
const CONTEXTS: [usize; 5] = [8192, 7168, 6144, 5120, 4096];

/// What the caller's options ask of a plan.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Demands {
    pub context: Option<usize>,
    /// The longest context that the model was trained for.
    pub model_context: usize,
    pub batch: usize,
    pub cache_type: CacheType,
    pub gpu_layers: Option<usize>,
    pub cpu_expert_layers: usize,
    pub spill: bool,
}

impl Demands {
    fn capacity(&self, context: usize) -> Capacity {
        Capacity { context, batch: self.batch.min(context), cache_type: self.cache_type }
    }
}

/// Gives the model's footprint at any capacity.
pub(crate) type Sizer<'a> = dyn Fn(Capacity) -> Result<Footprint> + 'a;

pub(crate) fn plan(sizer: &Sizer<'_>, machine: &Machine, demands: &Demands) -> Result<Plan> {
    if machine.gpus.is_empty() && demands.gpu_layers.is_some_and(|layers| layers > 0) {
        return Err(Error::NoSuchDevice("layers were asked for on a GPU, and there is no GPU to use".into()));
    }
    let mut contexts = demands
        .context
        .map_or(CONTEXTS.map(|context| context.min(demands.model_context)).to_vec(), |asked| vec![asked]);
    contexts.dedup();

    // The context is shortened to put more on GPUs, or on the better kind of GPU, but not to shift work between two of
    // a kind.
    let kept = |placement: &Placement| {
        let each = placement.merit[1..].iter().zip(&machine.gpus);
        (
            placement.merit[0],
            each.filter(|(_, gpu)| gpu.kind == machine.gpus[0].kind).map(|(worth, _)| worth).sum::<u64>(),
        )
    };
    let mut best: Option<(Capacity, Footprint, Placement)> = None;
    let mut last = None;
    for &context in &contexts {
        let capacity = demands.capacity(context);
        let footprint = sizer(capacity)?;
        refusal::check_gpu_layers(&footprint, demands)?;
        match place::place(&footprint, machine, demands) {
            Some(placement) if best.as_ref().is_none_or(|(_, _, best)| kept(&placement) > kept(best)) => {
                let whole = placement.is_whole_on(machine.preferred());
                best = Some((capacity, footprint, placement));
                if whole {
                    break;
                }
            }
            _ => last = Some((capacity, footprint)),
        }
    }
    let Some((capacity, footprint, placement)) = best else {
        let (capacity, footprint) = last.expect("a context was tried");
        return Err(refusal::does_not_fit(&footprint, machine, capacity.context, demands));
    };

    let context_choice = match demands.context {
        Some(_) => ContextChoice::Asked,
        None if capacity.context < contexts[0] => ContextChoice::Shortened,
        None if capacity.context < CONTEXTS[0] => ContextChoice::ModelLimit,
        None => ContextChoice::Default,
    };
    let overflow = overflow(sizer, &footprint, machine, demands, capacity)?;
    if !demands.spill && placement.computes_on(Target::Cpu) {
        return Err(refusal::spills(&footprint, machine, demands, overflow));
    }
    Ok(Plan::new(&footprint, machine, placement, capacity, context_choice, demands.model_context, overflow))
}

/// By how much the best GPU is too small for the whole model, if it is, and what would fit.
fn overflow(
    sizer: &Sizer<'_>,
    footprint: &Footprint,
    machine: &Machine,
    demands: &Demands,
    capacity: Capacity,
) -> Result<Option<Overflow>> {
    const STEP: usize = 256;
    let Some(gpu) = machine.gpus.first() else { return Ok(None) };
    let holds = |footprint: &Footprint, index: usize| {
        footprint.whole_on(Target::Gpu(index)).total() <= machine.gpus[index].room(machine.ram)
    };
    if holds(footprint, 0) {
        return Ok(None);
    }
    let (needs, room) = (footprint.whole_on(Target::Gpu(0)), gpu.room(machine.ram));
    let fits = |capacity| sizer(capacity).map(|footprint| holds(&footprint, 0));
    // The longest multiple of STEP that fits is in `steps`, or there is none.
    let mut steps = 0..if needs.weights < room { capacity.context.div_ceil(STEP) } else { 1 };
    while steps.len() > 1 {
        let middle = steps.start.midpoint(steps.end);
        steps = if fits(demands.capacity(middle * STEP))? { middle..steps.end } else { steps.start..middle };
    }
    Ok(Some(Overflow {
        missing_bytes: needs.total() - room,
        context_that_fits: (steps.start > 0).then_some(steps.start * STEP),
        q8_0_cache_fits: fits(Capacity { cache_type: CacheType::Q8_0, ..capacity })?,
        device_that_fits: (1..machine.gpus.len())
            .find(|&other| machine.gpus[other].kind <= gpu.kind && holds(footprint, other))
            .map(|other| machine.gpus[other].index),
        weight_bytes_that_fit: room.saturating_sub(needs.cache + needs.scratch),
    }))
}
