//! The executors that a model's stages are on, and the time that a frame allows them.

use std::ops::Range;
use std::task::{Poll, ready};
use std::time::Duration;

use super::encoder::LoadedEncoder;
use super::head::LoadedHead;
use super::segments::{Segments, runs, segments};
use crate::plan::Target;
use crate::platform::Instant;
use crate::program::{Program, Role, Table, WeightReader};
use crate::{Result, cpu, gpu};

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
    /// Where the model's stages are held. The last has the output stage.
    pub segments: Segments,
    roles: Vec<Role>,
    /// The time that the present frame may spend, or `None` while the caller can wait.
    pub allowance: Option<Allowance>,
    pub tables: cpu::Tables,
    /// What turns a row of the residual stream into each table's, if that is the embedding again.
    pub embedding_factors: Vec<Option<f32>>,
    pub encoder: Option<LoadedEncoder>,
    pub final_norm: Option<cpu::LoadedNorm>,
    pub readout: Option<cpu::LoadedReadout>,
    pub head: Option<LoadedHead>,
    pub width: usize,
    pub vocabulary: usize,
}

impl Devices {
    pub fn new(
        program: &Program,
        targets: &[Target],
        gpus: Vec<Option<gpu::Executor>>,
        cpu: cpu::Executor,
        thread_count: Option<usize>,
        reader: &WeightReader<'_>,
    ) -> Result<Self> {
        let (&Program { width, vocabulary, .. }, file) = (program, reader.file);
        let factor = |table: &Table| {
            (table.matrix == program.embedding().matrix).then(|| table.scale / program.embedding().scale)
        };
        Ok(Self {
            gpus,
            cpu,
            segments: segments(&targets[..program.stages.len()]),
            roles: program.stages.iter().map(|stage| stage.role).collect(),
            allowance: None,
            tables: cpu::Tables(program.tables.clone()),
            embedding_factors: program.tables.iter().map(factor).collect(),
            encoder: LoadedEncoder::load(program, file)?,
            final_norm: program.final_norm().map(|norm| cpu::LoadedNorm::load(norm, file)).transpose()?,
            readout: program
                .readout
                .as_ref()
                .map_or(Ok(None), |own| cpu::LoadedReadout::load(own, thread_count, reader))?,
            head: LoadedHead::load(program, targets, file)?,
            width,
            vocabulary,
        })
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

    /// The last stage before the output, if it keeps no state.
    pub fn last_feed_forward(&self) -> Option<usize> {
        Some(self.output().1 - 1).filter(|&stage| matches!(self.roles[stage], Role::FeedForward { .. }))
    }

    /// The ring through which the CPU's stages are streamed, if there is one.
    pub fn ring(&self) -> Option<&gpu::Ring> {
        Some(&self.gpus.first()?.as_ref()?.ring).filter(|ring| !ring.is_empty())
    }

    /// Where the stages run for a matmul batch that counts as `rows` long, and has these positions of its sequences.
    pub fn route(&self, rows: usize, sequences: &[Range<usize>]) -> Segments {
        let Some(ring) = self.ring() else { return self.segments.clone() };
        // Streamed attention has page numbers of its own, so it shares no run with a GPU's own attention.
        let mut is_renumbered = false;
        let held = self.segments.iter().flat_map(|(target, stages)| stages.clone().map(|stage| (*target, stage)));
        let places = Vec::from_iter(held.map(|(target, stage)| {
            let is_streamed = ring.takes(stage, rows, sequences);
            if let Role::Attention { .. } = self.roles[stage] {
                is_renumbered = is_streamed;
            }
            (if is_streamed { Target::STREAMING } else { target }, is_renumbered)
        }));
        runs(&places).map(|(&(target, _), stages)| (target, stages)).collect()
    }

    /// Whether the CPU would run no layer of such a batch, because all of its own are streamed.
    pub fn streams_all(&self, rows: usize, sequences: &[Range<usize>]) -> bool {
        let layers = 1..self.output().1;
        let is_cpus = |(target, run): &(Target, Range<usize>)| {
            *target == Target::Cpu && run.clone().any(|stage| layers.contains(&stage))
        };
        self.ring().is_some() && !self.route(rows, sequences).iter().any(is_cpus)
    }

    /// Takes a step that is streaming on the GPU at `index` a little further.
    pub fn stream(&mut self, index: usize, step: &mut gpu::QueuedStep) -> Poll<Result<()>> {
        ready!(self.turn_of_the_cpu());
        let gpu = self.gpus[index].as_mut().expect("a GPU with stages has an executor");
        gpu.stream(step, &mut self.cpu, self.allowance.is_none()).map_err(|error| gpu.fatal(error))
    }

    /// Ready if the CPU may run a stage now.
    pub fn turn_of_the_cpu(&mut self) -> Poll<()> {
        let Some(allowance) = &mut self.allowance else { return Poll::Ready(()) };
        let has_computed = std::mem::replace(&mut allowance.has_computed, true);
        if allowance.time.is_zero() || has_computed && allowance.is_spent() { Poll::Pending } else { Poll::Ready(()) }
    }
}
