//! Writes a response, whole or as server-sent events.

use std::mem::take;
use std::time::SystemTime;

use onecopy::frontend::random;
use onecopy::{Ending, Reply, ToolCall};
use serde_json::{Value, json};

use super::tools::{InputStream, Toolbox, input_in};
use crate::conversation::{Delta, End, Event, Scored};
use crate::failure::{Failure, TOO_LONG};
use crate::http::response::joined;
use crate::protocols::logprobs;
use crate::protocols::openai::unix_seconds;
use crate::protocols::translation::{Encoder, Whole, named_event, with_truncation};

/// Clients that ask for `encrypted_content` may send back nothing else of the reasoning. It is this and then the text.
pub const UNENCRYPTED: &str = "plain:";

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Reasoning,
    Message,
    Function,
    Custom,
}

impl Kind {
    /// The item's type, the start of its id, the name of the events that stream it, and the field that has its whole text.
    fn names(self) -> [&'static str; 4] {
        match self {
            Self::Reasoning => ["reasoning", "rs", "reasoning_text", "text"],
            Self::Message => ["message", "msg", "output_text", "text"],
            Self::Function => ["function_call", "fc", "function_call_arguments", "arguments"],
            Self::Custom => ["custom_tool_call", "ctc", "custom_tool_call_input", "input"],
        }
    }

    fn is_call(self) -> bool {
        matches!(self, Self::Function | Self::Custom)
    }
}

/// The item that is being written.
struct Open {
    kind: Kind,
    /// Its fields but for its text and its status.
    fields: Value,
    text: String,
    logprobs: Vec<Value>,
    input: InputStream,
}

impl Open {
    /// The part of its content that has the text, if it is no call.
    fn part(&self) -> Value {
        let part = json!({ "type": self.kind.names()[2], "text": self.text });
        if self.kind == Kind::Message {
            joined(part, json!({ "annotations": [], "logprobs": self.logprobs }))
        } else {
            part
        }
    }

    fn item(&self, status: &str) -> Value {
        let text = match self.kind {
            kind if kind.is_call() => json!({ kind.names()[3]: self.text }),
            _ => json!({ "content": Value::from_iter((!self.text.is_empty()).then(|| self.part())) }),
        };
        joined(joined(self.fields.clone(), text), json!({ "status": status }))
    }
}

pub struct Items {
    /// The response, with the items that are done.
    response: Value,
    toolbox: Toolbox,
    keeps_reasoning: bool,
    open: Option<Open>,
    /// All of the reasoning, whose tokens are counted at the end.
    reasoning: String,
    /// How many events there have been, and those that are yet to be sent.
    sequence: usize,
    events: String,
}

impl Items {
    /// The response has the `repeated` fields of its request too.
    pub fn new(model: &str, repeated: Value, toolbox: Toolbox, keeps_reasoning: bool) -> Self {
        let response = json!({
            "id": format!("resp_{:016x}", random()),
            "object": "response",
            "created_at": unix_seconds(SystemTime::now()),
            "model": model,
            "status": "in_progress",
            "error": null,
            "incomplete_details": null,
            "store": false,
            "output": [],
            "usage": null,
        });
        let (open, reasoning, sequence, events) = Default::default();
        Self { response: joined(response, repeated), toolbox, keeps_reasoning, open, reasoning, sequence, events }
    }

    fn send(&mut self, kind: &str, fields: Value) {
        self.events += &named_event(&joined(
            json!({ "type": format!("response.{kind}"), "sequence_number": self.sequence }),
            fields,
        ));
        self.sequence += 1;
    }

    fn send_response(&mut self, kind: &str) {
        self.send(kind, json!({ "response": self.response }));
    }

    fn begin(&mut self) {
        if self.sequence == 0 {
            self.send_response("created");
            self.send_response("in_progress");
        }
    }

    /// Sends an event about the item that is `open`.
    fn send_item(&mut self, open: &Open, kind: &str, fields: Value) {
        let mut place = json!({ "output_index": self.response["output"].as_array().map_or(0, Vec::len) });
        if !kind.starts_with("output_item") {
            place["item_id"] = open.fields["id"].clone();
            if !open.kind.is_call() {
                place["content_index"] = 0.into();
            }
        }
        self.send(kind, joined(place, fields));
    }

    /// Starts an item with these `fields`, unless one of its kind is open.
    fn enter(&mut self, kind: Kind, fields: Value) {
        if self.open.as_ref().is_some_and(|open| open.kind == kind) {
            return;
        }
        self.close("completed");
        let [name, prefix, ..] = kind.names();
        let fields = joined(json!({ "id": format!("{prefix}_{:016x}", random()), "type": name }), fields);
        let open = Open { kind, fields, text: String::new(), logprobs: Vec::new(), input: InputStream::default() };
        self.send_item(&open, "output_item.added", json!({ "item": open.item("in_progress") }));
        if !kind.is_call() {
            self.send_item(&open, "content_part.added", json!({ "part": open.part() }));
        }
        self.open = Some(open);
    }

    fn add(&mut self, text: &str, tokens: &[Scored]) {
        let Some(mut open) = self.open.take_if(|_| !text.is_empty()) else { return };
        let mut delta = json!({ "delta": text });
        if open.kind == Kind::Message {
            let logprobs = logprobs::listed(tokens);
            delta["logprobs"] = logprobs.clone().into();
            open.logprobs.extend(logprobs);
        }
        open.text += text;
        self.send_item(&open, &format!("{}.delta", open.kind.names()[2]), delta);
        self.open = Some(open);
    }

    fn close(&mut self, status: &str) {
        let Some(mut open) = self.open.take() else { return };
        let [.., name, field] = open.kind.names();
        let mut done = json!({ field: open.text });
        match open.kind {
            Kind::Message => done["logprobs"] = open.logprobs.clone().into(),
            Kind::Function => done["name"] = open.fields["name"].clone(),
            Kind::Reasoning if self.keeps_reasoning => {
                open.fields["encrypted_content"] = [UNENCRYPTED, &open.text].concat().into()
            }
            _ => {}
        }
        // A client runs a call once it is done, and nothing in raw text would show that it has been cut short.
        if open.kind != Kind::Custom || status == "completed" {
            self.send_item(&open, &format!("{name}.done"), done);
            if !open.kind.is_call() {
                self.send_item(&open, "content_part.done", json!({ "part": open.part() }));
            }
            self.send_item(&open, "output_item.done", json!({ "item": open.item(status) }));
        }
        self.response["output"].as_array_mut().into_iter().for_each(|output| output.push(open.item(status)));
    }

    fn start_call(&mut self, id: Option<&String>, name: &str) {
        let tool = self.toolbox.called(name);
        let mut fields = json!({ "call_id": id, "name": tool.name });
        tool.namespace.into_iter().for_each(|namespace| fields["namespace"] = namespace.into());
        self.enter(if tool.is_custom { Kind::Custom } else { Kind::Function }, fields);
    }

    /// Adds what has not been streamed of a call, which may be all of it.
    fn end_call(&mut self, call: ToolCall) {
        self.start_call(call.id.as_ref(), &call.name);
        let Some(Open { kind, text, .. }) = &self.open else { return };
        let whole =
            if *kind == Kind::Custom { input_in(call.arguments) } else { Value::from(call.arguments).to_string() };
        match whole.strip_prefix(text.as_str()) {
            Some(rest) => self.add(rest, &[]),
            // The model wrote the text twice, and the second counts.
            None if *kind == Kind::Custom => {
                self.close("incomplete");
                self.start_call(call.id.as_ref(), &call.name);
                self.add(&whole, &[]);
            }
            None => {}
        }
        self.close("completed");
    }

    fn end(&mut self, end: &End) {
        let (summary, is_complete) = (&end.summary, end.summary.ending == Ending::Complete);
        let status = if is_complete { "completed" } else { "incomplete" };
        self.close(status);
        let (input, output) = (summary.prompt_tokens, summary.written.len());
        let usage = json!({
            "input_tokens": input,
            "input_tokens_details": { "cached_tokens": summary.reused_tokens, "cache_write_tokens": 0 },
            "output_tokens": output,
            "output_tokens_details": { "reasoning_tokens": end.tokenizer.encode_plain(&self.reasoning).len().min(output) },
            "total_tokens": input + output,
        });
        let fields = json!({
            "status": status,
            "completed_at": is_complete.then(|| unix_seconds(SystemTime::now())),
            "incomplete_details": (!is_complete).then(|| json!({ "reason": "max_output_tokens" })),
            "usage": usage,
        });
        self.response = with_truncation(joined(self.response.take(), fields), end);
        self.send_response(status);
    }

    fn follow(&mut self, delta: Delta, tokens: &[Scored]) {
        match delta {
            Delta::Reasoning(text) => {
                self.enter(Kind::Reasoning, json!({ "summary": [] }));
                self.add(&text, &[]);
                self.reasoning += &text;
            }
            Delta::Answer(text) => {
                let is_first = self.open.as_ref().is_none_or(|open| open.kind != Kind::Message);
                self.enter(Kind::Message, json!({ "role": "assistant" }));
                self.add(&text, if is_first { own_tokens(tokens, &text) } else { tokens });
            }
            Delta::CallStart { id, name } => self.start_call(Some(&id), &name),
            Delta::Arguments(json) => {
                let input =
                    self.open.as_mut().filter(|open| open.kind == Kind::Custom).map(|open| open.input.push(&json));
                self.add(&input.unwrap_or(json), &[]);
            }
            Delta::Call(call) => self.end_call(call),
            Delta::End(end) => self.end(&end),
        }
    }
}

/// The last of `tokens`, which spell `text`. Those before them closed the reasoning.
fn own_tokens<'a>(tokens: &'a [Scored], text: &str) -> &'a [Scored] {
    let mut missing = text.len();
    let start = tokens.iter().rposition(|scored| {
        missing = missing.saturating_sub(scored.token.bytes.len());
        missing == 0
    });
    &tokens[start.unwrap_or(0)..]
}

impl Encoder for Items {
    fn whole(mut self, mut choices: Vec<Whole>) -> Value {
        let Whole { reply: Reply { reasoning, answer, tool_calls, .. }, tokens, answer_tokens, end } =
            choices.remove(0);
        let texts = [
            (!reasoning.is_empty()).then_some(Delta::Reasoning(reasoning)),
            (!answer.is_empty()).then_some(Delta::Answer(answer)),
        ];
        let deltas =
            texts.into_iter().flatten().chain(tool_calls.into_iter().map(Delta::Call)).chain([Delta::End(end)]);
        deltas.for_each(|delta| self.follow(delta, &tokens[answer_tokens.clone()]));
        self.response
    }

    fn part(&mut self, Event { delta, tokens, .. }: Event) -> String {
        self.begin();
        self.follow(delta, &tokens);
        take(&mut self.events)
    }

    /// Codex counts only events as signs of life, and not comments.
    fn ping(&mut self) -> String {
        if self.sequence == 0 {
            self.send_response("created");
        }
        self.send_response("in_progress");
        take(&mut self.events)
    }

    fn failed_part(&mut self, failure: &Failure) -> String {
        self.begin();
        let code =
            failure.code.unwrap_or(if failure.status.is_server_error() { "server_error" } else { "invalid_prompt" });
        self.response["status"] = "failed".into();
        self.response["error"] = json!({ "code": code, "message": failure.message });
        self.send_response("failed");
        take(&mut self.events)
    }

    /// OpenAI reports an overflow so, and Codex knows it no other way.
    fn is_streamed(failure: &Failure) -> bool {
        failure.code == Some(TOO_LONG)
    }
}
