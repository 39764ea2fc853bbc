//! How often a drafter has been right of late.

use super::MAX_DRAFT;
use crate::state::common_len;

/// What is left of a verdict's weight after each further token. So a drafter that has been given up is tried again.
const FADING: f64 = 0.98;

/// Verdicts on tokens, of which the older ones weigh less.
#[derive(Debug, Clone, Copy)]
pub struct Record {
    /// The chance that is assumed with no verdict.
    prior: f64,
    right: f64,
    all: f64,
}

impl Record {
    /// The prior counts as this many verdicts.
    const PRIOR_WEIGHT: f64 = 3.0;

    pub const fn assuming(prior: f64) -> Self {
        Self { prior, right: 0.0, all: 0.0 }
    }

    /// Takes note of one more token of the text, and of whether it was foreseen, if it was drafted at all.
    pub fn note(&mut self, is_right: Option<bool>) {
        self.right = self.right * FADING + f64::from(is_right == Some(true));
        self.all = self.all * FADING + f64::from(is_right.is_some());
    }

    pub fn chance(&self) -> f64 {
        (self.right + self.prior * Self::PRIOR_WEIGHT) / (self.all + Self::PRIOR_WEIGHT)
    }
}

/// The record of a drafter that is a model, which is known to be right only by drafting.
pub struct Acceptance {
    record: Record,
    /// The length of the text that it has seen, and its draft of what follows that.
    len: usize,
    draft: Vec<u32>,
}

impl Default for Acceptance {
    /// Users of trained drafters report that about 70% of tokens are accepted.
    fn default() -> Self {
        Self { record: Record::assuming(0.7), len: 0, draft: Vec::new() }
    }
}

impl Acceptance {
    /// Notes what has been drafted after the text of the last forecast.
    pub fn drafted(&mut self, draft: &[u32]) {
        self.draft = draft.to_vec();
    }

    /// As [`Drafter::forecast`](super::Drafter::forecast).
    pub fn forecast(&mut self, text: &[u32]) -> Vec<f64> {
        if self.len > 0 && text.len() > self.len {
            let (new, draft) = (&text[self.len..], std::mem::take(&mut self.draft));
            // What follows a wrong token says nothing.
            let right = common_len(new, &draft);
            let judged = draft.len().min(right + 1);
            (0..new.len()).for_each(|index| self.record.note((index < judged).then_some(index < right)));
        }
        self.len = text.len();
        vec![self.record.chance(); MAX_DRAFT]
    }
}
