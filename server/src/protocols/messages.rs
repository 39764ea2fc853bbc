//! The messages and tools of a chat request. The two protocols spell them so nearly alike that one reader takes both.

use axum::http::StatusCode;
use onecopy::{Message, Role, Thinking, ToolCall};
use serde_json::{Map, Value};

use crate::failure::{Failure, Outcome};
use crate::http::body::count_values;
use crate::http::fields::Fields;

/// The most values in arguments that are sent as strings. They are parsed on the thread that serves connections.
const MAX_QUOTED_VALUES: usize = 1 << 16;
pub const ONLY_TEXT: &str = "only text can be read";

pub fn messages(request: &mut Fields) -> Outcome<Vec<Message>> {
    let mut quoted_values = 0;
    let read = |(index, fields)| {
        message(fields, &mut quoted_values)
            .map_err(|failure| Failure::new(failure.status, format!("in messages[{index}]: {}", failure.message)))
    };
    request.or_default::<Vec<Fields>>("messages")?.into_iter().enumerate().map(read).collect()
}

/// `quoted_values` counts the JSON within the strings of the whole request.
fn message(mut fields: Fields, quoted_values: &mut usize) -> Outcome<Message> {
    let role = match fields.required_text("role")?.to_ascii_lowercase().as_str() {
        "system" | "developer" => Role::System,
        "user" => Role::User,
        "assistant" => Role::Assistant,
        "tool" => Role::Tool,
        other => {
            return Err(Failure::bad_request(format!("the roles are system, user, assistant and tool, not {other:?}")));
        }
    };
    fields.refuse("images", ONLY_TEXT)?;
    let mut message = Message::new(role, content(fields.or_default("content")?)?);
    for name in ["thinking", "reasoning", "reasoning_content"] {
        message.reasoning = fields.text(name)?.unwrap_or(message.reasoning);
    }
    message.tool_calls = fields
        .or_default::<Vec<_>>("tool_calls")?
        .into_iter()
        .map(|each| call(each, quoted_values))
        .collect::<Outcome<_>>()?;
    if role == Role::Tool {
        message.tool_call_id = fields.text("tool_call_id")?;
        message.tool_name = fields.text("tool_name")?.or(fields.text("name")?);
    }
    Ok(message)
}

fn content(content: Value) -> Outcome<String> {
    let part = |part: Value| match (part["type"].as_str(), part["text"].as_str()) {
        (Some("text"), Some(text)) => Ok(text.to_owned()),
        (Some("text") | None, _) => Err(Failure::bad_request("a part of content should have a type and a text")),
        (Some(kind), _) => Err(Failure::bad_request(format!("content of type {kind:?} is not supported: {ONLY_TEXT}"))),
    };
    match content {
        Value::Null => Ok(String::new()),
        Value::String(text) => Ok(text),
        Value::Array(parts) => Ok(parts.into_iter().map(part).collect::<Outcome<Vec<_>>>()?.join("\n")),
        _ => Err(Failure::bad_request("content should be a string or a list of parts")),
    }
}

fn call(mut fields: Fields, quoted_values: &mut usize) -> Outcome<ToolCall> {
    let mut function: Fields = fields.or_default("function")?;
    let arguments = match function.or_default("arguments")? {
        Value::Null => Some(Map::new()),
        Value::Object(arguments) => Some(arguments),
        Value::String(json) if json.trim().is_empty() => Some(Map::new()),
        Value::String(json) => {
            *quoted_values += count_values(json.as_bytes())?;
            if *quoted_values > MAX_QUOTED_VALUES {
                let message = format!("the calls' arguments have more than {MAX_QUOTED_VALUES} values in all");
                return Err(Failure::new(StatusCode::PAYLOAD_TOO_LARGE, message));
            }
            serde_json::from_str(&json).ok()
        }
        _ => None,
    };
    let arguments = arguments.ok_or_else(|| Failure::bad_request("a tool call's arguments should be a JSON object"))?;
    let mut call = ToolCall::new(function.required_text("name")?, arguments);
    call.id = fields.text("id")?;
    Ok(call)
}

pub fn tools(request: &mut Fields) -> Outcome<Vec<Value>> {
    let tools: Vec<Value> = request.or_default("tools")?;
    match tools.iter().position(|tool| tool["function"]["name"].as_str().is_none_or(str::is_empty)) {
        Some(index) => Err(Failure::bad_request(format!("tools[{index}] should have a function with a name"))),
        None => Ok(tools),
    }
}

/// Reads Ollama's `think` or OpenAI's `reasoning_effort`.
pub fn thinking(request: &mut Fields, name: &str) -> Outcome<Option<Thinking>> {
    let value: Value = request.or_default(name)?;
    Ok(Some(match (value.as_bool(), value.as_str()) {
        _ if value.is_null() => return Ok(None),
        (Some(true), _) => Thinking::On,
        (Some(false), _) | (_, Some("none")) => Thinking::Off,
        (_, Some("minimal" | "low")) => Thinking::Low,
        (_, Some("medium")) => Thinking::Medium,
        (_, Some("high" | "xhigh" | "max")) => Thinking::High,
        _ => return Err(Failure::bad_request(format!("{name} should be true, false, none, low, medium or high"))),
    }))
}
