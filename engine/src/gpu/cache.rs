//! One session's state on one GPU.

use std::collections::BTreeMap;
use std::sync::Arc;

use onecopy_shaders::Binding;

use super::context::Context;
use super::layout::CachePiece;
use super::memory::{Allocation, small_buffer};
use super::opened::Opened;
use super::pipelines::Pipelines;
use crate::Result;

pub struct Cache {
    /// Where this session's tokens are in the current step.
    pub(super) sequence: wgpu::Buffer,
    /// The last token picked for it, which its next step can take without the host having seen it.
    pub(super) picked: wgpu::Buffer,
    /// By stage, then piece.
    pub(super) pieces: BTreeMap<usize, Vec<Arc<HeldPiece>>>,
    /// Whether its keys are rotated by a model's factors for long texts.
    pub is_long: bool,
    _opened: Opened,
}

pub(super) struct HeldPiece {
    pub layout: CachePiece,
    pub allocation: Allocation,
    pub group: wgpu::BindGroup,
}

impl Cache {
    pub(super) fn new<'a>(
        context: &Context,
        pipelines: &mut Pipelines,
        stages: impl Iterator<Item = (usize, &'a [CachePiece])>,
    ) -> Result<Self> {
        let sequence = small_buffer(context, "sequence", 32, wgpu::BufferUsages::UNIFORM)?;
        let picked = small_buffer(context, "last picked", 4, wgpu::BufferUsages::COPY_SRC)?;
        let mut piece = |layout: &CachePiece| {
            let allocation = context.allocate("cache", layout.bytes())?;
            let planes = layout.planes.iter().map(|plane| allocation.range(plane.clone()));
            let buffers = [sequence.as_entire_binding()].into_iter().chain(planes).collect();
            let bindings = Binding::of_cache(layout.planes.len());
            let group = context.checked(0, || Ok(pipelines.bind(context, bindings, buffers)))?;
            Ok(Arc::new(HeldPiece { layout: layout.clone(), allocation, group }))
        };
        let pieces = stages.map(|(stage, pieces)| Ok((stage, pieces.iter().map(&mut piece).collect::<Result<_>>()?)));
        Ok(Self {
            pieces: pieces.collect::<Result<_>>()?,
            sequence,
            picked,
            is_long: false,
            _opened: context.opened.clone(),
        })
    }
}
