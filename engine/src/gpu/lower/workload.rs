//! The grid of a launch for a step, and what it costs.

use onecopy_shaders::{Heads, Kernel, Projection, SAMPLING_CHUNK};

use super::launch::Launch;
use crate::program::Sequence;

/// The cost of reading one weight from memory, in multiply-adds.
const READ: u64 = 8;
/// How many times slower than a matmul's these kernels' multiply-adds are. A recurrence waits at every token.
const ATTENTION: u64 = 4;
const RECURRENCE: u64 = 64;

/// The tokens that a dispatch works on: the whole step's, or one sequence's.
#[derive(Debug, Clone, Copy)]
pub struct Extent {
    pub tokens: usize,
    /// The position of the first token.
    pub position: usize,
}

impl Extent {
    pub fn of<Cache>(sequence: &Sequence<'_, Cache>) -> Self {
        Self { tokens: sequence.tokens, position: sequence.position }
    }
}

/// A dispatch's grid of workgroups, and an estimate of what it costs.
#[derive(Debug, Clone, Copy)]
pub struct Workload {
    pub grid: [u32; 3],
    /// The time that it takes, counted in a matmul's multiply-adds.
    pub cost: u64,
    /// The bytes of weights or of cache that it reads.
    pub bytes: u64,
}

impl Launch {
    /// The launch's grid and cost for `extent`, or `None` if it is not dispatched for those tokens.
    pub fn workload(&self, extent: Extent) -> Option<Workload> {
        let (tokens, position, decode) = (extent.tokens as u32, extent.position as u32, extent.tokens == 1);
        let rows = self.grouping.map_or(tokens, |grouping| grouping.rows(tokens));
        let light = |grid| Some(Workload { grid, cost: 0, bytes: 0 });
        match &self.kernel {
            Kernel::Embed(embed) => light([embed.columns.div_ceil(64 * 64), tokens, 1]),
            Kernel::Prepare(_) | Kernel::Route(_) | Kernel::Rowwise(_) => light([rows, 1, 1]),
            Kernel::MatVec(matvec) => {
                let passes = self.grouping.map_or(1, |grouping| tokens * grouping.used);
                let tokens = tokens.clamp(passes, matvec.tokens * passes);
                Some(self.weighted([matvec.groups(), passes, 1], &matvec.projection, passes, tokens))
            }
            Kernel::Matmul(matmul) => {
                let tiles = rows.div_ceil(matmul.tokens);
                let passes = self.grouping.map_or(1, |grouping| grouping.experts.min(tokens * grouping.used));
                Some(self.weighted([tiles, matmul.groups(), 1], &matmul.projection, passes, tiles * matmul.tokens))
            }
            Kernel::Append(heads) if !decode => light([heads.append_groups(), tokens, 1]),
            Kernel::Attention(attention) if attention.decode == decode => {
                let heads @ Heads { group, kv_heads, head_size, positions, .. } = attention.heads;
                let (tiles, seen) = ((tokens * group).div_ceil(attention.queries), heads.seen(position, tokens).into());
                Some(Workload {
                    grid: [tiles, kv_heads, heads.splits(position, tokens)],
                    cost: 2
                        * seen
                        * u64::from(kv_heads * head_size)
                        * (2 * READ + ATTENTION * u64::from(tiles * attention.queries)),
                    bytes: (heads.plane_bytes().iter().sum::<u64>() / u64::from(positions)).saturating_mul(seen),
                })
            }
            Kernel::Merge(heads) if heads.splits(position, tokens) > 1 => light([heads.kv_heads * heads.group, 1, 1]),
            Kernel::Append(_) | Kernel::Attention(_) | Kernel::Merge(_) => None,
            Kernel::DeltaNet(net) => {
                let numbers = u64::from(net.value_heads * net.size * net.size);
                Some(Workload {
                    grid: [net.value_heads, 1, 1],
                    cost: numbers * RECURRENCE * u64::from(tokens),
                    bytes: 8 * numbers,
                })
            }
            Kernel::Scan { vocabulary } => light([vocabulary.div_ceil(SAMPLING_CHUNK), 1, 1]),
            Kernel::Group(_) | Kernel::Sample { .. } | Kernel::Probe(_) | Kernel::Halves => light([1, 1, 1]),
        }
    }

    /// The workload of a projection whose weights, or one expert's, are read `passes` times and multiply `tokens` rows.
    fn weighted(&self, grid: [u32; 3], projection: &Projection, passes: u32, tokens: u32) -> Workload {
        let each = projection.parts.iter().flat_map(|part| part.matrices.iter().map(|m| (u64::from(part.rows), m)));
        let bytes: u64 = each.clone().map(|(rows, m)| rows * u64::from(m.row_units * m.format.unit_bytes)).sum();
        let weights = each.map(|(rows, _)| rows).sum::<u64>() * u64::from(projection.columns);
        // On average, a piece with some of the experts gets that share of the choices.
        let share = |whole: u64| match (projection.experts, self.grouping) {
            (Some(stack), Some(grouping)) => whole / u64::from(grouping.experts) * u64::from(stack.count),
            _ => whole,
        };
        let passes = u64::from(passes);
        Workload { grid, cost: share(weights * (READ * passes + u64::from(tokens))), bytes: share(bytes * passes) }
    }
}
