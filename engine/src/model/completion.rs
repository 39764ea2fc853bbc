//! A prompt and the tokens that have been generated after it.

use super::pass::Pass;
use super::{Model, Session};
use crate::program::MAX_MATVEC_TOKENS;
use crate::sample::{Draw, Masking, require_finite};
use crate::{Error, Result, Sampling};

/// How many tokens before a prompt's end its checkpoint is. A chat template may rewrite the opening of the last answer,
/// which is a few tokens, and this many take just one more pass of the mat-vec kernels to prefill again.
pub const REWRITTEN_TOKENS: usize = MAX_MATVEC_TOKENS;

/// A prompt and the tokens that have been generated after it. Its session has cached a prefix of them.
pub struct Completion {
    pub(super) tokens: Vec<u32>,
    prompt_len: usize,
    pub(super) limit: usize,
    rules: Sampling,
    /// The length at which its session is to get a checkpoint, until that has been asked for.
    mark: Option<usize>,
    /// The pass on the last token, if it was queued before the host knew that token.
    pub(super) ahead: Option<Pass>,
}

/// Where a completion's next token may be sampled.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SampleOn {
    /// The host samples, because a mask must see the logits.
    Host,
    /// The GPU samples if it has the output stage, and otherwise the host does.
    Any,
    /// The GPU samples, and the next decode step is queued before this token is read back.
    AnyAndAhead,
}

/// What a step gives a completion whose tokens are all cached: a token that a GPU sampled, or logits for the host.
pub enum NextToken {
    Token(u32),
    Logits(Vec<f32>),
}

impl Completion {
    pub fn new(model: &Model, prompt: Vec<u32>, rules: Sampling, limit: usize) -> Result<Self> {
        if model.pooling().is_some() {
            return Err(Error::Unsupported("use of the model: it makes embeddings and not text".into()));
        }
        rules.validate()?;
        model.admit(0, &prompt)?;
        Ok(Self { prompt_len: prompt.len(), tokens: prompt, limit, rules, mark: None, ahead: None })
    }

    /// Starts on a `session` that has cached a prefix of the prompt, short of its last token. The checkpoint is at a
    /// multiple of `block`, where a later request can use it.
    pub fn start_on(&mut self, session: &mut Session, block: usize) {
        session.aim_at(self.prompt_len);
        let (had, unchanging) = (session.cached(), self.prompt_len.saturating_sub(REWRITTEN_TOKENS));
        self.mark = (self.prompt_len > had + 1).then(|| had.max(unchanging / block * block));
    }

    pub fn prompt(&self) -> &[u32] {
        &self.tokens[..self.prompt_len]
    }

    pub fn generated(&self) -> &[u32] {
        &self.tokens[self.prompt_len..]
    }

    pub fn is_at_limit(&self) -> bool {
        self.generated().len() == self.limit
    }

    /// Fails if the last token has no place in the context, so that no other can follow.
    pub fn check_room(&self, model: &Model) -> Result<()> {
        let (needed, context) = (self.tokens.len(), model.plan().context);
        if needed > context { Err(Error::ContextFull { needed, context }) } else { Ok(()) }
    }

    /// Whether its next decode step is already queued. If so, it must have the next round to itself.
    pub fn is_ahead(&self) -> bool {
        self.ahead.is_some()
    }

    /// Abandons the decode step that was queued ahead.
    pub fn forget_ahead(&mut self) {
        self.ahead = None;
    }

    /// Whether `session` has more than one of its tokens left to cache.
    pub fn is_prefilling(&self, session: &Session) -> bool {
        self.tokens.len() > session.cached_for(self.tokens.len()) + 1
    }

    /// Appends the next token, after sampling it if `next` is logits. A mask cannot forbid the `spared` tokens.
    pub fn accept(&mut self, next: NextToken, masking: Option<&mut Masking<'_>>, spared: &[u32]) -> Result<u32> {
        if let NextToken::Logits(logits) = &next {
            require_finite(logits)?;
        }
        let token = match (next, masking) {
            (NextToken::Token(token), _) => token,
            (NextToken::Logits(mut logits), None) => self.draw(0).sample(&mut logits),
            (NextToken::Logits(mut logits), Some(masking)) => masking.sample(&self.draw(0), &mut logits, spared)?,
        };
        self.tokens.push(token);
        Ok(token)
    }

    /// The draw for the token that follows its own tokens and `unseen` more, which only the GPU knows yet.
    pub(super) fn draw(&self, unseen: usize) -> Draw<'_> {
        let known = self.rules.penalty_window().saturating_sub(unseen).min(self.tokens.len());
        let recent = &self.tokens[self.tokens.len() - known..];
        Draw { rules: &self.rules, recent, noise: self.rules.noise(self.tokens.len() + unseen) }
    }

    /// The tokens that the next step may take. Recurrent state exists only between steps, so a step stops at its
    /// checkpoint.
    pub(super) fn unfed(&mut self, session: &mut Session) -> &[u32] {
        let (len, is_recurrent) = (session.cached(), session.model.0.rewind_limits.recurrent);
        if let Some(mark) = self.mark.take_if(|mark| *mark == len || !is_recurrent) {
            session.checkpoints.want(mark);
        }
        &self.tokens[len..self.mark.unwrap_or(self.tokens.len())]
    }
}
