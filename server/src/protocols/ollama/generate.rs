//! `/api/generate` and `/api/chat`.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::extract::State;
use axum::response::Response;
use onecopy::frontend::Form;
use onecopy::{ChatOptions, Message, Reply, ToolCall};
use onecopy_loader::infill::Gap;
use serde_json::{Value, json};

use super::{STREAM_TYPE, error_body, line, target, timestamp};
use crate::conversation::{Answer, Bias, Conversation, End, Event, Prompt, Scored};
use crate::failure::{Failure, Outcome};
use crate::http::body::{Illustrated, Posted};
use crate::http::fields::Fields;
use crate::http::response::{joined, json_response};
use crate::keep_alive::KeepAlive;
use crate::protocols::images::{Tally, read_with};
use crate::protocols::nulls::without_nulls;
use crate::protocols::translation::{Encoder, Whole, finish_reason, respond, with_truncation};
use crate::protocols::{logprobs, messages, sampling, tools};
use crate::service::Service;

#[derive(Clone, Copy, PartialEq)]
enum Route {
    Generate,
    RawGenerate,
    Chat,
}

pub async fn generate(State(service): State<Arc<Service>>, request: Illustrated) -> Outcome<Response> {
    let (posted, (route, prompt)) = read_with(request, prompt).await?;
    answer(service, posted, route, prompt).await
}

fn prompt(fields: &mut Fields, tally: &mut Tally) -> Outcome<(Route, Option<Prompt>)> {
    let mut asked = Message::user(fields.or_default::<String>("prompt")?);
    tally.add_listed(&mut asked, fields)?;
    let (system, earlier, options) = (fields.text("system")?, fields.or_default("context")?, options(fields)?);
    let asks = !asked.content.is_empty() || !asked.images.is_empty();
    Ok(match (fields.or_default("raw")?, fields.text("suffix")?) {
        (true, suffix) => {
            if system.or(suffix).or(fields.text("template")?).is_some() || !Vec::is_empty(&earlier) {
                return Err(Failure::bad_request("a raw prompt cannot have system, suffix, template or context"));
            }
            (Route::RawGenerate, asks.then_some(Prompt::Raw(asked.content, asked.images)))
        }
        (false, Some(_)) if !asked.images.is_empty() => {
            return Err(Failure::bad_request("a prompt cannot have both images and a suffix"));
        }
        (false, Some(suffix)) => {
            (Route::Generate, Some(Prompt::Infill(Gap { prefix: asked.content, suffix, files: Vec::new() })))
        }
        (false, None) => (Route::Generate, asks.then_some(Prompt::Turn { earlier, system, asked, options })),
    })
}

pub async fn chat(State(service): State<Arc<Service>>, request: Illustrated) -> Outcome<Response> {
    let (mut posted, messages) = read_with(request, messages::messages).await?;
    let mut options = options(&mut posted.fields)?;
    options.tools = tools::functions(&mut posted.fields)?;
    let prompt = (!messages.is_empty()).then_some(Prompt::Chat(messages, options));
    answer(service, posted, Route::Chat, prompt).await
}

fn options(fields: &mut Fields) -> Outcome<ChatOptions> {
    let mut options = ChatOptions::default();
    options.thinking = messages::thinking(fields, "think")?;
    Ok(options)
}

fn form(fields: &mut Fields) -> Outcome<Answer> {
    match fields.or_default("format")? {
        schema @ Value::Object(_) => Ok(Answer::Text(Form::Json(without_nulls(schema)))),
        format if format == "json" => Ok(Answer::Text(Form::any_object())),
        format if format.is_null() || format == "" => Ok(Answer::Anything),
        _ => Err(Failure::bad_request("format should be \"json\" or a JSON schema")),
    }
}

/// With no prompt, the model is only loaded or unloaded.
async fn answer(service: Arc<Service>, mut posted: Posted, route: Route, prompt: Option<Prompt>) -> Outcome<Response> {
    let fields = &mut posted.fields;
    let entries =
        sampling::biases(fields.0.get("options").map_or(Value::Null, |options| options["logit_bias"].clone()))?;
    let ((target, overrides), form) = (target(&service, fields).await?, form(fields)?);
    let mut lines = Lines { model: target.name.clone(), route, calls: 0 };
    let reason = match prompt {
        Some(prompt) => {
            let streams = fields.take("stream")?.unwrap_or(true);
            let conversation = Conversation {
                overrides,
                form,
                bias: Bias { entries, never_ends: false },
                logprobs: logprobs::asked(fields, false)?,
                cache_salt: fields.text("cache_salt")?,
                truncates: fields.or_default("truncate")?,
                template: if route == Route::Chat { None } else { fields.text("template")? },
                thinks_by_default: true,
                ..Conversation::new(target, vec![prompt])
            };
            return respond(service, posted, conversation, lines, streams).await;
        }
        None if target.keep_alive == Some(KeepAlive::NOT_AT_ALL) => {
            // Its file may be gone or damaged by now.
            let weights = service.catalog.find_weights(&target.name).await.map(|(_, weights)| weights);
            match service.pool.find(&target.name, weights.as_ref().ok()) {
                Some(id) => service.pool.release(id).await,
                None => drop(weights?),
            }
            "unload"
        }
        None => target.admit(&service, posted.arrival).await.map(|_| "load")?,
    };
    Ok(json_response(&joined(lines.object(Reply::default(), &[]), json!({ "done": true, "done_reason": reason }))))
}

/// Writes an answer as one JSON object, or as one a line.
struct Lines {
    /// The model's name as the request spelt it.
    model: String,
    route: Route,
    /// How many tool calls have been sent.
    calls: usize,
}

impl Lines {
    fn object(&mut self, reply: Reply, tokens: &[Scored]) -> Value {
        let mut text = match self.route {
            Route::Chat => json!({ "role": "assistant", "content": reply.answer }),
            _ => json!({ "response": reply.answer }),
        };
        if !reply.reasoning.is_empty() {
            text["thinking"] = reply.reasoning.into();
        }
        if !reply.tool_calls.is_empty() {
            text["tool_calls"] = reply.tool_calls.into_iter().map(|call| self.call(call)).collect();
        }
        let mut start = json!({ "model": self.model, "created_at": timestamp(SystemTime::now()) });
        if let listed @ [_, ..] = &logprobs::listed(tokens)[..] {
            start["logprobs"] = listed.into();
        }
        joined(start, if self.route == Route::Chat { json!({ "message": text }) } else { text })
    }

    fn call(&mut self, call: ToolCall) -> Value {
        self.calls += 1;
        json!({ "id": call.id, "function": { "index": self.calls - 1, "name": call.name, "arguments": call.arguments } })
    }

    fn last(&mut self, reply: Reply, tokens: &[Scored], end: &End) -> Value {
        let (summary, nanoseconds) = (&end.summary, |time: Duration| time.as_nanos() as u64);
        let mut figures = json!({
            "done": true,
            "done_reason": finish_reason(end),
            "total_duration": nanoseconds(end.total_time),
            "load_duration": nanoseconds(end.load_time),
            "prompt_eval_count": summary.prompt_tokens,
            "prompt_eval_cached_count": summary.reused_tokens,
            "prompt_eval_duration": nanoseconds(summary.prefill),
            "eval_count": summary.written.len(),
            // Clients divide by it, and an answer of one token has no decode step.
            "eval_duration": nanoseconds(summary.decode).max(1),
        });
        if self.route == Route::Generate {
            // The tokens of an image mean nothing without it.
            let prompt = end.prompt.iter().filter(|&&token| (token as usize) < end.tokenizer.len());
            figures["context"] = prompt.chain(&summary.written).copied().collect();
        }
        with_truncation(joined(self.object(reply, tokens), figures), end)
    }
}

impl Encoder for Lines {
    const STREAM_TYPE: &'static str = STREAM_TYPE;
    /// Clients take every line for a part of the answer.
    const PINGS: bool = false;

    fn whole(mut self, mut choices: Vec<Whole>) -> Value {
        let Whole { reply, tokens, end, .. } = choices.remove(0);
        self.last(reply, &tokens, &end)
    }

    fn part(&mut self, Event { tokens, delta, .. }: Event) -> String {
        let mut reply = Reply::default();
        match Whole::add(&mut reply, delta) {
            Some(end) => line(&self.last(reply, &tokens, &end)),
            None => line(&joined(self.object(reply, &tokens), json!({ "done": false }))),
        }
    }

    fn failed_part(&mut self, failure: &Failure) -> String {
        line(&error_body(failure))
    }
}
