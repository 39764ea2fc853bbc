//! A scheduler's sequences, and which of them a request gets.

use std::cmp::Reverse;

use super::completion::REWRITTEN_TOKENS;
use super::job::{Job, Task};
use crate::platform::Instant;
use crate::state::SequenceState;

/// A part of another request's tokens is reused only in whole blocks of this many. If a client could tell from its count
/// or its speed that one more token was the same, it could read that request by guessing a token at a time.
const BLOCK: usize = 16;

/// A sequence, and the job that has it now, if any.
pub struct Slot {
    pub state: SequenceState,
    pub job: Option<Job>,
    /// The length of the last prompt that it was given to continue.
    last_prompt: usize,
    /// The salt of the request that gave that prompt.
    cache_salt: Option<String>,
    /// Tokens are reused in multiples of this. It is [`BLOCK`], or 1 if all requests come from one client.
    block: usize,
    /// The number of the last batch that it was in; 0 until its job has had one.
    pub last_batch: u64,
}

/// How well a free slot suits a request.
#[derive(Debug, Clone, Copy)]
pub struct Fit {
    pub slot: usize,
    /// The tokens that need not be prefilled again.
    kept: usize,
    /// Whether the slot can be taken without spoiling a conversation that may go on.
    is_harmless: bool,
    last_batch: u64,
}

impl Slot {
    pub fn new(state: SequenceState) -> Self {
        Self { state, job: None, last_prompt: 0, cache_salt: None, block: BLOCK, last_batch: 0 }
    }

    pub fn for_one_client(state: SequenceState) -> Self {
        Self { block: 1, last_prompt: state.tokens().len(), ..Self::new(state) }
    }

    /// How well this slot, whose index is `slot`, suits `job`.
    pub fn fit(&self, slot: usize, job: &Job) -> Fit {
        let (had, shared) = (self.state.tokens(), self.shared_with(job));
        let kept = self.state.rewind_point(shared);
        let unchanging = self.whole_blocks(self.last_prompt.saturating_sub(REWRITTEN_TOKENS / 2));
        let is_next_turn = self.last_prompt == 0 || shared > 0 && shared >= unchanging;
        Fit { slot, kept, is_harmless: is_next_turn || kept >= had.len() - kept, last_batch: self.last_batch }
    }

    pub fn take(&mut self, mut job: Job, now: Instant) {
        self.state.go_back(self.shared_with(&job));
        job.start_on(&mut self.state, self.block, now);
        (self.last_prompt, self.cache_salt) = match &job.task {
            Task::Generate(text) => (job.prompt().len(), text.cache_salt.clone()),
            Task::Embed { .. } => (0, None),
        };
        (self.job, self.last_batch) = (Some(job), 0);
    }

    /// How much of `job`'s prompt it may take from the sequence. Whatever a client can observe follows from this alone.
    fn shared_with(&self, job: &Job) -> usize {
        let is_open_to_it = matches!(&job.task, Task::Generate(text) if text.cache_salt == self.cache_salt);
        let had = if is_open_to_it && self.last_prompt > 0 { self.state.tokens() } else { &[] };
        let same = had.iter().zip(job.prompt()).take_while(|(a, b)| a == b).count();
        let shared = match same {
            _ if same < self.last_prompt => self.whole_blocks(same),
            _ if same < had.len() => self.whole_blocks(same).max(self.last_prompt),
            all => all,
        };
        // The prompt's last token is always run, since its logits are needed.
        shared.min(job.prompt().len() - 1)
    }

    fn whole_blocks(&self, tokens: usize) -> usize {
        tokens / self.block * self.block
    }
}

/// The slot that saves the most prefill, of those that can be taken without spoiling a conversation.
pub fn harmless(fits: &[Fit]) -> Option<usize> {
    fits.iter().filter(|fit| fit.is_harmless).min_by_key(|fit| Reverse(fit.kept)).map(|fit| fit.slot)
}

/// The slot whose conversation is the least likely to go on.
pub fn stalest(fits: &[Fit]) -> Option<usize> {
    fits.iter().min_by_key(|fit| fit.last_batch).map(|fit| fit.slot)
}
