//! Takes one step through every executor in turn.

use std::ops::Range;

use crate::gpu::{self, Feed, Fetch, Ticket};
use crate::plan::Target;
use crate::program::{OUTPUT_ROWS, Program, Sequence};
use crate::sample::{Draw, require_finite};
use crate::{Error, Result, cpu};

/// One session's state on every executor.
pub struct Caches {
    pub gpus: Vec<Option<gpu::Cache>>,
    pub cpu: cpu::Cache,
}

/// A copy of what cannot be rewound in [`Caches`].
pub struct Snapshots {
    gpus: Vec<gpu::Snapshot>,
    cpu: cpu::Snapshot,
}

/// A token that has been asked for.
pub enum Picking {
    Done(u32),
    /// On this GPU.
    Running(usize, Ticket),
}

pub struct Runner {
    /// By the plan's GPUs; none where one has no stage.
    gpus: Vec<Option<gpu::Executor>>,
    pub cpu: cpu::Executor,
    /// Runs of stages on one executor. The last has the output stage.
    segments: Vec<(Target, Range<usize>)>,
    /// Kept for the next session: the plan reserves room for one.
    pub spare: Option<Caches>,
    /// The residual stream while it is on the host.
    residual: Vec<f32>,
    logits: Vec<f32>,
    width: usize,
    vocabulary: usize,
}

impl Runner {
    pub fn new(
        program: &Program,
        targets: &[Target],
        gpus: Vec<Option<gpu::Executor>>,
        cpu: cpu::Executor,
        spare: Caches,
    ) -> Self {
        let mut end = 0;
        let segments = targets.chunk_by(PartialEq::eq).map(|run| {
            end += run.len();
            (run[0], end - run.len()..end)
        });
        let (width, vocabulary) = (program.width, program.vocabulary);
        Self {
            gpus,
            cpu,
            segments: segments.collect(),
            spare: Some(spare),
            residual: Vec::new(),
            logits: Vec::new(),
            width,
            vocabulary,
        }
    }

    pub fn gpus(&mut self) -> impl Iterator<Item = &mut gpu::Executor> {
        self.gpus.iter_mut().flatten()
    }

    pub fn new_caches(&mut self) -> Result<Caches> {
        if let Some(spare) = self.spare.take() {
            return Ok(spare);
        }
        let gpus = self.gpus.iter_mut().map(|gpu| gpu.as_mut().map(gpu::Executor::new_cache).transpose());
        Ok(Caches { gpus: gpus.collect::<Result<_>>()?, cpu: self.cpu.new_cache()? })
    }

    pub fn save(&mut self, caches: &Caches, bank: usize) -> Result<Snapshots> {
        let gpus = self.gpus().zip(caches.gpus.iter().flatten()).map(|(gpu, cache)| gpu.save(cache, bank));
        Ok(Snapshots { gpus: gpus.collect::<Result<_>>()?, cpu: self.cpu.save(&caches.cpu, bank)? })
    }

    pub fn restore(&mut self, caches: &mut Caches, bank: usize, saved: &Snapshots) -> Result<()> {
        self.cpu.restore(&mut caches.cpu, bank, &saved.cpu);
        let mut gpus = self.gpus().zip(caches.gpus.iter_mut().flatten()).zip(&saved.gpus);
        gpus.try_for_each(|((gpu, cache), saved)| gpu.restore(cache, bank, saved))
    }

    /// How many of `tokens` one step at `position` should take.
    pub fn step_limit(&mut self, position: usize, tokens: usize) -> Result<usize> {
        let limit = self.gpus().try_fold(tokens, |tokens, gpu| gpu.step_limit(position, tokens))?;
        // A few tokens left over would go through other kernels, and then timing would change the last digits.
        Ok(if tokens - limit <= OUTPUT_ROWS { tokens } else { limit })
    }

    /// Runs `tokens`, and gives `each` the logits of `rows`, in order.
    pub fn logits(
        &mut self,
        tokens: &[u32],
        sequences: &mut [Sequence<'_, Caches>],
        rows: &[usize],
        mut each: impl FnMut(&mut [f32]),
    ) -> Result<()> {
        let (target, mut stages) = self.run_until_last(tokens, sequences)?;
        let mut is_fed = false;
        // With no rows there is still one pass, for the stages before the output.
        for rows in rows.chunks(OUTPUT_ROWS).chain(rows.is_empty().then_some(rows)) {
            self.logits.resize(rows.len() * self.vocabulary, 0.0);
            match target {
                Target::Gpu(index) => {
                    let gpu = on(&mut self.gpus, index);
                    let tables = self.cpu.tables(tokens.len());
                    let feed = if is_fed { Feed::Kept } else { feed(&stages, tokens, &self.residual, &tables) };
                    let fetch = if rows.is_empty() { Fetch::Nothing } else { Fetch::Logits(rows) };
                    let ticket = gpu.submit(stages.clone(), feed, &on_gpu(sequences, index), fetch)?;
                    gpu.finish(ticket, &mut self.logits)?;
                    (is_fed, stages.start) = (true, stages.end - 1);
                }
                Target::Cpu if rows.is_empty() => {}
                Target::Cpu => {
                    let wanted = rows.iter().flat_map(|row| &self.residual[row * self.width..][..self.width]);
                    self.cpu.logits(&wanted.copied().collect::<Vec<_>>(), &mut self.logits);
                }
            }
            require_finite(&self.logits)?;
            self.logits.chunks_exact_mut(self.vocabulary).for_each(&mut each);
        }
        Ok(())
    }

    /// Runs one sequence's `tokens`, and starts picking the next.
    pub fn pick(&mut self, tokens: &[u32], sequence: Sequence<'_, Caches>, draw: &Draw<'_>) -> Result<Picking> {
        let sequences = &mut [sequence];
        let Some(&(Target::Gpu(index), _)) = self.segments.last() else {
            let mut token = 0;
            self.logits(tokens, sequences, &[tokens.len() - 1], |logits| token = draw.pick(logits))?;
            return Ok(Picking::Done(token));
        };
        let (_, stages) = self.run_until_last(tokens, sequences)?;
        let tables = self.cpu.tables(tokens.len());
        let feed = feed(&stages, tokens, &self.residual, &tables);
        let ticket = on(&mut self.gpus, index).submit(stages, feed, &on_gpu(sequences, index), Fetch::Token(draw))?;
        Ok(Picking::Running(index, ticket))
    }

    /// Queues a step on the token that is still being picked, so that the GPU never waits for the host. That takes
    /// the whole model on one GPU; otherwise this does nothing.
    pub fn pick_ahead(&mut self, sequence: Sequence<'_, Caches>, draw: &Draw<'_>) -> Result<Option<Picking>> {
        let [(Target::Gpu(index), ref stages)] = self.segments[..] else { return Ok(None) };
        let gpu = on(&mut self.gpus, index);
        let ticket = gpu.submit(stages.clone(), Feed::Picked, &on_gpu(&mut [sequence], index), Fetch::Token(draw))?;
        Ok(Some(Picking::Running(index, ticket)))
    }

    pub fn finish(&mut self, picking: Picking) -> Result<u32> {
        let mut token = [0];
        match picking {
            Picking::Done(done) => token[0] = done,
            Picking::Running(index, ticket) => on(&mut self.gpus, index).finish(ticket, &mut token)?,
        }
        if (token[0] as usize) < self.vocabulary { Ok(token[0]) } else { Err(Error::NonFiniteLogits) }
    }

    /// Runs all but the last segment, and returns what is left: a GPU's stages, or the CPU's output stage alone.
    fn run_until_last(
        &mut self,
        tokens: &[u32],
        sequences: &mut [Sequence<'_, Caches>],
    ) -> Result<(Target, Range<usize>)> {
        let (last, earlier) = self.segments.split_last().expect("there is an output stage");
        let output = last.1.end - 1;
        let cpu_body = (last.0 == Target::Cpu).then_some((Target::Cpu, last.1.start..output));
        for (target, stages) in earlier.iter().cloned().chain(cpu_body) {
            self.residual.resize(tokens.len() * self.width, 0.0);
            match target {
                Target::Cpu => {
                    let mut sequences = on_cpu(sequences);
                    self.cpu.run(stages, tokens, &mut sequences, &mut self.residual)?;
                }
                Target::Gpu(index) => {
                    let tables = self.cpu.tables(tokens.len());
                    let feed = feed(&stages, tokens, &self.residual, &tables);
                    let gpu = on(&mut self.gpus, index);
                    let ticket = gpu.submit(stages, feed, &on_gpu(sequences, index), Fetch::Residual)?;
                    gpu.finish(ticket, &mut self.residual)?;
                }
            }
        }
        Ok(if last.0 == Target::Cpu { (Target::Cpu, output..output + 1) } else { last.clone() })
    }
}

fn feed<'a>(stages: &Range<usize>, tokens: &'a [u32], residual: &'a [f32], tables: &'a [&'a [f32]]) -> Feed<'a> {
    if stages.start == 0 { Feed::Tokens(tokens) } else { Feed::Residual(residual, tables) }
}

fn on(gpus: &mut [Option<gpu::Executor>], index: usize) -> &mut gpu::Executor {
    gpus[index].as_mut().expect("a GPU with stages has an executor")
}

fn on_gpu<'a>(sequences: &'a mut [Sequence<'_, Caches>], index: usize) -> Vec<Sequence<'a, gpu::Cache>> {
    narrow(sequences, |caches| caches.gpus[index].as_mut().expect("a GPU with stages has a cache"))
}

fn on_cpu<'a>(sequences: &'a mut [Sequence<'_, Caches>]) -> Vec<Sequence<'a, cpu::Cache>> {
    narrow(sequences, |caches| &mut caches.cpu)
}

fn narrow<'a, Cache>(
    sequences: &'a mut [Sequence<'_, Caches>],
    pick: impl Fn(&mut Caches) -> &mut Cache,
) -> Vec<Sequence<'a, Cache>> {
    sequences
        .iter_mut()
        .map(|all| Sequence { cache: pick(all.cache), position: all.position, tokens: all.tokens, bank: all.bank })
        .collect()
}
