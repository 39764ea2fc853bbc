//! Generating tokens one after another.

use super::Session;
use super::runner::Picking;
use crate::sample::Draw;
use crate::{Result, Sampling};

/// The tokens that a model writes. It ends after its limit or an error, and does not know end tokens: stop at one.
///
/// Afterwards the session has the prompt and every token yielded but the last.
#[must_use = "nothing is generated until it is iterated"]
pub struct Generation<'a> {
    session: &'a mut Session,
    rules: Sampling,
    /// What the next token follows from, beside the session: the prompt, then the token last yielded.
    unfed: Vec<u32>,
    /// The step on `unfed`, if it was queued before the host knew that token.
    ahead: Option<Picking>,
    remaining: usize,
}

impl Session {
    /// Reads `prompt`, then yields up to `limit` tokens.
    pub fn generate(&mut self, prompt: &[u32], rules: &Sampling, limit: usize) -> Result<Generation<'_>> {
        rules.validate()?;
        self.admit(prompt)?;
        Ok(Generation { session: self, rules: *rules, unfed: prompt.to_vec(), ahead: None, remaining: limit })
    }
}

impl Generation<'_> {
    fn advance(&mut self) -> Result<u32> {
        let model = self.session.model.clone();
        let picking = match self.ahead.take() {
            Some(picking) => {
                self.session.tokens.extend_from_slice(&self.unfed);
                picking
            }
            None => self.read_unfed()?,
        };
        let (known, mut runner) = (&self.session.tokens, model.runner());
        if self.remaining > 0 && known.len() < model.plan().context {
            let recent = last(known, self.rules.penalty_window().saturating_sub(1)).to_vec();
            let draw = Draw { rules: &self.rules, recent: &recent, noise: self.rules.noise(known.len() + 1) };
            self.ahead = runner.pick_ahead(self.session.sequence(1), &draw)?;
        }
        let token = runner.finish(picking)?;
        self.unfed = vec![token];
        Ok(token)
    }

    fn read_unfed(&mut self) -> Result<Picking> {
        let model = self.session.model.clone();
        let window = self.rules.penalty_window();
        let recent = [last(&self.session.tokens, window), last(&self.unfed, window)].concat();
        let noise = self.rules.noise(self.session.tokens.len() + self.unfed.len());
        let draw = Draw { rules: &self.rules, recent: last(&recent, window), noise };
        let mut picking = None;
        self.session.in_steps(&self.unfed, |session, step, is_last| {
            let sequence = session.sequence(step.len());
            if !is_last {
                return model.runner().logits(step, &mut [sequence], &[], |_| ());
            }
            picking = Some(model.runner().pick(step, sequence, &draw)?);
            Ok(())
        })?;
        Ok(picking.expect("there was a last step"))
    }
}

fn last(tokens: &[u32], count: usize) -> &[u32] {
    &tokens[tokens.len().saturating_sub(count)..]
}

impl Iterator for Generation<'_> {
    type Item = Result<u32>;

    fn next(&mut self) -> Option<Result<u32>> {
        self.remaining = self.remaining.checked_sub(1)?;
        Some(self.advance().inspect_err(|_| self.remaining = 0))
    }
}

impl Drop for Generation<'_> {
    fn drop(&mut self) {
        if let Some(unwanted) = self.ahead.take() {
            // Nobody is left to tell. A lost device is reported by the next step.
            let _ = self.session.model.runner().finish(unwanted);
        }
    }
}
