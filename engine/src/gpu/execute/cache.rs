//! One session's KV cache and recurrent state on one GPU.

use std::collections::BTreeMap;
use std::sync::Arc;

use onecopy_shaders::Binding;

use crate::Result;
use crate::gpu::device::context::Context;
use crate::gpu::device::opened::Opened;
use crate::gpu::device::pipelines::Pipelines;
use crate::gpu::lower::launch::CacheAt;
use crate::gpu::lower::layout::CachePiece;
use crate::gpu::lower::workload::Extent;
use crate::gpu::queue::command::{BoundCachePiece, Command, Dispatch};
use crate::program::Sequence;

pub struct Cache {
    /// The uniform that says where this session's tokens are in the current step.
    pub(in crate::gpu) sequence: wgpu::Buffer,
    /// The last token that was sampled for the session. Its next step can take that before the host has seen it.
    pub(in crate::gpu) sampled: wgpu::Buffer,
    /// The buffers of the cache, by stage and then by piece.
    pub(in crate::gpu) pieces: BTreeMap<usize, Vec<Arc<BoundCachePiece>>>,
    /// Whether its keys are rotated by a model's factors for long texts.
    pub is_long: bool,
    _opened: Opened,
}

impl Cache {
    pub(in crate::gpu) fn new<'a>(
        context: &Context,
        pipelines: &mut Pipelines,
        stages: impl Iterator<Item = (usize, &'a [CachePiece])>,
    ) -> Result<Self> {
        let sequence = context.small_buffer("sequence", 32, wgpu::BufferUsages::UNIFORM)?;
        let sampled = context.small_buffer("last sampled", 4, wgpu::BufferUsages::COPY_SRC)?;
        let mut piece = |layout: &CachePiece| {
            let allocation = context.allocate("cache", layout.bytes())?;
            let planes = layout.planes.iter().map(|plane| allocation.range(plane.clone()));
            let buffers = [sequence.as_entire_binding()].into_iter().chain(planes).collect();
            let bindings = Binding::of_cache(layout.planes.len());
            let group = context.checked(0, || Ok(pipelines.bind(context, bindings, buffers)))?;
            Ok(Arc::new(BoundCachePiece { layout: layout.clone(), allocation, group }))
        };
        let pieces = stages.map(|(stage, pieces)| Ok((stage, pieces.iter().map(&mut piece).collect::<Result<_>>()?)));
        Ok(Self {
            pieces: pieces.collect::<Result<_>>()?,
            sequence,
            sampled,
            is_long: false,
            _opened: context.opened.clone(),
        })
    }
}

/// The commands that run `dispatches` on `tokens` rows, which are those of `sequences` if any dispatch has a cache.
pub fn commands_for(dispatches: &[Dispatch], tokens: usize, sequences: &[Sequence<'_, Cache>]) -> Vec<Command> {
    let whole = Extent { tokens, position: 0 };
    let command = |dispatch: &Dispatch, cache: Option<&Arc<BoundCachePiece>>, extent| {
        Some(Command { workload: dispatch.launch.workload(extent)?, dispatch: dispatch.clone(), cache: cache.cloned() })
    };
    let mut commands = Vec::with_capacity(dispatches.len());
    for run in dispatches.chunk_by(|a, b| a.launch.cache == b.launch.cache) {
        let Some(CacheAt { stage, piece }) = run[0].launch.cache else {
            commands.extend(run.iter().filter_map(|dispatch| command(dispatch, None, whole)));
            continue;
        };
        // A sequence's dispatches stay together, since all sequences share the buffer of partial results.
        for sequence in sequences {
            let cache = &sequence.cache.pieces[&stage][piece];
            commands.extend(run.iter().filter_map(|dispatch| command(dispatch, Some(cache), Extent::of(sequence))));
        }
    }
    commands
}
