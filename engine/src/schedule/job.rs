//! One request, from its submission to its last event.

use std::sync::Arc;

use super::draft::Drafters;
use super::images::Images;
use super::request::CallMasks;
use super::{Completion, Encoder, Ending, EventKind, Goal, Limits, Masked, Request, RequestId, Summary};
use crate::platform::Instant;
use crate::program::{EmbeddingSum, Outcome};
use crate::sample::Masking;
use crate::state::{Author, Place, SequenceState, Wait};
use crate::{Error, Pooling, ReplySplitter, Result};

/// A request that the scheduler has accepted, and the figures for its summary.
pub struct Job {
    pub id: RequestId,
    pub task: Task,
    pub author: Author,
    pub arrived: Instant,
    /// Its place in the line for memory, while it waits for some.
    pub place: Option<Arc<Place>>,
    /// Its waits for other requests to prefill what it shares with them. Only the last may not be over.
    pub waits: Vec<Wait>,
    /// How often in a row it has run out of pages before its first batch. It then asks for as many more, for copies.
    pub false_starts: usize,
    pub reuse: Reuse,
    /// When it was first given pages, and how many tokens those had cached.
    start: Option<(Instant, usize)>,
    first_token: Option<Instant>,
}

/// Which prefixes a job may start from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reuse {
    Any,
    /// The disk has failed it.
    InMemory,
    /// Every token's hidden state or score is wanted, or there is no memory for a checkpoint beside its own pages.
    Nothing,
}

/// What a job is to compute.
pub enum Task {
    Generate(Box<TextTask>),
    Embed { tokens: Vec<u32>, pooled: EmbeddingSum, pooled_at_once: Option<Pooling> },
}

/// A reply that is being generated.
pub struct TextTask {
    pub completion: Completion,
    pub preamble: usize,
    pub images: Images,
    splitter: ReplySplitter,
    masking: Option<Masking<'static>>,
    call_masks: Option<CallMasks>,
    /// The mask of the call that is being written, which takes the place of the answer's.
    call_masking: Option<Masking<'static>>,
}

impl Task {
    pub fn generate(limits: &Limits, request: Request, encoder: Option<&dyn Encoder>) -> Result<Self> {
        let Request { sampling, limit, context, mask, call_masks, preamble, prompt, splitter, .. } = request;
        let limits = Limits { context: context.min(limits.context), admits_views: encoder.is_some(), ..limits.clone() };
        let mut completion = Completion::new(&limits, prompt, sampling, limit)?;
        let images = Images::in_prompt(completion.prompt(), &request.images, encoder)?;
        if request.scores_prompt && images.end().is_some() {
            return Err(Error::InvalidOption("a prompt that has images cannot be scored".into()));
        }
        completion.set_bias(request.logit_bias)?;
        completion.set_scoring(request.logprobs, request.scores_prompt)?;
        let (masking, call_masking) = (mask.map(Masking::new), None);
        Ok(Self::Generate(Box::new(TextTask {
            completion,
            preamble,
            images,
            splitter,
            masking,
            call_masks,
            call_masking,
        })))
    }

    pub fn embed(limits: &Limits, tokens: Vec<u32>, pooling: Pooling) -> Result<Self> {
        let pooling = limits.pooled_rows(pooling)?;
        limits.admit(0, &tokens)?;
        let pooled_at_once = (limits.is_encoder || pooling == Pooling::Last).then_some(pooling);
        Ok(Self::Embed { tokens, pooled: EmbeddingSum::new(limits.width, pooling), pooled_at_once })
    }

    pub fn goal<'a>(&'a mut self, drafters: &'a mut Drafters) -> Goal<'a> {
        match self {
            Self::Generate(text) => {
                Goal::Generate { masked: text.masked(), completion: &mut text.completion, drafters }
            }
            Self::Embed { tokens, pooled_at_once, .. } => Goal::Embed { tokens, pooled_at_once: *pooled_at_once },
        }
    }
}

impl TextTask {
    fn masked(&self) -> Masked {
        match self.masking {
            _ if self.call_masking.is_some() => Masked::Now,
            Some(_) if self.splitter.is_answering() => Masked::Now,
            None if self.call_masks.is_none() => Masked::Never,
            _ => Masked::Later,
        }
    }
}

impl Job {
    pub fn new(id: RequestId, task: Task, author: Author, arrived: Instant) -> Self {
        let can_reuse = matches!(&task, Task::Generate(text) if !text.completion.is_scoring_prompt());
        let reuse = if can_reuse { Reuse::Any } else { Reuse::Nothing };
        Self {
            id,
            task,
            author,
            arrived,
            place: None,
            waits: Vec::new(),
            false_starts: 0,
            reuse,
            start: None,
            first_token: None,
        }
    }

    /// Its prompt and what has been generated after it, all of which must be cached before it can go on.
    pub fn tokens(&self) -> &[u32] {
        match &self.task {
            Task::Generate(text) => text.completion.tokens(),
            Task::Embed { tokens, .. } => tokens,
        }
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

    /// Starts on a sequence that has `cached` tokens, or goes on after it had to give one up. For an embedding there are
    /// none, since every token's hidden state is needed.
    pub fn start(&mut self, cached: usize, now: Instant) {
        match &mut self.task {
            Task::Generate(text) => text.completion.set_draft(Vec::new()),
            Task::Embed { pooled, .. } => pooled.restart(),
        }
        self.place = None;
        self.start.get_or_insert((now, cached));
    }

    /// Takes note that the pages which it was to start from could not be read.
    pub fn give_up_on_disk(&mut self) {
        self.reuse = Reuse::InMemory;
        self.start.take_if(|_| self.first_token.is_none());
    }

    /// Takes in a batch's `outcomes` for as long as its guess was right, and returns the events that follow.
    pub fn accept(
        &mut self,
        outcomes: Vec<Result<Outcome>>,
        state: &mut SequenceState,
        now: Instant,
    ) -> Vec<EventKind> {
        let masked = |task: &Task| if let Task::Generate(text) = task { Some(text.masked()) } else { None };
        let (mut events, was_masked) = (Vec::new(), masked(&self.task));
        for outcome in outcomes {
            let accepted = outcome.and_then(|outcome| self.accept_one(outcome, state, now));
            events.extend(accepted.unwrap_or_else(|error| vec![EventKind::Failed(error)]));
            // Once a mask begins or ceases to apply, the further rows have been sampled by the wrong rules.
            let is_over = events.last().is_some_and(EventKind::is_last) || masked(&self.task) != was_masked;
            match &mut self.task {
                Task::Generate(text)
                    if (text.completion.has_next_outcome() || text.completion.is_scoring_prompt()) && !is_over => {}
                Task::Generate(text) => {
                    text.completion.set_draft(Vec::new());
                    break;
                }
                Task::Embed { .. } => break,
            }
        }
        events
    }

    fn accept_one(&mut self, outcome: Outcome, state: &mut SequenceState, now: Instant) -> Result<Vec<EventKind>> {
        Ok(match (&mut self.task, outcome) {
            (Task::Generate(text), Outcome::Scored(logprobs)) if logprobs.is_prompt => {
                text.completion.accept_prompt_score();
                [EventKind::Logprobs(logprobs)].into_iter().chain(self.skip(now)).collect()
            }
            (Task::Generate(text), outcome) => {
                self.first_token.get_or_insert(now);
                let TextTask { completion, splitter, masking, call_masks, call_masking, .. } = &mut **text;
                let masking = call_masking.as_mut().or(masking.as_mut().filter(|_| splitter.is_answering()));
                let (token, logprobs) = completion.accept(outcome, state, masking, splitter.reasoning_openers())?;
                let mut part = splitter.push(token);
                *call_masking = call_masks.as_ref().and_then(|masks| {
                    let call = splitter.open_call()?;
                    call_masking.take().or_else(|| masks(&call).map(Masking::new))
                });
                let endings = [
                    (splitter.has_ended(), Ending::Complete),
                    (completion.is_at_limit(), Ending::Limit),
                    (completion.check_room().is_err(), Ending::ContextFull),
                ];
                let ending = endings.into_iter().find_map(|(holds, ending)| holds.then_some(ending));
                if ending.is_some() {
                    part.push(&splitter.clone().finish());
                }
                let news = logprobs
                    .map(EventKind::Logprobs)
                    .into_iter()
                    .chain((!part.is_empty()).then_some(EventKind::Text(part)));
                news.chain(ending.map(|ending| self.finish(ending, now))).collect()
            }
            (Task::Embed { tokens, pooled, .. }, Outcome::Hidden(states)) => {
                pooled.add(&states);
                if state.cached() < tokens.len() {
                    return Ok(Vec::new());
                }
                vec![EventKind::Embedding(pooled.embedding()), self.finish(Ending::Complete, now)]
            }
            (Task::Embed { .. }, _) => unreachable!("an embedding wants hidden states"),
        })
    }

    /// Its last events if it ends now. The summary counts only the `prefilled` tokens of the prompt.
    pub fn cut_short(&self, ending: Ending, prefilled: usize, now: Instant) -> Vec<EventKind> {
        let held_back =
            if let Task::Generate(task) = &self.task { task.splitter.clone().finish() } else { <_>::default() };
        let prefilled = if self.first_token.is_some() { usize::MAX } else { prefilled };
        let summary = Summary { prompt_tokens: prefilled.min(self.prompt().len()), ..self.summary(ending, now) };
        let text = (!held_back.is_empty()).then_some(EventKind::Text(held_back));
        text.into_iter().chain([EventKind::Finished(summary)]).collect()
    }

    /// Its last events if there is the memory for only `context` tokens.
    pub fn refuse(&self, context: usize, now: Instant) -> Vec<EventKind> {
        let needed = self.tokens().len();
        match self.first_token {
            Some(_) => self.cut_short(Ending::ContextFull, needed, now),
            None => vec![EventKind::Failed(Error::ContextFull { needed, context: context.min(needed - 1) })],
        }
    }

    fn finish(&self, ending: Ending, now: Instant) -> EventKind {
        EventKind::Finished(self.summary(ending, now))
    }

    fn summary(&self, ending: Ending, now: Instant) -> Summary {
        let ((started, reused_tokens), first_token) = (self.start.unwrap_or((now, 0)), self.first_token.unwrap_or(now));
        let (written, drafts, stop, encoded_tokens) = match &self.task {
            Task::Generate(text) => (
                text.completion.generated().to_vec(),
                text.completion.drafts.clone(),
                text.splitter.stop().map(str::to_owned),
                text.images.encoded_tokens,
            ),
            Task::Embed { .. } => Default::default(),
        };
        Summary {
            ending,
            stop,
            prompt_tokens: self.prompt().len(),
            reused_tokens,
            encoded_tokens,
            written,
            drafts,
            prefill: first_token - started,
            decode: now - first_token,
        }
    }
}
