//! A model's executors, which its sessions take turns with.
//!
//! Nothing that they are asked to do waits for a GPU: it is [`Poll::Pending`] instead, and is to be asked again. A
//! caller that can wait uses [`Runner::block_on`]. One that cannot gives the GPUs a frame's work and comes back.

use std::ops::Range;
use std::task::Poll;
use std::time::Duration;

use crate::plan::Target;
use crate::platform::Instant;
use crate::program::{MAX_MATVEC_TOKENS, Program};
use crate::{Result, cpu, gpu};

/// What one call of `poll` may spend.
#[derive(Debug, Clone, Copy)]
pub struct Allowance {
    pub time: Duration,
    started: Instant,
}

impl Allowance {
    pub fn starting_now(time: Duration) -> Self {
        Self { time: time.min(gpu::SUBMISSION), started: Instant::now() }
    }

    /// Whether the time has passed on the caller's own thread, where the CPU's layers run.
    pub fn is_spent(self) -> bool {
        self.started.elapsed() >= self.time
    }
}

pub struct Runner {
    /// An executor for each of the plan's GPUs, or `None` for one that has no stage.
    pub gpus: Vec<Option<gpu::Executor>>,
    pub cpu: cpu::Executor,
    /// Runs of stages on one executor. The last has the output stage.
    pub segments: Vec<(Target, Range<usize>)>,
    /// The time that the present frame may spend, or `None` while the caller can wait.
    pub allowance: Option<Allowance>,
    /// Whether the CPU has run a stage within the allowance. The first always runs, so that any allowance makes
    /// progress.
    pub has_computed: bool,
    /// How many passes have begun.
    pub passes: u64,
    /// The number of the pass whose rows of the tables are in the CPU's scratch.
    pub tables_of: u64,
    pub final_norm: cpu::LoadedNorm,
    pub width: usize,
    pub vocabulary: usize,
    batch: usize,
}

impl Runner {
    pub fn new(
        program: &Program,
        targets: &[Target],
        batch: usize,
        gpus: Vec<Option<gpu::Executor>>,
        cpu: cpu::Executor,
        final_norm: cpu::LoadedNorm,
    ) -> Self {
        let mut end = 0;
        let segments = targets.chunk_by(PartialEq::eq).map(|run| {
            end += run.len();
            (run[0], end - run.len()..end)
        });
        Self {
            gpus,
            cpu,
            segments: segments.collect(),
            allowance: None,
            has_computed: false,
            passes: 0,
            tables_of: 0,
            final_norm,
            width: program.width,
            vocabulary: program.vocabulary,
            batch,
        }
    }

    pub fn gpus(&mut self) -> impl Iterator<Item = &mut gpu::Executor> {
        self.gpus.iter_mut().flatten()
    }

    /// Repeats `work` until it is ready, waiting for the GPUs in between.
    pub fn block_on<T>(&mut self, work: impl FnMut(&mut Self) -> Poll<T>) -> T {
        self.block_with(gpu::Executor::wait, work)
    }

    pub fn block_with<T>(&mut self, wait: fn(&mut gpu::Executor), mut work: impl FnMut(&mut Self) -> Poll<T>) -> T {
        loop {
            match work(self) {
                Poll::Ready(result) => return result,
                Poll::Pending => self.gpus().for_each(wait),
            }
        }
    }

    /// How many of `tokens` one step at `position` should take, if no more than `most` are wished for.
    pub fn step_limit(&mut self, position: usize, tokens: usize, most: usize) -> Result<usize> {
        /// The CPU's stages cannot be cut, so they get few tokens in a frame.
        const ON_CPU_IN_A_FRAME: usize = 16;
        let (batch, allowance) = (self.batch, self.allowance.map(|allowance| allowance.time));
        let most = if allowance.is_some() && self.cpu.kernels().is_some() { ON_CPU_IN_A_FRAME } else { most };
        let wished = tokens.min(most).min(batch);
        let limit = self.gpus().try_fold(wished, |tokens, gpu| gpu.step_limit(position, tokens, allowance))?;
        // A few tokens left over would go through other kernels, and then timing would change the last digits.
        Ok(match tokens - limit {
            _ if allowance.is_some() => limit,
            1..=MAX_MATVEC_TOKENS if tokens <= batch => tokens,
            1..=MAX_MATVEC_TOKENS if limit > 2 * MAX_MATVEC_TOKENS + 1 => tokens - (MAX_MATVEC_TOKENS + 1),
            _ => limit,
        })
    }
}
