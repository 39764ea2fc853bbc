//! Queues a device's work, submits it in slices of bounded length, and follows those until they are done.
//!
//! Nothing is submitted until somebody [waits](Recorder::wait), [flushes](Recorder::flush), or [releases](Recorder::release) a frame's worth.

use std::collections::VecDeque;
use std::task::Poll;
use std::time::Duration;

use super::command::{Command, CommandList};
use super::forecast::{CostByKind, Forecast};
use super::pace::Pace;
use super::stopwatch::Stopwatch;
use super::timestamps::Timestamps;
use crate::gpu::device::context::{Context, Submission};
use crate::platform::{CAN_WAIT, Instant};
use crate::{Error, Result};

/// Names a command list by how many had been queued, itself included.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ListNumber(u64);

/// All or part of one command list, which has been recorded.
struct Slice {
    commands: Vec<Command>,
    by_kind: CostByKind,
    recorded: wgpu::CommandBuffer,
    timestamps: Option<Timestamps>,
    ends_list: bool,
}

/// The slices of one submission, while the device has them.
struct InFlight {
    submission: Submission,
    cost: u64,
    /// Each slice's costs, with its timestamps if it is timed.
    slices: Vec<(CostByKind, Option<Timestamps>)>,
    ended_lists: u64,
    /// Whether it shares its time with a stream's uploads, and so cannot show that the device is slow.
    is_streamed: bool,
}

pub struct Recorder {
    pub pace: Pace,
    pub forecast: Forecast,
    pub stopwatch: Option<Stopwatch>,
    /// The lists that are not wholly submitted. The oldest is first, here and in `in_flight`.
    queue: VecDeque<CommandList>,
    in_flight: VecDeque<InFlight>,
    queued: ListNumber,
    finished: ListNumber,
    /// What [`Self::status`] was last asked about.
    awaited: ListNumber,
    spare_timestamps: Vec<Timestamps>,
    /// The slice that a rehearsal has in flight, and when that was submitted.
    rehearsed: Option<(CostByKind, Instant)>,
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
            rehearsed: None,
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

    pub fn has_submitted(&self, list: ListNumber) -> bool {
        list.0 + self.queue.len() as u64 <= self.queued.0
    }

    /// It changes whenever a list is submitted or ends.
    pub fn progress(&self) -> (usize, ListNumber, bool) {
        (self.queue.len(), self.finished, self.failure.is_some())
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
            this.submit_all(context)?;
            while this.finished < this.awaited {
                this.wait_for_oldest(context)?;
            }
            Ok(())
        });
    }

    /// As [`Self::wait`]. A browser cannot wait, so there it only submits everything.
    pub fn wait_if_possible(&mut self, context: &Context) {
        if CAN_WAIT {
            return self.wait(context);
        }
        self.look(context);
        self.attempt(context, |this| this.submit_all(context));
    }

    /// Submits everything, so that the device works while the host prepares more of a stream.
    pub fn flush(&mut self, context: &Context) {
        self.attempt(context, |this| this.submit_all(context));
        self.in_flight.iter_mut().for_each(|submitted| submitted.is_streamed = true);
    }

    fn submit_all(&mut self, context: &Context) -> Result<()> {
        while let Some(list) = self.queue.front() {
            let count = fitting(&list.commands, self.pace.submission_budget() as f64, |c| c.workload.cost as f64);
            let slice = self.record(context, count, false)?;
            self.submit(context, vec![slice])?;
        }
        Ok(())
    }

    /// As [`Self::wait`], but slice by slice, so that the forecast learns from each. In a browser a call takes one.
    pub fn rehearse(&mut self, context: &Context) {
        /// The length of a slice: long beside a submission's overhead, and short enough to tell kernels apart.
        const SECONDS: f64 = 0.01;
        self.attempt(context, |this| {
            loop {
                while let Some(oldest) = this.in_flight.front() {
                    if !CAN_WAIT && !context.is_done(&oldest.submission)? {
                        return Ok(());
                    }
                    this.wait_for_oldest(context)?;
                }
                if let Some((by_kind, started)) = this.rehearsed.take().filter(|_| !Timestamps::exist_on(context)) {
                    this.forecast.learn(&by_kind, started.elapsed().as_secs_f64());
                }
                let Some(list) = this.queue.front() else { return Ok(()) };
                let count = fitting(&list.commands, SECONDS, |command| this.forecast.seconds(&CostByKind::of(command)));
                let slice = this.record(context, count, true)?;
                let by_kind = slice.by_kind;
                this.submit(context, vec![slice])?;
                this.rehearsed = Some((by_kind, Instant::now()));
            }
        });
    }

    /// Takes note of what the device has finished, without waiting.
    pub fn look(&mut self, context: &Context) {
        self.attempt(context, |this| {
            while this.in_flight.front().map_or(Ok(false), |oldest| context.is_done(&oldest.submission))? {
                this.retire_oldest(context, false)?;
            }
            Ok(())
        });
    }

    /// Submits about `allowance` of work, and at least a dispatch, unless the device is more than that behind.
    ///
    /// It is all one submission, since some drivers hold up a second until the first has run.
    pub fn release(&mut self, context: &Context, allowance: Duration) {
        let allowance = allowance.as_secs_f64();
        let unfinished = self.in_flight.iter().flat_map(|submitted| &submitted.slices);
        if unfinished.map(|(by_kind, _)| self.forecast.seconds(by_kind)).sum::<f64>() >= allowance {
            return;
        }
        self.attempt(context, |this| {
            let (mut left, mut slices) = (allowance, Vec::new());
            // The stopwatch has timestamps for just one slice.
            while let Some(list) = this.queue.front().filter(|_| this.stopwatch.is_none() || slices.is_empty()) {
                let seconds = |command: &Command| this.forecast.seconds(&CostByKind::of(command));
                if left < allowance && list.commands.first().is_some_and(|first| seconds(first) > left) {
                    break;
                }
                let slice = this.record(context, fitting(&list.commands, left, seconds), true)?;
                left -= this.forecast.seconds(&slice.by_kind);
                slices.push(slice);
            }
            if slices.is_empty() { Ok(()) } else { this.submit(context, slices) }
        });
    }

    fn attempt(&mut self, context: &Context, work: impl FnOnce(&mut Self) -> Result<()>) {
        if self.failure.is_none() && self.finished < self.queued {
            self.failure = work(self).err().map(|error| context.fatal(error));
        }
    }

    /// Records the first `count` commands of the oldest list, and its closing if they are all.
    fn record(&mut self, context: &Context, count: usize, is_timed: bool) -> Result<Slice> {
        context.checked(0, || self.encode(context, count, is_timed))
    }

    fn encode(&mut self, context: &Context, count: usize, is_timed: bool) -> Result<Slice> {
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
        let by_kind = commands.iter().map(CostByKind::of).sum();
        Ok(Slice { commands, by_kind, recorded: encoder.finish(), timestamps, ends_list })
    }

    fn submit(&mut self, context: &Context, slices: Vec<Slice>) -> Result<()> {
        let ended_lists = slices.iter().filter(|slice| slice.ends_list).count() as u64;
        let (mut commands, mut recorded, mut timings) = (Vec::new(), Vec::new(), Vec::new());
        for slice in slices {
            timings.push((slice.by_kind, slice.timestamps));
            commands.extend(slice.commands);
            recorded.push(slice.recorded);
        }
        if self.in_flight.is_empty() {
            self.pace.started(context.in_turn(Instant::now));
        }
        let (submission, cost) =
            (context.checked(0, || context.submit(recorded))?, commands.iter().map(|own| own.workload.cost).sum());
        self.in_flight.push_back(InFlight { submission, cost, slices: timings, ended_lists, is_streamed: false });
        if let Some(mut stopwatch) = self.stopwatch.take() {
            while !self.in_flight.is_empty() {
                self.wait_for_oldest(context)?;
            }
            stopwatch.collect(context, &commands)?;
            self.stopwatch = Some(stopwatch);
        }
        Ok(())
    }

    fn wait_for_oldest(&mut self, context: &Context) -> Result<()> {
        /// A wait longer than this was for the device, and not just the cost of asking.
        const ASKING: Duration = Duration::from_millis(1);
        let asked = Instant::now();
        context.wait(&self.in_flight[0].submission)?;
        self.retire_oldest(context, asked.elapsed() > ASKING)
    }

    fn retire_oldest(&mut self, context: &Context, waited: bool) -> Result<()> {
        let oldest = self.in_flight.pop_front().expect("a submission is in flight");
        self.pace.finished(oldest.cost, waited && !oldest.is_streamed, Instant::now());
        for (by_kind, timestamps) in oldest.slices {
            if let Some(mut timestamps) = timestamps {
                self.forecast.learn(&by_kind, timestamps.read(context)?[0]);
                self.spare_timestamps.push(timestamps);
            }
        }
        self.finished.0 += oldest.ended_lists;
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

    fn empty() -> CommandList {
        CommandList { opening: None, commands: Vec::new(), closing: None }
    }

    #[test]
    fn a_frame_makes_one_submission_however_many_lists_it_ends() {
        let gpu = crate::testing::gpu();
        let (context, mut recorder) = (Context::open(&gpu, Profile::of(&gpu)).unwrap(), Recorder::new());
        let [.., last] = [(); 3].map(|()| recorder.enqueue(empty()).unwrap());
        (0..2).for_each(|_| recorder.release(&context, Duration::from_millis(1)));
        assert_eq!(recorder.in_flight.len(), 1);
        context.wait(&recorder.in_flight[0].submission).unwrap();
        recorder.look(&context);
        assert!(matches!(recorder.status(last), Poll::Ready(Ok(()))));
    }

    #[test]
    fn the_time_after_a_list_that_nobody_waited_for_is_not_counted_as_work() {
        let gpu = crate::testing::gpu();
        let (context, mut recorder) = (Context::open(&gpu, Profile::of(&gpu)).unwrap(), Recorder::new());
        recorder.enqueue(empty()).unwrap();
        recorder.release(&context, Duration::from_millis(1));
        context.wait(&recorder.in_flight[0].submission).unwrap();
        let resumed = Instant::now();
        recorder.run(&context, empty()).unwrap();
        assert!(recorder.pace.since() >= resumed);
    }
}
