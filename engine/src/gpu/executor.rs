//! Runs some of a program's stages on one GPU.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::cache::Cache;
use super::choose::Styles;
use super::context::Context;
use super::frame::Frame;
use super::fuse::Slot;
use super::pipelines::Pipelines;
use super::recorder::{Command, Dispatch, Recorder};
use super::resident::Resident;
use super::schedule::{self, Extent, Launch, Mode};
use super::stopwatch::{KernelTime, Stopwatch};
use super::uniforms::{SamplerHeader, SequenceUniform, StepUniform};
use crate::Result;
use crate::program::{Capacity, Program, Sequence};
use crate::reader::WeightReader;
use crate::sample::Draw;

/// What a step starts from.
#[derive(Debug, Clone, Copy)]
pub enum Feed<'a> {
    Tokens(&'a [u32]),
    /// The token last picked for the step's one sequence.
    Picked,
    /// `[tokens, width]`
    Residual(&'a [f32]),
    /// The residual stream that the last step left.
    Kept,
}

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
    Stage(usize, Mode),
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
    width: usize,
    vocabulary: usize,
    output_stage: usize,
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

    pub fn new_cache(&mut self) -> Result<Cache> {
        let stages = self.resident.stages.iter().map(|(&index, stage)| (index, stage.layout.cache_pieces()));
        Cache::new(&self.context, &mut self.pipelines, stages)
    }

    /// The most that weights, scratch and caches have taken at once.
    pub fn peak_bytes(&self) -> u64 {
        self.context.allocator.peak()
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
        let sections: Vec<_> = body.map(|&stage| Section::Stage(stage, Mode::Many)).collect();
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

        let body =
            stages.filter(|&stage| stage != self.output_stage).map(|stage| Section::Stage(stage, Mode::of(tokens)));
        let output = (!outputs.is_empty()).then(|| Section::Stage(self.output_stage, Mode::of(outputs.len())));
        let sections: Vec<_> =
            body.chain(output).chain(matches!(fetch, Fetch::Token(_)).then_some(Section::Sampling)).collect();
        self.prepare(&sections)?;

        let mut frame = self.take_frame()?;
        let context = &*self.context;
        let submission = context.checked(0, || {
            let mut encoder = context.device.create_command_encoder(&Default::default());
            send_inputs(
                &self.resident,
                context,
                &mut frame,
                &mut encoder,
                (feed, fetch),
                sequences,
                outputs,
                self.vocabulary,
            )?;
            let mut commands = Vec::new();
            for section in &sections {
                let stage = if let Section::Stage(stage, _) = section { *stage } else { self.output_stage };
                commands.extend(commands_for(&self.sections[section], stage, sequences));
            }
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
                frame.fetch(context, encoder, from, 4 * numbers as u64)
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

    fn take_frame(&mut self) -> Result<Frame> {
        self.spare_frames.pop().map_or_else(|| Frame::new(&self.context), Ok)
    }

    /// Compiles and binds those of `sections` that have not run before.
    fn prepare(&mut self, sections: &[Section]) -> Result<()> {
        let launches = |section: &Section| match *section {
            Section::Stage(stage, mode) => {
                let tasks = self.resident.stages[&stage].layout.tasks.iter();
                tasks
                    .flat_map(|task| schedule::launches(task, stage, mode, self.styles, &self.context.profile))
                    .collect()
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
            let bind = |launch| self.resident.bind(&self.context, &mut self.pipelines, launch);
            let dispatches = self.context.checked(0, || Ok(launches.into_iter().map(bind).collect()))?;
            self.sections.insert(section, dispatches);
        }
        Ok(())
    }
}

/// The commands that run `dispatches` of `stage` on a step.
pub(super) fn commands_for<'a>(
    dispatches: &'a [Dispatch],
    stage: usize,
    sequences: &'a [Sequence<'_, Cache>],
) -> Vec<Command<'a>> {
    let whole = Extent { tokens: sequences.iter().map(|sequence| sequence.tokens).sum(), position: 0 };
    let command =
        |dispatch: &'a Dispatch, cache, extent| Some(Command { dispatch, cache, work: dispatch.launch.work(extent)? });
    let mut commands = Vec::with_capacity(dispatches.len());
    for run in dispatches.chunk_by(|a, b| a.launch.cache == b.launch.cache) {
        let Some(piece) = run[0].launch.cache else {
            commands.extend(run.iter().filter_map(|dispatch| command(dispatch, None, whole)));
            continue;
        };
        // A sequence's dispatches stay together, since all sequences share the buffer of partial results.
        for sequence in sequences {
            let (_, cache) = &sequence.cache.pieces[&stage][piece];
            commands.extend(run.iter().filter_map(|dispatch| command(dispatch, Some(cache), extent_of(sequence))));
        }
    }
    commands
}

fn extent_of(sequence: &Sequence<'_, Cache>) -> Extent {
    Extent { tokens: sequence.tokens, position: sequence.position }
}

#[allow(clippy::too_many_arguments)]
fn send_inputs(
    resident: &Resident,
    context: &Context,
    frame: &mut Frame,
    encoder: &mut wgpu::CommandEncoder,
    (feed, fetch): (Feed<'_>, Fetch<'_>),
    sequences: &[Sequence<'_, Cache>],
    outputs: &[usize],
    vocabulary: usize,
) -> Result<()> {
    let mut step = StepUniform { outputs: outputs.len() as u32, ..Default::default() };
    step.output_rows.iter_mut().zip(outputs).for_each(|(slot, &row)| *slot = row as u32);
    let uniforms = sequences.iter().map(|sequence| {
        let (split_size, splits) = extent_of(sequence).splits();
        let first_row = step.tokens;
        step.tokens += sequence.tokens as u32;
        let [tokens, position, split_size, splits] =
            [sequence.tokens, sequence.position, split_size, splits].map(|n| n as u32);
        SequenceUniform { first_row, tokens, position, split_size, splits }
    });
    let uniforms: Vec<_> = uniforms.collect();

    let mut writes = vec![(&resident.step, bytemuck::bytes_of(&step))];
    writes.extend(
        sequences
            .iter()
            .zip(&uniforms)
            .map(|(sequence, uniform)| (&sequence.cache.sequence, bytemuck::bytes_of(uniform))),
    );
    match feed {
        Feed::Tokens(tokens) => writes.push((&resident.tokens, bytemuck::cast_slice(tokens))),
        Feed::Residual(residual) => writes.push((resident.scratch(Slot::Residual), bytemuck::cast_slice(residual))),
        Feed::Picked => encoder.copy_buffer_to_buffer(&sequences[0].cache.picked, 0, &resident.tokens, 0, 4),
        Feed::Kept => {}
    }
    let sampler;
    if let Fetch::Token(draw) = fetch {
        // The token being fed is the most recent of all, and the host has yet to see it.
        let unseen = matches!(feed, Feed::Picked) && draw.rules.penalty_window() > 0;
        let header = SamplerHeader::new(draw, unseen.into(), vocabulary);
        sampler = [bytemuck::bytes_of(&header), bytemuck::cast_slice(draw.recent)].concat();
        writes.push((&resident.sampler, &sampler));
        if unseen {
            encoder.copy_buffer_to_buffer(&sequences[0].cache.picked, 0, &resident.sampler, sampler.len() as u64, 4);
        }
    }
    frame.send(context, encoder, &writes)
}
