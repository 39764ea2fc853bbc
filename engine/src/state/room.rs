//! Finds pages when a pool has none free, and gives memory back.
//!
//! | In turn | Costs |
//! |---|---|
//! | A checkpoint that only prefixes hold moves to the system's RAM | A copy |
//! | The pool grows, within half of the free memory | A copy |
//! | Old prefixes go | Perhaps a prefill |
//! | The pool grows into all the free memory, which other pools and models add their free pages to | A copy |
//! | Any prefix of any model goes, the least recently used first | Probably a prefill |

use std::task::{Poll, ready};

use super::ledger::Appetite;
use super::pool::Page;
use super::{PageMemory, Pools, StoredPage};
use crate::plan::Memory;
use crate::program::Keeping;
use crate::{Error, Result};

/// The prefixes that were used last, which go only when memory has run out.
const RECENT_PREFIXES: usize = 32;
/// The pages of KV cache that a small pool grows by. By half, it would be copied for almost every page.
const USUAL_GROWTH: usize = 4;
/// The least part of its unused pages that a model gives back, since each time it copies the rest.
const LEAST_GIVEN_BACK: f64 = 0.25;

/// Why pages could not be had just now.
pub enum Obstacle {
    Short(Shortage),
    Failed(Error),
}

/// What a pool lacks, and for whom.
#[derive(Clone, Copy)]
pub struct Shortage {
    pub(super) keeping: Keeping,
    pub(super) claim: u64,
    pub(super) pages: usize,
    /// If the page is to be a copy of a shared one, that one's address.
    pub(super) shared: Option<usize>,
}

impl From<Error> for Obstacle {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// What came of asking the ledger.
enum Answer {
    /// The wish at this index is promised.
    Granted(usize),
    /// Something has been given up, so the question is to be put again.
    Changed,
    Refused(Option<Memory>),
}

/// Whether `error` says only that memory is short, so that all is as it was.
pub fn is_shortage(error: &Error) -> bool {
    matches!(error, Error::DoesNotFit(_) | Error::OutOfMemory { .. })
}

impl Pools {
    /// Repeats `work`, making room for it in between, until it meets no obstacle. Making room may renumber pages.
    pub fn with_room<M: PageMemory>(
        &self,
        memory: &mut M,
        mut work: impl FnMut(&mut M) -> Result<(), Obstacle>,
    ) -> Poll<Result<()>> {
        let touched = || self.each.iter().map(|pool| pool.counts().touched).sum::<usize>();
        loop {
            let (before, outcome) = (touched(), work(memory));
            if touched() > before {
                self.settle();
            }
            match outcome {
                Ok(()) => return Poll::Ready(Ok(())),
                Err(Obstacle::Failed(error)) => return Poll::Ready(Err(error)),
                Err(_) if self.next_resize().is_some() => ready!(self.finish_resizes(memory))?,
                Err(Obstacle::Short(shortage)) => self.relieve(shortage, memory)?,
            }
        }
    }

    /// Takes one step towards ending a shortage, or fails if there is none left to take.
    fn relieve(&self, shortage: Shortage, memory: &mut impl PageMemory) -> Result<()> {
        let Shortage { keeping, claim, pages, shared } = shortage;
        let unused = (keeping != Keeping::Everything).then(|| self.prefixes().oldest_unused(keeping));
        if let Some(Some(address)) = unused {
            return self.move_out(keeping, address, memory);
        }
        // Growing copies the pool, so it is by half, or else by a quarter and so on, as there is the room.
        let size = self.pool(keeping).counts().size;
        let most = if keeping == Keeping::Recurrent { size / 2 } else { USUAL_GROWTH.max(size / 2) };
        let steps = std::iter::successors(Some(most), |&more| (more > pages).then_some(more / 2));
        let grown =
            |more: usize| self.promised_sizes().into_iter().chain([(keeping, size + pages.max(more))]).collect();
        let sizes = Vec::from_iter(steps.map(grown).filter(|sizes| self.may_have(sizes)));
        let wishes = Vec::from_iter(sizes.iter().map(|sizes| self.promise_for(sizes)));
        let evict = |short: Option<Memory>, spared| {
            let mut prefixes = self.prefixes();
            let unused = prefixes.unused(Some(claim));
            keeping == Keeping::Everything && prefixes.evict_pages(pages, &unused, spared)
                || short.is_some_and(|short| unused.has_any(short)) && prefixes.evict_oldest(spared)
        };
        match self.ask(&wishes, 0, evict, || self.shrink(memory, |pool| (pool.keeping != keeping).then_some(0))) {
            Answer::Granted(index) => self.begin_resize(keeping, size, sizes[index][&keeping], Some(shortage)),
            Answer::Changed => {}
            // A sequence that has a page to itself needs no copy of it.
            Answer::Refused(short) => match shared.filter(|&page| self.prefixes().entry_at(keeping, page).is_some()) {
                Some(address) => self.move_out(keeping, address, memory)?,
                None => return Err(Self::refusal(short)),
            },
        }
        Ok(())
    }

    /// Asks for the first of `wishes` that there is room for, with `stored` more in RAM, or else gives something up.
    /// `evict` is told which memory is short, and how many of the last prefixes to spare.
    fn ask(
        &self,
        wishes: &[Vec<u64>],
        stored: u64,
        evict: impl Fn(Option<Memory>, usize) -> bool,
        shrink: impl FnOnce() -> bool,
    ) -> Answer {
        if wishes.is_empty() {
            return if evict(None, 0) { Answer::Changed } else { Answer::Refused(None) };
        }
        let granted = match self.account.ask(wishes, stored, Appetite::Thrifty) {
            Err(short) if evict(Some(short.memory), RECENT_PREFIXES) => return Answer::Changed,
            thrifty => thrifty.or_else(|_| self.account.ask(wishes, stored, Appetite::Whole)),
        };
        let short = match granted {
            Ok(index) => return Answer::Granted(index),
            Err(short) => short,
        };
        let reclaim = |before| self.account.reclaim(short, before);
        let has_changed = shrink() || reclaim(self.oldest_use()) || evict(Some(short.memory), 0) || reclaim(None);
        if has_changed { Answer::Changed } else { Answer::Refused(Some(short.memory)) }
    }

    pub(super) fn refusal(short: Option<Memory>) -> Error {
        let (place, remedy) = match short {
            Some(Memory::Budget(_)) => ("the budget has", "raise it, or "),
            Some(Memory::Ram) => ("the system's RAM has", "close other programs, or "),
            Some(Memory::Gpu(_) | Memory::Dedicated(_)) => ("the GPU's memory has", "close other programs, or "),
            None => ("there is", ""),
        };
        Error::DoesNotFit(format!("{place} no room for more KV cache; {remedy}use fewer sessions or shorter ones"))
    }

    /// Has the prefixes let go of a page. They keep a copy in RAM if it is part of a checkpoint, and there is the room.
    fn move_out(&self, keeping: Keeping, address: usize, memory: &mut impl PageMemory) -> Result<()> {
        let entry = self.prefixes().entry_at(keeping, address).cloned().filter(|_| keeping != Keeping::Everything);
        let copy = match entry.map(|entry| (entry.in_pool, entry.in_ram)) {
            Some((Some(page), None)) => self.store(keeping, &page, memory)?,
            places => places.and_then(|(_, in_ram)| in_ram),
        };
        self.prefixes().release(keeping, address, copy.as_ref());
        Ok(())
    }

    /// Room in the system's RAM for one page, if there is any.
    fn room_in_ram(&self, keeping: Keeping) -> Option<StoredPage> {
        let (wish, bytes) = ([self.promise_for(&self.promised_sizes())], self.page_bytes(keeping));
        let evict = |_, spared| {
            let mut prefixes = self.prefixes();
            !prefixes.unused(None).in_ram.is_empty() && prefixes.evict_oldest(spared)
        };
        loop {
            match self.ask(&wish, bytes, evict, || false) {
                Answer::Granted(_) => return StoredPage::promised(&self.account, bytes).ok(),
                Answer::Changed => {}
                Answer::Refused(_) => return None,
            }
        }
    }

    /// Copies a page to the system's RAM, if there is the room.
    pub(super) fn store(
        &self,
        keeping: Keeping,
        page: &Page,
        memory: &mut impl PageMemory,
    ) -> Result<Option<StoredPage>> {
        let Some(stored) = self.room_in_ram(keeping) else { return Ok(None) };
        match memory.store(keeping, page.number(), &stored) {
            Err(error) if is_shortage(&error) => Ok(None),
            outcome => outcome.map(|()| Some(stored)),
        }
    }

    /// Begins to give back the free pages, or with none, this `part` of those that only prefixes hold. Returns whether
    /// anything goes.
    pub fn give_back(&self, part: f64, memory: &mut impl PageMemory) -> bool {
        let evict = || {
            let mut prefixes = self.prefixes();
            let unused = prefixes.unused(None);
            let pages = unused.in_pool.get(&Keeping::Everything).map_or(0, |&pages| pages);
            let pages = (pages as f64 * part.max(LEAST_GIVEN_BACK)).ceil() as usize;
            prefixes.evict_pages(pages, &unused, 0) || unused.has_any(Memory::Ram) && prefixes.evict_oldest(0)
        };
        self.tighten(memory) || evict() | self.tighten(memory)
    }
}
