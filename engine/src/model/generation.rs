//! Generating tokens one after another.

use std::fmt;

use super::Session;
use super::completion::{Completion, SampleOn};
use super::draft::{Lane, Round};
use crate::sample::Masking;
use crate::{LogitMask, Result, Sampling};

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
    masking: Option<Masking<'a>>,
    has_failed: bool,
}

impl Session {
    /// Prefills `prompt`, then yields up to `limit` tokens.
    pub fn generate(&mut self, prompt: &[u32], rules: &Sampling, limit: usize) -> Result<Generation<'_>> {
        self.model.admit(self.tokens().len(), prompt)?;
        let mut completion = Completion::new(&self.model, [self.tokens(), prompt].concat(), *rules, limit)?;
        completion.start_on(self, 1);
        Ok(Generation { session: self, completion, masking: None, has_failed: false })
    }
}

impl<'a> Generation<'a> {
    /// Lets `mask` change the logits of every further token, before the sampling rules apply.
    pub fn masked(mut self, mask: impl LogitMask + 'a) -> Self {
        self.completion.forget_ahead();
        self.masking = Some(Masking::new(Box::new(mask)));
        self
    }

    fn advance(&mut self) -> Result<u32> {
        let model = self.session.model.clone();
        self.completion.check_room(&model)?;
        let sample_on = if self.masking.is_some() { SampleOn::Host } else { SampleOn::AnyAndAhead };
        loop {
            self.session.canceller.check()?;
            let (lanes, mut runner) =
                (&mut [Lane { session: self.session, completion: &mut self.completion }], model.runner());
            let mut round = Round::new(&mut runner, lanes, usize::MAX, sample_on)?;
            let next = runner.block_on(|runner| round.poll(runner, lanes))?.pop().flatten();
            // The lock is released first, since a mask may use the model.
            drop(runner);
            if let Some(next) = next {
                return self.completion.accept(next, self.masking.as_mut(), &[]);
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
