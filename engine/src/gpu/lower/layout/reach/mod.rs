//! How far each kernel reaches into each of its buffers, worked out from its WGSL and not from the layout.

mod attention;

use std::ops::Range;

use onecopy_shaders::{
    Columns, Decoder, DeltaNet, Embed, Kernel, LOGPROBS, MatVec, Matmul, Norm, Operand, PackedMatrix, Prepare,
    Projection, Route, RowOrder, Rowwise, SAMPLING_CHUNK, Term, Tier,
};

use crate::gpu::lower::work::{NONE, RecurrenceItem};

/// A dispatch's furthest bytes in the order of its bindings. Uniforms count as 0, and so do draws and recent
/// tokens, which the executor counts at each step.
#[derive(Debug, Default)]
pub struct Reach {
    pub buffers: Vec<u64>,
    pub pool: Vec<u64>,
    pub shared_bytes: u32,
}

/// What a dispatch is told beside its grid.
#[derive(Debug, Clone, Copy)]
pub struct Told<'a> {
    pub tokens: u64,
    /// The rows that a projection writes.
    pub outputs: u64,
    /// The words of its work list.
    pub work: &'a [u32],
    /// The key-value heads in its piece of the pool.
    pub heads: &'a Range<u32>,
}

/// Panics if the kernel's constants or its work list break what its code assumes.
pub fn of(kernel: &Kernel, grid: [u32; 3], told: Told<'_>) -> Reach {
    let (grid, Told { tokens, outputs, work, .. }) = (grid.map(u64::from), told);
    let plain = |buffers| Reach { buffers, ..Reach::default() };
    match *kernel {
        Kernel::Embed(Embed { table, columns, tile_rows, rows, .. }) => {
            plain(vec![matrix(&table, rows.into(), columns, tile_rows), 4 * grid[1], floats(grid[1], columns)])
        }
        Kernel::MatVec(ref matvec @ MatVec { ref projection, norm, gather, .. }) => {
            let (inputs, outputs) = match projection.experts {
                Some(stack) => {
                    assert!(stack.heads.map_or(grid[2] == 1, |heads| grid[1] == u64::from(heads)));
                    ((grid[1] * grid[2]).div_ceil(stack.choices_per_input.into()), grid[1] * grid[2])
                }
                None => (tokens, if gather { outputs } else { tokens }),
            };
            // The tiles take every token, and none is empty. A step lists rows to gather for just one tile.
            let tiles = if matvec.tokens == 1 { 1 } else { grid[0] };
            assert!(projection.experts.is_some() || tiles == outputs.div_ceil(matvec.tokens.into()));
            assert!(!gather || tiles == 1);
            let weights = weights(projection).max(gain(norm, projection.columns));
            let mut buffers = vec![weights, 0, floats(inputs, projection.columns), output(projection, outputs)];
            buffers.extend(projection.has_routes().then_some(8 * grid[1]));
            Reach { shared_bytes: matvec.shared_bytes(), ..plain(buffers) }
        }
        Kernel::Prepare(Prepare { columns, norm, operand: form, order: RowOrder::ByHead(heads) }) => {
            assert_eq!(grid[1], u64::from(heads.used));
            let rows = grid[0].next_multiple_of(heads.tile.into()) * grid[1];
            plain(vec![gain(norm, columns), floats(grid[0] * grid[1], columns), operand(form, rows, columns)])
        }
        Kernel::Prepare(Prepare { columns, norm, operand: form, order: RowOrder::ByExpert { choices_per_input } }) => {
            let inputs = outputs.div_ceil(choices_per_input.into());
            plain(vec![gain(norm, columns), floats(inputs, columns), operand(form, grid[0], columns), 8 * grid[0]])
        }
        Kernel::Prepare(Prepare { columns, norm, operand: form, order: RowOrder::ByToken }) => {
            plain(vec![gain(norm, columns), floats(grid[0], columns), operand(form, grid[0], columns)])
        }
        Kernel::Matmul(ref matmul @ Matmul { ref projection, tokens: tile, .. }) => {
            let rows = grid[0] * u64::from(tile);
            let input = operand(matmul.operand(), rows, projection.columns);
            let mut buffers = vec![weights(projection), 0, input, output(projection, outputs)];
            buffers.extend(projection.has_routes().then_some(8 * rows));
            let staging = Reach { shared_bytes: projection.shared_bytes(), ..plain(buffers) };
            let Tier::Cooperative(tiling) = matmul.tier else { return staging };
            // Lanes stage whole tiles of the input, two quads each.
            let (threads, stagers, tile_pairs) = (tiling.threads(tile), tiling.stagers(tile), 8 * tiling.matrices.side);
            let stages_evenly = tiling.slices == 1 && stagers % tile_pairs == 0 && 8 * tile % stagers == 0;
            assert!(threads <= 256 && tiling.share_rows <= tiling.rows && (stages_evenly || !tiling.stages_input));
            Reach { shared_bytes: staging.shared_bytes + tiling.shared_bytes(tile), ..staging }
        }
        Kernel::Append(heads) => attention::append(heads, grid, told),
        Kernel::Rotate(rotate) => attention::rotate(rotate, grid, told),
        Kernel::Attention(kernel) => attention::decode(kernel, grid, told),
        Kernel::TiledAttention(kernel) => attention::tiled(kernel, grid, told),
        Kernel::Merge(merge) => attention::merge(merge, grid, told),
        Kernel::DeltaNet(net) => delta_net(net, items(work, grid[1])),
        Kernel::DeltaGate(DeltaNet { value_heads, size, width, gate, norm, .. }) => {
            let gates = quads_within(Columns { width, column: gate }, value_heads * size, grid[1]);
            plain(vec![gain(Some(norm), size), gates, floats(grid[1], value_heads * size)])
        }
        Kernel::Route(Route { experts, used, scores, bias_at, groups, scales_at, .. }) => {
            // Ranks are a permutation of the experts, and a workgroup has at least 64 lanes.
            assert!((1..=experts.min(64)).contains(&used) && experts.is_multiple_of(groups));
            let vectors = scales_at.max(bias_at).map_or(0, |at| vector(at, experts.into()));
            plain(vec![vectors, within(scores, experts, grid[0]), floats(grid[0], 2 * used)])
        }
        Kernel::Group(grouping) => {
            // At worst, as many experts as can have one choice each, and the last has the rest.
            let (choices, tile) = (tokens * u64::from(grouping.used), u64::from(grouping.tile));
            let lone = choices.min(grouping.experts.into()) - 1;
            let rows = lone * tile + (choices - lone).next_multiple_of(tile);
            assert!(rows <= grouping.rows(tokens as u32).into());
            Reach { shared_bytes: 8 * grouping.experts + 4, ..plain(vec![8 * choices, 0, 8 * rows]) }
        }
        Kernel::Rowwise(ref formula) => plain(rowwise(formula, grid[0])),
        Kernel::Scan { vocabulary } => plain(vec![0, 0, floats(grid[1], vocabulary), 12 * grid[0] * grid[1], 0]),
        Kernel::Sample { vocabulary } => {
            let chunks = vocabulary.div_ceil(SAMPLING_CHUNK);
            let per_row = [vocabulary, 3 * chunks, 2 * vocabulary, 1].map(|numbers| floats(grid[0], numbers));
            plain([0, 0].into_iter().chain(per_row).collect())
        }
        Kernel::Logprobs { vocabulary } => {
            let per_row = [vocabulary, 0, 1, 2 * LOGPROBS].map(|numbers| floats(grid[0], numbers));
            plain([0, 0].into_iter().chain(per_row).collect())
        }
        Kernel::Probe(_) | Kernel::Halves => unreachable!("no model uses it"),
    }
}

fn floats(rows: u64, width: u32) -> u64 {
    4 * rows * u64::from(width)
}

/// How far a kernel reaches that uses `count` numbers of each of `rows` rows.
fn within(at: Columns, count: u32, rows: u64) -> u64 {
    assert!(at.column + count <= at.width);
    floats(rows, at.width).next_multiple_of(16)
}

/// As [`within`], for a kernel that reads four numbers at a time.
fn quads_within(at: Columns, count: u32, rows: u64) -> u64 {
    assert!([at.width, at.column, count].iter().all(|number| number % 4 == 0));
    within(at, count, rows)
}

fn vector(at: u32, len: u64) -> u64 {
    16 * (u64::from(at) + len.div_ceil(4))
}

fn gain(norm: Option<Norm>, len: u32) -> u64 {
    norm.map_or(0, |norm| vector(norm.gain_at, len.into()))
}

fn matrix(matrix: &PackedMatrix, rows: u64, columns: u32, tile_rows: u32) -> u64 {
    let Decoder { unit_spans, unit_bytes, codebook_words, .. } = *matrix.format;
    // Codebooks come before every matrix.
    assert!(codebook_words <= 4 * matrix.at);
    assert!(columns.is_multiple_of(32) && columns <= 64 * unit_spans * matrix.row_units);
    assert!((unit_bytes * tile_rows).is_multiple_of(16));
    let tiles = rows.next_multiple_of(tile_rows.into()) * u64::from(matrix.row_units) * u64::from(unit_bytes);
    (16 * u64::from(matrix.at) + tiles).max(matrix.bias_at.map_or(0, |at| vector(at, rows)))
}

fn weights(projection: &Projection) -> u64 {
    let stacked = projection.experts.map_or(1, |stack| u64::from(stack.count));
    let each = projection.parts.iter().flat_map(|part| part.matrices.iter().map(|one| (one, u64::from(part.rows))));
    each.map(|(one, rows)| matrix(one, stacked * rows, projection.columns, projection.tile_rows)).max().unwrap()
}

fn output(projection: &Projection, rows: u64) -> u64 {
    assert!(projection.parts.iter().all(|part| part.rows > 0));
    assert!(projection.parts.iter().all(|part| part.output_column + part.rows <= projection.output_width));
    floats(rows, projection.output_width)
}

fn operand(form: Operand, rows: u64, columns: u32) -> u64 {
    let spans = u64::from(columns.div_ceil(64));
    match form {
        Operand::F32 => floats(rows, columns),
        Operand::Int8 => rows * spans * 96,
        Operand::F16 { side, .. } => rows.next_multiple_of(side.into()) * (64 * spans + u64::from(side)) * 2,
    }
}

/// The first `count` items of a work list.
fn items<Item: bytemuck::Pod>(work: &[u32], count: u64) -> &[Item] {
    bytemuck::cast_slice(&work[..count as usize * size_of::<Item>() / 4])
}

/// One more than the largest `index` of any item.
fn beyond<Item>(items: &[Item], index: impl Fn(&Item) -> u32) -> u64 {
    u64::from(items.iter().map(index).max().unwrap()) + 1
}

fn delta_net(net: DeltaNet, items: &[RecurrenceItem]) -> Reach {
    let DeltaNet { key_heads, value_heads, size, width, kept_rows, .. } = net;
    let tokens = beyond(items, |item| item.first_row + item.tokens - 1);
    let pages =
        beyond(items, |item| if item.source == NONE { item.destination } else { item.source.max(item.destination) });
    assert!(items.iter().all(|item| item.unfolded <= if item.source == NONE { 0 } else { kept_rows }));
    assert!(
        items.iter().all(|item| item.source != item.destination && (item.is_guess == 0 || item.tokens <= kept_rows))
    );
    assert!(size % 32 == 0 && size <= 128 && value_heads % key_heads == 0);
    let (channels, values) = ((2 * key_heads + value_heads) * size, value_heads * size);
    let weights = [(net.taps_at, 4 * channels), (net.decay_at, value_heads), (net.alpha_bias_at, value_heads)];
    let weights =
        weights.map(|(at, len)| vector(at, len.into())).into_iter().fold(gain(Some(net.norm), size), u64::max);
    let at = |column| Columns { width, column };
    let projected = quads_within(at(net.mixed), channels, tokens)
        .max(quads_within(at(net.gate), values, tokens))
        .max(within(at(net.alpha.max(net.beta)), value_heads, tokens));
    Reach {
        buffers: vec![weights, projected, size_of_val(items) as u64, floats(tokens, values)],
        pool: vec![
            pages
                * (floats(3, channels)
                    + floats(size.into(), values)
                    + floats(kept_rows.into(), channels + 4 * value_heads)),
        ],
        shared_bytes: net.shared_bytes(),
    }
}

fn rowwise(&Rowwise { width, to, buffers, ref terms }: &Rowwise, tokens: u64) -> Vec<u64> {
    // The weights come first.
    let mut reach = vec![0; 1 + buffers as usize];
    let mut touch = |binding: u32, end: u64| reach[binding as usize] = end.max(reach[binding as usize]);
    touch(1, quads_within(to, width, tokens));
    for &term in terms {
        match term {
            Term::Row { buffer, at } => touch(1 + buffer, quads_within(at, width, tokens)),
            Term::Number { buffer, at } => touch(1 + buffer, within(at, 1, tokens)),
            Term::Mixture { buffer, choices, used } => {
                touch(1 + buffer, floats(tokens * u64::from(used), width));
                touch(1 + choices, floats(tokens, 2 * used).next_multiple_of(16));
            }
            Term::Norm { norm, .. } => touch(0, gain(Some(norm), width)),
            Term::Scaled { factor_at, .. } => touch(0, vector(factor_at, 1)),
            Term::Clamped { least_at, most_at, .. } => touch(0, vector(least_at.max(most_at), 1)),
            Term::Vector { at } => touch(0, vector(at, width.into())),
            Term::Centred { .. } | Term::Sum { .. } | Term::Gated { .. } => {}
        }
    }
    reach
}
