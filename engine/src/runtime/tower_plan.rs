//! Finds where a vision tower can run. It is planned as an encoder of its own, whole on one device.

use super::planner::Planner;
use crate::device::Gpu;
use crate::plan::{Overflow, Plan, Target, TowerPlan};
use crate::program::Tower;
use crate::{CacheType, Draft, Error, Options, Projector, Result};

/// Plans `tower` with `options` that [`Planner::options_for_tower`] gave, beside these bytes on each of their devices.
/// Also returns the options that the plan is for, which have no GPU if its buffers are more than one can bind.
pub fn place(
    tower: &Tower,
    options: &Options,
    beside: &[u64],
    planner: impl for<'a> Fn(&'a Options) -> Result<Planner<'a>>,
) -> Result<(TowerPlan, Options)> {
    let (plan, options, unbound) = match planner(options)?.plan_on(&tower.program, beside) {
        Err(Error::InvalidOption(_)) if options.spill && !options.gpus.is_empty() => {
            let options = Options { gpus: Vec::new(), ..options.clone() };
            let plan = planner(&options)?.plan_on(&tower.program, &beside[beside.len().saturating_sub(1)..])?;
            (plan, options, true)
        }
        plan => (plan?, options.clone(), false),
    };
    let mut own = describe(tower, &plan, &options);
    own.on_cpu_because =
        unbound.then(|| "the GPU cannot bind its buffers for so many tokens an image".into()).or(own.on_cpu_because);
    Ok((own, options))
}

/// What a tower's own `plan` comes to.
pub fn describe(tower: &Tower, plan: &Plan, options: &Options) -> TowerPlan {
    let (device, on_cpu_because) = match (plan.placement.targets[1], options.gpus.first()) {
        (Target::Gpu(index), _) => (options.gpus[index].info.name.clone(), None),
        (Target::Cpu, best) => {
            let short = best.filter(|_| options.gpu_layers != Some(0)).zip(plan.overflow);
            let why = |(gpu, overflow): (&Gpu, Overflow)| {
                format!("{} is {} MiB short for it", gpu.info.name, overflow.missing_bytes.div_ceil(1 << 20))
            };
            ("CPU".into(), short.map(why))
        }
    };
    let image_tokens = tower.design.layout.most_tokens();
    TowerPlan { device: Some(device), bytes: plan.reserved_bytes(), image_tokens, on_cpu_because, left_out: None }
}

impl Planner<'_> {
    /// Where the tower would go, if the first image came before the model that has this `plan` had grown.
    pub(super) fn plan_tower(&self, plan: &Plan) -> Option<TowerPlan> {
        let planned = self.tower.clone()?.and_then(|tower| {
            let (mut options, beside) = (self.options_for_tower(&tower), plan.reserved_by_device());
            // The model's transfers will count against a budget too.
            for budget in options.gpus.iter_mut().filter_map(|gpu| gpu.budget.as_mut()) {
                budget.bytes = budget.bytes.saturating_sub(self.transfer_bytes);
            }
            place(&tower, &options, &beside, |options| self.for_tower(&tower, options))
                .map_err(|error| error.to_string())
        });
        Some(planned.map_or_else(TowerPlan::left_out, |(own, _)| own))
    }

    /// A tower keeps off the GPUs if its model was asked to, and draws on that model's budgets.
    pub fn options_for_tower(&self, tower: &Tower) -> Options {
        let mut gpus = self.options.gpus.clone();
        for (gpu, &number) in gpus.iter_mut().zip(&self.budgets) {
            gpu.budget.iter_mut().for_each(|budget| budget.number = number);
        }
        Options {
            gpus,
            context: Some(tower.program.context),
            outgrows_context: false,
            cache_type: CacheType::F16,
            gpu_layers: self.options.gpu_layers.filter(|&layers| layers == 0),
            cpu_expert_layers: 0,
            draft: Draft::Off,
            projector: Projector::Off,
            prompt_cache: None,
            ..self.options.clone()
        }
    }
}
