//! Lays out the ops that keep state between steps: attention's KV cache, and DeltaNet's recurrent state.

use std::ops::Range;

use onecopy_shaders::{self as kernels, HeadInputs, Heads, Latent};

use super::{LayoutBuilder, LoweredOp, MAX_GRID};
use crate::gpu::lower::choose;
use crate::gpu::lower::fused::{Attend, KeySource, Recur, ScratchSlot};
use crate::gpu::lower::pack::{Item, Pack};
use crate::gpu::lower::profile::Profile;
use crate::gpu::lower::splits::Sharing;
use crate::gpu::lower::styles::AttentionStyle;
use crate::gpu::lower::tiles::{self, MOST_QUERIES};
use crate::program::{CacheType, Keeping, MAX_GUESS, RopeLayout, scratch_pages};
use crate::{Error, Result};

/// An encoder's text cannot be cut to keep a dispatch short. So its heads are, at this many products of queries and keys.
const MOST_PRODUCTS: u64 = 1 << 34;

/// The layout of one stage's pool of pages. A piece of it is one buffer, `[plane][page][head]`.
#[derive(Debug, Clone, PartialEq)]
pub struct PoolLayout {
    pub keeping: Keeping,
    /// The key-value heads, between which the pool can be cut. Recurrent state counts as one.
    pub heads: u32,
    /// The most heads in a piece, which has dispatches of its own.
    pub piece_heads: u32,
    /// The bytes that one head has in one page, for each of the planes that a kernel binds separately. The first is
    /// the largest.
    pub planes: Vec<u64>,
}

impl PoolLayout {
    pub fn page_bytes(&self) -> u64 {
        u64::from(self.heads) * self.planes.iter().sum::<u64>()
    }

    /// The heads in each piece of a pool of `pages`, or `None` if one head is more than the device can bind.
    pub fn cut(&self, pages: usize, profile: &Profile) -> Option<Vec<Range<u32>>> {
        let [largest, all] = [self.planes[0], self.planes.iter().sum()].map(|bytes| bytes * pages as u64);
        let most = (profile.max_binding / largest).min(profile.max_buffer / all).min(self.piece_heads.into()) as u32;
        let piece = |first: u32| first..self.heads.min(first + most);
        (most > 0).then(|| (0..self.heads).step_by(most as usize).map(piece).collect())
    }
}

impl LayoutBuilder<'_> {
    pub(super) fn attend(&mut self, op: Attend) -> Result<LoweredOp> {
        let (attention, capacity, mut pack) = (&op.attention, self.capacity, Pack::default());
        let keeping = attention.keeping(capacity);
        let heads @ Heads { group, .. } = Heads {
            head_size: attention.head_size as u32,
            group: (attention.heads / attention.kv_heads) as u32,
            kv_heads: attention.kv_heads as u32,
            window: attention.window.map(|window| window as u32),
            is_bidirectional: attention.is_bidirectional,
            q8_0: capacity.cache_type == CacheType::Q8_0,
            inputs: head_inputs(&op, &mut pack),
        };
        // There is room for every style, so that tuning cannot change the plan.
        let tiled =
            [(true, AttentionStyle::Portable), (false, AttentionStyle::Portable), (false, AttentionStyle::Cooperative)];
        let tiled =
            tiled.map(|(is_short, style)| tiles::attention(heads, attention.scale, is_short, style, self.profile));
        let mut sharings = Vec::from_iter(tiled.iter().map(|kernel| Sharing::of_tiles(kernel, self.profile)));
        sharings.push(Sharing::of_decode(&choose::attention(heads, attention.scale, self.profile)));
        // Attention has a workgroup for each item of its list, and merging has up to one for each head.
        if sharings.iter().any(|sharing| sharing.most_items(capacity) > MAX_GRID) {
            return Err(self.batch_too_large(format_args!("groups of {group} heads")));
        }
        if attention.heads > MAX_GRID {
            return Err(Error::Unsupported(format!("layer of {} heads", attention.heads)));
        }
        let mut pool =
            PoolLayout { keeping, heads: heads.kv_heads, piece_heads: heads.kv_heads, planes: heads.plane_bytes() };
        let pages = if attention.is_bidirectional { scratch_pages(capacity) } else { keeping.share(capacity) };
        if pool.cut(pages, self.profile).is_none() {
            return Err(Error::InvalidOption(format!(
                "at a context of {}, one head's cache is more than this GPU can bind; use a shorter context",
                capacity.context
            )));
        }
        if attention.is_bidirectional {
            let products = (capacity.batch as u64).pow(2) * u64::from(group) * attention.head_size as u64;
            pool.piece_heads = (MOST_PRODUCTS / products).clamp(1, pool.heads.into()) as u32;
            self.layout.scratch_pool = Some(pool);
        } else if let KeySource::Columns { .. } = op.keys {
            self.layout.pool = Some(pool);
        }
        self.reserve_rows(op.output, attention.heads * attention.head_size);
        // The last tile reads past the last query.
        let queries = capacity.batch * attention.heads + MOST_QUERIES as usize;
        self.reserve(ScratchSlot::Operand, 4 * queries * attention.key_size());
        for sharing in sharings {
            self.reserve(ScratchSlot::Partials, sharing.most_slots(capacity) * heads.partial_bytes() as usize);
        }
        Ok(LoweredOp::Attend { op, pack: self.add_pack(pack), heads, keeping })
    }

    pub(super) fn recur(&mut self, op: Recur) -> Result<LoweredOp> {
        let (net, mut pack) = (&op.net, Pack::default());
        let pool = PoolLayout {
            keeping: Keeping::Recurrent,
            heads: 1,
            piece_heads: 1,
            planes: vec![4 * net.page_len() as u64],
        };
        if pool.cut(pool.keeping.share(self.capacity), self.profile).is_none() || net.value_heads > MAX_GRID {
            return Err(Error::Unsupported("recurrent layer: its state is more than this GPU can bind".into()));
        }
        let mut kernel = kernels::DeltaNet {
            key_heads: net.key_heads as u32,
            value_heads: net.value_heads as u32,
            size: net.size as u32,
            tiled: net.tiled,
            width: op.mixed.width as u32,
            mixed: op.mixed.column as u32,
            gate: op.gate as u32,
            alpha: op.alpha as u32,
            beta: op.beta as u32,
            taps_at: pack.push_vector(&net.taps),
            decay_at: pack.push_vector(&net.decay),
            alpha_bias_at: pack.push_vector(&net.alpha_bias),
            norm: pack.push_norm(&net.norm),
            chunk: 8,
            strips: 1,
            kept_rows: MAX_GUESS as u32,
        };
        if kernel.shared_bytes() > self.profile.shared_bytes {
            kernel.chunk = 4;
        }
        self.layout.pool = Some(pool);
        self.reserve_rows(op.output, net.value_heads * net.size);
        Ok(LoweredOp::Recur { op, pack: self.add_pack(pack), kernel })
    }
}

fn head_inputs(op: &Attend, pack: &mut Pack) -> HeadInputs {
    let (attention, rope) = (&op.attention, &op.attention.rope);
    pack.push(Item::Turns(rope.clone().into()));
    let (key, value) = match op.keys {
        KeySource::Columns { key, value } => (Some(key as u32), Some(value as u32)),
        KeySource::CacheOf { .. } => (None, None),
    };
    HeadInputs {
        width: op.query.width as u32,
        query: op.query.column as u32,
        key,
        value,
        gate: op.gate.map(|column| column as u32),
        query_norm: attention.query_norm.as_ref().map(|norm| pack.push_norm(norm)),
        key_norm: attention.key_norm.as_ref().map(|norm| pack.push_norm(norm)),
        value_norm: attention.value_norm.map(Into::into),
        rope_dimensions: rope.dimensions as u32,
        rope_axes: rope.axes.count() as u32,
        rope_magnitude: rope.magnitude.into(),
        half_split: rope.layout == RopeLayout::HalfSplit,
        query_growth: rope.query_growth.map(|(period, rate)| (period as u32, rate.into())),
        score_cap: attention.score_cap.map(Into::into),
        sinks_at: attention.sinks.as_ref().map(|sinks| pack.push_vector(sinks)),
        latent: op.latent.map(|own| Latent { key_width: own.keys.width as u32, rotating: own.rotating.columns() }),
    }
}
