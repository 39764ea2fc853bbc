//! A prompt and the tokens that have been generated after it.

use std::collections::HashSet;
use std::ops::Range;

use super::draft::MAX_DRAFT;
use super::{Drafts, Limits};
use crate::program::Outcome;
use crate::sample::{Draw, Logprobs, MAX_LISTED_TOKENS, MAX_TOP_LOGPROBS, Masking, Scoring};
use crate::state::{REWRITTEN_TOKENS, SequenceState};
use crate::{Error, Result, Sampling};

/// A larger bias would change no more, and could overflow.
const LARGEST_BIAS: f32 = 1e25;

/// A prompt and the tokens that have been generated after it. Its sequence has cached a prefix of them.
pub struct Completion {
    tokens: Vec<u32>,
    prompt_len: usize,
    limit: usize,
    context: usize,
    vocabulary: usize,
    pub rules: Sampling,
    suppressed: Vec<u32>,
    bias: Vec<(u32, f32)>,
    scoring: Option<Scoring>,
    /// How many of the prompt's last tokens are yet to get their log-probabilities.
    unscored: usize,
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
            return Err(limits.misuse("text"));
        }
        rules.validate()?;
        limits.admit(0, &prompt)?;
        let (prompt_len, &Limits { context, vocabulary, .. }) = (prompt.len(), limits);
        let (bias, scoring, unscored, draft, is_verified, drafts, mark) = Default::default();
        let (tokens, suppressed) = (prompt, limits.suppressed.clone());
        Ok(Self {
            tokens,
            prompt_len,
            limit,
            context,
            vocabulary,
            rules,
            suppressed,
            bias,
            scoring,
            unscored,
            draft,
            is_verified,
            drafts,
            mark,
        })
    }

    /// As [`Request::logit_bias`](super::Request::logit_bias).
    pub fn set_bias(&mut self, bias: Vec<(u32, f32)>) -> Result<()> {
        let (vocabulary, mut forbidden) = (self.vocabulary, HashSet::<u32>::from_iter(self.suppressed.clone()));
        for (token, bias) in bias {
            if token as usize >= vocabulary {
                return Err(Error::NoSuchToken { token, vocabulary });
            } else if bias.is_nan() || bias == f32::INFINITY {
                return Err(Error::InvalidOption(format!("the bias of token {token} is {bias}")));
            }
            forbidden.extend(bias.is_infinite().then_some(token));
            self.bias.push((token, if bias.is_finite() { bias.clamp(-LARGEST_BIAS, LARGEST_BIAS) } else { bias }));
        }
        if forbidden.len() < vocabulary {
            Ok(())
        } else {
            Err(Error::InvalidOption("the bias forbids every token".into()))
        }
    }

    /// As [`Request::logprobs`](super::Request::logprobs), and if it `scores_prompt`, for the prompt too.
    pub fn set_scoring(&mut self, likeliest: Option<usize>, scores_prompt: bool) -> Result<()> {
        if let Some(count) = likeliest.filter(|&count| count > MAX_TOP_LOGPROBS) {
            return Err(Error::InvalidOption(format!(
                "{count} top logprobs were asked for; the most is {MAX_TOP_LOGPROBS}"
            )));
        }
        let possible = self.vocabulary - self.suppressed.len();
        let likeliest = likeliest.or(scores_prompt.then_some(0));
        self.scoring = likeliest.map(|count| Scoring { likeliest: count.min(possible), given: None });
        self.unscored = if scores_prompt { self.prompt_len - 1 } else { 0 };
        Ok(())
    }

    pub fn is_scoring_prompt(&self) -> bool {
        self.unscored > 0
    }

    /// The draws that score the prompt's tokens after these `positions`, but for those that have been scored.
    pub fn prompt_draws(&self, positions: Range<usize>) -> Vec<Draw> {
        let (first, likeliest) = (self.prompt_len - self.unscored, self.scoring.map_or(0, |scoring| scoring.likeliest));
        (first.max(positions.start + 1)..=positions.end).map(|at| Draw::given(self.tokens[at], likeliest)).collect()
    }

    pub fn accept_prompt_score(&mut self) {
        self.unscored -= 1;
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
        self.generated().len() == self.limit && !self.is_scoring_prompt()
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
        state.cached_for(self.len() + 1) == self.len() && !self.samples_on_host()
    }

    /// Whether the host must sample its next draws, a draft's included. An executor takes no bias and only so many tokens,
    /// and would score the logits after the penalties.
    pub fn samples_on_host(&self) -> bool {
        let recent = self.rules.penalty_window().min(self.len() + MAX_DRAFT);
        recent + self.suppressed.len() > MAX_LISTED_TOKENS
            || !self.bias.is_empty()
            || recent > 0 && self.scoring.is_some()
    }

    /// The tokens that the next step may take. Recurrent state exists only between steps, so a step stops at its
    /// checkpoint. One that scores the prompt samples nothing, so it stops before the last token. A view
    /// shares no step with text.
    pub fn unfed(&self, state: &SequenceState) -> &[u32] {
        let stop = self.mark.filter(|&mark| mark > state.cached() && state.is_recurrent()).unwrap_or(usize::MAX);
        let stop = stop.min(state.views.run_from(state.cached()).end);
        &self.tokens[state.cached()..stop.min(self.len() - usize::from(self.is_scoring_prompt()))]
    }

    /// The draw for the token that follows its own tokens and `unseen` more, which only a GPU knows yet.
    pub fn draw(&self, unseen: usize) -> Draw {
        Draw {
            suppressed: self.suppressed.clone(),
            scoring: self.scoring,
            ..Draw::after(self.rules, &self.tokens, unseen)
        }
    }

    /// The draw for the token that follows its own tokens and then `draft`.
    pub fn draw_after(&self, draft: &[u32]) -> Draw {
        Draw {
            suppressed: self.suppressed.clone(),
            scoring: self.scoring,
            ..Draw::after_draft(self.rules, &self.tokens, draft)
        }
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

    /// Appends the next token. A mask cannot forbid the `spared` tokens.
    pub fn accept(
        &mut self,
        outcome: Outcome,
        state: &mut SequenceState,
        masking: Option<&mut Masking<'_>>,
        spared: &[u32],
    ) -> Result<(u32, Option<Logprobs>)> {
        // A row of a guess is committed only now, so that the sequence never has a token that its caller has not seen.
        if self.is_verified {
            self.drafts.accepted += usize::from(state.is_within_a_guess());
            state.commit(&self.tokens[self.len() - 1..]);
        }
        let (token, logprobs) = match outcome {
            Outcome::Token(token) => (token, None),
            Outcome::Scored(logprobs) => (logprobs.token, Some(logprobs)),
            Outcome::Logits(mut logits) => {
                let draw = self.draw(0);
                let own = self.scoring.map(|scoring| {
                    draw.suppress(&mut logits);
                    (scoring, logits.clone())
                });
                self.bias.iter().for_each(|&(token, bias)| logits[token as usize] += bias);
                let token = match masking {
                    Some(masking) => masking.sample(&draw, &mut logits, spared)?,
                    None => draw.sample(&mut logits),
                };
                (token, own.map(|(scoring, logits)| scoring.of(&logits, token)))
            }
            Outcome::Hidden(_) | Outcome::ForHead(_) => unreachable!("a completion wants a token or logits"),
        };
        self.tokens.push(token);
        if self.draft.first() == Some(&token) {
            self.draft.remove(0);
        } else {
            self.set_draft(Vec::new());
        }
        Ok((token, logprobs))
    }
}
