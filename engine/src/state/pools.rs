//! A model's pools of pages, the prefixes that are kept in them, and its account of their memory.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};

use super::ledger::Others;
use super::pool::Pool;
use super::prefixes::Prefixes;
use super::resize::Resizes;
use super::{Account, Disk, Prefills, lock};
use crate::plan::{Amounts, Costs, Memory, longest};
use crate::platform::Instant;
use crate::program::{Capacity, Keeping};

/// What a model's sequences may hold.
pub struct Rules {
    pub capacity: Capacity,
    /// Whether each reservation is promised the reserved context. Otherwise pages are taken as they are needed.
    pub reserves: bool,
    /// The most checkpoints that a session keeps.
    pub checkpoints: usize,
    /// The most tokens that a text can have before RoPE takes its long factors, if it has any.
    pub longest_short_text: Option<usize>,
}

pub struct Pools {
    pub(super) each: Vec<Arc<Pool>>,
    pub capacity: Capacity,
    reserves: bool,
    pub(super) checkpoints: usize,
    longest_short_text: Option<usize>,
    /// The costs on each GPU, and then on the CPU.
    costs: Vec<Costs>,
    prefixes: Mutex<Prefixes>,
    pub prefills: Prefills,
    pub disk: Option<Disk>,
    pub(super) resizes: Mutex<Resizes>,
    pub account: Arc<Account>,
}

/// A number of pages for each pool.
pub(super) type Sizes = BTreeMap<Keeping, usize>;

impl Pools {
    /// Pools of the least sizes, as executors have once they are loaded. `account` has been promised those.
    pub fn new(rules: Rules, costs: Vec<Costs>, account: Account, disk: Option<Disk>) -> Self {
        let Rules { capacity, reserves, checkpoints, longest_short_text } = rules;
        let keepings = BTreeSet::from_iter(costs.iter().flat_map(|costs| costs.pages.keys()));
        let pools = Self {
            each: keepings.into_iter().map(|&keeping| Arc::new(Pool::new(keeping, capacity))).collect(),
            capacity,
            reserves,
            checkpoints,
            longest_short_text,
            costs,
            prefixes: Mutex::default(),
            prefills: Prefills::default(),
            disk,
            resizes: Mutex::default(),
            account: Arc::new(account),
        };
        pools.settle();
        pools
    }

    pub(super) fn pool(&self, keeping: Keeping) -> &Arc<Pool> {
        self.each.iter().find(|pool| pool.keeping == keeping).expect("each kind of page has a pool")
    }

    /// Whether a prefix serves every shorter length too, as it does with no window and no recurrent state.
    pub(super) fn keep_everything(&self) -> bool {
        self.each.iter().all(|pool| pool.keeping == Keeping::Everything)
    }

    pub fn prefixes(&self) -> MutexGuard<'_, Prefixes> {
        lock(&self.prefixes)
    }

    /// Whether RoPE takes its long factors for a text of `len` tokens.
    pub fn is_long(&self, len: usize) -> bool {
        self.longest_short_text.is_some_and(|most| len > most)
    }

    /// The pages that a new reservation is promised.
    pub(super) fn standing(&self, pool: &Pool) -> usize {
        if self.reserves { pool.least } else { 0 }
    }

    /// The bytes of one page on all devices.
    pub(super) fn page_bytes(&self, keeping: Keeping) -> u64 {
        self.costs.iter().map(|costs| costs.page_bytes(keeping)).sum()
    }

    pub(super) fn sizes(&self, size: impl Fn(&Pool) -> usize) -> Sizes {
        self.each.iter().map(|pool| (pool.keeping, size(pool).max(pool.least))).collect()
    }

    /// What each device must have promised for pools of these sizes. Once one has grown, that includes the room to resize
    /// it, so that it can always shrink again.
    pub(super) fn promise_for(&self, sizes: &Sizes) -> Vec<u64> {
        let (has_grown, size) = (*sizes != self.sizes(|_| 0), |keeping| sizes[&keeping]);
        self.costs.iter().map(|costs| if has_grown { costs.peak(size) } else { costs.held(size) }).collect()
    }

    /// Tells the ledger what the pools hold now.
    pub(super) fn settle(&self) {
        let (sizes, cpu) = (self.promised_sizes(), self.costs.last().expect("the CPU has costs"));
        let mut visible = Vec::from_iter(self.costs.iter().map(|costs| costs.held(|keeping| sizes[&keeping])));
        // The CPU's pages and scratch take RAM only as they are written.
        let touched = |keeping| self.pool(keeping).counts().touched;
        let has_run = self.each.iter().any(|pool| touched(pool.keeping) > 0);
        visible[self.costs.len() - 1] = if has_run { cpu.held(touched) } else { cpu.weights };
        self.account.settle(&self.promise_for(&sizes), &visible, self.next_resize().is_some());
    }

    /// The bytes that the CPU holds, with the pages of every device that are in RAM.
    pub fn cpu_bytes(&self) -> u64 {
        self.costs.last().map_or(0, |cpu| cpu.held(|keeping| self.pool(keeping).counts().size)) + self.account.stored()
    }

    /// The sizes that the pools would need with no prefixes, if `claim` were to take `more` pages of each.
    fn sizes_without_prefixes(&self, claim: Option<u64>) -> impl Fn(&dyn Fn(&Pool) -> usize) -> Sizes {
        let unused = self.prefixes().unused(claim).in_pool;
        move |more| {
            self.sizes(|pool| {
                let counts = pool.counts();
                let others = counts.needed() - claim.map_or(0, |claim| counts.owed_to(claim));
                others.saturating_sub(unused.get(&pool.keeping).copied().unwrap_or(0)) + more(pool)
            })
        }
    }

    /// Fails unless `claim` could have these further pages of each pool, once its model has no unused prefix.
    /// So what cannot be met costs no prefix. The error is the memory that is short, if the ledger knows.
    pub(super) fn check_room(&self, claim: u64, pages: &[usize], others: Others) -> Result<(), Option<Memory>> {
        if self.each.iter().zip(pages).all(|(pool, &pages)| pool.counts().lacks(claim, pages) == 0) {
            return Ok(());
        }
        let more = Sizes::from_iter(self.each.iter().map(|pool| pool.keeping).zip(pages.iter().copied()));
        let sizes = self.sizes_without_prefixes(Some(claim))(&|pool| more[&pool.keeping]);
        let fits = self.account.room(others).fit(&self.promise_for(&sizes), 0);
        fits.map_err(|lack| Some(lack.memory)).and(self.may_have(&sizes).then_some(()).ok_or(None))
    }

    /// The longest text for whose `sizes` there would be room.
    fn longest_with(&self, others: Others, sizes: impl Fn(usize) -> Sizes) -> usize {
        let (room, context) = (self.account.room(others), self.capacity.context);
        let fits = |len| self.may_have(&sizes(len)) && room.fit(&self.promise_for(&sizes(len)), 0).is_ok();
        if fits(context) { context } else { longest(0..context, fits) }
    }

    /// The longest text that `claim` could begin now.
    pub(super) fn longest_text_for(&self, claim: u64) -> usize {
        let sizes = self.sizes_without_prefixes(Some(claim));
        self.longest_with(Others::GiveBackSpare, |len| sizes(&|pool| pool.keeping.pages_for(len, self.capacity)))
    }

    /// The longest text that there is room for, if no model has any other.
    pub fn longest_text(&self) -> usize {
        self.longest_with(Others::AreIdle, |len| self.sizes(|pool| pool.keeping.pages_for(len, self.capacity)))
    }

    /// As [`Holder::spare`](super::Holder::spare).
    pub fn spare(&self) -> (Amounts, Option<Instant>) {
        let in_ram = self.prefixes().unused(None).in_ram;
        let stored = in_ram.into_iter().map(|(keeping, pages)| pages as u64 * self.page_bytes(keeping)).sum();
        let spare = self.account.surplus(&self.promise_for(&self.sizes_without_prefixes(None)(&|_| 0)), stored);
        let has_free_pages = self.sizes(|pool| pool.counts().needed()) != self.sizes(|pool| pool.counts().size);
        (spare, self.oldest_use().filter(|_| !has_free_pages))
    }

    pub(super) fn oldest_use(&self) -> Option<Instant> {
        self.prefixes().0.first().map(|prefix| prefix.used)
    }

    /// For each pool, how many pages are in use, how many are owed, and its size.
    #[cfg(test)]
    pub fn usage(&self) -> Vec<[usize; 3]> {
        let counts = self.each.iter().map(|pool| pool.counts());
        counts.map(|counts| [counts.used(), counts.needed() - counts.used(), counts.size]).collect()
    }
}
