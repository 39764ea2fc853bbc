//! A prompt and the tokens that have been generated after it.

use super::pass::Pass;
use super::{Model, Session};
use crate::program::MAX_MATVEC_TOKENS;
use crate::sample::{Draw, Masking, require_finite};
use crate::{Error, Result, Sampling};

/// How far before a prompt's end its checkpoint is. A chat template may rewrite the opening of the last answer, which is
/// a few tokens, and this many take just one more pass of the decoding kernels.
pub const REWRITTEN_TOKENS: usize = MAX_MATVEC_TOKENS;

/// A prompt and what has been written after it. Its session has a beginning of that.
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

/// Who may pick a draft's next token.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SampleOn {
    /// A mask must see the logits.
    Host,
    Any,
    /// And the token after it too, so that the GPU need never wait for the host.
    AnyAndAhead,
}

/// What a round gives a draft that it has read to the end.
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

    /// `session` has some of the prompt's beginning, and not its last token. The checkpoint is at a multiple of `block`,
    /// where a later request can use it.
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

    /// Then it must have the next round to itself.
    pub fn is_ahead(&self) -> bool {
        self.ahead.is_some()
    }

    /// The pass that was queued ahead counts for nothing.
    pub fn forget_ahead(&mut self) {
        self.ahead = None;
    }

    /// Whether more than one token is left for `session` to read.
    pub fn is_prefilling(&self, session: &Session) -> bool {
        self.tokens.len() > session.cached_for(self.tokens.len()) + 1
    }

    /// Writes the next token. A mask has no say in the `spared` ones.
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

    /// For the token after its own and `unseen` more.
    pub(super) fn draw(&self, unseen: usize) -> Draw<'_> {
        let known = self.rules.penalty_window().saturating_sub(unseen).min(self.tokens.len());
        let recent = &self.tokens[self.tokens.len() - known..];
        Draw { rules: &self.rules, recent, noise: self.rules.noise(self.tokens.len() + unseen) }
    }

    /// What the next step may read. Recurrent state exists only between steps, so a step stops at its checkpoint.
    pub(super) fn unfed(&mut self, session: &mut Session) -> &[u32] {
        let (len, is_recurrent) = (session.cached(), session.model.0.rewind_limits.recurrent);
        if let Some(mark) = self.mark.take_if(|mark| *mark == len || !is_recurrent) {
            session.checkpoints.want(mark);
        }
        &self.tokens[len..self.mark.unwrap_or(self.tokens.len())]
    }
}
