//! Reads a prefix from the disk, a page at a time, so that other requests go on in between.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::task::{Poll, ready};
use std::time::SystemTime;

use super::Disk;
use super::names::{Names, anonymous};
use super::save::time_of_page;
use crate::Result;
use crate::program::{Keeping, MAX_GUESS, PAGE};
use crate::state::table::{Entry, Table};
use crate::state::{Author, PageMemory, SequenceState, StoredPage, lock};

/// The pages that a sequence has yet to get.
pub struct Restore(VecDeque<PageFile>);

struct PageFile {
    keeping: Keeping,
    key: usize,
    unfolded: usize,
    name: String,
}

impl Disk {
    /// If the disk has `least` or more of `tokens`, gives `state` as many as it can, and returns the pages that those lack.
    /// With that comes the most that they have in common with any text, as from `Prefixes::find`.
    pub fn find(
        &self,
        tokens: &[u32],
        author: &Author,
        least: usize,
        state: &mut SequenceState,
    ) -> (Option<Restore>, usize) {
        let (texts, author, pools) = (lock(&self.texts), anonymous(author), state.pools().clone());
        let is_long = pools.is_long(tokens.len());
        let mut shared =
            Vec::from_iter(texts.iter().rev().map(|text| (text.shared_with(tokens, is_long, &author), text)));
        shared.sort_by_key(|&(len, _)| Reverse(len));
        let (common, held) = (shared.first().map_or(0, |&(len, _)| len), state.cached() / PAGE);
        for (len, text) in shared.into_iter().take_while(|&(len, _)| len >= least) {
            let names = self.names(text);
            let pages = |len| {
                let keys = move |keeping: Keeping| {
                    keeping.needed(len).skip(if keeping == Keeping::Everything { held } else { 0 })
                };
                let each = pools.each.iter().flat_map(move |pool| keys(pool.keeping).map(|key| (pool.keeping, key)));
                each.map(|(keeping, key)| self.page_file(&names, keeping, key))
            };
            let len = match pages(len).find(|file| !self.folder.has(&file.name)) {
                None => len,
                Some(PageFile { key, .. }) if pools.keep_everything() && key * PAGE >= least => key * PAGE,
                Some(_) => continue,
            };
            let now = SystemTime::now();
            self.folder.touch(&names.of_text(), now);
            let earlier = (0..held).map(|key| names.of_page(Keeping::Everything, key, 0));
            for (place, name) in earlier.chain(pages(len).map(|file| file.name)).enumerate() {
                self.folder.touch(&name, time_of_page(now, place));
            }
            let kept = |table: &Table| match table.keeping {
                Keeping::Everything => table.prefix(held * PAGE),
                keeping => Table::new(keeping),
            };
            let tables = state.tables().iter().map(kept).collect();
            *state = SequenceState::of(state.reservation(), tokens[..len].to_vec(), is_long, tables);
            return (Some(Restore(pages(len).collect())), common);
        }
        (None, common)
    }

    /// The file of a page, which may not be there. Of the forms that recurrent state can have, any will do.
    fn page_file(&self, names: &Names<'_>, keeping: Keeping, key: usize) -> PageFile {
        let file = |unfolded| PageFile { keeping, key, unfolded, name: names.of_page(keeping, key, unfolded) };
        let after_guesses = (1..=MAX_GUESS).filter(|_| keeping == Keeping::Recurrent);
        after_guesses.map(file).find(|file| self.folder.has(&file.name)).unwrap_or_else(|| file(0))
    }
}

impl Restore {
    pub fn is_done(&self) -> bool {
        self.0.is_empty()
    }

    /// Gives `state` its next page. It is false if that one's file is not sound, and `state` is then of no use.
    pub fn advance(&mut self, state: &mut SequenceState, memory: &mut impl PageMemory) -> Poll<Result<bool>> {
        let (reservation, mut page) = (state.reservation().clone(), None);
        let (pools, Some(PageFile { keeping, key, unfolded, name })) = (reservation.pools(), self.0.front()) else {
            return Poll::Ready(Ok(true));
        };
        // The last page must have left RAM before this one takes its place.
        ready!(memory.flush())?;
        ready!(pools.with_room(memory, |_| reservation.take(*keeping, None).map(|taken| page = Some(taken))))?;
        let (page, stored) = (page.expect("it has been taken"), StoredPage::in_transit(pools.page_bytes(*keeping))?);
        if !pools.disk.as_ref().is_some_and(|disk| disk.folder.read(name, stored.bytes().as_mut_slice())) {
            return Poll::Ready(Ok(false));
        }
        memory.load(*keeping, &stored, page.number())?;
        state.insert(*keeping, *key, Entry::of(page, *unfolded));
        self.0.pop_front();
        Poll::Ready(Ok(true))
    }
}
