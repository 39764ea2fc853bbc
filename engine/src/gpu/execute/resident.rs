//! What an executor keeps on its device: weights, scratch, and the dispatches that are bound to them.

use std::collections::{BTreeMap, HashMap};

use super::stream::layout::{BufferBytes, streamed_layout};
use super::uniforms::{DrawRecord, LOGPROB_WORDS, StepUniform};
use super::weights::{StagingRing, Upload, Weights};
use crate::Result;
use crate::gpu::device::context::Context;
use crate::gpu::device::memory::Allocation;
use crate::gpu::device::pipelines::Pipelines;
use crate::gpu::lower::fused::ScratchSlot;
use crate::gpu::lower::launch::{Launch, Resource};
use crate::gpu::lower::layout::StageLayout;
use crate::gpu::lower::work::WorkKind;
use crate::gpu::queue::command::Dispatch;
use crate::program::{Capacity, MAX_LOGIT_ROWS, MAX_SEQUENCES, Program, WeightReader};
use crate::sample::MAX_LISTED_TOKENS;

/// The most rounds of the output stage in one list of commands: those that sample, and one more for logits.
const ROUNDS: usize = MAX_SEQUENCES / MAX_LOGIT_ROWS + 1;

pub struct ResidentStage {
    pub layout: StageLayout,
    /// A streamed stage has none. Each of its packs is put in the window just before it is read.
    weights: Option<Weights>,
}

impl ResidentStage {
    pub fn is_streamed(&self) -> bool {
        self.weights.is_none()
    }
}

pub struct Resident {
    pub stages: BTreeMap<usize, ResidentStage>,
    /// The scratch buffers by [`ScratchSlot::index`], with `None` for a slot that no stage uses.
    scratch: Vec<Option<Allocation>>,
    window: Option<Allocation>,
    /// The uniform of each round of the output stage. The layers read the first.
    pub steps: Vec<wgpu::Buffer>,
    pub tokens: wgpu::Buffer,
    /// A buffer for each kind of work list that a bound dispatch takes.
    pub work: HashMap<WorkKind, wgpu::Buffer>,
    pub draws: wgpu::Buffer,
    pub recent: wgpu::Buffer,
    /// The tokens of the last batch that sampled any.
    pub sampled: wgpu::Buffer,
    pub logprobs: wgpu::Buffer,
    capacity: Capacity,
}

impl Resident {
    /// Takes all the memory and reads nothing, so that a refusal comes before the slow part.
    pub fn allocate(
        context: &Context,
        program: &Program,
        stages: &[usize],
        streamed: &[usize],
        capacity: Capacity,
    ) -> Result<Self> {
        let with_output = stages.contains(&(program.stages.len() - 1));
        let layouts =
            stages.iter().map(|&stage| StageLayout::new(program, stage, with_output, capacity, &context.profile));
        let visitors = streamed.iter().map(|&stage| streamed_layout(program, stage, capacity, &context.profile));
        let layouts = layouts.chain(visitors).collect::<Result<Vec<_>>>()?;
        let window = layouts[stages.len()..].iter().map(|layout| BufferBytes::of(layout).window).max();
        let slots = layouts.iter().map(|layout| layout.scratch.len()).max().unwrap_or(0);
        let scratch = (0..slots).map(|slot| {
            let size =
                layouts.iter().filter_map(|layout| layout.scratch.get(slot).copied()).max().filter(|&size| size > 0);
            size.map(|size| context.allocate("scratch", size)).transpose()
        });
        let scratch = scratch.collect::<Result<_>>()?;
        let stages = stages.iter().chain(streamed).zip(layouts).map(|(&stage, layout)| {
            let weights = (!streamed.contains(&stage)).then(|| Weights::allocate(context, &layout.packs));
            Ok((stage, ResidentStage { weights: weights.transpose()?, layout }))
        });
        use wgpu::BufferUsages as Usage;
        let step =
            |_| context.small_buffer("step", size_of::<StepUniform>().next_multiple_of(16) as u64, Usage::UNIFORM);
        let per_draw = |label, bytes: usize| {
            context.small_buffer(label, (MAX_SEQUENCES * bytes) as u64, Usage::STORAGE | Usage::COPY_SRC)
        };
        Ok(Self {
            stages: stages.collect::<Result<_>>()?,
            scratch,
            window: window.map(|size| context.allocate("window", size)).transpose()?,
            steps: (0..ROUNDS).map(step).collect::<Result<_>>()?,
            tokens: context.small_buffer("tokens", 4 * capacity.batch as u64, Usage::STORAGE)?,
            work: HashMap::new(),
            draws: per_draw("draws", size_of::<DrawRecord>())?,
            recent: per_draw("recent tokens", 4 * MAX_LISTED_TOKENS)?,
            sampled: per_draw("sampled", 4)?,
            logprobs: per_draw("logprobs", 4 * LOGPROB_WORDS)?,
            capacity,
        })
    }

    pub fn fill(&mut self, context: &Context, reader: &WeightReader<'_>) -> Result<()> {
        let mut ring = StagingRing::new(context);
        for ResidentStage { layout, weights } in self.stages.values_mut() {
            weights.iter_mut().try_for_each(|weights| weights.fill(&layout.packs, reader, &mut ring))?;
        }
        ring.finish()
    }

    pub fn uploads(&self) -> impl Iterator<Item = Upload> {
        self.stages
            .values()
            .flat_map(|stage| stage.weights.iter().flat_map(|weights| weights.uploads(&stage.layout.packs)))
    }

    pub fn window(&self) -> &Allocation {
        self.window.as_ref().expect("a GPU that streams has a window")
    }

    pub fn scratch(&self, slot: ScratchSlot) -> &wgpu::Buffer {
        self.reserved(slot).expect("the layout reserved every slot that it uses")
    }

    /// The slot's buffer, or `None` if no stage on this device uses it.
    pub fn reserved(&self, slot: ScratchSlot) -> Option<&wgpu::Buffer> {
        self.scratch.get(slot.index())?.as_ref().map(Allocation::buffer)
    }

    /// Binds a launch whose kernel has been compiled, to the uniform of this `round`.
    pub fn bind(
        &mut self,
        context: &Context,
        pipelines: &mut Pipelines,
        launch: Launch,
        round: usize,
    ) -> Result<Dispatch> {
        if let Some(kind) = launch.work().filter(|kind| !self.work.contains_key(kind)) {
            let buffer =
                context.small_buffer("work list", kind.most_bytes(self.capacity), wgpu::BufferUsages::STORAGE)?;
            self.work.insert(kind, buffer);
        }
        let buffers = launch.resources.iter().map(|resource| match *resource {
            Resource::Pack { stage, pack } => match &self.stages[&stage] {
                ResidentStage { weights: Some(weights), .. } => weights.binding(pack),
                ResidentStage { layout, .. } => self.window().range(0..layout.packs[pack].bytes),
            },
            Resource::Scratch(slot) => self.scratch(slot).as_entire_binding(),
            Resource::Step => self.steps[round].as_entire_binding(),
            Resource::Tokens => self.tokens.as_entire_binding(),
            Resource::Work(kind) => self.work[&kind].as_entire_binding(),
            Resource::Draws => self.draws.as_entire_binding(),
            Resource::Recent => self.recent.as_entire_binding(),
            Resource::Sampled => self.sampled.as_entire_binding(),
            Resource::Logprobs => self.logprobs.as_entire_binding(),
        });
        let group = pipelines.bind(context, launch.kernel.bind_groups()[0], buffers.collect());
        Ok(Dispatch { pipeline: pipelines.get(&launch.kernel).clone(), group, launch: launch.into() })
    }
}
