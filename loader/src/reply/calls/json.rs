//! Calls whose arguments are JSON.

use std::borrow::Cow;

use serde_json::{Map, Number, Value};

use crate::ToolCall;

/// The marks in Mistral's calls, from version 11.
pub const ID: &str = "[CALL_ID]";
pub const ARGUMENTS: &str = "[ARGS]";

/// `{"name": …, "arguments": …}`, or a list of those. If it `is_bare`, only its shape says that it is a call.
pub fn calls(text: &str, is_bare: bool) -> Option<Vec<ToolCall>> {
    match parse(text)? {
        Value::Array(items) => items.into_iter().map(|item| call(item, is_bare)).collect(),
        other => Some(vec![call(other, is_bare)?]),
    }
}

fn call(value: Value, is_bare: bool) -> Option<ToolCall> {
    let Value::Object(mut fields) = value else { return None };
    // Llama 3.2 often writes the name under `function`.
    let Value::String(name) = fields.remove("name").or_else(|| fields.remove("function"))? else { return None };
    let arguments = match fields.remove("arguments").or_else(|| fields.remove("parameters")) {
        Some(Value::Object(arguments)) => arguments,
        // The arguments may be JSON in a string, as in OpenAI's protocol.
        Some(Value::String(json)) => object(&json)?,
        None | Some(Value::Null) if !is_bare => Map::new(),
        _ => return None,
    };
    let id = fields.remove("id").and_then(|id| id.as_str().map(str::to_owned));
    // Any other field would be lost. With a `description`, it is the tool's definition repeated.
    fields.keys().all(|key| key == "type").then_some(ToolCall { id, name, arguments })
}

/// `name[CALL_ID]id[ARGS]{…}`, with or without the id.
pub fn after_name(text: &str) -> Option<ToolCall> {
    let (head, arguments) = text.split_at(text.find('{')?);
    let head = head.trim_end().strip_suffix(ARGUMENTS).unwrap_or(head);
    let (name, id) = head.split_once(ID).map_or((head, None), |(name, id)| (name, Some(id.trim().to_owned())));
    Some(ToolCall { id, ..named(name.trim(), arguments)? })
}

pub fn named(name: &str, arguments: &str) -> Option<ToolCall> {
    Some(ToolCall::new(name, object(arguments)?))
}

/// A JSON value, or one of the three that a template prints as Python does.
pub fn value(text: &str) -> Option<Value> {
    match text.trim() {
        "True" => Some(true.into()),
        "False" => Some(false.into()),
        "None" => Some(Value::Null),
        text => parse(text),
    }
}

fn object(text: &str) -> Option<Map<String, Value>> {
    if let Value::Object(fields) = parse(text)? { Some(fields) } else { None }
}

fn parse(text: &str) -> Option<Value> {
    serde_json::from_str(&with_long_integers_quoted(text)).ok()
}

/// Unless the program has serde_json's `arbitrary_precision` feature, an integer past 64 bits would be rounded to a
/// float. As a string it keeps its digits.
fn with_long_integers_quoted(json: &str) -> Cow<'_, str> {
    let (mut quoted, mut copied, mut start) = (String::new(), 0, 0);
    let (mut in_string, mut is_escaped) = (false, false);
    for (at, character) in json.char_indices().chain([(json.len(), ' ')]) {
        if in_string {
            (in_string, is_escaped) = (is_escaped || character != '"', !is_escaped && character == '\\');
        } else if character.is_ascii_alphanumeric() || "+-.".contains(character) {
            continue;
        } else {
            let word = &json[start..at];
            let is_long = word.len() > 19 && word.trim_start_matches('-').bytes().all(|byte| byte.is_ascii_digit());
            if is_long && !word.parse::<Number>().is_ok_and(|number| number.to_string() == word) {
                quoted.extend([&json[std::mem::replace(&mut copied, at)..start], "\"", word, "\""]);
            }
            in_string = character == '"';
        }
        start = at + character.len_utf8();
    }
    if copied == 0 { json.into() } else { (quoted + &json[copied..]).into() }
}
