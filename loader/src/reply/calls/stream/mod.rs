//! A call's arguments as JSON, while they are being written.
//!
//! What is given out is a start of the compact JSON that the whole call will have, if it turns out to be one. At the first
//! thing that only the end of the call can settle, the stream stalls, and the rest comes with [`CallDelta::End`].

mod json;
mod xml;

use serde_json::Value;

use super::Part;
use super::tools::Tools;
use crate::ToolCall;
use json::JsonStream;
pub use xml::Tags;
use xml::XmlStream;

/// A step in the writing of a call. No answer text comes between a start and its end.
#[derive(Debug, Clone, PartialEq)]
#[allow(missing_docs, reason = "`ToolCall` documents the fields of the same names")]
pub enum CallDelta {
    /// A call begins.
    Start { id: Option<String>, name: String },
    /// More of its arguments' JSON. No escape is split.
    Arguments(String),
    /// The call is whole, and is the next of the reply's tool calls.
    End,
    /// It was malformed or cut short. Its arguments stay unclosed, so no JSON parser accepts them.
    Broken,
}

/// Turns the text after a call's name into JSON.
#[derive(Debug, Clone)]
pub enum ArgumentStream {
    Json(JsonStream),
    Xml(XmlStream),
    Stalled,
}

impl ArgumentStream {
    /// For the text after the arguments' opening brace.
    pub fn json(has_bare_strings: bool) -> Self {
        Self::Json(JsonStream::new(has_bare_strings))
    }

    /// For the text after `<function=tool>`, or after GLM's `tool<arg_key>`.
    pub fn xml(tool: &str, tags: &'static Tags) -> Self {
        Self::Xml(XmlStream::new(tool, tags))
    }

    /// Adds to `json` what one more character makes certain.
    pub fn push(&mut self, character: char, tools: &Tools, json: &mut String) {
        let goes_on = match self {
            Self::Json(stream) => stream.push(character, json),
            Self::Xml(stream) => stream.push(character, tools, json),
            Self::Stalled => None,
        };
        if goes_on.is_none() {
            *self = Self::Stalled;
        }
    }
}

/// Adds `text` as it stands within a JSON string.
fn escape(text: &str, json: &mut String) {
    let quoted = Value::from(text).to_string();
    json.push_str(&quoted[1..quoted.len() - 1]);
}

/// Squares what has been streamed of a call with what the call turns out to be.
#[derive(Debug, Clone, Default)]
pub struct Deltas {
    /// The name of the call that has started, and its JSON so far.
    open: Option<(String, String)>,
}

impl Deltas {
    pub fn follow(&mut self, part: &Part, deltas: &mut Vec<CallDelta>) {
        match part {
            Part::Text(text) if text.is_empty() => {}
            Part::Text(_) => self.abandon(deltas),
            Part::Start(call) => self.start(call, deltas),
            Part::Arguments(json) => self.add(json, deltas),
            Part::Call(call) => {
                let whole = Value::from(call.arguments.clone());
                let json = whole.to_string();
                let rest = self.open.as_ref().filter(|(name, _)| *name == call.name).and_then(|(_, sent)| {
                    // A key that is written twice is streamed twice, and its last value counts.
                    let closes = |end: &&str| {
                        serde_json::from_str::<Value>(&format!("{sent}{end}")).is_ok_and(|own| own == whole)
                    };
                    json.strip_prefix(sent).or_else(|| ["}", "\"}"].into_iter().find(closes))
                });
                if rest.is_none() {
                    self.start(call, deltas);
                }
                self.add(rest.unwrap_or(&json), deltas);
                self.open = None;
                deltas.push(CallDelta::End);
            }
        }
    }

    /// Ends the call that has started, if one has, as broken.
    pub fn abandon(&mut self, deltas: &mut Vec<CallDelta>) {
        deltas.extend(self.open.take().map(|_| CallDelta::Broken));
    }

    fn start(&mut self, call: &ToolCall, deltas: &mut Vec<CallDelta>) {
        self.abandon(deltas);
        self.open = Some((call.name.clone(), String::new()));
        deltas.push(CallDelta::Start { id: call.id.clone(), name: call.name.clone() });
    }

    fn add(&mut self, json: &str, deltas: &mut Vec<CallDelta>) {
        let Some((_, sent)) = &mut self.open else { return };
        sent.push_str(json);
        match deltas.last_mut() {
            Some(CallDelta::Arguments(before)) => before.push_str(json),
            _ => deltas.push(CallDelta::Arguments(json.to_owned())),
        }
    }
}
