//! What every protocol supplies, and the one way in which a conversation's events become a response.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use axum::response::Response;
use axum::routing::MethodRouter;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use onecopy::{Ending, Reply};
use serde_json::Value;
use tokio::time::timeout;

use crate::conversation::{Conversation, Delta, End, Event, Events, MAX_HELD_LOGPROBS, Scored};
use crate::failure::{Failure, Outcome, blocking};
use crate::http::body::Posted;
use crate::http::fields::Fields;
use crate::http::response::{json_response, stream_response};
use crate::service::Service;

/// The silence after which a stream gets a ping. Proxies give up after a minute, and agents after five.
const PING_INTERVAL: Duration = Duration::from_secs(15);

/// A protocol's patterns of paths, each with its handlers.
pub type Routes = Vec<(&'static str, MethodRouter<Arc<Service>>)>;

/// How a protocol writes an answer, whole or as the parts of a stream. The defaults are those of server-sent events.
pub trait Encoder: Send + 'static {
    const STREAM_TYPE: &'static str = "text/event-stream";
    const PINGS: bool = true;

    /// `choices` has each of the conversation's answers, in order.
    fn whole(self, choices: Vec<Whole>) -> Value;
    fn part(&mut self, event: Event) -> String;
    fn failed_part(&mut self, failure: &Failure) -> String;

    /// What follows the end of the last answer.
    fn last_part(&mut self) -> String {
        String::new()
    }

    fn ping(&mut self) -> String {
        ":\n\n".into()
    }

    /// Whether clients look for this failure in a stream, even where it could have a status of its own.
    fn is_streamed(_: &Failure) -> bool {
        false
    }
}

/// All of one answer.
pub struct Whole {
    pub reply: Reply,
    pub tokens: Vec<Scored>,
    /// Those of them from the answer's first text to its last.
    pub answer_tokens: Range<usize>,
    pub end: Box<End>,
}

impl Whole {
    /// Adds a delta's text or whole call to `reply`, or else returns the end that it is.
    pub fn add(reply: &mut Reply, delta: Delta) -> Option<Box<End>> {
        match delta {
            Delta::Reasoning(text) => reply.reasoning += &text,
            Delta::Answer(text) => reply.answer += &text,
            Delta::Call(call) => reply.tool_calls.push(call),
            Delta::CallStart { .. } | Delta::Arguments(_) => {}
            Delta::End(end) => return Some(end),
        }
        None
    }
}

/// Ollama and OpenAI have the same words for why an answer ended.
pub fn finish_reason(end: &End) -> &'static str {
    if matches!(end.summary.ending, Ending::Complete) { "stop" } else { "length" }
}

/// Says in the last part of an answer how many messages were left out, if any were.
pub fn with_truncation(mut last: Value, end: &End) -> Value {
    if end.truncated > 0 {
        last["truncated_messages"] = end.truncated.into();
    }
    last
}

pub fn data_event(data: &Value) -> String {
    format!("data: {data}\n\n")
}

/// An event whose name is its data's `type`.
pub fn named_event(data: &Value) -> String {
    format!("event: {}\n{}", data["type"].as_str().unwrap_or_default(), data_event(data))
}

/// Nothing is sent before the first event or ping, so that whatever fails until then has its own status.
pub async fn respond<E: Encoder>(
    service: Arc<Service>,
    Posted { mut fields, arrival }: Posted,
    conversation: Conversation,
    encoder: E,
    streams: bool,
) -> Outcome<Response> {
    let patience = if E::PINGS { ping_interval(&mut fields)? } else { Duration::MAX };
    let started = stream::once(async move { conversation.start(&service, arrival).await });
    let unfolded = |events| {
        stream::try_unfold(events, async |mut events: Events| {
            Outcome::Ok(events.next().await?.map(|event| (event, events)))
        })
    };
    let mut events = Box::pin(started.map_ok(unfolded).try_flatten());
    if !streams {
        let choices = gather(events).await?;
        return blocking(move || Ok(json_response(&encoder.whole(choices)))).await;
    }
    let first = match timeout(patience, events.next()).await {
        Ok(Some(Err(failure))) if !E::is_streamed(&failure) => return Err(failure),
        first => first,
    };
    let parts = stream::unfold(Some((events, encoder, Some(first))), move |state| async move {
        let (mut events, mut encoder, first) = state?;
        let next = if let Some(first) = first { first } else { timeout(patience, events.next()).await };
        Some(match next {
            Err(_) => (encoder.ping(), Some((events, encoder, None))),
            Ok(Some(Ok(event))) => (encoder.part(event), Some((events, encoder, None))),
            Ok(Some(Err(failure))) => (encoder.failed_part(&failure), None),
            Ok(None) => (encoder.last_part(), None),
        })
    });
    Ok(stream_response(E::STREAM_TYPE, parts.fuse()))
}

/// Reads llama-server's `sse_ping_interval`, in which 0 or less means never.
fn ping_interval(fields: &mut Fields) -> Outcome<Duration> {
    const SHORTEST: Duration = Duration::from_millis(10);
    let asked = |seconds| Duration::try_from_secs_f64(seconds).ok().filter(|interval| !interval.is_zero());
    Ok(fields.take("sse_ping_interval")?.map_or(Some(PING_INTERVAL), asked).unwrap_or(Duration::MAX).max(SHORTEST))
}

async fn gather(mut events: impl Stream<Item = Outcome<Event>> + Unpin) -> Outcome<Vec<Whole>> {
    let (mut open, mut ended) = (BTreeMap::<_, (Reply, Vec<Scored>, Range<usize>)>::new(), BTreeMap::new());
    let mut logprobs = 0;
    while let Some(Event { choice, tokens, delta, .. }) = events.try_next().await? {
        logprobs += tokens.iter().map(|scored| 1 + scored.top.len()).sum::<usize>();
        if logprobs > MAX_HELD_LOGPROBS {
            return Err(Failure::bad_request(format!(
                "the answer has over {MAX_HELD_LOGPROBS} logprobs; stream it, or ask for fewer"
            )));
        }
        let (reply, earlier, answer_tokens) = open.entry(choice).or_default();
        if let Delta::Answer(_) = delta {
            let start = if reply.answer.is_empty() { earlier.len() } else { answer_tokens.start };
            *answer_tokens = start..earlier.len() + tokens.len();
        }
        earlier.extend(tokens);
        if let Some(end) = Whole::add(reply, delta) {
            let whole = |(reply, tokens, answer_tokens)| (choice, Whole { reply, tokens, answer_tokens, end });
            ended.extend(open.remove(&choice).map(whole));
        }
    }
    Ok(ended.into_values().collect())
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::conversation::Candidate;

    #[test]
    fn an_answer_that_comes_whole_holds_only_so_many_logprobs() {
        let token = Candidate { id: 0, bytes: Vec::new(), logprob: None };
        let scored = Scored { top: vec![token.clone(); 15], token, offset: 0, is_prompt: false, is_end: false };
        let gathered = |events| {
            let event = |_| {
                Ok(Event {
                    choice: 0,
                    prompt_tokens: 1,
                    tokens: vec![scored.clone()],
                    delta: Delta::Answer("a".into()),
                })
            };
            gather(stream::iter((0..events).map(event))).now_or_never().unwrap()
        };
        assert!(gathered(1 << 16).is_ok());
        assert!(gathered((1 << 16) + 1).is_err_and(|failure| failure.message.contains("over 1048576 logprobs")));
    }
}
