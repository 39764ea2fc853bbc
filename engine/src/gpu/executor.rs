//! Runs some of a program's stages on one GPU.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::cache::Cache;
use super::choose::{KernelChoice, Styles};
use super::context::Context;
use super::frame::Frame;
use super::inputs::{Feed, Inputs};
use super::job::Slot;
use super::pipelines::Pipelines;
use super::recorder::{Dispatch, Recorder, commands_for};
use super::resident::Resident;
use super::schedule::{self, Launch, Mode};
use super::stopwatch::{KernelTime, Stopwatch};
use super::work::Extent;
use crate::Result;
use crate::program::{Capacity, Program, Sequence};
use crate::reader::WeightReader;
use crate::sample::Draw;

/// What a step ends with. The last two run the output stage, which must be among the step's.
#[derive(Debug, Clone, Copy)]
pub enum Fetch<'a> {
    Nothing,
    Residual,
    /// Of these rows, up to `OUTPUT_ROWS`.
    Logits(&'a [usize]),
    /// Picked for the last row. It is `u32::MAX` if a logit was not finite.
    Token(&'a Draw<'a>),
}

/// A step that has been submitted.
#[must_use = "a step's frame is reused only after `finish`"]
pub struct Ticket {
    frame: Frame,
    submission: u64,
}

/// A list of dispatches that is bound once and recorded at every step.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Section {
    Stage(usize, Mode, Styles),
    Sampling,
}

pub struct Executor {
    pub(super) resident: Resident,
    pub(super) pipelines: Pipelines,
    pub(super) recorder: Recorder,
    pub(super) styles: Styles,
    sections: HashMap<Section, Vec<Dispatch>>,
    spare_frames: Vec<Frame>,
    pub(super) capacity: Capacity,
    pub(super) width: usize,
    pub(super) vocabulary: usize,
    pub(super) output_stage: usize,
    pub(super) context: Arc<Context>,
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
            spare_frames: vec![Frame::new(&context)?, Frame::new(&context)?],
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

    /// The most that weights, scratch and caches have taken at once.
    pub fn peak_bytes(&self) -> u64 {
        self.context.allocator.peak()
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

    /// How many of `tokens` a step at `position` may take without any one dispatch running too long.
    pub fn step_limit(&mut self, position: usize, mut tokens: usize) -> Result<usize> {
        /// Fewer would not make a dispatch shorter.
        const FEWEST: usize = 16;
        if tokens <= FEWEST {
            return Ok(tokens);
        }
        let body = self.resident.stages.keys().filter(|&&stage| stage != self.output_stage);
        let sections: Vec<_> = body.map(|&stage| Section::Stage(stage, Mode::Many, self.styles)).collect();
        self.prepare(&sections)?;
        let too_long = |tokens| {
            let launches = sections.iter().flat_map(|section| &self.sections[section]).map(|dispatch| &dispatch.launch);
            let mut work = launches.filter_map(|launch| launch.work(Extent { tokens, position }));
            work.any(|work| work.cost > self.recorder.pace.dispatch_budget())
        };
        while tokens > FEWEST && too_long(tokens) {
            tokens = tokens.next_power_of_two() / 2;
        }
        Ok(tokens)
    }

    /// Starts a step over consecutive `stages`, and returns without waiting for it.
    pub fn submit(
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
        assert!((1..=self.capacity.batch).contains(&tokens) && outputs.iter().all(|&row| row < tokens));
        assert!(sequences.iter().all(|sequence| sequence.position + sequence.tokens <= self.capacity.context));

        let body = stages
            .filter(|&stage| stage != self.output_stage)
            .map(|stage| Section::Stage(stage, Mode::of(tokens), self.styles));
        let output =
            (!outputs.is_empty()).then(|| Section::Stage(self.output_stage, Mode::of(outputs.len()), self.styles));
        let sections: Vec<_> =
            body.chain(output).chain(matches!(fetch, Fetch::Token(_)).then_some(Section::Sampling)).collect();
        self.prepare(&sections)?;

        let mut inputs = Inputs::new(feed, sequences, outputs);
        if let Fetch::Token(draw) = fetch {
            inputs.add_draw(draw, self.vocabulary);
        }
        let mut frame = self.spare_frames.pop().map_or_else(|| Frame::new(&self.context), Ok)?;
        let context = &*self.context;
        let submission = context.checked(0, || {
            let mut encoder = context.device.create_command_encoder(&Default::default());
            let writes = inputs.record(&self.resident, &mut encoder);
            frame.send(context, &mut encoder, &writes)?;
            let commands = sections.iter().flat_map(|section| commands_for(&self.sections[section], sequences));
            let commands: Vec<_> = commands.collect();
            self.recorder.submit(context, encoder, &commands, |encoder| {
                let (from, numbers) = match fetch {
                    Fetch::Nothing => return Ok(()),
                    Fetch::Residual => (self.resident.scratch(Slot::Residual), tokens * self.width),
                    Fetch::Logits(rows) => (self.resident.scratch(Slot::Logits), rows.len() * self.vocabulary),
                    Fetch::Token(_) => {
                        let last = &sequences[sequences.len() - 1];
                        encoder.copy_buffer_to_buffer(&self.resident.picked, 0, &last.cache.picked, 0, 4);
                        (&self.resident.picked, 1)
                    }
                };
                frame.fetch(context, encoder, from, 0..4 * numbers as u64)
            })
        })?;
        Ok(Ticket { frame, submission })
    }

    /// Waits for a step, and fills `into`, which must be the size of what it fetched.
    pub fn finish<T: bytemuck::Pod>(&mut self, mut ticket: Ticket, into: &mut [T]) -> Result<()> {
        self.recorder.wait(&self.context, ticket.submission)?;
        self.context.checked(0, || ticket.frame.receive(&self.context, bytemuck::cast_slice_mut(into)))?;
        self.spare_frames.push(ticket.frame);
        Ok(())
    }

    /// Compiles and binds those of `sections` that have not run before.
    fn prepare(&mut self, sections: &[Section]) -> Result<()> {
        let launches = |section: &Section| match *section {
            Section::Stage(stage, mode, styles) => {
                let tasks = self.resident.stages[&stage].layout.tasks.iter();
                tasks.flat_map(|task| schedule::launches(task, stage, mode, styles, &self.context.profile)).collect()
            }
            Section::Sampling => schedule::sampling(self.vocabulary as u32),
        };
        let missing = sections.iter().filter(|section| !self.sections.contains_key(section));
        let missing: Vec<(_, Vec<Launch>)> = missing.map(|section| (*section, launches(section))).collect();
        if missing.is_empty() {
            return Ok(());
        }
        let kernels = missing.iter().flat_map(|(_, launches)| launches).map(|launch| &launch.kernel);
        self.pipelines.compile(&self.context, kernels)?;
        for (section, launches) in missing {
            let dispatches = self.bind(launches)?;
            self.sections.insert(section, dispatches);
        }
        Ok(())
    }

    /// Binds launches whose kernels have been compiled.
    pub(super) fn bind(&mut self, launches: Vec<Launch>) -> Result<Vec<Dispatch>> {
        let bind = |launch| self.resident.bind(&self.context, &mut self.pipelines, launch);
        self.context.checked(0, || Ok(launches.into_iter().map(bind).collect()))
    }
}
