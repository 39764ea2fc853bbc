//! What the bookkeeping asks of those who hold the pages' bytes.

use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Poll;

use super::{Account, lock};
use crate::Result;
use crate::platform::Buffer;
use crate::program::Keeping;

/// A page's bytes in the system's RAM. They are written once, and clones share them.
#[derive(Clone)]
pub struct StoredPage(Arc<Stored>);

struct Stored {
    bytes: Mutex<Buffer>,
    /// The account that has been promised its bytes, and gets them back, with their number.
    promise: Option<(Arc<Account>, u64)>,
}

impl StoredPage {
    pub(super) fn promised(account: &Arc<Account>, len: u64) -> Result<Self> {
        let mut stored = Stored { bytes: Mutex::default(), promise: Some((account.clone(), len)) };
        stored.bytes = Buffer::with_large_pages(len)?.into();
        Ok(Self(Arc::new(stored)))
    }

    /// A page on its way to or from the disk. The plan has set room aside for one in each direction.
    pub(super) fn in_transit(len: u64) -> Result<Self> {
        Ok(Self(Arc::new(Stored { bytes: Buffer::with_large_pages(len)?.into(), promise: None })))
    }

    pub fn bytes(&self) -> MutexGuard<'_, Buffer> {
        lock(&self.0.bytes)
    }

    /// Its address, which tells it from other pages, and how many references it has.
    pub(super) fn references(&self) -> (usize, usize) {
        (Arc::as_ptr(&self.0).addr(), Arc::strong_count(&self.0))
    }
}

impl Drop for Stored {
    fn drop(&mut self) {
        self.promise.iter().for_each(|(account, len)| account.release_stored(*len));
    }
}

/// The pools' memory. Copies, stores, loads and batches all take effect in the order in which they are asked for. So a
/// page may be given to another sequence as soon as its last use has been asked for.
pub trait PageMemory {
    /// Makes room for `pages`, and keeps the first `used`. It is to be asked again while it is pending. After an error
    /// every page is whole, but some layers may have the new size.
    fn resize(&mut self, keeping: Keeping, pages: usize, used: usize) -> Poll<Result<()>>;

    fn copy(&mut self, keeping: Keeping, from: u32, to: u32);

    /// Copies a page to the system's RAM.
    fn store(&mut self, keeping: Keeping, page: u32, stored: &StoredPage) -> Result<()>;

    fn load(&mut self, keeping: Keeping, stored: &StoredPage, page: u32) -> Result<()>;

    /// Ready once every store and load has been made. Otherwise they wait for the next batch.
    fn flush(&mut self) -> Poll<Result<()>>;
}
