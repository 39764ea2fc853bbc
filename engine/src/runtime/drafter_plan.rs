//! Finds room for a model's drafter that no layer of the model wants.

use onecopy_loader::gguf::Gguf;

use super::planner::Planner;
use crate::plan::{DrafterKind, DrafterPlan, FIRST_POSITIONS, Plan, Target, USUAL_CONTEXT};
use crate::program::Program;
use crate::{Draft, Options, Projector, Result};

impl Planner<'_> {
    /// The model's plan, with its drafter if there is the room.
    pub(super) fn plan_with_drafter(&self) -> Result<Plan> {
        let without_head = || Program { head: None, ..self.program.clone() };
        let Some(drafter) = self.drafter.clone() else { return self.plan_on(&self.program, &[]) };
        let left_out = |why: &dyn ToString| {
            let drafter = Some(drafter.clone().left_out(why.to_string()));
            Ok(Plan { drafter, ..self.plan_on(&without_head(), &[])? })
        };
        let planned = match (&drafter.left_out, &self.options.draft) {
            (Some(why), _) => return left_out(why),
            (None, Draft::Model(file)) if drafter.kind == DrafterKind::Model => self.plan_beside_model(file),
            (None, _) => self.plan_on(&self.program, &[]).map(|plan| self.with_head(plan, drafter.kind)),
        };
        planned.or_else(|error| left_out(&error))
    }

    fn with_head(&self, plan: Plan, kind: DrafterKind) -> Plan {
        let first = self.program.stages.len();
        let weights =
            self.program.all_stages().enumerate().skip(first).filter(|&(at, _)| self.program.lender(at).is_none());
        let bytes = weights.flat_map(|(_, stage)| stage.matrices()).map(|matrix| matrix.bytes()).sum();
        let device = Some(self.name_of(plan.placement.targets[first]));
        Plan { drafter: Some(DrafterPlan { device, bytes, ..DrafterPlan::of(kind) }), ..plan }
    }

    /// A small model goes whole on the best GPU, or else on the CPU, if the model's layers then stay where they were.
    fn plan_beside_model(&self, file: &Gguf) -> Result<Plan> {
        let alone = self.plan_on(&self.program, &[])?;
        let on = |target: Target| {
            let options = self.options_for_drafter(target);
            let own = self.for_drafter(file.header(), &options).and_then(|planner| planner.plan()).ok()?;
            let plan = self.plan_on(&self.program, &own.reserved_by_device()).ok()?;
            let (device, bytes) = (Some(self.name_of(target)), own.reserved_bytes());
            let drafter =
                Some(DrafterPlan { device, bytes, own: Some(own.into()), ..DrafterPlan::of(DrafterKind::Model) });
            (plan.placement == alone.placement && plan.context >= alone.context.min(USUAL_CONTEXT))
                .then_some(Plan { drafter, ..plan })
        };
        let has_gpu = alone.placement.targets.contains(&Target::Gpu(0));
        let targets = [has_gpu.then_some(Target::Gpu(0)), self.options.spill.then_some(Target::Cpu)];
        targets.into_iter().flatten().find_map(on).ok_or_else(DrafterPlan::no_room)
    }

    /// How a small model is loaded. Its context is taken as it fills.
    pub fn options_for_drafter(&self, target: Target) -> Options {
        let mut gpus = if target == Target::Cpu { Vec::new() } else { self.options.gpus[..1].to_vec() };
        // It draws on the model's own budget.
        gpus.iter_mut().flat_map(|gpu| &mut gpu.budget).for_each(|budget| budget.number = self.budgets[0]);
        let Options { batch, cache_type, headroom, gpu_overhead, threads, tune, matmul, .. } = *self.options;
        Options {
            spill: gpus.is_empty(),
            gpus,
            context: Some(FIRST_POSITIONS),
            outgrows_context: true,
            draft: Draft::Off,
            projector: Projector::Off,
            tuning_folder: self.options.tuning_folder.clone(),
            batch,
            cache_type,
            headroom,
            gpu_overhead,
            threads,
            tune,
            matmul,
            ..Options::default()
        }
    }

    fn name_of(&self, target: Target) -> String {
        if let Target::Gpu(index) = target { self.options.gpus[index].info.name.clone() } else { "CPU".into() }
    }
}
