//! The messages of a chat request. Ollama and OpenAI spell them so nearly alike that one reader takes both, and the other
//! protocols take its parts.

use axum::http::StatusCode;
use onecopy::{Image, Message, Role, Thinking, ToolCall};
use serde_json::{Map, Value};

use super::images::{Tally, not_sent};
use crate::failure::{Failure, Outcome};
use crate::http::body::{count_values, parse};
use crate::http::fields::Fields;

/// The most values in arguments that are sent as strings.
const MAX_QUOTED_VALUES: usize = 1 << 16;

pub fn messages(request: &mut Fields, tally: &mut Tally) -> Outcome<Vec<Message>> {
    let read = |(index, fields)| message(fields, tally).map_err(|failure| failure.within("messages", index));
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

fn message(mut fields: Fields, tally: &mut Tally) -> Outcome<Message> {
    let role = role(&mut fields)?;
    let mut message = content(role, fields.or_default("content")?, tally)?;
    tally.add_listed(&mut message, &mut fields)?;
    for name in ["thinking", "reasoning", "reasoning_content"] {
        message.reasoning = fields.text(name)?.unwrap_or(message.reasoning);
    }
    if message.content.is_empty() {
        message.content = fields.text("refusal")?.unwrap_or_default();
    }
    for mut given in fields.or_default::<Vec<Fields>>("tool_calls")? {
        let mut call = call(given.or_default("function")?, tally)?;
        call.id = given.text("id")?;
        message.tool_calls.push(call);
    }
    // OpenAI's older form has one call, whose result has the role `function`.
    if let Some(function) = fields.take("function_call")? {
        message.tool_calls.push(call(function, tally)?);
    }
    if role == Role::Tool {
        message.tool_call_id = fields.text("tool_call_id")?;
        message.tool_name = fields.text("tool_name")?.or(fields.text("name")?);
    }
    Ok(message)
}

/// The message that has a string, or a list of parts. A line break parts two texts with no image between them.
pub fn content(role: Role, content: Value, tally: &mut Tally) -> Outcome<Message> {
    let parts = match content {
        Value::Null => Vec::new(),
        Value::String(text) => return Ok(Message::new(role, text)),
        Value::Array(parts) => parts,
        _ => return Err(Failure::bad_request("content should be a string or a list of parts")),
    };
    let (mut message, mut separator) = (Message::new(role, ""), "");
    for part in parts {
        // Chats have an object here and responses a string, and clients mix them up.
        let url = part["image_url"].as_str().or(part["image_url"]["url"].as_str());
        let text = match part["type"].as_str().unwrap_or("text") {
            "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => &part["text"],
            "refusal" => &part["refusal"],
            "image_url" | "input_image" => {
                match url {
                    Some(url) => tally.add_image(&mut message, url)?,
                    None if part["file_id"].is_string() => return Err(not_sent("file_id")),
                    None => return Err(Failure::bad_request("an image should have a data: URL in its image_url")),
                }
                separator = "";
                continue;
            }
            kind => return Err(unreadable(kind)),
        };
        if url.is_some_and(|url| !url.is_empty()) {
            return Err(Failure::bad_request("a part that has an image_url should have that as its type"));
        }
        let text = text.as_str().or((text.is_null() && part["type"].is_string()).then_some(""));
        let text = text.ok_or_else(|| Failure::bad_request("a part of content should have a type and a text"))?;
        message.content.extend([std::mem::replace(&mut separator, "\n"), text]);
    }
    Ok(message)
}

pub fn unreadable(kind: &str) -> Failure {
    Failure::bad_request(format!("content of type {kind:?} is not supported: only text and images can be read"))
}

/// Adds `more` to a message that came in several parts. A line break parts two texts with no image between them.
pub fn join(message: &mut Message, more: &Message) {
    let ends_in_text = message.images.iter().map(Image::offset).max().unwrap_or(0) < message.content.len();
    let starts_in_text = !more.content.is_empty() && more.images.iter().all(|image| image.offset() > 0);
    message.append(if ends_in_text && starts_in_text { "\n" } else { "" }, more);
}

/// Adds `more` to a text that came in several parts.
pub fn append(text: &mut String, more: &str) {
    text.extend([if text.is_empty() || more.is_empty() { "" } else { "\n" }, more]);
}

/// Reads a `name` and its `arguments`, which may be JSON in a string.
pub fn call(mut function: Fields, tally: &mut Tally) -> Outcome<ToolCall> {
    let given = match function.or_default("arguments")? {
        Value::String(json) if json.trim().is_empty() => Value::Null,
        Value::String(json) => {
            tally.quoted_values += count_values(json.as_bytes())?;
            if tally.quoted_values > MAX_QUOTED_VALUES {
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
