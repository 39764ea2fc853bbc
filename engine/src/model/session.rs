//! One conversation's tokens and cache.

use std::fmt;
use std::sync::Arc;

use super::Model;
use super::runner::Caches;
use crate::program::Sequence;
use crate::{Error, Result};

/// The tokens that a model has read so far, and its cache of them. A call that fails keeps the steps that it finished.
pub struct Session {
    pub(super) model: Model,
    /// Taken only on drop.
    caches: Option<Caches>,
    pub(super) tokens: Vec<u32>,
}

impl Model {
    /// A new, empty session. The plan has room for one; each further one allocates another cache.
    pub fn session(&self) -> Result<Session> {
        Ok(Session { model: self.clone(), caches: Some(self.runner().new_caches()?), tokens: Vec::new() })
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
            let limit = self.runner().step_limit(deepest, wanted)?;

            let (mut tokens, mut rows, mut sequences) = (Vec::new(), Vec::new(), Vec::new());
            for (session, own) in &mut unfed {
                let count = own.len().min(limit - tokens.len());
                tokens.extend_from_slice(&own[..count]);
                rows.extend((count == own.len()).then(|| tokens.len() - 1));
                sequences.extend((count > 0).then(|| session.sequence(count)));
            }
            let counts: Vec<_> = sequences.iter().map(|sequence| sequence.tokens).collect();
            self.runner().logits(&tokens, &mut sequences, &rows, |logits| all.push(logits.to_vec()))?;
            for ((session, own), count) in unfed.iter_mut().zip(counts) {
                session.tokens.extend(own.split_off(..count).into_iter().flatten());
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

    /// Forgets all but its first `len` tokens.
    pub fn rewind(&mut self, len: usize) {
        self.tokens.truncate(len);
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
        self.in_steps(tokens, |session, step, _| {
            let rows: Vec<_> = (first.saturating_sub(session.tokens.len())..step.len()).collect();
            let model = session.model.clone();
            model.runner().logits(step, &mut [session.sequence(step.len())], &rows, |logits| each(logits))
        })
    }

    /// Cuts `tokens` into steps. `run` is given each, and whether it is the last.
    pub(super) fn in_steps(
        &mut self,
        tokens: &[u32],
        mut run: impl FnMut(&mut Self, &[u32], bool) -> Result<()>,
    ) -> Result<()> {
        self.admit(tokens)?;
        let end = self.tokens.len() + tokens.len();
        for mut batch in tokens.chunks(self.model.plan().batch) {
            while !batch.is_empty() {
                let limit = self.model.runner().step_limit(self.tokens.len(), batch.len())?;
                let (step, rest) = batch.split_at(limit);
                run(self, step, self.tokens.len() + step.len() == end)?;
                self.tokens.extend_from_slice(step);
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

    /// Its next `tokens` positions.
    pub(super) fn sequence(&mut self, tokens: usize) -> Sequence<'_, Caches> {
        Sequence { cache: self.caches.as_mut().expect("not dropped"), position: self.tokens.len(), tokens }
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
