//! The state that ops keep between steps. All of it is in pages, and each sequence has a table of the ones that it uses.

use std::ops::Range;

use super::{Capacity, Keys, Op};

/// The positions in a page of the KV cache.
pub const PAGE: usize = 256;

/// What an op keeps of a sequence's past. Ops that keep alike share one page table and one numbering of pages.
///
/// A table's keys are `position / PAGE` for a KV cache. A page of recurrent state is the whole state after some number
/// of tokens, and that number is its key.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Keeping {
    /// The keys and values of every position.
    Everything,
    /// The keys and values of a sliding window of this many positions.
    Window(usize),
    /// A recurrent state. A step reads one page and writes another, so an unwanted step has changed nothing.
    Recurrent,
}

impl Keeping {
    /// How attention with this window keeps its cache. A window that would save no page keeps everything.
    pub fn of_attention(window: Option<usize>, capacity: Capacity) -> Self {
        let saves_pages = |keeping: &Self| keeping.share(capacity) < Self::Everything.share(capacity);
        window.map(Self::Window).filter(saves_pages).unwrap_or(Self::Everything)
    }

    /// The keys of the pages from which a sequence of `len` tokens goes on.
    pub fn needed(self, len: usize) -> Range<usize> {
        match self {
            Self::Everything => 0..len.div_ceil(PAGE),
            Self::Window(window) => (len + 1).saturating_sub(window) / PAGE..len.div_ceil(PAGE),
            Self::Recurrent if len == 0 => 0..0,
            Self::Recurrent => len..len + 1,
        }
    }

    /// The keys of the pages that a step on these positions writes.
    pub fn written(self, positions: Range<usize>) -> Range<usize> {
        match self {
            Self::Everything | Self::Window(_) => positions.start / PAGE..positions.end.div_ceil(PAGE),
            Self::Recurrent => positions.end..positions.end + 1,
        }
    }

    /// The most pages that one sequence holds. A window has room for a step, and so can also go back that far.
    pub fn share(self, capacity: Capacity) -> usize {
        match self {
            Self::Everything => capacity.context.div_ceil(PAGE),
            Self::Window(window) => most_pages(window + capacity.batch),
            Self::Recurrent => 2,
        }
    }

    /// The most pages that a sequence of up to `len` tokens holds.
    pub fn pages_for(self, len: usize, capacity: Capacity) -> usize {
        if self == Self::Recurrent { self.share(capacity) } else { self.share(capacity).min(len.div_ceil(PAGE)) }
    }

    /// The pages that a pool starts with, and never has fewer than.
    pub fn least_pages(self, capacity: Capacity) -> usize {
        self.pages_for(capacity.reserved, capacity)
    }

    /// The most pages that a checkpoint keeps after its sequence has let go of them.
    pub fn checkpoint_pages(self) -> usize {
        match self {
            Self::Everything => 0,
            Self::Window(window) => most_pages(window),
            Self::Recurrent => 1,
        }
    }
}

/// The most pages that this many consecutive positions lie in.
fn most_pages(positions: usize) -> usize {
    (positions - 1).div_ceil(PAGE) + 1
}

impl Op {
    /// The state that it keeps itself, if any. Attention over an earlier stage's cache keeps none, nor does an encoder's.
    pub fn keeping(&self, capacity: Capacity) -> Option<Keeping> {
        match self {
            Self::Attention { keys: Keys::Own { .. }, attention, .. } => {
                (!attention.is_bidirectional).then(|| attention.keeping(capacity))
            }
            Self::DeltaNet { .. } => Some(Keeping::Recurrent),
            Self::Attention { keys: Keys::Shared { .. }, .. }
            | Self::Embed { .. }
            | Self::Lookup { .. }
            | Self::RmsNorm { .. }
            | Self::LayerNorm { .. }
            | Self::Matmul { .. }
            | Self::MatmulByHead { .. }
            | Self::Gelu { .. }
            | Self::Clamp { .. }
            | Self::Experts { .. }
            | Self::GatedActivation { .. }
            | Self::Add { .. }
            | Self::Scale { .. }
            | Self::Softcap { .. } => None,
        }
    }
}
