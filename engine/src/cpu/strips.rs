//! Lets threads write different columns of one row-major matrix.

#![allow(unsafe_code, reason = "slices cannot express disjoint columns")]

use std::marker::PhantomData;
use std::ops::Range;

/// Sole access to some columns of every row of a matrix.
pub struct Strip<'a> {
    /// The matrix's first element.
    start: *mut f32,
    rows: usize,
    width: usize,
    columns: Range<usize>,
    matrix: PhantomData<&'a mut [f32]>,
}

// SAFETY: it is a set of `&mut [f32]`, one in each row.
unsafe impl Send for Strip<'_> {}

impl Strip<'_> {
    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn columns(&self) -> Range<usize> {
        self.columns.clone()
    }

    #[inline]
    pub fn row(&mut self, row: usize) -> &mut [f32] {
        assert!(row < self.rows);
        // SAFETY: these elements are inside the borrowed matrix, and no other strip has any of these columns.
        unsafe {
            std::slice::from_raw_parts_mut(self.start.add(row * self.width + self.columns.start), self.columns.len())
        }
    }

    /// Halving keeps each thread on neighbouring strips, and so on one stream of memory, until it runs out and steals.
    fn divide(self, columns: usize, work: &(impl Fn(Strip<'_>) + Sync)) {
        let strips = self.columns.len().div_ceil(columns);
        if strips <= 1 {
            return work(self);
        }
        let middle = self.columns.start + strips / 2 * columns;
        let left = Self { columns: self.columns.start..middle, ..self };
        let right = Self { columns: middle..self.columns.end, ..self };
        rayon::join(|| left.divide(columns, work), || right.divide(columns, work));
    }
}

/// Calls `work` in parallel on each `columns` columns of `matrix`, which is `[rows, width]`, and on the rest.
pub fn for_each_strip(matrix: &mut [f32], width: usize, columns: usize, work: impl Fn(Strip<'_>) + Sync) {
    let rows = matrix.len() / width;
    Strip { start: matrix.as_mut_ptr(), rows, width, columns: 0..width, matrix: PhantomData }.divide(columns, &work);
}
