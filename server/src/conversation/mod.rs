//! A request for text, in terms of no protocol: a [`Conversation`] goes in, and [`Events`] come out.

mod begun;
mod events;
mod prompt;
pub mod schema;
mod truncation;

use std::sync::Arc;

use onecopy::frontend::{self, Form};
use onecopy::{ChatTemplate, Request};
use onecopy_loader::overrides::Overrides;
use serde_json::Value;

pub use self::events::{End, Event, Events};
use self::prompt::Encoded;
pub use self::prompt::Prompt;
use crate::admission::{Preparation, Target};
use crate::failure::{Failure, Outcome};
use crate::http::body::Arrival;
use crate::pool::{Lease, Submission};
use crate::service::Service;

/// Stop strings are limited because their matcher takes far more memory than they do.
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 16 << 10;

/// The form that an answer must have.
#[derive(Default)]
pub enum Answer {
    #[default]
    Anything,
    Text(Form),
    /// JSON of this schema, which has a tool's `name` and `arguments` and is given as a call.
    Call(Value),
}

/// Everything that a client says of the text that it wants.
pub struct Conversation {
    pub target: Target,
    pub prompt: Prompt,
    pub overrides: Overrides,
    pub form: Answer,
    pub cache_salt: Option<String>,
    /// Whether a chat that does not fit loses its oldest turns, and is not refused.
    pub truncates: bool,
    /// A template in Go's language, to use in place of the model's.
    pub template: Option<String>,
    /// Whether a model that can reason does so unless the prompt's options say otherwise.
    pub thinks_by_default: bool,
}

/// A conversation as the engine takes it.
struct Prepared {
    request: Request,
    prompt: Vec<u32>,
    /// The JSON that the conversation has begun, where the answer must be a tool call.
    call: Option<String>,
    /// How many messages were left out.
    truncated: usize,
}

impl Conversation {
    /// Waits for the model, and hands it the prompt.
    pub async fn start(mut self, service: &Service, arrival: Arrival) -> Outcome<Events> {
        // A wrong option is refused before a model is loaded for it.
        self.overrides.check().map_err(Failure::bad_request)?;
        self.overrides = self.overrides.over(&service.pool.settings.sampling);
        let stops = self.overrides.stops();
        if stops.len() > MAX_STOPS || stops.iter().map(String::len).sum::<usize>() > MAX_STOP_BYTES {
            let limit = format!("stop may have {MAX_STOPS} strings, of {} KiB in all", MAX_STOP_BYTES >> 10);
            return Err(Failure::bad_request(limit));
        }
        let target = self.target.clone();
        let (admitted, lease, Prepared { request, prompt, call, truncated }) =
            target.admit_and_prepare(service, arrival, move |lease| self.prepare(lease)).await?;
        let updates = lease.submit(Submission::Generate(Box::new(request)));
        Ok(Events { admitted, prompt, updates, call, truncated, ended: None, metrics: Some(service.metrics.clone()) })
    }

    fn template(&self, loaded: &Lease) -> Outcome<Option<Arc<ChatTemplate>>> {
        let metadata = loaded.model.header().metadata();
        match &self.template {
            _ if !self.prompt.needs_template() => Ok(None),
            Some(source) => Ok(Some(Arc::new(ChatTemplate::from_go(source, metadata, &loaded.tokenizer)?))),
            None => loaded.template(),
        }
    }

    fn prepare(&self, loaded: &Lease) -> Outcome<Preparation<Prepared>> {
        let name = &self.target.name;
        if loaded.model.pooling().is_some() {
            return Err(Failure::bad_request(format!("{name} makes embeddings, and does not support generation")));
        }
        let (overrides, context) = (self.overrides.clone().over(&loaded.preset.overrides), loaded.context());
        let (limit, template) = (overrides.limit.flatten().unwrap_or(usize::MAX), self.template(loaded)?);
        let encode = |mut prompt: Prompt| {
            if self.thinks_by_default && template.as_ref().is_some_and(|template| template.reasons()) {
                prompt.think_by_default();
            }
            prompt.encode(name, loaded, template.as_deref())
        };
        loaded.warn_if_unwritable(self.prompt.texts());
        let mut encoded = (encode(self.prompt.clone())?, 0);
        let tokens = encoded.0.prompt.len();
        if let Some(tokens) = loaded.context_to_ask_for(&context, tokens, limit, self.truncates) {
            return Ok(Preparation::Crowded(tokens));
        }
        let room = truncation::room(context.tokens(), limit);
        if self.truncates && tokens > room {
            encoded = self.prompt.truncated(room, encode)?.unwrap_or(encoded);
        }
        let (Encoded { prompt, splitter, begun, preamble }, truncated) = encoded;
        if prompt.len() > context.tokens() {
            let shortest = || self.prompt.truncated(0, encode).ok().flatten();
            let can_truncate =
                !self.truncates && shortest().is_some_and(|(short, _)| short.prompt.len() <= context.tokens());
            return Err(loaded.too_long("prompt", prompt.len(), can_truncate));
        }
        // Stops are not sought in a call.
        let stops = if matches!(self.form, Answer::Call(_)) { &[] } else { overrides.stops() };
        let mut request = Request::new(prompt.clone(), splitter.with_stops(stops));
        (request.sampling, request.cache_salt) =
            (frontend::sampling(loaded.model.sampling(), &overrides)?, self.cache_salt.clone());
        (request.limit, request.context, request.preamble) = (limit, context.allowed, preamble);
        let mut call = matches!(self.form, Answer::Call(_)).then(String::new);
        let form = match &self.form {
            Answer::Anything => None,
            Answer::Text(form) => Some(form),
            Answer::Call(schema) => Some(&Form::Json(schema.clone())),
        };
        if let Some(form) = form {
            let fresh = form.constraint(&loaded.model)?;
            let (constraint, json) = match form {
                Form::Json(_) => begun::continuing(fresh, &begun)?,
                Form::Grammar(_) => (fresh.after(&begun).unwrap_or(fresh), ""),
            };
            call.iter_mut().for_each(|call| call.push_str(json));
            request.mask = Some(Box::new(constraint));
        }
        Ok(Preparation::Ready(Prepared { request, prompt, call, truncated }))
    }
}
