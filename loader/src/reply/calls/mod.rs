//! Takes tool calls out of an answer while it arrives.
//!
//! Text is read a character at a time, so how it was cut into tokens cannot matter. A [`CallScanner`] finds where a call
//! ends, and it is then parsed once. A slip is forgiven if it has one reading. What turns out to be no call is given back
//! as it was written. So is a call with no opener that text follows, since it is only being quoted.

mod glm;
mod json;
mod marks;
mod reasoning;
mod scanner;
mod stream;
mod tools;
mod values;
mod xml;

use std::mem::take;

use serde_json::{Map, Value};

use crate::ToolCall;
use crate::template::Convention;
use marks::{FENCE, Marks, unfenced};
pub use reasoning::CallsInReasoning;
use scanner::{CallScanner, Ending};
use stream::{ArgumentStream, Tags};
pub use stream::{CallDelta, Deltas};
use tools::Tools;
use values::Leeway;

/// A call whose arguments begin later than this comes whole.
const MAX_STREAMED_HEAD: usize = 512;

/// A stretch of the answer.
#[derive(Debug, Clone)]
pub enum Part {
    Text(String),
    Call(ToolCall),
    /// What seems to be a call, with no arguments yet. The next text or call says whether it was one.
    Start(ToolCall),
    /// More of its arguments, as JSON.
    Arguments(String),
}

/// What was given out last.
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
    /// White space, which is dropped if a call is next to it, and the text of the `unopened` calls.
    gap: String,
    /// Calls with no opener, which wait for a closer, a call with an opener or the end of the reply.
    unopened: Vec<ToolCall>,
    /// Whether a fence that came after an opener is yet to be closed.
    is_fenced: bool,
    /// The start of a mark, or the call so far.
    held: String,
    scanner: Option<CallScanner>,
    last: Last,
    has_text: bool,
    ready: Vec<Part>,
    /// Whether calls are given out while they are written too.
    pub streams: bool,
    /// The arguments of the call that has been started, until it is given out or given back.
    stream: Option<ArgumentStream>,
}

impl CallReader {
    pub fn new(convention: Convention, tools: &[Value]) -> Self {
        Self {
            convention,
            marks: Marks::of(convention),
            tools: Tools::new(tools),
            gap: String::new(),
            unopened: Vec::new(),
            is_fenced: false,
            held: String::new(),
            scanner: None,
            last: Last::Nothing,
            has_text: false,
            ready: Vec::new(),
            streams: false,
            stream: None,
        }
    }

    /// The spellings that it must be given even where they are control tokens, which print nothing.
    pub fn marks(&self) -> impl Iterator<Item = &'static str> {
        self.marks.openers.iter().chain(self.marks.inner).copied().chain(self.marks.closer)
    }

    /// The texts with which an answer that is a call begins.
    pub fn openers(&self) -> Vec<String> {
        let is_llama = self.convention == Convention::Llama;
        let bare = self.tools.names().filter(|_| is_llama).map(|name| format!(r#"{{"name": "{name}", "parameters":"#));
        self.marks.openers.iter().map(|&opener| opener.to_owned()).chain(bare).collect()
    }

    /// Takes bare JSON for a call in any convention. The answer goes on from `begun`.
    pub fn expect_json(&mut self, begun: &str) {
        self.marks.may_be_bare = true;
        self.read(begun);
    }

    /// As [`crate::ReplySplitter::open_call`]. JSON with no opener is a call once its arguments begin.
    pub fn open_call(&self) -> Option<String> {
        const ARGUMENTS: &str = r#""arguments":"#;
        let start = self.scanner.as_ref()?.start;
        let call = self.held[start..].trim_start().replacen(r#""parameters":"#, ARGUMENTS, 1);
        (start > 0 || call.contains(ARGUMENTS)).then_some(call)
    }

    /// The same for a Harmony message to `recipient`, which has this `text` so far.
    pub fn open_addressed(&self, recipient: &str, text: &str) -> Option<String> {
        Some(format!(r#"{{"name": {}, "arguments": {text}"#, Value::from(self.tools.find(recipient)?)))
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
            let ending = scanner.finish(&self.held, has_ended);
            let is_call = |unread, is_finished| self.parse(unread, is_finished).is_some();
            if self.stream.is_some()
                && self.unopened.is_empty()
                && !has_ended
                && !matches!(ending, Ending::Whole { unread, is_finished } if is_call(unread, is_finished))
            {
                // What there is of it has been given out as a call.
                return take(&mut self.ready);
            }
            self.end(ending);
        }
        let is_closing = self.held.is_empty() || self.closers().any(|closer| closer.starts_with(&self.held));
        if is_closing && self.follows_call() && !self.needs_closer() {
            self.give_calls();
        } else {
            self.give_back(0);
        }
        take(&mut self.ready)
    }

    /// The call that a Harmony message to `recipient` makes. It may have the brace that closes [`Self::open_addressed`].
    pub fn addressed(&self, recipient: &str, text: &str) -> Option<ToolCall> {
        let named = |text| json::named(recipient, text, Leeway::default());
        self.tools.accept(named(text).or_else(|| named(text.trim_end().strip_suffix('}')?))?)
    }

    /// Streams a Harmony message to `recipient`, whose text is `held` so far and has just grown by `new`.
    pub fn follow_addressed(&mut self, recipient: &str, held: &str, new: &str) {
        for (at, character) in new.char_indices() {
            let before = &held[..held.len() - new.len() + at];
            if character != '{' || before.len() > MAX_STREAMED_HEAD || !before.trim().is_empty() {
                self.follow(character);
            } else if let Some(call) = self.addressed(recipient, "{}").filter(|_| self.streams) {
                self.start(call, ArgumentStream::json(false));
            }
        }
    }

    /// Whether the Harmony message that has now ended was being streamed.
    pub fn end_addressed(&mut self) -> bool {
        self.stream.take().is_some()
    }

    fn start(&mut self, call: ToolCall, stream: ArgumentStream) {
        self.ready.extend([Part::Start(call), Part::Arguments("{".into())]);
        self.stream = Some(stream);
    }

    fn follow(&mut self, character: char) {
        let mut json = String::new();
        self.stream.iter_mut().for_each(|stream| stream.push(character, &self.tools, &mut json));
        self.ready.extend((!json.is_empty()).then_some(Part::Arguments(json)));
    }

    /// The call whose arguments begin after the `last` of what is held. One with no opener may be only an example, so it
    /// is not streamed, unless the convention's calls are bare.
    fn head(&self, last: char) -> Option<(ToolCall, ArgumentStream)> {
        let start = self.scanner.as_ref()?.start;
        let is_meant = self.unopened.is_empty() && (start > 0 || self.marks.may_be_bare && self.last != Last::Text);
        let head = unfenced(Some(&self.held[start..]).filter(|head| is_meant && head.len() <= MAX_STREAMED_HEAD)?);
        if let Some(function) = head.strip_prefix(xml::FUNCTION).filter(|_| self.marks.has_xml()) {
            let tool = self.tools.find(xml::named(function).filter(|(_, rest)| rest.is_empty())?.0)?;
            return Some((ToolCall::new(tool, Map::new()), ArgumentStream::xml(tool, &Tags::QWEN)));
        }
        if let Some(name) = head.strip_suffix(glm::KEY).filter(|_| self.marks.has_pairs()) {
            let tool = self.tools.find(name.trim())?;
            return Some((ToolCall::new(tool, Map::new()), ArgumentStream::xml(tool, &Tags::GLM)));
        }
        // The brace is that of the arguments if closing it makes a call that has none.
        let call = self.calls_in(&(last == '{').then(|| format!("{head}}}"))?, true, true)?.pop()?;
        let has_bare_strings = self.convention == Convention::Gemma && !head.starts_with(['{', '[']);
        call.arguments.is_empty().then(|| (call, ArgumentStream::json(has_bare_strings)))
    }

    fn read(&mut self, text: &str) {
        for character in text.chars() {
            if self.scanner.is_some() { self.read_call(character) } else { self.read_text(character) }
        }
    }

    fn follows_call(&self) -> bool {
        self.last == Last::Call || !self.unopened.is_empty()
    }

    /// The marks that would close the last call.
    fn closers(&self) -> impl Iterator<Item = &'static str> {
        self.marks.closer.into_iter().chain(self.is_fenced.then_some(FENCE)).filter(|_| self.follows_call())
    }

    /// Whether the unopened calls are brackets after text, which only a closer tells from an example.
    fn needs_closer(&self) -> bool {
        self.last == Last::Text && !self.unopened.is_empty() && !self.gap.trim_start().starts_with(xml::FUNCTION)
    }

    fn read_text(&mut self, character: char) {
        // After a call may come a separator, or a bracket too many.
        let is_gap = character.is_whitespace() || self.follows_call() && matches!(character, ';' | ',' | '}' | ']');
        if self.held.is_empty() && is_gap {
            return self.gap.push(character);
        }
        self.held.push(character);
        let (Marks { openers, starts, closer, has_json_start, may_be_bare, .. }, held) = (self.marks, &*self.held);
        let is_bare = may_be_bare && self.last != Last::Text && matches!(held, "{" | "[");
        let may_be_json = has_json_start && (self.last != Last::Text || closer.is_some());
        let is_json = may_be_json.then(|| json::is_start(held)).flatten();
        let may_be_mark =
            openers.iter().chain(starts).copied().chain(self.closers()).any(|mark| mark.starts_with(held));
        if openers.contains(&held) {
            self.scanner = Some(CallScanner::new(self.marks, held.len()));
        } else if is_bare || is_json == Some(true) || starts.contains(&held) {
            self.scanner = Some(CallScanner::new(self.marks, 0));
            let start = take(&mut self.held);
            self.read(&start);
        } else if self.closers().any(|closer| closer == held) {
            self.held.clear();
            self.is_fenced = false;
            self.give_calls();
        } else if !may_be_mark && is_json.is_none() {
            // Another mark may begin after the first character.
            self.give_back(held.len() - held.ceil_char_boundary(1));
        }
    }

    fn read_call(&mut self, character: char) {
        self.held.push(character);
        if self.stream.is_some() {
            self.follow(character);
        } else if self.streams
            && matches!(character, '{' | '>')
            && let Some((call, stream)) = self.head(character)
        {
            self.start(call, stream);
        }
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
        let (start, held) = (self.scanner.take().map_or(0, |scanner| scanner.start), take(&mut self.held));
        let (text, rest) = held.split_at(held.len() - unread);
        if start == 0 {
            if self.last == Last::Call && self.unopened.is_empty() {
                self.gap.clear();
            }
            self.gap.push_str(text);
            self.unopened.extend(calls);
            self.stream.iter_mut().for_each(|stream| *stream = ArgumentStream::Stalled);
        } else {
            if self.needs_closer() {
                self.gap.truncate(self.gap.trim_end().len());
                self.write("");
            }
            self.is_fenced = text[start..].trim_start().starts_with(FENCE);
            self.give_calls();
            self.ready.extend(calls.into_iter().map(Part::Call));
        }
        self.read(rest);
    }

    /// Gives out the unopened calls, which have turned out to be meant.
    fn give_calls(&mut self) {
        self.ready.extend(self.unopened.drain(..).map(Part::Call));
        (self.last, self.stream) = (Last::Call, None);
    }

    /// Parses what is held, but for its last `unread` bytes. A list gives all of its calls or none.
    fn parse(&self, unread: usize, is_finished: bool) -> Option<Vec<ToolCall>> {
        let start = self.scanner.as_ref()?.start;
        self.calls_in(unfenced(&self.held[start..self.held.len() - unread]), start == 0, is_finished)
    }

    fn calls_in(&self, text: &str, is_bare: bool, is_finished: bool) -> Option<Vec<ToolCall>> {
        let leeway = Leeway { is_finished, has_bare_strings: false };
        let calls = match self.convention {
            _ if text.starts_with(['{', '[']) => json::calls(text, is_bare, leeway)?,
            Convention::Hermes | Convention::Xml => vec![xml::call(text, &self.tools, is_finished)?],
            Convention::Glm => vec![glm::call(text, &self.tools, is_finished)?],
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

    /// Gives out `text`, which makes the unopened calls before it text too.
    fn write(&mut self, text: &str) {
        let (mut gap, has_quoted) = (take(&mut self.gap), !take(&mut self.unopened).is_empty());
        if self.last == Last::Call {
            gap = [if self.has_text { "\n\n" } else { "" }, if has_quoted { &gap } else { "" }].concat();
        }
        (self.last, self.has_text, self.is_fenced, self.stream) = (Last::Text, true, false, None);
        match self.ready.last_mut() {
            Some(Part::Text(before)) => before.extend([&gap, text]),
            _ => self.ready.push(Part::Text(gap + text)),
        }
    }
}
