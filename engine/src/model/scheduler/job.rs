//! One request, from its submission to its last event.

use super::request::{Ending, EventKind, Request, RequestId, Summary};
use crate::model::draft::{Choice, Draft, Picker};
use crate::model::embedding::Pool;
use crate::platform::Instant;
use crate::sample::{Masking, require_finite};
use crate::{Model, Pooling, ReplySplitter, Result, Session};

pub struct Job {
    pub id: RequestId,
    pub task: Task,
    reused: usize,
    started: Instant,
    first_token: Option<Instant>,
}

pub enum Task {
    Write(Box<Writing>),
    Embed { tokens: Vec<u32>, pool: Pool },
}

pub struct Writing {
    pub draft: Draft,
    pub cache_salt: Option<String>,
    splitter: ReplySplitter,
    masking: Option<Masking<'static>>,
}

/// What a round has for one job.
pub enum Outcome {
    /// Nothing, if it has more to read.
    Choice(Option<Choice>),
    /// Of the tokens that it read.
    States(Vec<f32>),
}

impl Task {
    pub fn write(model: &Model, request: Request) -> Result<Self> {
        let Request { sampling, limit, mask, cache_salt, prompt, splitter } = request;
        let draft = Draft::new(model, prompt, sampling, limit)?;
        Ok(Self::Write(Box::new(Writing { draft, cache_salt, splitter, masking: mask.map(Masking::new) })))
    }

    pub fn embed(model: &Model, tokens: Vec<u32>, pooling: Pooling) -> Result<Self> {
        model.admit(0, &tokens)?;
        Ok(Self::Embed { tokens, pool: Pool::new(model, pooling) })
    }
}

impl Writing {
    pub fn picker(&self) -> Picker {
        match self.masking {
            None => Picker::AnyAndAhead,
            Some(_) if self.splitter.is_answering() => Picker::Host,
            Some(_) => Picker::Any,
        }
    }
}

impl Job {
    pub fn new(id: RequestId, task: Task) -> Self {
        Self { id, task, reused: 0, started: Instant::now(), first_token: None }
    }

    pub fn prompt(&self) -> &[u32] {
        match &self.task {
            Task::Write(writing) => writing.draft.prompt(),
            Task::Embed { tokens, .. } => tokens,
        }
    }

    /// Its end, if it was asked for no token.
    pub fn skip(&self) -> Option<EventKind> {
        matches!(&self.task, Task::Write(writing) if writing.draft.is_at_limit()).then(|| self.finish(Ending::Limit))
    }

    /// `session` has some of its prompt's beginning, and none of an embedding's, which needs every token's state.
    pub fn start_on(&mut self, session: &mut Session, block: usize) {
        match &mut self.task {
            Task::Write(writing) => writing.draft.start_on(session, block),
            Task::Embed { tokens, .. } => session.aim_at(tokens.len()),
        }
        (self.reused, self.started) = (session.cached(), Instant::now());
    }

    /// The events that follow from a round.
    pub fn accept(&mut self, outcome: Outcome, session: &Session) -> Vec<EventKind> {
        match (&mut self.task, outcome) {
            (Task::Write(writing), Outcome::Choice(Some(choice))) => {
                self.first_token.get_or_insert_with(Instant::now);
                let Writing { draft, splitter, masking, .. } = &mut **writing;
                let masking = masking.as_mut().filter(|_| splitter.is_answering());
                let token = match draft.accept(choice, masking, splitter.reasoning_openers()) {
                    Ok(token) => token,
                    Err(error) => return vec![EventKind::Failed(error)],
                };
                let mut part = splitter.push(token);
                let endings = [
                    (splitter.has_ended(), Ending::Complete),
                    (draft.is_at_limit(), Ending::Limit),
                    (draft.check_room(&session.model).is_err(), Ending::ContextFull),
                ];
                let ending = endings.into_iter().find_map(|(holds, ending)| holds.then_some(ending));
                if ending.is_some() {
                    part.push(&splitter.clone().finish());
                }
                let text = (!part.is_empty()).then_some(EventKind::Text(part));
                text.into_iter().chain(ending.map(|ending| self.finish(ending))).collect()
            }
            (Task::Embed { tokens, pool }, Outcome::States(states)) => {
                if let Err(error) = require_finite(&states) {
                    return vec![EventKind::Failed(error)];
                }
                pool.add(&states);
                if session.tokens().len() < tokens.len() {
                    return Vec::new();
                }
                vec![EventKind::Embedding(pool.embedding()), self.finish(Ending::Complete)]
            }
            _ => Vec::new(),
        }
    }

    fn finish(&self, ending: Ending) -> EventKind {
        let now = Instant::now();
        let first_token = self.first_token.unwrap_or(now);
        EventKind::Finished(Summary {
            ending,
            prompt_tokens: self.prompt().len(),
            reused_tokens: self.reused,
            written: if let Task::Write(writing) = &self.task { writing.draft.written().to_vec() } else { Vec::new() },
            prefill: first_token - self.started,
            decode: now - first_token,
        })
    }
}
