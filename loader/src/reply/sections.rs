//! Tells which section of a reply its text is in: reasoning, the answer, or a header.
//!
//! | Convention | A reply |
//! |---|---|
//! | Tags | `<think>` reasoning `</think>` answer, as tokens or as text; Mistral's are `[THINK]` and `[/THINK]` |
//! | Gemma 4 | `<\|channel>thought` reasoning `<channel\|>` answer |
//! | Harmony | Messages of `<\|start\|>` role `<\|channel\|>` name `<\|message\|>` text `<\|end\|>` |

use std::mem::take;

use super::ReplySplitter;
use crate::template::{CLOSE_TAG, OPEN_TAG};

const GEMMA_LABEL: &str = "thought\n";
/// The most text that waits to be recognised as a header, or as white space before a tag. More is ordinary text.
const MAX_HELD: usize = 256;

/// The spellings of the markers. Each counts only where it is a control token.
pub const MARKERS: &[(&str, Marker)] = &[
    (OPEN_TAG, Marker::Open),
    (CLOSE_TAG, Marker::Close),
    ("[THINK]", Marker::Open),
    ("[/THINK]", Marker::Close),
    ("<|channel>", Marker::OpenWithLabel),
    ("<channel|>", Marker::Close),
    ("<|start|>", Marker::Start),
    ("<|channel|>", Marker::Channel),
    ("<|constrain|>", Marker::ContentType),
    ("<|message|>", Marker::Body),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Marker {
    Open,
    OpenWithLabel,
    Close,
    Start,
    Channel,
    ContentType,
    Body,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    /// The reply may yet begin with `<think>`. If `opened`, the prompt ended with one, and a second is dropped.
    Beginning {
        opened: bool,
    },
    /// Reasoning, until `</think>`.
    Tagged,
    /// The name of Gemma's channel.
    Label,
    /// Harmony's header: the role, and then the channel. Either may be followed by a recipient.
    Role,
    Channel,
    /// Reasoning, until a marker.
    Reasoning,
    /// The arguments of a Harmony call, until a marker or the end.
    Call,
    Answer,
}

impl ReplySplitter {
    pub(super) fn obey(&mut self, marker: Marker) {
        let in_header = matches!(self.state, State::Role | State::Channel);
        if marker == Marker::ContentType {
            // The marker ends the recipient's name, as a space does.
            return self.read(if in_header { " " } else { "" });
        }
        let is_same_message = in_header && matches!(marker, Marker::Channel | Marker::Body);
        let header = if is_same_message || self.held.trim().is_empty() { take(&mut self.held) } else { String::new() };
        let recipient = is_same_message.then(|| self.recipient.take().or_else(|| recipient_in(&header))).flatten();
        self.flush(false);
        self.recipient = recipient;
        let is_call = self.recipient.is_some();
        self.enter(match marker {
            Marker::Open => State::Tagged,
            Marker::OpenWithLabel => State::Label,
            Marker::Close => State::Answer,
            Marker::Start => State::Role,
            Marker::Channel | Marker::ContentType => State::Channel,
            Marker::Body if is_call && self.calls.is_some() => State::Call,
            // Commentary with no recipient is meant for the user.
            Marker::Body if is_call || header.trim_start().starts_with("analysis") => State::Reasoning,
            Marker::Body => State::Answer,
        });
    }

    pub(super) fn enter(&mut self, state: State) {
        self.state = state;
        self.reasoning.begin();
        self.answer.begin();
    }

    pub(super) fn read(&mut self, text: &str) {
        let skips_space = !text.is_empty() && take(&mut self.skips_space);
        let mut rest = text.strip_prefix(' ').filter(|_| skips_space).unwrap_or(text);
        while !rest.is_empty() {
            // The text is taken a character at a time, so that `MAX_HELD` is passed at the same one however the tokens
            // fall.
            let is_limited = matches!(self.state, State::Beginning { .. } | State::Role | State::Channel);
            let next;
            (next, rest) = rest.split_at(if is_limited { rest.ceil_char_boundary(1) } else { rest.len() });
            self.held.push_str(next);
            if let (State::Call, Some(calls), Some(recipient)) = (self.state, &mut self.calls, &self.recipient) {
                calls.follow_addressed(recipient, &self.held, next);
            }
            while self.step() {}
        }
    }

    /// Writes what it can of the held text. Returns whether the state changed.
    fn step(&mut self) -> bool {
        let held = self.held.as_str();
        match self.state {
            State::Beginning { opened } => match held.trim_start().strip_prefix(OPEN_TAG) {
                Some(rest) => (self.held, self.state) = (rest.to_owned(), State::Tagged),
                None if OPEN_TAG.starts_with(held.trim_start()) && held.len() <= MAX_HELD => return false,
                None => self.state = if opened { State::Tagged } else { State::Answer },
            },
            State::Tagged => {
                let Some((thought, rest)) = held.split_once(CLOSE_TAG) else {
                    let certain =
                        held.rfind('<').filter(|&at| CLOSE_TAG.starts_with(&held[at..])).unwrap_or(held.len());
                    self.reasoning.write_trimmed(self.held.drain(..certain).as_str());
                    return false;
                };
                self.reasoning.write_trimmed(thought);
                self.held = rest.to_owned();
                self.enter(State::Answer);
            }
            State::Label => match held.strip_prefix(GEMMA_LABEL) {
                Some(rest) => (self.held, self.state) = (rest.to_owned(), State::Reasoning),
                None if GEMMA_LABEL.starts_with(held) => return false,
                None => self.state = State::Reasoning,
            },
            State::Role | State::Channel if held.len() <= MAX_HELD => return false,
            State::Role | State::Channel => (self.held, self.state) = (without_role(held).to_owned(), State::Answer),
            State::Call => return false,
            State::Reasoning => {
                self.reasoning.write_trimmed(&take(&mut self.held));
                return false;
            }
            State::Answer => {
                self.answer.write(&take(&mut self.held));
                return false;
            }
        }
        true
    }

    /// Writes out the held text as what it seems to be, since no more text will come in this state. If it `is_cut`, a
    /// limit has ended the reply.
    pub(super) fn flush(&mut self, is_cut: bool) {
        let unfinished = self.characters.finish();
        self.read(&unfinished);
        let held = take(&mut self.held);
        let recipient = self.recipient.take();
        match self.state {
            State::Beginning { opened: false } => self.answer.write(&held),
            State::Beginning { opened: true } | State::Tagged => self.reasoning.write_trimmed(&held),
            // A model that was not trained on Harmony answers straight after the role.
            State::Role if recipient_in(&held).is_none() => self.answer.write(without_role(&held)),
            State::Role | State::Channel => self.address(recipient.or_else(|| recipient_in(&held)), "", is_cut),
            State::Call => self.address(recipient, &held, is_cut),
            State::Label | State::Reasoning | State::Answer => {}
        }
    }

    /// Ends a Harmony message to `recipient`. If tools are on offer, it is a call or else it is answer.
    fn address(&mut self, recipient: Option<String>, text: &str, is_cut: bool) {
        let (Some(recipient), Some(calls)) = (recipient, &mut self.calls) else { return };
        self.addressed = calls.addressed(&recipient, text);
        let is_given = calls.end_addressed() && is_cut;
        if self.addressed.is_none() && !is_given {
            self.answer.write(format!("to={recipient} {text}").trim_end());
        }
    }
}

fn recipient_in(header: &str) -> Option<String> {
    without_role(header).split_whitespace().find_map(|word| word.strip_prefix("to=")).map(str::to_owned)
}

fn without_role(header: &str) -> &str {
    header.trim_start().strip_prefix("assistant").unwrap_or(header)
}
