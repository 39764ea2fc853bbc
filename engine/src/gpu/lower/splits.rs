//! Splits attention's positions among workgroups, since a short step has too few queries to fill a GPU.

use std::ops::Range;

use onecopy_shaders::{Attention, Heads, TiledAttention};

use super::profile::Profile;
use super::tiles::MOST_QUERIES;
use crate::program::{Batch, CUT_MULTIPLE, Capacity, MAX_SEQUENCES, PAGE, Sequence};

const _: () = assert!(PAGE == onecopy_shaders::PAGE as usize && PAGE.is_multiple_of(TILE));
const _: () = assert!(CUT_MULTIPLE.is_multiple_of(MOST_QUERIES as usize));

/// The most positions that attention takes at a time. Splits end at multiples of it.
pub const TILE: usize = 128;
/// Up to this many positions, one workgroup is done with a single token sooner than several and their merge.
pub const MOST_UNSPLIT: usize = 256;
/// The splits that a batch's decoding sequences share between them.
const DECODE_SPLITS: u32 = 64;

/// How one attention kernel's work is shared among workgroups.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Sharing {
    /// Whether it takes the sequences of one token, or all the others.
    is_decode: bool,
    window: Option<u32>,
    /// As [`Heads::ahead`].
    ahead: u32,
    /// The query heads that share each key-value head.
    pub group: u32,
    /// The queries in a tile.
    pub queries: u32,
    /// The items to aim for. Rounding adds up to one more for each tile of queries.
    items: u32,
}

/// The ranges of positions among which one sequence's attention is shared.
pub struct Splits<'a> {
    pub sequence: &'a Sequence,
    pub rows: Range<usize>,
    /// Where its partial results start, as `[token][range]`. A single token with a single range needs none.
    pub first_slot: Option<u32>,
    pub ranges: Vec<Range<usize>>,
}

impl Sharing {
    pub fn of_decode(&Attention { heads: heads @ Heads { window, group, .. }, queries, .. }: &Attention) -> Self {
        Self { is_decode: true, window, ahead: heads.ahead(), group, queries, items: DECODE_SPLITS }
    }

    /// Each compute unit is to get two workgroups.
    pub fn of_tiles(&TiledAttention { heads, queries, .. }: &TiledAttention, profile: &Profile) -> Self {
        let items = (2 * profile.compute_units).div_ceil(heads.kv_heads);
        Self { is_decode: false, window: heads.window, ahead: heads.ahead(), group: heads.group, queries, items }
    }

    /// How many positions after its own each of a sequence's tokens sees, as far as the batch has them.
    pub fn ahead(self, sequence: &Sequence) -> u32 {
        if sequence.sight.is_mutual(self.window.is_some()) { sequence.tokens() as u32 } else { self.ahead }
    }

    /// The positions that a sequence's tokens at `positions` see between them.
    pub fn seen(self, sequence: &Sequence, positions: Range<usize>) -> Range<usize> {
        let first = positions.start + sequence.lead();
        // The positions of a span that has been cut go past its sequence's.
        let end = (positions.end + self.ahead(sequence) as usize).min(sequence.positions().end).max(positions.end);
        self.window.map_or(0, |window| (first + 1).saturating_sub(window as usize))..end
    }

    fn query_tiles(self, tokens: usize) -> usize {
        (tokens * self.group as usize).div_ceil(self.queries as usize)
    }

    pub fn most_items(self, capacity: Capacity) -> usize {
        let sequences = MAX_SEQUENCES.min(capacity.batch);
        let tiles =
            if self.is_decode { sequences * self.query_tiles(1) } else { self.query_tiles(capacity.batch) + sequences };
        tiles + self.items as usize
    }

    /// The most slots that a batch's partial results take.
    pub fn most_slots(self, capacity: Capacity) -> usize {
        match self.is_decode {
            true => MAX_SEQUENCES.min(capacity.batch) + self.items as usize,
            false => capacity.batch + (self.items * self.queries).div_ceil(self.group) as usize,
        }
    }

    /// Each of its sequences gets splits in proportion to the positions that it sees, so all are of about one size.
    pub fn splits(self, batch: &Batch) -> Vec<Splits<'_>> {
        let own = || batch.with_rows().filter(|(_, rows)| (rows.len() == 1) == self.is_decode);
        let positions = |sequence: &Sequence| batch.uncut.clone().unwrap_or(sequence.positions());
        let tiles = |sequence: &Sequence| {
            let seen = self.seen(sequence, positions(sequence));
            (seen.start / TILE..seen.end.div_ceil(TILE), seen)
        };
        let work = |sequence| tiles(sequence).0.len() * self.query_tiles(positions(sequence).len());
        let all: usize = own().map(|(sequence, _)| work(sequence)).sum();
        let mut slots = 0;
        let each = own().map(|(sequence, rows)| {
            let (tiles, seen) = tiles(sequence);
            let count = match self.is_decode && seen.len() <= MOST_UNSPLIT {
                true => 1,
                false => (tiles.len() * self.items as usize).div_ceil(all).min(tiles.len()),
            };
            let edge = |split: usize| ((tiles.start + split * tiles.len() / count) * TILE).clamp(seen.start, seen.end);
            let first_slot = (count > 1 || !self.is_decode).then_some(slots);
            slots += first_slot.map_or(0, |_| (count * rows.len()) as u32);
            Splits {
                sequence,
                rows,
                first_slot,
                ranges: (0..count).map(|split| edge(split)..edge(split + 1)).collect(),
            }
        });
        each.collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::program::Keeping;

    /// The 8B's tiles on a card of 96 compute units.
    const TILES: Sharing = Sharing { is_decode: false, window: None, ahead: 0, group: 4, queries: 64, items: 24 };

    #[test]
    fn short_steps_are_split_evenly_until_they_fill_the_card() {
        for (positions, count) in [(8192..8196, 24), (8192..8240, 8), (8192..8704, 1), (0..200, 2), (0..48, 1)] {
            let batch = Batch::of(Sequence::in_first_pages(positions.clone(), [Keeping::Everything]));
            let ranges = &TILES.splits(&batch)[0].ranges;
            assert_eq!((ranges.len(), ranges[0].start, ranges[count - 1].end), (count, 0, positions.end));
            assert!(ranges.windows(2).all(|pair| pair[0].end == pair[1].start));
            assert!(ranges.iter().all(|range| range.len() <= positions.end / count + TILE));
        }
    }
}
