//! Which stages can be streamed, and what they need of a GPU. It is pure, and the plan and the ring both come from it.

use std::collections::BTreeMap;

use crate::Result;
use crate::gpu::execute::interleave::READ_BYTES;
use crate::gpu::lower::fused::ScratchSlot;
use crate::gpu::lower::layout::{PoolLayout, StageLayout};
use crate::gpu::lower::pack::{ALIGNMENT, Item, tile_bytes};
use crate::gpu::lower::profile::Profile;
use crate::program::{Capacity, Keys, MATVEC_TILE, Op, PAGE, Program, Role, Stage, StreamedBytes};

/// The tokens that each weight must serve for its trip to pay. A bus of 12 to 25 GB/s moves 21 to 44 billion weights of
/// 4.5 bits a second, and eight cores do some 500 billion multiply-adds.
pub const STREAM_TOKENS: usize = 16;
/// The most weights in the window. That is a few milliseconds both of the bus and of a matmul for 512 tokens.
const PIECE_BYTES: u64 = 64 << 20;
/// The staging buffers hold most of a piece between them, so the host has room to work while the GPU multiplies.
pub const STAGING_BUFFERS: usize = 4;
const STAGING_BYTES: u64 = 12 << 20;

/// The fewest rows for which `stage` is streamed, if each weight is to serve `tokens`. An expert serves only the tokens
/// that choose it. Attention over another layer's cache is never streamed.
fn least_rows(stage: &Stage, tokens: usize) -> Option<usize> {
    if matches!(stage.role, Role::Input | Role::Output) || matches!(stage.attention(), Some((_, Keys::Shared { .. }))) {
        return None;
    }
    let each = stage.ops.iter().map(|op| match op {
        Op::Experts { experts, .. } => tokens.saturating_mul(experts.count).div_ceil(experts.used),
        _ => tokens,
    });
    each.chain([MATVEC_TILE + 1]).max()
}

/// Lays out a stage in packs that fit a small window. The same limit holds for scratch and caches, so it doubles until
/// those fit too.
pub fn streamed_layout(program: &Program, stage: usize, capacity: Capacity, profile: &Profile) -> Result<StageLayout> {
    let mut max_binding = PIECE_BYTES.min(profile.max_binding);
    loop {
        match StageLayout::new(program, stage, false, capacity, &Profile { max_binding, ..*profile }) {
            Err(_) if max_binding < profile.max_binding => max_binding = profile.max_binding.min(2 * max_binding),
            layout => return layout,
        }
    }
}

/// The bytes of one of each kind of buffer that a stage needs.
pub struct BufferBytes {
    pub window: u64,
    pub staging: u64,
    /// It takes a page, or a batch's choices of experts.
    pub readback: u64,
}

impl BufferBytes {
    pub fn of(layout: &StageLayout) -> Self {
        let window = layout.packs.iter().map(|pack| pack.bytes).max().unwrap_or(ALIGNMENT);
        let page = layout.pool.as_ref().map_or(0, PoolLayout::page_bytes);
        let choices = layout.scratch.get(ScratchSlot::Choices.index()).copied().unwrap_or(0);
        // A staging buffer holds at least the largest thing that is never divided.
        let whole = layout.packs.iter().flat_map(|pack| &pack.items).map(|(_, item)| match item {
            Item::Tiles { matrix, tile, .. } => tile_bytes(matrix, *tile).max(READ_BYTES).min(item.bytes()),
            _ => item.bytes(),
        });
        let staging = whole.fold(window.min(STAGING_BYTES).max(page), u64::max);
        Self { window, staging, readback: page.max(choices).max(ALIGNMENT) }
    }
}

/// There is a readback buffer for each page that one sequence's batch can write.
pub fn readback_buffers(capacity: Capacity) -> usize {
    capacity.batch.div_ceil(PAGE) + 1
}

/// Whether stages with these pools can take turns with one.
pub fn are_alike(one: &PoolLayout, other: &PoolLayout) -> bool {
    (one.keeping, one.heads, &one.planes) == (other.keeping, other.heads, &other.planes)
}

/// The stages of `program` that some batch would stream if each weight is to serve `tokens`, and what each needs.
pub fn streamed_bytes(
    program: &Program,
    capacity: Capacity,
    profile: &Profile,
    tokens: usize,
) -> Result<BTreeMap<usize, StreamedBytes>> {
    let (mut kinds, mut all) = (Vec::<PoolLayout>::new(), BTreeMap::new());
    for (index, stage) in program.stages.iter().enumerate() {
        let Some(least_rows) = least_rows(stage, tokens).filter(|&rows| rows <= capacity.batch) else { continue };
        let layout = streamed_layout(program, index, capacity, profile)?;
        let BufferBytes { window, staging, readback } = BufferBytes::of(&layout);
        let mut ring = vec![window, STAGING_BUFFERS as u64 * staging, readback_buffers(capacity) as u64 * readback];
        if let Some(pool) = &layout.pool {
            kinds.extend((!kinds.iter().any(|kind| are_alike(kind, pool))).then(|| pool.clone()));
            let bytes = pool.keeping.share(capacity) as u64 * pool.page_bytes();
            ring.extend(kinds.iter().map(|kind| if are_alike(kind, pool) { bytes } else { 0 }));
        }
        all.insert(index, StreamedBytes { least_rows, scratch: layout.scratch, ring });
    }
    Ok(all)
}
