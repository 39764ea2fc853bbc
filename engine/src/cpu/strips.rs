//! Lets threads write different columns of one row-major matrix.

#![allow(unsafe_code, reason = "slices cannot express disjoint columns")]

use std::marker::PhantomData;
use std::ops::Range;

/// Sole access to some columns of every row of a matrix.
pub struct Strip<'a> {
    /// The strip's first element.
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
        unsafe { std::slice::from_raw_parts_mut(self.start.add(row * self.width), self.columns.len()) }
    }

    /// The same elements, with their columns numbered `by` higher.
    pub fn shifted(self, by: usize) -> Self {
        Self { columns: self.columns.start + by..self.columns.end + by, ..self }
    }

    /// Halving keeps each thread on neighbouring strips, and so on one stream of memory, until it runs out and steals.
    fn divide(self, columns: usize, beside: &mut [f32], work: &(impl Fn(Strip<'_>, &mut [f32]) + Sync)) {
        let strips = self.columns.len().div_ceil(columns);
        if strips <= 1 {
            return work(self, beside);
        }
        let half = strips / 2 * columns;
        let middle = self.columns.start + half;
        let left = Self { columns: self.columns.start..middle, ..self };
        let right = Self { start: self.start.wrapping_add(half), columns: middle..self.columns.end, ..self };
        let (first, second) = beside.split_at_mut(beside.len() / strips * (strips / 2));
        rayon::join(|| left.divide(columns, first, work), || right.divide(columns, second, work));
    }
}

/// Calls `work` in parallel on each `columns` columns of `matrix`, which is `[rows, width]`, and on the rest.
pub fn for_each_strip(matrix: &mut [f32], width: usize, columns: usize, work: impl Fn(Strip<'_>) + Sync) {
    for_each_strip_beside(matrix, width, columns, &mut [], |strip, _| work(strip));
}

/// As [`for_each_strip`], and gives each strip its equal part of `beside`.
pub fn for_each_strip_beside(
    matrix: &mut [f32],
    width: usize,
    columns: usize,
    beside: &mut [f32],
    work: impl Fn(Strip<'_>, &mut [f32]) + Sync,
) {
    let (start, rows) = (matrix.as_mut_ptr(), matrix.len() / width);
    Strip { start, rows, width, columns: 0..width, matrix: PhantomData }.divide(columns, beside, &work);
}
