//! Work lists: what each workgroup of a kernel that keeps state is to do, so that one dispatch serves every sequence.

use bytemuck::{Pod, Zeroable};

use super::splits::{Sharing, Splits};
use crate::program::{Batch, Capacity, Keeping, MAX_SEQUENCES, PAGE, Sequence, Spot};

/// `UNSPLIT` and `NO_PAGE` in the kernels.
pub const NONE: u32 = u32::MAX;

/// All that a list depends on beside the batch. Layers of one kind share one list.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum WorkKind {
    /// An item for each token. Sequences of one token are left out unless `with_decode`.
    Tokens { keeping: Keeping, with_decode: bool },
    /// An item for each tile of queries in each split.
    Attention { keeping: Keeping, sharing: Sharing },
    /// An item for each token whose attention leaves partial results.
    Merge(Sharing),
    /// An item for each sequence.
    Recurrence,
}

/// As in `rotation.wgsl`.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Rotation {
    pub is_long: u32,
    pub time: u32,
    pub cell: u32,
}

impl Rotation {
    fn of(sequence: &Sequence, position: usize) -> Self {
        let Spot { time, cell: [row, column] } = sequence.spot(position);
        Self { is_long: sequence.is_long.into(), time: time as u32, cell: (row << 16 | column) as u32 }
    }
}

/// As in `token_items.wgsl`.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct TokenItem {
    pub row: u32,
    pub position: u32,
    pub page: u32,
    pub rotation: Rotation,
}

/// As in `attention_items.wgsl`.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct AttentionItem {
    pub row: u32,
    pub position: u32,
    pub rotation: Rotation,
    pub ahead: u32,
    pub first_query: u32,
    pub last_query: u32,
    pub start: u32,
    pub end: u32,
    pub table: u32,
    pub slot: u32,
    pub splits: u32,
}

/// As in `merge.wgsl`.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct MergeItem {
    pub row: u32,
    pub first_slot: u32,
    pub slots: u32,
}

/// As in `delta_net.wgsl`.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct RecurrenceItem {
    pub first_row: u32,
    pub tokens: u32,
    pub source: u32,
    pub unfolded: u32,
    pub destination: u32,
    pub is_guess: u32,
}

#[derive(Debug, Default)]
pub struct WorkList {
    /// What the kernel binds: the items, and after attention's the page tables.
    pub words: Vec<u32>,
    pub items: u32,
    /// For attention, the positions that its sequences see, and the sum of those that each item visits.
    pub seen: u64,
    pub visited: u64,
}

/// One batch's lists, each made when it is first asked for.
pub struct WorkLists<'a> {
    batch: &'a Batch,
    pub made: Vec<(WorkKind, WorkList)>,
}

impl<'a> WorkLists<'a> {
    pub fn new(batch: &'a Batch) -> Self {
        Self { batch, made: Vec::new() }
    }

    pub fn get(&mut self, kind: WorkKind) -> &WorkList {
        let index = self.made.iter().position(|(made, _)| *made == kind).unwrap_or_else(|| {
            self.made.push((kind, kind.list(self.batch)));
            self.made.len() - 1
        });
        &self.made[index].1
    }
}

impl WorkList {
    fn of<Item: Pod>(items: impl IntoIterator<Item = Item>) -> Self {
        let items = Vec::from_iter(items);
        Self { words: bytemuck::cast_slice(&items).to_vec(), items: items.len() as u32, ..Self::default() }
    }
}

impl WorkKind {
    pub fn most_items(self, capacity: Capacity) -> usize {
        match self {
            Self::Tokens { .. } | Self::Merge(_) => capacity.batch,
            Self::Attention { sharing, .. } => sharing.most_items(capacity),
            Self::Recurrence => MAX_SEQUENCES.min(capacity.batch),
        }
    }

    /// The size of a buffer that holds its list for any batch.
    pub fn most_bytes(self, capacity: Capacity) -> u64 {
        let (item, pages) = match self {
            Self::Tokens { .. } => (size_of::<TokenItem>(), 0),
            Self::Attention { keeping, .. } => (size_of::<AttentionItem>(), keeping.share(capacity)),
            Self::Merge(_) => (size_of::<MergeItem>(), 0),
            Self::Recurrence => (size_of::<RecurrenceItem>(), 0),
        };
        (self.most_items(capacity) * item + MAX_SEQUENCES.min(capacity.batch) * pages * 4) as u64
    }

    fn list(self, batch: &Batch) -> WorkList {
        match self {
            Self::Tokens { keeping, with_decode } => {
                let sequences = batch.with_rows().filter(|(_, rows)| with_decode || rows.len() > 1);
                WorkList::of(sequences.flat_map(|(sequence, rows)| {
                    let table = sequence.pages.table(keeping);
                    rows.zip(sequence.positions()).map(|(row, position)| TokenItem {
                        row: row as u32,
                        position: position as u32,
                        page: table.page(position / PAGE),
                        rotation: Rotation::of(sequence, position),
                    })
                }))
            }
            Self::Attention { keeping, sharing } => attention(batch, keeping, sharing),
            Self::Merge(sharing) => WorkList::of(sharing.splits(batch).into_iter().flat_map(|splits| {
                let (slots, rows) = (splits.ranges.len() as u32, (0..).zip(splits.rows));
                rows.filter_map(move |(token, row)| {
                    Some(MergeItem { row: row as u32, first_slot: splits.first_slot? + token * slots, slots })
                })
            })),
            Self::Recurrence => WorkList::of(batch.with_rows().map(|(sequence, rows)| {
                let pages = sequence.pages.recurrence();
                RecurrenceItem {
                    first_row: rows.start as u32,
                    tokens: rows.len() as u32,
                    source: pages.source.unwrap_or(NONE),
                    unfolded: pages.unfolded as u32,
                    destination: pages.destination,
                    is_guess: pages.is_guess.into(),
                }
            })),
        }
    }
}

fn attention(batch: &Batch, keeping: Keeping, sharing: Sharing) -> WorkList {
    let [group, queries] = [sharing.group, sharing.queries].map(|count| count as usize);
    let (mut items, mut tables, mut all_seen) = (Vec::new(), Vec::new(), 0);
    for Splits { sequence, rows, first_slot, ranges } in sharing.splits(batch) {
        let (position, all_queries) = (sequence.position, sequence.tokens() * group);
        let (whole, own) = (sharing.seen(sequence, sequence.positions()), sequence.pages.table(keeping));
        let table = (tables.len() as u32).wrapping_sub((whole.start / PAGE) as u32);
        tables.extend((whole.start / PAGE..whole.end.div_ceil(PAGE)).map(|key| own.page(key)));
        all_seen += whole.len() as u64;
        for (split, range) in (0..).zip(&ranges) {
            // The last queries see the most, so they start first.
            items.extend((0..all_queries).step_by(queries).rev().map(|first_query| {
                let last_query = all_queries.min(first_query + queries) - 1;
                let seen = sharing.seen(sequence, position + first_query / group..position + last_query / group + 1);
                let seen = seen.start.max(range.start)..seen.end.min(range.end);
                // A tile that sees none of a split still has to say so in its slots.
                let seen = if seen.is_empty() { 0..0 } else { seen };
                AttentionItem {
                    row: rows.start as u32,
                    position: (position + sequence.lead()) as u32,
                    rotation: Rotation::of(sequence, position),
                    ahead: sharing.ahead(sequence),
                    first_query: first_query as u32,
                    last_query: last_query as u32,
                    start: seen.start as u32,
                    end: seen.end as u32,
                    table,
                    slot: first_slot.map_or(NONE, |first| first + split),
                    splits: ranges.len() as u32,
                }
            }));
        }
    }
    let item_words = (size_of_val(&items[..]) / 4) as u32;
    items.iter_mut().for_each(|item| item.table = item.table.wrapping_add(item_words));
    let visited = items.iter().map(|item| u64::from(item.end - item.start)).sum();
    let mut list = WorkList { seen: all_seen, visited, ..WorkList::of(items) };
    list.words.extend(tables);
    list
}
