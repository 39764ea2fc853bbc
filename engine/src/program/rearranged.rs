//! Weights that kernels need in another shape than the file's: padded with zeros, reordered or transposed.

use std::ops::Range;
use std::sync::Arc;

use onecopy_loader::gguf::Gguf;
use onecopy_loader::quant::Format;

use super::{Linear, Matrix, Selection, Vector};
use crate::Result;

/// Makes each `run` of rows or columns `padded` long, with zeros after it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Spread {
    pub run: usize,
    pub padded: usize,
    /// Whether the second and the third quarter of each run change places.
    pub swaps_quarters: bool,
}

/// Where a matrix comes from. It is held in floats, since a quantized block cannot be cut.
#[derive(Debug, PartialEq)]
pub struct Rearranged {
    pub stored: Matrix,
    /// Whether the stored rows are its columns. The spreads apply after that.
    pub is_transposed: bool,
    /// How many matrices `stored` is a stack of. Each is transposed by itself.
    pub count: usize,
    pub rows: Spread,
    pub columns: Spread,
    /// Multiplies the file's values.
    pub scale: f32,
}

impl Eq for Rearranged {}

impl Spread {
    pub const NONE: Self = Self::padding(1, 1);

    pub const fn padding(run: usize, padded: usize) -> Self {
        Self { run, padded, swaps_quarters: false }
    }

    /// How many there are afterwards, of `stored` before.
    pub fn len(self, stored: usize) -> usize {
        assert!(stored.is_multiple_of(self.run) && (!self.swaps_quarters || self.run.is_multiple_of(4)));
        stored / self.run * self.padded
    }

    /// How many there were before, of `len` afterwards.
    pub fn stored_len(self, len: usize) -> usize {
        len / self.padded * self.run
    }

    /// The stored index of the one at `index`, unless that is padding.
    pub fn source(self, index: usize) -> Option<usize> {
        let (mut within, quarter) = (Some(index % self.padded).filter(|&within| within < self.run)?, self.run / 4);
        if self.swaps_quarters {
            within = [0, 2, 1, 3][within / quarter] * quarter + within % quarter;
        }
        Some(index / self.padded * self.run + within)
    }

    fn changes_nothing(self) -> bool {
        self.run == self.padded && !self.swaps_quarters
    }
}

impl Rearranged {
    /// It changes nothing, until its fields are set.
    pub fn of(stored: Matrix) -> Self {
        Self { stored, is_transposed: false, count: 1, rows: Spread::NONE, columns: Spread::NONE, scale: 1.0 }
    }

    pub fn into_matrix(self) -> Matrix {
        let Self { ref stored, is_transposed, count, rows, columns, scale } = self;
        if !is_transposed && rows.changes_nothing() && columns.changes_nothing() && scale == 1.0 {
            return self.stored;
        }
        let [height, width] =
            if is_transposed { [count * stored.columns, stored.rows / count] } else { [stored.rows, stored.columns] };
        let (rows, columns) = (rows.len(height), columns.len(width));
        Matrix {
            tensor: stored.tensor.clone(),
            further: [].into(),
            format: if stored.format == Format::F32 { Format::F32 } else { Format::F16 },
            selection: Selection::all(rows),
            rows,
            columns,
            rearranged: Some(Arc::new(self)),
        }
    }

    /// These `rows` of `matrix`, which it has made, in that one's format.
    pub(super) fn read_rows(&self, matrix: &Matrix, file: &Gguf, rows: Range<usize>) -> Result<Vec<u8>> {
        let (stored, sources) = (&self.stored, Vec::from_iter(rows.map(|row| self.rows.source(row))));
        let needed = sources.iter().flatten().map(|&row| row..row + 1);
        let needed = needed.reduce(|all, next| all.start.min(next.start)..all.end.max(next.end)).unwrap_or(0..0);
        let each = stored.rows / self.count;
        let matrices = needed.start / stored.columns..needed.end.div_ceil(stored.columns);
        let read = if self.is_transposed { matrices.start * each..matrices.end * each } else { needed };
        let (mut bytes, mut values) = (Vec::new(), vec![0.0; read.len() * stored.columns]);
        stored.read_rows(file, read.clone(), &mut bytes)?;
        stored.format.decode(&bytes, &mut values);

        let columns = Vec::from_iter((0..matrix.columns).map(|column| self.columns.source(column)));
        let value = |(row, column): (usize, usize)| {
            let across = (row / stored.columns * each + column, row % stored.columns);
            let (row, column) = if self.is_transposed { across } else { (row, column) };
            values[(row - read.start) * stored.columns + column] * self.scale
        };
        let all = sources.iter().flat_map(|row| columns.iter().map(|&column| row.zip(column).map_or(0.0, value)));
        Ok(matrix.format.encode(&Vec::from_iter(all)).expect("floats have an encoder"))
    }
}

impl Vector {
    pub fn spread(self, spread: Spread) -> Self {
        assert_eq!(self.spread, Spread::NONE);
        Self { len: spread.len(self.len), spread, ..self }
    }
}

impl Linear {
    /// It has its `rows` spread, and its bias with them, and its `columns`.
    pub fn spread(self, rows: Spread, columns: Spread) -> Self {
        let matrix = Rearranged { rows, columns, ..Rearranged::of(self.matrix) }.into_matrix();
        Self { matrix, bias: self.bias.map(|bias| bias.spread(rows)) }
    }
}
