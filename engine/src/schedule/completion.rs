//! A prompt and the tokens that have been generated after it.

use super::draft::MAX_DRAFT;
use super::{Drafts, Limits};
use crate::program::Outcome;
use crate::sample::{Draw, MAX_LISTED_TOKENS, Masking};
use crate::state::{REWRITTEN_TOKENS, SequenceState};
use crate::{Error, Result, Sampling};

/// A prompt and the tokens that have been generated after it. Its sequence has cached a prefix of them.
pub struct Completion {
    tokens: Vec<u32>,
    prompt_len: usize,
    limit: usize,
    context: usize,
    vocabulary: usize,
    pub rules: Sampling,
    suppressed: Vec<u32>,
    /// What is guessed to follow its tokens.
    draft: Vec<u32>,
    /// Whether a batch has verified its last token and the draft, so that their rows wait to be committed.
    is_verified: bool,
    pub drafts: Drafts,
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
        let (prompt_len, &Limits { context, vocabulary, .. }) = (prompt.len(), limits);
        let (draft, is_verified, drafts, mark) = Default::default();
        let (tokens, suppressed) = (prompt, limits.suppressed.clone());
        Ok(Self { tokens, prompt_len, limit, context, vocabulary, rules, suppressed, draft, is_verified, drafts, mark })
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

    /// Whether the step after the next can be queued now: all that is cached will still serve, and an executor samples.
    pub fn can_run_ahead(&self, state: &SequenceState) -> bool {
        state.cached_for(self.len() + 1) == self.len() && !self.has_long_draws()
    }

    /// Whether its next draws, a draft's included, may list more tokens than an executor takes. The host then samples.
    pub fn has_long_draws(&self) -> bool {
        self.rules.penalty_window().min(self.len() + MAX_DRAFT) + self.suppressed.len() > MAX_LISTED_TOKENS
    }

    /// The tokens that the next step may take. Recurrent state exists only between steps, so a step stops at its
    /// checkpoint.
    pub fn unfed(&self, state: &SequenceState) -> &[u32] {
        let stop = self.mark.filter(|&mark| mark > state.cached() && state.is_recurrent());
        &self.tokens[state.cached()..stop.unwrap_or(self.len())]
    }

    /// The draw for the token that follows its own tokens and `unseen` more, which only a GPU knows yet.
    pub fn draw(&self, unseen: usize) -> Draw {
        Draw { suppressed: self.suppressed.clone(), ..Draw::after(self.rules, &self.tokens, unseen) }
    }

    /// The draw for the token that follows its own tokens and then `draft`.
    pub fn draw_after(&self, draft: &[u32]) -> Draw {
        Draw { suppressed: self.suppressed.clone(), ..Draw::after_draft(self.rules, &self.tokens, draft) }
    }

    /// The longest draft that stays within its limit and its context, and changes no factor of RoPE's.
    pub fn room_for_draft(&self, state: &SequenceState) -> usize {
        let most = (self.limit - self.generated().len() - 1).min(self.context - self.len()).min(MAX_DRAFT);
        let is_alike = |depth: &usize| state.pools().is_long(self.len() + depth) == state.pools().is_long(self.len());
        (1..=most).take_while(is_alike).count()
    }

    pub fn draft(&self) -> &[u32] {
        &self.draft
    }

    /// A drafter's vocabulary may have more padding than the model's, so the draft ends before any such token.
    pub fn set_draft(&mut self, mut draft: Vec<u32>) {
        draft.truncate(draft.iter().take_while(|&&token| (token as usize) < self.vocabulary).count());
        (self.draft, self.is_verified) = (draft, false);
    }

    /// Notes that a batch has been submitted with the first `depth` tokens of the draft.
    pub fn verify(&mut self, depth: usize) {
        self.draft.truncate(depth);
        self.is_verified = depth > 0;
        self.drafts.drafted += depth;
    }

    /// Whether its last token was drafted too, so that the batch's next outcome is what follows it.
    pub fn has_next_outcome(&self) -> bool {
        self.is_verified
    }

    /// Appends the next token. Logits come for long draws, and for a mask, which cannot forbid the `spared` tokens.
    pub fn accept(
        &mut self,
        outcome: Outcome,
        state: &mut SequenceState,
        masking: Option<&mut Masking<'_>>,
        spared: &[u32],
    ) -> Result<u32> {
        // A row of a guess is committed only now, so that the sequence never has a token that its caller has not seen.
        if self.is_verified {
            self.drafts.accepted += usize::from(state.is_within_a_guess());
            state.commit(&self.tokens[self.len() - 1..]);
        }
        let token = match (outcome, masking) {
            (Outcome::Token(token), _) => token,
            (Outcome::Logits(mut logits), Some(masking)) => masking.sample(&self.draw(0), &mut logits, spared)?,
            (Outcome::Logits(mut logits), None) => self.draw(0).sample(&mut logits),
            _ => unreachable!("a completion wants a token or logits"),
        };
        self.tokens.push(token);
        if self.draft.first() == Some(&token) {
            self.draft.remove(0);
        } else {
            self.set_draft(Vec::new());
        }
        Ok(token)
    }
}
