//! The stream of events that answers a conversation.

use std::mem::take;
use std::sync::Arc;
use std::time::Duration;

use onecopy::{Reply, Summary, ToolCall, frontend};
use serde_json::Value;

use crate::admission::Admitted;
use crate::failure::Outcome;
use crate::metrics::Metrics;
use crate::pool::{Update, Updates};

pub enum Event {
    /// The next part of the reply. It is never empty, and each of its tool calls has an id.
    Text(Reply),
    /// This is the last event.
    End(End),
}

/// How an answer ended.
pub struct End {
    pub summary: Summary,
    pub prompt: Vec<u32>,
    /// How many of a chat's oldest messages were left out.
    pub truncated: usize,
    /// How long the request waited for its model.
    pub load_time: Duration,
    /// The time since the request arrived.
    pub total_time: Duration,
}

/// The events of one answer. Dropping this cancels the answer, and frees its place in the queue.
pub struct Events {
    pub(super) admitted: Admitted,
    pub(super) prompt: Vec<u32>,
    pub(super) truncated: usize,
    pub(super) updates: Updates,
    /// The JSON so far, where the answer must be a tool call.
    pub(super) call: Option<String>,
    /// The summary waits here while that call is given.
    pub(super) ended: Option<Summary>,
    /// This is taken when the wait for the first event has been counted.
    pub(super) metrics: Option<Arc<Metrics>>,
}

impl Events {
    /// Nothing follows a failure or an [`Event::End`].
    pub async fn next(&mut self) -> Outcome<Event> {
        let event = self.receive().await?;
        self.metrics.take().inspect(|metrics| metrics.count_first_token(self.admitted.total_time()));
        Ok(event)
    }

    async fn receive(&mut self) -> Outcome<Event> {
        loop {
            if let Some(summary) = self.ended.take() {
                let (load_time, total_time) = (self.admitted.load_time, self.admitted.total_time());
                let (prompt, truncated) = (take(&mut self.prompt), self.truncated);
                return Ok(Event::End(End { summary, prompt, truncated, load_time, total_time }));
            }
            let mut reply = Reply::default();
            match self.updates.next().await? {
                Update::Text(text) => reply = text,
                Update::Finished(summary) => self.ended = Some(summary),
                Update::Embedding(_) | Update::Logprobs(_) => {}
            }
            match &mut self.call {
                Some(json) if self.ended.is_some() => match call_in(json) {
                    Some(call) => reply.tool_calls.push(call),
                    // A call that was cut short is only text.
                    None => reply.answer = take(json),
                },
                Some(json) => json.push_str(&take(&mut reply.answer)),
                None => {}
            }
            for call in &mut reply.tool_calls {
                call.id.get_or_insert_with(|| format!("call_{:016x}", frontend::random()));
            }
            if !reply.is_empty() {
                return Ok(Event::Text(reply));
            }
        }
    }
}

fn call_in(json: &str) -> Option<ToolCall> {
    let call: Value = serde_json::from_str(json).ok()?;
    Some(ToolCall::new(call["name"].as_str()?, call["arguments"].as_object()?.clone()))
}
