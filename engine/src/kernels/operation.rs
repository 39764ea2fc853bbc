//! One of the GPU executor's fused ops, lowered as in a model, and bound to a caller's buffers.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use bytemuck::{bytes_of, cast_slice};
use wgpu::{BindingResource, BufferSlice, CommandEncoder};

use super::Kernels;
use super::call::{self, Activations};
use crate::gpu::Context;
use crate::gpu::device::memory::Allocation;
use crate::gpu::device::pipelines::bind_group;
use crate::gpu::execute::interleave::Source;
use crate::gpu::execute::pool::StagePool;
use crate::gpu::execute::uniforms::StepUniform;
use crate::gpu::execute::weights::{StagingRing, Weights};
use crate::gpu::lower::fused::{FusedOp, ScratchSlot};
use crate::gpu::lower::launch::{Launch, Mode, Resource, launches};
use crate::gpu::lower::layout::{StageLayout, TOKEN_TILE};
use crate::gpu::lower::pack::ALIGNMENT;
use crate::gpu::lower::profile::Profile;
use crate::gpu::lower::work::WorkLists;
use crate::program::{Batch, Capacity, Sequence};
use crate::{CacheType, Error, Result};

/// The slots that stand for the caller's buffers.
pub const INPUT: ScratchSlot = ScratchSlot::Borrowed;
pub const OUTPUT: ScratchSlot = ScratchSlot::Value(0);
/// A call is cut into batches of at most this many tokens, so that neither scratch, grids nor bindings limit it.
const MAX_BATCH: usize = 512;

/// An op's sizes, apart from its weights.
#[derive(Debug, Clone, Copy)]
pub struct Outline {
    pub input_width: usize,
    pub output_width: usize,
    pub context: usize,
    pub cache_type: CacheType,
}

impl Outline {
    /// The outline of an op that has no KV cache.
    pub fn new(input_width: usize, output_width: usize) -> Self {
        Self { input_width, output_width, context: 0, cache_type: CacheType::default() }
    }

    /// The tokens in a batch. They are whole tiles, so that every batch starts where a buffer can be bound.
    fn batch(self, max_binding: u64) -> Result<usize> {
        let (width, widest) = (self.input_width.max(self.output_width), max_binding as usize / (4 * TOKEN_TILE));
        if width > widest {
            return Err(Error::InvalidShape(format!("a token of {width} numbers is more than this device's {widest}")));
        }
        // Attention's partial results are larger than its output.
        let tiles = if self.context > 0 { (widest / width / 2).max(1) } else { widest / width };
        Ok(MAX_BATCH.min(tiles * TOKEN_TILE))
    }
}

pub struct Operation {
    pub outline: Outline,
    batch: usize,
    dispatches: HashMap<Mode, Vec<CompiledLaunch>>,
    weights: Weights,
    /// Attention's KV cache. It is one sequence's, whose pages are in order.
    pool: Option<StagePool>,
    /// Its operand and partial results, if it has any. Nothing in them outlasts a batch.
    scratch: HashMap<ScratchSlot, Arc<Allocation>>,
    steps: StepTable,
    /// What a storage binding's offset must be a multiple of.
    alignment: u32,
    context: Arc<Context>,
}

struct CompiledLaunch {
    launch: Launch,
    pipeline: wgpu::ComputePipeline,
    /// The layout of its first bind group.
    layout: wgpu::BindGroupLayout,
}

/// A launch that is bound to one batch.
struct BoundLaunch<'a> {
    pipeline: &'a wgpu::ComputePipeline,
    groups: Vec<wgpu::BindGroup>,
    grid: [u32; 3],
}

impl Operation {
    pub fn new(kernels: &mut Kernels, op: FusedOp, outline: Outline, source: &dyn Source) -> Result<Self> {
        let context = kernels.context.clone();
        call::require_device(&context)?;
        let batch = outline.batch(context.profile.max_binding)?;
        let capacity = Capacity::whole(outline.context, batch, outline.cache_type);
        let layout = StageLayout::of_op(op, capacity, &context.profile)?;

        // All the memory is taken first, so that a refusal comes before the slow part.
        let mut weights = Weights::allocate(&context, &layout.packs)?;
        let pool = layout
            .pool
            .as_ref()
            .map(|pool| StagePool::new(&context, &mut kernels.pipelines, pool, pool.keeping.share(capacity)));
        let pool = pool.transpose()?;
        let scratch = [ScratchSlot::Operand, ScratchSlot::Partials].into_iter().filter_map(|slot| {
            let bytes = *layout.scratch.get(slot.index()).filter(|&&bytes| bytes > 0)?;
            Some(kernels.scratch(slot, bytes).map(|buffer| (slot, buffer)))
        });
        let scratch = scratch.collect::<Result<_>>()?;

        let mut ring = StagingRing::new(&context);
        weights.fill(&layout.packs, source, &mut ring)?;
        ring.finish()?;
        pool.iter().try_for_each(|pool| clear(&context, pool))?;
        let dispatches = compile(kernels, &layout)?;
        let (steps, alignment) = (kernels.steps.clone(), context.device.limits().min_storage_buffer_offset_alignment);
        Ok(Self { outline, batch, dispatches, weights, pool, scratch, steps, alignment, context })
    }

    /// Records the op for `tokens` tokens. If it has a cache, `position` and `tokens` must be known to fit it.
    pub fn record(
        &self,
        encoder: &mut CommandEncoder,
        input: BufferSlice<'_>,
        output: BufferSlice<'_>,
        tokens: usize,
        position: usize,
    ) -> Result<()> {
        call::check(&self.context, encoder, [input, output], tokens)?;
        let input = Activations::new("input", input, tokens, self.outline.input_width, self.alignment)?;
        let output = Activations::new("output", output, tokens, self.outline.output_width, self.alignment)?;

        // Everything is bound before anything is recorded, since one invalid command would spoil the whole encoder.
        let mut commands = Vec::new();
        for first in (0..tokens).step_by(self.batch) {
            let rows = first..tokens.min(first + self.batch);
            let keeping = self.pool.as_ref().map(|pool| pool.layout.keeping);
            let batch = Batch::of(Sequence::in_first_pages(position + rows.start..position + rows.end, keeping));
            commands.extend(self.bind(&input.binding(rows.clone()), &output.binding(rows), &batch)?);
        }
        self.context.checked(0, || {
            let descriptor = wgpu::ComputePassDescriptor { label: Some("onecopy"), ..Default::default() };
            let mut pass = encoder.begin_compute_pass(&descriptor);
            for BoundLaunch { pipeline, groups, grid: [x, y, z] } in &commands {
                pass.set_pipeline(pipeline);
                (0..).zip(groups).for_each(|(index, group)| pass.set_bind_group(index, group, &[]));
                pass.dispatch_workgroups(*x, *y, *z);
            }
            Ok(())
        })
    }

    fn bind(&self, input: &BindingResource, output: &BindingResource, batch: &Batch) -> Result<Vec<BoundLaunch<'_>>> {
        let (context, tokens, mut lists) = (&*self.context, batch.rows(), WorkLists::new(batch));
        let mut commands = Vec::new();
        for CompiledLaunch { launch, pipeline, layout } in &self.dispatches[&Mode::of(tokens)] {
            // Each batch has its own work lists: a write to a shared one would reach all the calls of a submission.
            let work = match launch.work().map(|kind| lists.get(kind)) {
                Some(list) if list.items == 0 => continue,
                Some(list) => {
                    Some(context.filled_buffer("work list", cast_slice(&list.words), wgpu::BufferUsages::STORAGE)?)
                }
                None => None,
            };
            let resources = launch.resources.iter().map(|resource| match (*resource, &work) {
                (Resource::Pack { pack, .. }, ..) => self.weights.binding(pack),
                (Resource::Step, ..) => self.steps.binding(tokens),
                (Resource::Scratch(INPUT), ..) => input.clone(),
                (Resource::Scratch(OUTPUT), ..) => output.clone(),
                (Resource::Scratch(slot), _) => self.scratch[&slot].buffer().as_entire_binding(),
                (Resource::Work(_), Some(work)) => work.as_entire_binding(),
                (other, ..) => unreachable!("no public kernel uses {other:?}"),
            });
            let group =
                context.checked(0, || Ok(bind_group(context, layout, resources))).map_err(call::blame_buffers)?;
            let each = launch.workloads(tokens, launch.pool.and(self.pool.as_ref()), &mut lists);
            commands.extend(each.map(|(piece, workload)| BoundLaunch {
                pipeline,
                groups: [group.clone()].into_iter().chain(piece.map(|piece| piece.group.clone())).collect(),
                grid: workload.grid,
            }));
        }
        Ok(commands)
    }
}

impl fmt::Debug for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.outline.fmt(f)
    }
}

/// Compiles the kernels for every number of tokens, so that recording has nothing left to compile.
fn compile(kernels: &mut Kernels, layout: &StageLayout) -> Result<HashMap<Mode, Vec<CompiledLaunch>>> {
    let Kernels { context, styles, pipelines, .. } = kernels;
    // Without dot products, mat-vec rounds nothing, as `Matmul::record` promises.
    let profile = Profile { fast_dot4: false, ..context.profile };
    let modes = Mode::ALL.map(|mode| (mode, launches(&layout.ops[0], 0, mode, *styles, &profile)));
    pipelines.compile(context, modes.iter().flat_map(|(_, launches)| launches).map(|launch| &launch.kernel))?;
    let mut dispatch = |launch: Launch| CompiledLaunch {
        layout: pipelines.layout(context, launch.kernel.bind_groups()[0]).clone(),
        pipeline: pipelines.get(&launch.kernel).clone(),
        launch,
    };
    Ok(modes.map(|(mode, launches)| (mode, launches.into_iter().map(&mut dispatch).collect())).into())
}

/// Zeroes the cache now. wgpu would otherwise do it in the caller's first submission.
fn clear(context: &Context, pool: &StagePool) -> Result<()> {
    pool.pieces.iter().try_for_each(|piece| {
        context.checked(0, || {
            let mut encoder = context.device.create_command_encoder(&Default::default());
            encoder.clear_buffer(piece.allocation.buffer(), 0, None);
            context.submit([encoder.finish()]).map(drop)
        })
    })
}

/// The uniform of a projection for every size of batch, so that recording one makes no buffer.
#[derive(Clone)]
pub struct StepTable(wgpu::Buffer);

impl StepTable {
    pub fn new(context: &Context) -> Result<Self> {
        let mut bytes = vec![0; MAX_BATCH * ALIGNMENT as usize];
        for (tokens, entry) in (1..).zip(bytes.chunks_exact_mut(ALIGNMENT as usize)) {
            entry[..size_of::<StepUniform>()].copy_from_slice(bytes_of(&StepUniform { tokens, ..Default::default() }));
        }
        context.filled_buffer("steps", &bytes, wgpu::BufferUsages::UNIFORM).map(Self)
    }

    fn binding(&self, tokens: usize) -> BindingResource<'_> {
        let (offset, size) = ((tokens as u64 - 1) * ALIGNMENT, wgpu::BufferSize::new(ALIGNMENT));
        BindingResource::Buffer(wgpu::BufferBinding { buffer: &self.0, offset, size })
    }
}
