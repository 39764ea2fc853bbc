//! The promise under which some sequences take pages: a session and its forks, or a scheduler's requests.
//!
//! They may take more than they were promised, but never what others were.

use std::sync::Arc;
use std::task::{Poll, ready};

use super::ledger::Others;
use super::pool::Page;
use super::room::Shortage;
use super::{Obstacle, PageMemory, Place, Pools, SequenceState};
use crate::Result;
use crate::platform::{Instant, unique_number};
use crate::program::Keeping;

/// Clones share it.
#[derive(Clone)]
pub struct Reservation(Arc<Claimant>);

struct Claimant {
    pools: Arc<Pools>,
    /// Names its claim in each pool.
    claim: u64,
}

impl Reservation {
    /// Waits for the pools to have room for one whole context, if the model reserves that.
    pub fn new(pools: &Arc<Pools>, memory: &mut impl PageMemory) -> Poll<Result<Self>> {
        let claim = unique_number();
        let reservation = Self(Arc::new(Claimant { pools: pools.clone(), claim }));
        let standing = Vec::from_iter(pools.each.iter().map(|pool| pools.standing(pool)));
        pools.check_room(claim, &standing, Others::GiveBackSpare).map_err(Pools::refusal)?;
        ready!(pools.with_room(memory, |_| {
            pools.each.iter().zip(&standing).try_for_each(|(pool, &pages)| {
                pool.open(claim, pages).map_err(|pages| reservation.short(pool.keeping, pages, None))
            })
        }))?;
        Poll::Ready(Ok(reservation))
    }

    pub fn pools(&self) -> &Arc<Pools> {
        &self.0.pools
    }

    /// Takes a page, which is to be a copy of `shared` if there is one.
    pub(super) fn take(&self, keeping: Keeping, shared: Option<&Page>) -> Result<Page, Obstacle> {
        self.pools().pool(keeping).take(self.0.claim).ok_or_else(|| self.short(keeping, 1, shared))
    }

    fn short(&self, keeping: Keeping, pages: usize, shared: Option<&Page>) -> Obstacle {
        Obstacle::Short(Shortage {
            keeping,
            claim: self.0.claim,
            pages,
            shared: shared.map(|page| page.references().0),
        })
    }

    /// The pages of each pool that these sequences have yet to take, each to reach the length that comes with it.
    fn lacking(&self, sequences: &[(&SequenceState, usize)]) -> Vec<usize> {
        let in_pool = |index| sequences.iter().map(|(state, len)| state.lacks(index, *len)).sum();
        (0..self.pools().each.len()).map(in_pool).collect()
    }

    /// Makes room for these of its sequences to reach the lengths that come with them, and keeps it for them, with
    /// `spare` more pages in each pool.
    pub fn expect(
        &self,
        sequences: &[(&SequenceState, usize)],
        spare: usize,
        memory: &mut impl PageMemory,
    ) -> Poll<Result<()>> {
        let Claimant { pools, claim } = &*self.0;
        let lacking = Vec::from_iter(self.lacking(sequences).into_iter().map(|pages| pages + spare));
        pools.check_room(*claim, &lacking, Others::GiveBackSpare).map_err(Pools::refusal)?;
        pools.with_room(memory, |_| {
            pools.each.iter().zip(&lacking).try_for_each(|(pool, &pages)| {
                pool.counts().expect(*claim, pages).map_err(|pages| self.short(pool.keeping, pages, None))
            })
        })
    }

    /// Has later requests of any scheduler wait, for one that `arrived` then and that [`Self::expect`] has no room for.
    pub fn join_line(&self, sequences: &[(&SequenceState, usize)], arrived: Instant, now: Instant) -> Arc<Place> {
        let short = self.pools().check_room(self.0.claim, &self.lacking(sequences), Others::KeepAll).err().flatten();
        self.pools().account.join_line(arrived, short, now)
    }

    /// Keeps no more room than these of its sequences need.
    pub fn expect_only(&self, sequences: &[(&SequenceState, usize)]) {
        for (pool, pages) in self.pools().each.iter().zip(self.lacking(sequences)) {
            // More than was kept may not be there, and is then found when it is needed.
            let _ = pool.counts().expect(self.0.claim, pages);
        }
    }

    /// The longest text that one of its sequences could have now, if it had no other.
    pub fn longest_text(&self) -> usize {
        self.pools().longest_text_for(self.0.claim)
    }
}

impl Drop for Claimant {
    fn drop(&mut self) {
        self.pools.each.iter().for_each(|pool| pool.close(self.claim));
    }
}
