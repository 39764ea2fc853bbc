//! The stream of events that answers a conversation.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::mem::take;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use onecopy::{Ending, Summary, Tokenizer, ToolCall};

use super::Prompt;
use super::choice::{Choice, Order, malformed_call};
use super::prompt::Encoded;
use super::requests::Requests;
use super::scores::{Scored, Scores};
use crate::admission::Admitted;
use crate::failure::Outcome;
use crate::metrics::Metrics;
use crate::pool::{Lease, Submission, Update};
use crate::service::Service;

pub struct Event {
    /// The answer that it belongs to. Those of the first prompt are numbered first.
    pub choice: usize,
    /// The length of that answer's prompt.
    pub prompt_tokens: usize,
    /// The tokens since that answer's last event, if logprobs were asked for.
    pub tokens: Vec<Scored>,
    pub delta: Delta,
}

/// What an event adds to its answer. No text is empty.
pub enum Delta {
    Reasoning(String),
    Answer(String),
    /// Where calls are streamed, each begins so. Only its arguments come until it is whole, or a limit ends the answer.
    CallStart {
        id: String,
        name: String,
    },
    Arguments(String),
    /// A whole call, which has an id.
    Call(ToolCall),
    /// This is an answer's last event.
    End(Box<End>),
}

/// How an answer ended.
pub struct End {
    pub summary: Summary,
    pub prompt: Arc<[u32]>,
    pub tokenizer: Tokenizer,
    /// How many of a chat's oldest messages were left out.
    pub truncated: usize,
    /// How long the request waited for its model.
    pub load_time: Duration,
    /// The time since the request arrived.
    pub total_time: Duration,
}

/// The events of a conversation's answers. Dropping this cancels them, and frees its place in the queue.
pub struct Events {
    admitted: Admitted,
    requests: Requests,
    tokenizer: Tokenizer,
    /// This is held until the last request has been submitted.
    lease: Option<Arc<Lease>>,
    submitted: usize,
    /// Only so many are handed over at a time, so that other clients' requests get in between.
    most_running: usize,
    running: Vec<Choice>,
    ready: VecDeque<Event>,
    /// This is taken when the wait for the first event has been counted.
    metrics: Option<Arc<Metrics>>,
}

impl Events {
    pub(super) fn new(service: &Service, admitted: Admitted, lease: Arc<Lease>, requests: Requests) -> Self {
        Self {
            admitted,
            requests,
            tokenizer: lease.tokenizer.clone(),
            lease: Some(lease),
            submitted: 0,
            most_running: service.pool.parallel(),
            running: Vec::new(),
            ready: VecDeque::new(),
            metrics: Some(service.metrics.clone()),
        }
    }

    /// It is `None` once every answer has ended. Nothing follows a failure.
    pub async fn next(&mut self) -> Outcome<Option<Event>> {
        while self.ready.is_empty() {
            self.submit();
            if self.running.is_empty() {
                return Ok(None);
            }
            let (place, update) = poll_fn(|context| {
                let polled = self.running.iter_mut().map(|choice| pin!(choice.updates.next()).poll(context));
                let mut placed = polled.enumerate().map(|(place, update)| update.map(|update| (place, update)));
                placed.find(Poll::is_ready).unwrap_or(Poll::Pending)
            })
            .await;
            self.receive(place, update?)?;
        }
        self.metrics.take().inspect(|metrics| metrics.count_first_token(self.admitted.total_time()));
        Ok(self.ready.pop_front())
    }

    fn submit(&mut self) {
        while let Some(lease) = self.lease.as_ref().filter(|_| self.running.len() < self.most_running) {
            let (index, conversation) = (self.submitted, &self.requests.conversation);
            let (place, mut scores) = (self.requests.prompt_of(index), Scores::new(&self.tokenizer));
            let prompt = &self.requests.prompts[place].prompt;
            let echo = conversation.echoes.then(|| match &conversation.prompts[place] {
                Prompt::Raw(text, _) => text.clone(),
                _ => String::from_utf8_lossy(&self.tokenizer.decode(prompt)).into_owned(),
            });
            if let (Some(echo), Some(_), Some(&first)) = (&echo, conversation.logprobs, prompt.first()) {
                scores.begin(first, echo);
            }
            let updates = lease.submit(Submission::Generate(Box::new(self.requests.make(index))));
            self.running.push(Choice { index, updates, scores, echo, order: Order::default() });
            self.submitted += 1;
            self.lease.take_if(|_| self.submitted == self.requests.count());
        }
    }

    fn receive(&mut self, place: usize, update: Update) -> Outcome<()> {
        let Choice { index, scores, echo, order, .. } = &mut self.running[place];
        let Encoded { prompt, truncated, .. } = &self.requests.prompts[self.requests.prompt_of(*index)];
        let mut send = |scores: &mut Scores, delta| {
            let tokens = take(&mut scores.waiting);
            self.ready.push_back(Event { choice: *index, prompt_tokens: prompt.len(), tokens, delta });
        };
        let is_of_prompt = matches!(&update, Update::Logprobs(scored) if scored.is_prompt);
        if let Some(text) = echo.take_if(|_| !is_of_prompt).filter(|text| !text.is_empty()) {
            scores.end_echo(&text);
            send(scores, Delta::Answer(text));
        }
        match update {
            Update::Logprobs(scored) => scores.push(&scored, echo.as_deref().unwrap_or_default()),
            Update::Text(reply) => order.deltas(reply)?.into_iter().for_each(|delta| send(scores, delta)),
            Update::Finished(summary) if order.has_broken_call && summary.ending == Ending::Complete => {
                return Err(malformed_call());
            }
            Update::Finished(summary) => {
                let (load_time, total_time) = (self.admitted.load_time, self.admitted.total_time());
                let (prompt, tokenizer) = (prompt.clone(), self.tokenizer.clone());
                let end = End { summary, prompt, tokenizer, truncated: *truncated, load_time, total_time };
                send(scores, Delta::End(Box::new(end)));
                self.running.remove(place);
            }
            Update::Embedding(_) => {}
        }
        Ok(())
    }
}
