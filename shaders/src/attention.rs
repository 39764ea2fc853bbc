//! The kernels that use the cache.

use serde::Serialize;

use crate::Float;

/// The heads that one piece of a cache holds, and how they are stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
pub struct Heads {
    /// A multiple of 32, up to 512.
    pub head_size: u32,
    /// Query heads for each key-value head.
    pub group: u32,
    /// Key-value heads in the whole layer.
    pub all_kv_heads: u32,
    /// This piece's first.
    pub first_kv_head: u32,
    /// In this piece.
    pub kv_heads: u32,
    /// Positions that it has room for, a multiple of 32.
    pub context: u32,
    /// Bytes with scales, and not halves.
    pub q8_0: bool,
    /// How many of a head's dimensions rotate, a multiple of 8.
    pub rope_dimensions: u32,
    /// Whether a pair is `i` and `i + rope_dimensions / 2`, and not neighbours.
    pub half_split: bool,
}

impl Heads {
    /// The bytes of the keys, the values and (for `q8_0`) the scales, which are bound in that order.
    pub fn plane_bytes(&self) -> Vec<u64> {
        let numbers = u64::from(self.kv_heads) * u64::from(self.context) * u64::from(self.head_size);
        if self.q8_0 { vec![numbers, numbers, numbers / 8] } else { vec![2 * numbers, 2 * numbers] }
    }

    /// The workgroups that append one token.
    pub fn append_groups(&self) -> u32 {
        (self.kv_heads * self.head_size / if self.q8_0 { 32 } else { 8 }).div_ceil(64)
    }

    /// The bytes that one split of one token's attention leaves for the merge, over the whole layer.
    pub fn partial_bytes(&self) -> u64 {
        u64::from(self.all_kv_heads) * u64::from(self.group) * u64::from(self.head_size + 4) * 4
    }
}

/// Attention over one piece of a cache.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
pub struct Attention {
    /// The piece.
    pub heads: Heads,
    /// Multiplies each query-key product.
    pub scale: Float,
    /// Whether it also appends the sequence's token, of which there must be just one.
    pub append: bool,
    /// Whether to declare the cache coherent, as Vulkan asks where lanes read what others have just appended.
    pub coherent: bool,
    /// Queries in a workgroup, up to 16.
    pub queries: u32,
    /// Lanes in a workgroup, and so positions in a tile: 64 or 128, and at least a quarter of the head size.
    pub threads: u32,
}

impl Attention {
    /// The workgroup memory that it declares.
    pub fn shared_bytes(&self) -> u32 {
        self.queries * self.heads.head_size * 4 + self.queries.div_ceil(4) * self.threads * 17
    }
}
