//! The parts of a [`Plan`], which says where a model runs and what it takes. [`plan`](crate::plan()) makes one.

// Everything here is a pure function of sizes.

mod amounts;
mod context;
mod costs;
mod footprint;
mod machine;
mod place;
mod placement;
mod refusal;
mod report;
mod tally;
#[cfg(test)]
mod tests;

pub(crate) use amounts::{Amounts, GpuId, Memory};
pub(crate) use context::{FIRST_POSITIONS, longest};
pub(crate) use costs::Costs;
pub(crate) use footprint::{DeviceFootprint, Footprint, Layer};
pub(crate) use machine::{GpuMemory, Machine};
pub(crate) use placement::{Placement, Streamed, Target};
pub use report::{
    ContextChoice, DevicePlan, DrafterKind, DrafterPlan, Overflow, Plan, Pool, Streaming, TowerPlan, Usage,
};

use crate::program::{CacheType, Capacity};
use crate::{Error, Result};

/// With no context asked for, the layers are placed for the first of these that keeps as much on the GPU as the last
/// does. The context then grows into the memory that is left.
const CONTEXTS: [usize; 5] = [USUAL_CONTEXT, 7168, 6144, 5120, 4096];
pub(crate) const USUAL_CONTEXT: usize = 8192;
/// An encoder's layers are placed for this, which is all that most read.
const ENCODERS_CONTEXT: usize = 512;

/// What the caller's options ask of a plan.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Demands {
    pub context: Option<usize>,
    /// Whether a context that was asked for may grow too.
    pub outgrows_context: bool,
    /// The longest context that the model was trained for.
    pub model_context: usize,
    /// Whether a step must hold a whole context.
    pub is_encoder: bool,
    pub batch: usize,
    pub cache_type: CacheType,
    pub gpu_layers: Option<usize>,
    pub cpu_expert_layers: usize,
    pub spill: bool,
}

impl Demands {
    fn capacity(&self, context: usize) -> Capacity {
        Capacity::whole(context, if self.is_encoder { context } else { self.batch.min(context) }, self.cache_type)
    }
}

/// Gives the model's footprint at any capacity.
pub(crate) type Sizer<'a> = dyn Fn(Capacity) -> Result<Footprint> + 'a;

/// As [`plan`], without each further GPU that `is_slow`, by its place, wherever the CPU can take over its part.
pub(crate) fn plan_without_slow_gpus(
    sizer: &Sizer<'_>,
    mut machine: Machine,
    demands: &Demands,
    is_slow: impl Fn(usize) -> bool,
) -> Result<Plan> {
    let mut best = plan(sizer, &machine, demands)?;
    for place in 1..machine.gpus.len() {
        if best.token_bytes[place] > 0 && is_slow(place) {
            let mut without = machine.clone();
            without.gpus[place].limit(0);
            if let Ok(other) = plan(sizer, &without, demands) {
                best.slower_than_cpu.push(machine.gpus[place].name.clone());
                (best, machine) = (Plan { slower_than_cpu: best.slower_than_cpu, ..other }, without);
            }
        }
    }
    Ok(best)
}

pub(crate) fn plan(sizer: &Sizer<'_>, machine: &Machine, demands: &Demands) -> Result<Plan> {
    if machine.gpus.is_empty() && demands.gpu_layers.is_some_and(|layers| layers > 0) {
        return Err(Error::NoSuchDevice("layers were asked for on a GPU, and there is no GPU to use".into()));
    }
    let usual = if demands.is_encoder { &[ENCODERS_CONTEXT][..] } else { &CONTEXTS };
    let within_limit = usual.iter().map(|&context| context.min(demands.model_context));
    let mut contexts = demands.context.map_or_else(|| within_limit.collect(), |asked| vec![asked]);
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

    let overflow = overflow(sizer, &footprint, machine, demands, capacity);
    if !demands.spill && placement.computes_on(Target::Cpu) {
        return Err(refusal::spills(&footprint, machine, demands, overflow));
    }
    let placement = place::add_head(&footprint, machine, placement).ok_or_else(DrafterPlan::no_room)?;
    // An encoder takes all of its memory at once, so it has no more context than was asked for.
    let grows = demands.context.is_none() || demands.outgrows_context && !demands.is_encoder;
    let grown = grows.then(|| context::grown(sizer, machine, demands, &placement, capacity));
    let (capacity, footprint) = grown.flatten().unwrap_or((capacity, footprint));
    let context_choice = match demands.context {
        Some(_) => ContextChoice::Asked,
        None if capacity.context == demands.model_context => ContextChoice::ModelLimit,
        None if capacity.context < usual[0] => ContextChoice::Shortened,
        None => ContextChoice::Default,
    };
    Ok(Plan::new(&footprint, machine, placement, capacity, context_choice, demands, overflow))
}

/// By how much the best GPU is too small for the whole model, if it is, and what would fit.
fn overflow(
    sizer: &Sizer<'_>,
    footprint: &Footprint,
    machine: &Machine,
    demands: &Demands,
    capacity: Capacity,
) -> Option<Overflow> {
    let gpu = machine.gpus.first()?;
    let holds = |footprint: &Footprint, index: usize| {
        footprint.whole_on(Target::Gpu(index)).total() <= machine.gpus[index].room(machine.ram)
    };
    if holds(footprint, 0) {
        return None;
    }
    let (needs, room) = (footprint.whole_on(Target::Gpu(0)), gpu.room(machine.ram));
    let fits = |capacity| sizer(capacity).is_ok_and(|footprint| holds(&footprint, 0));
    let context = longest(0..capacity.context, |context| needs.weights < room && fits(demands.capacity(context)));
    Some(Overflow {
        missing_bytes: needs.total() - room,
        context_that_fits: (context > 0).then_some(context),
        q8_0_cache_fits: fits(Capacity { cache_type: CacheType::Q8_0, ..capacity }),
        device_that_fits: (1..machine.gpus.len())
            .find(|&other| machine.gpus[other].kind <= gpu.kind && holds(footprint, other))
            .map(|other| machine.gpus[other].index),
        weight_bytes_that_fit: room.saturating_sub(needs.cache + needs.scratch),
    })
}
