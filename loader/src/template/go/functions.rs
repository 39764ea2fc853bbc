//! The functions that a template can call, and the meter that they charge.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use chrono::{DateTime, Days, Local};
use gotmpl::{Result, Template, TemplateError, Value};
use web_time::Instant;

use super::data::{TYPESCRIPT, string};
use super::printing::{json, shown};
use crate::template::budget::Budget;

/// Each command's value goes through this, which pays for it.
pub const PAY: &str = "__pay";
/// What an action prints goes through one of these. The second is for a property's list of types.
pub const SHOW: &str = "__show";
pub const SHOW_TYPE: &str = "__show_type";
/// The length of a list or a text from an index on.
pub const LEN_FROM: &str = "__len_from";

const GO: &str = "and call eq ge gt html index js le len lt ne not or print printf println slice urlquery";
const OLLAMA: &str = "currentDate json toTypeScriptType yesterdayDate";
/// The widest that gotmpl makes a field of `printf`.
const MAX_WIDTH: usize = u16::MAX as usize;

pub fn exists(name: &str) -> bool {
    GO.split(' ').chain(OLLAMA.split(' ')).any(|known| known == name)
}

/// What is left of a budget.
pub struct Meter {
    budget: Budget,
    deadline: Instant,
    spent: AtomicU64,
    written: AtomicU64,
}

impl Meter {
    pub fn new(budget: Budget) -> Self {
        Self { budget, deadline: budget.deadline(), spent: 0.into(), written: 0.into() }
    }

    /// Pays for a step that makes a value of this many bytes.
    fn pay(&self, bytes: usize) -> Result<()> {
        let spent = self.spent.fetch_add(1 + bytes as u64 / 64, Ordering::Relaxed);
        let is_within = bytes <= self.budget.bytes && spent < self.budget.fuel && Instant::now() <= self.deadline;
        if is_within { Ok(()) } else { Err(TemplateError::RangeIterLimit) }
    }

    /// The arguments of a function that prints them, each as text if it is more than a number.
    fn printable(&self, arguments: &[Value]) -> Result<Vec<Value>> {
        let mut bytes = 0;
        let mut convert = |value| {
            let value = shown(value);
            bytes += size(&value);
            self.pay(bytes).map(|()| value)
        };
        arguments.iter().map(&mut convert).collect()
    }
}

/// A prompt that cannot outgrow the budget.
pub struct Output<'a> {
    pub text: String,
    pub meter: &'a Meter,
}

impl fmt::Write for Output<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let written = self.meter.written.fetch_add(text.len() as u64, Ordering::Relaxed) + text.len() as u64;
        if written > self.meter.budget.bytes as u64 || self.meter.pay(text.len()).is_err() {
            return Err(fmt::Error);
        }
        self.text.push_str(text);
        Ok(())
    }
}

/// The bytes that making `value` may have taken. Lists and maps only share what the conversation has.
fn size(value: &Value) -> usize {
    match value {
        Value::String(text) => text.len(),
        Value::List(items) => items.len(),
        _ => 0,
    }
}

pub fn install(template: Template, meter: &Arc<Meter>, time: SystemTime) -> Template {
    type Function = fn(&Meter, &[Value]) -> Result<Value>;
    let metered: [(&str, Function); 9] = [
        (PAY, |meter, arguments| only(arguments).and_then(|value| meter.pay(size(value)).map(|()| value.clone()))),
        (SHOW, |_, arguments| only(arguments).map(shown)),
        (SHOW_TYPE, |_, arguments| match only(arguments)? {
            Value::List(types) if types.len() < 2 => Ok(types.first().map_or_else(|| string(""), shown)),
            other => Ok(shown(other)),
        }),
        (LEN_FROM, |_, arguments| len_from(arguments)),
        ("json", |_, arguments| Ok(string(&json(only(arguments)?)))),
        ("toTypeScriptType", |_, arguments| Ok(only(arguments)?.field(TYPESCRIPT).cloned().unwrap_or(string("any")))),
        ("print", |meter, arguments| built_in("print", meter.printable(arguments)?)),
        ("println", |meter, arguments| built_in("println", meter.printable(arguments)?)),
        ("printf", printf),
    ];
    let today = DateTime::<Local>::from(time).date_naive();
    let dates = [("currentDate", today), ("yesterdayDate", today - Days::new(1))];
    let template = metered.into_iter().fold(template, |template, (name, function)| {
        let meter = meter.clone();
        template.func(name, move |arguments| function(&meter, arguments))
    });
    let template = template.max_range_iters(meter.budget.fuel);
    dates
        .into_iter()
        .fold(template, |template, (name, date)| template.func(name, move |_| Ok(string(&date.to_string()))))
}

fn only(arguments: &[Value]) -> Result<&Value> {
    match arguments {
        [only] => Ok(only),
        _ => Err(TemplateError::Exec(format!("a function of one argument is given {}", arguments.len()))),
    }
}

fn len_from(arguments: &[Value]) -> Result<Value> {
    match arguments {
        [all @ (Value::List(_) | Value::String(_)), Value::Int(start)] if (0..=size(all) as i64).contains(start) => {
            Ok(Value::Int(size(all) as i64 - start))
        }
        _ => Err(TemplateError::Exec("slice needs a list or a text, and an index that is not out of range".into())),
    }
}

/// Pays beforehand for the most that it could write: a field may have a width, and may name an argument again.
fn printf(meter: &Meter, arguments: &[Value]) -> Result<Value> {
    let arguments = meter.printable(arguments)?;
    let format = arguments.first().and_then(Value::as_str).unwrap_or_default();
    let is_padded = |field: &&str| field.starts_with(|first: char| !first.is_alphabetic());
    let padding = format.split('%').skip(1).filter(is_padded).count().saturating_mul(MAX_WIDTH);
    let again = format.matches('[').count().saturating_mul(arguments.iter().map(size).sum());
    meter.pay(padding.saturating_add(again))?;
    built_in("printf", arguments)
}

/// Calls gotmpl's own function of this name, which only a template can reach.
fn built_in(name: &str, arguments: Vec<Value>) -> Result<Value> {
    let list = String::from_iter((0..arguments.len()).map(|place| format!(" (index . {place})")));
    Ok(string(&gotmpl::execute(&format!("{{{{{name}{list}}}}}"), &Value::List(arguments.into()))?))
}
