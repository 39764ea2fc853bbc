//! What every protocol supplies, and the one way in which a conversation's events become a response.

use std::sync::Arc;

use axum::response::Response;
use axum::routing::MethodRouter;
use futures_util::{StreamExt, stream};
use onecopy::{Ending, Reply};
use serde_json::Value;

use crate::conversation::{End, Event, Events};
use crate::failure::{Failure, Outcome};
use crate::http::response::{json_response, stream_response};
use crate::service::Service;

/// A protocol's patterns of paths, each with its handlers.
pub type Routes = Vec<(&'static str, MethodRouter<Arc<Service>>)>;

/// How a protocol writes an answer, whole or as the parts of a stream.
pub trait Encoder: Send + 'static {
    const STREAM_TYPE: &'static str;
    fn whole(&mut self, reply: Reply, end: &End) -> Value;
    fn part(&mut self, reply: Reply) -> String;
    fn last_part(&mut self, end: &End) -> String;
    fn failed_part(&mut self, failure: &Failure) -> String;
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

/// Nothing is sent before the first event, so that whatever fails until then has its own status.
pub async fn respond<E: Encoder>(mut events: Events, mut encoder: E, streams: bool) -> Outcome<Response> {
    let mut event = events.next().await?;
    if streams {
        let parts = stream::unfold(Some((events, encoder, Some(event))), async |state| {
            let (mut events, mut encoder, first) = state?;
            let event = if let Some(first) = first { Ok(first) } else { events.next().await };
            Some(match event {
                Ok(Event::Text(reply)) => (encoder.part(reply), Some((events, encoder, None))),
                Ok(Event::End(end)) => (encoder.last_part(&end), None),
                Err(failure) => (encoder.failed_part(&failure), None),
            })
        });
        return Ok(stream_response(E::STREAM_TYPE, parts.fuse()));
    }
    let mut whole = Reply::default();
    loop {
        match event {
            Event::Text(reply) => whole.push(&reply),
            Event::End(end) => return Ok(json_response(&encoder.whole(whole, &end))),
        }
        event = events.next().await?;
    }
}
