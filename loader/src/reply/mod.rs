//! Separates a model's reasoning, answer and tool calls while the tokens arrive.

mod calls;
mod lines;
mod sections;
mod stops;
mod writer;

use std::mem::take;

use hashbrown::HashMap;
use serde_json::Value;

use crate::template::{CLOSE_TAG, OPEN_TAG};
use crate::{ChatTemplate, Message, TokenId, Tokenizer, ToolCall, Unfinished, Utf8Stream};
pub use calls::CallDelta;
use calls::{CallReader, CallsInReasoning, Deltas, Part};
use lines::LineFilter;
pub use lines::LineLimits;
use sections::{MARKERS, Marker, State};
use stops::StopFilter;
use writer::Writer;

/// A model's reply, or the part of it that one token adds.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Reply {
    /// The model's reasoning before its answer.
    pub reasoning: String,
    /// What the model says to the user.
    pub answer: String,
    /// The tools that it asks to run, each one whole.
    pub tool_calls: Vec<ToolCall>,
    /// The calls as they are written, [if that was asked for](ReplySplitter::with_call_deltas).
    #[doc(hidden)]
    pub call_deltas: Vec<CallDelta>,
}

impl Reply {
    /// Appends the next part.
    pub fn push(&mut self, next: &Self) {
        self.reasoning.push_str(&next.reasoning);
        self.answer.push_str(&next.answer);
        self.tool_calls.extend_from_slice(&next.tool_calls);
        self.call_deltas.extend_from_slice(&next.call_deltas);
    }

    /// Whether it has no text and no calls.
    pub fn is_empty(&self) -> bool {
        self.reasoning.is_empty() && self.answer.is_empty() && self.tool_calls.is_empty() && self.call_deltas.is_empty()
    }
}

impl From<Reply> for Message {
    fn from(reply: Reply) -> Self {
        Self { reasoning: reply.reasoning, tool_calls: reply.tool_calls, ..Self::assistant(reply.answer) }
    }
}

/// Turns generated tokens into reasoning, answer and tool calls, in whole characters and with no markers.
///
/// The white space around reasoning is dropped. A reply with no reasoning is all answer, as it was written.
///
/// ```
/// # use onecopy_loader::{ChatOptions, ChatTemplate, Reply, ReplySplitter, Tokenizer};
/// # fn read(tokenizer: &Tokenizer, template: &ChatTemplate, options: &ChatOptions, prompt: &[u32], generated: &[u32]) {
/// let mut splitter = ReplySplitter::new(tokenizer, prompt).with_tools(template, &options.tools);
/// let mut reply = Reply::default();
/// for &token in generated {
///     reply.push(&splitter.push(token));
///     if splitter.has_ended() {
///         break;
///     }
/// }
/// reply.push(&splitter.finish());
/// for call in &reply.tool_calls {
///     println!("{} with {:?}", call.name, call.arguments);
/// }
/// # }
/// ```
#[derive(Debug, Clone)]
pub struct ReplySplitter {
    tokenizer: Tokenizer,
    markers: Vec<(TokenId, Marker)>,
    characters: Utf8Stream,
    state: State,
    /// Text whose meaning is not known yet.
    held: String,
    /// Whether the next space is the one that the tokenizer puts before any text.
    skips_space: bool,
    /// Whom the header so far addresses, which makes the message a tool call.
    recipient: Option<String>,
    /// The tokens that begin reasoning, while nothing has been generated.
    reasoning_openers: Vec<TokenId>,
    reasoning: Writer,
    answer: Writer,
    calls: Option<CallReader>,
    calls_in_reasoning: Option<CallsInReasoning>,
    /// The control tokens that calls are written with, and their spellings.
    call_marks: Vec<(TokenId, &'static str)>,
    /// A Harmony call that has just ended.
    addressed: Option<ToolCall>,
    deltas: Option<Deltas>,
    /// The reply ends when this is 0.
    calls_left: usize,
    lines: LineFilter,
    stops: StopFilter,
    /// The stops that spell a control token.
    stop_tokens: HashMap<TokenId, String>,
    /// The end token or the stop token that has been pushed.
    last_token: Option<TokenId>,
}

impl ReplySplitter {
    /// A splitter for the continuation of a raw prompt, all of which is answer.
    pub fn raw(tokenizer: &Tokenizer) -> Self {
        Self {
            tokenizer: tokenizer.clone(),
            markers: Vec::new(),
            characters: Utf8Stream::new(),
            state: State::Answer,
            held: String::new(),
            skips_space: false,
            recipient: None,
            reasoning_openers: Vec::new(),
            reasoning: Writer::default(),
            answer: Writer::default(),
            calls: None,
            calls_in_reasoning: None,
            call_marks: Vec::new(),
            addressed: None,
            deltas: None,
            calls_left: usize::MAX,
            lines: LineFilter::default(),
            stops: StopFilter::new(&[]),
            stop_tokens: HashMap::new(),
            last_token: None,
        }
    }

    /// A splitter for what follows `prompt`, which may itself have opened the reasoning.
    pub fn new(tokenizer: &Tokenizer, prompt: &[TokenId]) -> Self {
        let markers = MARKERS.iter().filter_map(|&(spelling, marker)| Some((tokenizer.control(spelling)?, marker)));
        let mut splitter = Self { markers: markers.collect(), ..Self::raw(tokenizer) };
        // Only a template can write a marker, so the prompt's last ones say where the reply starts.
        let opens =
            |&id: &TokenId| matches!(splitter.marker(id), Some(Marker::Open | Marker::OpenWithLabel | Marker::Start));
        for &token in &prompt[prompt.iter().rposition(opens).unwrap_or(prompt.len())..] {
            splitter.accept(token);
        }
        (splitter.reasoning, splitter.answer) = Default::default();
        splitter.reasoning.begin();
        if splitter.state == State::Answer {
            let texts = prompt.iter().rev().map(|&id| tokenizer.piece(id)).take_while(|piece| !piece.is_empty());
            let tail =
                texts.take(2 * OPEN_TAG.len()).collect::<Vec<_>>().into_iter().rev().collect::<Vec<_>>().concat();
            splitter.state = State::Beginning { opened: tail.trim_ascii_end().ends_with(OPEN_TAG.as_bytes()) };
            splitter.skips_space = tokenizer.adds_space() && !tail.ends_with(b"\n");
            // A prompt that ends with a marker or a closing tag has settled whether there is reasoning.
            let is_space = |piece: &[u8]| !piece.is_empty() && piece.trim_ascii().is_empty();
            let last = prompt.iter().rfind(|&&id| !is_space(tokenizer.piece(id)));
            let has_tag = [OPEN_TAG, CLOSE_TAG].iter().any(|tag| tail.trim_ascii_end().ends_with(tag.as_bytes()));
            if !has_tag && last.is_none_or(|&id| splitter.marker(id).is_none()) {
                let openers =
                    MARKERS.iter().filter(|(_, marker)| matches!(marker, Marker::Open | Marker::OpenWithLabel));
                let as_text = tokenizer.find(OPEN_TAG).filter(|&id| splitter.marker(id).is_none());
                splitter.reasoning_openers =
                    openers.filter_map(|(spelling, _)| tokenizer.control(spelling)).chain(as_text).collect();
            }
        }
        splitter
    }

    /// A splitter for the rest of a message, whose white space is kept from the first token on.
    #[doc(hidden)]
    pub fn continuing(tokenizer: &Tokenizer, begun: &Unfinished) -> Self {
        let fresh = Self::new(tokenizer, &begun.prompt);
        let state = match fresh.state {
            _ if begun.answer.is_some() => State::Answer,
            State::Reasoning => State::Reasoning,
            _ => State::Tagged,
        };
        Self { markers: fresh.markers, state, ..Self::raw(tokenizer) }
    }

    /// Ends the answer before the first of `stops` to be completed. They are not looked for in reasoning or in a call.
    ///
    /// One that spells a control token also ends the reply at that token, wherever it comes. An empty one is ignored.
    pub fn with_stops(mut self, stops: &[String]) -> Self {
        self.stops = StopFilter::new(stops);
        self.stop_tokens =
            stops.iter().filter_map(|stop| Some((self.tokenizer.control(stop)?, stop.clone()))).collect();
        self
    }

    /// Reads calls to `tools`, which are [`crate::ChatOptions::tools`], in the form that `template` teaches.
    ///
    /// Each call comes whole, and a slip that has one reading is forgiven. One that is otherwise malformed, cut short or
    /// to another tool comes as answer instead. A call in the reasoning counts only if the model then ends its reply with
    /// no answer. With no tools, or a template that does not [take them](ChatTemplate::takes_tools), nothing is a call.
    pub fn with_tools(mut self, template: &ChatTemplate, tools: &[Value]) -> Self {
        let convention = template.convention().filter(|_| !tools.is_empty());
        self.calls = convention.map(|convention| CallReader::new(convention, tools));
        self.calls_in_reasoning = self.calls.as_ref().map(CallsInReasoning::new);
        let marks = self.calls.iter().flat_map(CallReader::marks);
        self.call_marks = marks.filter_map(|mark| Some((self.tokenizer.control(mark)?, mark))).collect();
        self
    }

    /// Also gives each call to [its tools](Self::with_tools) as [`Reply::call_deltas`]. One that has started and is then
    /// cut short by a limit does not come as answer too.
    #[doc(hidden)]
    pub fn with_call_deltas(mut self) -> Self {
        self.calls.iter_mut().for_each(|calls| calls.streams = true);
        Self { deltas: Some(Deltas::default()), ..self }
    }

    /// Ends the reply with its first call.
    #[doc(hidden)]
    pub fn with_one_call(self) -> Self {
        Self { calls_left: 1, ..self }
    }

    /// Reads an answer that is `{"name": …, "arguments": …}` as a call to one of [its tools](Self::with_tools), whatever
    /// the template teaches. The prompt ends with `begun` of that.
    #[doc(hidden)]
    pub fn with_json_call(mut self, begun: &str) -> Self {
        self.calls.iter_mut().for_each(|calls| calls.expect_json(begun));
        self
    }

    /// Ends the answer at a line.
    #[doc(hidden)]
    pub fn with_line_limits(self, limits: LineLimits) -> Self {
        Self { lines: LineFilter::new(limits), ..self }
    }

    /// The texts with which an answer begins a call to one of [its tools](Self::with_tools).
    #[doc(hidden)]
    pub fn call_openers(&self) -> Vec<String> {
        self.calls.iter().flat_map(CallReader::openers).collect()
    }

    /// The call that is being written, if there is one, as the start of `{"name": …, "arguments": …}`. Whatever the
    /// template teaches, the rest of that JSON ends it.
    #[doc(hidden)]
    pub fn open_call(&self) -> Option<String> {
        match (self.state, self.calls.as_ref()?) {
            (State::Call, calls) => calls.open_addressed(self.recipient.as_ref()?, &self.held),
            (_, calls) => calls.open_call(),
        }
    }

    /// Takes the next token, and returns the text and calls that are now certain. Once the reply [has
    /// ended](Self::has_ended), that is nothing.
    pub fn push(&mut self, token: TokenId) -> Reply {
        if self.has_ended() || self.tokenizer.is_end(token) || self.stop_tokens.contains_key(&token) {
            self.last_token.get_or_insert(token);
            return Reply::default();
        }
        self.reasoning_openers.clear();
        self.accept(token);
        self.written()
    }

    /// Whether an end token or a stop has been pushed. [`Self::finish`] gives what is left.
    pub fn has_ended(&self) -> bool {
        self.last_token.is_some() || self.is_full()
    }

    /// Whether the answer takes no more text or calls.
    fn is_full(&self) -> bool {
        self.stops.has_stopped() || self.lines.has_ended || self.calls_left == 0
    }

    /// The one of [its stops](Self::with_stops) that has ended the reply, if one has.
    pub fn stop(&self) -> Option<&str> {
        self.stops.stop().or_else(|| self.stop_tokens.get(&self.last_token?).map(String::as_str))
    }

    /// Whether the next token's text would be answer: no reasoning, header or Harmony call is open.
    ///
    /// To hold the answer alone to a grammar, mask the logits while this is true, but spare
    /// [`Self::reasoning_openers`]. Give the grammar a token if this is true both before and after it is pushed.
    pub fn is_answering(&self) -> bool {
        matches!(self.state, State::Answer | State::Beginning { opened: false })
    }

    /// The tokens with which the model may begin to reason, although it [would be answering](Self::is_answering).
    ///
    /// There are none after the first token, or if the prompt has opened or closed the reasoning itself.
    pub fn reasoning_openers(&self) -> &[TokenId] {
        &self.reasoning_openers
    }

    /// Returns what was held back when the reply ended, which may include a call.
    pub fn finish(mut self) -> Reply {
        self.flush(self.last_token.is_none());
        let mut rest = self.written();
        let (reasoning, answer) = match self.calls_in_reasoning.take() {
            Some(calls) if self.last_token.is_some() => calls.finish(self.state != State::Answer),
            Some(mut calls) => (calls.release(), String::new()),
            None => Default::default(),
        };
        rest.reasoning += &reasoning;
        let finish = |calls: &mut CallReader| [calls.push(&answer), calls.finish(self.last_token.is_some())].concat();
        let parts = self.calls.as_mut().map(finish).unwrap_or_default();
        self.deliver(parts, &mut rest);
        self.deltas.iter_mut().for_each(|deltas| deltas.abandon(&mut rest.call_deltas));
        rest.answer += &self.stops.finish();
        rest
    }

    fn accept(&mut self, token: TokenId) {
        match self.marker(token) {
            Some(marker) => self.obey(marker),
            None => {
                let mark = self.call_marks.iter().find(|&&(id, _)| id == token).map(|(_, mark)| mark.as_bytes());
                let text = self.characters.push(mark.unwrap_or_else(|| self.tokenizer.piece(token)));
                self.read(&text);
            }
        }
    }

    fn marker(&self, token: TokenId) -> Option<Marker> {
        self.markers.iter().find(|&&(id, _)| id == token).map(|&(_, marker)| marker)
    }

    fn written(&mut self) -> Reply {
        let mut reply = Reply { reasoning: take(&mut self.reasoning.ready), ..Reply::default() };
        let answer = take(&mut self.answer.ready);
        if let Some(calls) = &mut self.calls_in_reasoning {
            reply.reasoning = calls.push(&reply.reasoning);
            reply.reasoning.extend((!answer.is_empty() || self.addressed.is_some()).then(|| calls.release()));
        }
        let mut parts = match &mut self.calls {
            Some(calls) => calls.push(&answer),
            None => vec![Part::Text(answer)],
        };
        parts.extend(self.addressed.take().map(Part::Call));
        self.deliver(parts, &mut reply);
        reply
    }

    /// Adds `parts` to `reply`, until the answer is full.
    fn deliver(&mut self, parts: Vec<Part>, reply: &mut Reply) {
        for part in parts {
            if self.is_full() {
                return;
            }
            self.deltas.iter_mut().for_each(|deltas| deltas.follow(&part, &mut reply.call_deltas));
            match part {
                Part::Text(text) => reply.answer += &self.stops.push(self.lines.push(&text)),
                Part::Call(call) => {
                    reply.tool_calls.push(call);
                    self.calls_left -= 1;
                }
                Part::Start(_) | Part::Arguments(_) => {}
            }
        }
    }
}
