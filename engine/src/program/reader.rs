//! What every executor is given while it loads.

use std::ops::Range;
use std::sync::Arc;

use onecopy_loader::gguf::Gguf;

use crate::program::Matrix;
use crate::{Error, Result};

/// Reads weights for the executors, from any number of threads.
pub struct WeightReader<'a> {
    pub file: &'a Arc<Gguf>,
    /// Whether to drop what was read from the system's file cache, because it would not fit beside the model.
    pub release: bool,
    /// This is called with the number of bytes in each read. Returning false cancels the load.
    pub progress: &'a (dyn Fn(u64) -> bool + Sync),
}

impl WeightReader<'_> {
    /// Replaces the contents of `into` with these rows as the file has them. Each row is to be read once.
    pub fn read_rows(&self, matrix: &Matrix, rows: Range<usize>, into: &mut Vec<u8>) -> Result<()> {
        matrix.read_rows(self.file, rows.clone(), into)?;
        if self.release {
            matrix.release_rows(self.file, rows);
        }
        if (self.progress)(into.len() as u64) { Ok(()) } else { Err(Error::Cancelled) }
    }
}
