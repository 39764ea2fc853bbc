//! The pages of the CPU's pools that visit the GPU for a batch. They have other numbers there, counted from 0.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::program::{Batch, Keeping, PAGE, PageTable, Pages, Recurrence};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Visit {
    /// The page's number in the CPU's pool, and in the ring's.
    pub home: u32,
    pub away: u32,
    pub goes_up: bool,
    pub comes_back: bool,
}

pub type Visits = BTreeMap<Keeping, Vec<Visit>>;

/// The keys of the KV pages that a step on these positions reads or writes.
fn keys(keeping: Keeping, positions: &Range<usize>) -> Range<usize> {
    keeping.needed(positions.start).start..positions.end.div_ceil(PAGE)
}

/// The most pages that visit for a batch with these positions of its sequences.
pub fn pages_needed(keeping: Keeping, sequences: &[Range<usize>]) -> usize {
    sequences
        .iter()
        .map(|positions| if keeping == Keeping::Recurrent { 2 } else { keys(keeping, positions).len() })
        .sum()
}

/// The batch as streamed stages with these `keepings` see it, and the visits that make it so.
pub fn renumber(batch: &Batch, keepings: impl Iterator<Item = Keeping>) -> (Batch, Visits) {
    let (mut batch, mut all) = (batch.clone(), Visits::from_iter(keepings.map(|keeping| (keeping, Vec::new()))));
    for sequence in &mut batch.sequences {
        let (positions, mut pages) = (sequence.positions(), Pages::default());
        for (&keeping, visits) in &mut all {
            let mut visit = |home, goes_up, comes_back| {
                let away = visits.len() as u32;
                visits.push(Visit { home, away, goes_up, comes_back });
                away
            };
            if keeping == Keeping::Recurrent {
                let own = sequence.pages.recurrence();
                let source = own.source.map(|page| visit(page, true, false));
                pages.recurrence = Some(Recurrence { source, destination: visit(own.destination, false, true), ..own });
            } else {
                // A new page goes up too, so that it does not come back with what another layer left in the ring.
                let (table, keys) = (sequence.pages.table(keeping), keys(keeping, &positions));
                let written = keeping.written(positions.clone());
                let away = keys.clone().map(|key| visit(table.page(key), true, written.contains(&key)));
                pages.tables.push(PageTable { keeping, first: keys.start, pages: away.collect() });
            }
        }
        sequence.pages = pages;
    }
    (batch, all)
}
