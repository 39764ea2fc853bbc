//! The `tojson` filter as Hugging Face defines it: Python's `json.dumps`, which escapes no HTML and keeps key order.

use std::fmt;
use std::sync::Arc;

use minijinja::value::{Kwargs, Object, ObjectRepr, ValueKind};
use minijinja::{Error, ErrorKind, State, Value};

use crate::template::characters::MARKS;

/// A number as it is to be written: an integer that is too large for minijinja, or a float with an exponent.
#[derive(Debug)]
pub struct Digits(pub String);

impl Object for Digits {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

pub fn tojson(state: &State, value: &Value, ensure_ascii: Option<Value>, options: Kwargs) -> Result<String, Error> {
    let is_set = |flag: Option<Value>| flag.is_some_and(|flag| flag.is_true());
    let indent = match options.get::<Option<Value>>("indent")? {
        Some(text) if text.as_str().is_some() => Some(text.to_string()),
        Some(width) => Some(" ".repeat(u8::try_from(width)?.into())),
        None => None,
    };
    let (comma, colon) = match options.get::<Option<Value>>("separators")? {
        Some(pair) => (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()),
        None => (if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()),
    };
    state.consume_fuel((indent.as_ref().map_or(0, String::len) + comma.len() + colon.len()) as u64 / 8)?;
    let ensure_ascii = is_set(ensure_ascii) | is_set(options.get("ensure_ascii")?);
    let sort_keys = is_set(options.get("sort_keys")?);
    options.assert_all_used()?;
    let mut json = String::new();
    Style { state, indent, comma, colon, ensure_ascii, sort_keys }.write(value, 0, &mut json)?;
    Ok(json)
}

/// `value | tojson`.
pub fn plain(state: &State, value: &Value) -> Result<String, Error> {
    tojson(state, value, None, Kwargs::from_iter::<[(&str, Value); 0]>([]))
}

struct Style<'a, 'template, 'environment> {
    state: &'a State<'template, 'environment>,
    indent: Option<String>,
    comma: String,
    colon: String,
    ensure_ascii: bool,
    sort_keys: bool,
}

impl Style<'_, '_, '_> {
    fn write(&self, value: &Value, depth: usize, json: &mut String) -> Result<(), Error> {
        match value.kind() {
            ValueKind::None => self.push("null", json),
            ValueKind::Bool => self.push(if value.is_true() { "true" } else { "false" }, json),
            ValueKind::Number if value.is_integer() => self.push(&value.to_string(), json),
            ValueKind::Plain if value.downcast_object_ref::<Digits>().is_some() => self.push(&value.to_string(), json),
            ValueKind::Number => self.push(&float(f64::try_from(value.clone())?), json),
            ValueKind::String => self.string(value.as_str().unwrap_or_default(), json),
            ValueKind::Seq | ValueKind::Iterable => {
                self.items(["[", "]"], value.try_iter()?, depth, json, |item, json| self.write(&item, depth + 1, json))
            }
            ValueKind::Map => {
                let mut keys: Vec<_> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                self.items(["{", "}"], keys.into_iter(), depth, json, |key, json| {
                    let mut name = String::new();
                    match key.kind() {
                        ValueKind::String => name.push_str(key.as_str().unwrap_or_default()),
                        _ => self.write(&key, depth + 1, &mut name)?,
                    }
                    self.string(&name, json)?;
                    self.push(&self.colon, json)?;
                    self.write(&value.get_item(&key)?, depth + 1, json)
                })
            }
            kind => Err(Error::new(ErrorKind::InvalidOperation, format!("tojson cannot write a value that is {kind}"))),
        }
    }

    fn items(
        &self,
        [open, close]: [&str; 2],
        items: impl Iterator<Item = Value>,
        depth: usize,
        json: &mut String,
        write: impl Fn(Value, &mut String) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.push(open, json)?;
        let mut is_empty = true;
        for item in items {
            if !std::mem::take(&mut is_empty) {
                self.push(&self.comma, json)?;
            }
            self.new_line(depth + 1, json)?;
            write(item, json)?;
        }
        if !is_empty {
            self.new_line(depth, json)?;
        }
        self.push(close, json)
    }

    fn new_line(&self, depth: usize, json: &mut String) -> Result<(), Error> {
        let Some(indent) = &self.indent else { return Ok(()) };
        json.push('\n');
        (0..depth).try_for_each(|_| self.push(indent, json))
    }

    fn string(&self, text: &str, json: &mut String) -> Result<(), Error> {
        // An escape is up to six times as long as its character, and slower to write.
        self.state.consume_fuel(1 + text.len() as u64 / 8)?;
        for character in serde_json::Value::from(text).to_string().chars() {
            if self.ensure_ascii && character > '~' && !MARKS.contains(&character) {
                json.extend(character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
            } else {
                json.push(character);
            }
        }
        Ok(())
    }

    fn push(&self, text: &str, json: &mut String) -> Result<(), Error> {
        self.state.consume_fuel(1 + text.len() as u64 / 64)?;
        json.push_str(text);
        Ok(())
    }
}

/// Python turns to exponents where Rust's `Debug` does, but gives them a sign and two digits.
pub fn float(number: f64) -> String {
    let text = format!("{number:?}").replace("inf", "Infinity");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}
