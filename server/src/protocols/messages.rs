//! The messages of a chat request. Ollama and OpenAI spell them so nearly alike that one reader takes both, and the other
//! protocols take its parts.

use axum::http::StatusCode;
use onecopy::{Message, Role, Thinking, ToolCall};
use serde_json::{Map, Value};

use crate::failure::{Failure, Outcome};
use crate::http::body::{count_values, parse};
use crate::http::fields::Fields;

/// The most values in arguments that are sent as strings. They are parsed on the thread that serves connections.
const MAX_QUOTED_VALUES: usize = 1 << 16;
pub const ONLY_TEXT: &str = "only text can be read";

pub fn messages(request: &mut Fields) -> Outcome<Vec<Message>> {
    let mut quoted_values = 0;
    let read =
        |(index, fields)| message(fields, &mut quoted_values).map_err(|failure| failure.within("messages", index));
    request.or_default::<Vec<Fields>>("messages")?.into_iter().enumerate().map(read).collect()
}

pub fn role(message: &mut Fields) -> Outcome<Role> {
    Ok(match message.required_text("role")?.to_ascii_lowercase().as_str() {
        "system" | "developer" => Role::System,
        "user" => Role::User,
        "assistant" => Role::Assistant,
        "tool" | "function" => Role::Tool,
        other => {
            return Err(Failure::bad_request(format!("the roles are system, user, assistant and tool, not {other:?}")));
        }
    })
}

/// `quoted_values` counts the JSON within the strings of the whole request.
fn message(mut fields: Fields, quoted_values: &mut usize) -> Outcome<Message> {
    let role = role(&mut fields)?;
    fields.refuse("images", ONLY_TEXT)?;
    let mut message = Message::new(role, content(fields.or_default("content")?)?);
    for name in ["thinking", "reasoning", "reasoning_content"] {
        message.reasoning = fields.text(name)?.unwrap_or(message.reasoning);
    }
    if message.content.is_empty() {
        message.content = fields.text("refusal")?.unwrap_or_default();
    }
    for mut given in fields.or_default::<Vec<Fields>>("tool_calls")? {
        let mut call = call(given.or_default("function")?, quoted_values)?;
        call.id = given.text("id")?;
        message.tool_calls.push(call);
    }
    // OpenAI's older form has one call, whose result has the role `function`.
    if let Some(function) = fields.take("function_call")? {
        message.tool_calls.push(call(function, quoted_values)?);
    }
    if role == Role::Tool {
        message.tool_call_id = fields.text("tool_call_id")?;
        message.tool_name = fields.text("tool_name")?.or(fields.text("name")?);
    }
    Ok(message)
}

/// The text of a string, or of a list of parts.
pub fn content(content: Value) -> Outcome<String> {
    let part = |part: Value| match part["type"].as_str().unwrap_or("text") {
        "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" | "refusal" => {
            match &part[if part["type"] == "refusal" { "refusal" } else { "text" }] {
                Value::String(text) => Ok(text.clone()),
                Value::Null if part["type"].is_string() => Ok(String::new()),
                _ => Err(Failure::bad_request("a part of content should have a type and a text")),
            }
        }
        kind => Err(not_text(kind)),
    };
    match content {
        Value::Null => Ok(String::new()),
        Value::String(text) => Ok(text),
        Value::Array(parts) => Ok(parts.into_iter().map(part).collect::<Outcome<Vec<_>>>()?.join("\n")),
        _ => Err(Failure::bad_request("content should be a string or a list of parts")),
    }
}

pub fn not_text(kind: &str) -> Failure {
    Failure::bad_request(format!("content of type {kind:?} is not supported: {ONLY_TEXT}"))
}

/// Adds `more` to a text that came in several parts.
pub fn append(text: &mut String, more: &str) {
    text.extend([if text.is_empty() || more.is_empty() { "" } else { "\n" }, more]);
}

/// Reads a `name` and its `arguments`, which may be JSON in a string.
pub fn call(mut function: Fields, quoted_values: &mut usize) -> Outcome<ToolCall> {
    let given = match function.or_default("arguments")? {
        Value::String(json) if json.trim().is_empty() => Value::Null,
        Value::String(json) => {
            *quoted_values += count_values(json.as_bytes())?;
            if *quoted_values > MAX_QUOTED_VALUES {
                let message = format!("the calls' arguments have more than {MAX_QUOTED_VALUES} values in all");
                return Err(Failure::new(StatusCode::PAYLOAD_TOO_LARGE, message));
            }
            parse(&json).unwrap_or(Value::String(json))
        }
        given => given,
    };
    let arguments = match given {
        Value::Null => Map::new(),
        Value::Object(arguments) => arguments,
        // A model wrote these, perhaps up to its limit. To refuse them would end the conversation for good.
        other => Map::from_iter([("arguments".into(), other)]),
    };
    Ok(ToolCall::new(function.required_text("name")?, arguments))
}

/// Reads Ollama's `think` or OpenAI's `reasoning_effort`.
pub fn thinking(request: &mut Fields, name: &str) -> Outcome<Option<Thinking>> {
    let value: Value = request.or_default(name)?;
    Ok(Some(match (value.as_bool(), value.as_str()) {
        _ if value.is_null() || value == "" => return Ok(None),
        (Some(true), _) => Thinking::On,
        (Some(false), _) | (_, Some("none")) => Thinking::Off,
        (_, level) => level.and_then(Thinking::level).ok_or_else(|| {
            Failure::bad_request(format!(
                "{name} should be true, false, none, minimal, low, medium, high, xhigh or max"
            ))
        })?,
    }))
}
