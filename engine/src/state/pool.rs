//! A model's page numbers. Each pool has a lock of its own, so a sequence can be dropped while a step runs.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Poll, ready};

use super::PageMemory;
use crate::Result;
use crate::program::{Capacity, Keeping};

/// A pool for each way in which a model keeps state, and the limits that its sequences have.
pub struct Pools {
    pub(super) each: Vec<Arc<Pool>>,
    pub capacity: Capacity,
    /// The most checkpoints that a sequence keeps.
    pub(super) checkpoints: usize,
    /// The most tokens that a text can have before RoPE takes its long factors, if it has any.
    longest_short_text: Option<usize>,
}

pub struct Pool {
    pub keeping: Keeping,
    /// The most pages that one sequence holds.
    pub share: usize,
    counts: Mutex<Counts>,
}

#[derive(Default)]
struct Counts {
    /// The pages that every executor has room for.
    size: usize,
    /// The pages that reservations may take. It is never more than `size`, so taking one of them cannot fail.
    promised: usize,
    /// No page from here on is in use, and of those before it, only `free` are not.
    end: u32,
    free: BTreeSet<u32>,
    /// Whether a refusal has left some layers larger than `size`.
    is_uneven: bool,
}

impl Pools {
    /// Pools with room for one sequence, as executors have once they are loaded.
    pub fn new(
        keepings: impl IntoIterator<Item = Keeping>,
        capacity: Capacity,
        checkpoints: usize,
        longest_short_text: Option<usize>,
    ) -> Self {
        let pool = |keeping: Keeping| {
            let share = keeping.share(capacity);
            Arc::new(Pool { keeping, share, counts: Mutex::new(Counts { size: share, ..Counts::default() }) })
        };
        Self { each: keepings.into_iter().map(pool).collect(), capacity, checkpoints, longest_short_text }
    }

    /// Whether RoPE takes its long factors for a text of `len` tokens.
    pub(super) fn is_long(&self, len: usize) -> bool {
        self.longest_short_text.is_some_and(|most| len > most)
    }

    /// Lowers the size of each pool that is at least twice what it needs with one sequence more, and calls `shrink` with
    /// what [`PageMemory::resize`] takes. Pages are never renumbered, so a pool keeps all up to its last one in use.
    pub fn trim(&self, mut shrink: impl FnMut(Keeping, usize, usize)) {
        for pool in &self.each {
            let mut counts = pool.counts();
            let used = counts.end as usize;
            let needed = (counts.promised + pool.share).max(used);
            let size = if 2 * needed <= counts.size { needed } else { counts.size };
            if std::mem::take(&mut counts.is_uneven) | (size < std::mem::replace(&mut counts.size, size)) {
                drop(counts);
                shrink(pool.keeping, size, used);
            }
        }
    }

    /// How many pages of each pool are in use, and how many are promised.
    #[cfg(test)]
    pub fn usage(&self) -> Vec<(usize, usize)> {
        let usage = |counts: MutexGuard<'_, Counts>| (counts.end as usize - counts.free.len(), counts.promised);
        self.each.iter().map(|pool| usage(pool.counts())).collect()
    }
}

impl Pool {
    fn counts(&self) -> MutexGuard<'_, Counts> {
        self.counts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Promises `pages` more, and first grows if it must. Only the holder of `memory` promises or takes pages, so while
    /// the lock is released the counts can only fall.
    pub fn promise(&self, pages: usize, memory: &mut impl PageMemory) -> Poll<Result<()>> {
        let Counts { size, promised, end, .. } = *self.counts();
        if promised + pages > size {
            let resized = ready!(memory.resize(self.keeping, promised + pages, end as usize));
            resized.inspect_err(|_| self.counts().is_uneven = true)?;
            self.counts().size = promised + pages;
        }
        self.counts().promised += pages;
        Poll::Ready(Ok(()))
    }

    pub fn withdraw_promise(&self, pages: usize) {
        self.counts().promised -= pages;
    }

    /// Takes a page that has been promised. The lowest goes first, so that growing copies little and the end can go.
    pub fn take(&self) -> u32 {
        let mut counts = self.counts();
        counts.free.pop_first().unwrap_or_else(|| {
            counts.end += 1;
            counts.end - 1
        })
    }

    pub fn give_back(&self, page: u32) {
        let counts = &mut *self.counts();
        counts.free.insert(page);
        while counts.end > 0 && counts.free.remove(&(counts.end - 1)) {
            counts.end -= 1;
        }
    }
}
