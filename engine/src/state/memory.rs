//! What the bookkeeping asks of those who hold the pages' bytes.

use std::sync::{Arc, Mutex};
use std::task::Poll;

use crate::Result;
use crate::platform::Buffer;
use crate::program::Keeping;

/// A page's bytes in the system's RAM. They are written once, and forks share them.
pub type StoredPage = Arc<Mutex<Buffer>>;

/// The pools' memory. Copies, stores, loads and batches all take effect in the order in which they are asked for. So a
/// page may be given to another sequence as soon as its last use has been asked for.
pub trait PageMemory {
    /// Makes room for `pages`, and keeps the first `used`. It is to be asked again while it is pending. After an error
    /// every page is whole, but some layers may have the new size.
    fn resize(&mut self, keeping: Keeping, pages: usize, used: usize) -> Poll<Result<()>>;

    fn copy(&mut self, keeping: Keeping, from: u32, to: u32);

    /// Copies a page to the system's RAM.
    fn store(&mut self, keeping: Keeping, page: u32) -> Result<StoredPage>;

    fn load(&mut self, keeping: Keeping, stored: &StoredPage, page: u32) -> Result<()>;
}
