use std::ops::Range;
use std::sync::Arc;

use onecopy_loader::gguf::{Gguf, Tensor};
use onecopy_loader::quant::Format;

use super::{Rearranged, Spread};
use crate::Result;

/// Some of a tensor's rows: `run` from `first` on, and again every `stride`. Files fuse matrices in all these ways.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Selection {
    pub first: usize,
    pub run: usize,
    pub stride: usize,
}

impl Selection {
    pub fn all(rows: usize) -> Self {
        Self { first: 0, run: rows, stride: rows }
    }

    /// How many rows it selects of a tensor's `rows`.
    fn count(self, rows: usize) -> usize {
        assert!(self.first + self.run <= self.stride && rows.is_multiple_of(self.stride));
        rows / self.stride * self.run
    }

    /// The tensor's row that follows the last of the first `rows` selected ones.
    pub fn end(self, rows: usize) -> usize {
        self.runs(rows - 1..rows).last().map_or(0, |run| run.end)
    }

    /// Where these of its rows are in the tensor.
    fn runs(self, rows: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        (rows.start / self.run..rows.end.div_ceil(self.run)).map(move |index| {
            let (before, at) = (index * self.run, self.first + index * self.stride);
            at + rows.start.saturating_sub(before)..at + self.run.min(rows.end - before)
        })
    }
}

/// A weight matrix in the file, with its shape checked.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Matrix {
    pub tensor: Tensor,
    /// The tensors whose rows follow its own, such as one for each expert of a stack. All have one shape.
    pub further: Arc<[Tensor]>,
    pub format: Format,
    pub selection: Selection,
    pub rows: usize,
    pub columns: usize,
    /// If it has this, the other fields describe it as it is held, and not as the file has it.
    pub rearranged: Option<Arc<Rearranged>>,
}

impl Matrix {
    /// The bytes of one row in the file.
    pub fn row_bytes(&self) -> usize {
        self.format.bytes_for(self.columns)
    }

    /// The bytes of the matrix in the file.
    pub fn bytes(&self) -> u64 {
        self.offset_of(self.rows)
    }

    /// The number of packed units in one row.
    pub fn row_units(&self) -> usize {
        self.columns.div_ceil(self.format.unit_weights())
    }

    /// Replaces the contents of `into` with these rows as the file has them.
    pub fn read_rows(&self, file: &Gguf, rows: Range<usize>, into: &mut Vec<u8>) -> Result<()> {
        if let Some(rearranged) = &self.rearranged {
            return rearranged.read_rows(self, file, rows).map(|bytes| *into = bytes);
        }
        into.resize(rows.len() * self.row_bytes(), 0);
        let mut rest = &mut into[..];
        self.parts(rows).try_for_each(|(tensor, bytes)| {
            let part = rest.split_off_mut(..(bytes.end - bytes.start) as usize).expect("the parts add up to the rows");
            Ok(file.read(tensor, bytes.start, part)?)
        })
    }

    /// The bytes of its file from the first of these rows to the last.
    pub fn bytes_in_file(&self, rows: Range<usize>) -> Range<u64> {
        if let Some(Rearranged { stored, .. }) = self.rearranged.as_deref() {
            return stored.bytes_in_file(0..stored.rows);
        }
        let parts = self.parts(rows).map(|(tensor, bytes)| tensor.offset + bytes.start..tensor.offset + bytes.end);
        parts.reduce(spanning).unwrap_or_default()
    }

    /// Where these rows are, in their order: each part's tensor, and its bytes there.
    fn parts(&self, rows: Range<usize>) -> impl Iterator<Item = (&Tensor, Range<u64>)> {
        self.selection.runs(rows).flat_map(move |run| {
            let (start, end, each) = (self.offset_of(run.start), self.offset_of(run.end), self.tensor.bytes);
            (start / each..end.div_ceil(each)).map(move |index| {
                let tensor = (index as usize).checked_sub(1).map_or(&self.tensor, |index| &self.further[index]);
                (tensor, start.saturating_sub(index * each)..each.min(end - index * each))
            })
        })
    }

    /// The matrix whose rows are these `runs` of `len` rows each, in this order. It must be all of one tensor.
    pub fn with_runs(&self, len: usize, runs: impl Iterator<Item = usize>) -> Self {
        assert!(self.selection == Selection::all(self.rows) && self.further.is_empty() && self.rearranged.is_none());
        let mut parts = runs.map(|run| {
            assert!((run + 1) * len <= self.rows);
            let mut part = self.tensor.clone();
            (part.offset, part.bytes) = (part.offset + self.offset_of(run * len), self.offset_of(len));
            part
        });
        let (tensor, further): (_, Arc<[_]>) = (parts.next().expect("there is a run"), parts.collect());
        let rows = (1 + further.len()) * len;
        Self { tensor, further, selection: Selection::all(rows), rows, ..self.clone() }
    }

    /// Lets the system drop these rows from its file cache.
    pub fn release_rows(&self, file: &Gguf, rows: Range<usize>) {
        let all = self.selection.runs(rows).reduce(|first, last| first.start..last.end);
        if let Some(all) = all.filter(|_| self.further.is_empty() && self.rearranged.is_none()) {
            file.release(&self.tensor, self.offset_of(all.start)..self.offset_of(all.end));
        }
    }

    fn offset_of(&self, row: usize) -> u64 {
        row as u64 * self.row_bytes() as u64
    }
}

/// The least range that has both.
pub fn spanning(one: Range<u64>, other: Range<u64>) -> Range<u64> {
    one.start.min(other.start)..one.end.max(other.end)
}

/// A gain, a bias or a table of factors in the file. Executors hold it as `f32`.
#[derive(Debug, Clone, PartialEq)]
pub struct Vector {
    pub tensor: Tensor,
    pub format: Format,
    pub selection: Selection,
    /// How what is selected becomes its `len` numbers.
    pub spread: Spread,
    pub len: usize,
    /// Multiplies the file's values, to which `offset` is then added.
    pub scale: f32,
    pub offset: f32,
}

impl Vector {
    pub fn bytes_in_file(&self) -> Range<u64> {
        self.tensor.offset..self.tensor.offset + self.tensor.bytes
    }

    pub fn read(&self, file: &Gguf) -> Result<Vec<f32>> {
        let stored = self.spread.stored_len(self.len);
        let mut values = vec![0.0; self.selection.end(stored).next_multiple_of(self.format.block_weights())];
        let mut bytes = vec![0; self.format.bytes_for(values.len())];
        file.read(&self.tensor, 0, &mut bytes)?;
        self.format.decode(&bytes, &mut values);
        let values = Vec::from_iter(self.selection.runs(0..stored).flatten().map(|at| values[at]));
        let value = |at| self.spread.source(at).map_or(0.0, |at| values[at] * self.scale + self.offset);
        Ok((0..self.len).map(value).collect())
    }
}

/// `matrix · x + bias`
#[derive(Debug, Clone)]
pub struct Linear {
    pub matrix: Matrix,
    pub bias: Option<Vector>,
}

impl Linear {
    /// Some of its rows, which must lie together in the tensor.
    pub fn select(&self, selection: Selection) -> Self {
        assert!(self.matrix.rearranged.is_none(), "rows are selected before they are rearranged");
        let rows = selection.count(self.matrix.rows);
        let within = |outer: Selection| {
            assert_eq!(outer.run, self.matrix.rows);
            Selection { first: outer.first + selection.first, ..selection }
        };
        Self {
            matrix: Matrix { selection: within(self.matrix.selection), rows, ..self.matrix.clone() },
            bias: self.bias.clone().map(|bias| Vector { selection: within(bias.selection), len: rows, ..bias }),
        }
    }

    /// The matrices of a tensor whose rows are `runs[0]` of the first, `runs[1]` of the second, and so on in turn.
    pub fn split<const N: usize>(&self, runs: [usize; N]) -> [Self; N] {
        let stride = runs.iter().sum();
        std::array::from_fn(|part| self.select(Selection { first: runs[..part].iter().sum(), run: runs[part], stride }))
    }
}

/// `x / sqrt(mean(x²) + epsilon) * gain`
#[derive(Debug, Clone)]
pub struct Norm {
    pub gain: Vector,
    pub epsilon: f32,
}

/// `norm(x - mean(x)) + bias`
#[derive(Debug, Clone)]
pub struct LayerNorm {
    pub norm: Norm,
    pub bias: Vector,
}

/// A row for each token of the vocabulary.
#[derive(Debug, Clone)]
pub struct Table {
    pub matrix: Matrix,
    /// Multiplies the file's values.
    pub scale: f32,
}

impl Table {
    /// Fills `into`, which is `[tokens, columns]`, from the file.
    pub fn look_up(&self, file: &Gguf, tokens: &[u32], into: &mut [f32]) -> Result<()> {
        let mut bytes = Vec::new();
        for (&token, row) in tokens.iter().zip(into.chunks_exact_mut(self.matrix.columns)) {
            self.matrix.read_rows(file, token as usize..token as usize + 1, &mut bytes)?;
            self.matrix.format.decode(&bytes, row);
            row.iter_mut().for_each(|value| *value *= self.scale);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_selection_maps_any_range_of_its_rows() {
        let second_of_each_five = Selection { first: 2, run: 3, stride: 5 };
        let all = [2, 3, 4, 7, 8, 9, 12, 13, 14];
        assert_eq!(second_of_each_five.count(15), all.len());
        for (start, end) in (0..9).flat_map(|start| (start + 1..=9).map(move |end| (start, end))) {
            assert_eq!(second_of_each_five.runs(start..end).flatten().collect::<Vec<_>>(), all[start..end]);
        }
    }
}
