//! Writes a message, whole or as server-sent events.

use onecopy::frontend::random;
use onecopy::{Ending, Reply};
use serde_json::{Value, json};

use super::error_body;
use crate::conversation::{Delta, End, Event};
use crate::failure::Failure;
use crate::http::response::joined;
use crate::protocols::translation::{Encoder, Whole, named_event, with_truncation};

/// Some clients send reasoning back only if it has a signature. None is checked.
const SIGNATURE: &str = "unsigned";

#[derive(Clone, Copy, PartialEq)]
enum Block {
    Thinking,
    Text,
    ToolUse,
}

pub struct Blocks {
    /// The message with no content yet.
    message: Value,
    has_started: bool,
    /// How many blocks have stopped, which is the index of the open one.
    index: usize,
    open: Option<Block>,
    has_call: bool,
    /// The events that are yet to be sent.
    events: String,
}

impl Blocks {
    pub fn new(model: &str) -> Self {
        let message = json!({
            "id": format!("msg_{:016x}", random()),
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": [],
            "stop_reason": null,
            "stop_sequence": null,
        });
        Self { message, has_started: false, index: 0, open: None, has_call: false, events: String::new() }
    }

    fn send(&mut self, kind: &str, fields: Value) {
        self.events += &named_event(&joined(json!({ "type": kind }), fields));
    }

    /// How much of the prompt was cached is known only at the end, whose counts replace these.
    fn start_message(&mut self, prompt_tokens: usize) {
        if !std::mem::replace(&mut self.has_started, true) {
            let message = joined(self.message.clone(), json!({ "usage": usage(prompt_tokens, 0, 0) }));
            self.send("message_start", json!({ "message": message }));
        }
    }

    /// Starts a block with these `fields`, unless one of its kind is open.
    fn enter(&mut self, block: Block, fields: Value) {
        if self.open != Some(block) {
            self.stop_block();
            self.open = Some(block);
            self.send("content_block_start", json!({ "index": self.index, "content_block": fields }));
        }
    }

    fn add(&mut self, delta: Value) {
        self.send("content_block_delta", json!({ "index": self.index, "delta": delta }));
    }

    fn stop_block(&mut self) {
        let Some(block) = self.open.take() else { return };
        if block == Block::Thinking {
            self.add(json!({ "type": "signature_delta", "signature": SIGNATURE }));
        }
        self.send("content_block_stop", json!({ "index": self.index }));
        self.index += 1;
    }
}

fn thinking(text: &str, signature: &str) -> Value {
    json!({ "type": "thinking", "thinking": text, "signature": signature })
}

fn text(text: &str) -> Value {
    json!({ "type": "text", "text": text })
}

fn tool_use(id: Option<String>, name: String, input: Value) -> Value {
    json!({ "type": "tool_use", "id": id, "name": name, "input": input })
}

/// Anthropic's `input_tokens` are those that were not cached.
fn usage(prompt: usize, cached: usize, output: usize) -> Value {
    json!({
        "input_tokens": prompt.saturating_sub(cached),
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached,
        "output_tokens": output,
    })
}

/// Why the message stopped, and its usage.
fn ending(end: &End, has_call: bool) -> (Value, Value) {
    let summary = &end.summary;
    let reason = match summary.ending {
        Ending::Complete if has_call => "tool_use",
        Ending::Complete if summary.stop.is_some() => "stop_sequence",
        Ending::Complete => "end_turn",
        Ending::ContextFull => "model_context_window_exceeded",
        _ => "max_tokens",
    };
    let stop = json!({ "stop_reason": reason, "stop_sequence": summary.stop.as_ref().filter(|_| !has_call) });
    let usage = usage(summary.prompt_tokens, summary.reused_tokens, summary.written.len());
    (stop, with_truncation(json!({ "usage": usage }), end))
}

impl Encoder for Blocks {
    fn whole(self, mut choices: Vec<Whole>) -> Value {
        let Whole { reply: Reply { reasoning, answer, tool_calls, .. }, end, .. } = choices.remove(0);
        let (stop, usage) = ending(&end, !tool_calls.is_empty());
        let texts = [
            (!reasoning.is_empty()).then(|| thinking(&reasoning, SIGNATURE)),
            (!answer.is_empty()).then(|| text(&answer)),
        ];
        let calls = tool_calls.into_iter().map(|call| tool_use(call.id, call.name, call.arguments.into()));
        let content = json!({ "content": Value::from_iter(texts.into_iter().flatten().chain(calls)) });
        [content, stop, usage].into_iter().fold(self.message, joined)
    }

    fn part(&mut self, Event { prompt_tokens, delta, .. }: Event) -> String {
        self.start_message(prompt_tokens);
        match delta {
            Delta::Reasoning(more) => {
                self.enter(Block::Thinking, thinking("", ""));
                self.add(json!({ "type": "thinking_delta", "thinking": more }));
            }
            Delta::Answer(more) => {
                self.enter(Block::Text, text(""));
                self.add(json!({ "type": "text_delta", "text": more }));
            }
            Delta::CallStart { id, name } => self.enter(Block::ToolUse, tool_use(Some(id), name, json!({}))),
            Delta::Arguments(json) => self.add(json!({ "type": "input_json_delta", "partial_json": json })),
            Delta::Call(_) => {
                self.has_call = true;
                self.stop_block();
            }
            Delta::End(end) => {
                self.stop_block();
                let (stop, usage) = ending(&end, self.has_call);
                self.send("message_delta", joined(json!({ "delta": stop }), usage));
                self.send("message_stop", json!({}));
            }
        }
        std::mem::take(&mut self.events)
    }

    /// A ping may come before `message_start`, which waits for the prompt's length.
    fn ping(&mut self) -> String {
        named_event(&json!({ "type": "ping" }))
    }

    fn failed_part(&mut self, failure: &Failure) -> String {
        named_event(&error_body(failure))
    }
}
