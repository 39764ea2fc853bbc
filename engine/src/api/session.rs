//! One sequence's tokens and KV cache.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::task::Poll;

use super::tenant::Tenant;
use super::{Canceller, Model};
use crate::program::{Arithmetic, Input, Outcome, Wanted};
use crate::runtime::Runner;
use crate::schedule::draft::HeadUpdate;
use crate::schedule::{Feed, cut, submit};
use crate::state::{Reservation, SequenceState};
use crate::{Error, Result};

/// The tokens that a model has been fed so far, and its KV cache of them. A call that fails keeps the steps that it
/// finished.
///
/// ```no_run
/// # fn compare(model: &onecopy::Model) -> onecopy::Result<()> {
/// let tokenizer = model.tokenizer()?;
/// let mut session = model.session()?;
/// session.feed(&tokenizer.encode("The capital of"))?;
/// let (len, mut other) = (session.tokens().len(), session.fork()?);
/// let after_france = session.logits(&tokenizer.encode_plain(" France is"))?;
/// let after_peru = other.logits(&tokenizer.encode_plain(" Peru is"))?;
/// session.rewind(len)?;
/// # Ok(()) }
/// ```
pub struct Session {
    pub(super) state: SequenceState,
    pub(super) canceller: Canceller,
    pub(super) model: Tenant,
}

impl Model {
    /// A new, empty session. If [a context was asked for](crate::Options::context), it reserves room for a whole one:
    /// the plan has that for one session, and each further one takes more. Otherwise it takes memory as it fills.
    pub fn session(&self) -> Result<Session> {
        let reserve = |runner: &mut _| Reservation::new(&self.0.pools, runner);
        let Poll::Ready(reservation) = self.runner().block_if_possible(reserve)? else {
            return Err(Error::DoesNotFit("the GPU is busy making room; poll what is running, then try again".into()));
        };
        Ok(Session { model: Tenant::of(self), state: SequenceState::new(&reservation), canceller: Canceller::new() })
    }

    /// Feeds several of its sessions together, and returns the logits after each one's last token. Up to 32 sessions
    /// share a pass over the weights, unless the tokens are more than a batch or than the GPU can safely take at once.
    pub fn logits(&self, feeds: &mut [(&mut Session, &[u32])]) -> Result<Vec<Vec<f32>>> {
        for (session, tokens) in &*feeds {
            if !Arc::ptr_eq(&session.model.0, &self.0) {
                return Err(Error::InvalidOption("a session belongs to another model".into()));
            }
            self.0.limits.admit(session.tokens().len(), tokens)?;
        }
        feeds.iter_mut().try_for_each(|(session, tokens)| session.catch_up(tokens.len()))?;
        let (mut feeds, mut all) =
            (Vec::from_iter(feeds.iter_mut().map(|(session, tokens)| (&mut **session, *tokens))), Vec::new());
        self.prefill(&mut feeds, 1, |logits| all.push(logits))?;
        Ok(all)
    }

    /// Feeds each session the tokens that follow its cached ones, in as many batches as that takes. `each` is given
    /// the logits of each feed's `last` few tokens, in order.
    fn prefill(
        &self,
        mut feeds: &mut [(&mut Session, &[u32])],
        last: usize,
        mut each: impl FnMut(Vec<f32>),
    ) -> Result<()> {
        if !self.0.limits.has_logits {
            return Err(self.0.limits.misuse("logits"));
        }
        while let Some(first) = feeds.iter().position(|(_, unfed)| !unfed.is_empty()) {
            feeds = &mut feeds[first..];
            feeds.iter().try_for_each(|(session, _)| session.canceller.check())?;
            let runner = &mut *self.runner();
            let unfed = Vec::from_iter(feeds.iter().map(|(session, unfed)| session.state.next_positions(unfed.len())));
            // One token for each session is decode, which is not rounded however many sessions there are.
            let rows: usize = unfed.iter().map(Range::len).sum();
            let arithmetic = if rows == unfed.len() { Arithmetic::MatVec } else { Arithmetic::for_tokens(rows) };
            let (counts, arithmetic) = cut(runner, &unfed, usize::MAX, arithmetic)?;
            let ticket = runner.block_on(|runner| {
                let parts = feeds.iter_mut().zip(&counts).map(|((session, unfed), &count)| {
                    let wanted = Wanted::Logits(last.saturating_sub(unfed.len() - count).min(count));
                    Feed {
                        state: &mut session.state,
                        input: Input::Tokens(unfed[..count].to_vec()),
                        wanted,
                        is_tentative: false,
                    }
                });
                submit(runner, parts.collect(), arithmetic)
            })?;
            let fed =
                feeds.iter_mut().zip(counts).map(|((_, unfed), count)| unfed.split_off(..count).expect("it was cut"));
            let (fed, mut for_head, mut failure) = (Vec::from_iter(fed), Vec::new(), None);
            runner.block_on(|runner| {
                let progress = runner.poll(&ticket, &mut |index, outcome| match outcome {
                    Ok(Outcome::Logits(numbers)) if failure.is_none() => each(numbers),
                    Ok(Outcome::ForHead(states)) => for_head.push((index, states)),
                    outcome => failure = failure.take().or(outcome.err()),
                });
                failure.take().map_or(progress, |error| Poll::Ready(Err(error)))
            })?;
            let mut update = HeadUpdate::default();
            for (index, states) in for_head {
                let state = &mut feeds[index].0.state;
                update.add(runner, state, fed[index], state.cached(), states);
            }
            update.submit(runner);
        }
        Ok(())
    }
}

impl Session {
    /// The tokens that it has been fed.
    pub fn tokens(&self) -> &[u32] {
        self.state.tokens()
    }

    /// A handle that stops this session's work from another thread. Afterwards the session can be used again.
    pub fn canceller(&self) -> Canceller {
        self.canceller.clone()
    }

    /// Another session with the same tokens and checkpoints. It takes no work and no memory: the two share their KV
    /// cache, and each copies at most one page of it, of 256 positions, before adding to it.
    ///
    /// A session and its forks share the room that it has reserved. A step that finds that full takes more memory, and
    /// fails if there is none.
    pub fn fork(&mut self) -> Result<Self> {
        Ok(Self { model: Tenant::of(&self.model), state: self.state.clone(), canceller: Canceller::new() })
    }

    /// Forgets all but its first `len` tokens. Those after [`Self::rewind_point`] are prefilled again.
    pub fn rewind(&mut self, len: usize) -> Result<()> {
        let again = self.tokens()[self.rewind_point(len)..len.min(self.tokens().len())].to_vec();
        self.state.go_back(len);
        if again.is_empty() { Ok(()) } else { self.feed(&again) }
    }

    /// The longest length, up to `len`, that it can be rewound to without prefilling anything again.
    ///
    /// That is `len` for most models. Recurrent state, and a sliding window that has moved on by more than a batch, go
    /// back only to a [checkpoint](Self::checkpoint).
    pub fn rewind_point(&self, len: usize) -> usize {
        self.state.rewind_point(len)
    }

    /// Makes its present length one that it can be rewound to. It keeps the last few: see [`crate::Plan::checkpoints`].
    /// [`Self::generate`] does this near the end of each prompt.
    pub fn checkpoint(&mut self) {
        self.state.checkpoint(self.state.cached());
    }

    /// Prefills `tokens`, and computes no logits.
    pub fn feed(&mut self, tokens: &[u32]) -> Result<()> {
        self.logits_from(tokens, tokens.len(), |_| ())
    }

    /// Feeds it `tokens`, and returns the logits of the token after them.
    pub fn logits(&mut self, tokens: &[u32]) -> Result<Vec<f32>> {
        let mut last = Vec::new();
        self.logits_from(tokens, tokens.len().saturating_sub(1), |logits| last = logits.to_vec())?;
        Ok(last)
    }

    /// Feeds it `tokens`, and gives `each` the logits after every one from `tokens[first]` on. The model is busy
    /// meanwhile, so `each` must not use it.
    pub fn logits_from(&mut self, tokens: &[u32], first: usize, mut each: impl FnMut(&[f32])) -> Result<()> {
        self.model.0.limits.admit(self.tokens().len(), tokens)?;
        self.catch_up(tokens.len())?;
        self.model.clone().prefill(&mut [(self, tokens)], tokens.len().saturating_sub(first), |logits| each(&logits))
    }

    /// Prefills those of its tokens that the cache lacks, for a text that will have `more` tokens after them.
    fn catch_up(&mut self, more: usize) -> Result<()> {
        self.state.aim_at(self.tokens().len() + more);
        let uncached = self.tokens()[self.state.cached()..].to_vec();
        self.model.clone().prefill(&mut [(self, &uncached)], 0, drop)
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").field("tokens", &self.tokens().len()).finish_non_exhaustive()
    }
}
