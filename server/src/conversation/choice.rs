//! One answer: from the updates of the engine's request to deltas in the order in which they were written.

use std::mem::take;

use onecopy::{Reply, frontend};
use onecopy_loader::CallDelta;

use super::events::Delta;
use super::scores::Scores;
use crate::failure::{Failure, Outcome};
use crate::pool::Updates;

pub struct Choice {
    pub index: usize,
    pub updates: Updates,
    pub scores: Scores,
    /// The prompt's text, until it has been sent back.
    pub echo: Option<String>,
    pub order: Order,
}

#[derive(Default)]
pub struct Order {
    /// The id of the call that has started and not ended.
    open_call: Option<String>,
    /// Reasoning that broke into that call. No protocol can interleave the two.
    reasoning: String,
    /// Whether a call was left unclosed. That is all right only if a limit then ends the answer.
    pub has_broken_call: bool,
}

/// A call that has begun to stream cannot be taken back, and some clients close its JSON themselves and run it.
pub fn malformed_call() -> Failure {
    Failure::internal("the model wrote a malformed tool call; ask again, or ask without a stream to get it as text")
}

impl Order {
    /// Text comes before a part's calls, but after the rest of one that has started.
    pub fn deltas(&mut self, mut reply: Reply) -> Outcome<Vec<Delta>> {
        let with_id = |id: Option<String>| id.unwrap_or_else(|| format!("call_{:016x}", frontend::random()));
        let (mut deltas, mut calls) = (Vec::new(), reply.tool_calls.into_iter());
        let mut before_break = self.has_broken_call.then_some(0);
        self.reasoning += &reply.reasoning;
        for step in reply.call_deltas.into_iter().map(Some).chain([None]) {
            if self.open_call.is_none() {
                deltas.extend((!self.reasoning.is_empty()).then(|| Delta::Reasoning(take(&mut self.reasoning))));
                deltas.extend((!reply.answer.is_empty()).then(|| Delta::Answer(take(&mut reply.answer))));
            }
            let delta = step.and_then(|step| match step {
                CallDelta::Start { id, name } => {
                    Some(Delta::CallStart { id: self.open_call.insert(with_id(id)).clone(), name })
                }
                CallDelta::Arguments(json) => Some(Delta::Arguments(json)),
                CallDelta::End => calls.next().map(|mut call| {
                    call.id = self.open_call.take();
                    Delta::Call(call)
                }),
                CallDelta::Broken => {
                    (self.open_call, self.has_broken_call) = (None, true);
                    before_break.get_or_insert(deltas.len());
                    None
                }
            });
            deltas.extend(delta);
        }
        deltas.extend(calls.map(|mut call| {
            call.id = Some(with_id(call.id));
            Delta::Call(call)
        }));
        if before_break.is_some_and(|count| count < deltas.len()) { Err(malformed_call()) } else { Ok(deltas) }
    }
}
