//! Where a sequence's images are.

use std::ops::Range;

use crate::program::{Sight, View};

/// The views in a sequence's prompt, in order.
#[derive(Debug, Clone, Default)]
pub struct Views(pub Vec<View>);

impl Views {
    /// The index of the view that has `position`, or else of the first after it.
    pub fn next(&self, position: usize) -> usize {
        self.0.partition_point(|view| view.positions().end <= position)
    }

    pub fn at(&self, position: usize) -> Option<&View> {
        self.0.get(self.next(position)).filter(|view| view.start <= position)
    }

    /// The positions from this one on that can share a batch: the rest of its view, or the text up to the next.
    pub fn run_from(&self, position: usize) -> Range<usize> {
        let end = |view: &View| if view.start <= position { view.positions().end } else { view.start };
        position..self.0.get(self.next(position)).map_or(usize::MAX, end)
    }

    pub fn sight(&self, position: usize) -> Sight {
        Sight { lag: self.0[..self.next(position)].iter().map(View::lag).sum(), view: self.at(position).cloned() }
    }
}
