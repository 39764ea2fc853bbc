//! A step's rows of the tables that stay in the file. They are kept in one scratch buffer, a table after another.

use std::ops::Range;

use onecopy_loader::gguf::Gguf;

use crate::Result;
use crate::program::Table;

pub struct Tables {
    pub tables: Vec<Table>,
    /// The rows that each table has room for.
    pub batch: usize,
}

impl Tables {
    pub fn scratch_bytes(tables: &[Table], batch: usize) -> u64 {
        (batch as u64).saturating_mul((columns(tables) * size_of::<f32>()) as u64)
    }

    /// Where table `index` has its `[tokens, columns]` in the buffer.
    pub fn place(&self, index: usize, tokens: usize) -> Range<usize> {
        let start = self.batch * columns(&self.tables[..index]);
        start..start + tokens * self.tables[index].matrix.columns
    }

    pub fn look_up(&self, file: &Gguf, tokens: &[u32], buffer: &mut [f32]) -> Result<()> {
        let mut tables = self.tables.iter().enumerate();
        tables.try_for_each(|(index, table)| table.look_up(file, tokens, &mut buffer[self.place(index, tokens.len())]))
    }

    /// Fills `output`, which is `[tokens, columns.len()]`, from what [`Self::look_up`] left in `buffer`.
    pub fn copy_columns(&self, index: usize, columns: Range<usize>, buffer: &[f32], output: &mut [f32]) {
        let rows = &buffer[self.place(index, output.len() / columns.len())];
        let rows = rows.chunks_exact(self.tables[index].matrix.columns);
        for (output, row) in output.chunks_exact_mut(columns.len()).zip(rows) {
            output.copy_from_slice(&row[columns.clone()]);
        }
    }
}

fn columns(tables: &[Table]) -> usize {
    tables.iter().map(|table| table.matrix.columns).sum()
}
