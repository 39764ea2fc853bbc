//! How far the attention kernels reach.

use std::collections::BTreeSet;

use onecopy_shaders::{Attention, Columns, HeadInputs, Heads, Latent, Merge, PAGE, Rotate, TiledAttention};

use super::{Reach, Told, beyond, floats, gain, items, quads_within, vector};
use crate::gpu::lower::work::{AttentionItem, MergeItem, NONE, TokenItem};

pub fn append(heads: Heads, grid: [u64; 3], told: Told<'_>) -> Reach {
    let items: &[TokenItem] = items(told.work, grid[1]);
    let pool = pool(heads, told, beyond(items, |item| item.page));
    let rows = beyond(items, |item| item.row);
    let mut buffers = inputs(heads, told, rows);
    if let HeadInputs { latent: Some(Latent { key_width: width, .. }), key, value, rope_dimensions, .. } = heads.inputs
    {
        let reach = |column: Option<u32>, count| quads_within(Columns { width, column: column.unwrap() }, count, rows);
        buffers[1] = reach(key, rope_dimensions).max(reach(value, heads.head_size));
    }
    Reach { buffers, pool, shared_bytes: 0 }
}

pub fn rotate(kernel @ Rotate { heads, .. }: Rotate, grid: [u64; 3], told: Told<'_>) -> Reach {
    let rows = beyond(items::<TokenItem>(told.work, grid[1]), |item| item.row);
    assert!(rows <= told.tokens);
    Reach {
        buffers: [inputs(heads, told, rows), vec![queries(kernel, told, 0), 0], rotating(heads, rows)].concat(),
        ..Reach::default()
    }
}

pub fn merge(Merge { heads, .. }: Merge, grid: [u64; 3], told: Told<'_>) -> Reach {
    let items: &[MergeItem] = items(told.work, grid[1]);
    assert!(items.iter().all(|item| item.slots > 0));
    let (rows, slots) = (beyond(items, |item| item.row), beyond(items, |item| item.first_slot + item.slots - 1));
    Reach { buffers: [inputs(heads, told, rows), outputs(heads, slots, rows)].concat(), ..Reach::default() }
}

pub fn decode(kernel @ Attention { heads, threads, queries, .. }: Attention, grid: [u64; 3], told: Told<'_>) -> Reach {
    assert!(heads.head_size / 4 <= threads && queries <= 16);
    let items: &[AttentionItem] = items(told.work, grid[0]);
    assert!(
        items
            .iter()
            .all(|item| item.last_query < heads.group && (item.start + 1..=item.position + 1).contains(&item.end))
    );
    // No two workgroups append one token.
    assert_distinct(items.iter().filter(|item| kernel.appends() && item.end > item.position).map(|item| item.row));
    let (rows, [pages, slots]) = (beyond(items, |item| item.row), walk(heads, [queries, threads], items, grid, told));
    let buffers = [inputs(heads, told, rows), outputs(heads, slots, rows), rotating(heads, rows)].concat();
    Reach { buffers, pool: pool(heads, told, pages), shared_bytes: kernel.shared_bytes() }
}

pub fn tiled(kernel @ TiledAttention { heads, .. }: TiledAttention, grid: [u64; 3], told: Told<'_>) -> Reach {
    assert!(kernel.threads() <= 256 && (kernel.matrices.is_some() || heads.head_size / 4 <= kernel.threads()));
    let items: &[AttentionItem] = items(told.work, grid[0]);
    assert!(items.iter().all(|item| item.slot != NONE));
    let [pages, slots] = walk(heads, [kernel.queries, kernel.positions], items, grid, told);
    let read = beyond(items, |item| item.row * heads.group + item.first_query + kernel.queries - 1);
    let extra = read.saturating_sub(told.tokens * u64::from(heads.group));
    let buffers =
        vec![queries(kernel.rotation(), told, extra), 0, 4 * told.work.len() as u64, outputs(heads, slots, 0)[0]];
    Reach { buffers, pool: pool(heads, told, pages), shared_bytes: kernel.shared_bytes() }
}

/// The pages and the slots that `items` reach, in tiles of so many queries and positions.
fn walk(
    heads: Heads,
    [queries, positions]: [u32; 2],
    items: &[AttentionItem],
    grid: [u64; 3],
    told: Told<'_>,
) -> [u64; 2] {
    let is_sound = |item: &AttentionItem| {
        let is_masked = heads.window.is_some() || item.start.is_multiple_of(positions);
        is_masked && item.start <= item.end && item.last_query - item.first_query < queries
    };
    assert!(items.iter().all(is_sound) && PAGE.is_multiple_of(positions) && grid[1] <= told.heads.len() as u64);
    let partial = |item: &AttentionItem, query| (item.slot + query / heads.group * item.splits, query % heads.group);
    let split = || items.iter().filter(|item| item.slot != NONE);
    // No two workgroups write one partial result.
    assert_distinct(split().map(|item| partial(item, item.first_query)));
    let slots = split().map(|item| u64::from(partial(item, item.last_query).0) + 1).max().unwrap_or(0);
    // Neighbours with one table read the same pages, so only the ends of each run are looked at.
    let walking = Vec::from_iter(items.iter().filter(|item| item.start < item.end));
    let pages = walking.chunk_by(|a, b| a.table == b.table && a.row == b.row).flat_map(|run| {
        let keys =
            run.iter().map(|item| item.start / PAGE).min().unwrap()..beyond(run, |item| (item.end - 1) / PAGE) as u32;
        keys.map(|key| u64::from(told.work[run[0].table.wrapping_add(key) as usize]) + 1)
    });
    [pages.max().unwrap(), slots]
}

fn assert_distinct<T: Ord>(all: impl Iterator<Item = T>) {
    let mut seen = BTreeSet::new();
    assert!(all.into_iter().all(|one| seen.insert(one)));
}

/// The reach into the weights, the projected rows and the work list.
fn inputs(Heads { head_size, group, kv_heads, inputs, .. }: Heads, told: Told<'_>, rows: u64) -> Vec<u64> {
    let HeadInputs { width, rope_dimensions, .. } = inputs;
    assert!(head_size % 32 == 0 && rope_dimensions % 8 == 0 && rope_dimensions <= head_size);
    let sinks = inputs.sinks_at.map_or(0, |at| vector(at, (kv_heads * group).into()));
    let gains = gain(inputs.query_norm, head_size).max(gain(inputs.key_norm, head_size));
    let columns = [(Some(inputs.query), group), (inputs.gate, group), (inputs.key, 1), (inputs.value, 1)];
    // Latent keys are in a buffer of their own.
    let columns = &columns[..if inputs.latent.is_some() { 2 } else { 4 }];
    let projected = columns.iter().filter_map(|&(column, each)| {
        Some(quads_within(Columns { width, column: column? }, kv_heads * each * head_size, rows))
    });
    vec![
        vector(0, (inputs.rope_axes * rope_dimensions).into()).max(sinks).max(gains),
        projected.max().unwrap(),
        4 * told.work.len() as u64,
    ]
}

/// The reach into the latent queries' dimensions that rotate, if there are any.
fn rotating(heads @ Heads { group, kv_heads, inputs, .. }: Heads, rows: u64) -> Vec<u64> {
    Vec::from_iter(inputs.latent.map(|latent| {
        assert!(
            kv_heads == 1
                && inputs.query_norm.is_none()
                && heads.key_size().is_multiple_of(32)
                && heads.key_size() <= 1024
        );
        quads_within(latent.rotating, group * inputs.rope_dimensions, rows)
    }))
}

/// The reach into the partial results and the output.
fn outputs(Heads { head_size, group, kv_heads, .. }: Heads, slots: u64, rows: u64) -> Vec<u64> {
    vec![floats(slots * u64::from(kv_heads * group), head_size + 4), floats(rows, kv_heads * group * head_size)]
}

/// The reach into the rotated queries, of a kernel that reads this many `extra` ones after the last strip.
fn queries(Rotate { heads, halves }: Rotate, told: Told<'_>, extra: u64) -> u64 {
    let all = told.tokens * u64::from(heads.kv_heads * heads.group) * u64::from(heads.key_size());
    halves.map_or(4 * (all + 4 * extra), |side| 2 * (all + u64::from(side) * extra))
}

fn pool(heads: Heads, told: Told<'_>, pages: u64) -> Vec<u64> {
    assert!(told.heads.end <= heads.kv_heads);
    let numbers = pages * told.heads.len() as u64 * u64::from(PAGE * heads.key_size());
    let planes = if heads.inputs.latent.is_some() { 1 } else { 2 };
    if heads.q8_0 { [vec![numbers; planes], vec![numbers / 32 * 4]].concat() } else { vec![2 * numbers; planes] }
}
