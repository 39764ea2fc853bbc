//! One sequence's tokens and KV cache.

use std::fmt;
use std::sync::Arc;
use std::task::{Poll, ready};

use super::pass::Goal;
use super::step::Cut;
use super::{Canceller, Model};
use crate::program::Sequence;
use crate::runtime::caches::{Caches, Restoring, Saving, Snapshots};
use crate::runtime::checkpoints::Checkpoints;
use crate::runtime::runner::Runner;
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
    pub(super) model: Model,
    /// This is `None` only once the session is being dropped.
    caches: Option<Caches>,
    tokens: Vec<u32>,
    /// How many of the tokens the caches have: all, unless they are being prefilled again.
    cached: usize,
    /// Whether the caches were filled with RoPE's factors for a long text.
    is_long: bool,
    /// The bank that has the recurrent state after the cached tokens.
    bank: usize,
    pub(super) checkpoints: Checkpoints<Arc<Snapshots>>,
    /// A checkpoint that must be put back before the next step.
    restoring: Option<Restoring>,
    /// How far the next step has come with a checkpoint that it must save first.
    saving: Saving,
    pub(super) canceller: Canceller,
}

impl Model {
    /// A new, empty session. The plan has room for one; each further one allocates another cache.
    pub fn session(&self) -> Result<Session> {
        self.session_with(&mut self.runner())
    }

    pub(crate) fn session_with(&self, runner: &mut Runner) -> Result<Session> {
        let spare = self.spare_caches().take();
        Ok(Session {
            model: self.clone(),
            caches: Some(spare.map_or_else(|| runner.new_caches(), Ok)?),
            tokens: Vec::new(),
            cached: 0,
            is_long: false,
            bank: 0,
            checkpoints: Checkpoints::new(self.0.rewind_limits, self.plan().checkpoints.unwrap_or(0)),
            restoring: None,
            saving: Saving::default(),
            canceller: Canceller::new(),
        })
    }

    /// Feeds several of its sessions together, and returns the logits after each one's last token. That is one pass
    /// over the weights, unless the tokens are more than a batch or than the GPU can safely take at once.
    pub fn logits(&self, feeds: &mut [(&mut Session, &[u32])]) -> Result<Vec<Vec<f32>>> {
        for (session, tokens) in &*feeds {
            if !Arc::ptr_eq(&session.model.0, &self.0) {
                return Err(Error::InvalidOption("a session belongs to another model".into()));
            }
            self.admit(session.tokens.len(), tokens)?;
        }
        feeds.iter_mut().try_for_each(|(session, tokens)| session.prepare_for(tokens.len()))?;
        let (mut sessions, mut unfed): (Vec<_>, Vec<_>) =
            feeds.iter_mut().map(|(session, tokens)| (&mut **session, *tokens)).unzip();
        let mut all = Vec::new();
        while all.len() < sessions.len() {
            let (sessions, unfed) = (&mut sessions[all.len()..], &mut unfed[all.len()..]);
            sessions.iter().try_for_each(|session| session.canceller.check())?;
            let feeds: Vec<_> =
                sessions.iter().zip(&*unfed).map(|(session, own)| (session.tokens.len(), *own)).collect();
            let runner = &mut *self.runner();
            let cut = Cut::new(runner, &feeds, usize::MAX)?;
            let rows = cut.last_rows(|feed, count| count == unfed[feed].len());
            let mut step = cut.toward(Goal::Logits(rows), runner);
            step.run(runner, sessions, |rows| all.extend(rows.chunks_exact(self.vocabulary()).map(<[f32]>::to_vec)))?;
            unfed.iter_mut().zip(step.counts).for_each(|(own, count)| *own = &own[count..]);
        }
        Ok(all)
    }

    fn is_long(&self, len: usize) -> bool {
        self.0.longest_short_text.is_some_and(|most| len > most)
    }

    /// Checks that `tokens` are in the vocabulary and fit the context after `len` others. The executors check neither.
    pub(crate) fn admit(&self, len: usize, tokens: &[u32]) -> Result<()> {
        let (needed, context, vocabulary) = (len + tokens.len(), self.plan().context, self.vocabulary());
        if tokens.is_empty() {
            return Err(Error::EmptyPrompt);
        }
        if needed > context {
            return Err(Error::ContextFull { needed, context });
        }
        match tokens.iter().find(|&&token| token as usize >= vocabulary) {
            Some(&token) => Err(Error::NoSuchToken { token, vocabulary }),
            None => Ok(()),
        }
    }
}

impl Session {
    /// The tokens that it has been fed.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// A handle that stops this session's work from another thread. Afterwards the session can be used again.
    pub fn canceller(&self) -> Canceller {
        self.canceller.clone()
    }

    /// Another session with the same tokens and checkpoints, and a copy of the cache.
    pub fn fork(&mut self) -> Result<Self> {
        let model = self.model.clone();
        let runner = &mut *model.runner();
        runner.block_on(|runner| self.restore(runner))?;
        let mut fork = model.session_with(runner)?;
        (fork.cached, fork.is_long) = (self.cached, self.is_long);
        runner.copy(self.caches(), fork.cached, fork.caches())?;
        (fork.tokens, fork.bank, fork.checkpoints) = (self.tokens.clone(), self.bank, self.checkpoints.clone());
        Ok(fork)
    }

    /// Forgets all but its first `len` tokens. Those after [`Self::rewind_point`] are prefilled again.
    pub fn rewind(&mut self, len: usize) -> Result<()> {
        let again = self.tokens[self.rewind_point(len)..len.min(self.tokens.len())].to_vec();
        self.go_back(len);
        if again.is_empty() { Ok(()) } else { self.feed(&again) }
    }

    /// Goes back to the rewind point for `len`, which takes no work until the next step.
    pub(crate) fn go_back(&mut self, len: usize) {
        let point = self.rewind_point(len);
        self.tokens.truncate(point);
        self.cut_caches(point);
    }

    fn cut_caches(&mut self, point: usize) {
        let had = std::mem::replace(&mut self.cached, point);
        self.saving = Saving::default();
        let saved = self.checkpoints.go_back(had, point).cloned().map(Restoring::new);
        self.restoring = saved.or(self.restoring.take().filter(|_| point > 0));
    }

    /// The longest length, up to `len`, that it can be rewound to without prefilling anything again.
    ///
    /// That is `len` for most models. Recurrent state, and a sliding window that has moved on by more than a batch, go
    /// back only to a [checkpoint](Self::checkpoint).
    pub fn rewind_point(&self, len: usize) -> usize {
        self.checkpoints.nearest(self.cached, len)
    }

    /// Makes its present length one that it can be rewound to. It keeps the last few: see [`crate::Plan::checkpoints`].
    /// [`Self::generate`] does this near the end of each prompt.
    pub fn checkpoint(&mut self) {
        self.checkpoints.want(self.cached);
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
        let vocabulary = self.model.vocabulary();
        let goal = |fed, count| Goal::Logits((first.saturating_sub(fed)..count).collect());
        self.feed_steps(tokens, goal, |rows| rows.chunks_exact(vocabulary).for_each(&mut each))
    }

    /// How many of its tokens the caches have.
    pub(super) fn cached(&self) -> usize {
        self.cached
    }

    /// How many cached tokens are valid for a text of `len` tokens. Phi-3 rotates all of a text by other factors once
    /// it is long.
    pub(super) fn cached_for(&self, len: usize) -> usize {
        if self.is_long == self.model.is_long(len) { self.cached } else { 0 }
    }

    /// Empties the caches if they do not serve a text of `len` tokens.
    pub(super) fn aim_at(&mut self, len: usize) {
        if self.is_long != self.model.is_long(len) {
            self.is_long = !self.is_long;
            self.cut_caches(0);
        }
    }

    /// Prefills those of its tokens that the caches lack, for a text that will have `more` tokens after them.
    fn prepare_for(&mut self, more: usize) -> Result<()> {
        self.aim_at(self.tokens.len() + more);
        let uncached = self.tokens[self.cached..].to_vec();
        self.prefill(&uncached, |_, _| Goal::Logits(Vec::new()), |_| ())
    }

    /// Feeds it `tokens` step by step. `goal` is told how many of them came before a step, and how many are in it.
    pub(super) fn feed_steps(
        &mut self,
        tokens: &[u32],
        goal: impl Fn(usize, usize) -> Goal,
        each: impl FnMut(&[f32]),
    ) -> Result<()> {
        self.model.admit(self.tokens.len(), tokens)?;
        self.prepare_for(tokens.len())?;
        self.prefill(tokens, goal, each)
    }

    /// As [`Self::feed_steps`], for the `tokens` that follow the cached ones.
    fn prefill(
        &mut self,
        tokens: &[u32],
        goal: impl Fn(usize, usize) -> Goal,
        mut each: impl FnMut(&[f32]),
    ) -> Result<()> {
        let (model, mut fed) = (self.model.clone(), 0);
        while fed < tokens.len() {
            self.canceller.check()?;
            let runner = &mut *model.runner();
            let cut = Cut::new(runner, &[(self.cached, &tokens[fed..])], usize::MAX)?;
            let count = cut.counts[0];
            cut.toward(goal(fed, count), runner).run(runner, &mut [self], &mut each)?;
            fed += count;
        }
        Ok(())
    }

    /// The sequence of its next `tokens` positions. A step on it does not change the session until [`Self::commit`].
    pub(super) fn begin(&mut self, runner: &mut Runner, tokens: usize) -> Poll<Result<Sequence<'_, Caches>>> {
        ready!(self.restore(runner))?;
        let (cache, position, bank) = (self.caches.as_mut().expect("not dropped"), self.cached, self.bank);
        cache.set_long(self.is_long);
        let save = || runner.save(cache, bank, &mut self.saving).map_ok(Arc::new);
        ready!(self.checkpoints.before_step(position, tokens, save))?;
        Poll::Ready(Ok(Sequence { cache, position, tokens, bank }))
    }

    pub(super) fn commit(&mut self, tokens: &[u32]) {
        self.tokens.extend(tokens.iter().skip(self.tokens.len() - self.cached));
        self.cached += tokens.len();
        self.bank = 1 - self.bank;
        self.saving = Saving::default();
    }

    fn restore(&mut self, runner: &mut Runner) -> Poll<Result<()>> {
        if let (Some(restoring), Some(caches)) = (&mut self.restoring, &mut self.caches) {
            ready!(runner.restore(caches, self.bank, restoring))?;
        }
        self.restoring = None;
        Poll::Ready(Ok(()))
    }

    pub(super) fn caches(&mut self) -> &mut Caches {
        self.caches.as_mut().expect("not dropped")
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        *self.model.spare_caches() = self.caches.take();
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").field("tokens", &self.tokens.len()).finish_non_exhaustive()
    }
}
