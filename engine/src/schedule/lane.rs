//! One sequence's part in the next batch.

use super::draft::{Decoding, Drafters};
use super::{Completion, Feed, RequestId};
use crate::program::{Arithmetic, Input, Mutual, Pooling, Wanted};
use crate::state::SequenceState;

/// A sequence that is being worked on.
pub struct Lane<'a> {
    pub id: RequestId,
    pub state: &'a mut SequenceState,
    pub goal: Goal<'a>,
}

pub enum Goal<'a> {
    Generate {
        completion: &'a mut Completion,
        masked: Masked,
        drafters: &'a mut Drafters,
    },
    /// The hidden states of these tokens. The runner pools them if the last batch has all that count.
    Embed {
        tokens: &'a [u32],
        pooled_at_once: Option<Pooling>,
    },
}

/// Whether a mask must see a completion's logits, in which case the host samples from them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Masked {
    Never,
    /// Not for the next token, but perhaps for the one after it.
    Later,
    Now,
}

/// What a lane needs next. Only lanes that need the same share a batch, since matmul rounds and mat-vec does not.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Need {
    Decode,
    Prefill(Arithmetic),
    /// The rows of a view, which have a batch to themselves. If they see each other, that must take all that are left.
    View {
        arithmetic: Arithmetic,
        is_whole: bool,
    },
    Embed,
}

impl Need {
    pub fn arithmetic(self) -> Arithmetic {
        match self {
            Self::Decode => Arithmetic::MatVec,
            Self::Prefill(arithmetic) | Self::View { arithmetic, .. } => arithmetic,
            Self::Embed => Arithmetic::Matmul,
        }
    }
}

impl Lane<'_> {
    /// Readies its sequence for the next batch, and says which kind that must be.
    pub(super) fn need(&mut self) -> Need {
        match &mut self.goal {
            Goal::Generate { completion, .. } => {
                self.state.aim_at(completion.len());
                let arithmetic = Arithmetic::for_tokens(completion.unfed(self.state).len());
                match self.state.views.at(self.state.cached()) {
                    Some(view) => {
                        assert!(view.features.is_some(), "a request waits for a view's features");
                        Need::View { arithmetic, is_whole: view.mutual != Mutual::Nowhere }
                    }
                    None if completion.is_prefilling(self.state) => Need::Prefill(arithmetic),
                    None => Need::Decode,
                }
            }
            Goal::Embed { .. } => Need::Embed,
        }
    }

    pub(super) fn decoding(&mut self) -> Option<Decoding<'_>> {
        let Goal::Generate { completion, drafters, .. } = &mut self.goal else { return None };
        Some(Decoding { completion, state: self.state, drafters })
    }

    /// The tokens that the next batch may take: those that are known, and then a draft.
    pub(super) fn unfed(&self) -> [&[u32]; 2] {
        match &self.goal {
            Goal::Generate { completion, .. } => [completion.unfed(self.state), completion.draft()],
            Goal::Embed { tokens, .. } => [&tokens[self.state.cached()..], &[]],
        }
    }

    /// The first `count` of those tokens.
    pub(super) fn feed(&mut self, count: usize) -> Feed<'_> {
        let [known, draft] = self.unfed();
        let (known, draft) = (&known[..count.min(known.len())], &draft[..count.saturating_sub(known.len())]);
        let wanted = match &self.goal {
            Goal::Generate { completion, .. } if completion.is_scoring_prompt() => {
                Wanted::Tokens(completion.prompt_draws(self.state.next_positions(count)))
            }
            Goal::Generate { completion, .. } if self.state.cached() + count < completion.len() => Wanted::Nothing,
            Goal::Generate { completion, masked, .. } if *masked == Masked::Now || completion.samples_on_host() => {
                Wanted::Logits(1 + draft.len())
            }
            Goal::Generate { completion, .. } => {
                Wanted::Tokens((0..=draft.len()).map(|depth| completion.draw_after(&draft[..depth])).collect())
            }
            Goal::Embed { pooled_at_once: None, .. } => Wanted::Hidden,
            Goal::Embed { tokens, .. } if self.state.cached() + count < tokens.len() => Wanted::Nothing,
            &Goal::Embed { pooled_at_once: Some(pooling), .. } => Wanted::Pooled(pooling),
        };
        let (input, is_tentative) = (Input::Tokens([known, draft].concat()), !draft.is_empty());
        Feed { state: self.state, input, wanted, is_tentative }
    }
}
