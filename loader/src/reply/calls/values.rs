//! Values as models write them: JSON, Gemma 4's `{city:<|"|>Zürich<|"|>,days:[1,2]}`, and slips in either.
//!
//! A key may be bare, a string may have any of three quotes, and a comma may trail. What has two readings is refused.

use serde_json::{Map, Value};

/// Gemma's quote, between two of which nothing is escaped.
pub const GEMMA_QUOTE: &str = "<|\"|>";
/// This only bounds the recursion. Arguments have a lower limit.
const MAX_NESTING: usize = 128;

/// What else is forgiven.
#[derive(Debug, Clone, Copy, Default)]
pub struct Leeway {
    /// The model has said that the text is complete, so brackets that are open at its end are closed.
    pub is_finished: bool,
    /// A word that is no number, truth value or null is a string.
    pub has_bare_strings: bool,
}

/// The value that is the whole of `text`.
pub fn parse(text: &str, leeway: Leeway) -> Option<Value> {
    let mut parser = Parser { rest: text, leeway };
    parser.value(0).filter(|_| parser.rest.trim().is_empty())
}

/// A number, a truth value or null, as JSON or Python has it.
pub fn literal(word: &str) -> Option<Value> {
    match word {
        "true" | "True" => Some(true.into()),
        "false" | "False" => Some(false.into()),
        "null" | "None" => Some(Value::Null),
        _ => {
            // Unless the program has serde_json's `arbitrary_precision` feature, an integer past 64 bits would be
            // rounded to a float. As a string it keeps its digits.
            let number = word.parse::<serde_json::Number>().ok()?;
            let is_long = word.len() > 19 && word.trim_start_matches('-').bytes().all(|byte| byte.is_ascii_digit());
            Some(if is_long && number.to_string() != word { word.into() } else { number.into() })
        }
    }
}

struct Parser<'a> {
    rest: &'a str,
    leeway: Leeway,
}

impl<'a> Parser<'a> {
    fn value(&mut self, depth: usize) -> Option<Value> {
        if depth > MAX_NESTING {
            None
        } else if self.eat("[") {
            self.items("]", |parser| parser.value(depth + 1)).map(Value::Array)
        } else if self.eat("{") {
            // Qwen2.5's template shows a call in doubled braces, and the model copies that.
            if self.rest.starts_with('{') {
                return self.value(depth + 1).filter(|_| self.closes("}"));
            }
            let fields = self.items("}", |parser| Some((parser.key()?, parser.value(depth + 1)?)))?;
            Some(Map::from_iter(fields).into())
        } else if let Some(quote) = self.quote() {
            self.string(quote).map(Value::String)
        } else {
            let word = self.word(&[',', ']', '}'])?;
            literal(word).or_else(|| self.leeway.has_bare_strings.then(|| word.into()))
        }
    }

    fn key(&mut self) -> Option<String> {
        let key = match self.quote() {
            Some(quote) => self.string(quote)?,
            None => self.word(&[':'])?.to_owned(),
        };
        self.eat(":").then_some(key)
    }

    fn items<T>(&mut self, close: &str, item: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(close) {
            items.push(item(self)?);
            if !self.eat(",") {
                return self.closes(close).then_some(items);
            }
        }
        Some(items)
    }

    fn closes(&mut self, close: &str) -> bool {
        self.eat(close) || self.leeway.is_finished && self.rest.is_empty()
    }

    /// The text up to one of `ends`, unless it has what may be structure.
    fn word(&mut self, ends: &[char]) -> Option<&'a str> {
        let word;
        (word, self.rest) = self.rest.split_at(self.rest.find(ends).unwrap_or(self.rest.len()));
        Some(word.trim()).filter(|word| !word.is_empty() && !word.contains(['{', '}', ',', ':', '"']))
    }

    fn quote(&mut self) -> Option<&'static str> {
        [GEMMA_QUOTE, "\"", "'"].into_iter().find(|quote| self.eat(quote))
    }

    /// The rest of a string that `quote` has opened.
    fn string(&mut self, quote: &str) -> Option<String> {
        let text;
        if quote == GEMMA_QUOTE {
            // The last string may lack its quote. With a comma, it might have been meant to end there.
            let unclosed = || {
                let text = self.rest.trim_end().strip_suffix('}')?;
                (self.leeway.is_finished && !text.contains([',', '{', '}', ']', '"'])).then_some((text, "}"))
            };
            (text, self.rest) = self.rest.split_once(quote).or_else(unclosed)?;
            return Some(text.to_owned());
        }
        let mut is_escaped = false;
        let (end, _) = self.rest.char_indices().find(|&(_, character)| {
            let ends = !is_escaped && quote.starts_with(character);
            is_escaped = !is_escaped && character == '\\';
            ends
        })?;
        (text, self.rest) = (&self.rest[..end], &self.rest[end + 1..]);
        unescaped(text)
    }

    /// Skips white space, and then `mark` if it is next.
    fn eat(&mut self, mark: &str) -> bool {
        self.rest = self.rest.trim_start();
        self.rest.strip_prefix(mark).map(|rest| self.rest = rest).is_some()
    }
}

/// The string that `text` spells. If none of its backslashes begins an escape, as in `C:\Users` or `\d+`, they are meant
/// as they stand. If only some do, nothing says which are.
pub fn unescaped(text: &str) -> Option<String> {
    let (mut json, mut characters, mut has_escapes) = (String::from('"'), text.chars(), false);
    while let Some(character) = characters.next() {
        match character {
            '\\' => {
                let escaped = characters.next()?;
                has_escapes |= "\"'\\/bfnrtu".contains(escaped);
                json.extend((escaped != '\'').then_some('\\').into_iter().chain([escaped]));
            }
            '"' | ..' ' => json.push_str(&format!("\\u{:04x}", u32::from(character))),
            _ => json.push(character),
        }
    }
    if has_escapes { serde_json::from_str(&(json + "\"")).ok() } else { Some(text.to_owned()) }
}
