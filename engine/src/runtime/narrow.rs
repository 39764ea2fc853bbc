//! The last feed-forward network changes no page, so it is run only for the rows that go on to the output stage.

use std::ops::Range;

use crate::program::{Arithmetic, Batch, Input, MAX_SEQUENCES};

/// The rows of each sequence that are worth keeping, if they are few enough for mat-vec and a matmul batch has more. A
/// sequence that wants nothing keeps one, and so keeps its index.
pub fn kept_rows(batch: &Batch) -> Option<Vec<Range<usize>>> {
    if batch.arithmetic == Arithmetic::MatVec {
        return None;
    }
    let each =
        batch.with_rows().map(|(sequence, rows)| rows.end - sequence.wanted.last_rows(rows.len()).max(1)..rows.end);
    let kept = Vec::from_iter(each);
    let count: usize = kept.iter().map(Range::len).sum();
    (count <= MAX_SEQUENCES && count < batch.rows()).then_some(kept)
}

/// Drops all but the `kept` rows of a batch.
pub fn narrow(batch: &mut Batch, kept: &[Range<usize>]) {
    (batch.arithmetic, batch.uncut) = (Arithmetic::MatVec, None);
    for (sequence, rows) in batch.sequences.iter_mut().zip(kept) {
        if let Input::Tokens(tokens) = &mut sequence.input {
            sequence.position += tokens.drain(..tokens.len() - rows.len()).len();
        }
    }
}

/// The `kept` rows of `values`, which has `rows` in all.
pub fn gather(values: &[f32], rows: usize, kept: &[Range<usize>]) -> Vec<f32> {
    let width = values.len() / rows;
    kept.iter().flat_map(|rows| &values[rows.start * width..rows.end * width]).copied().collect()
}
