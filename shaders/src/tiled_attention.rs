//! Attention for sequences of several tokens, and the kernel that prepares its queries.

use minijinja::{Value, context};

use crate::unroll::{value, vectors};
use crate::{Float, Heads, Matrices};

/// Attention for tiles of queries. It always leaves its results for [`Merge`](crate::Merge).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct TiledAttention {
    /// The heads that it attends with.
    pub heads: Heads,
    /// The factor of each query-key product.
    pub scale: Float,
    /// The queries in a tile: a power of two from 4 to 64, and at least the side of the `matrices`.
    pub queries: u32,
    /// The positions in a tile: 32, 64 or 128. Without matrices, there is a lane for each, and for each quad of a head.
    pub positions: u32,
    /// What it multiplies with, if not `f32` arithmetic.
    pub matrices: Option<Matrices>,
}

impl TiledAttention {
    /// The lanes in a workgroup.
    pub fn threads(&self) -> u32 {
        self.matrices.map_or(self.positions, |matrices| {
            let (row_shares, share_queries) = self.shares(matrices);
            (row_shares * self.queries / share_queries * matrices.subgroup).max(self.positions)
        })
    }

    /// The subgroups that share a head's dimensions and a tile's positions, and the queries that each takes. They have up
    /// to 256 lanes between them.
    fn shares(&self, matrices @ Matrices { height, side, subgroup, .. }: Matrices) -> (u32, u32) {
        // Every head is a multiple of 32 rows. Intel's registers need a large one shared more widely.
        let row_shares =
            if matrices.is_narrow() && self.heads.head_size.is_multiple_of(256) { 64 } else { 32 } / height;
        (row_shares, side.max(self.queries * row_shares * subgroup / 256).min(self.queries))
    }

    /// The workgroup memory that it declares.
    pub fn shared_bytes(&self) -> u32 {
        let Self { queries, positions, heads: Heads { head_size, .. }, .. } = *self;
        let staged = (positions * (self.heads.key_size() + 8)).max(head_size * (positions + 8));
        let halves = self.matrices.map_or(0, |_| staged + queries * (positions + 8));
        2 * halves + 4 * positions * (queries + 4) + 4 * (queries + 4)
    }

    /// The kernel that prepares its queries.
    pub fn rotation(&self) -> Rotate {
        Rotate { heads: self.heads, halves: self.matrices.map(|matrices| matrices.side) }
    }

    pub(crate) fn constants(&self) -> Value {
        let (Self { queries, positions, heads, .. }, threads) = (*self, self.threads());
        let in_powers_of_two = |factor| value(Float::from(f32::from(factor) * std::f32::consts::LOG2_E));
        let own = match self.matrices {
            Some(matrices @ Matrices { height, side, .. }) => {
                let (row_shares, share_queries) = self.shares(matrices);
                context! {
                    row_shares,
                    prefetches => !matrices.is_narrow(),
                    share_queries,
                    matrices => value(matrices),
                    query_tiles => share_queries / side,
                    position_tiles => positions.div_ceil(row_shares * height),
                    sum_tiles => heads.head_size / (row_shares * height),
                    key_turns => (positions * heads.key_size() / 4 / heads.chunk_quads()).div_ceil(threads),
                    value_turns => (positions * heads.head_size / 16).div_ceil(threads),
                }
            }
            None => {
                let lanes_for_a_quad = 1 << (threads / (heads.head_size / 4)).ilog2();
                context! { bundles => vectors(queries), lane_bundles => (queries / 4).div_ceil(lanes_for_a_quad) }
            }
        };
        context! {
            threads,
            queries,
            positions,
            lane_segments => (queries * positions / 16).div_ceil(threads),
            scale => in_powers_of_two(self.scale),
            cap => heads.inputs.score_cap.map(in_powers_of_two),
            ..minijinja::value::merge_maps([own, self.rotation().constants()])
        }
    }
}

/// The norm and RoPE of the queries that [`TiledAttention`] reads.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Rotate {
    /// The heads whose queries it takes.
    pub heads: Heads,
    /// The side of the matrices for which it writes halves, or `None` if it writes `f32`.
    pub halves: Option<u32>,
}

impl Rotate {
    /// The workgroups for one token.
    pub fn groups(&self) -> u32 {
        self.heads.groups(self.heads.per_workgroup(1))
    }

    pub(crate) fn constants(&self) -> Value {
        context! {
            halves => self.halves.is_some(),
            strip_quads => self.halves.map_or(1, |side| side / 4),
            group_heads => self.heads.per_workgroup(1),
            ..self.heads.constants()
        }
    }
}
