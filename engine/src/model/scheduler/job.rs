//! One request, from its submission to its last event.

use super::request::{Ending, EventKind, Request, RequestId, Summary};
use crate::model::completion::{Completion, NextToken, SampleOn};
use crate::model::embedding::EmbeddingSum;
use crate::platform::Instant;
use crate::sample::{Masking, require_finite};
use crate::{Model, Pooling, ReplySplitter, Result, Session};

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
    pub completion: Completion,
    pub cache_salt: Option<String>,
    splitter: ReplySplitter,
    masking: Option<Masking<'static>>,
}

/// What a step has computed for one job.
pub enum Outcome {
    /// Its next token, or `None` if it has more to prefill.
    NextToken(Option<NextToken>),
    /// The hidden states of the tokens that the step took.
    States(Vec<f32>),
}

impl Task {
    pub fn generate(model: &Model, request: Request) -> Result<Self> {
        let Request { sampling, limit, mask, cache_salt, prompt, splitter } = request;
        let completion = Completion::new(model, prompt, sampling, limit)?;
        Ok(Self::Generate(Box::new(TextTask { completion, cache_salt, splitter, masking: mask.map(Masking::new) })))
    }

    pub fn embed(model: &Model, tokens: Vec<u32>, pooling: Pooling) -> Result<Self> {
        model.admit(0, &tokens)?;
        Ok(Self::Embed { tokens, pooled: EmbeddingSum::new(model, pooling) })
    }
}

impl TextTask {
    pub fn sample_on(&self) -> SampleOn {
        match self.masking {
            None => SampleOn::AnyAndAhead,
            Some(_) if self.splitter.is_answering() => SampleOn::Host,
            Some(_) => SampleOn::Any,
        }
    }
}

impl Job {
    pub fn new(id: RequestId, task: Task) -> Self {
        Self { id, task, reused: 0, started: Instant::now(), first_token: None }
    }

    pub fn prompt(&self) -> &[u32] {
        match &self.task {
            Task::Generate(text) => text.completion.prompt(),
            Task::Embed { tokens, .. } => tokens,
        }
    }

    /// The event that ends it at once, if it was asked for no token.
    pub fn skip(&self) -> Option<EventKind> {
        matches!(&self.task, Task::Generate(text) if text.completion.is_at_limit()).then(|| self.finish(Ending::Limit))
    }

    /// Starts on a `session` that has cached a prefix of its prompt. For an embedding that is empty, since every
    /// token's hidden state is needed.
    pub fn start_on(&mut self, session: &mut Session, block: usize) {
        match &mut self.task {
            Task::Generate(text) => text.completion.start_on(session, block),
            Task::Embed { tokens, .. } => session.aim_at(tokens.len()),
        }
        (self.reused, self.started) = (session.cached(), Instant::now());
    }

    /// Takes in what a step has computed, and returns the events that follow from it.
    pub fn accept(&mut self, outcome: Outcome, session: &Session) -> Vec<EventKind> {
        match (&mut self.task, outcome) {
            (Task::Generate(text), Outcome::NextToken(Some(next))) => {
                self.first_token.get_or_insert_with(Instant::now);
                let TextTask { completion, splitter, masking, .. } = &mut **text;
                let masking = masking.as_mut().filter(|_| splitter.is_answering());
                let token = match completion.accept(next, masking, splitter.reasoning_openers()) {
                    Ok(token) => token,
                    Err(error) => return vec![EventKind::Failed(error)],
                };
                let mut part = splitter.push(token);
                let endings = [
                    (splitter.has_ended(), Ending::Complete),
                    (completion.is_at_limit(), Ending::Limit),
                    (completion.check_room(&session.model).is_err(), Ending::ContextFull),
                ];
                let ending = endings.into_iter().find_map(|(holds, ending)| holds.then_some(ending));
                if ending.is_some() {
                    part.push(&splitter.clone().finish());
                }
                let news = (!part.is_empty()).then_some(EventKind::Text(part));
                news.into_iter().chain(ending.map(|ending| self.finish(ending))).collect()
            }
            (Task::Embed { tokens, pooled }, Outcome::States(states)) => {
                if let Err(error) = require_finite(&states) {
                    return vec![EventKind::Failed(error)];
                }
                pooled.add(&states);
                if session.tokens().len() < tokens.len() {
                    return Vec::new();
                }
                vec![EventKind::Embedding(pooled.embedding()), self.finish(Ending::Complete)]
            }
            _ => Vec::new(),
        }
    }

    /// Its last events if it ends now. The summary counts only the `prefilled` tokens of the prompt.
    pub fn cut_short(&self, prefilled: usize) -> Vec<EventKind> {
        let held_back =
            if let Task::Generate(task) = &self.task { task.splitter.clone().finish() } else { <_>::default() };
        let summary = Summary { prompt_tokens: prefilled.min(self.prompt().len()), ..self.summary(Ending::Limit) };
        let text = (!held_back.is_empty()).then_some(EventKind::Text(held_back));
        text.into_iter().chain([EventKind::Finished(summary)]).collect()
    }

    fn finish(&self, ending: Ending) -> EventKind {
        EventKind::Finished(self.summary(ending))
    }

    fn summary(&self, ending: Ending) -> Summary {
        let now = Instant::now();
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
