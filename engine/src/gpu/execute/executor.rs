//! Runs some of a program's stages on one GPU.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::inputs::Inputs;
use super::pool::StagePool;
use super::resident::Resident;
use super::stream::ring::Ring;
use super::stream::tasks::Stream;
use super::stream::visits::renumber;
use super::uniforms::LOGPROB_WORDS;
use super::weights::Upload;
use crate::gpu::device::context::Context;
use crate::gpu::device::pipelines::Pipelines;
use crate::gpu::lower::fused::ScratchSlot;
use crate::gpu::lower::launch::{self, Launch, Mode};
use crate::gpu::lower::styles::{KernelChoice, Styles};
use crate::gpu::lower::work::WorkLists;
use crate::gpu::queue::command::{Command, Dispatch};
use crate::gpu::queue::forecast::CostByKind;
use crate::gpu::queue::recorder::{ListNumber, Recorder};
use crate::gpu::queue::stopwatch::{KernelTime, Stopwatch};
use crate::gpu::queue::transfer::TransferBuffers;
use crate::program::{
    Arithmetic, Batch, CUT_MULTIPLE, Capacity, Head, Input, Keeping, MATVEC_TILE, MAX_GUESS, MAX_LOGIT_ROWS,
    MAX_SEQUENCES, Output, PROJECTED_ROWS, Program, Role, Sequence, WeightReader, first_rows, scratch_pages,
};
use crate::sample::{Logprobs, MAX_LISTED_TOKENS, MAX_TOP_LOGPROBS, Scoring};
use crate::{Error, Result};

/// A step that has been queued. Once it is no longer streaming, it runs even if this is dropped.
pub struct QueuedStep {
    transfers: TransferBuffers,
    /// A step that streams nothing is one list, and so has no tasks.
    pub(super) stream: Stream,
    /// How many numbers it reads back of each part of [`Fetched`].
    counts: [usize; 4],
    /// The scoring of each output that is sampled.
    scorings: Vec<Option<Scoring>>,
}

impl QueuedStep {
    /// Whether it needs more calls of [`Executor::stream`], before which the GPU must be given nothing else.
    pub fn is_streaming(&self) -> bool {
        !self.stream.is_done()
    }
}

/// What a step has read back.
pub struct Fetched {
    /// The rows of the residual stream that were asked for.
    pub residual: Vec<f32>,
    /// `[rows, vocabulary]`, for the outputs that are not sampled.
    pub logits: Vec<f32>,
    /// A token for each output that is sampled, with its log-probabilities if its draw asks for them. It is `u32::MAX` if
    /// a logit was not finite.
    pub tokens: Vec<(u32, Option<Logprobs>)>,
}

/// A list of dispatches that is bound once and recorded at every step.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Section {
    Stage(usize, Mode, Styles),
    Output { stage: usize, round: usize, mode: Mode, styles: Styles },
    Sampling { round: usize, scores: bool },
}

pub struct Executor {
    pub(in crate::gpu) resident: Resident,
    /// The pool of each stage that keeps its state here.
    pub(in crate::gpu) pools: BTreeMap<usize, StagePool>,
    /// The pool that an encoder's layers use in turn.
    pub(in crate::gpu) scratch_pool: Option<StagePool>,
    pub ring: Ring,
    /// The list that copies the pool that was last resized.
    pub(super) last_resize: ListNumber,
    pub(in crate::gpu) pipelines: Pipelines,
    pub(in crate::gpu) recorder: Recorder,
    pub(in crate::gpu) styles: Styles,
    sections: HashMap<Section, Vec<Dispatch>>,
    spare_transfers: Vec<TransferBuffers>,
    pub(in crate::gpu) capacity: Capacity,
    pub(in crate::gpu) width: usize,
    pub(in crate::gpu) vocabulary: usize,
    pub(in crate::gpu) output_stage: usize,
    /// The role of each of the program's stages, its head's included, and the width of the residual stream after it.
    stages: Vec<(Role, usize)>,
    /// The stages from here on take only one token at a time.
    pub(in crate::gpu) end_of_batched: usize,
    pub(in crate::gpu) context: Arc<Context>,
}

impl Executor {
    /// Takes the memory for `stages`, with the least pools. [`Self::fill`] must follow.
    pub fn allocate(context: Arc<Context>, program: &Program, stages: &[usize], capacity: Capacity) -> Result<Self> {
        Self::with_ring(context, program, stages, &BTreeMap::new(), capacity)
    }

    /// As [`Self::allocate`], with a ring for the `streamed` stages, each of which comes with its fewest rows.
    pub fn with_ring(
        context: Arc<Context>,
        program: &Program,
        stages: &[usize],
        streamed: &BTreeMap<usize, usize>,
        capacity: Capacity,
    ) -> Result<Self> {
        let resident =
            Resident::allocate(&context, program, stages, &Vec::from_iter(streamed.keys().copied()), capacity)?;
        let mut pipelines = Pipelines::default();
        let layouts = stages.iter().filter_map(|index| Some((*index, resident.stages[index].layout.pool.as_ref()?)));
        let pools = layouts.map(|(index, layout)| {
            Ok((index, StagePool::new(&context, &mut pipelines, layout, layout.keeping.least_pages(capacity))?))
        });
        let pools = pools.collect::<Result<_>>()?;
        let mut shared =
            Vec::from_iter(resident.stages.values().filter_map(|stage| stage.layout.scratch_pool.as_ref()));
        shared.dedup();
        assert!(shared.len() <= 1, "an encoder's layers have the same heads");
        let scratch_pool =
            shared.pop().map(|layout| StagePool::new(&context, &mut pipelines, layout, scratch_pages(capacity)));
        Ok(Self {
            pools,
            scratch_pool: scratch_pool.transpose()?,
            ring: Ring::allocate(&context, &mut pipelines, &resident, streamed, capacity)?,
            last_resize: ListNumber::default(),
            resident,
            pipelines,
            recorder: Recorder::new(),
            styles: Styles::by_rule(&context.profile),
            sections: HashMap::new(),
            // One step runs while the next is queued.
            spare_transfers: vec![TransferBuffers::new(&context)?, TransferBuffers::new(&context)?],
            capacity,
            width: program.width,
            vocabulary: program.vocabulary,
            output_stage: program.stages.len() - 1,
            stages: program.all_stages().map(|stage| (stage.role, stage.stream_width())).collect(),
            end_of_batched: program.stages.len() + program.head.as_ref().map_or(0, Head::caching_stages),
            context,
        })
    }

    pub fn fill(&mut self, reader: &WeightReader<'_>) -> Result<()> {
        self.resident.fill(&self.context, reader)
    }

    /// What [`Self::fill`] would write, for a caller that writes it in an order of its own.
    pub fn uploads(&self) -> impl Iterator<Item = Upload> {
        self.resident.uploads()
    }

    /// The pool that a stage's dispatches bind.
    pub(super) fn pool(&self, stage: usize) -> &StagePool {
        self.pools.get(&stage).or(self.scratch_pool.as_ref()).unwrap_or_else(|| &self.ring.pools[&stage])
    }

    pub fn kernel_choice(&self) -> KernelChoice {
        let Styles { matvec, matmul, attention } = self.styles;
        KernelChoice { device: self.context.info.name.clone(), matvec, matmul, attention }
    }

    /// As [`Context::fatal`].
    pub fn fatal(&self, error: Error) -> Error {
        self.context.fatal(error)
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

    /// How many of the first `rows` tokens of `sequences` a step may take without any one dispatch running too long: for
    /// the driver, or for a frame's `allowance`. Each sequence is the positions that it has yet to cache.
    pub fn step_limit(
        &mut self,
        sequences: &[Range<usize>],
        mut rows: usize,
        arithmetic: Arithmetic,
        allowance: Option<Duration>,
    ) -> Result<usize> {
        // Within a frame, a step of fewer rows than 16 would not make a projection shorter.
        let fewest = match (arithmetic, allowance) {
            (Arithmetic::MatVec, _) => MATVEC_TILE,
            (Arithmetic::Matmul, None) => CUT_MULTIPLE,
            (Arithmetic::Matmul, Some(_)) => 16,
        };
        if rows <= allowance.map_or(fewest, |_| MATVEC_TILE) && rows <= sequences[0].len() {
            return Ok(rows);
        }
        let pools = self.pools.values().chain(self.ring.pools.values()).chain(&self.scratch_pool);
        let keepings = BTreeSet::from_iter(pools.map(|pool| pool.layout.keeping));
        let uncut = rows;
        // The longest dispatch of those that count, as a share of what it may take.
        let mut longest = |rows: usize, counts: fn(&&Command) -> bool| -> Result<f64> {
            let length = if allowance.is_some() { rows } else { uncut };
            let sections = self.layers(Mode::new(arithmetic.for_rows(length), length))?;
            let taken = first_rows(sequences, rows);
            let sequences = taken.map(|positions| Sequence::in_first_pages(positions, keepings.iter().copied()));
            let batch = Batch { sequences: sequences.collect(), arithmetic, uncut: None };
            let sections: Vec<_> = sections.iter().map(|section| (&self.sections[section][..], rows)).collect();
            let share = |command: &Command| {
                // A dispatch may take half of the allowance, so that a frame can be filled, and a wrong forecast does
                // not overfill it.
                let of_frame = allowance.map_or(0.0, |allowance| {
                    self.recorder.forecast.seconds(&CostByKind::of(command)) / (allowance.as_secs_f64() / 2.0)
                });
                of_frame.max(command.workload.cost as f64 / self.recorder.pace.dispatch_budget() as f64)
            };
            let commands = self.commands(&sections, &mut WorkLists::new(&batch));
            Ok(commands.iter().filter(counts).map(share).fold(0.0, f64::max))
        };
        while rows > fewest && longest(rows, |_| true)? > 1.0 {
            rows = rows.next_power_of_two() / 2;
        }
        if allowance.is_some() && rows > MATVEC_TILE && longest(rows, |_| true)? > 2.0 {
            rows = MATVEC_TILE;
        }
        // Attention is one dispatch for all sequences, and does get shorter with fewer of those.
        while rows > sequences[0].len() && longest(rows, |command| command.piece.is_some())? > 1.0 {
            rows = sequences[0].len().max(rows / 2);
        }
        Ok(rows)
    }

    /// Compiles the layers' kernels for steps of every length.
    pub fn compile_layers(&mut self) -> Result<()> {
        let longest = Mode::of(self.capacity.batch);
        Mode::ALL.into_iter().filter(|&mode| mode <= longest).try_for_each(|mode| self.layers(mode).map(drop))
    }

    /// The section of every stage that could run in `mode` on all of a batch's rows, compiled and bound.
    fn layers(&mut self, mode: Mode) -> Result<Vec<Section>> {
        let stages = self.resident.stages.iter().filter(|(_, own)| mode.is_matmul() || !own.is_streamed());
        let stages =
            stages.map(|(&stage, _)| stage).filter(|&stage| stage != self.output_stage && stage < self.end_of_batched);
        let sections = Vec::from_iter(stages.map(|stage| Section::Stage(stage, mode, self.styles)));
        self.prepare(&sections).map(|()| sections)
    }

    /// Queues consecutive `stages`, and then the output stage for the outputs of `inputs`, in rounds. Only the last
    /// round may have rows that are not sampled, since each round writes over the logits of the one before. The
    /// step reads back the `fetched_rows` of the residual stream. A head's output stage is among its `stages`.
    ///
    /// The batch has one numbering of pages, so the stages that have attention or recurrence are all streamed or all not.
    pub fn enqueue(
        &mut self,
        stages: Range<usize>,
        inputs: Inputs<'_>,
        fetched_rows: &[Range<usize>],
    ) -> Result<QueuedStep> {
        let streams = stages.clone().any(|stage| self.resident.stages[&stage].is_streamed());
        assert!(!streams || inputs.batch.arithmetic == Arithmetic::Matmul);
        let visited = || self.ring.pools.range(stages.clone()).map(|(_, pool)| pool);
        let renumbered = visited().next().map(|_| renumber(inputs.batch, visited().map(|pool| pool.layout.keeping)));
        let (batch, visits) = renumbered.unzip();
        let inputs = Inputs { batch: batch.as_ref().unwrap_or(inputs.batch), ..inputs };
        if batch.is_some() {
            assert!(self.pools.range(stages.clone()).next().is_none());
            self.assert_in_range(inputs, visited());
        } else {
            let is_used = |pool: &&StagePool| !inputs.batch.is_for_head() || pool.layout.keeping != Keeping::Recurrent;
            self.assert_in_range(inputs, self.pools.values().filter(is_used).chain(&self.scratch_pool));
        }
        let (rows, outputs) = (inputs.batch.rows(), inputs.outputs);
        assert!(rows <= PROJECTED_ROWS || stages.clone().all(|stage| self.stages[stage].0 != Role::Projector));
        let mode = Mode::new(inputs.batch.arithmetic, inputs.batch.uncut.as_ref().map_or(rows, Range::len));
        // Each section is paired with the number of rows that it runs on.
        let styles = self.styles;
        let layers = |stages: Range<usize>| stages.map(move |stage| (Section::Stage(stage, mode, styles), rows));
        let heads_output = stages.clone().find(|&stage| self.stages[stage].0 == Role::Output);
        let mut sections = Vec::from_iter(layers(stages.start..heads_output.unwrap_or(stages.end)));
        let (stage, mut logit_rows) = (heads_output.unwrap_or(self.output_stage), 0..0);
        let scorings = Vec::from_iter(outputs.iter().map_while(|output| Some(output.draw?.scoring)));
        let scores = scorings.iter().any(Option::is_some);
        for (round, outputs) in outputs.chunks(MAX_LOGIT_ROWS).enumerate() {
            assert!(logit_rows.is_empty());
            logit_rows = outputs.partition_point(|output| output.draw.is_some())..outputs.len();
            sections.push((Section::Output { stage, round, mode: Mode::of(outputs.len()), styles }, outputs.len()));
            sections.extend((logit_rows.start > 0).then_some((Section::Sampling { round, scores }, logit_rows.start)));
        }
        sections.extend(heads_output.into_iter().flat_map(|output| layers(output + 1..stages.end)));
        self.prepare(&Vec::from_iter(sections.iter().map(|&(section, _)| section)))?;

        let mut transfers = self.spare_transfers.pop().map_or_else(|| TransferBuffers::new(&self.context), Ok)?;
        let sections: Vec<_> = sections.iter().map(|(section, rows)| (&self.sections[section][..], *rows)).collect();
        let mut list = self.command_list(inputs, &sections, &mut transfers)?;
        let width = self.stages[stages.end - 1].1;
        let residual = Vec::from_iter(fetched_rows.iter().map(|rows| rows.start * width..rows.end * width));
        let logits = logit_rows.start * self.vocabulary..logit_rows.end * self.vocabulary;
        let parts = [
            (self.resident.reserved(ScratchSlot::Residual), residual),
            (self.resident.reserved(ScratchSlot::Logits), Vec::from([logits])),
            (Some(&self.resident.sampled), Vec::from_iter(Some(0..scorings.len()))),
            (Some(&self.resident.logprobs), Vec::from_iter(scores.then_some(0..scorings.len() * LOGPROB_WORDS))),
        ];
        let regions = parts.iter().flat_map(|(buffer, all)| {
            all.iter().filter_map(|at| Some(((*buffer)?, 4 * at.start as u64..4 * at.end as u64)))
        });
        list.closing = Some(transfers.fetch(&self.context, &Vec::from_iter(regions))?);
        let counts = parts.map(|(_, all)| all.iter().map(Range::len).sum());
        let stream = if streams {
            self.stream_of(list, rows, &visits.unwrap_or_default())
        } else {
            Stream::after(self.recorder.enqueue(list)?)
        };
        Ok(QueuedStep { transfers, stream, counts, scorings })
    }

    /// Kernels do not check their indices, so all that a batch tells them is checked here. Work lists take their pages
    /// from its tables, and panic at a position that a table lacks.
    fn assert_in_range<'a>(
        &self,
        Inputs { batch, outputs, .. }: Inputs<'_>,
        pools: impl Iterator<Item = &'a StagePool>,
    ) {
        let (Capacity { batch: most_rows, context, .. }, rows) = (self.capacity, batch.rows());
        assert!((1..=most_rows).contains(&rows) && batch.sequences.len() <= MAX_SEQUENCES);
        assert!(batch.arithmetic == Arithmetic::Matmul || rows <= MAX_SEQUENCES);
        // A token that the host has yet to see is one more recent token.
        let unseen =
            |output: &Output<'_>| usize::from(matches!(batch.sequences[output.sequence].input, Input::Sampled(_)));
        let listed = Vec::from_iter(outputs.iter().filter_map(|output| Some(output.draw?.listed() + unseen(output))));
        assert!(listed.len() <= MAX_SEQUENCES && listed.iter().all(|&count| count <= MAX_LISTED_TOKENS));
        assert!(outputs.iter().all(|output| output.row < rows));
        assert!(outputs.iter().filter_map(|output| output.draw?.scoring).all(|own| own.likeliest <= MAX_TOP_LOGPROBS));
        // Pools of one kind may differ in size while they are being resized.
        let mut sizes = BTreeMap::new();
        for pool in pools {
            let size = sizes.entry(pool.layout.keeping).or_insert(pool.pages);
            *size = pool.pages.min(*size);
        }
        for sequence in &batch.sequences {
            assert!(sequence.tokens() > 0 && sequence.positions().end <= context);
            assert!(!matches!(sequence.input, Input::Sampled(MAX_SEQUENCES..)));
            // Only the kernel for one token, when it appends nothing, has no other use for RoPE's position.
            assert!(sequence.lead() == 0 || rows == 1);
            for (&keeping, &size) in &sizes {
                let is_in_pool = |page: &u32| (*page as usize) < size;
                if keeping == Keeping::Recurrent {
                    let own = sequence.pages.recurrence();
                    assert!(own.source.iter().chain([&own.destination]).all(is_in_pool));
                    assert!(own.source != Some(own.destination));
                    assert!(own.unfolded <= own.source.map_or(0, |_| MAX_GUESS));
                    assert!(!own.is_guess || sequence.tokens() <= MAX_GUESS);
                } else {
                    assert!(sequence.pages.table(keeping).pages.iter().all(is_in_pool));
                }
            }
        }
    }

    /// Ready once a step that is not streaming is done.
    pub fn status(&mut self, step: &QueuedStep) -> Poll<Result<()>> {
        self.recorder.status(step.stream.last)
    }

    /// What a finished step has read back.
    pub fn receive(&mut self, QueuedStep { mut transfers, counts, scorings, .. }: QueuedStep) -> Result<Fetched> {
        let mut residual = vec![0.0; counts.iter().sum()];
        self.context.checked(0, || transfers.receive(&self.context, bytemuck::cast_slice_mut(&mut residual)))?;
        self.spare_transfers.push(transfers);
        let words: Vec<u32> = bytemuck::cast_vec(residual.split_off(counts[0] + counts[1]));
        let logprobs = |index: usize| Some(scorings[index]?.of_kernel(&words[counts[2] + index * LOGPROB_WORDS..]));
        let tokens = (0..counts[2]).map(|index| (words[index], logprobs(index))).collect();
        Ok(Fetched { logits: residual.split_off(counts[0]), residual, tokens })
    }

    /// Returns once the step that [`Self::status`] last found pending is done, or has failed.
    pub fn wait(&mut self) {
        self.recorder.wait(&self.context);
    }

    /// As [`Self::wait`]. A browser cannot wait, so there it only submits everything.
    pub fn wait_if_possible(&mut self) {
        self.recorder.wait_if_possible(&self.context);
    }

    /// It changes whenever a wait has come to anything.
    pub fn progress(&self) -> impl PartialEq + use<> {
        self.recorder.progress()
    }

    /// As [`Self::wait_if_possible`], and times the kernels on the way, so that later frames are filled well.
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
        let of_stage = |stage, mode, styles| {
            let ops = self.resident.stages[&stage].layout.ops.iter();
            ops.flat_map(|lowered| launch::launches(lowered, stage, mode, styles, &self.context.profile)).collect()
        };
        let launches = |section: &Section| match *section {
            Section::Stage(stage, mode, styles) | Section::Output { stage, mode, styles, .. } => {
                of_stage(stage, mode, styles)
            }
            Section::Sampling { scores, .. } => launch::sampling(self.vocabulary as u32, scores),
        };
        let missing = sections.iter().filter(|section| !self.sections.contains_key(section));
        let missing: Vec<(_, Vec<Launch>)> = missing.map(|section| (*section, launches(section))).collect();
        if missing.is_empty() {
            return Ok(());
        }
        let kernels = missing.iter().flat_map(|(_, launches)| launches).map(|launch| &launch.kernel);
        self.pipelines.compile_apart(&self.context, kernels)?;
        for (section, launches) in missing {
            let round = match section {
                Section::Stage(..) => 0,
                Section::Output { round, .. } | Section::Sampling { round, .. } => round,
            };
            let dispatches = self.bind(launches, round)?;
            self.sections.insert(section, dispatches);
        }
        Ok(())
    }

    /// Binds launches whose kernels have been compiled, for this `round` of the output stage.
    pub(in crate::gpu) fn bind(&mut self, launches: Vec<Launch>, round: usize) -> Result<Vec<Dispatch>> {
        let bind = |launch| self.resident.bind(&self.context, &mut self.pipelines, launch, round);
        self.context.checked(0, || launches.into_iter().map(bind).collect())
    }
}
