//! A prompt and the tokens that have been generated after it.

use super::Limits;
use crate::program::{MATVEC_TILE, Outcome};
use crate::sample::{Draw, Masking};
use crate::state::SequenceState;
use crate::{Error, Result, Sampling};

/// How many tokens before a prompt's end its checkpoint is. A chat template may rewrite the opening of the last answer,
/// which is a few tokens, and this many take just one more pass of the mat-vec kernels to prefill again.
pub const REWRITTEN_TOKENS: usize = MATVEC_TILE;

/// A prompt and the tokens that have been generated after it. Its sequence has cached a prefix of them.
pub struct Completion {
    tokens: Vec<u32>,
    prompt_len: usize,
    limit: usize,
    context: usize,
    rules: Sampling,
    /// The length at which its sequence is to get a checkpoint, until that has been asked for.
    mark: Option<usize>,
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

    /// Starts on a sequence that has cached a prefix of the prompt, short of its last token. The checkpoint is at a
    /// multiple of `block`, where a later request can use it.
    pub fn start_on(&mut self, state: &mut SequenceState, block: usize) {
        state.aim_at(self.prompt_len);
        let (had, unchanging) = (state.cached(), self.prompt_len.saturating_sub(REWRITTEN_TOKENS));
        self.mark = (self.prompt_len > had + 1).then(|| had.max(unchanging / block * block));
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

    /// Readies its sequence for the next step, and asks for the checkpoint when it is time.
    pub fn aim(&mut self, state: &mut SequenceState) {
        state.aim_at(self.len());
        if let Some(mark) = self.mark.take_if(|mark| *mark == state.cached() || !state.is_recurrent()) {
            state.checkpoint(mark);
        }
    }

    /// The tokens that the next step may take. Recurrent state exists only between steps, so a step stops at its
    /// checkpoint.
    pub fn unfed(&self, state: &SequenceState) -> &[u32] {
        &self.tokens[state.cached()..self.mark.unwrap_or(self.len())]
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
