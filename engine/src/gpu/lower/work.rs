//! Work lists: what each workgroup of a kernel that keeps state is to do, so that one dispatch serves every sequence.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::program::{Batch, Capacity, Keeping, MAX_SEQUENCES, PAGE, Sequence};

const _: () = assert!(PAGE == onecopy_shaders::PAGE as usize && PAGE.is_multiple_of(TILE));

/// The positions that attention takes at a time, and so its lanes. Splits end at multiples of it.
pub const TILE: usize = 128;
/// Up to this many positions, one workgroup is done sooner than several and their merge.
pub const MOST_UNSPLIT: usize = 256;
/// The splits that a batch's decoding sequences share between them. Rounding adds up to one more for each.
const SPLITS: usize = 64;
/// `UNSPLIT` and `NO_PAGE` in the kernels.
pub const NONE: u32 = u32::MAX;

/// All that a list depends on beside the batch. Layers of one kind share one list.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum WorkKind {
    /// An item for each token. Sequences of one token are left out if their attention appends for itself.
    Append { keeping: Keeping, with_decode: bool },
    /// An item for each tile of `queries` in each split: of the sequences with one token if `decode`, or of the others.
    Attention { keeping: Keeping, window: Option<u32>, group: u32, queries: u32, decode: bool },
    /// An item for each sequence that is split.
    Merge { window: Option<u32> },
    /// An item for each sequence.
    Recurrence,
}

/// As in `append.wgsl`.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct AppendItem {
    pub row: u32,
    pub position: u32,
    pub page: u32,
    pub is_long: u32,
}

/// As in `attention.wgsl`.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct AttentionItem {
    pub row: u32,
    pub position: u32,
    pub is_long: u32,
    pub first_query: u32,
    pub last_query: u32,
    pub start: u32,
    pub end: u32,
    pub table: u32,
    pub slot: u32,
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

/// The most splits in a batch, and so the slots that partial results need.
pub fn most_splits(capacity: Capacity) -> usize {
    MAX_SEQUENCES.min(capacity.batch) + if capacity.context > MOST_UNSPLIT { SPLITS } else { 0 }
}

impl WorkKind {
    pub fn most_items(self, capacity: Capacity) -> usize {
        let sequences = MAX_SEQUENCES.min(capacity.batch);
        match self {
            Self::Append { .. } => capacity.batch,
            Self::Attention { group, queries, decode: true, .. } => {
                most_splits(capacity) * group.div_ceil(queries) as usize
            }
            Self::Attention { group, queries, .. } => capacity.batch * group as usize / queries as usize + sequences,
            Self::Merge { .. } | Self::Recurrence => sequences,
        }
    }

    /// The size of a buffer that holds its list for any batch.
    pub fn most_bytes(self, capacity: Capacity) -> u64 {
        let (item, pages) = match self {
            Self::Append { .. } => (size_of::<AppendItem>(), 0),
            Self::Attention { keeping, .. } => (size_of::<AttentionItem>(), keeping.share(capacity)),
            Self::Merge { .. } => (size_of::<MergeItem>(), 0),
            Self::Recurrence => (size_of::<RecurrenceItem>(), 0),
        };
        (self.most_items(capacity) * item + MAX_SEQUENCES.min(capacity.batch) * pages * 4) as u64
    }

    fn list(self, batch: &Batch) -> WorkList {
        match self {
            Self::Append { keeping, with_decode } => {
                let sequences = batch.with_rows().filter(|(_, rows)| with_decode || rows.len() > 1);
                WorkList::of(sequences.flat_map(|(sequence, rows)| {
                    let table = sequence.pages.table(keeping);
                    rows.zip(sequence.positions()).map(|(row, position)| AppendItem {
                        row: row as u32,
                        position: position as u32,
                        page: table.page(position / PAGE),
                        is_long: sequence.is_long.into(),
                    })
                }))
            }
            Self::Attention { keeping, window, group, queries, decode } => {
                attention(batch, keeping, window, [group, queries].map(|count| count as usize), decode)
            }
            Self::Merge { window } => {
                let all = splits(batch, window).into_iter();
                WorkList::of(all.filter_map(|Splits { row, first_slot, ranges, .. }| {
                    Some(MergeItem { row, first_slot: first_slot?, slots: ranges.len() as u32 })
                }))
            }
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

fn attention(batch: &Batch, keeping: Keeping, window: Option<u32>, shape: [usize; 2], decode: bool) -> WorkList {
    let [group, queries] = shape;
    let (mut items, mut tables, mut all_seen) = (Vec::new(), Vec::new(), 0);
    for Splits { sequence, row, first_slot, ranges } in splits(batch, window) {
        if (sequence.tokens() == 1) != decode {
            continue;
        }
        let (position, all_queries) = (sequence.position, sequence.tokens() * group);
        let (whole, own) = (seen(sequence.positions(), window), sequence.pages.table(keeping));
        let table = (tables.len() as u32).wrapping_sub((whole.start / PAGE) as u32);
        tables.extend((whole.start / PAGE..whole.end.div_ceil(PAGE)).map(|key| own.page(key)));
        all_seen += whole.len() as u64;
        for (split, range) in (0..).zip(ranges) {
            items.extend((0..all_queries).step_by(queries).map(|first_query| {
                let last_query = all_queries.min(first_query + queries) - 1;
                let seen = seen(position + first_query / group..position + last_query / group + 1, window);
                AttentionItem {
                    row,
                    position: position as u32,
                    is_long: sequence.is_long.into(),
                    first_query: first_query as u32,
                    last_query: last_query as u32,
                    start: seen.start.max(range.start) as u32,
                    end: seen.end.min(range.end) as u32,
                    table,
                    slot: first_slot.map_or(NONE, |first| first + split),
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

/// The positions that the tokens at `positions` see between them.
fn seen(positions: Range<usize>, window: Option<u32>) -> Range<usize> {
    window.map_or(0, |window| (positions.start + 1).saturating_sub(window as usize))..positions.end
}

/// The ranges of positions among which one sequence's attention is shared.
struct Splits<'a> {
    sequence: &'a Sequence,
    row: u32,
    /// The slot for the first range's partial result, unless that is the only range.
    first_slot: Option<u32>,
    ranges: Vec<Range<usize>>,
}

/// One token has too few queries to fill a GPU, so a long cache is split. All splits are of one size, so that a long
/// sequence among short ones gets the most.
fn splits(batch: &Batch, window: Option<u32>) -> Vec<Splits<'_>> {
    let tiles = |sequence: &Sequence| {
        let seen = seen(sequence.positions(), window);
        (sequence.tokens() == 1 && seen.len() > MOST_UNSPLIT).then(|| seen.start / TILE..seen.end.div_ceil(TILE))
    };
    let tiles_in_a_split =
        batch.sequences.iter().filter_map(tiles).map(|own| own.len()).sum::<usize>().div_ceil(SPLITS);
    let mut slots = 0;
    let each = batch.with_rows().map(|(sequence, rows)| {
        let ranges: Vec<_> = match tiles(sequence) {
            Some(own) => own.step_by(tiles_in_a_split).map(|at| at * TILE..(at + tiles_in_a_split) * TILE).collect(),
            None => vec![seen(sequence.positions(), window)],
        };
        let first_slot = (ranges.len() > 1).then_some(slots);
        slots += first_slot.map_or(0, |_| ranges.len() as u32);
        Splits { sequence, row: rows.start as u32, first_slot, ranges }
    });
    each.collect()
}
