//! Runs a loaded model's own kernels on made-up inputs, and compares them with `f64` arithmetic on the file's weights.
//!
//! The first use of a device, `doctor` and the tests all come through here.

mod attention;
mod halves;
mod projection;
mod recurrence;
mod rows;
mod sampling;
#[cfg(test)]
pub mod tests;
mod trial;
mod workbench;

use std::collections::HashSet;

use onecopy_loader::gguf::Gguf;
use onecopy_shaders::Kernel;
use serde::Serialize;

use self::trial::Trial;
pub(super) use self::trial::{batch_of, noise};
pub use self::workbench::Workbench;
use crate::Result;
use crate::gpu::execute::executor::Executor;
use crate::gpu::lower::fused::{Attend, KeySource};
use crate::gpu::lower::launch::{self, Launch, Mode};
use crate::gpu::lower::layout::LoweredOp;
use crate::gpu::lower::styles::Styles;
use crate::gpu::queue::transfer::TransferBuffers;

/// How one kernel's results compare with exact arithmetic.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct KernelCheck {
    /// The kernel's name, formats and shape.
    pub kernel: String,
    /// The largest error of any token, relative to the size of its results. It is 1 or more for a result that is not
    /// finite or is written out of place.
    pub error: f64,
    /// The largest error that the kernel's arithmetic accounts for.
    pub tolerance: f64,
}

impl KernelCheck {
    /// Whether the error is within the tolerance.
    pub fn passed(&self) -> bool {
        self.error <= self.tolerance
    }
}

/// Launches that can be checked together.
#[derive(Debug, Clone)]
pub struct Subject {
    /// The indices of a stage and of one of its lowered ops, or `None` for sampling.
    lowered: Option<(usize, usize)>,
    mode: Mode,
    /// The launches that must run first: the sorting of choices of experts, or the filling of another layer's cache.
    prelude: Vec<Launch>,
    pub launches: Vec<Launch>,
}

impl Subject {
    pub fn kernels(&self) -> Vec<&Kernel> {
        self.prelude.iter().chain(&self.launches).map(|launch| &launch.kernel).collect()
    }
}

/// Which kernels to list.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Group {
    MatVec,
    Matmul,
    Attention,
    /// The kernels that are the same in every style.
    Fixed,
}

impl Group {
    /// The groups that have variants, in the order of [`Styles::supported`].
    pub const VARIED: [Self; 3] = [Self::MatVec, Self::Matmul, Self::Attention];
}

impl Executor {
    /// Every kernel of `group` that a step could use under `styles`, once.
    pub(super) fn subjects(&self, group: Group, styles: Styles) -> Vec<Subject> {
        let reachable = |mode: &&Mode| **mode <= Mode::of(self.capacity.batch);
        let mut subjects = Vec::new();
        for (&stage, resident) in &self.resident.stages {
            for (index, lowered) in resident.layout.ops.iter().enumerate() {
                let modes: &[_] = match (group, lowered) {
                    (Group::MatVec, _) if resident.is_streamed() => &[],
                    (Group::MatVec, LoweredOp::Project { .. }) if stage >= self.end_of_batched => &[Mode::One],
                    (Group::Matmul | Group::Attention, _) if stage >= self.end_of_batched => &[],
                    (Group::MatVec, LoweredOp::Project { .. }) => &Mode::ALL[..2],
                    (Group::Matmul, LoweredOp::Project { .. }) if stage != self.output_stage => &Mode::ALL[2..],
                    (Group::Attention, LoweredOp::Attend { .. }) => &Mode::ALL[2..],
                    (Group::Fixed, LoweredOp::Project { .. }) => &[],
                    // Routing's sort depends on the style, and is checked with the matmuls.
                    (Group::Fixed, LoweredOp::Route { .. }) => &[Mode::One],
                    (Group::Fixed, LoweredOp::Attend { .. }) => &[Mode::of(self.capacity.batch).min(Mode::Few)],
                    (Group::Fixed, LoweredOp::Recur { .. }) => &Mode::ALL,
                    (Group::Fixed, _) => &[Mode::of(self.capacity.batch)],
                    _ => &[],
                };
                // Where two modes have the same kernels, the one with more tokens is kept.
                subjects.extend(modes.iter().rev().filter(reachable).map(|&mode| Subject {
                    lowered: Some((stage, index)),
                    mode,
                    prelude: self.prelude(lowered, mode, styles),
                    launches: launch::launches(lowered, stage, mode, styles, &self.context.profile),
                }));
            }
        }
        if group == Group::Fixed
            && self.resident.stages.get(&self.output_stage).is_some_and(|own| !own.layout.ops.is_empty())
        {
            subjects.push(Subject {
                lowered: None,
                mode: Mode::One,
                prelude: Vec::new(),
                launches: launch::sampling(self.vocabulary as u32, true),
            });
        }
        let mut seen = HashSet::new();
        subjects.retain(|subject| seen.insert(subject.kernels().into_iter().cloned().collect::<Vec<_>>()));
        subjects
    }

    fn prelude(&self, lowered: &LoweredOp, mode: Mode, styles: Styles) -> Vec<Launch> {
        match lowered {
            LoweredOp::Project { op, .. } if mode.is_matmul() => {
                let sorted = op.routed.iter().filter(|routed| !routed.routing.is_by_head);
                sorted.map(|routed| launch::group(routed.routing, styles)).collect()
            }
            LoweredOp::Attend { op: Attend { keys: KeySource::CacheOf { stage }, .. }, .. } => {
                launch::launches(self.attention_of(*stage).0, *stage, mode, styles, &self.context.profile)
            }
            _ => Vec::new(),
        }
    }

    fn attention_of(&self, stage: usize) -> (&LoweredOp, &Attend) {
        let found = self.resident.stages[&stage].layout.ops.iter().find_map(|lowered| match lowered {
            LoweredOp::Attend { op, .. } => Some((lowered, op)),
            _ => None,
        });
        found.expect("a stage whose cache is shared has attention")
    }

    /// Checks each of `subjects`. Scratch and the first pages of the pools are left holding rubbish.
    pub(super) fn check(&mut self, subjects: &[Subject], file: &Gguf) -> Result<Vec<KernelCheck>> {
        self.pipelines.compile(&self.context, subjects.iter().flat_map(Subject::kernels))?;
        let mut transfers = TransferBuffers::new(&self.context)?;
        let check = |subject: &Subject| {
            let (prelude, dispatches) =
                (&self.bind(subject.prelude.clone(), 0)?, &self.bind(subject.launches.clone(), 0)?);
            let lowered = subject.lowered.map(|(stage, index)| self.resident.stages[&stage].layout.ops[index].clone());
            let trial = &mut Trial { executor: self, transfers: &mut transfers, dispatches, prelude, file };
            match &lowered {
                Some(LoweredOp::Embed { table, .. }) => projection::check_embed(trial, table),
                Some(LoweredOp::Project { op, .. }) => projection::check(trial, op, subject.mode),
                Some(LoweredOp::Attend { op, keeping, .. }) => {
                    let owner = match op.keys {
                        KeySource::Columns { .. } => op.clone(),
                        KeySource::CacheOf { stage } => trial.executor.attention_of(stage).1.clone(),
                    };
                    attention::check(trial, op, &owner, *keeping)
                }
                Some(LoweredOp::Recur { op, .. }) => recurrence::check(trial, op),
                Some(LoweredOp::Route { op, .. }) => rows::check_route(trial, op),
                Some(LoweredOp::Formula { op, .. }) => rows::check_formula(trial, op),
                None => sampling::check(trial),
            }
        };
        subjects.iter().map(check).collect()
    }
}
