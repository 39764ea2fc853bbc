//! Gemma 4's calls: `call:weather{city:<|"|>Zürich<|"|>,days:[1,2]}`. Keys are bare, and strings have no escapes.

use serde_json::{Map, Value};

use super::{MAX_DEPTH, json};
use crate::ToolCall;

pub const QUOTE: &str = "<|\"|>";

pub fn call(text: &str) -> Option<ToolCall> {
    let text = text.strip_prefix("call:")?;
    let (name, arguments) = text.split_at(text.find('{')?);
    let mut parser = Parser(arguments);
    let Value::Object(arguments) = parser.value(0)? else { return None };
    parser.0.is_empty().then(|| ToolCall::new(name.trim(), arguments))
}

/// A parser, which is the text that it has yet to read.
struct Parser<'a>(&'a str);

impl<'a> Parser<'a> {
    fn value(&mut self, depth: usize) -> Option<Value> {
        if depth > MAX_DEPTH {
            None
        } else if self.eat(QUOTE) {
            self.until(QUOTE).map(Value::from)
        } else if self.eat("[") {
            self.items("]", |parser| parser.value(depth + 1)).map(Value::Array)
        } else if self.eat("{") {
            let fields = self.items("}", |parser| Some((parser.key()?.to_owned(), parser.value(depth + 1)?)))?;
            Some(Map::from_iter(fields).into())
        } else {
            let word;
            (word, self.0) = self.0.split_at(self.0.find([',', ']', '}'])?);
            json::value(word)
        }
    }

    fn key(&mut self) -> Option<&'a str> {
        if self.eat(QUOTE) {
            return self.until(QUOTE).filter(|_| self.eat(":"));
        }
        self.until(":").map(str::trim).filter(|key| !key.contains(['{', '}', ',', '"']))
    }

    fn items<T>(&mut self, close: &str, item: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(close) {
            if !items.is_empty() && !self.eat(",") {
                return None;
            }
            items.push(item(self)?);
        }
        Some(items)
    }

    /// Skips white space, and then `mark` if it is next.
    fn eat(&mut self, mark: &str) -> bool {
        self.0 = self.0.trim_start();
        self.0.strip_prefix(mark).map(|rest| self.0 = rest).is_some()
    }

    /// Skips past the next `mark`, and returns what came before it.
    fn until(&mut self, mark: &str) -> Option<&'a str> {
        let before;
        (before, self.0) = self.0.split_once(mark)?;
        Some(before)
    }
}
