//! Makes minijinja behave as Python's Jinja2 does under Hugging Face's settings.

use std::fmt::Write;
use std::time::SystemTime;

use chrono::{DateTime, Local};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State, Value};

use crate::template::characters::is_space;

/// The cause of an error that the template raised on purpose.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Raised(pub String);

pub fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_unknown_method_callback(method);
    // Jinja2 has neither of these, and their results escape the budget.
    environment.remove_global("debug");
    environment.remove_filter("chain");
    environment.add_function("raise_exception", |message: String| -> Result<Value, Error> {
        Err(Error::from(ErrorKind::InvalidOperation).with_source(Raised(message)))
    });
    environment.add_filter("tojson", super::json::tojson);
    environment.add_filter("trim", |state: &mut State, value: &Value, characters: Option<Value>| {
        let text = if value.as_str().is_some() { value.clone() } else { Value::from(state.format(value.clone())?) };
        strip(state, text.as_str().unwrap_or_default(), "strip", characters.as_slice())
    });
    environment.add_test("iterable", is_collection);
    environment.add_test("sequence", is_collection);
    super::printing::install(&mut environment);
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

fn method(state: &mut State, value: &Value, name: &str, arguments: &[Value]) -> Result<Value, Error> {
    match (value.as_str(), name) {
        (Some(text), "strip" | "lstrip" | "rstrip") => return strip(state, text, name, arguments),
        (Some(text), "format") => pay_for_format(state, text, arguments)?,
        _ => {}
    }
    minijinja_contrib::pycompat::unknown_method_callback(state, value, name, arguments)
}

/// Pays beforehand for the most that it could write: each field may print any argument, and any number may be a width.
fn pay_for_format(state: &State, text: &str, arguments: &[Value]) -> Result<(), Error> {
    let printed = super::checks::size(&Value::from(arguments), 1 << 28)? as u64;
    let cost = |field: &str| {
        let inside = field.split('}').next().unwrap_or_default();
        let numbers = inside.split(|character: char| !character.is_ascii_digit()).filter(|digits| !digits.is_empty());
        numbers.map(|digits| digits.parse().unwrap_or(u64::MAX)).fold(printed, u64::saturating_add) / 16
    };
    text.split('{').skip(1).try_for_each(|field| state.consume_fuel(cost(field)))
}

fn strip(state: &State, text: &str, name: &str, arguments: &[Value]) -> Result<Value, Error> {
    let (characters,): (Option<&str>,) = minijinja::value::from_args(arguments)?;
    // Each character of the text may be sought among all of `characters`.
    state.consume_fuel(text.len().div_ceil(64) as u64 * (1 + characters.map_or(0, str::len) as u64 / 64))?;
    let is_stripped = |character| characters.map_or_else(|| is_space(character), |set| set.contains(character));
    Ok(Value::from(match name {
        "lstrip" => text.trim_start_matches(is_stripped),
        "rstrip" => text.trim_end_matches(is_stripped),
        _ => text.trim_matches(is_stripped),
    }))
}
