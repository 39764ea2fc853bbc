//! Writes a completion, whole or as server-sent events.

use std::collections::HashMap;
use std::time::SystemTime;

use onecopy::Reply;
use onecopy::frontend::random;
use serde_json::{Value, json};

use super::{error_body, unix_seconds};
use crate::conversation::{Conversation, Delta, End, Event, Scored};
use crate::failure::Failure;
use crate::http::response::joined;
use crate::protocols::logprobs;
use crate::protocols::translation::{Encoder, Whole, data_event, finish_reason, with_truncation};

#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    Chat,
    /// A chat that offers its tools in the older form, and looks for one call in `function_call`.
    Functions,
    Text,
}

pub struct Chunks {
    route: Route,
    /// The fields that every chunk has alike.
    common: Value,
    /// How many answers each prompt gets, and how many of the best of those the client does.
    sampled: usize,
    kept: usize,
    pub reports_logprobs: bool,
    pub reports_usage: bool,
    /// Each choice that has begun in a stream.
    streaming: HashMap<usize, Calls>,
    usage: Usage,
}

#[derive(Default)]
struct Calls {
    started: usize,
    has_whole: bool,
}

#[derive(Default)]
struct Usage {
    prompt: usize,
    cached: usize,
    completion: usize,
}

impl Chunks {
    pub fn new(route: Route, conversation: &Conversation, kept: usize) -> Self {
        let common = json!({
            "id": format!("{}-{:016x}", if route == Route::Text { "cmpl" } else { "chatcmpl" }, random()),
            "created": unix_seconds(SystemTime::now()),
            "model": conversation.target.name,
            "system_fingerprint": concat!("onecopy-", env!("CARGO_PKG_VERSION")),
        });
        let ((streaming, usage, reports_logprobs, reports_usage), sampled) = (Default::default(), conversation.choices);
        Self { route, common, sampled, kept, reports_logprobs, reports_usage, streaming, usage }
    }

    /// A prompt counts once, however many answers it has.
    fn count(&mut self, choice: usize, end: &End) {
        self.common = with_truncation(self.common.take(), end);
        self.usage.completion += end.summary.written.len();
        if choice.is_multiple_of(self.sampled) {
            self.usage.prompt += end.summary.prompt_tokens;
            self.usage.cached += end.summary.reused_tokens;
        }
    }

    fn usage(&self) -> Value {
        let Usage { prompt, cached, completion } = self.usage;
        json!({
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": { "cached_tokens": cached },
        })
    }

    fn reason(&self, end: &End, has_call: bool) -> &'static str {
        match finish_reason(end) {
            "stop" if has_call && self.route == Route::Functions => "function_call",
            "stop" if has_call => "tool_calls",
            reason => reason,
        }
    }

    /// A chat's `message` goes under `field`. A completion has only the content of it.
    fn choice(&self, index: usize, field: &str, mut message: Value, tokens: &[Scored], reason: Option<&str>) -> Value {
        if self.route == Route::Functions && message["tool_calls"][0]["index"] == 0 {
            message["function_call"] = message["tool_calls"][0]["function"].clone();
        }
        let logprobs = self.reports_logprobs.then(|| match self.route {
            Route::Text => logprobs::columns(tokens),
            _ => json!({ "content": logprobs::listed(tokens), "refusal": null }),
        });
        let (field, text) = match self.route {
            Route::Text => ("text", message["content"].as_str().unwrap_or_default().into()),
            _ => (field, message),
        };
        Value::from_iter([
            ("index", index.into()),
            (field, text),
            ("logprobs", logprobs.into()),
            ("finish_reason", reason.into()),
        ])
    }

    fn object(&self, chat_kind: &str, choices: Vec<Value>) -> Value {
        let kind = if self.route == Route::Text { "text_completion" } else { chat_kind };
        joined(self.common.clone(), Value::from_iter([("object", kind.into()), ("choices", Value::from(choices))]))
    }

    fn event(&self, choices: Vec<Value>, usage: Value) -> String {
        let mut chunk = self.object("chat.completion.chunk", choices);
        if self.reports_usage {
            chunk["usage"] = usage;
        }
        data_event(&chunk)
    }
}

fn call(index: usize, id: Option<String>, name: String, arguments: String) -> Value {
    json!({ "index": index, "id": id, "type": "function", "function": { "name": name, "arguments": arguments } })
}

fn message(Reply { reasoning, answer, tool_calls, .. }: Reply) -> Value {
    let content = Some(answer).filter(|answer| !answer.is_empty() || tool_calls.is_empty());
    let mut message = json!({ "role": "assistant", "content": content });
    if !reasoning.is_empty() {
        message["reasoning"] = reasoning.into();
    }
    if !tool_calls.is_empty() {
        let calls = tool_calls.into_iter().enumerate();
        message["tool_calls"] =
            calls.map(|(at, own)| call(at, own.id, own.name, Value::from(own.arguments).to_string())).collect();
    }
    message
}

/// What `best_of` ranks by.
fn mean_logprob(whole: &Whole) -> f32 {
    let generated = || whole.tokens.iter().filter(|scored| !scored.is_prompt).filter_map(|scored| scored.token.logprob);
    generated().sum::<f32>() / generated().count().max(1) as f32
}

impl Encoder for Chunks {
    fn whole(mut self, mut choices: Vec<Whole>) -> Value {
        choices.iter().enumerate().for_each(|(index, whole)| self.count(index, &whole.end));
        for rivals in choices.chunks_mut(self.sampled).filter(|_| self.kept < self.sampled) {
            rivals.sort_by(|one, other| mean_logprob(other).total_cmp(&mean_logprob(one)));
        }
        let best = choices.into_iter().enumerate().filter(|(place, _)| place % self.sampled < self.kept);
        let choices = best.enumerate().map(|(index, (_, Whole { reply, tokens, end, .. }))| {
            let reason = self.reason(&end, !reply.tool_calls.is_empty());
            self.choice(index, "message", message(reply), &tokens, Some(reason))
        });
        joined(self.object("chat.completion", choices.collect()), json!({ "usage": self.usage() }))
    }

    fn part(&mut self, Event { choice, tokens, delta, .. }: Event) -> String {
        // Clients join the deltas' fields, so the role is sent once.
        let mut role = if self.streaming.contains_key(&choice) { json!({}) } else { json!({ "role": "assistant" }) };
        // OpenAI's library counts the logprobs in a choice's first chunk twice.
        let opening = (self.route != Route::Text && !tokens.is_empty() && role["role"].is_string()).then(|| {
            self.event(
                vec![self.choice(choice, "delta", std::mem::replace(&mut role, json!({})), &[], None)],
                Value::Null,
            )
        });
        let (calls, mut reason) = (self.streaming.entry(choice).or_default(), None);
        let delta = match delta {
            Delta::Reasoning(text) => json!({ "reasoning": text }),
            Delta::Answer(text) => json!({ "content": text }),
            Delta::CallStart { id, name } => {
                calls.started += 1;
                json!({ "tool_calls": [call(calls.started - 1, Some(id), name, String::new())] })
            }
            Delta::Arguments(json) => {
                json!({ "tool_calls": [{ "index": calls.started - 1, "function": { "arguments": json } }] })
            }
            Delta::Call(_) => {
                calls.has_whole = true;
                if tokens.is_empty() {
                    return String::new();
                }
                json!({})
            }
            Delta::End(end) => {
                let has_call = calls.has_whole;
                self.count(choice, &end);
                reason = Some(self.reason(&end, has_call));
                json!({})
            }
        };
        opening.unwrap_or_default()
            + &self.event(vec![self.choice(choice, "delta", joined(role, delta), &tokens, reason)], Value::Null)
    }

    fn last_part(&mut self) -> String {
        let usage = if self.reports_usage { self.event(Vec::new(), self.usage()) } else { String::new() };
        usage + "data: [DONE]\n\n"
    }

    fn failed_part(&mut self, failure: &Failure) -> String {
        data_event(&error_body(failure))
    }
}
