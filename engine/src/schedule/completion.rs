//! A prompt and the tokens that have been generated after it.

use super::Limits;
use crate::program::Outcome;
use crate::sample::{Draw, Masking};
use crate::state::{REWRITTEN_TOKENS, SequenceState};
use crate::{Error, Result, Sampling};

/// A prompt and the tokens that have been generated after it. Its sequence has cached a prefix of them.
pub struct Completion {
    tokens: Vec<u32>,
    prompt_len: usize,
    limit: usize,
    context: usize,
    rules: Sampling,
    /// The next length at which its sequence is to get a checkpoint.
    pub mark: Option<usize>,
}

impl Completion {
    pub fn new(limits: &Limits, prompt: Vec<u32>, rules: Sampling, limit: usize) -> Result<Self> {
        if limits.pooling.is_some() {
            return Err(Error::Unsupported("use of the model: it makes embeddings and not text".into()));
        }
        rules.validate()?;
        limits.admit(0, &prompt)?;
        Ok(Self { prompt_len: prompt.len(), tokens: prompt, limit, context: limits.context, rules, mark: None })
    }

    /// The length of its prompt without the end, which the next turn's prompt may not have.
    pub fn unchanging_len(&self) -> usize {
        self.prompt_len.saturating_sub(REWRITTEN_TOKENS)
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub fn prompt(&self) -> &[u32] {
        &self.tokens[..self.prompt_len]
    }

    pub fn generated(&self) -> &[u32] {
        &self.tokens[self.prompt_len..]
    }

    /// How many tokens it has, the prompt's included.
    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    pub fn is_at_limit(&self) -> bool {
        self.generated().len() == self.limit
    }

    /// Whether the next token is its last, by its limit or by the context.
    pub fn is_one_from_its_end(&self) -> bool {
        self.generated().len() + 1 == self.limit || self.len() == self.context
    }

    /// Fails if the last token has no place in the context, so that no other can follow.
    pub fn check_room(&self) -> Result<()> {
        let (needed, context) = (self.len(), self.context);
        if needed > context { Err(Error::ContextFull { needed, context }) } else { Ok(()) }
    }

    /// Whether its sequence has more than one of its tokens left to cache.
    pub fn is_prefilling(&self, state: &SequenceState) -> bool {
        self.len() > state.cached_for(self.len()) + 1
    }

    /// Whether all that its sequence has cached will still serve after the next token.
    pub fn can_run_ahead(&self, state: &SequenceState) -> bool {
        state.cached_for(self.len() + 1) == self.len()
    }

    /// The tokens that the next step may take. Recurrent state exists only between steps, so a step stops at its
    /// checkpoint.
    pub fn unfed(&self, state: &SequenceState) -> &[u32] {
        let stop = self.mark.filter(|&mark| mark > state.cached() && state.is_recurrent());
        &self.tokens[state.cached()..stop.unwrap_or(self.len())]
    }

    /// The draw for the token that follows its own tokens and `unseen` more, which only a GPU knows yet.
    pub fn draw(&self, unseen: usize) -> Draw {
        Draw::after(self.rules, &self.tokens, unseen)
    }

    /// Appends the next token. Logits come only for a mask, which cannot forbid the `spared` tokens.
    pub fn accept(&mut self, outcome: Outcome, masking: Option<&mut Masking<'_>>, spared: &[u32]) -> Result<u32> {
        let token = match (outcome, masking) {
            (Outcome::Token(token), _) => token,
            (Outcome::Logits(mut logits), Some(masking)) => masking.sample(&self.draw(0), &mut logits, spared)?,
            _ => unreachable!("a completion wants a token, or logits for its mask"),
        };
        self.tokens.push(token);
        Ok(token)
    }
}
