//! One request, from its submission to its last event.

use super::{Completion, EmbeddingSum, Ending, EventKind, Goal, Limits, Masked, Request, RequestId, Summary};
use crate::platform::Instant;
use crate::program::Outcome;
use crate::sample::Masking;
use crate::state::SequenceState;
use crate::{Pooling, ReplySplitter, Result};

/// A request that the scheduler has accepted, and the figures for its summary.
pub struct Job {
    pub id: RequestId,
    pub task: Task,
    reused: usize,
    started: Instant,
    first_token: Option<Instant>,
}

/// What a job is to compute.
pub enum Task {
    Generate(Box<TextTask>),
    Embed { tokens: Vec<u32>, pooled: EmbeddingSum },
}

/// A reply that is being generated.
pub struct TextTask {
    completion: Completion,
    pub cache_salt: Option<String>,
    splitter: ReplySplitter,
    masking: Option<Masking<'static>>,
}

impl Task {
    pub fn generate(limits: &Limits, request: Request) -> Result<Self> {
        let Request { sampling, limit, mask, cache_salt, prompt, splitter } = request;
        let completion = Completion::new(limits, prompt, sampling, limit)?;
        Ok(Self::Generate(Box::new(TextTask { completion, cache_salt, splitter, masking: mask.map(Masking::new) })))
    }

    pub fn embed(limits: &Limits, tokens: Vec<u32>, pooling: Pooling) -> Result<Self> {
        limits.admit(0, &tokens)?;
        Ok(Self::Embed { tokens, pooled: EmbeddingSum::new(limits.width, pooling) })
    }

    pub fn goal(&mut self) -> Goal<'_> {
        match self {
            Self::Generate(text) => {
                let masked = match text.masking {
                    None => Masked::Never,
                    Some(_) if text.splitter.is_answering() => Masked::Now,
                    Some(_) => Masked::Later,
                };
                Goal::Generate(&mut text.completion, masked)
            }
            Self::Embed { tokens, .. } => Goal::Embed(tokens),
        }
    }
}

impl Job {
    pub fn new(id: RequestId, task: Task, now: Instant) -> Self {
        Self { id, task, reused: 0, started: now, first_token: None }
    }

    pub fn prompt(&self) -> &[u32] {
        match &self.task {
            Task::Generate(text) => text.completion.prompt(),
            Task::Embed { tokens, .. } => tokens,
        }
    }

    /// The event that ends it at once, if it was asked for no token.
    pub fn skip(&self, now: Instant) -> Option<EventKind> {
        matches!(&self.task, Task::Generate(text) if text.completion.is_at_limit())
            .then(|| self.finish(Ending::Limit, now))
    }

    /// Starts on a sequence that has cached a prefix of its prompt. For an embedding that is empty, since every
    /// token's hidden state is needed.
    pub fn start_on(&mut self, state: &mut SequenceState, block: usize, now: Instant) {
        match &mut self.task {
            Task::Generate(text) => text.completion.start_on(state, block),
            Task::Embed { tokens, .. } => state.aim_at(tokens.len()),
        }
        (self.reused, self.started) = (state.cached(), now);
    }

    /// Takes in an outcome of a batch, after which its sequence has `cached` tokens, and returns the events that follow.
    pub fn accept(&mut self, outcome: Outcome, cached: usize, now: Instant) -> Vec<EventKind> {
        match (&mut self.task, outcome) {
            (Task::Generate(text), outcome) => {
                self.first_token.get_or_insert(now);
                let TextTask { completion, splitter, masking, .. } = &mut **text;
                let token = match completion.accept(outcome, masking.as_mut(), splitter.reasoning_openers()) {
                    Ok(token) => token,
                    Err(error) => return vec![EventKind::Failed(error)],
                };
                let mut part = splitter.push(token);
                let endings = [
                    (splitter.has_ended(), Ending::Complete),
                    (completion.is_at_limit(), Ending::Limit),
                    (completion.check_room().is_err(), Ending::ContextFull),
                ];
                let ending = endings.into_iter().find_map(|(holds, ending)| holds.then_some(ending));
                if ending.is_some() {
                    part.push(&splitter.clone().finish());
                }
                let news = (!part.is_empty()).then_some(EventKind::Text(part));
                news.into_iter().chain(ending.map(|ending| self.finish(ending, now))).collect()
            }
            (Task::Embed { tokens, pooled }, Outcome::Hidden(states)) => {
                pooled.add(&states);
                if cached < tokens.len() {
                    return Vec::new();
                }
                vec![EventKind::Embedding(pooled.embedding()), self.finish(Ending::Complete, now)]
            }
            (Task::Embed { .. }, _) => unreachable!("an embedding wants hidden states"),
        }
    }

    /// Its last events if it ends now. The summary counts only the `prefilled` tokens of the prompt.
    pub fn cut_short(&self, prefilled: usize, now: Instant) -> Vec<EventKind> {
        let held_back =
            if let Task::Generate(task) = &self.task { task.splitter.clone().finish() } else { <_>::default() };
        let summary = Summary { prompt_tokens: prefilled.min(self.prompt().len()), ..self.summary(Ending::Limit, now) };
        let text = (!held_back.is_empty()).then_some(EventKind::Text(held_back));
        text.into_iter().chain([EventKind::Finished(summary)]).collect()
    }

    fn finish(&self, ending: Ending, now: Instant) -> EventKind {
        EventKind::Finished(self.summary(ending, now))
    }

    fn summary(&self, ending: Ending, now: Instant) -> Summary {
        let first_token = self.first_token.unwrap_or(now);
        Summary {
            ending,
            prompt_tokens: self.prompt().len(),
            reused_tokens: self.reused,
            written: if let Task::Generate(text) = &self.task {
                text.completion.generated().to_vec()
            } else {
                Vec::new()
            },
            prefill: first_token - self.started,
            decode: now - first_token,
        }
    }
}
