//! One sequence's pages of one kind.
//!
//! Pages that neither the next step nor a checkpoint needs are let go. A checkpoint is just the pages that it needs,
//! left in the table. Those move to the system's RAM when the sequence would otherwise hold more than its share, since a
//! plan may fill a GPU to the brim.

use std::collections::BTreeMap;
use std::ops::Range;
use std::task::{Poll, ready};

use super::reservation::{Page, Reservation};
use super::{PageMemory, StoredPage};
use crate::Result;
use crate::program::{Keeping, PageTable, Pages, Recurrence};

#[derive(Clone)]
pub struct Table {
    /// The pages by their [`Keeping`]'s keys. They are dropped before the reservation that they were taken under.
    entries: BTreeMap<usize, Entry>,
    reservation: Reservation,
}

/// A page that is in the pool, or in the system's RAM, or in both if it has been loaded and not written since.
#[derive(Clone)]
struct Entry {
    in_pool: Option<Page>,
    in_ram: Option<StoredPage>,
    /// For recurrent state, as [`Recurrence::unfolded`].
    unfolded: usize,
}

impl Table {
    pub fn new(reservation: Reservation) -> Self {
        Self { entries: BTreeMap::new(), reservation }
    }

    pub fn keeping(&self) -> Keeping {
        self.reservation.pool().keeping
    }

    /// Whether a sequence that has `len` tokens or more could go on from `len`.
    pub fn reaches(&self, len: usize) -> bool {
        let keeping = self.keeping();
        keeping == Keeping::Everything || keeping.needed(len).all(|key| self.entries.contains_key(&key))
    }

    /// Lets go of all that lies after `len` tokens.
    pub fn truncate(&mut self, len: usize) {
        self.entries.split_off(&self.keeping().needed(len).end);
    }

    /// Gets ready for a step on `positions`: the pages that it reads are in the pool, and those that it writes are this
    /// sequence's alone. A window keeps what lets it go back to a length of `floor`. If this is pending or fails, the
    /// table still serves the lengths that it must.
    pub fn prepare(
        &mut self,
        positions: Range<usize>,
        floor: usize,
        checkpoints: &[usize],
        memory: &mut impl PageMemory,
    ) -> Poll<Result<()>> {
        let keeping = self.keeping();
        let (read, written) = (keeping.needed(positions.start), keeping.written(positions.clone()));
        self.truncate(positions.start);
        if keeping != Keeping::Everything {
            let oldest = keeping.needed(if keeping == Keeping::Recurrent { positions.start } else { floor }).start;
            let is_checkpointed = |key: &usize| checkpoints.iter().any(|&len| keeping.needed(len).contains(key));
            self.entries.retain(|key, _| *key >= oldest || is_checkpointed(key));
            self.make_room(read.start, read.len() + (written.end - written.start.max(read.end)), memory)?;
            for (_, entry) in self.entries.range_mut(read) {
                if let (None, Some(stored)) = (&entry.in_pool, &entry.in_ram) {
                    let page = ready!(self.reservation.take(memory))?;
                    memory.load(keeping, stored, page.number())?;
                    entry.in_pool = Some(page);
                }
            }
        }
        for key in written {
            let page = match self.entries.get(&key).map(Entry::page) {
                Some(own) if !own.is_shared() => own.clone(),
                begun => {
                    let page = ready!(self.reservation.take(memory))?;
                    begun.into_iter().for_each(|shared| memory.copy(keeping, shared.number(), page.number()));
                    page
                }
            };
            self.entries.insert(key, Entry { in_pool: Some(page), in_ram: None, unfolded: 0 });
        }
        Poll::Ready(Ok(()))
    }

    /// Moves the oldest pages before `first` to RAM, until its share has room for `count` pages from there on.
    fn make_room(&mut self, first: usize, count: usize, memory: &mut impl PageMemory) -> Result<()> {
        let (keeping, spare) = (self.keeping(), self.reservation.pool().share - count);
        let in_pool = self.entries.range_mut(..first).filter(|(_, entry)| entry.in_pool.is_some());
        for (_, entry) in in_pool.rev().skip(spare) {
            if entry.in_ram.is_none() {
                entry.in_ram = Some(memory.store(keeping, entry.page().number())?);
            }
            entry.in_pool = None;
        }
        Ok(())
    }

    /// Adds what a batch is told of this table, for the step on `positions` that it is ready for.
    pub fn describe(&self, positions: Range<usize>, is_guess: bool, pages: &mut Pages) {
        let (keeping, number) = (self.keeping(), |entry: &Entry| entry.page().number());
        if keeping == Keeping::Recurrent {
            let source = self.entries.get(&positions.start);
            pages.recurrence = Some(Recurrence {
                source: source.map(number),
                unfolded: source.map_or(0, |entry| entry.unfolded),
                destination: number(&self.entries[&positions.end]),
                is_guess,
            });
        } else {
            let first = keeping.needed(positions.start).start;
            let own = self.entries.range(first..).map(|(_, entry)| number(entry));
            pages.tables.push(PageTable { keeping, first, pages: own.collect() });
        }
    }

    /// Takes note that of a guess on `positions`, the first `accepted` tokens stand. A KV cache needs nothing done,
    /// since later positions are written over. Recurrent state is yet to take those tokens in.
    pub fn accept_guess(&mut self, positions: Range<usize>, accepted: usize) {
        if self.keeping() == Keeping::Recurrent && accepted > 0 {
            let written = self.entries.remove(&positions.end).expect("the guess was prepared");
            self.entries.insert(positions.start + accepted, Entry { unfolded: accepted, ..written });
        }
    }
}

impl Entry {
    fn page(&self) -> &Page {
        self.in_pool.as_ref().expect("the pages of a step have been loaded")
    }
}
