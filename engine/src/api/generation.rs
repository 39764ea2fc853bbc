//! Generating tokens one after another.

use std::{fmt, vec};

use super::Session;
use crate::program::Outcome;
use crate::sample::Masking;
use crate::schedule::draft::Drafters;
use crate::schedule::{Batcher, Completion, Goal, Host, Lane, Masked};
use crate::state::Author;
use crate::{LogitMask, RequestId, Result, Sampling};

/// The tokens that a model generates. It ends after its limit or an error, and does not know end tokens: stop at one.
///
/// Afterwards the session has the prompt and every token yielded but the last.
///
/// ```no_run
/// # fn generate(model: &onecopy::Model) -> onecopy::Result<()> {
/// let (tokenizer, mut session) = (model.tokenizer()?, model.session()?);
/// let mut text = onecopy::Utf8Stream::new();
/// for token in session.generate(&tokenizer.encode("Once upon a time"), &onecopy::Sampling::default(), 100)? {
///     print!("{}", text.push(tokenizer.piece(token?)));
/// }
/// # Ok(()) }
/// ```
#[must_use = "nothing is generated until it is iterated"]
pub struct Generation<'a> {
    session: &'a mut Session,
    completion: Completion,
    batcher: Batcher,
    drafters: Drafters,
    /// What is left of the last batch's outcomes. They are accepted only as they are asked for.
    outcomes: vec::IntoIter<Result<Outcome>>,
    masking: Option<Masking<'a>>,
    has_failed: bool,
}

impl Session {
    /// Prefills `prompt`, then yields up to `limit` tokens.
    pub fn generate(&mut self, prompt: &[u32], rules: &Sampling, limit: usize) -> Result<Generation<'_>> {
        self.model.0.limits.admit(self.tokens().len(), prompt)?;
        let mut completion = Completion::new(&self.model.0.limits, [self.tokens(), prompt].concat(), *rules, limit)?;
        self.state.aim_at(completion.len());
        let cached = self.state.cached();
        completion.mark = (completion.len() > cached + 1).then(|| cached.max(completion.unchanging_len()));
        let (batcher, drafters, outcomes) =
            (Batcher::new(None), self.model.drafters(&Author::default()), <_>::default());
        Ok(Generation { session: self, completion, batcher, drafters, outcomes, masking: None, has_failed: false })
    }
}

impl<'a> Generation<'a> {
    /// Lets `mask` change the logits of every further token, before the sampling rules apply.
    pub fn masked(mut self, mask: impl LogitMask + 'a) -> Self {
        self.batcher.abandon();
        self.completion.set_draft(Vec::new());
        self.masking = Some(Masking::new(Box::new(mask)));
        self
    }

    fn advance(&mut self) -> Result<u32> {
        let Session { model, state, canceller } = &mut *self.session;
        self.completion.check_room()?;
        let masked = if self.masking.is_some() { Masked::Now } else { Masked::Never };
        canceller.check()?;
        if !self.completion.has_next_outcome() {
            self.outcomes = <_>::default();
        }
        loop {
            if let Some(outcome) = self.outcomes.next() {
                return Ok(self.completion.accept(outcome?, state, self.masking.as_mut(), &[])?.0);
            }
            // A checkpoint may lie ahead, provided that a step of recurrent state ends there.
            if let Some(mark) = self.completion.mark.take_if(|mark| *mark == state.cached() || !state.is_recurrent()) {
                state.checkpoint(mark);
            }
            let goal = Goal::Generate { completion: &mut self.completion, masked, drafters: &mut self.drafters };
            let lanes = &mut [Lane { id: RequestId(0), state, goal }];
            // The lock is released before an outcome is accepted, since a mask may use the model.
            let mut reports = model.runner().block_on(|runner| self.batcher.poll(runner, &**model, lanes, false));
            self.outcomes = reports.remove(0).outcomes.into_iter();
            if self.outcomes.as_slice().is_empty() {
                canceller.check()?;
            }
        }
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<u32>;

    fn next(&mut self) -> Option<Result<u32>> {
        (!self.has_failed && !self.completion.is_at_limit())
            .then(|| self.advance().inspect_err(|_| self.has_failed = true))
    }
}

impl fmt::Debug for Generation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Generation").field("written", &self.completion.generated().len()).finish_non_exhaustive()
    }
}
