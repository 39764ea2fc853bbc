//! A batch's rows of the tables that stay in the file. They are kept in one vector, a table after another.

use std::ops::Range;

use onecopy_loader::gguf::Gguf;

use crate::Result;
use crate::program::Table;

pub struct Tables(pub Vec<Table>);

impl Tables {
    /// The numbers in the rows of this many tokens.
    pub fn len(&self, tokens: usize) -> usize {
        tokens * columns(&self.0)
    }

    /// Where table `index` has its `[tokens, columns]` among them.
    pub fn place(&self, index: usize, tokens: usize) -> Range<usize> {
        tokens * columns(&self.0[..index])..tokens * columns(&self.0[..=index])
    }

    /// Each table's `[tokens, columns]` of what [`Self::look_up`] left in `buffer`.
    pub fn split<'a>(&self, buffer: &'a [f32], tokens: usize) -> Vec<&'a [f32]> {
        (0..self.0.len()).map(|index| &buffer[self.place(index, tokens)]).collect()
    }

    pub fn look_up(&self, file: &Gguf, tokens: &[u32], buffer: &mut [f32]) -> Result<()> {
        let mut tables = self.0.iter().enumerate();
        tables.try_for_each(|(index, table)| table.look_up(file, tokens, &mut buffer[self.place(index, tokens.len())]))
    }

    /// Fills `output`, which is `[tokens, columns.len()]`, from what [`Self::look_up`] left in `buffer`.
    pub fn copy_columns(&self, index: usize, columns: Range<usize>, buffer: &[f32], output: &mut [f32]) {
        let rows = &buffer[self.place(index, output.len() / columns.len())];
        let rows = rows.chunks_exact(self.0[index].matrix.columns);
        for (output, row) in output.chunks_exact_mut(columns.len()).zip(rows) {
            output.copy_from_slice(&row[columns.clone()]);
        }
    }
}

fn columns(tables: &[Table]) -> usize {
    tables.iter().map(|table| table.matrix.columns).sum()
}
