//! The executors that a model's stages are on, and the time that a frame allows them.

use std::ops::Range;
use std::task::Poll;
use std::time::Duration;

use crate::plan::Target;
use crate::platform::Instant;
use crate::program::Program;
use crate::{cpu, gpu};

/// What one call of `poll` may spend.
#[derive(Debug, Clone, Copy)]
pub struct Allowance {
    pub time: Duration,
    started: Instant,
    /// Whether the CPU has run a stage within it. The first always runs, so that any allowance makes progress.
    has_computed: bool,
}

impl Allowance {
    pub fn starting_now(time: Duration) -> Self {
        Self { time: time.min(gpu::SUBMISSION), started: Instant::now(), has_computed: false }
    }

    /// What is left of it after a batch has ended. Queueing for a GPU takes no time, so once it is spent only the
    /// CPU's work is put off.
    pub fn after_a_batch(self) -> Self {
        Self { has_computed: self.is_spent(), ..self }
    }

    /// Whether the time has passed on the caller's own thread, where the CPU's layers run.
    fn is_spent(self) -> bool {
        self.started.elapsed() >= self.time
    }
}

pub struct Devices {
    /// An executor for each of the plan's GPUs, or `None` for one that has no stage.
    gpus: Vec<Option<gpu::Executor>>,
    pub cpu: cpu::Executor,
    /// Runs of stages on one executor. The last has the output stage.
    pub segments: Vec<(Target, Range<usize>)>,
    /// The time that the present frame may spend, or `None` while the caller can wait.
    pub allowance: Option<Allowance>,
    pub tables: cpu::Tables,
    pub final_norm: cpu::LoadedNorm,
    pub width: usize,
    pub vocabulary: usize,
}

impl Devices {
    pub fn new(
        program: &Program,
        targets: &[Target],
        gpus: Vec<Option<gpu::Executor>>,
        cpu: cpu::Executor,
        final_norm: cpu::LoadedNorm,
    ) -> Self {
        let mut end = 0;
        let segments = targets.chunk_by(PartialEq::eq).map(|run| {
            end += run.len();
            (run[0], end - run.len()..end)
        });
        let Program { width, vocabulary, .. } = *program;
        Self {
            gpus,
            cpu,
            segments: segments.collect(),
            allowance: None,
            tables: cpu::Tables(program.tables.clone()),
            final_norm,
            width,
            vocabulary,
        }
    }

    pub fn gpus(&mut self) -> impl Iterator<Item = &mut gpu::Executor> {
        self.gpus.iter_mut().flatten()
    }

    /// The GPUs that have stages, each with its index in the plan.
    pub fn numbered_gpus(&self) -> impl Iterator<Item = (usize, &gpu::Executor)> {
        self.gpus.iter().enumerate().filter_map(|(index, gpu)| Some((index, gpu.as_ref()?)))
    }

    pub fn gpu(&mut self, index: usize) -> &mut gpu::Executor {
        self.gpus[index].as_mut().expect("a GPU with stages has an executor")
    }

    /// Where the output stage is, and its index.
    pub fn output(&self) -> (Target, usize) {
        self.segments.last().map(|(target, stages)| (*target, stages.end - 1)).expect("there is an output stage")
    }

    /// Ready if the CPU may run a stage now.
    pub fn turn_of_the_cpu(&mut self) -> Poll<()> {
        let Some(allowance) = &mut self.allowance else { return Poll::Ready(()) };
        let has_computed = std::mem::replace(&mut allowance.has_computed, true);
        if allowance.time.is_zero() || has_computed && allowance.is_spent() { Poll::Pending } else { Poll::Ready(()) }
    }
}
