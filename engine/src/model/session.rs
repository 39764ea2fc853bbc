//! One conversation's tokens and cache.

use std::fmt;
use std::sync::Arc;

use super::Model;
use super::checkpoints::Checkpoints;
use super::runner::{Caches, Runner, Snapshots};
use crate::program::Sequence;
use crate::{Error, Result};

/// The tokens that a model has read so far, and its cache of them. A call that fails keeps the steps that it finished.
pub struct Session {
    pub(super) model: Model,
    /// Taken only on drop.
    caches: Option<Caches>,
    tokens: Vec<u32>,
    /// The bank that has the recurrent state after `tokens`.
    bank: usize,
    pub(super) checkpoints: Checkpoints<Snapshots>,
}

impl Model {
    /// A new, empty session. The plan has room for one; each further one allocates another cache.
    pub fn session(&self) -> Result<Session> {
        let caches = Some(self.runner().new_caches()?);
        let checkpoints = Checkpoints::new(self.0.reach, self.plan().checkpoints.unwrap_or(0));
        Ok(Session { model: self.clone(), caches, tokens: Vec::new(), bank: 0, checkpoints })
    }

    /// Feeds several of its sessions together, and returns the logits after each one's last token. That is one pass
    /// over the weights, unless the tokens are more than a batch or than the GPU can safely take at once.
    pub fn step(&self, feeds: &mut [(&mut Session, &[u32])]) -> Result<Vec<Vec<f32>>> {
        for (session, tokens) in &*feeds {
            if !Arc::ptr_eq(&session.model.0, &self.0) {
                return Err(Error::InvalidOption("a session belongs to another model".into()));
            }
            session.admit(tokens)?;
        }
        let mut unfed: Vec<_> = feeds.iter_mut().map(|(session, tokens)| (&mut **session, *tokens)).collect();
        let mut all = Vec::new();
        while !unfed.is_empty() {
            let deepest = unfed.iter().map(|(session, _)| session.tokens.len()).max().unwrap_or(0);
            let wanted = unfed.iter().map(|(_, tokens)| tokens.len()).sum::<usize>().min(self.plan().batch);
            let mut runner = self.runner();
            let limit = runner.step_limit(deepest, wanted)?;

            let (mut tokens, mut rows, mut sequences) = (Vec::new(), Vec::new(), Vec::new());
            for (session, own) in &mut unfed {
                let count = own.len().min(limit - tokens.len());
                tokens.extend_from_slice(&own[..count]);
                rows.extend((count == own.len()).then(|| tokens.len() - 1));
                sequences.extend((count > 0).then(|| session.begin(&mut runner, count)).transpose()?);
            }
            let counts: Vec<_> = sequences.iter().map(|sequence| sequence.tokens).collect();
            runner.logits(&tokens, &mut sequences, &rows, |logits| all.push(logits.to_vec()))?;
            for ((session, own), count) in unfed.iter_mut().zip(counts) {
                session.commit(own.split_off(..count).unwrap_or_default());
            }
            unfed.retain(|(_, own)| !own.is_empty());
        }
        Ok(all)
    }
}

impl Session {
    /// What it has been fed.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// Forgets all but its first `len` tokens. Those after [`Self::rewind_point`] are read again.
    pub fn rewind(&mut self, len: usize) -> Result<()> {
        let (had, point) = (self.tokens.len(), self.rewind_point(len));
        let again = self.tokens[point..len.min(had)].to_vec();
        self.tokens.truncate(point);
        if let Some(saved) = self.checkpoints.go_back(had, point) {
            let restored = self.model.runner().restore(self.caches.as_mut().expect("not dropped"), self.bank, saved);
            if restored.is_err() {
                // Its state is now partly of one time and partly of another.
                return self.rewind(0).and(restored);
            }
        }
        if again.is_empty() { Ok(()) } else { self.feed(&again) }
    }

    /// The longest length, up to `len`, that it can be rewound to without reading anything again.
    ///
    /// That is `len` for most models. Recurrent state, and a sliding window that has moved on by more than a batch, go
    /// back only to a [checkpoint](Self::checkpoint).
    pub fn rewind_point(&self, len: usize) -> usize {
        self.checkpoints.nearest(self.tokens.len(), len)
    }

    /// Makes its present length one that it can be rewound to. It keeps the last few: see [`crate::Plan::checkpoints`].
    /// [`Self::generate`] does this near the end of each prompt.
    pub fn checkpoint(&mut self) {
        self.checkpoints.want(self.tokens.len());
    }

    /// Reads `tokens`, and computes no logits.
    pub fn feed(&mut self, tokens: &[u32]) -> Result<()> {
        self.logits_from(tokens, tokens.len(), |_| ())
    }

    /// Reads `tokens`, and returns the logits of the token after them.
    pub fn logits(&mut self, tokens: &[u32]) -> Result<Vec<f32>> {
        let mut last = Vec::new();
        self.logits_from(tokens, tokens.len().saturating_sub(1), |logits| last = logits.to_vec())?;
        Ok(last)
    }

    /// Reads `tokens`, and gives `each` the logits after every one from `tokens[first]` on. The model is busy
    /// meanwhile, so `each` must not use it.
    pub fn logits_from(&mut self, tokens: &[u32], first: usize, mut each: impl FnMut(&[f32])) -> Result<()> {
        let first = self.tokens.len().saturating_add(first);
        self.in_steps(tokens, |runner, sequence, step, _| {
            let rows: Vec<_> = (first.saturating_sub(sequence.position)..step.len()).collect();
            runner.logits(step, &mut [sequence], &rows, |logits| each(logits))
        })
    }

    /// Cuts `tokens` into steps. `run` is given each, and whether it is the last.
    pub(super) fn in_steps(
        &mut self,
        tokens: &[u32],
        mut run: impl FnMut(&mut Runner, Sequence<'_, Caches>, &[u32], bool) -> Result<()>,
    ) -> Result<()> {
        self.admit(tokens)?;
        let (model, end) = (self.model.clone(), self.tokens.len() + tokens.len());
        for mut batch in tokens.chunks(model.plan().batch) {
            while !batch.is_empty() {
                let mut runner = model.runner();
                let (step, rest) = batch.split_at(runner.step_limit(self.tokens.len(), batch.len())?);
                let sequence = self.begin(&mut runner, step.len())?;
                let is_last = sequence.position + step.len() == end;
                run(&mut runner, sequence, step, is_last)?;
                self.commit(step);
                batch = rest;
            }
        }
        Ok(())
    }

    /// Refuses what the executors must never see.
    pub(super) fn admit(&self, tokens: &[u32]) -> Result<()> {
        let (needed, context) = (self.tokens.len() + tokens.len(), self.model.plan().context);
        let vocabulary = self.model.vocabulary();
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

    /// Its next `tokens` positions, for a step that counts for nothing until [`Self::commit`].
    pub(super) fn begin(&mut self, runner: &mut Runner, tokens: usize) -> Result<Sequence<'_, Caches>> {
        let (cache, position, bank) = (self.caches.as_mut().expect("not dropped"), self.tokens.len(), self.bank);
        self.checkpoints.before_step(position, tokens, || runner.save(cache, bank))?;
        Ok(Sequence { cache, position, tokens, bank })
    }

    pub(super) fn commit(&mut self, tokens: &[u32]) {
        self.tokens.extend_from_slice(tokens);
        self.bank = 1 - self.bank;
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.model.runner().spare = self.caches.take();
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").field("tokens", &self.tokens.len()).finish_non_exhaustive()
    }
}
