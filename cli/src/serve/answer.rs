//! A request for text, from its place in the queue to its last byte, in terms of neither protocol.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::response::Response;
use futures_util::{StreamExt, stream};
use onecopy::{Constraint, Ending, Reply, Request, Summary, ToolCall};
use onecopy_loader::overrides::Overrides;
use serde_json::Value;
use tokio::sync::OwnedSemaphorePermit;

use super::body::{Ticket, json_response, stream_response};
use super::failure::{Failure, Outcome};
use super::keep_alive::KeepAlive;
use super::loaded::Placement;
use super::pool::{Lease, Wanted};
use super::prompt::{Encoded, Prompt};
use super::worker::{Task, Update, Updates, Worker};
use super::{Server, begun, blocking, schema};

/// Their matcher takes far more memory than they do.
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 16 << 10;

/// The model that a request names, and how it wants it loaded.
#[derive(Default)]
pub struct Target {
    pub name: String,
    pub placement: Placement,
    pub keep_alive: Option<KeepAlive>,
}

/// A request that has a place in the queue.
pub struct Admitted {
    ticket: Ticket,
    _place: OwnedSemaphorePermit,
    /// How long it waited for its model.
    pub load_time: Duration,
}

impl Admitted {
    /// Tokenizing cannot be stopped, so the request keeps its place until that is done, even if its client has left.
    pub async fn prepare<T: Send + 'static>(
        self,
        server: &Server,
        work: impl FnOnce() -> Outcome<T> + Send + 'static,
    ) -> Outcome<(Self, T)> {
        let turn = server.preparations.clone().acquire_owned().await;
        blocking(move || {
            let _turn = turn;
            work().map(|done| (self, done))
        })
        .await
    }

    pub fn total_time(&self) -> Duration {
        self.ticket.arrived.elapsed()
    }
}

impl Target {
    pub async fn admit(&self, server: &Server, ticket: Ticket) -> Outcome<(Admitted, Arc<Lease>)> {
        let (place, started) = (server.join_queue()?, Instant::now());
        let (entry, weights) = server.catalog.find_weights(&self.name).await?;
        let wanted =
            Wanted { name: self.name.clone(), entry, weights, placement: self.placement, keep_alive: self.keep_alive };
        let lease = server.pool.lease(wanted).await?;
        Ok((Admitted { ticket, _place: place, load_time: started.elapsed() }, Arc::new(lease)))
    }
}

/// The form that an answer must have.
#[derive(Default)]
pub enum Form {
    #[default]
    Free,
    /// JSON of this schema.
    Json(Value),
    /// The same, where the JSON has a tool's `name` and `arguments` and is given as a call.
    Call(Value),
}

impl Form {
    pub fn any_object() -> Self {
        Self::Json(serde_json::json!({ "type": "object" }))
    }
}

pub struct Question {
    pub target: Target,
    pub prompt: Prompt,
    pub overrides: Overrides,
    pub form: Form,
    pub cache_salt: Option<String>,
    pub streams: bool,
}

/// How an answer ended.
pub struct End<'a> {
    pub request: &'a Admitted,
    pub prompt: &'a [u32],
    pub summary: Summary,
}

impl End<'_> {
    /// Both protocols have the same words for it.
    pub fn reason(&self) -> &'static str {
        if matches!(self.summary.ending, Ending::Complete) { "stop" } else { "length" }
    }
}

/// How a protocol writes an answer.
pub trait Wording: Send + 'static {
    const STREAM_TYPE: &'static str;
    fn whole(&mut self, reply: Reply, end: &End<'_>) -> Value;
    fn part(&mut self, reply: Reply) -> String;
    fn last_part(&mut self, end: &End<'_>) -> String;
    fn failed_part(&mut self, failure: &Failure) -> String;
}

impl Question {
    /// Nothing is sent before the first text, so that whatever fails until then has its own status.
    pub async fn answer<W: Wording>(self, server: &Server, ticket: Ticket, mut wording: W) -> Outcome<Response> {
        // A wrong option is refused before a model is loaded for it.
        self.overrides.check().map_err(Failure::bad_request)?;
        let stops = self.overrides.stops();
        if stops.len() > MAX_STOPS || stops.iter().map(String::len).sum::<usize>() > MAX_STOP_BYTES {
            let limit = format!("stop may have {MAX_STOPS} strings, of {} KiB in all", MAX_STOP_BYTES >> 10);
            return Err(Failure::bad_request(limit));
        }
        let (request, lease) = self.target.admit(server, ticket).await?;
        let (streams, loaded) = (self.streams, lease.clone());
        let (request, (prompt, held, task)) = request.prepare(server, move || self.task(&loaded)).await?;
        let updates = Worker::submit(lease, task);
        let mut answer = Answer { request, prompt, updates, held, ended: None };
        let mut piece = answer.next().await?;
        server.metrics.count_first_token(answer.request.total_time());

        if streams {
            let parts = stream::unfold(Some((answer, wording, Some(piece))), async |state| {
                let (mut answer, mut wording, first) = state?;
                let piece = if let Some(first) = first { Ok(first) } else { answer.next().await };
                Some(match piece {
                    Ok(Piece::Text(reply)) => (wording.part(reply), Some((answer, wording, None))),
                    Ok(Piece::End(summary)) => (wording.last_part(&answer.end(summary)), None),
                    Err(failure) => (wording.failed_part(&failure), None),
                })
            });
            return Ok(stream_response(W::STREAM_TYPE, parts.fuse()));
        }
        let mut whole = Reply::default();
        loop {
            match piece {
                Piece::Text(reply) => whole.push(&reply),
                Piece::End(summary) => return Ok(json_response(&wording.whole(whole, &answer.end(summary)))),
            }
            piece = answer.next().await?;
        }
    }

    /// With its prompt, and the start of [`Answer::held`].
    fn task(self, loaded: &Lease) -> Outcome<(Vec<u32>, Option<String>, Task)> {
        let name = &self.target.name;
        if loaded.model.pooling().is_some() {
            return Err(Failure::bad_request(format!("{name} makes embeddings, and does not support generation")));
        }
        let Encoded { prompt, splitter, begun } = self.prompt.encode(name, loaded)?;
        if prompt.len() > loaded.model.plan().context {
            return Err(Failure::too_long("the prompt", prompt.len(), loaded.model.plan().context));
        }
        let overrides = self.overrides.over(&loaded.preset.overrides);
        // Stops are not sought in a call.
        let stops = if matches!(self.form, Form::Call(_)) { &[] } else { overrides.stops() };
        let mut request = Request::new(prompt.clone(), splitter.with_stops(stops));
        (request.sampling, request.cache_salt) =
            (onecopy::frontend::sampling(loaded.model.sampling(), &overrides)?, self.cache_salt);
        request.limit = overrides.limit.flatten().unwrap_or(usize::MAX);
        let mut held = matches!(self.form, Form::Call(_)).then(String::new);
        if let Form::Json(schema) | Form::Call(schema) = self.form {
            let fresh = Constraint::json_schema(&loaded.model, &schema::closed(schema))?;
            let (constraint, json) = begun::continuing(fresh, &begun)?;
            held.iter_mut().for_each(|call| call.push_str(json));
            request.mask = Some(Box::new(constraint));
        }
        Ok((prompt, held, Task::Generate(Box::new(request))))
    }
}

struct Answer {
    request: Admitted,
    prompt: Vec<u32>,
    updates: Updates,
    /// The JSON so far, where the answer must be a call.
    held: Option<String>,
    /// Waits here while that call is given.
    ended: Option<Summary>,
}

enum Piece {
    /// Never empty. Each call has an id.
    Text(Reply),
    End(Summary),
}

impl Answer {
    async fn next(&mut self) -> Outcome<Piece> {
        loop {
            if let Some(summary) = self.ended.take() {
                return Ok(Piece::End(summary));
            }
            let mut reply = Reply::default();
            match self.updates.next().await? {
                Update::Text(text) => reply = text,
                Update::Finished(summary) => self.ended = Some(summary),
                Update::Embedding(_) => {}
            }
            match &mut self.held {
                // Cut short, it is only text.
                Some(json) if self.ended.is_some() => match call_in(json) {
                    Some(call) => reply.tool_calls.push(call),
                    None => reply.answer = std::mem::take(json),
                },
                Some(json) => json.push_str(&std::mem::take(&mut reply.answer)),
                None => {}
            }
            for call in &mut reply.tool_calls {
                call.id.get_or_insert_with(|| format!("call_{:016x}", onecopy::frontend::random()));
            }
            if !reply.is_empty() {
                return Ok(Piece::Text(reply));
            }
        }
    }

    fn end(&self, summary: Summary) -> End<'_> {
        End { request: &self.request, prompt: &self.prompt, summary }
    }
}

fn call_in(json: &str) -> Option<ToolCall> {
    let call: Value = serde_json::from_str(json).ok()?;
    Some(ToolCall::new(call["name"].as_str()?, call["arguments"].as_object()?.clone()))
}
