//! Lays out the ops that keep state for each session: attention's KV cache, and DeltaNet's recurrent state.

use std::ops::Range;

use onecopy_shaders::{self as kernels, HeadInputs, Heads, MAX_SPLITS};

use super::{LayoutBuilder, LoweredOp, MAX_GRID};
use crate::gpu::lower::fused::{Attend, KeySource, Recur, ScratchSlot};
use crate::gpu::lower::pack::{ALIGNMENT, Item, Pack};
use crate::program::{CacheType, RopeLayout};
use crate::{Error, Result};

/// The layout of one buffer of a session's KV cache or recurrent state.
#[derive(Debug, Clone)]
pub struct CachePiece {
    /// The ranges of the buffer that a kernel binds separately.
    pub planes: Vec<Range<u64>>,
    pub keeping: Keeping,
}

/// Which positions' state a piece of cache keeps.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Keeping {
    EveryPosition,
    Ring,
    /// Two banks of recurrent state, each of this many bytes.
    Banks(u64),
}

impl CachePiece {
    fn new(plane_bytes: Vec<u64>, keeping: Keeping) -> Self {
        let place = |end: &mut u64, bytes: u64| {
            let start = std::mem::replace(end, *end + bytes.next_multiple_of(ALIGNMENT));
            Some(start..*end)
        };
        Self { planes: plane_bytes.into_iter().scan(0, place).collect(), keeping }
    }

    pub fn bytes(&self) -> u64 {
        self.planes[self.planes.len() - 1].end
    }

    /// The bytes that a checkpoint copies, while the session's state is in `bank`.
    pub fn checkpointed(&self, bank: usize) -> Range<u64> {
        match self.keeping {
            Keeping::EveryPosition => 0..0,
            Keeping::Ring => 0..self.bytes(),
            Keeping::Banks(bytes) => bank as u64 * bytes..(bank as u64 + 1) * bytes,
        }
    }
}

impl LayoutBuilder<'_> {
    pub(super) fn attend(&mut self, op: Attend) -> Result<LoweredOp> {
        let (attention, capacity, mut pack) = (&op.attention, self.capacity, Pack::default());
        let ring = attention.ring(capacity);
        let one = Heads {
            head_size: attention.head_size as u32,
            group: (attention.heads / attention.kv_heads) as u32,
            all_kv_heads: attention.kv_heads as u32,
            first_kv_head: 0,
            kv_heads: 1,
            positions: ring.unwrap_or(capacity.context).next_multiple_of(32) as u32,
            window: attention.window.filter(|&window| window < capacity.context).map(|window| window as u32),
            q8_0: capacity.cache_type == CacheType::Q8_0,
            inputs: head_inputs(&op, &mut pack),
        };
        // Attention has a workgroup for every four or more of a key-value head's queries, and merging one for each head.
        if capacity.batch * one.group as usize > 4 * MAX_GRID {
            return Err(self.batch_too_large(format_args!("groups of {} heads", one.group)));
        }
        if attention.heads > MAX_GRID {
            return Err(Error::Unsupported(format!("layer of {} heads", attention.heads)));
        }
        let keeping = if ring.is_some() { Keeping::Ring } else { Keeping::EveryPosition };
        let single = CachePiece::new(one.plane_bytes(), keeping);
        let most = (self.profile.max_binding / single.planes[0].end).min(self.profile.max_buffer / single.bytes());
        if most == 0 {
            return Err(Error::InvalidOption(format!(
                "at a context of {}, one head's cache is more than this GPU can bind; use a shorter context",
                capacity.context
            )));
        }
        let step = most.min(one.all_kv_heads.into()) as u32;
        let piece =
            |first_kv_head| Heads { first_kv_head, kv_heads: step.min(one.all_kv_heads - first_kv_head), ..one };
        let pieces: Vec<_> = (0..one.all_kv_heads).step_by(step as usize).map(piece).collect();
        if let KeySource::Columns { .. } = op.keys {
            self.layout.cache = pieces.iter().map(|heads| CachePiece::new(heads.plane_bytes(), keeping)).collect();
        }
        self.reserve_rows(op.output, attention.heads * attention.head_size);
        self.reserve(ScratchSlot::Partials, MAX_SPLITS as usize * one.partial_bytes() as usize);
        Ok(LoweredOp::Attend { op, pack: self.add_pack(pack), pieces })
    }

    pub(super) fn recur(&mut self, op: Recur) -> Result<LoweredOp> {
        let (net, mut pack) = (&op.net, Pack::default());
        let bank_bytes = 4 * net.state_len() as u64;
        if 2 * bank_bytes + ALIGNMENT > self.profile.max_binding || net.value_heads > MAX_GRID {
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
        };
        if kernel.shared_bytes() > self.profile.shared_bytes {
            kernel.chunk = 4;
        }
        self.layout.cache = vec![CachePiece::new(vec![2 * bank_bytes], Keeping::Banks(bank_bytes))];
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
        rope_magnitude: rope.magnitude.into(),
        half_split: rope.layout == RopeLayout::HalfSplit,
        sinks_at: attention.sinks.as_ref().map(|sinks| pack.push_vector(sinks)),
    }
}
