//! Turns dispatches into submissions of bounded length, and follows them until they are done.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::context::{Context, Submission};
use super::pace::Pace;
use super::schedule::{Launch, Work};
use crate::Result;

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
    /// Oldest first, each with its cost.
    in_flight: VecDeque<(Submission, u64)>,
}

impl Recorder {
    pub fn new() -> Self {
        Self { pace: Pace::new(Instant::now()), in_flight: VecDeque::new() }
    }

    /// Submits what is in `encoder`, then `commands`, then what `finish` records. Returns the last submission's number.
    pub fn submit(
        &mut self,
        context: &Context,
        mut encoder: wgpu::CommandEncoder,
        mut commands: &[Command<'_>],
        finish: impl FnOnce(&mut wgpu::CommandEncoder) -> Result<()>,
    ) -> Result<u64> {
        let budget = self.pace.submission_budget();
        loop {
            let mut cost = 0;
            let mut pass = encoder.begin_compute_pass(&Default::default());
            while let [command, rest @ ..] = commands
                && (cost == 0 || cost + command.work.cost <= budget)
            {
                command.record(&mut pass);
                (cost, commands) = (cost + command.work.cost, rest);
            }
            drop(pass);
            if commands.is_empty() {
                finish(&mut encoder)?;
                return self.send(context, encoder, cost);
            }
            let full = std::mem::replace(&mut encoder, context.device.create_command_encoder(&Default::default()));
            self.send(context, full, cost)?;
        }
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
