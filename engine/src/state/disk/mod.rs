//! Keeps prefixes on disk, over restarts and unloads.
//!
//! Each page is a file, named by a hash of all that decides its bytes, so texts that begin alike share files. One more file
//! for each text has its tokens. Any file may be missing, and a text then serves as far as its pages do.

mod folder;
mod names;
mod restore;
mod save;

use std::path::PathBuf;
use std::sync::Mutex;

use self::folder::Folder;
pub use self::names::ModelKey;
use self::names::{Names, decode};
pub use self::restore::Restore;
use self::save::Writer;
use super::text::Text;

/// The most texts that a request is compared with.
const MOST_TEXTS: usize = 1024;
/// No text's file is larger, since no context is longer.
const MOST_TEXT_BYTES: u64 = 9 * crate::program::MAX_CONTEXT as u64;

pub struct Disk {
    folder: Folder,
    key: ModelKey,
    /// This model's texts, the oldest first. Their salts are hashed.
    texts: Mutex<Vec<Text>>,
    writer: Mutex<Writer>,
}

impl Disk {
    /// A folder that cannot be used is told of by the first [`Self::save_next`].
    pub fn open(path: PathBuf, most_bytes: u64, key: ModelKey) -> Self {
        let folder = Folder { path, most_bytes };
        let own =
            folder.list().into_iter().rev().filter(|(_, name, size)| key.has_text(name) && *size <= MOST_TEXT_BYTES);
        let read = |(_, name, size): (_, String, u64)| {
            let mut contents = vec![0; Folder::contents_len(size) as usize];
            folder.read(&name, &mut contents).then(|| decode(&contents))?
        };
        let mut texts = Vec::from_iter(own.filter_map(read).take(MOST_TEXTS));
        texts.reverse();
        let writer = Writer::tidying(&folder).into();
        Self { folder, key, texts: texts.into(), writer }
    }

    fn names<'a>(&self, text: &'a Text) -> Names<'a> {
        Names::new(&self.key, text)
    }
}
