//! Takes tool calls out of an answer while it arrives.
//!
//! Text is read a character at a time, so how it was cut into tokens cannot matter. A [`CallScanner`] finds where a call
//! ends, and it is then parsed once. A slip is forgiven if it has one reading. What turns out to be no call is given back
//! as it was written.

mod json;
mod marks;
mod reasoning;
mod scanner;
mod tools;
mod values;
mod xml;

use std::mem::take;

use serde_json::Value;

use crate::ToolCall;
use crate::template::Convention;
use marks::Marks;
pub use reasoning::CallsInReasoning;
use scanner::{CallScanner, Ending};
use tools::Tools;
use values::Leeway;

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

    /// Returns what is left once the answer is over. If it `has_ended`, the model ended it, and no limit did. Otherwise a
    /// call that lacks more than its closer is text.
    pub fn finish(&mut self, has_ended: bool) -> Vec<Part> {
        while let Some(scanner) = &self.scanner {
            self.end(scanner.finish(&self.held, has_ended));
        }
        let is_closing = self.last == Last::Call && self.marks.closer.unwrap_or_default().starts_with(&self.held);
        if !is_closing {
            self.give_back(0);
        }
        take(&mut self.ready)
    }

    /// The call that a Harmony message to `recipient` makes.
    pub fn addressed(&self, recipient: &str, text: &str) -> Option<ToolCall> {
        self.tools.accept(json::named(recipient, text, Leeway::default())?)
    }

    fn read(&mut self, text: &str) {
        for character in text.chars() {
            if self.scanner.is_some() { self.read_call(character) } else { self.read_text(character) }
        }
    }

    fn read_text(&mut self, character: char) {
        if self.held.is_empty() {
            // After a call may come a separator, or a bracket too many.
            if character.is_whitespace() || self.last == Last::Call && matches!(character, ';' | ',' | '}' | ']') {
                return self.gap.push(character);
            }
            if matches!(character, '{' | '[') && self.last != Last::Text && self.marks.may_be_bare {
                return self.begin_without_opener(character.encode_utf8(&mut [0; 4]));
            }
        }
        self.held.push(character);
        let Marks { openers, starts, closer, .. } = self.marks;
        let closer = closer.filter(|_| self.last == Last::Call);
        if openers.contains(&self.held.as_str()) {
            self.scanner = Some(CallScanner::new(self.marks, self.held.len(), false));
        } else if let Some(start) = starts.iter().find(|&&start| start == self.held) {
            self.begin_without_opener(start);
        } else if closer == Some(&self.held) {
            self.held.clear();
        } else if !openers.iter().chain(starts).chain(&closer).any(|mark| mark.starts_with(&self.held)) {
            // Unless it is alone, the last character may begin another mark.
            self.give_back(if self.held.len() > character.len_utf8() { character.len_utf8() } else { 0 });
        }
    }

    fn begin_without_opener(&mut self, start: &str) {
        self.scanner = Some(CallScanner::new(self.marks, 0, self.last == Last::Text));
        self.held.clear();
        self.read(start);
    }

    fn read_call(&mut self, character: char) {
        self.held.push(character);
        let ending = self.scanner.as_mut().and_then(|scanner| scanner.advance(&self.held, character, &self.tools));
        ending.into_iter().for_each(|ending| self.end(ending));
    }

    /// Gives out what is held: as calls if it parses, and otherwise as text.
    fn end(&mut self, ending: Ending) {
        let (unread, calls) = match ending {
            Ending::Whole { unread, is_finished } => (unread, self.parse(unread, is_finished)),
            Ending::Broken { unread } => (unread, None),
        };
        let Some(calls) = calls else { return self.give_back(unread) };
        self.ready.extend(calls.into_iter().map(Part::Call));
        (self.scanner, self.last) = (None, Last::Call);
        let held = take(&mut self.held);
        self.read(&held[held.len() - unread..]);
    }

    /// Parses what is held, but for its last `unread` bytes. A list gives all of its calls or none.
    fn parse(&self, unread: usize, is_finished: bool) -> Option<Vec<ToolCall>> {
        let start = self.scanner.as_ref()?.start;
        let text = self.held[start..self.held.len() - unread].trim_start();
        let leeway = Leeway { is_finished, has_bare_strings: false };
        let calls = match self.convention {
            _ if text.starts_with(['{', '[']) => json::calls(text, start == 0, leeway)?,
            Convention::Hermes | Convention::Xml => vec![xml::call(text, &self.tools, is_finished)?],
            Convention::Gemma => {
                let named = text.strip_prefix(json::CALL).unwrap_or(text);
                vec![json::after_name(named, Leeway { has_bare_strings: true, ..leeway })?]
            }
            _ => vec![json::after_name(text, leeway)?],
        };
        calls.into_iter().map(|call| self.tools.accept(call)).collect::<Option<Vec<_>>>().filter(|all| !all.is_empty())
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
