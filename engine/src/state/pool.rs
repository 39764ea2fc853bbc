//! The numbers of one kind of page, and who has been promised the free ones.
//!
//! Each pool has a lock of its own, so a sequence can be dropped while a step runs. Only the holder of the
//! [`PageMemory`](super::PageMemory) takes pages, so between its calls the counts can only fall.

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use super::lock;
use crate::program::{Capacity, Keeping};

pub struct Pool {
    pub keeping: Keeping,
    /// The most pages that one sequence holds.
    pub share: usize,
    /// The size that it starts with, and never goes below.
    pub least: usize,
    counts: Mutex<Counts>,
}

#[derive(Default)]
pub struct Counts {
    /// The pages that every executor has room for. It is never less than those in use and those that are owed.
    pub size: usize,
    /// The pages that have been written since the last resize.
    pub touched: usize,
    /// How often it has shrunk, which gives some pages other numbers.
    pub compactions: u64,
    /// Where each page in use keeps its number. The last is in use.
    numbers: Vec<Option<Arc<AtomicU32>>>,
    /// The gaps in `numbers`.
    free: BTreeSet<u32>,
    claims: HashMap<u64, Claim>,
    /// The free pages that all claims are owed.
    owed: usize,
}

/// What one [`Reservation`](super::Reservation) may count on.
#[derive(Default, Clone, Copy)]
struct Claim {
    /// The pages that it may always have.
    standing: usize,
    /// How many of those that it has taken are still in use.
    taken: usize,
    /// The further pages that its prompts are about to take.
    upcoming: usize,
}

/// A counted reference to a page, which goes back to its pool with the last of them.
#[derive(Clone)]
pub struct Page(Arc<Taken>);

struct Taken {
    /// It changes when the pool is compacted.
    number: Arc<AtomicU32>,
    pool: Arc<Pool>,
    claim: u64,
}

impl Claim {
    fn owed(self) -> usize {
        self.standing.saturating_sub(self.taken).max(self.upcoming)
    }
}

impl Counts {
    pub fn used(&self) -> usize {
        self.numbers.len() - self.free.len()
    }

    /// No page from here on is in use.
    pub fn end(&self) -> usize {
        self.numbers.len()
    }

    /// The pages that are in use or owed.
    pub fn needed(&self) -> usize {
        self.used() + self.owed
    }

    pub fn owed_to(&self, claim: u64) -> usize {
        self.claims.get(&claim).map_or(0, |claim| claim.owed())
    }

    /// How many pages it is short of giving `claim` this many.
    pub fn lacks(&self, claim: u64, pages: usize) -> usize {
        (self.needed() + pages).saturating_sub(self.size + self.owed_to(claim))
    }

    /// Keeps this many free pages for `claim`, or else returns how many it is short of that.
    pub fn expect(&mut self, claim: u64, pages: usize) -> Result<(), usize> {
        none_lacking(self.lacks(claim, pages))?;
        self.change(claim, |claim| claim.upcoming = pages);
        Ok(())
    }

    fn change(&mut self, claim: u64, change: impl FnOnce(&mut Claim)) {
        if let Some(claim) = self.claims.get_mut(&claim) {
            self.owed -= claim.owed();
            change(claim);
            self.owed += claim.owed();
        }
    }

    fn release(&mut self, number: u32) {
        self.numbers[number as usize] = None;
        self.free.insert(number);
        while self.numbers.pop_if(|last| last.is_none()).is_some() {
            self.free.pop_last();
        }
    }
}

impl Pool {
    pub fn new(keeping: Keeping, capacity: Capacity) -> Self {
        let least = keeping.least_pages(capacity);
        let counts = Mutex::new(Counts { size: least, ..Counts::default() });
        Self { keeping, share: keeping.share(capacity), least, counts }
    }

    pub fn counts(&self) -> MutexGuard<'_, Counts> {
        lock(&self.counts)
    }

    /// Starts a claim that may always have `standing` pages, or else returns how many it is short of that.
    pub fn open(&self, claim: u64, standing: usize) -> Result<(), usize> {
        let mut counts = self.counts();
        none_lacking(counts.lacks(claim, standing))?;
        counts.claims.entry(claim).or_default();
        counts.change(claim, |claim| claim.standing = standing);
        Ok(())
    }

    pub fn close(&self, claim: u64) {
        let counts = &mut *self.counts();
        counts.owed -= counts.claims.remove(&claim).map_or(0, Claim::owed);
    }

    /// Takes a page, whose contents are rubbish: no kernel uses a position that has not been written. The lowest goes
    /// first, so that growing copies little.
    pub fn take(self: &Arc<Self>, claim: u64) -> Option<Page> {
        let mut counts = self.counts();
        none_lacking(counts.lacks(claim, 1)).ok()?;
        counts.change(claim, |claim| (claim.taken, claim.upcoming) = (claim.taken + 1, claim.upcoming.max(1) - 1));
        let place = counts.free.pop_first().unwrap_or_else(|| {
            counts.numbers.push(None);
            counts.end() as u32 - 1
        });
        let number = Arc::new(AtomicU32::new(place));
        counts.numbers[place as usize] = Some(number.clone());
        counts.touched = counts.touched.max(counts.end());
        Some(Page(Arc::new(Taken { number, pool: self.clone(), claim })))
    }

    /// Lowers its size to what is needed, or to `size` if that is more. The pages beyond get lower numbers, and `copy` is
    /// told the old one and the new. Returns the new size, if it has one.
    pub fn shrink(&self, size: usize, mut copy: impl FnMut(u32, u32)) -> Option<usize> {
        let mut counts = self.counts();
        let size = Some(size.max(counts.needed()).max(self.least)).filter(|&size| size < counts.size)?;
        while counts.end() > size {
            let (from, to) = (counts.end() as u32 - 1, counts.free.pop_first().expect("fewer than `size` are in use"));
            counts.numbers[to as usize] = counts.numbers[from as usize].clone();
            counts.numbers[to as usize].iter().for_each(|number| number.store(to, Ordering::Relaxed));
            counts.release(from);
            copy(from, to);
        }
        (counts.size, counts.compactions) = (size, counts.compactions + 1);
        Some(size)
    }
}

fn none_lacking(pages: usize) -> Result<(), usize> {
    if pages == 0 { Ok(()) } else { Err(pages) }
}

impl Page {
    /// Its number, which holds until room is next made in any pool.
    pub fn number(&self) -> u32 {
        self.0.number.load(Ordering::Relaxed)
    }

    /// Whether another table has it too, so that it must be copied before it is written.
    pub fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    /// The claim that it was taken under, and how many of that one's pages could go before they would be owed to it again.
    pub fn claim(&self) -> (u64, usize) {
        let beyond = |claim: &Claim| claim.taken.saturating_sub(claim.standing);
        (self.0.claim, self.0.pool.counts().claims.get(&self.0.claim).map_or(usize::MAX, beyond))
    }

    /// Its address, which tells it from other pages, and how many references it has.
    pub fn references(&self) -> (usize, usize) {
        (Arc::as_ptr(&self.0).addr(), Arc::strong_count(&self.0))
    }
}

impl Drop for Taken {
    fn drop(&mut self) {
        let mut counts = self.pool.counts();
        counts.release(self.number.load(Ordering::Relaxed));
        counts.change(self.claim, |claim| claim.taken -= 1);
    }
}
