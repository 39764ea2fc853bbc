//! Streams arguments that are [an object](crate::reply::calls::values), with its slips mended.

use std::mem::take;

use serde_json::Value;

use super::escape;
use crate::reply::calls::marks::GEMMA_CLOSER;
use crate::reply::calls::values::{self, GEMMA_QUOTE};

/// The most of a string that waits to be told from markup.
const MAX_HELD: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Expected {
    Key,
    Colon,
    Value,
    Comma,
}

#[derive(Debug, Clone)]
pub struct JsonStream {
    has_bare_strings: bool,
    /// The bracket that closes each open list or object.
    closers: Vec<char>,
    expected: Expected,
    /// A comma waits for the item after it, since it may only trail.
    owes_comma: bool,
    /// The quote of the string that is open.
    quote: Option<&'static str>,
    /// A bare word, or within a string the start of an escape or a mark.
    held: String,
}

impl JsonStream {
    pub fn new(has_bare_strings: bool) -> Self {
        let (closers, held) = (vec!['}'], String::new());
        Self { has_bare_strings, closers, expected: Expected::Key, owes_comma: false, quote: None, held }
    }

    /// `None` where the stream stalls, as it does before the last brace.
    pub fn push(&mut self, character: char, json: &mut String) -> Option<()> {
        if let Some(quote) = self.quote {
            return self.push_quoted(character, quote, json);
        }
        let ends_word = matches!(character, ',' | ':' | '}' | ']');
        if !self.held.is_empty() && !ends_word {
            self.held.push(character);
            if self.held == GEMMA_QUOTE {
                self.held.clear();
                self.open_string(GEMMA_QUOTE, json);
            }
            return Some(());
        }
        self.end_word(json)?;
        match (self.expected, character) {
            _ if character.is_whitespace() => {}
            (Expected::Colon, ':') => {
                json.push(':');
                self.expected = Expected::Value;
            }
            (Expected::Comma, ',') => (self.owes_comma, self.expected) = (true, self.first_of_item()),
            (_, '}' | ']') if self.expected == Expected::Comma || self.expected == self.first_of_item() => {
                self.closers.pop().filter(|&closer| closer == character && !self.closers.is_empty())?;
                json.push(character);
                (self.owes_comma, self.expected) = (false, Expected::Comma);
            }
            (Expected::Value, '{' | '[') => {
                self.begin_item(character.encode_utf8(&mut [0; 4]), json);
                self.closers.push(if character == '{' { '}' } else { ']' });
                self.expected = self.first_of_item();
            }
            (Expected::Colon | Expected::Comma, _) | (_, '{' | '[' | ',' | ':' | '}' | ']') => return None,
            (_, '"') => self.open_string("\"", json),
            (_, '\'') => self.open_string("'", json),
            _ => self.held.push(character),
        }
        Some(())
    }

    fn first_of_item(&self) -> Expected {
        if self.closers.last() == Some(&'}') { Expected::Key } else { Expected::Value }
    }

    fn begin_item(&mut self, text: &str, json: &mut String) {
        json.extend([if take(&mut self.owes_comma) { "," } else { "" }, text]);
    }

    fn end_item(&mut self) {
        self.expected = if self.expected == Expected::Key { Expected::Colon } else { Expected::Comma };
    }

    fn open_string(&mut self, quote: &'static str, json: &mut String) {
        self.begin_item("\"", json);
        self.quote = Some(quote);
    }

    fn end_word(&mut self, json: &mut String) -> Option<()> {
        let held = take(&mut self.held);
        let value = match (held.trim_end(), self.expected) {
            ("", _) => return Some(()),
            (word, Expected::Key) => Value::from(word),
            (word, _) => values::literal(word).or_else(|| self.has_bare_strings.then(|| word.into()))?,
        };
        self.begin_item(&value.to_string(), json);
        self.end_item();
        Some(())
    }

    fn push_quoted(&mut self, character: char, quote: &str, json: &mut String) -> Option<()> {
        self.held.push(character);
        if quote == GEMMA_QUOTE {
            // Where the last quote is left out, the call's brace and closer are not the string's.
            let closes_call =
                |rest: &str| rest.strip_prefix('}').is_some_and(|rest| GEMMA_CLOSER.starts_with(rest.trim()));
            let may_be_markup = |rest: &str| rest.len() <= MAX_HELD && (quote.starts_with(rest) || closes_call(rest));
            let certain = self.held.char_indices().map(|(at, _)| at).find(|&at| may_be_markup(&self.held[at..]));
            escape(self.held.drain(..certain.unwrap_or(self.held.len())).as_str(), json);
        } else if self.held != quote && self.held != "\\" {
            match values::unescaped(&self.held) {
                Some(text) => escape(&text, json),
                // The escapes of a surrogate pair take twelve characters.
                None => return (self.held.len() < 12 && !self.held.ends_with(quote)).then_some(()),
            }
            self.held.clear();
        }
        if self.held == quote {
            json.push('"');
            (self.quote, self.held) = (None, String::new());
            self.end_item();
        }
        Some(())
    }
}
