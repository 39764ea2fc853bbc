//! Changes the sizes of pools. A resize takes a layer at a time, so it may be left and taken up again.

use std::collections::BTreeMap;
use std::task::{Poll, ready};
use std::time::Duration;

use super::pool::Pool;
use super::pools::Sizes;
use super::room::Shortage;
use super::{PageMemory, Pools, is_shortage, lock};
use crate::Result;
use crate::platform::Instant;
use crate::program::Keeping;

/// How long a size that a device has refused is not tried again. A try copies much of the pool, twice.
const REFUSAL_LASTS: Duration = Duration::from_secs(10);

/// Where one pool is with its resizing.
#[derive(Default)]
pub struct Resize {
    /// The size that its layers are being given.
    target: Option<usize>,
    /// What it is growing for. The new pages are kept for that, or in frames another pool could have them shrunk away.
    cause: Option<Shortage>,
    /// The most pages that any layer may have, if they are not all alike.
    largest: usize,
    /// The last size that a device refused, and when.
    refused: Option<(usize, Instant)>,
}

pub type Resizes = BTreeMap<Keeping, Resize>;

impl Pools {
    /// The sizes that the ledger must cover.
    pub(super) fn promised_sizes(&self) -> Sizes {
        let resizes = lock(&self.resizes);
        self.sizes(|pool| pool.counts().size.max(resizes.get(&pool.keeping).map_or(0, |resize| resize.largest)))
    }

    /// Whether no device has lately refused any of these sizes.
    pub(super) fn may_have(&self, sizes: &Sizes) -> bool {
        let is_refused = |(keeping, resize): (&Keeping, &Resize)| {
            resize.refused.is_some_and(|(size, time)| sizes[keeping] >= size && time.elapsed() < REFUSAL_LASTS)
        };
        !lock(&self.resizes).iter().any(is_refused)
    }

    pub(super) fn begin_resize(&self, keeping: Keeping, from: usize, to: usize, cause: Option<Shortage>) {
        let mut resizes = lock(&self.resizes);
        let resize = resizes.entry(keeping).or_default();
        (resize.target, resize.cause, resize.largest) = (Some(to), cause, resize.largest.max(from).max(to));
        drop(resizes);
        self.settle();
    }

    pub(super) fn next_resize(&self) -> Option<(Keeping, usize)> {
        lock(&self.resizes).iter().find_map(|(&keeping, resize)| Some((keeping, resize.target?)))
    }

    /// Gives every layer the size that its pool is to have. If a device refuses a larger one, the pool goes back to the
    /// old. If it refuses a smaller one, the rest stays unused.
    pub fn finish_resizes(&self, memory: &mut impl PageMemory) -> Poll<Result<()>> {
        while let Some((keeping, target)) = self.next_resize() {
            let used = self.pool(keeping).counts().end();
            let outcome = ready!(memory.resize(keeping, target, used));
            let (mut resizes, mut counts) = (lock(&self.resizes), self.pool(keeping).counts());
            let resize = resizes.entry(keeping).or_default();
            match outcome {
                Ok(()) => (resize.target, resize.largest, counts.size, counts.touched) = (None, 0, target, used),
                Err(error) if !is_shortage(&error) => return Poll::Ready(Err(error)),
                Err(_) if target <= counts.size => resize.target = None,
                Err(_) => (resize.target, resize.refused) = (Some(counts.size), Some((target, Instant::now()))),
            }
            if let Some(Shortage { claim, pages, .. }) = resize.cause.take() {
                let all = counts.owed_to(claim) + pages;
                let _ = counts.expect(claim, all);
            }
            drop((resizes, counts));
            self.settle();
        }
        Poll::Ready(Ok(()))
    }

    /// Begins to shrink each pool for which `size` gives one, to that or to what it needs. Returns whether any does. No
    /// resize may be under way.
    pub(super) fn shrink(&self, memory: &mut impl PageMemory, size: impl Fn(&Pool) -> Option<usize>) -> bool {
        let shrinks = self.each.iter().filter_map(|pool| {
            let old = pool.counts().size;
            let new = pool.shrink(size(pool)?, |from, to| memory.copy(pool.keeping, from, to))?;
            self.begin_resize(pool.keeping, old, new, None);
            Some(())
        });
        shrinks.count() > 0
    }

    /// Begins to shrink each pool that is at least twice what it needs with one more reservation.
    pub fn trim(&self, memory: &mut impl PageMemory) {
        self.shrink(memory, |pool| {
            let counts = pool.counts();
            Some(counts.needed() + self.standing(pool)).filter(|needed| 2 * needed <= counts.size)
        });
    }

    /// Begins to give back every free page. Returns whether there is any.
    pub fn tighten(&self, memory: &mut impl PageMemory) -> bool {
        self.shrink(memory, |_| Some(0))
    }
}
