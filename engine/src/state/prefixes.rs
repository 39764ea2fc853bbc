//! The texts whose pages are kept for later requests.
//!
//! A prefix is a sequence that nobody adds to. Prefixes that begin alike share pages, as forks do. On a model with a
//! window or recurrent state, a prefix is also a checkpoint: it serves its own length, and perhaps no shorter one.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use super::table::{Entry, Table};
use super::text::{Author, Text};
use super::{Reservation, SequenceState, StoredPage};
use crate::plan::Memory;
use crate::platform::Instant;
use crate::program::{Keeping, PAGE};

/// The most prefixes. A request is compared with each.
const MOST: usize = 256;
/// The most that are shorter than a page, each of which takes a whole page to save little time.
const MOST_SHORT: usize = 16;
/// The most checkpoints and abandoned answers that are kept of one conversation's earlier turns, which leave two each. An
/// agent may come back to one from a subtask that began with its whole history.
const MOST_EARLIER: usize = 64;
/// The same where all the turns are known to be one client's.
const MOST_EARLIER_IN_A_CHAT: usize = 6;

pub struct Prefix {
    pub text: Text,
    /// A table for each pool.
    pub tables: Vec<Table>,
    pub used: Instant,
    /// Whether prompts have parted here, so that more than one conversation may come back to it.
    is_parting: bool,
    /// Whether it has been offered to the disk.
    pub is_offered: bool,
}

/// The least recently used is first.
#[derive(Default)]
pub struct Prefixes(pub Vec<Prefix>);

/// What only prefixes hold.
#[derive(Default)]
pub struct Unused {
    /// The addresses of such pages in the pools.
    addresses: HashSet<usize>,
    /// How many are in each pool, and how many of each kind are in RAM.
    pub in_pool: HashMap<Keeping, usize>,
    pub in_ram: HashMap<Keeping, usize>,
}

impl Unused {
    /// Whether dropping prefixes would free any of this `memory`, perhaps once a pool has shrunk.
    pub fn has_any(&self, memory: Memory) -> bool {
        !self.in_pool.is_empty() || memory == Memory::Ram && !self.in_ram.is_empty()
    }
}

impl Prefix {
    fn reaches(&self, len: usize) -> bool {
        self.tables.iter().all(|table| table.reaches(len))
    }

    /// Keeps just its first `len` tokens, or none if it could not go on from there.
    fn truncate(&mut self, len: usize) {
        let len = if self.reaches(len) { len } else { 0 };
        self.text.tokens.truncate(len);
        self.tables.iter_mut().for_each(|table| table.truncate(len));
    }
}

impl Prefixes {
    /// A sequence with as much of `tokens` as `author` may reuse. With it comes the most that it has in common with any
    /// prefix, which is more if there is no checkpoint there.
    pub fn find(&mut self, tokens: &[u32], author: &Author, reservation: &Reservation) -> (SequenceState, usize) {
        let is_long = reservation.pools().is_long(tokens.len());
        let common = Vec::from_iter(self.0.iter().map(|prefix| prefix.text.shared_with(tokens, is_long, author)));
        let usable = common.iter().enumerate().filter(|&(index, &len)| len > 0 && self.0[index].reaches(len));
        let mut state = SequenceState::new(reservation);
        if let Some((index, &len)) = usable.max_by_key(|&(_, len)| len) {
            let tables = self.0[index].tables.iter().map(|table| table.prefix(len)).collect();
            state = SequenceState::of(reservation, tokens[..len].to_vec(), is_long, tables);
            // Of a prefix that is used in part, the rest is no more recent than it was.
            if len == self.0[index].text.tokens.len() {
                let used = Prefix { used: Instant::now(), ..self.0.remove(index) };
                self.0.push(used);
            }
        }
        (state, common.into_iter().max().unwrap_or(0))
    }

    /// Keeps what `state` has cached of a prompt of `prompt_len` tokens and its answer.
    pub fn keep(&mut self, state: &mut SequenceState, author: &Author, prompt_len: usize, is_parting: bool) {
        if state.cached() == 0 {
            return;
        }
        let (tokens, is_long, tables) = state.lend();
        let text = Text::new(tokens, is_long, prompt_len, author.clone());
        let mut new = Prefix { text, tables, used: Instant::now(), is_parting, is_offered: false };
        // A window that reaches back to an earlier prefix now will have moved on by the next turn.
        let serves_shorter = state.pools().keep_everything();
        self.0.retain(|old| {
            let (len, is_same) = (old.text.tokens.len(), old.text.tokens.len() == new.text.tokens.len());
            let is_covered = (serves_shorter || is_same) && new.text.begins_with(&old.text, len);
            if is_covered {
                new.is_parting |= is_same && old.is_parting;
                new.text.ends.extend(old.text.ends.range(..=len));
            }
            !is_covered
        });
        let is_earlier = |old: &Prefix| !old.is_parting && new.text.is_later_turn_of(&old.text);
        self.thin(MOST_EARLIER, is_earlier);
        self.thin(MOST_EARLIER_IN_A_CHAT, |old| is_earlier(old) && old.text.author == new.text.author);
        self.0.push(new);
        self.thin(MOST_SHORT, |old| old.text.tokens.len() < PAGE);
        self.thin(MOST, |_| true);
    }

    /// Of those for which `is_counted` holds, keeps the `most` that were used last.
    fn thin(&mut self, most: usize, is_counted: impl Fn(&Prefix) -> bool) {
        let counted = Vec::from_iter((0..self.0.len()).rev().filter(|&index| is_counted(&self.0[index])));
        counted.into_iter().skip(most).for_each(|index| drop(self.0.remove(index)));
    }

    /// Drops those that have not been used for this long, but not the last. Returns whether there were any.
    pub fn expire(&mut self, age: Duration) -> bool {
        let old = self.0.partition_point(|prefix| prefix.used.elapsed() >= age);
        self.0.drain(..old.min(self.0.len().saturating_sub(1))).count() > 0
    }

    fn forget_empty(&mut self) {
        self.0.retain(|prefix| !prefix.text.tokens.is_empty());
    }

    /// What `asker` would gain from, or with none, any other model. A page that would only go back to another's
    /// reservation does not count, so that a chat which has reserved its context keeps its text.
    pub fn unused(&self, asker: Option<u64>) -> Unused {
        let (mut seen, mut freed, mut unused) = (HashMap::new(), HashMap::new(), Unused::default());
        let mut is_last = |(address, references): (usize, usize)| {
            let seen = seen.entry(address).or_insert(0);
            *seen += 1;
            *seen == references
        };
        for table in self.0.iter().flat_map(|prefix| &prefix.tables) {
            for entry in table.entries.values().rev() {
                if entry.in_ram.as_ref().is_some_and(|page| is_last(page.references())) {
                    *unused.in_ram.entry(table.keeping).or_default() += 1;
                }
                let Some(page) = entry.in_pool.as_ref().filter(|page| is_last(page.references())) else { continue };
                let (claim, beyond) = page.claim();
                let freed = freed.entry((table.keeping, claim)).or_insert(0);
                if asker == Some(claim) || *freed < beyond {
                    *freed += 1;
                    unused.addresses.insert(page.references().0);
                    *unused.in_pool.entry(table.keeping).or_default() += 1;
                }
            }
        }
        unused
    }

    /// Frees up to this many `unused` pages that keep everything: the least recently used, and of a prefix the last first. The `spared`
    /// prefixes that were used last stay. Returns whether any prefix is shorter.
    pub fn evict_pages(&mut self, mut pages: usize, unused: &Unused, spared: usize) -> bool {
        let (old, mut has_evicted) = (self.0.len().saturating_sub(spared), false);
        for prefix in &mut self.0[..old] {
            let Some(table) = prefix.tables.iter().find(|table| table.keeping == Keeping::Everything) else { break };
            let mut kept = table.entries.len();
            for page in table.entries.values().rev().filter_map(|entry| entry.in_pool.as_ref()) {
                if pages == 0 || !unused.addresses.contains(&page.references().0) {
                    break;
                }
                (kept, pages) = (kept - 1, pages - usize::from(!page.is_shared()));
            }
            if kept < table.entries.len() {
                prefix.truncate(kept * PAGE);
                has_evicted = true;
            }
        }
        self.forget_empty();
        has_evicted
    }

    /// Drops the least recently used prefix, unless it is among the `spared` last. Returns whether it has.
    pub fn evict_oldest(&mut self, spared: usize) -> bool {
        (self.0.len() > spared).then(|| self.0.remove(0)).is_some()
    }

    /// The least recently used page of this kind that only prefixes hold in the pool, by its address.
    pub fn oldest_unused(&self, keeping: Keeping) -> Option<usize> {
        let tables = self.0.iter().flat_map(|prefix| &prefix.tables).filter(|table| table.keeping == keeping);
        let pages = tables.flat_map(|table| table.entries.values()).filter_map(|entry| entry.in_pool.as_ref());
        let addresses = Vec::from_iter(pages.map(|page| page.references()));
        let is_unused = |&&(address, references): &&(usize, usize)| {
            addresses.iter().filter(|(other, _)| *other == address).count() == references
        };
        addresses.iter().find(is_unused).map(|&(address, _)| address)
    }

    /// An entry that has the page at this address in the pool, if any prefix does.
    pub fn entry_at(&self, keeping: Keeping, address: usize) -> Option<&Entry> {
        let tables = self.0.iter().flat_map(|prefix| &prefix.tables).filter(|table| table.keeping == keeping);
        tables.flat_map(|table| table.entries.values()).find(|entry| entry.is_at(address))
    }

    /// Lets go of the page at this address. Prefixes that had it keep its `copy`, or with none lose what needs it.
    pub fn release(&mut self, keeping: Keeping, address: usize, copy: Option<&StoredPage>) {
        for prefix in &mut self.0 {
            let table = prefix.tables.iter_mut().find(|table| table.keeping == keeping).expect("each pool has a table");
            let Some((&key, entry)) = table.entries.iter_mut().find(|(_, entry)| entry.is_at(address)) else {
                continue;
            };
            (entry.in_pool, entry.in_ram) = (None, copy.cloned().or(entry.in_ram.take()));
            table.forget_lost_pages();
            prefix.truncate(if keeping == Keeping::Everything { key * PAGE } else { prefix.text.tokens.len() });
        }
        self.forget_empty();
    }
}
