//! Counted pages, and the promise under which a sequence and its forks take them.
//!
//! A new sequence is promised all that it can ever hold. Its forks share that promise, since they share its pages, and
//! enlarge it once they have outgrown it. So forks never take what another sequence was promised.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Poll, ready};

use super::PageMemory;
use super::pool::Pool;
use crate::Result;

/// One sequence's part in a reservation. A clone is a fork's part in the same one.
pub struct Reservation(Arc<Shared>);

struct Shared {
    pool: Arc<Pool>,
    counts: Mutex<Counts>,
}

struct Counts {
    sequences: usize,
    promised: usize,
    used: usize,
}

/// A counted reference to a page, which goes back to its pool with the last of them.
#[derive(Clone)]
pub struct Page(Arc<Taken>);

struct Taken {
    number: u32,
    under: Arc<Shared>,
}

impl Shared {
    fn counts(&self) -> MutexGuard<'_, Counts> {
        self.counts.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Reservation {
    /// A reservation for each of `count` new sequences.
    pub fn several(pool: &Arc<Pool>, count: usize, memory: &mut impl PageMemory) -> Poll<Result<Vec<Self>>> {
        ready!(pool.promise(count * pool.share, memory))?;
        let counts = || Mutex::new(Counts { sequences: 1, promised: pool.share, used: 0 });
        Poll::Ready(Ok((0..count).map(|_| Self(Arc::new(Shared { pool: pool.clone(), counts: counts() }))).collect()))
    }

    pub fn pool(&self) -> &Pool {
        &self.0.pool
    }

    /// Takes a page, whose contents are rubbish. No kernel uses a position that has not been written.
    pub fn take(&self, memory: &mut impl PageMemory) -> Poll<Result<Page>> {
        let (pool, mut counts) = (self.pool(), self.0.counts());
        if counts.used == counts.promised {
            // Growing copies the pool, so it is by half or more. But no sequence needs more than its share.
            let Counts { sequences, promised, .. } = *counts;
            let more = pool.share.max(promised / 2).min((sequences * pool.share).saturating_sub(promised)).max(1);
            drop(counts);
            ready!(pool.promise(more, memory))?;
            counts = self.0.counts();
            counts.promised += more;
        }
        counts.used += 1;
        Poll::Ready(Ok(Page(Arc::new(Taken { number: pool.take(), under: self.0.clone() }))))
    }
}

impl Clone for Reservation {
    fn clone(&self) -> Self {
        self.0.counts().sequences += 1;
        Self(self.0.clone())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let (pool, mut counts) = (self.pool(), self.0.counts());
        counts.sequences -= 1;
        let kept = counts.promised.min(counts.sequences * pool.share).max(counts.used);
        pool.withdraw_promise(std::mem::replace(&mut counts.promised, kept) - kept);
    }
}

impl Page {
    pub fn number(&self) -> u32 {
        self.0.number
    }

    /// Whether another sequence has it too, so that it must be copied before it is written.
    pub fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

impl Drop for Taken {
    fn drop(&mut self) {
        let mut counts = self.under.counts();
        counts.used -= 1;
        self.under.pool.give_back(self.number);
    }
}
