//! Calls whose arguments are an object: JSON, or Gemma 4's form of it.

use serde_json::{Map, Value};

use super::values::{self, Leeway};
use crate::ToolCall;

/// The marks in Mistral's calls, from version 11.
pub const ID: &str = "[CALL_ID]";
pub const ARGUMENTS: &str = "[ARGS]";
/// What comes before the name in Gemma's.
pub const CALL: &str = "call:";
/// What a call may have first, less white space and quotes.
const FIRST_FIELDS: [&str; 5] = ["name:", "arguments:", "parameters:", "function:", "type:function"];
/// The most that the brackets and the first field take, with their indentation.
const MAX_START: usize = 64;

/// Whether `text` is enough of a start to be read as a call, or `None` if more text cannot make it one.
pub fn is_start(text: &str) -> Option<bool> {
    if !text.starts_with(['{', '[']) || text.len() > MAX_START {
        return None;
    }
    let text = text.replace(|character: char| character.is_whitespace() || matches!(character, '"' | '\''), "");
    let field = ["[{", "{{", "{"].iter().find_map(|brackets| text.strip_prefix(brackets));
    let field = field.or((text == "[").then_some(""))?;
    FIRST_FIELDS.iter().find(|first| first.starts_with(field)).map(|&first| first == field)
}

/// `{"name": …, "arguments": …}`, or a list of those. If it `is_bare`, only its shape says that it is a call.
pub fn calls(text: &str, is_bare: bool, leeway: Leeway) -> Option<Vec<ToolCall>> {
    match values::parse(text, leeway)? {
        Value::Array(items) => items.into_iter().map(|item| call(item, is_bare)).collect(),
        other => Some(vec![call(other, is_bare)?]),
    }
}

fn call(value: Value, is_bare: bool) -> Option<ToolCall> {
    let Value::Object(mut fields) = value else { return None };
    let id = fields.remove("id").and_then(|id| id.as_str().map(str::to_owned));
    // Llama 3.2 often writes the name under `function`, where OpenAI's protocol has the whole call.
    let call = match fields.remove("name").or_else(|| fields.remove("function"))? {
        Value::String(name) => match fields.remove("arguments").or_else(|| fields.remove("parameters")) {
            Some(Value::Object(arguments)) => ToolCall::new(name, arguments),
            // The arguments may be JSON in a string, as in that protocol too.
            Some(Value::String(json)) => named(&name, &json, Leeway::default())?,
            None | Some(Value::Null) if !is_bare => ToolCall::new(name, Map::new()),
            _ => return None,
        },
        whole => call(whole, is_bare)?,
    };
    // Any other field would be lost. With a `description`, it is the tool's definition repeated.
    fields.keys().all(|key| key == "type").then_some(ToolCall { id, ..call })
}

/// `name[CALL_ID]id[ARGS]{…}`, with or without either mark.
pub fn after_name(text: &str, leeway: Leeway) -> Option<ToolCall> {
    let (head, arguments) = text.split_at(text.find('{')?);
    let head = head.trim_end().strip_suffix(ARGUMENTS).unwrap_or(head);
    let (name, id) = head.split_once(ID).map_or((head, None), |(name, id)| (name, Some(id.trim().to_owned())));
    Some(ToolCall { id, ..named(name.trim(), arguments, leeway)? })
}

pub fn named(name: &str, arguments: &str, leeway: Leeway) -> Option<ToolCall> {
    let Value::Object(arguments) = values::parse(arguments, leeway)? else { return None };
    Some(ToolCall::new(name, arguments))
}
