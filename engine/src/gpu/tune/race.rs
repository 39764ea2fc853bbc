//! Times styles against each other on a model's own weights.

use crate::Result;
use crate::gpu::check::{Group, batch_of, noise};
use crate::gpu::execute::executor::Executor;
use crate::gpu::execute::inputs::{Inputs, Start};
use crate::gpu::lower::fused::ScratchSlot;
use crate::gpu::lower::launch::{self, Launch, Mode};
use crate::gpu::lower::layout::LoweredOp;
use crate::gpu::lower::styles::Styles;
use crate::gpu::lower::work::WorkLists;
use crate::gpu::queue::transfer::TransferBuffers;
use crate::platform::Instant;
use crate::program::{Arithmetic, Batch, Output, Sequence};

/// The first candidate stands unless another is this much faster, which is more than the noise.
const MARGIN: f64 = 0.97;
/// The positions that attention is timed over, where the context has that many.
const DEPTH: usize = 2048;

pub struct Race {
    batch: Batch,
    /// The launches of each candidate.
    courses: Vec<Vec<Launch>>,
    /// Each candidate's best time.
    seconds: Vec<f64>,
    /// Where the course finds its input, and the numbers there.
    input: (ScratchSlot, Vec<f32>),
    transfers: TransferBuffers,
}

impl Race {
    /// Prepares to time the `candidates` of `group` on a step of up to `tokens`. The executor's own styles must be right.
    pub fn new(executor: &mut Executor, group: Group, candidates: &[Styles], tokens: usize) -> Result<Self> {
        // A slow device takes fewer tokens, but the kernels are still those for all of them.
        let mode = Mode::of(tokens);
        let end = if group == Group::Attention { DEPTH.min(executor.capacity.context) } else { tokens };
        let start = end.saturating_sub(tokens);
        let tokens = executor.step_limit(
            std::slice::from_ref(&(start..end)),
            end - start,
            Arithmetic::for_tokens(tokens),
            None,
        )?;
        let (mut batch, mut input) = (batch_of(tokens), (ScratchSlot::Residual, executor.width));
        let courses = if group == Group::Attention {
            let mut held = executor.resident.stages.iter().filter(|(_, resident)| !resident.is_streamed());
            let attention = held.find_map(|(&stage, resident)| {
                resident.layout.ops.iter().find_map(|lowered| match lowered {
                    LoweredOp::Attend { op, keeping, .. } => Some((stage, lowered, op.query, *keeping)),
                    _ => None,
                })
            });
            let launches = |&styles| {
                let Some((stage, lowered, query, keeping)) = attention else { return Vec::new() };
                // Every position is in the first page, which the step itself fills.
                batch = Batch::of(Sequence::in_first_pages(start..start + tokens, [keeping]));
                batch.sequences[0].pages.tables[0].pages.fill(0);
                input = (query.slot, query.width);
                launch::launches(lowered, stage, mode, styles, &executor.context.profile)
            };
            candidates.iter().map(launches).collect()
        } else {
            projections(executor, candidates, mode, tokens)
        };
        Ok(Self {
            batch,
            courses,
            seconds: vec![f64::INFINITY; candidates.len()],
            // Rows that were all alike would all choose the same experts.
            input: (input.0, noise(7, tokens * input.1)),
            transfers: TransferBuffers::new(&executor.context)?,
        })
    }

    /// Times the candidate at `index` once.
    pub fn run(&mut self, executor: &mut Executor, index: usize) -> Result<()> {
        let (course, batch) = (&self.courses[index], &self.batch);
        executor.pipelines.compile(&executor.context, course.iter().map(|launch| &launch.kernel))?;
        let dispatches = executor.bind(course.clone(), 0)?;
        let outputs = &[Output { sequence: 0, row: 0, draw: None }];
        let inputs = Inputs { batch, start: Start::Scratch(&[(self.input.0, &self.input.1)]), outputs };
        // The input is sent first, since a bus can take longer over it than the kernels do.
        let upload = executor.command_list(inputs, &[], &mut self.transfers)?;
        executor.recorder.run(&executor.context, upload)?;
        let (inputs, sections) = (Inputs { start: Start::Scratch(&[]), ..inputs }, [(&dispatches[..], batch.rows())]);
        let list = executor.command_list(inputs, &sections, &mut self.transfers)?;
        let started = executor.context.in_turn(Instant::now);
        executor.recorder.run(&executor.context, list)?;
        self.seconds[index] = self.seconds[index].min(started.elapsed().as_secs_f64());
        Ok(())
    }

    pub fn winner(&self) -> usize {
        winner(&self.seconds)
    }
}

/// For each candidate, the projections of as many stages as make a short submission. They all have different weights,
/// so no cache holds them. The output stage, which would outweigh a layer or two, comes in only after all layers.
fn projections(executor: &Executor, candidates: &[Styles], mode: Mode, tokens: usize) -> Vec<Vec<Launch>> {
    let mut budget = executor.recorder.pace.submission_budget() / 2;
    let (batch, mut lists) = (batch_of(tokens), vec![Vec::new(); candidates.len()]);
    for (&stage, resident) in executor.resident.stages.iter().filter(|(_, resident)| !resident.is_streamed()) {
        if budget == 0 && lists[0].len() >= 4 || stage == executor.output_stage && mode.is_matmul() {
            break;
        }
        for lowered in resident
            .layout
            .ops
            .iter()
            .filter(|lowered| matches!(lowered, LoweredOp::Project { .. } | LoweredOp::Route { .. }))
        {
            let launches = |styles| launch::launches(lowered, stage, mode, styles, &executor.context.profile);
            let workload = launches(candidates[0])
                .into_iter()
                .filter_map(|launch| launch.workload(tokens, 0, &mut WorkLists::new(&batch)));
            budget = budget.saturating_sub(workload.map(|workload| workload.cost).sum());
            lists.iter_mut().zip(candidates).for_each(|(list, &styles)| list.extend(launches(styles)));
        }
    }
    lists
}

fn winner(seconds: &[f64]) -> usize {
    let fastest = (0..seconds.len()).min_by(|&a, &b| seconds[a].total_cmp(&seconds[b])).unwrap_or(0);
    if seconds[fastest] < seconds[0] * MARGIN { fastest } else { 0 }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_rule_loses_only_by_a_margin() {
        assert_eq!(super::winner(&[1.0, 0.99, 1.2]), 0);
        assert_eq!(super::winner(&[1.0, 0.9, 0.8]), 2);
    }
}
