use std::ops::Range;

use onecopy_loader::gguf::{Gguf, Tensor};
use onecopy_loader::quant::Format;

use crate::Result;

/// A weight matrix in the file, with its shape checked.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Matrix {
    pub tensor: Tensor,
    pub format: Format,
    pub rows: usize,
    pub columns: usize,
}

impl Matrix {
    /// Of one row in the file.
    pub fn row_bytes(&self) -> usize {
        self.format.bytes_for(self.columns)
    }

    /// Packed units in one row.
    pub fn row_units(&self) -> usize {
        self.columns.div_ceil(self.format.unit_weights())
    }

    /// Replaces the contents of `into` with these rows as the file has them.
    pub fn read_rows(&self, file: &Gguf, rows: Range<usize>, into: &mut Vec<u8>) -> Result<()> {
        into.resize(rows.len() * self.row_bytes(), 0);
        Ok(file.read(&self.tensor, self.offset_of(rows.start), into)?)
    }

    /// Lets the system drop these rows from its file cache.
    pub fn release_rows(&self, file: &Gguf, rows: Range<usize>) {
        file.release(&self.tensor, self.offset_of(rows.start)..self.offset_of(rows.end));
    }

    fn offset_of(&self, row: usize) -> u64 {
        row as u64 * self.row_bytes() as u64
    }
}

/// A gain, a bias or a table of factors in the file. Executors hold it as `f32`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Vector {
    pub tensor: Tensor,
    pub format: Format,
    pub len: usize,
}

impl Vector {
    pub fn read(&self, file: &Gguf) -> Result<Vec<f32>> {
        let mut bytes = vec![0; self.format.bytes_for(self.len)];
        file.read(&self.tensor, 0, &mut bytes)?;
        let mut values = vec![0.0; self.len];
        self.format.decode(&bytes, &mut values);
        Ok(values)
    }
}
