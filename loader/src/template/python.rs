//! Makes minijinja behave as Python's Jinja2 does under Hugging Face's settings.

use std::fmt::Write;
use std::time::SystemTime;

use chrono::{DateTime, Local};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State, Value};

/// The cause of an error that the template raised on purpose.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Raised(pub String);

pub fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_unknown_method_callback(method);
    environment.remove_global("debug");
    environment.add_function("raise_exception", |message: String| -> Result<Value, Error> {
        Err(Error::from(ErrorKind::InvalidOperation).with_source(Raised(message)))
    });
    environment.add_filter("tojson", super::json::tojson);
    environment.add_filter("trim", |state: &mut State, value: &Value, characters: Option<Value>| {
        let text = if value.as_str().is_some() { value.clone() } else { Value::from(state.format(value.clone())?) };
        method(state, &text, "strip", characters.as_slice())
    });
    environment.add_test("iterable", is_collection);
    environment.add_test("sequence", is_collection);
    Ok(environment)
}

/// Adds `strftime_now`, which prints `time` in the local time zone.
pub fn set_time(environment: &mut Environment, time: SystemTime) {
    environment.add_function("strftime_now", move |format: &str| {
        let mut text = String::new();
        match write!(text, "{}", DateTime::<Local>::from(time).format(format)) {
            Ok(()) => Ok(text),
            Err(_) => Err(Error::new(ErrorKind::InvalidOperation, "strftime_now was given an unknown format")),
        }
    });
}

/// Jinja2 counts strings and dictionaries as sequences, and `none` as neither sequence nor iterable.
fn is_collection(value: &Value) -> bool {
    use ValueKind::{Iterable, Map, Seq, String, Undefined};
    matches!(value.kind(), Undefined | String | Seq | Map | Iterable)
}

/// Python also counts the four ASCII separators as white space.
pub fn is_space(character: char) -> bool {
    character.is_whitespace() || matches!(character, '\x1c'..='\x1f')
}

fn method(state: &mut State, value: &Value, name: &str, arguments: &[Value]) -> Result<Value, Error> {
    let (Some(text), "strip" | "lstrip" | "rstrip") = (value.as_str(), name) else {
        return minijinja_contrib::pycompat::unknown_method_callback(state, value, name, arguments);
    };
    let (characters,): (Option<&str>,) = minijinja::value::from_args(arguments)?;
    // Each character of the text may be sought among all of `characters`.
    state.consume_fuel((text.len() as u64 / 64).saturating_mul(1 + characters.map_or(0, str::len) as u64 / 64))?;
    let is_stripped = |character| characters.map_or_else(|| is_space(character), |set| set.contains(character));
    Ok(Value::from(match name {
        "lstrip" => text.trim_start_matches(is_stripped),
        "rstrip" => text.trim_end_matches(is_stripped),
        _ => text.trim_matches(is_stripped),
    }))
}
