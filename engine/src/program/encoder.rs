//! A model whose tokens see each other both ways.

use super::{Batch, Capacity, Keeping, MAX_SEQUENCES, Matrix, PAGE, PageTable, Vector};

/// The longest text that an encoder takes, which is also the most that any published one was trained for.
pub const MAX_ENCODED: usize = 8192;

/// An encoder takes each text whole, in one batch, and keeps nothing of it. Keys and values are dead after their layer, so
/// all layers write theirs to the same pages, which are scratch.
#[derive(Debug, Clone, Default)]
pub struct Encoder {
    /// A row for each position, which the host adds to a token's embedding.
    pub positions: Option<Matrix>,
    /// `[types, width]`. The host adds the first to a text's tokens, and the second to those of a reranker's document.
    pub token_types: Option<Vector>,
}

/// The most pages that a batch of texts takes, since each text starts a page.
pub fn scratch_pages(capacity: Capacity) -> usize {
    MAX_SEQUENCES.min(capacity.batch) + capacity.batch / PAGE
}

impl Batch {
    /// Gives each of an encoder's texts the next of the scratch pages.
    pub fn deal_scratch_pages(&mut self) {
        let mut numbers = 0..;
        for sequence in &mut self.sequences {
            let pages = numbers.by_ref().take(sequence.positions().end.div_ceil(PAGE)).collect();
            sequence.pages.tables = vec![PageTable { keeping: Keeping::Everything, first: 0, pages }];
        }
    }
}
