//! Times styles against each other on a model's own weights.

use crate::Result;
use crate::gpu::check::{batch_of, noise};
use crate::gpu::execute::executor::Executor;
use crate::gpu::execute::inputs::{Inputs, Start};
use crate::gpu::lower::choose::Styles;
use crate::gpu::lower::launch::{self, Launch, Mode};
use crate::gpu::lower::layout::LoweredOp;
use crate::gpu::lower::work::WorkLists;
use crate::gpu::queue::transfer::TransferBuffers;
use crate::platform::Instant;
use crate::program::{Arithmetic, Output};

/// The first candidate stands unless another is this much faster, which is more than the noise.
const MARGIN: f64 = 0.97;

pub struct Race {
    tokens: usize,
    /// The launches of each candidate.
    courses: Vec<Vec<Launch>>,
    /// Each candidate's best time.
    seconds: Vec<f64>,
    residual: Vec<f32>,
    transfers: TransferBuffers,
}

impl Race {
    /// Prepares to time `candidates` on a step of up to `tokens`.
    pub fn new(executor: &mut Executor, candidates: &[Styles], tokens: usize) -> Result<Self> {
        executor.styles = candidates[0];
        let tokens =
            executor.step_limit(std::slice::from_ref(&(0..tokens)), tokens, Arithmetic::for_tokens(tokens), None)?;
        Ok(Self {
            tokens,
            courses: courses(executor, candidates, tokens),
            seconds: vec![f64::INFINITY; candidates.len()],
            // Rows that were all alike would all choose the same experts.
            residual: noise(7, tokens * executor.width),
            transfers: TransferBuffers::new(&executor.context)?,
        })
    }

    /// Times the candidate at `index` once.
    pub fn run(&mut self, executor: &mut Executor, index: usize) -> Result<()> {
        let (course, tokens) = (&self.courses[index], self.tokens);
        executor.pipelines.compile(&executor.context, course.iter().map(|launch| &launch.kernel))?;
        let dispatches = executor.bind(course.clone(), 0)?;
        let outputs = &[Output { sequence: 0, row: 0, draw: None }];
        let inputs = Inputs { batch: &batch_of(tokens), start: Start::Residual(&self.residual, &[]), outputs };
        let (list, started) =
            (executor.command_list(inputs, &[(&dispatches, tokens)], &mut self.transfers)?, Instant::now());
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
fn courses(executor: &Executor, candidates: &[Styles], tokens: usize) -> Vec<Vec<Launch>> {
    let (mode, mut budget) = (Mode::of(tokens), executor.recorder.pace.submission_budget() / 2);
    let (batch, mut lists) = (batch_of(tokens), vec![Vec::new(); candidates.len()]);
    for (&stage, resident) in executor.resident.stages.iter().filter(|(_, resident)| !resident.is_streamed()) {
        if budget == 0 && lists[0].len() >= 4 || stage == executor.output_stage && mode == Mode::Many {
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
