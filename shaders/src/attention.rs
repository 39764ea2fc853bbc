//! The kernels that use the KV cache.

use minijinja::value::merge_maps;
use minijinja::{Value, context};
use serde::Serialize;

use crate::unroll::{value, vectors};
use crate::{Columns, Float, Norm};

/// The positions in a page of the KV cache.
pub const PAGE: u32 = 256;

/// A layer's heads, and how their keys and values are stored. Nothing here depends on the length of a context.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
pub struct Heads {
    /// The dimensions of one head: a multiple of 32, up to 512.
    pub head_size: u32,
    /// The query heads that share each key-value head.
    pub group: u32,
    /// The key-value heads in the layer.
    pub kv_heads: u32,
    /// The sliding window: how many positions a token sees, if not all.
    pub window: Option<u32>,
    /// Whether a token also sees the rest of its sequence, or with a window as far ahead as back.
    pub is_bidirectional: bool,
    /// Whether keys and values are stored as bytes with scales, and not as halves.
    pub q8_0: bool,
    /// Where the kernels find their queries, keys and values.
    pub inputs: HeadInputs,
}

/// Where attention's inputs are in a token's row, and what is done to each head. Columns are multiples of 4.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
pub struct HeadInputs {
    /// The columns in a token's row.
    pub width: u32,
    /// The column of the first query.
    pub query: u32,
    /// The column of the first key, or none if another layer fills the KV cache.
    pub key: Option<u32>,
    /// The column of the first value. It is present exactly when `key` is.
    pub value: Option<u32>,
    /// The column of the first gate, whose sigmoid multiplies the result.
    pub gate: Option<u32>,
    /// The RMS norm of each query head, which comes before RoPE.
    pub query_norm: Option<Norm>,
    /// The RMS norm of each key head, which comes before RoPE.
    pub key_norm: Option<Norm>,
    /// The epsilon of each value head's RMS norm, which has no gain.
    pub value_norm: Option<Float>,
    /// How many of a head's dimensions rotate, a multiple of 8.
    pub rope_dimensions: u32,
    /// How many axes RoPE has: 1, or 3 if it also goes by rows and columns.
    pub rope_axes: u32,
    /// The factor that multiplies the rotated dimensions.
    pub rope_magnitude: Float,
    /// Whether RoPE pairs dimension `i` with `i + rope_dimensions / 2`, and not with its neighbour.
    pub half_split: bool,
    /// With `(period, rate)`, a query is multiplied by `1 + rate · ln(1 + ⌊position / period⌋)`.
    pub query_growth: Option<(u32, Float)>,
    /// Each score `s` becomes `cap * tanh(s / cap)`.
    pub score_cap: Option<Float>,
    /// The offset in the weights of the attention sinks: for each head, a score that has no value.
    pub sinks_at: Option<u32>,
    /// Present if attention is latent.
    pub latent: Option<Latent>,
}

/// In latent attention all heads share one key, which is all that the cache holds. It is the value, after `key_norm`, and
/// then the dimensions that rotate, which are a multiple of 32 and pair with their neighbours.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
pub struct Latent {
    /// The columns in a row of the buffer that has the value, and at `key` the key's dimensions that rotate.
    pub key_width: u32,
    /// Where the queries' dimensions that rotate are, in a further buffer.
    pub rotating: Columns,
}

impl Heads {
    /// The bytes that one head has in one page: of keys, of values and (for `q8_0`) of scales, which are bound in that
    /// order. A latent cache has no values.
    pub fn plane_bytes(&self) -> Vec<u64> {
        let numbers = u64::from(PAGE * self.key_size());
        let planes = vec![if self.q8_0 { numbers } else { 2 * numbers }; 1 + usize::from(self.inputs.latent.is_none())];
        planes.into_iter().chain(self.q8_0.then_some(numbers / 8)).collect()
    }

    /// The dimensions in a key, and in a query.
    pub fn key_size(&self) -> u32 {
        self.head_size + self.inputs.latent.map_or(0, |_| self.inputs.rope_dimensions)
    }

    /// How many positions after its own a token sees, if its sequence has that many.
    pub fn ahead(&self) -> u32 {
        if self.is_bidirectional { self.window.map_or(1 << 30, |window| window - 1) } else { 0 }
    }

    pub(crate) fn constants(&self) -> Value {
        context! {
            page => PAGE,
            key_size => self.key_size(),
            chunk_quads => self.chunk_quads(),
            piece_quads => if self.q8_0 { 8 } else { 2 },
            ..merge_maps([value(self), value(self.inputs)])
        }
    }

    /// The quads of a key in one 16-byte chunk: 4 as bytes, or 2 as halves.
    pub(crate) fn chunk_quads(&self) -> u32 {
        if self.q8_0 { 4 } else { 2 }
    }

    /// The query heads that one workgroup takes, if each of their quads has this many `lanes`.
    pub(crate) fn per_workgroup(&self, lanes: u32) -> u32 {
        (256 / (lanes * self.key_size() / 4)).clamp(1, self.kv_heads * self.group)
    }

    pub(crate) fn groups(&self, per_workgroup: u32) -> u32 {
        (self.kv_heads * self.group).div_ceil(per_workgroup)
    }

    /// The workgroups that append one token to this many of the key-value heads.
    pub fn append_groups(&self, kv_heads: u32) -> u32 {
        (kv_heads * self.key_size() / if self.q8_0 { 32 } else { 8 }).div_ceil(64)
    }

    /// The bytes that one split of one token's attention leaves for the merge, over the whole layer.
    pub fn partial_bytes(&self) -> u64 {
        u64::from(self.kv_heads) * u64::from(self.group) * u64::from(self.head_size + 4) * 4
    }
}

/// The joining of each token's partial results.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Merge {
    /// The heads that it finishes.
    pub heads: Heads,
    /// Whether several lanes share each quad's splits, which suits few tokens that have many.
    pub is_parallel: bool,
}

impl Merge {
    fn split_lanes(&self) -> u32 {
        if self.is_parallel { (1024 / self.heads.head_size).min(8) } else { 1 }
    }

    /// The workgroups for one token.
    pub fn groups(&self) -> u32 {
        self.heads.groups(self.heads.per_workgroup(self.split_lanes()))
    }

    pub(crate) fn constants(&self) -> Value {
        let split_lanes = self.split_lanes();
        context! { split_lanes, group_heads => self.heads.per_workgroup(split_lanes), ..self.heads.constants() }
    }
}

/// Attention for sequences of one token.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Attention {
    /// The heads that it attends with.
    pub heads: Heads,
    /// The factor of each query-key product.
    pub scale: Float,
    /// Whether to declare the cache coherent, as Vulkan asks where lanes read what others have just appended.
    pub coherent: bool,
    /// The queries in a workgroup, up to 16.
    pub queries: u32,
    /// The lanes in a workgroup, and so the positions in a tile: 64 or 128, and at least a quarter of the head size.
    pub threads: u32,
}

impl Attention {
    /// Whether it stores its token's key and value itself. It can if no other workgroup reads them, and they are beside the
    /// queries.
    pub fn appends(&self) -> bool {
        self.heads.inputs.key.is_some() && self.heads.inputs.latent.is_none() && self.queries >= self.heads.group
    }

    /// The workgroup memory that it declares.
    pub fn shared_bytes(&self) -> u32 {
        self.queries * self.heads.key_size() * 4 + self.queries.div_ceil(4) * self.threads * 18
    }

    pub(crate) fn constants(&self) -> Value {
        let Self { coherent, queries, threads, .. } = *self;
        // Each turn of the loop over a key takes 8 quads.
        let chunk_quads = self.heads.chunk_quads();
        let key_quads =
            (0..8).map(|index| context! { index, chunk => index / chunk_quads, quad => index % chunk_quads });
        context! {
            appends => self.appends(),
            coherent,
            queries,
            threads,
            scale => value(self.scale),
            bundles => vectors(queries),
            value_loads => if queries <= 4 { 8 } else { 4 },
            key_chunks => 8 / chunk_quads,
            key_quads => key_quads.collect::<Value>(),
            ..self.heads.constants()
        }
    }
}
