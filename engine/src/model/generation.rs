//! Generating tokens one after another.

use super::Session;
use super::runner::Picking;
use crate::program::OUTPUT_ROWS;
use crate::sample::Draw;
use crate::{Result, Sampling};

/// How far before a prompt's end its checkpoint is. A chat template may rewrite the opening of the last answer, which is
/// a few tokens, and this many take just one more pass of the decoding kernels.
const REWRITTEN: usize = OUTPUT_ROWS;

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
                self.session.commit(&self.unfed);
                picking
            }
            None => self.read_unfed()?,
        };
        let (known, mut runner) = (self.session.tokens(), model.runner());
        if self.remaining > 0 && known.len() < model.plan().context {
            let recent = last(known, self.rules.penalty_window().saturating_sub(1)).to_vec();
            let draw = Draw { rules: &self.rules, recent: &recent, noise: self.rules.noise(known.len() + 1) };
            let sequence = self.session.begin(&mut runner, 1)?;
            self.ahead = runner.pick_ahead(sequence, &draw)?;
        }
        let token = runner.finish(picking)?;
        self.unfed = vec![token];
        Ok(token)
    }

    fn read_unfed(&mut self) -> Result<Picking> {
        if self.unfed.len() > 1 {
            self.mark_prompt()?;
        }
        let window = self.rules.penalty_window();
        let recent = [last(self.session.tokens(), window), last(&self.unfed, window)].concat();
        let noise = self.rules.noise(self.session.tokens().len() + self.unfed.len());
        let draw = Draw { rules: &self.rules, recent: last(&recent, window), noise };
        let mut picking = None;
        self.session.in_steps(&self.unfed, |runner, sequence, step, is_last| {
            if !is_last {
                return runner.logits(step, &mut [sequence], &[], |_| ());
            }
            picking = Some(runner.pick(step, sequence, &draw)?);
            Ok(())
        })?;
        Ok(picking.expect("there was a last step"))
    }

    fn mark_prompt(&mut self) -> Result<()> {
        let kept = self.unfed.len().saturating_sub(REWRITTEN);
        let len = self.session.tokens().len() + kept;
        // Recurrent state exists only between steps.
        if self.session.model.0.reach.recurrent && kept > 0 {
            self.session.feed(self.unfed.drain(..kept).as_slice())?;
        }
        self.session.checkpoints.want(len);
        Ok(())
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
