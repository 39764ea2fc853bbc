//! The hidden states that a draft head goes on from.

use crate::program::MAX_GUESS;

/// The hidden states of a sequence's last batch, as far back as a guess can be taken back.
#[derive(Clone, Default)]
pub struct LastHidden {
    /// The position after the last of them.
    end: usize,
    states: Vec<Vec<f32>>,
}

impl LastHidden {
    pub fn replace(&mut self, end: usize, mut states: Vec<Vec<f32>>) {
        states.drain(..states.len().saturating_sub(MAX_GUESS));
        *self = Self { end, states };
    }

    /// The state of the token before `position`, if that is among them.
    pub fn before(&self, position: usize) -> Option<&[f32]> {
        self.states.iter().nth_back(self.end.checked_sub(position)?).map(Vec::as_slice)
    }
}
