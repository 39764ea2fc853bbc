//! Reads a request's messages, tools and settings.

use onecopy::{ChatOptions, Message, Role, Thinking, ToolCall};
use serde_json::Value;

use super::NO_THREADS;
use crate::conversation::{Answer, Prompt};
use crate::failure::{Failure, Outcome};
use crate::http::fields::Fields;
use crate::protocols::images::{Tally, not_sent};
use crate::protocols::messages::{self, append, join, unreadable};
use crate::protocols::sampling;
use crate::protocols::tools::{self, ToolChoice};

/// Claude Code puts a line of this name in its system prompt. It differs in every request and is not meant for the
/// model, which could reuse no prompt if it stayed.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

pub struct Chat {
    pub prompt: Prompt,
    pub form: Answer,
    pub calls_once: bool,
}

pub fn chat(fields: &mut Fields, tally: &mut Tally) -> Outcome<Chat> {
    fields.refuse("container", "no code is run here")?;
    fields.refuse("mcp_servers", "offer their tools in tools")?;
    fields
        .refuse("thread", "nothing is stored, so send the whole conversation")
        .map_err(|failure| failure.with_code(NO_THREADS))?;
    fields.refuse("compaction", "ask for a summary in a message")?;
    let mut system = Message::system("");
    add_all(&mut system, fields.or_default("system")?, tally)?;
    if !system.images.is_empty() {
        return Err(Failure::bad_request("system cannot have an image"));
    }
    let system: String =
        system.content.split_inclusive('\n').filter(|line| !line.starts_with(BILLING_HEADER)).collect();
    let mut messages = Vec::from_iter((!system.is_empty()).then(|| Message::system(system)));
    let turns: Vec<Fields> = fields.or_default("messages")?;
    if turns.is_empty() {
        return Err(Failure::bad_request("messages is required, with at least one message"));
    }
    for (index, turn) in turns.into_iter().enumerate() {
        add_turn(turn, &mut messages, tally).map_err(|failure| failure.within("messages", index))?;
    }

    let (mut options, mut output) = (ChatOptions::default(), fields.or_default::<Fields>("output_config")?);
    let effort = messages::thinking(&mut output, "effort")?;
    options.thinking = match fields.or_default::<Fields>("thinking")?.text("type")?.as_deref() {
        None | Some("disabled") => Some(Thinking::Off),
        Some(_) => effort.or(Some(Thinking::On)),
    };
    for (index, given) in fields.or_default::<Vec<Fields>>("tools")?.into_iter().enumerate() {
        options.tools.extend(tool(given).map_err(|failure| failure.within("tools", index))?);
    }
    let mut choice: Fields = fields.or_default("tool_choice")?;
    let format = output.take("format")?.or(fields.take("output_format")?).unwrap_or_default();
    let format = sampling::form(fields, sampling::format(format, "output_config.format")?)?;
    let form = tool_choice(&mut choice)?.answer(&mut options.tools, format)?;
    Ok(Chat {
        prompt: Prompt::Chat(messages, options),
        form,
        calls_once: choice.or_default("disable_parallel_tool_use")?,
    })
}

/// A string stands for one block of text.
fn blocks(content: Value) -> Outcome<Vec<Fields>> {
    let wrong = || Failure::bad_request("content should be a string or a list of blocks");
    let fields = |block| if let Value::Object(fields) = block { Ok(Fields(fields)) } else { Err(wrong()) };
    match content {
        Value::Null => Ok(Vec::new()),
        Value::String(text) => Ok(vec![fields(Value::from_iter([("type", "text".into()), ("text", text)]))?]),
        Value::Array(blocks) => blocks.into_iter().map(fields).collect(),
        _ => Err(wrong()),
    }
}

/// Adds each block of `content` to `message`.
fn add_all(message: &mut Message, content: Value, tally: &mut Tally) -> Outcome<()> {
    blocks(content)?.into_iter().try_for_each(|mut block| add(message, &block.required_text("type")?, block, tally))
}

/// Adds the text and the images of a block of this `kind`.
fn add(message: &mut Message, kind: &str, mut block: Fields, tally: &mut Tally) -> Outcome<()> {
    let mut source: Fields =
        if matches!(kind, "image" | "document") { block.or_default("source")? } else { Fields::default() };
    let mut add_text = |text: String| join(message, &Message::user(text));
    if matches!(kind, "search_result" | "document") {
        ["title", "source", "context"].into_iter().try_for_each(|name| block.or_default(name).map(&mut add_text))?;
    }
    match (kind, source.text("type")?.as_deref()) {
        ("text", _) => block.or_default("text").map(add_text),
        ("tool_reference", _) => block.required_text("tool_name").map(add_text),
        ("search_result", _) => add_all(message, block.or_default("content")?, tally),
        ("document", Some("text")) => source.or_default("data").map(add_text),
        ("document", Some("content")) => add_all(message, source.or_default("content")?, tally),
        ("document", Some(other)) => Err(unreadable(&format!("document ({other})"))),
        ("image", Some("base64")) => tally.add_image(message, &source.required_text("data")?),
        ("image", Some("url")) => tally.add_image(message, &source.required_text("url")?),
        ("image", Some(other)) => Err(not_sent(other)),
        ("document" | "image", None) => Err(Failure::bad_request(format!("source.type is required in this {kind}"))),
        _ => Err(unreadable(kind)),
    }
}

/// The results in a turn become messages of their own, before the rest of it.
fn add_turn(mut turn: Fields, messages: &mut Vec<Message>, tally: &mut Tally) -> Outcome<()> {
    let (role, before) = (messages::role(&mut turn)?, messages.len());
    // Neighbouring messages of the assistant's are one turn.
    let earlier = messages.pop_if(|last| role == Role::Assistant && last.role == role);
    let mut message = earlier.unwrap_or_else(|| Message::new(role, ""));
    for mut block in blocks(turn.or_default("content")?)? {
        match (&*block.required_text("type")?, role) {
            ("thinking", Role::Assistant) => append(&mut message.reasoning, &block.or_default::<String>("thinking")?),
            // Only Anthropic can read this.
            ("redacted_thinking", Role::Assistant) => {}
            ("tool_use", Role::Assistant) => {
                let mut call = ToolCall::new(block.required_text("name")?, block.or_default("input")?);
                call.id = block.text("id")?;
                message.tool_calls.push(call);
            }
            ("tool_result", Role::User) => {
                let mark = if block.or_default("is_error")? { "Error: " } else { "" };
                let (mut result, mut body) = (Message::new(Role::Tool, mark), Message::user(""));
                add_all(&mut body, block.or_default("content")?, tally)?;
                result.append("", &body);
                result.tool_call_id = block.text("tool_use_id")?;
                messages.push(result);
            }
            (kind @ ("thinking" | "tool_use" | "tool_result"), _) => {
                return Err(Failure::bad_request(format!("a {kind} block cannot have the role {}", role.name())));
            }
            (kind, _) => add(&mut message, kind, block, tally)?,
        }
    }
    if messages.len() <= before || !message.content.is_empty() || !message.images.is_empty() {
        messages.push(message);
    }
    Ok(())
}

/// A tool with a type of its own and no schema is one that only Anthropic runs, or that only its models know.
fn tool(mut tool: Fields) -> Outcome<Option<Value>> {
    let schema: Value = tool.or_default("input_schema")?;
    if tool.text("type")?.is_some_and(|kind| kind != "custom") && schema.is_null() {
        return Ok(None);
    }
    let mut description = tool.text("description")?;
    for example in tool.or_default::<Vec<Value>>("input_examples")? {
        append(description.get_or_insert_default(), &format!("Example: {example}"));
    }
    Ok(Some(tools::function(&tool.required_text("name")?, description, schema, tool.or_default("strict")?)))
}

fn tool_choice(choice: &mut Fields) -> Outcome<ToolChoice> {
    Ok(match choice.text("type")?.as_deref() {
        None | Some("auto") => ToolChoice::default(),
        Some("none") => ToolChoice::NONE,
        Some("any") => ToolChoice::REQUIRED,
        Some("tool") => ToolChoice::named(choice.required_text("name")?),
        Some(_) => return Err(Failure::bad_request("tool_choice.type should be auto, any, tool or none")),
    })
}
