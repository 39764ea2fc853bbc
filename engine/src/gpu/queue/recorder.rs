//! Queues a device's work, submits it in slices of bounded length, and follows those until they are done.
//!
//! Nothing is submitted until somebody [waits](Recorder::wait), or [releases](Recorder::release) a frame's worth.

use std::collections::VecDeque;
use std::task::Poll;
use std::time::Duration;

use super::command::{Command, CommandList};
use super::forecast::{CostByKind, Forecast};
use super::pace::Pace;
use super::stopwatch::Stopwatch;
use super::timestamps::Timestamps;
use crate::gpu::device::context::{Context, Submission};
use crate::platform::Instant;
use crate::{Error, Result};

/// Names a command list by how many had been queued, itself included.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ListNumber(u64);

/// One submission: all or part of a command list.
struct Slice {
    submission: Submission,
    cost: u64,
    by_kind: CostByKind,
    timestamps: Option<Timestamps>,
    ends_list: bool,
}

pub struct Recorder {
    pub pace: Pace,
    pub forecast: Forecast,
    pub stopwatch: Option<Stopwatch>,
    /// The lists that are not wholly submitted. The oldest is first, here and in `in_flight`.
    queue: VecDeque<CommandList>,
    in_flight: VecDeque<Slice>,
    queued: ListNumber,
    finished: ListNumber,
    /// What [`Self::status`] was last asked about.
    awaited: ListNumber,
    spare_timestamps: Vec<Timestamps>,
    /// Sessions count on what was queued, so after one failure nothing on the device can be trusted.
    failure: Option<Error>,
}

impl Recorder {
    pub fn new() -> Self {
        Self {
            pace: Pace::new(Instant::now()),
            forecast: Forecast::default(),
            stopwatch: None,
            queue: VecDeque::new(),
            in_flight: VecDeque::new(),
            queued: ListNumber::default(),
            finished: ListNumber::default(),
            awaited: ListNumber::default(),
            spare_timestamps: Vec::new(),
            failure: None,
        }
    }

    pub fn enqueue(&mut self, list: CommandList) -> Result<ListNumber> {
        self.failure.clone().map_or(Ok(()), Err)?;
        self.queue.push_back(list);
        self.queued.0 += 1;
        Ok(self.queued)
    }

    /// Whether the list is known to be done. The device is not asked.
    pub fn status(&mut self, list: ListNumber) -> Poll<Result<()>> {
        self.awaited = list;
        match &self.failure {
            _ if list <= self.finished => Poll::Ready(Ok(())),
            Some(failure) => Poll::Ready(Err(failure.clone())),
            None => Poll::Pending,
        }
    }

    /// Queues `list`, and returns once it is done.
    pub fn run(&mut self, context: &Context, list: CommandList) -> Result<()> {
        self.awaited = self.enqueue(list)?;
        self.wait(context);
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Submits everything, and returns once the list that [`Self::status`] was last asked about is done or has failed.
    pub fn wait(&mut self, context: &Context) {
        // Finished slices are retired first, or the time since a step was abandoned would be taken for slowness.
        self.look(context);
        self.attempt(context, |this| {
            while let Some(list) = this.queue.front() {
                let count = fitting(&list.commands, this.pace.submission_budget() as f64, |c| c.workload.cost as f64);
                this.submit(context, count, false)?;
            }
            while this.finished < this.awaited {
                this.wait_for_oldest(context)?;
            }
            Ok(())
        });
    }

    /// As [`Self::wait`], but slice by slice, so that the forecast learns from each.
    pub fn rehearse(&mut self, context: &Context) {
        /// The length of a slice: long beside a submission's overhead, and short enough to tell kernels apart.
        const SECONDS: f64 = 0.01;
        self.attempt(context, |this| {
            while !this.in_flight.is_empty() {
                this.wait_for_oldest(context)?;
            }
            while let Some(list) = this.queue.front() {
                let count = fitting(&list.commands, SECONDS, |command| this.forecast.seconds(&CostByKind::of(command)));
                let (by_kind, started) = (this.submit(context, count, true)?, Instant::now());
                this.wait_for_oldest(context)?;
                if !Timestamps::exist_on(context) {
                    this.forecast.learn(&by_kind, started.elapsed().as_secs_f64());
                }
            }
            Ok(())
        });
    }

    /// Takes note of what the device has finished, without waiting.
    pub fn look(&mut self, context: &Context) {
        self.attempt(context, |this| {
            while this.in_flight.front().map_or(Ok(false), |slice| context.is_done(&slice.submission))? {
                this.retire_oldest(context, false)?;
            }
            Ok(())
        });
    }

    /// Submits about `allowance` of work, and at least a dispatch, unless the device is more than that behind.
    pub fn release(&mut self, context: &Context, allowance: Duration) {
        let allowance = allowance.as_secs_f64();
        if self.in_flight.iter().map(|slice| self.forecast.seconds(&slice.by_kind)).sum::<f64>() >= allowance {
            return;
        }
        self.attempt(context, |this| {
            let mut left = allowance;
            while let Some(list) = this.queue.front() {
                let seconds = |command: &Command| this.forecast.seconds(&CostByKind::of(command));
                if left < allowance && list.commands.first().is_some_and(|first| seconds(first) > left) {
                    break;
                }
                let by_kind = this.submit(context, fitting(&list.commands, left, seconds), true)?;
                left -= this.forecast.seconds(&by_kind);
            }
            Ok(())
        });
    }

    fn attempt(&mut self, context: &Context, work: impl FnOnce(&mut Self) -> Result<()>) {
        if self.failure.is_none() && self.finished < self.queued {
            self.failure = work(self).err().map(|error| context.fatal(error));
        }
    }

    /// Submits the first `count` commands of the oldest list, and its closing if they are all.
    fn submit(&mut self, context: &Context, count: usize, is_timed: bool) -> Result<CostByKind> {
        let commands = context.checked(0, || self.record_and_submit(context, count, is_timed))?;
        if let Some(mut stopwatch) = self.stopwatch.take() {
            while !self.in_flight.is_empty() {
                self.wait_for_oldest(context)?;
            }
            stopwatch.collect(context, &commands)?;
            self.stopwatch = Some(stopwatch);
        }
        Ok(commands.iter().map(CostByKind::of).sum())
    }

    fn record_and_submit(&mut self, context: &Context, count: usize, is_timed: bool) -> Result<Vec<Command>> {
        let mut list = self.queue.pop_front().expect("a list is queued");
        let commands: Vec<_> = list.commands.drain(..count).collect();
        let new_encoder = || context.device.create_command_encoder(&Default::default());
        let (mut encoder, mut timestamps) = (list.opening.take().unwrap_or_else(new_encoder), None);
        match &mut self.stopwatch {
            _ if commands.is_empty() => {}
            Some(stopwatch) => stopwatch.record(context, &mut encoder, &commands)?,
            None if is_timed && Timestamps::exist_on(context) => {
                let spare = self.spare_timestamps.pop().map_or_else(|| Timestamps::new(context, 1), Ok)?;
                timestamps.insert(spare).record(context, &mut encoder, [&commands[..]])?;
            }
            None => {
                let mut pass = encoder.begin_compute_pass(&Default::default());
                commands.iter().for_each(|command| command.record(&mut pass));
            }
        }
        let ends_list = list.commands.is_empty();
        if !ends_list {
            self.queue.push_front(list);
        } else if let Some(closing) = list.closing {
            closing(&mut encoder);
        }
        let recorded = encoder.finish();
        if self.in_flight.is_empty() {
            self.pace.started(Instant::now());
        }
        let (cost, by_kind) =
            (commands.iter().map(|command| command.workload.cost).sum(), commands.iter().map(CostByKind::of).sum());
        self.in_flight.push_back(Slice { submission: context.submit(recorded)?, cost, by_kind, timestamps, ends_list });
        Ok(commands)
    }

    fn wait_for_oldest(&mut self, context: &Context) -> Result<()> {
        /// A wait longer than this was for the device, and not just the cost of asking.
        const ASKING: Duration = Duration::from_millis(1);
        let asked = Instant::now();
        context.wait(&self.in_flight[0].submission)?;
        self.retire_oldest(context, asked.elapsed() > ASKING)
    }

    fn retire_oldest(&mut self, context: &Context, waited: bool) -> Result<()> {
        let slice = self.in_flight.pop_front().expect("a slice is in flight");
        self.pace.finished(slice.cost, waited, Instant::now());
        if let Some(mut timestamps) = slice.timestamps {
            self.forecast.learn(&slice.by_kind, timestamps.read(context)?[0]);
            self.spare_timestamps.push(timestamps);
        }
        self.finished.0 += u64::from(slice.ends_list);
        Ok(())
    }
}

/// How many of `commands` go in one submission. One that is over `budget` by itself goes all the same.
fn fitting(commands: &[Command], budget: f64, measure: impl Fn(&Command) -> f64) -> usize {
    let mut total = 0.0;
    let fits = |command: &&Command| {
        let is_first = total == 0.0;
        total += measure(command);
        is_first || total <= budget
    };
    commands.iter().take(Stopwatch::MOST_COMMANDS).take_while(fits).count()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::lower::profile::Profile;

    #[test]
    fn the_time_after_a_list_that_nobody_waited_for_is_not_counted_as_work() {
        let gpu = crate::testing::gpu();
        let (context, mut recorder) = (Context::open(&gpu, Profile::of(&gpu)).unwrap(), Recorder::new());
        let empty = || CommandList { opening: None, commands: Vec::new(), closing: None };
        recorder.enqueue(empty()).unwrap();
        recorder.release(&context, Duration::from_millis(1));
        context.wait(&recorder.in_flight[0].submission).unwrap();
        let resumed = Instant::now();
        recorder.run(&context, empty()).unwrap();
        assert!(recorder.pace.since() >= resumed);
    }
}
