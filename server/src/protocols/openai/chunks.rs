//! Writes a completion, whole or as server-sent events.

use std::time::SystemTime;

use onecopy::frontend::random;
use onecopy::{Reply, ToolCall};
use serde_json::{Value, json};

use super::{error_body, unix_seconds};
use crate::conversation::End;
use crate::failure::Failure;
use crate::http::response::joined;
use crate::protocols::translation::{Encoder, finish_reason, with_truncation};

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
    reports_usage: bool,
    /// Clients join the deltas' fields, so the role is sent once.
    has_begun: bool,
    /// How many tool calls have been sent.
    calls: usize,
}

impl Chunks {
    pub fn new(route: Route, model: String, reports_usage: bool) -> Self {
        let common = json!({
            "id": format!("{}-{:016x}", if route == Route::Text { "cmpl" } else { "chatcmpl" }, random()),
            "created": unix_seconds(SystemTime::now()),
            "model": model,
            "system_fingerprint": concat!("onecopy-", env!("CARGO_PKG_VERSION")),
        });
        Self { route, common, reports_usage, has_begun: false, calls: 0 }
    }

    fn choice(&mut self, reply: Reply, is_delta: bool, end: Option<&End>) -> Value {
        let text = match self.route {
            Route::Text => json!({ "text": reply.answer }),
            _ => json!({ if is_delta { "delta" } else { "message" }: self.message(reply, is_delta) }),
        };
        let called = if self.route == Route::Functions { "function_call" } else { "tool_calls" };
        let reason = end.map(finish_reason).map(|why| if why == "stop" && self.calls > 0 { called } else { why });
        joined(json!({ "index": 0, "logprobs": null, "finish_reason": reason }), text)
    }

    fn message(&mut self, reply: Reply, is_delta: bool) -> Value {
        let is_first = !std::mem::replace(&mut self.has_begun, true);
        let mut message = if is_first { json!({ "role": "assistant" }) } else { json!({}) };
        match reply.answer.is_empty() {
            true if is_delta => {}
            true if !reply.tool_calls.is_empty() => message["content"] = Value::Null,
            _ => message["content"] = reply.answer.into(),
        }
        if !reply.reasoning.is_empty() {
            message["reasoning"] = reply.reasoning.into();
        }
        if !reply.tool_calls.is_empty() {
            message["tool_calls"] = reply.tool_calls.into_iter().map(|call| self.call(call)).collect();
            if self.route == Route::Functions && message["tool_calls"][0]["index"] == 0 {
                message["function_call"] = message["tool_calls"][0]["function"].clone();
            }
        }
        message
    }

    fn call(&mut self, call: ToolCall) -> Value {
        self.calls += 1;
        let function = json!({ "name": call.name, "arguments": Value::from(call.arguments).to_string() });
        json!({ "index": self.calls - 1, "id": call.id, "type": "function", "function": function })
    }

    fn object(&self, chat_kind: &str, choices: Value) -> Value {
        let kind = if self.route == Route::Text { "text_completion" } else { chat_kind };
        joined(self.common.clone(), json!({ "object": kind, "choices": choices }))
    }

    fn event(&self, choices: Value, usage: Value) -> String {
        let mut chunk = self.object("chat.completion.chunk", choices);
        if self.reports_usage {
            chunk["usage"] = usage;
        }
        format!("data: {chunk}\n\n")
    }
}

fn usage(End { summary, .. }: &End) -> Value {
    json!({
        "prompt_tokens": summary.prompt_tokens,
        "completion_tokens": summary.written.len(),
        "total_tokens": summary.prompt_tokens + summary.written.len(),
        "prompt_tokens_details": { "cached_tokens": summary.reused_tokens },
    })
}

impl Encoder for Chunks {
    const STREAM_TYPE: &'static str = "text/event-stream";

    fn whole(&mut self, reply: Reply, end: &End) -> Value {
        self.common = with_truncation(self.common.take(), end);
        let choice = self.choice(reply, false, Some(end));
        joined(self.object("chat.completion", json!([choice])), json!({ "usage": usage(end) }))
    }

    fn part(&mut self, reply: Reply) -> String {
        let choice = self.choice(reply, true, None);
        self.event(json!([choice]), Value::Null)
    }

    fn last_part(&mut self, end: &End) -> String {
        self.common = with_truncation(self.common.take(), end);
        let choice = self.choice(Reply::default(), true, Some(end));
        let usage = if self.reports_usage { self.event(json!([]), usage(end)) } else { String::new() };
        format!("{}{usage}data: [DONE]\n\n", self.event(json!([choice]), Value::Null))
    }

    fn failed_part(&mut self, failure: &Failure) -> String {
        format!("data: {}\n\n", error_body(failure))
    }
}
