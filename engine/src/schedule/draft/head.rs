//! Drafts with a model's own [head](crate::program::Head), which goes on from the model's hidden states.

use std::task::{Poll, ready};

use super::{Acceptance, Completion, Drafter};
use crate::Result;
use crate::program::{Arithmetic, Batch, Input, MAX_SEQUENCES, Outcome, Sequence, Wanted};
use crate::runtime::{Runner, Ticket};
use crate::state::SequenceState;

/// Passes on to a model's head the hidden states that a batch has come back with.
///
/// A head's own KV cache is in the sequences' pages, which others may come to share. So it is filled at once, whether or
/// not anything will be drafted.
#[derive(Default)]
pub struct HeadUpdate(Vec<Sequence>);

impl HeadUpdate {
    /// Adds the `states` of a sequence's last rows, whose `tokens` lie before position `end`.
    pub fn add(
        &mut self,
        runner: &impl Runner,
        state: &mut SequenceState,
        tokens: &[u32],
        end: usize,
        states: Vec<Vec<f32>>,
    ) {
        let Some((last, earlier)) = states.split_last() else { return };
        if runner.has_head_with_cache() {
            // A text's first token has no state before it, and that of a prefix's last token has not been kept.
            let (start, zeros) = (end - states.len(), vec![0.0; last.len()]);
            let hidden = [state.hidden.before(start).unwrap_or(&zeros), &earlier.concat()].concat();
            let input = Input::Paired { tokens: tokens[tokens.len() - states.len()..].to_vec(), hidden, appends: true };
            self.0.push(state.describe_for_head(start, input, Wanted::Nothing));
        }
        state.hidden.replace(end, states);
    }

    pub fn submit(self, runner: &mut impl Runner) {
        let rows: usize = self.0.iter().map(Sequence::tokens).sum();
        let arithmetic = if rows <= MAX_SEQUENCES { Arithmetic::MatVec } else { Arithmetic::Matmul };
        if rows > 0 {
            // Whatever is wrong here is met again, and told, by the next batch or draft.
            let _ = runner.submit(Batch { sequences: self.0, arithmetic, uncut: None });
        }
    }
}

#[derive(Default)]
pub struct HeadDrafter {
    acceptance: Acceptance,
    /// The draft so far, the head's state before its last token, and the step that is under way.
    tokens: Vec<u32>,
    hidden: Vec<f32>,
    ticket: Option<Ticket>,
}

impl HeadDrafter {
    /// The step that drafts one more token.
    fn next_step(&mut self, appends: bool, state: &SequenceState, completion: &Completion) -> Batch {
        let last = self.tokens.last().or(completion.tokens().last()).copied();
        let input = Input::Paired { tokens: Vec::from_iter(last), hidden: std::mem::take(&mut self.hidden), appends };
        let position = if appends { state.cached() + self.tokens.len() } else { state.cached() - 1 };
        // With the model's own noise, the head draws the same token as often as their logits allow.
        let wanted = Wanted::Tokens(vec![completion.draw_after(&self.tokens).shortened()]);
        Batch::of(state.describe_for_head(position, input, wanted))
    }
}

impl Drafter for HeadDrafter {
    fn forecast(&mut self, text: &[u32]) -> Vec<f64> {
        self.acceptance.forecast(text)
    }

    fn draft(
        &mut self,
        runner: &mut dyn Runner,
        state: &SequenceState,
        completion: &Completion,
        depth: usize,
    ) -> Poll<Result<Vec<u32>>> {
        if self.ticket.is_none() {
            let Some(hidden) = state.hidden.before(state.cached()) else { return Poll::Ready(Ok(Vec::new())) };
            self.hidden = hidden.to_vec();
        }
        while self.ticket.is_some() || self.tokens.len() < depth {
            let ticket = match self.ticket.take() {
                Some(ticket) => ticket,
                None => runner.submit(self.next_step(runner.has_head_with_cache(), state, completion))?,
            };
            let mut failure = Ok(());
            let progress = runner.poll(self.ticket.insert(ticket), &mut |_, outcome| match outcome {
                Ok(Outcome::Token(token)) => self.tokens.push(token),
                Ok(Outcome::Hidden(hidden)) => self.hidden = hidden,
                other => failure = other.map(drop),
            });
            failure?;
            ready!(progress)?;
            self.ticket = None;
        }
        self.acceptance.drafted(&self.tokens);
        Poll::Ready(Ok(std::mem::take(&mut self.tokens)))
    }
}
