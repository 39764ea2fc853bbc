//! The calls of Qwen3.5 and Qwen3-Coder. Nothing is quoted or escaped, so only the schema tells `7` from `"7"`.
//!
//! ```text
//! <function=weather>
//! <parameter=city>
//! Zürich
//! </parameter>
//! </function>
//! ```

use std::collections::{HashMap, HashSet};
use std::mem::take;

use serde_json::{Map, Value};

use super::tools::Tools;
use super::values::{self, Leeway};
use crate::ToolCall;

pub const FUNCTION: &str = "<function=";
pub const FUNCTION_END: &str = "</function>";
pub const CALL: &str = "<tool_call>";
pub const CALL_END: &str = "</tool_call>";
pub const PARAMETER: &str = "<parameter=";
pub const PARAMETER_END: &str = "</parameter>";
/// The most that a tag is searched for its end.
pub const MAX_NAME: usize = 512;

/// If the model has said that the call `is_finished`, its last closing tags may be missing.
pub fn call(text: &str, tools: &Tools, is_finished: bool) -> Option<ToolCall> {
    let function = text.trim_end().strip_suffix(FUNCTION_END).or(is_finished.then_some(text))?;
    let function =
        undoubled(function, FUNCTION_END).filter(|once| once.trim_end().ends_with(PARAMETER_END)).unwrap_or(function);
    let (tool, mut rest) = named(function.strip_prefix(FUNCTION)?)?;
    let (tool, mut arguments, mut counts) = (tools.find(tool)?, Map::new(), HashMap::<_, usize>::new());
    rest.split(PARAMETER).skip(1).filter_map(named).for_each(|(key, _)| *counts.entry(key).or_default() += 1);
    // Inside a value, a tag begins the next one only if the tool has that parameter and nothing else gives it.
    let is_next = |key: &str| counts.get(key) == Some(&1) && tools.has_parameter(tool, key);
    while !rest.trim_start().is_empty() {
        let (key, after) = named(rest.trim_start().strip_prefix(PARAMETER)?)?;
        let text;
        (text, rest) = value_text(after, is_next).or(is_finished.then_some((after, "")))?;
        let text = match after[text.len()..].starts_with(PARAMETER_END) {
            true => undoubled(text, PARAMETER_END).filter(|_| !text.contains(PARAMETER)).unwrap_or(text),
            false => left_open(text, key)?,
        };
        // The line ends next to the tags are markup. Any other white space is the value's.
        let text = text.strip_prefix('\n').unwrap_or(text);
        let text = text.strip_suffix('\n').unwrap_or(text);
        arguments.insert(key.to_owned(), typed(text, |value| tools.allows(tool, key, value)));
    }
    Some(ToolCall::new(tool, arguments))
}

/// What comes before `tag`, if `text` ends with a second one on a line of its own.
fn undoubled<'a>(text: &'a str, tag: &str) -> Option<&'a str> {
    text.trim_end().strip_suffix(tag).filter(|before| before.ends_with('\n'))
}

/// The name that ends a tag, less any quotes, and the text after that tag.
pub fn named(text: &str) -> Option<(&str, &str)> {
    let end = text.bytes().take(MAX_NAME).position(|byte| byte == b'>')?;
    Some((text[..end].trim().trim_matches(['"', '\'']), &text[end + 1..]))
}

/// A value's text, and what follows it. It ends at the first closing tag before more markup or nothing, or else where a
/// parameter that `is_next` opens. The parameters of a call within it take their own closing tags.
fn value_text(text: &str, is_next: impl Fn(&str) -> bool) -> Option<(&str, &str)> {
    let (mut quotes_a_call, mut is_in_quoted_value) = (false, false);
    text.match_indices('<').find_map(|(at, _)| {
        let (value, rest) = text.split_at(at);
        quotes_a_call |= rest.starts_with(FUNCTION);
        if let Some(next) = rest.strip_prefix(PARAMETER_END).map(str::trim_start) {
            let is_own = !take(&mut is_in_quoted_value);
            return (is_own && (next.is_empty() || next.starts_with(PARAMETER))).then_some((value, next));
        }
        let (key, _) = named(rest.strip_prefix(PARAMETER)?)?;
        is_in_quoted_value |= quotes_a_call && value.trim_end().ends_with('>');
        (!quotes_a_call && is_next(key)).then_some((value, rest))
    })
}

/// The value of `key`, whose `text` has no `</parameter>` after it. `</key>` may stand for that. With a call's own tags
/// in it, or another closing tag that it did not open, nothing says where it ends.
fn left_open<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    let is_balanced = |text: &&str| {
        let mut opened = HashSet::new();
        text.split('<').skip(1).filter_map(|tag| tag.split(['>', ' ', '\n']).next()).all(|name| {
            opened.insert(name);
            name.strip_prefix('/').is_none_or(|name| opened.contains(name))
        })
    };
    let value = [text].into_iter().chain(text.trim_end().strip_suffix(&format!("</{key}>"))).find(is_balanced)?;
    (![CALL, FUNCTION, PARAMETER].iter().any(|tag| value.contains(tag))).then_some(value)
}

/// The value that `text` spells, if the schema `allows` its type, and otherwise the text. Slips are forgiven only where
/// it cannot be text.
pub fn typed(text: &str, allows: impl Fn(&Value) -> bool) -> Value {
    let (string, word) = (Value::from(text), text.trim());
    let is_exact = || values::literal(word).is_some() || serde_json::from_str::<Value>(word).is_ok();
    let parsed = values::parse(word, Leeway::default()).filter(|value| !value.is_string() && allows(value));
    parsed.filter(|_| !allows(&string) || is_exact()).unwrap_or(string)
}
