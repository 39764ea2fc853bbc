//! Turns dispatches into submissions of bounded length, and follows them until they are done.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::cache::Cache;
use super::context::{Context, Submission};
use super::pace::Pace;
use super::schedule::{CacheAt, Launch};
use super::stopwatch::Stopwatch;
use super::work::{Extent, Work};
use crate::Result;
use crate::program::Sequence;

/// A launch with its pipeline and its buffers bound.
pub struct Dispatch {
    pub launch: Launch,
    pub pipeline: wgpu::ComputePipeline,
    pub group: wgpu::BindGroup,
}

/// One use of a dispatch.
pub struct Command<'a> {
    pub dispatch: &'a Dispatch,
    pub cache: Option<&'a wgpu::BindGroup>,
    pub work: Work,
}

impl Command<'_> {
    pub fn record(&self, pass: &mut wgpu::ComputePass<'_>) {
        pass.set_pipeline(&self.dispatch.pipeline);
        pass.set_bind_group(0, &self.dispatch.group, &[]);
        if let Some(cache) = self.cache {
            pass.set_bind_group(1, cache, &[]);
        }
        let [x, y, z] = self.work.grid;
        pass.dispatch_workgroups(x, y, z);
    }
}

pub struct Recorder {
    pub pace: Pace,
    pub stopwatch: Option<Stopwatch>,
    /// Oldest first, each with its cost.
    in_flight: VecDeque<(Submission, u64)>,
}

impl Recorder {
    pub fn new() -> Self {
        Self { pace: Pace::new(Instant::now()), stopwatch: None, in_flight: VecDeque::new() }
    }

    /// Submits what is in `encoder`, then `commands`, then what `finish` records. Returns the last submission's number.
    pub fn submit(
        &mut self,
        context: &Context,
        mut encoder: wgpu::CommandEncoder,
        mut commands: &[Command<'_>],
        finish: impl FnOnce(&mut wgpu::CommandEncoder) -> Result<()>,
    ) -> Result<u64> {
        let mut finish = Some(finish);
        loop {
            let (now, later) = commands.split_at(self.fitting(commands));
            match &mut self.stopwatch {
                Some(stopwatch) => stopwatch.record(context, &mut encoder, now)?,
                None => {
                    let mut pass = encoder.begin_compute_pass(&Default::default());
                    now.iter().for_each(|command| command.record(&mut pass));
                }
            }
            if let Some(finish) = finish.take_if(|_| later.is_empty()) {
                finish(&mut encoder)?;
            }
            let number = self.send(context, encoder, now.iter().map(|command| command.work.cost).sum())?;
            if let Some(mut stopwatch) = self.stopwatch.take() {
                self.wait(context, number)?;
                stopwatch.collect(context, now)?;
                self.stopwatch = Some(stopwatch);
            }
            if later.is_empty() {
                return Ok(number);
            }
            (commands, encoder) = (later, context.device.create_command_encoder(&Default::default()));
        }
    }

    /// How many of `commands` go in one submission. One that is over budget by itself goes all the same.
    fn fitting(&self, commands: &[Command<'_>]) -> usize {
        let (budget, mut cost) = (self.pace.submission_budget(), 0);
        let fits = |command: &&Command<'_>| {
            let is_first = cost == 0;
            cost += command.work.cost;
            is_first || cost <= budget
        };
        commands.iter().take(Stopwatch::MOST_COMMANDS).take_while(fits).count()
    }

    fn send(&mut self, context: &Context, encoder: wgpu::CommandEncoder, cost: u64) -> Result<u64> {
        let commands = encoder.finish();
        if self.in_flight.is_empty() {
            self.pace.started(Instant::now());
        }
        let submission = context.submit(commands)?;
        let number = submission.number;
        self.in_flight.push_back((submission, cost));
        Ok(number)
    }

    /// Returns once submission `number` is done.
    pub fn wait(&mut self, context: &Context, number: u64) -> Result<()> {
        /// A wait longer than this was for the device, and not just the cost of asking.
        const ASKING: Duration = Duration::from_millis(1);
        while let Some((submission, cost)) = self.in_flight.front().filter(|(first, _)| first.number <= number) {
            let asked = Instant::now();
            context.wait(submission)?;
            let now = Instant::now();
            self.pace.finished(*cost, now - asked > ASKING, now);
            self.in_flight.pop_front();
        }
        Ok(())
    }
}

/// The commands that run `dispatches` on a step.
pub fn commands_for<'a>(dispatches: &'a [Dispatch], sequences: &'a [Sequence<'_, Cache>]) -> Vec<Command<'a>> {
    let whole = Extent { tokens: sequences.iter().map(|sequence| sequence.tokens).sum(), position: 0 };
    let command =
        |dispatch: &'a Dispatch, cache, extent| Some(Command { dispatch, cache, work: dispatch.launch.work(extent)? });
    let mut commands = Vec::with_capacity(dispatches.len());
    for run in dispatches.chunk_by(|a, b| a.launch.cache == b.launch.cache) {
        let Some(CacheAt { stage, piece }) = run[0].launch.cache else {
            commands.extend(run.iter().filter_map(|dispatch| command(dispatch, None, whole)));
            continue;
        };
        // A sequence's dispatches stay together, since all sequences share the buffer of partial results.
        for sequence in sequences {
            let cache = &sequence.cache.pieces[&stage][piece].group;
            commands.extend(run.iter().filter_map(|dispatch| command(dispatch, Some(cache), Extent::of(sequence))));
        }
    }
    commands
}
