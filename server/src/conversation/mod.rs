//! A request for text, in terms of no protocol: a [`Conversation`] goes in, and [`Events`] come out.

mod begun;
mod bias;
mod choice;
mod events;
mod mask;
mod prompt;
mod requests;
pub mod schema;
mod scores;
mod truncation;

use std::sync::Arc;

use onecopy::frontend::{self, Form};
use onecopy::{ChatTemplate, Constraint, MAX_TOP_LOGPROBS};
use onecopy_loader::LineLimits;
use onecopy_loader::overrides::Overrides;
use serde_json::Value;

pub use self::bias::{Bias, Biased};
pub use self::events::{Delta, End, Event, Events};
use self::mask::FormMask;
use self::prompt::Encoded;
pub use self::prompt::{Prompt, Prompter};
use self::requests::Requests;
pub use self::scores::{Candidate, Scored};
use crate::admission::{Preparation, Target};
use crate::failure::{Failure, Outcome};
use crate::http::body::Arrival;
use crate::pool::Lease;
use crate::service::Service;

/// Stop strings are limited because their matcher takes far more memory than they do.
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 16 << 10;
/// This is OpenAI's limit too.
const MAX_CHOICES: usize = 128;
/// The most answers to all of a request's prompts together.
const MAX_ANSWERS: usize = 2048;
/// The most tokens, each with its likeliest, that are held at once: those that are echoed, or of an answer that comes whole.
pub const MAX_HELD_LOGPROBS: usize = 1 << 20;

/// The form that an answer must have.
#[derive(Default)]
pub enum Answer {
    #[default]
    Anything,
    /// Text of this form, or else calls to the prompt's tools.
    Text(Form),
    /// JSON of this schema, which has a tool's `name` and `arguments` and is given as a call.
    Call(Value),
}

/// Everything that a client says of the text that it wants.
#[derive(Default)]
pub struct Conversation {
    pub target: Target,
    /// There is at least one.
    pub prompts: Vec<Prompt>,
    /// How many answers each prompt gets.
    pub choices: usize,
    pub overrides: Overrides,
    pub bias: Bias,
    pub lines: LineLimits,
    pub form: Answer,
    /// Whether an answer ends with its first call.
    pub calls_once: bool,
    /// Whether calls also come while they are written.
    pub streams_calls: bool,
    /// Asks for each token's log-probability, and this many of the likeliest.
    pub logprobs: Option<usize>,
    /// Whether each answer begins with its prompt.
    pub echoes: bool,
    pub cache_salt: Option<String>,
    /// Whether a chat that does not fit loses its oldest turns, and is not refused.
    pub truncates: bool,
    /// A template in Go's language, to use in place of the model's.
    pub template: Option<String>,
    /// Whether a model that can reason does so unless the prompt's options say otherwise.
    pub thinks_by_default: bool,
}

impl Conversation {
    pub fn new(target: Target, prompts: Vec<Prompt>) -> Self {
        Self { target, prompts, choices: 1, ..Self::default() }
    }

    /// Waits for the model, and hands it the prompts.
    pub async fn start(mut self, service: &Service, arrival: Arrival) -> Outcome<Events> {
        // A wrong option is refused before a model is loaded for it.
        self.overrides.check().map_err(Failure::bad_request)?;
        self.overrides = self.overrides.over(&service.pool.settings.sampling);
        self.check_limits().map_err(Failure::bad_request)?;
        let (target, conversation) = (self.target.clone(), Arc::new(self));
        let (admitted, lease, requests) =
            target.admit_and_prepare(service, arrival, move |lease| conversation.prepare(lease)).await?;
        Ok(Events::new(service, admitted, lease, requests))
    }

    fn check_limits(&self) -> Result<(), String> {
        let stops = self.overrides.stops();
        if stops.len() > MAX_STOPS || stops.iter().map(String::len).sum::<usize>() > MAX_STOP_BYTES {
            return Err(format!("stop may have {MAX_STOPS} strings, of {} KiB in all", MAX_STOP_BYTES >> 10));
        }
        let counts = [
            ("the number of choices", self.choices, 1, MAX_CHOICES),
            (
                "the number of prompts times that of choices",
                self.prompts.len().saturating_mul(self.choices),
                1,
                MAX_ANSWERS,
            ),
            ("the number of top logprobs", self.logprobs.unwrap_or(0), 0, MAX_TOP_LOGPROBS),
        ];
        match counts.into_iter().find(|&(_, count, least, most)| !(least..=most).contains(&count)) {
            Some((name, count, least, most)) => Err(format!("{name} is {count}; it must be from {least} to {most}")),
            None => Ok(()),
        }
    }

    fn template(&self, loaded: &Lease) -> Outcome<Option<Arc<ChatTemplate>>> {
        let metadata = loaded.model.header().metadata();
        match &self.template {
            _ if !self.prompts.iter().any(Prompt::needs_template) => Ok(None),
            Some(source) => Ok(Some(Arc::new(ChatTemplate::from_go(source, metadata, &loaded.tokenizer)?))),
            None => loaded.template(),
        }
    }

    fn prepare(self: &Arc<Self>, loaded: &Lease) -> Outcome<Preparation<Requests>> {
        let name = &self.target.name;
        if let Some(pooling) = loaded.model.pooling() {
            let own = if pooling == onecopy::Pooling::Rank { "is a reranker" } else { "makes embeddings" };
            return Err(Failure::bad_request(format!("{name} {own}, and does not support generation")));
        }
        let (overrides, context) = (self.overrides.clone().over(&loaded.preset.overrides), loaded.context());
        let (limit, template) = (overrides.limit.flatten().unwrap_or(usize::MAX), self.template(loaded)?);
        let (model, tokenizer, template) = (&loaded.model, &loaded.tokenizer, template.as_deref());
        let (header, preset) = (model.header(), &loaded.preset);
        let prompter = Prompter { name, header, tokenizer, preset, template, model: Some(model) };
        let encode = |mut prompt: Prompt| {
            if self.thinks_by_default && template.is_some_and(ChatTemplate::reasons) {
                prompt.think_by_default();
            }
            prompter.encode(prompt)
        };
        loaded.warn_if_unwritable(self.prompts.iter().flat_map(Prompt::texts));
        let mut prompts = self.prompts.iter().cloned().map(encode).collect::<Outcome<Vec<_>>>()?;
        let lengths = || prompts.iter().map(|encoded| encoded.prompt.len());
        let echoed = lengths().sum::<usize>().saturating_mul(self.choices * (1 + self.logprobs.unwrap_or(0)));
        if self.echoes && echoed > MAX_HELD_LOGPROBS {
            let counts = format!("echo would send {echoed} tokens and top logprobs; the most is {MAX_HELD_LOGPROBS}");
            return Err(Failure::bad_request(counts));
        }
        if let Some(tokens) = loaded.context_to_ask_for(&context, lengths().max().unwrap_or(0), limit, self.truncates) {
            return Ok(Preparation::Crowded(tokens));
        }
        let room = truncation::room(context.tokens(), limit);
        for (prompt, encoded) in self.prompts.iter().zip(&mut prompts) {
            if self.truncates
                && encoded.prompt.len() > room
                && let Some(shorter) = prompt.truncated(room, encode)?
            {
                *encoded = shorter;
            }
            if encoded.prompt.len() > context.tokens() {
                let shortest = || prompt.truncated(0, encode).ok().flatten();
                let can_truncate =
                    !self.truncates && shortest().is_some_and(|short| short.prompt.len() <= context.tokens());
                return Err(loaded.too_long("prompt", encoded.prompt.len(), can_truncate));
            }
        }
        // Only a chat has tools or a message to continue, and it is never one of several prompts.
        let mask = self.constrain(loaded, &mut prompts[0])?;
        Ok(Preparation::Ready(Requests {
            conversation: self.clone(),
            prompts,
            sampling: frontend::sampling(model.sampling(), &overrides)?,
            // Stops are not sought in a call.
            stops: if matches!(self.form, Answer::Call(_)) { Vec::new() } else { overrides.stops().to_vec() },
            logit_bias: self.bias.by_token(tokenizer, model.vocabulary())?,
            mask,
            strict_calls: self.strict_calls(loaded)?.map(|calls| (Arc::new(calls), tokenizer.clone())),
            limit,
            context: context.allowed,
        }))
    }

    /// The mask for the answer's form, if it has one. The splitter then also reads the calls as the client wants them.
    fn constrain(&self, loaded: &Lease, encoded: &mut Encoded) -> Outcome<Option<FormMask>> {
        let Encoded { splitter, begun, .. } = encoded;
        if self.streams_calls {
            *splitter = splitter.clone().with_call_deltas();
        }
        if self.calls_once {
            *splitter = splitter.clone().with_one_call();
        }
        let form = match &self.form {
            Answer::Anything => return Ok(None),
            Answer::Text(form) => form,
            Answer::Call(schema) => &Form::Json(schema.clone()),
        };
        let fresh = form.constraint(&loaded.model)?;
        let (constraint, json) = match form {
            Form::Json(_) => begun::continuing(fresh, begun)?,
            Form::Grammar(_) => (fresh.after(begun).unwrap_or(fresh), ""),
        };
        let openers = match self.form {
            Answer::Call(_) => {
                *splitter = splitter.clone().with_json_call(json);
                Vec::new()
            }
            _ if begun.is_empty() => splitter.call_openers(),
            _ => Vec::new(),
        };
        let may_lead = matches!(form, Form::Json(_)) && !openers.is_empty();
        Ok(Some(FormMask::new(constraint, may_lead, openers, &loaded.tokenizer)))
    }

    /// What any call that the model chooses to make is held to, if a tool is `strict`.
    fn strict_calls(&self, loaded: &Lease) -> Outcome<Option<Constraint>> {
        let (Prompt::Chat(_, options), Answer::Anything | Answer::Text(_)) = (&self.prompts[0], &self.form) else {
            return Ok(None);
        };
        Ok(schema::of_strict_call(&options.tools).map(|call| Form::Json(call).constraint(&loaded.model)).transpose()?)
    }
}
