//! Writes prefixes to the disk, a page at a time and on a thread of its own.
//!
//! No page is held between two calls, so a request that comes meanwhile finds all the memory that it would have.

use std::io;
use std::task::{Poll, ready};
use std::thread::{self, JoinHandle};
use std::time::{Duration, SystemTime};

use super::folder::Folder;
use super::names::{anonymous, encode};
use super::{Disk, MOST_TEXTS};
use crate::Result;
use crate::program::{Keeping, PAGE};
use crate::state::table::Entry;
use crate::state::{PageMemory, Pools, StoredPage, Text, lock};

#[derive(Default)]
pub struct Writer {
    /// It is never waited for, since a disk may hang.
    thread: Option<JoinHandle<io::Result<()>>>,
    /// The page that is on its way to RAM, with its file's name and time.
    fetching: Option<(StoredPage, String, SystemTime)>,
    /// The text that was last worked on, and how many of its files have been tried. If one of those is missing still, the
    /// disk has no room for the rest.
    tried: (String, usize),
}

/// A later page of a text counts as a little older, so that a text loses its end first.
pub fn time_of_page(time_of_text: SystemTime, place: usize) -> SystemTime {
    time_of_text - Duration::from_micros(place as u64 + 1)
}

impl Writer {
    pub fn tidying(folder: &Folder) -> Self {
        let (mut writer, folder) = (Self::default(), folder.clone());
        let _ = writer.start(move || folder.keep_to_size());
        writer
    }

    fn start(&mut self, write: impl FnOnce() -> io::Result<()> + Send + 'static) -> io::Result<()> {
        thread::Builder::new().name("prompt cache".into()).spawn(write).map(|thread| self.thread = Some(thread))
    }

    fn join(&mut self) -> io::Result<()> {
        self.thread.take().map_or(Ok(()), |thread| thread.join().unwrap_or_else(|_| Err(io::Error::other("a panic"))))
    }
}

/// The next file to write.
enum Missing {
    Text(Vec<u8>),
    Page(Keeping, Entry),
}

impl Disk {
    /// Starts to write one more file, unless the last is still being written. Ready with whether there may be more to do,
    /// or with why a file could not be written.
    pub fn save_next(&self, pools: &Pools, memory: &mut impl PageMemory) -> Poll<Result<io::Result<bool>>> {
        let (writer, folder) = (&mut *lock(&self.writer), self.folder.clone());
        if writer.thread.as_ref().is_some_and(|thread| !thread.is_finished()) {
            return Poll::Ready(Ok(Ok(true)));
        }
        if let Err(error) = writer.join() {
            return Poll::Ready(Ok(Err(error)));
        }
        // A checkpoint that is in RAM has its bytes only after this.
        ready!(memory.flush())?;
        if let Some((stored, name, time)) = writer.fetching.take() {
            let started = writer.start(move || folder.write(&name, stored.bytes().as_slice(), time));
            return Poll::Ready(Ok(started.map(|()| true)));
        }
        let Some((missing, name, time)) = self.next_missing(pools, &mut writer.tried) else {
            writer.tried = Default::default();
            return Poll::Ready(Ok(Ok(false)));
        };
        let (keeping, entry) = match missing {
            Missing::Page(keeping, entry) => (keeping, entry),
            Missing::Text(contents) => {
                return Poll::Ready(Ok(writer.start(move || folder.write(&name, &contents, time)).map(|()| true)));
            }
        };
        let stored = StoredPage::in_transit(pools.page_bytes(keeping))?;
        match (entry.in_pool, entry.in_ram) {
            (Some(page), _) => memory.store(keeping, page.number(), &stored)?,
            // It is copied, so that a request which needs it never waits for the disk.
            (None, in_ram) => in_ram.iter().for_each(|own| {
                stored.bytes().as_mut_slice::<u8>().copy_from_slice(own.bytes().as_slice());
            }),
        }
        writer.fetching = Some((stored, name, time));
        Poll::Ready(Ok(Ok(true)))
    }

    /// The first file that the disk lacks of the newest prefix that lacks any, with its name and its time.
    fn next_missing(&self, pools: &Pools, tried: &mut (String, usize)) -> Option<(Missing, String, SystemTime)> {
        let mut prefixes = pools.prefixes();
        for prefix in
            prefixes.0.iter_mut().rev().filter(|prefix| !prefix.is_offered && prefix.text.tokens.len() >= PAGE)
        {
            let text = Text { author: anonymous(&prefix.text.author), ..prefix.text.clone() };
            let (names, time, len) = (self.names(&text), SystemTime::now() - prefix.used.elapsed(), text.tokens.len());
            let pages = prefix.tables.iter().flat_map(|table| {
                table.entries.range(table.keeping.needed(len)).map(|(&key, entry)| (table.keeping, key, entry))
            });
            let pages = pages.enumerate().map(|(place, (keeping, key, entry))| {
                (
                    Missing::Page(keeping, entry.clone()),
                    names.of_page(keeping, key, entry.unfolded),
                    time_of_page(time, place),
                )
            });
            let mut files =
                [(Missing::Text(encode(&text)), names.of_text(), time)].into_iter().chain(pages).enumerate();
            let missing = files.find(|(_, (_, name, time))| !self.folder.touch(name, *time));
            if let Some((place, file)) = missing.filter(|&(place, _)| tried.0 != names.of_text() || place >= tried.1) {
                *tried = (names.of_text(), place + 1);
                return Some(file);
            }
            self.remember(text.clone(), pools);
            prefix.is_offered = true;
        }
        None
    }

    /// Lists `text` in place of those that it serves for.
    fn remember(&self, text: Text, pools: &Pools) {
        let mut texts = lock(&self.texts);
        let is_covered = |old: &mut Text| {
            let serves_for_it = pools.keep_everything() && old.ends.is_subset(&text.ends);
            (serves_for_it || old.tokens.len() == text.tokens.len()) && text.begins_with(old, old.tokens.len())
        };
        for old in texts.extract_if(.., is_covered).filter(|old| old.tokens.len() < text.tokens.len()) {
            let (names, len) = (self.names(&old), old.tokens.len());
            self.folder.delete(&names.of_text());
            (len % PAGE > 0).then(|| self.folder.delete(&names.of_page(Keeping::Everything, len / PAGE, 0)));
        }
        texts.push(text);
        let excess = texts.len().saturating_sub(MOST_TEXTS);
        texts.drain(..excess);
    }
}
