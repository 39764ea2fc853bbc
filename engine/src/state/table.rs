//! One sequence's pages of one kind.
//!
//! Pages that neither the next step nor a checkpoint needs are let go. A checkpoint is just the pages that it needs,
//! left in the table. Those move to the system's RAM when the sequence would otherwise hold more than its share, since a
//! plan may fill a GPU to the brim.

use std::collections::BTreeMap;
use std::ops::Range;

use super::pool::Page;
use super::{Obstacle, PageMemory, Reservation, StoredPage};
use crate::program::{Capacity, Keeping, PAGE, PageTable, Pages, Recurrence};

#[derive(Clone)]
pub struct Table {
    pub keeping: Keeping,
    /// The pages by their [`Keeping`]'s keys.
    pub entries: BTreeMap<usize, Entry>,
    /// For a table that keeps everything, its first pages' numbers as of this many of the pool's compactions. Each batch
    /// needs them all, and a long prompt has many batches, so they are not looked up again.
    listed: (Vec<u32>, u64),
}

/// A page that is in the pool, or in the system's RAM, or in both if it has been loaded and not written since.
#[derive(Clone)]
pub struct Entry {
    pub in_pool: Option<Page>,
    pub in_ram: Option<StoredPage>,
    /// For recurrent state, as [`Recurrence::unfolded`].
    pub unfolded: usize,
    /// Those who share the page read no position from here on, so this table alone may write those in place.
    appends_from: Option<usize>,
}

impl Table {
    pub fn new(keeping: Keeping) -> Self {
        Self { keeping, entries: BTreeMap::new(), listed: Default::default() }
    }

    /// Whether a sequence that has `len` tokens or more could go on from `len`.
    pub fn reaches(&self, len: usize) -> bool {
        self.keeping == Keeping::Everything || self.keeping.needed(len).all(|key| self.entries.contains_key(&key))
    }

    /// Lets go of all that lies after `len` tokens.
    pub fn truncate(&mut self, len: usize) {
        self.entries.split_off(&self.keeping.needed(len).end);
        self.listed.0.truncate(len / PAGE);
    }

    /// A table that shares the pages of its first `len` tokens, and only reads them.
    pub fn prefix(&self, len: usize) -> Self {
        let needed = self.keeping.needed(len);
        let first = if self.keeping == Keeping::Recurrent { needed.start } else { 0 };
        let shared = |(&key, entry): (&usize, &Entry)| (key, Entry { appends_from: None, ..entry.clone() });
        Self { entries: self.entries.range(first..needed.end).map(shared).collect(), ..Self::new(self.keeping) }
    }

    /// As [`Self::prefix`], for all of its `len` tokens. It can still add to its last page without a copy.
    pub fn lend(&mut self, len: usize) -> Self {
        let last = self.keeping.needed(len).last().and_then(|key| self.entries.get_mut(&key));
        if let Some(last) = last.filter(|last| last.appends_from.is_some() || last.is_unshared()) {
            last.appends_from = last.appends_from.max(Some(len));
        }
        self.prefix(len)
    }

    /// How many more pages it takes from the pool to go from `cached` tokens to `len`, copies aside.
    pub fn lacks(&self, cached: usize, len: usize, capacity: Capacity) -> usize {
        let in_pool = |first| self.entries.range(first..).filter(|(_, entry)| entry.in_pool.is_some()).count();
        let (first, end) = (self.keeping.needed(cached).start, self.keeping.needed(len).end);
        match self.keeping {
            Keeping::Everything => end.saturating_sub(self.entries.len()),
            Keeping::Recurrent => self.keeping.share(capacity).saturating_sub(in_pool(first)),
            // It lets go of earlier pages as it takes later ones.
            window => {
                (end - first).saturating_sub(in_pool(first)).min(window.share(capacity).saturating_sub(in_pool(0)))
            }
        }
    }

    /// Gets ready for a step on `positions`: the pages that it reads are in the pool, and those that it writes are this
    /// sequence's alone. A window keeps what lets it go back to a length of `floor`. After an obstacle, the table still
    /// serves the lengths that it must.
    pub fn prepare(
        &mut self,
        positions: Range<usize>,
        floor: usize,
        checkpoints: &[usize],
        reservation: &Reservation,
        memory: &mut impl PageMemory,
    ) -> Result<(), Obstacle> {
        let keeping = self.keeping;
        let (read, written) = (keeping.needed(positions.start), keeping.written(positions.clone()));
        self.truncate(positions.start);
        if keeping != Keeping::Everything {
            let oldest = keeping.needed(if keeping == Keeping::Recurrent { positions.start } else { floor }).start;
            let is_checkpointed = |key: &usize| checkpoints.iter().any(|&len| keeping.needed(len).contains(key));
            self.entries.retain(|key, _| *key >= oldest || is_checkpointed(key));
            let count = read.len() + (written.end - written.start.max(read.end));
            self.keep_to_share(read.start, count, reservation, memory)?;
            for (_, entry) in self.entries.range_mut(read) {
                if let (None, Some(stored)) = (&entry.in_pool, &entry.in_ram) {
                    let page = reservation.take(keeping, None)?;
                    memory.load(keeping, stored, page.number())?;
                    entry.in_pool = Some(page);
                }
            }
        }
        for key in written {
            match self.entries.get_mut(&key) {
                Some(own) if own.appends_from.is_some_and(|from| from <= positions.start) => own.in_ram = None,
                Some(own) if own.is_unshared() => (own.in_ram, own.appends_from) = (None, None),
                begun => {
                    let shared = begun.map(|entry| entry.page());
                    let page = reservation.take(keeping, shared)?;
                    shared.into_iter().for_each(|shared| memory.copy(keeping, shared.number(), page.number()));
                    self.entries.insert(key, Entry::of(page, 0));
                }
            }
        }
        if keeping == Keeping::Everything {
            self.list_numbers(reservation.pools().pool(keeping).counts().compactions);
        }
        Ok(())
    }

    fn list_numbers(&mut self, compactions: u64) {
        let (numbers, as_of) = &mut self.listed;
        if std::mem::replace(as_of, compactions) != compactions {
            numbers.clear();
        }
        numbers.extend(self.entries.range(numbers.len()..).map(|(_, entry)| entry.page().number()));
    }

    /// Moves the oldest pages before `first` to RAM, until its share has room for `count` pages from there on. They are
    /// only checkpoints, so one that there is no RAM for is let go.
    fn keep_to_share(
        &mut self,
        first: usize,
        count: usize,
        reservation: &Reservation,
        memory: &mut impl PageMemory,
    ) -> crate::Result<()> {
        let (keeping, pools) = (self.keeping, reservation.pools());
        let in_pool = self.entries.range_mut(..first).filter(|(_, entry)| entry.in_pool.is_some());
        for (_, entry) in in_pool.rev().skip(pools.pool(keeping).share - count) {
            if entry.in_ram.is_none() {
                entry.in_ram = pools.store(keeping, entry.page(), memory)?;
            }
            entry.in_pool = None;
        }
        self.forget_lost_pages();
        Ok(())
    }

    /// Forgets the pages that are neither in the pool nor in RAM.
    pub fn forget_lost_pages(&mut self) {
        self.entries.retain(|_, entry| entry.in_pool.is_some() || entry.in_ram.is_some());
    }

    /// Adds what a batch is told of this table, for the step on `positions` that it is ready for.
    pub fn describe(&self, positions: Range<usize>, is_guess: bool, pages: &mut Pages) {
        let (keeping, number) = (self.keeping, |entry: &Entry| entry.page().number());
        if keeping == Keeping::Recurrent {
            let source = self.entries.get(&positions.start);
            pages.recurrence = Some(Recurrence {
                source: source.map(number),
                unfolded: source.map_or(0, |entry| entry.unfolded),
                destination: number(&self.entries[&positions.end]),
                is_guess,
            });
        } else if keeping == Keeping::Everything {
            debug_assert_eq!(self.page_table(0).pages, self.listed.0);
            pages.tables.push(PageTable { keeping, first: 0, pages: self.listed.0.clone() });
        } else {
            pages.tables.push(self.page_table(positions.start));
        }
    }

    /// The pages of a KV cache that a token at `position` sees, and all later ones.
    pub fn page_table(&self, position: usize) -> PageTable {
        let first = self.keeping.needed(position).start;
        let pages = self.entries.range(first..).map(|(_, entry)| entry.page().number());
        PageTable { keeping: self.keeping, first, pages: pages.collect() }
    }

    /// Takes note that after `cached` tokens, `accepted` more of a guess stand. A KV cache needs nothing done, since later
    /// positions are written over. The recurrent state that has the key `written` is yet to take those tokens in.
    pub fn accept_guess(&mut self, written: usize, cached: usize, accepted: usize) {
        if self.keeping == Keeping::Recurrent {
            let entry = self.entries.remove(&written).expect("the guess was prepared");
            self.entries.insert(cached + accepted, Entry { unfolded: entry.unfolded + accepted, ..entry });
        }
    }
}

impl Entry {
    pub fn of(page: Page, unfolded: usize) -> Self {
        Self { in_pool: Some(page), in_ram: None, unfolded, appends_from: None }
    }

    fn page(&self) -> &Page {
        self.in_pool.as_ref().expect("the pages of a step have been loaded")
    }

    fn is_unshared(&self) -> bool {
        self.in_pool.as_ref().is_some_and(|page| !page.is_shared())
    }

    /// Whether its page in the pool is the one at this address.
    pub fn is_at(&self, address: usize) -> bool {
        self.in_pool.as_ref().is_some_and(|page| page.references().0 == address)
    }
}
