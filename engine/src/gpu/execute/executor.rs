//! Runs some of a program's stages on one GPU.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::cache::{Cache, commands_for};
use super::inputs::{Feed, Inputs};
use super::resident::Resident;
use crate::Result;
use crate::gpu::device::context::Context;
use crate::gpu::device::pipelines::Pipelines;
use crate::gpu::lower::choose::{KernelChoice, Styles};
use crate::gpu::lower::fused::ScratchSlot;
use crate::gpu::lower::launch::{self, Launch, Mode};
use crate::gpu::lower::workload::Extent;
use crate::gpu::queue::command::{CommandList, Dispatch};
use crate::gpu::queue::forecast::CostByKind;
use crate::gpu::queue::recorder::{ListNumber, Recorder};
use crate::gpu::queue::stopwatch::{KernelTime, Stopwatch};
use crate::gpu::queue::transfer::TransferBuffers;
use crate::program::{Capacity, MAX_LOGIT_ROWS, MAX_MATVEC_TOKENS, Program, Sequence, WeightReader};
use crate::sample::Draw;

/// What a step reads back. The last two run the output stage, which must be among the step's.
#[derive(Debug, Clone, Copy)]
pub enum Fetch<'a> {
    Nothing,
    Residual,
    /// The logits of these rows, of which there are at most [`MAX_LOGIT_ROWS`].
    Logits(&'a [usize]),
    /// The token that is sampled from the last row's logits. It is `u32::MAX` if a logit was not finite.
    Token(&'a Draw<'a>),
}

/// A step that has been queued. It runs even if this is dropped.
pub struct Ticket {
    transfers: TransferBuffers,
    list: ListNumber,
}

/// A list of dispatches that is bound once and recorded at every step.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Section {
    Stage(usize, Mode, Styles),
    Sampling,
}

pub struct Executor {
    pub(in crate::gpu) resident: Resident,
    pub(in crate::gpu) pipelines: Pipelines,
    pub(in crate::gpu) recorder: Recorder,
    pub(in crate::gpu) styles: Styles,
    sections: HashMap<Section, Vec<Dispatch>>,
    spare_transfers: Vec<TransferBuffers>,
    pub(in crate::gpu) capacity: Capacity,
    pub(in crate::gpu) width: usize,
    pub(in crate::gpu) vocabulary: usize,
    pub(in crate::gpu) output_stage: usize,
    pub(in crate::gpu) context: Arc<Context>,
}

impl Executor {
    /// Takes the memory for `stages`. [`Self::fill`] must follow.
    pub fn allocate(context: Arc<Context>, program: &Program, stages: &[usize], capacity: Capacity) -> Result<Self> {
        Ok(Self {
            resident: Resident::allocate(&context, program, stages, capacity)?,
            pipelines: Pipelines::default(),
            recorder: Recorder::new(),
            styles: Styles::by_rule(&context.profile),
            sections: HashMap::new(),
            // One step runs while the next is queued.
            spare_transfers: vec![TransferBuffers::new(&context)?, TransferBuffers::new(&context)?],
            capacity,
            width: program.width,
            vocabulary: program.vocabulary,
            output_stage: program.stages.len() - 1,
            context,
        })
    }

    pub fn fill(&mut self, reader: &WeightReader<'_>) -> Result<()> {
        self.resident.fill(&self.context, reader)
    }

    pub fn kernel_choice(&self) -> KernelChoice {
        KernelChoice { device: self.context.info.name.clone(), matvec: self.styles.matvec, matmul: self.styles.matmul }
    }

    pub fn new_cache(&mut self) -> Result<Cache> {
        let stages = self.resident.stages.iter().map(|(&index, stage)| (index, &stage.layout.cache[..]));
        Cache::new(&self.context, &mut self.pipelines, stages)
    }

    #[cfg(test)]
    pub fn allocator_report(&self) -> Option<wgpu::AllocatorReport> {
        self.context.device.generate_allocator_report()
    }

    /// Times every kernel from now on.
    pub fn start_timing(&mut self) -> Result<()> {
        self.recorder.stopwatch = Some(Stopwatch::new(&self.context)?);
        Ok(())
    }

    pub fn stop_timing(&mut self) -> impl Iterator<Item = KernelTime> + use<> {
        self.recorder.stopwatch.take().into_iter().flat_map(Stopwatch::into_totals)
    }

    /// How many of `tokens` a step at `position` may take without any one dispatch running too long: for the driver,
    /// or for a frame's `allowance`.
    pub fn step_limit(&mut self, position: usize, mut tokens: usize, allowance: Option<Duration>) -> Result<usize> {
        /// A step of fewer tokens would not make a matmul shorter.
        const FEWEST: usize = 16;
        if tokens <= allowance.map_or(FEWEST, |_| MAX_MATVEC_TOKENS) {
            return Ok(tokens);
        }
        let body = self.resident.stages.keys().filter(|&&stage| stage != self.output_stage);
        let sections: Vec<_> = body.map(|&stage| Section::Stage(stage, Mode::Many, self.styles)).collect();
        self.prepare(&sections)?;
        // The longest dispatch, as a share of what it may take.
        let longest = |tokens| {
            let launches = sections.iter().flat_map(|section| &self.sections[section]).map(|dispatch| &dispatch.launch);
            let share = |launch: &Arc<Launch>| {
                let workload = launch.workload(Extent { tokens, position })?;
                let seconds = || self.recorder.forecast.seconds(&CostByKind::new(&launch.kernel, workload));
                // A dispatch may take half of the allowance, so that a frame can be filled, and a wrong forecast does
                // not overfill it.
                let of_frame = allowance.map_or(0.0, |allowance| seconds() / (allowance.as_secs_f64() / 2.0));
                Some(of_frame.max(workload.cost as f64 / self.recorder.pace.dispatch_budget() as f64))
            };
            launches.filter_map(share).fold(0.0, f64::max)
        };
        while tokens > FEWEST && longest(tokens) > 1.0 {
            tokens = tokens.next_power_of_two() / 2;
        }
        Ok(if allowance.is_some() && longest(tokens) > 2.0 { MAX_MATVEC_TOKENS } else { tokens })
    }

    /// Queues a step over consecutive `stages`. With no `sequences` it is the output stage alone, on what the last
    /// step left.
    pub fn enqueue(
        &mut self,
        stages: Range<usize>,
        feed: Feed<'_>,
        sequences: &[Sequence<'_, Cache>],
        fetch: Fetch<'_>,
    ) -> Result<Ticket> {
        let tokens: usize = sequences.iter().map(|sequence| sequence.tokens).sum();
        let outputs = match fetch {
            Fetch::Nothing | Fetch::Residual => &[],
            Fetch::Logits(rows) => rows,
            Fetch::Token(_) => &[tokens - 1],
        };
        // Kernels do not check their indices.
        let Capacity { batch, context, .. } = self.capacity;
        let rows = if sequences.is_empty() { batch } else { tokens };
        assert!(tokens <= batch && outputs.len() <= MAX_LOGIT_ROWS && outputs.iter().all(|&row| row < rows));
        assert!(sequences.iter().all(|own| own.tokens > 0 && own.position + own.tokens <= context && own.bank <= 1));

        // Each section is paired with the number of rows that it runs on.
        let body = stages
            .filter(|&stage| stage != self.output_stage)
            .map(|stage| (Section::Stage(stage, Mode::of(tokens), self.styles), tokens));
        let output = (Section::Stage(self.output_stage, Mode::of(outputs.len()), self.styles), outputs.len());
        let sampling = (Section::Sampling, usize::from(matches!(fetch, Fetch::Token(_))));
        let (sections, rows): (Vec<_>, Vec<_>) = body.chain([output, sampling]).filter(|&(_, rows)| rows > 0).unzip();
        self.prepare(&sections)?;
        let each = sections.iter().zip(rows);
        let commands =
            each.flat_map(|(section, rows)| commands_for(&self.sections[section], rows, sequences)).collect();

        let mut inputs = Inputs::new(feed, sequences, outputs);
        if let Fetch::Token(draw) = fetch {
            inputs.add_draw(draw, self.vocabulary);
        }
        let mut transfers = self.spare_transfers.pop().map_or_else(|| TransferBuffers::new(&self.context), Ok)?;
        let (context, resident) = (&*self.context, &self.resident);
        let list = context.checked(0, || {
            let mut opening = context.device.create_command_encoder(&Default::default());
            let writes = inputs.record(resident, &mut opening);
            transfers.send(context, &mut opening, &writes)?;
            let mut numbers = |from, count: usize| transfers.fetch(context, from, 0..4 * count as u64);
            let closing = match fetch {
                Fetch::Nothing => None,
                Fetch::Residual => Some(numbers(resident.scratch(ScratchSlot::Residual), tokens * self.width)?),
                Fetch::Logits(rows) => {
                    Some(numbers(resident.scratch(ScratchSlot::Logits), rows.len() * self.vocabulary)?)
                }
                Fetch::Token(_) => {
                    let (fetch, from) = (numbers(&resident.sampled, 1)?, resident.sampled.clone());
                    let own = sequences[sequences.len() - 1].cache.sampled.clone();
                    Some(Box::new(move |encoder: &mut wgpu::CommandEncoder| {
                        encoder.copy_buffer_to_buffer(&from, 0, &own, 0, 4);
                        fetch(encoder);
                    }) as _)
                }
            };
            Ok(CommandList { opening: Some(opening), commands, closing })
        })?;
        Ok(Ticket { transfers, list: self.recorder.enqueue(list)? })
    }

    /// Ready once the step is done.
    pub fn status(&mut self, ticket: &Ticket) -> Poll<Result<()>> {
        self.recorder.status(ticket.list)
    }

    /// Fills `into` with what a finished step has fetched. It must be exactly that size.
    pub fn receive<T: bytemuck::Pod>(&mut self, mut ticket: Ticket, into: &mut [T]) -> Result<()> {
        self.context.checked(0, || ticket.transfers.receive(&self.context, bytemuck::cast_slice_mut(into)))?;
        self.spare_transfers.push(ticket.transfers);
        Ok(())
    }

    /// Returns once the step that [`Self::status`] last found pending is done, or has failed.
    pub fn wait(&mut self) {
        self.recorder.wait(&self.context);
    }

    /// As [`Self::wait`], and times the kernels on the way, so that later frames are filled well.
    pub fn rehearse(&mut self) {
        self.recorder.rehearse(&self.context);
    }

    /// Takes note of which steps are done, without waiting.
    pub fn look(&mut self) {
        self.recorder.look(&self.context);
    }

    /// Gives the device about `allowance` of what is queued.
    pub fn release(&mut self, allowance: Duration) {
        self.recorder.release(&self.context, allowance);
    }

    /// Compiles and binds those of `sections` that have not run before.
    fn prepare(&mut self, sections: &[Section]) -> Result<()> {
        let launches = |section: &Section| match *section {
            Section::Stage(stage, mode, styles) => {
                let ops = self.resident.stages[&stage].layout.ops.iter();
                ops.flat_map(|lowered| launch::launches(lowered, stage, mode, styles, &self.context.profile)).collect()
            }
            Section::Sampling => launch::sampling(self.vocabulary as u32),
        };
        let missing = sections.iter().filter(|section| !self.sections.contains_key(section));
        let missing: Vec<(_, Vec<Launch>)> = missing.map(|section| (*section, launches(section))).collect();
        if missing.is_empty() {
            return Ok(());
        }
        let kernels = missing.iter().flat_map(|(_, launches)| launches).map(|launch| &launch.kernel);
        self.pipelines.compile_apart(&self.context, kernels)?;
        for (section, launches) in missing {
            let dispatches = self.bind(launches)?;
            self.sections.insert(section, dispatches);
        }
        Ok(())
    }

    /// Binds launches whose kernels have been compiled.
    pub(in crate::gpu) fn bind(&mut self, launches: Vec<Launch>) -> Result<Vec<Dispatch>> {
        let bind = |launch| self.resident.bind(&self.context, &mut self.pipelines, launch);
        self.context.checked(0, || Ok(launches.into_iter().map(bind).collect()))
    }
}
