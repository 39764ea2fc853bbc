//! How values become text, where minijinja's way is not Python's or would fail on what clients send.

use minijinja::value::{Kwargs, StringInput, ValueKind};
use minijinja::{Environment, Error, State, Value, escape_formatter, filters};

use super::json::{self, Digits};

/// Filters that convert the operands of `+` and of `~`. Each returns them last first, as the stack takes them back.
pub const ADDENDS: &str = "__addends";
pub const STRINGS: &str = "__strings";

pub fn install(environment: &mut Environment) {
    environment.set_formatter(|output, state, value| escape_formatter(output, state, &spelt(value)));
    environment.add_filter("string", |state: &State, value: &Value| filters::string(state, &spelt(value)));
    environment.add_filter(
        "join",
        |state: &mut State, value: &Value, joiner: Option<StringInput<'_>>, attribute: Option<&str>, more: Kwargs| {
            filters::join(state, &spelt(value), joiner, attribute, more)
        },
    );
    environment.add_filter(STRINGS, |left: &Value, right: &Value| vec![spelt(right), spelt(left)]);
    environment.add_filter(ADDENDS, |state: &State, left: &Value, right: &Value| -> Result<_, Error> {
        Ok(vec![addend(state, right, left)?, addend(state, left, right)?])
    });
}

/// Python adds only text to text. Templates do it with parts of a tool's schema, which may be any JSON.
fn addend(state: &State, value: &Value, other: &Value) -> Result<Value, Error> {
    let is_json = other.as_str().is_some() && value.as_str().is_none() && !value.is_undefined();
    if is_json { json::plain(state, value).map(Value::from) } else { Ok(value.clone()) }
}

/// `value`, with Python's spelling in place of each float that it writes with an exponent.
fn spelt(value: &Value) -> Value {
    match value.kind() {
        _ if !has_exponent(value) => value.clone(),
        ValueKind::Map => Value::from_pairs(items(value).map(|key| (spelt(&key), spelt(&item(value, &key))))),
        ValueKind::Seq => items(value).map(|item| spelt(&item)).collect(),
        _ => Value::from_object(Digits(json::float(float(value).unwrap_or_default()))),
    }
}

fn has_exponent(value: &Value) -> bool {
    match value.kind() {
        ValueKind::Map => items(value).any(|key| has_exponent(&key) || has_exponent(&item(value, &key))),
        ValueKind::Seq => items(value).any(|item| has_exponent(&item)),
        _ => float(value).is_some_and(|number| number.is_normal() && !(1e-4..1e16).contains(&number.abs())),
    }
}

fn float(value: &Value) -> Option<f64> {
    (value.is_number() && !value.is_integer()).then(|| value.clone().try_into().ok())?
}

fn items(value: &Value) -> impl Iterator<Item = Value> {
    value.try_iter().into_iter().flatten()
}

fn item(map: &Value, key: &Value) -> Value {
    map.get_item(key).unwrap_or_default()
}
