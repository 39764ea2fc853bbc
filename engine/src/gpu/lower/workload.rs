//! The grid of a launch for a step, and what it costs.

use onecopy_shaders::{Attention, Kernel, PAGE, Prepare, Projection, RowOrder, SAMPLING_CHUNK, TiledAttention};

use super::launch::Launch;
use super::work::WorkLists;

/// The cost of reading one weight from memory, in multiply-adds.
const READ: u64 = 8;
/// How many times slower than a matmul's these kernels' multiply-adds are. A recurrence waits at every token.
const ATTENTION: u64 = 4;
const RECURRENCE: u64 = 64;

/// A dispatch's grid of workgroups, and an estimate of what it costs.
#[derive(Debug, Clone, Copy)]
pub struct Workload {
    pub grid: [u32; 3],
    /// The time that it takes, counted in a matmul's multiply-adds.
    pub cost: u64,
    /// The bytes of weights or of cache that it reads.
    pub bytes: u64,
    /// The arithmetic of a projection or of attention, with a multiply-add counted as two.
    pub flops: u64,
}

impl Launch {
    /// The launch's grid and cost for `tokens` rows of the batch of `lists`, or `None` if that has no work for it.
    /// `heads` are the key-value heads in the piece of the pool that it binds.
    pub fn workload(&self, tokens: usize, heads: u32, lists: &mut WorkLists<'_>) -> Option<Workload> {
        let (tokens, list) = (tokens as u32, self.work().map(|kind| lists.get(kind)));
        let (items, seen, visited) = list.map_or((1, 0, 0), |list| (list.items, list.seen, list.visited));
        if items == 0 {
            return None;
        }
        let rows = self.grouping.map_or(tokens, |grouping| grouping.rows(tokens));
        let light = |grid| Some(Workload { grid, cost: 0, bytes: 0, flops: 0 });
        match &self.kernel {
            Kernel::Embed(embed) => light([embed.columns.div_ceil(64 * 64), tokens, 1]),
            Kernel::Prepare(Prepare { order: RowOrder::ByHead(heads), .. }) => light([tokens, heads.used, 1]),
            Kernel::Prepare(_) | Kernel::Route(_) | Kernel::Rowwise(_) => light([rows, 1, 1]),
            Kernel::MatVec(matvec) if matvec.tokens > 1 => {
                let tiles = tokens.div_ceil(matvec.tokens);
                Some(self.weighted([tiles, matvec.groups(), 1], &matvec.projection, tiles, tokens, tokens))
            }
            Kernel::MatVec(matvec) => {
                let passes = self.grouping.map_or(1, |grouping| tokens * grouping.used);
                let grid = match self.grouping.filter(|grouping| grouping.is_by_head) {
                    Some(heads) => [matvec.groups(), heads.used, tokens],
                    None => [matvec.groups(), passes, 1],
                };
                Some(self.weighted(grid, &matvec.projection, passes, passes, tokens))
            }
            Kernel::Matmul(matmul) => {
                let tiles = rows.div_ceil(matmul.tokens);
                let passes = self.grouping.map_or(1, |grouping| grouping.experts.min(tokens * grouping.used));
                Some(self.weighted(
                    [tiles, matmul.groups(), 1],
                    &matmul.projection,
                    passes,
                    tiles * matmul.tokens,
                    tokens,
                ))
            }
            Kernel::Append(layer) => light([layer.append_groups(heads), items, 1]),
            Kernel::Rotate(rotate) => light([rotate.groups(), items, 1]),
            &Kernel::Attention(Attention { heads: layer, queries, .. })
            | &Kernel::TiledAttention(TiledAttention { heads: layer, queries, .. }) => {
                let per_number = 2 * READ * seen + ATTENTION * u64::from(queries) * visited;
                let position_bytes = layer.plane_bytes().iter().sum::<u64>() / u64::from(PAGE);
                let numbers = u64::from(heads) * u64::from(layer.key_size() + layer.head_size);
                Some(Workload {
                    grid: [items, heads, 1],
                    cost: per_number.saturating_mul(numbers),
                    bytes: position_bytes * u64::from(heads) * seen,
                    flops: visited.saturating_mul(2 * u64::from(queries) * numbers),
                })
            }
            Kernel::Merge(merge) => light([merge.groups(), items, 1]),
            Kernel::DeltaNet(net) => {
                let numbers = u64::from(net.value_heads * net.size * net.size);
                Some(Workload {
                    grid: [net.value_heads, items, net.strips],
                    cost: numbers * RECURRENCE * u64::from(tokens),
                    bytes: 8 * numbers * u64::from(items),
                    flops: 0,
                })
            }
            Kernel::DeltaGate(net) => light([net.value_heads, tokens, 1]),
            Kernel::Scan { vocabulary } => light([vocabulary.div_ceil(SAMPLING_CHUNK), tokens, 1]),
            Kernel::Sample { .. } | Kernel::Logprobs { .. } => light([tokens, 1, 1]),
            Kernel::Group(_) | Kernel::Probe(_) | Kernel::Halves => light([1, 1, 1]),
        }
    }

    /// The workload of a projection whose weights, or one expert's, are read `passes` times and multiply `padded` rows,
    /// for the sake of `tokens`.
    fn weighted(&self, grid: [u32; 3], projection: &Projection, passes: u32, padded: u32, tokens: u32) -> Workload {
        let each = projection.parts.iter().flat_map(|part| part.matrices.iter().map(|m| (u64::from(part.rows), m)));
        let bytes: u64 = each.clone().map(|(rows, m)| rows * u64::from(m.row_units * m.format.unit_bytes)).sum();
        let weights = each.map(|(rows, _)| rows).sum::<u64>() * u64::from(projection.columns);
        // On average, a piece with some of the experts gets that share of the choices.
        let share = |whole: u64| match (projection.experts, self.grouping) {
            (Some(stack), Some(grouping)) => whole / u64::from(grouping.experts) * u64::from(stack.count),
            _ => whole,
        };
        let (passes, uses) = (u64::from(passes), tokens * self.grouping.map_or(1, |grouping| grouping.used));
        let cost = share(weights * (READ * passes + u64::from(padded)));
        Workload { grid, cost, bytes: share(bytes * passes), flops: share(2 * weights * u64::from(uses)) }
    }
}
