//! How far the context can grow once the layers have their places.

use super::{Costs, Demands, Footprint, Machine, Placement, Sizer};
use crate::program::{CHECKPOINTS, Capacity, MAX_CONTEXT, PAGE};

/// The positions that a context which nobody asked for starts with. Checking and timing kernels takes that many.
pub const FIRST_POSITIONS: usize = 1024;

/// The longest context that fits with no layer moved, from that of `least` up to the model's own.
///
/// It is `None` if there is no room to resize the pools, which must then be whole from the start.
pub fn grown(
    sizer: &Sizer<'_>,
    machine: &Machine,
    demands: &Demands,
    placement: &Placement,
    least: Capacity,
) -> Option<(Capacity, Footprint)> {
    let reserved = demands.context.unwrap_or(FIRST_POSITIONS.min(least.context));
    let fitting = |context: usize| {
        let capacity =
            Capacity { reserved: if demands.is_encoder { context } else { reserved }, ..demands.capacity(context) };
        // A cache that is more than a GPU can bind is an error.
        let footprint = sizer(capacity).ok()?;
        let costs = Costs::of_each_device(&footprint, placement);
        let mut bytes = Vec::from_iter(costs.iter().map(|costs| costs.peak(|keeping| keeping.share(capacity))));
        if context > least.context {
            *bytes.last_mut()? += CHECKPOINTS as u64 * footprint.checkpoint_bytes(&placement.targets);
        }
        machine.holds(&bytes).then_some((capacity, footprint))
    };
    let most = demands.model_context.min(MAX_CONTEXT).max(least.context);
    fitting(most).or_else(|| fitting(longest(least.context..most, |context| fitting(context).is_some())))
}

/// The longest multiple of a page within `contexts` that `fits`, or else their start. If one fits, all shorter ones must.
pub fn longest(contexts: std::ops::Range<usize>, fits: impl Fn(usize) -> bool) -> usize {
    let mut pages = contexts.start / PAGE..contexts.end.div_ceil(PAGE);
    while pages.len() > 1 {
        let middle = pages.start.midpoint(pages.end);
        pages = if fits(middle * PAGE) { middle..pages.end } else { pages.start..middle };
    }
    contexts.start.max(pages.start * PAGE)
}
