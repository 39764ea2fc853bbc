//! Takes tool calls out of an answer while it arrives.
//!
//! Text is read a character at a time, so how it was cut into tokens cannot matter. A [`CallScanner`] finds where a call
//! ends, and it is then parsed once. What turns out to be no call is given back as it was written.

mod gemma;
mod json;
mod scanner;
mod tools;
mod xml;

use std::mem::take;

use serde_json::Value;

use crate::ToolCall;
use crate::template::Convention;
use scanner::{CallScanner, Progress};
use tools::Tools;

/// The levels of lists and objects in a call's arguments, which count as one. Templates can write this many back.
const MAX_DEPTH: usize = 24;

/// How a convention marks its calls. An opener's or closer's first character occurs in none of them again.
#[derive(Debug, Clone, Copy)]
struct Marks {
    openers: &'static [&'static str],
    /// The mark that ends a call, which a model may leave out.
    closer: Option<&'static str>,
    inner: &'static [&'static str],
    /// Whether JSON with no opener may be a call, if no text has come since the start or the last call.
    may_be_bare: bool,
}

impl Marks {
    fn of(convention: Convention) -> Self {
        let none = Self { openers: &[], closer: None, inner: &[], may_be_bare: false };
        match convention {
            Convention::Hermes | Convention::Xml => {
                Self { openers: &["<tool_call>"], closer: Some(xml::CALL_END), ..none }
            }
            Convention::Llama => Self { openers: &["<|python_tag|>"], may_be_bare: true, ..none },
            Convention::Mistral => Self { openers: &["[TOOL_CALLS]"], inner: &[json::ID, json::ARGUMENTS], ..none },
            Convention::Gemma => {
                Self { openers: &["<|tool_call>"], closer: Some("<tool_call|>"), inner: &[gemma::QUOTE], ..none }
            }
            Convention::Phi => Self {
                openers: &[Convention::PHI_OPEN, "functools"],
                closer: Some(Convention::PHI_CLOSE),
                may_be_bare: true,
                ..none
            },
            // Harmony's calls are messages of their own: see `CallReader::addressed`.
            Convention::Harmony => none,
        }
    }
}

/// A stretch of the answer.
#[derive(Debug, Clone)]
pub enum Part {
    Text(String),
    Call(ToolCall),
}

/// What came last, white space aside.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Last {
    Nothing,
    Text,
    Call,
}

#[derive(Debug, Clone)]
pub struct CallReader {
    convention: Convention,
    marks: Marks,
    tools: Tools,
    /// White space, which is dropped if a call is next to it.
    gap: String,
    /// The start of a mark, or the call so far.
    held: String,
    scanner: Option<CallScanner>,
    last: Last,
    has_text: bool,
    ready: Vec<Part>,
}

impl CallReader {
    pub fn new(convention: Convention, tools: &[Value]) -> Self {
        Self {
            convention,
            marks: Marks::of(convention),
            tools: Tools::new(tools),
            gap: String::new(),
            held: String::new(),
            scanner: None,
            last: Last::Nothing,
            has_text: false,
            ready: Vec::new(),
        }
    }

    /// The spellings that it must be given even where they are control tokens, which print nothing.
    pub fn marks(&self) -> impl Iterator<Item = &'static str> {
        self.marks.openers.iter().chain(self.marks.inner).copied().chain(self.marks.closer)
    }

    /// Takes more of the answer, and returns the parts that are now certain.
    pub fn push(&mut self, text: &str) -> Vec<Part> {
        self.read(text);
        take(&mut self.ready)
    }

    /// Returns what is left once the answer has ended. A call that lacks more than its closer is text.
    pub fn finish(&mut self) -> Vec<Part> {
        let is_closing = self.last == Last::Call && self.marks.closer.unwrap_or_default().starts_with(&self.held);
        if self.scanner.is_some() || !is_closing {
            self.close();
        }
        take(&mut self.ready)
    }

    /// The call that a Harmony message to `recipient` makes.
    pub fn addressed(&self, recipient: &str, text: &str) -> Option<ToolCall> {
        let call = json::named(recipient.strip_prefix("functions.").unwrap_or(recipient), text)?;
        self.tools.accepts(&call).then_some(call)
    }

    fn read(&mut self, text: &str) {
        for character in text.chars() {
            if self.scanner.is_some() { self.read_call(character) } else { self.read_text(character) }
        }
    }

    fn read_text(&mut self, character: char) {
        if self.held.is_empty() {
            let parts_calls = character == ';' && self.last == Last::Call && self.marks.may_be_bare;
            if character.is_whitespace() || parts_calls {
                return self.gap.push(character);
            }
            if matches!(character, '{' | '[') && self.last != Last::Text && self.marks.may_be_bare {
                self.scanner = Some(CallScanner::new(self.convention, 0));
                return self.read_call(character);
            }
        }
        self.held.push(character);
        let closer = self.marks.closer.filter(|_| self.last == Last::Call);
        if self.marks.openers.contains(&self.held.as_str()) {
            self.scanner = Some(CallScanner::new(self.convention, self.held.len()));
        } else if closer == Some(&self.held) {
            self.held.clear();
        } else if !self.marks.openers.iter().chain(&closer).any(|mark| mark.starts_with(&self.held)) {
            // Unless it is alone, the last character may begin another mark.
            self.give_back(if self.held.len() > character.len_utf8() { character.len_utf8() } else { 0 });
        }
    }

    fn read_call(&mut self, character: char) {
        let Some(scanner) = &mut self.scanner else { return };
        self.held.push(character);
        match scanner.advance(&self.held, character, self.marks) {
            Progress::Open => {}
            Progress::Broken { unread } => self.give_back(unread),
            Progress::Whole => self.close(),
        }
    }

    /// Gives out what is held: as a call if it parses, and otherwise as text.
    fn close(&mut self) {
        let Some(calls) = self.parse() else { return self.give_back(0) };
        self.ready.extend(calls.into_iter().map(Part::Call));
        (self.scanner, self.last) = (None, Last::Call);
        self.held.clear();
    }

    /// Parses what is held. A list gives all of its calls or none.
    fn parse(&self) -> Option<Vec<ToolCall>> {
        let start = self.scanner.as_ref()?.start;
        let (text, is_bare) = (self.held[start..].trim_start(), start == 0);
        let calls = match self.convention {
            Convention::Gemma => vec![gemma::call(text)?],
            _ if text.starts_with(['{', '[']) => json::calls(text, is_bare)?,
            Convention::Xml => vec![xml::call(text, &self.tools)?],
            _ => vec![json::after_name(text)?],
        };
        (!calls.is_empty() && calls.iter().all(|call| self.tools.accepts(call))).then_some(calls)
    }

    /// Gives out what is held as text, but for its last `unread` bytes, which are read again.
    fn give_back(&mut self, unread: usize) {
        let mut text = take(&mut self.held);
        let rest = text.split_off(text.len() - unread);
        self.scanner = None;
        self.write(&text);
        self.read(&rest);
    }

    fn write(&mut self, text: &str) {
        let mut gap = take(&mut self.gap);
        if self.last == Last::Call {
            gap = if self.has_text { "\n\n" } else { "" }.to_owned();
        }
        (self.last, self.has_text) = (Last::Text, true);
        match self.ready.last_mut() {
            Some(Part::Text(before)) => before.extend([&gap, text]),
            _ => self.ready.push(Part::Text(gap + text)),
        }
    }
}
