//! One stage's pool of KV pages or recurrent states on one GPU, which all sequences share.

use std::sync::Arc;

use onecopy_shaders::Binding;

use crate::gpu::device::context::Context;
use crate::gpu::device::pipelines::Pipelines;
use crate::gpu::lower::launch::Launch;
use crate::gpu::lower::layout::PoolLayout;
use crate::gpu::lower::work::WorkLists;
use crate::gpu::lower::workload::Workload;
use crate::gpu::queue::command::{Closing, PoolPiece};
use crate::gpu::queue::transfer::Region;
use crate::{Error, Result};

/// A clone has the same buffers.
#[derive(Clone)]
pub struct StagePool {
    pub layout: PoolLayout,
    pub pages: usize,
    /// A larger pool may be cut into more pieces. Kernels learn a piece's heads from its bind group.
    pub pieces: Vec<Arc<PoolPiece>>,
}

impl StagePool {
    pub fn new(context: &Context, pipelines: &mut Pipelines, layout: &PoolLayout, pages: usize) -> Result<Self> {
        let too_large = || {
            let device = &context.info.name;
            Error::DoesNotFit(format!("{device} cannot bind a larger KV cache; use fewer sessions, or shorter ones"))
        };
        let pieces = layout.cut(pages, &context.profile).ok_or_else(too_large)?.into_iter().map(|heads| {
            let sheets = (pages * heads.len()) as u64;
            let allocation = context.allocate("cache", sheets * layout.planes.iter().sum::<u64>())?;
            // `Piece` in `common/kv_cache.wgsl`, padded to the least size of a uniform.
            let piece = [heads.start, heads.len() as u32, 0, 0];
            let piece = context.filled_buffer("piece", bytemuck::bytes_of(&piece), wgpu::BufferUsages::UNIFORM)?;
            let planes = layout.planes.iter().scan(0, |end, bytes| {
                *end += sheets * bytes;
                Some(allocation.range(*end - sheets * bytes..*end))
            });
            let buffers = [piece.as_entire_binding()].into_iter().chain(planes).collect();
            let group =
                context.checked(0, || Ok(pipelines.bind(context, Binding::of_pool(layout.planes.len()), buffers)))?;
            Ok(Arc::new(PoolPiece { heads, allocation, group }))
        });
        Ok(Self { pieces: pieces.collect::<Result<_>>()?, layout: layout.clone(), pages })
    }

    /// Where a piece has one head of one page in one plane. The head may be the one after its last.
    fn offset(&self, piece: &PoolPiece, plane: usize, page: usize, head: u32) -> u64 {
        let (planes, heads) = (&self.layout.planes, piece.heads.len());
        let sheet = (page * heads) as u64 + u64::from(head - piece.heads.start);
        planes[..plane].iter().sum::<u64>() * (self.pages * heads) as u64 + sheet * planes[plane]
    }

    /// The bytes of one page. They come as `[plane][head]`, however the pool is cut.
    pub fn regions(&self, page: u32) -> impl Iterator<Item = Region<'_>> {
        assert!((page as usize) < self.pages);
        (0..self.layout.planes.len()).flat_map(move |plane| {
            self.pieces.iter().map(move |piece| {
                let at = |head| self.offset(piece, plane, page as usize, head);
                (piece.allocation.buffer(), at(piece.heads.start)..at(piece.heads.end))
            })
        })
    }

    /// The copies that give `other` its first `used` pages. They keep both pools allocated until they are recorded.
    pub fn copies_to(&self, other: &Self, used: usize) -> Closing {
        let mut copies = Vec::new();
        for (from, to) in self.pieces.iter().flat_map(|from| other.pieces.iter().map(move |to| (from, to))) {
            let heads = from.heads.start.max(to.heads.start)..from.heads.end.min(to.heads.end);
            // Where both have the same heads, all the pages are one run of bytes.
            let run = if from.heads == to.heads { used.max(1) } else { 1 };
            for (plane, bytes) in self.layout.planes.iter().enumerate().filter(|_| !heads.is_empty()) {
                copies.extend((0..used).step_by(run).map(|page| {
                    let starts =
                        (self.offset(from, plane, page, heads.start), other.offset(to, plane, page, heads.start));
                    (from.clone(), to.clone(), starts, bytes * (run * heads.len()) as u64)
                }));
            }
        }
        Box::new(move |encoder| {
            for (from, to, starts, size) in copies {
                encoder.copy_buffer_to_buffer(
                    from.allocation.buffer(),
                    starts.0,
                    to.allocation.buffer(),
                    starts.1,
                    size,
                );
            }
        })
    }
}

impl Launch {
    /// Its workload on each piece of its `pool`, or its one workload if it has no pool. It may have no work at all.
    pub fn workloads<'a>(
        &self,
        rows: usize,
        pool: Option<&'a StagePool>,
        lists: &mut WorkLists<'_>,
    ) -> impl Iterator<Item = (Option<&'a Arc<PoolPiece>>, Workload)> {
        let pieces = pool.into_iter().flat_map(|pool| &pool.pieces).map(Some).chain(pool.is_none().then_some(None));
        pieces.filter_map(move |piece| {
            Some((piece, self.workload(rows, piece.map_or(0, |piece| piece.heads.len() as u32), lists)?))
        })
    }
}
