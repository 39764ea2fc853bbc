//! Leaves out the oldest turns of a chat that does not fit.

use onecopy::{Message, Role};

use super::prompt::{Encoded, Prompt};
use crate::failure::Outcome;

/// Old turns also make way for an answer of one part in this many of the context.
const ANSWER_PARTS: usize = 8;

/// The longest prompt that leaves enough of `context` for an answer of up to `limit` tokens.
pub fn room(context: usize, limit: usize) -> usize {
    context - limit.min(context / ANSWER_PARTS)
}

/// Where a chat can start: at each later message of the user's, unless that stands between a tool call and its result.
fn turn_starts(messages: &[Message]) -> Vec<usize> {
    let (mut starts, mut is_result_ahead) = (Vec::new(), false);
    for (index, message) in messages.iter().enumerate().rev() {
        match message.role {
            Role::Tool | Role::Assistant => is_result_ahead = message.role == Role::Tool,
            Role::User if !is_result_ahead => starts.push(index),
            _ => {}
        }
    }
    let first = messages.iter().position(|message| message.role != Role::System);
    starts.into_iter().rev().filter(|&start| Some(start) != first).collect()
}

/// The messages from `start` on, after every earlier system message.
fn from(messages: &[Message], start: usize) -> Vec<Message> {
    let kept = messages.iter().enumerate().filter(|(index, message)| *index >= start || message.role == Role::System);
    kept.map(|(_, message)| message.clone()).collect()
}

impl Prompt {
    /// Encodes as many of the last turns as fit `room`, or else the last alone. It is `None` if there is no turn to leave out.
    pub fn truncated(&self, room: usize, encode: impl Fn(Self) -> Outcome<Encoded>) -> Outcome<Option<Encoded>> {
        let Self::Chat(messages, options) = self else { return Ok(None) };
        let starts = turn_starts(messages);
        let encode_from = |start| encode(Self::Chat(from(messages, start), options.clone()));
        let too_long =
            starts.partition_point(|&start| !encode_from(start).is_ok_and(|short| short.prompt.len() <= room));
        let Some(&start) = starts.get(too_long).or(starts.last()) else { return Ok(None) };
        Ok(Some(Encoded { truncated: messages.len() - from(messages, start).len(), ..encode_from(start)? }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each letter is a message: `s`ystem, `u`ser, `a`ssistant or `t`ool.
    fn chat(roles: &str) -> Vec<Message> {
        let role = |letter| match letter {
            's' => Role::System,
            'u' => Role::User,
            'a' => Role::Assistant,
            _ => Role::Tool,
        };
        roles.chars().map(|letter| Message::new(role(letter), letter)).collect()
    }

    #[test]
    fn a_chat_is_cut_between_whole_turns_and_keeps_its_system_messages() {
        for (roles, expected) in [
            ("suauau", &["suau", "su"][..]),
            ("suattauatu", &["suatu", "su"]),
            ("uautau", &["u"]),
            ("uasuas", &["suas"]),
            ("sau", &["su"]),
            ("suatat", &[]),
        ] {
            let kept = |start| from(&chat(roles), start).into_iter().map(|message| message.content).collect::<String>();
            assert_eq!(Vec::from_iter(turn_starts(&chat(roles)).into_iter().map(kept)), expected, "{roles}");
        }
    }
}
