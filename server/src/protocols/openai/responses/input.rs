//! Reads a request's items as messages.

use onecopy::{Message, Role, ToolCall};
use serde_json::{Map, Value};

use super::STATELESS;
use super::output::UNENCRYPTED;
use super::tools::{INPUT, Toolbox, qualified};
use crate::failure::{Failure, Outcome};
use crate::http::fields::Fields;
use crate::protocols::images::Tally;
use crate::protocols::messages::{self, append, content, join};

/// Reads `instructions` and `input`. The tools that items bring go in the `toolbox`.
pub fn messages(fields: &mut Fields, toolbox: &mut Toolbox, tally: &mut Tally) -> Outcome<Vec<Message>> {
    let mut reader = Reader { messages: Vec::from_iter(fields.text("instructions")?.map(Message::system)), tally };
    match fields.or_default("input")? {
        Value::String(text) => reader.messages.push(Message::user(text)),
        Value::Array(items) => {
            for (index, item) in items.into_iter().enumerate() {
                reader.add(item, toolbox).map_err(|failure| failure.within("input", index))?;
            }
        }
        _ => return Err(Failure::bad_request("input is required, as text or a list of items")),
    }
    if reader.messages.is_empty() {
        return Err(Failure::bad_request("input should have at least one message"));
    }
    Ok(reader.messages)
}

struct Reader<'a> {
    messages: Vec<Message>,
    tally: &'a mut Tally,
}

impl Reader<'_> {
    /// The assistant's items in a row are one turn.
    fn turn(&mut self) -> &mut Message {
        let turn = self.messages.pop_if(|last| last.role == Role::Assistant);
        self.messages.push_mut(turn.unwrap_or_else(|| Message::assistant("")))
    }

    fn add(&mut self, item: Value, toolbox: &mut Toolbox) -> Outcome<()> {
        let Value::Object(item) = item else { return Err(Failure::bad_request("an item should be an object")) };
        let is_reference = item.contains_key("id") && !item.contains_key("role");
        let mut item = Fields(item);
        match item.text("type")?.as_deref().unwrap_or(if is_reference { "item_reference" } else { "message" }) {
            "message" => match content(messages::role(&mut item)?, item.or_default("content")?, self.tally)? {
                message if message.role == Role::Assistant => join(self.turn(), &message),
                message => self.messages.push(message),
            },
            "reasoning" => {
                let kept =
                    item.text("encrypted_content")?.and_then(|text| Some(text.strip_prefix(UNENCRYPTED)?.to_owned()));
                let mut text = |name| match content(Role::Assistant, item.or_default(name)?, self.tally)? {
                    message if message.images.is_empty() => Ok(message.content),
                    _ => Err(Failure::bad_request("reasoning cannot have an image")),
                };
                let forms = [text("content")?, kept.unwrap_or_default(), text("summary")?];
                forms.iter().find(|text| !text.is_empty()).inspect(|text| append(&mut self.turn().reasoning, text));
            }
            kind @ ("function_call" | "custom_tool_call") => {
                let (id, namespace) = (item.text("call_id")?, item.text("namespace")?);
                let mut call = if kind == "function_call" {
                    messages::call(item, self.tally)?
                } else {
                    let input = Map::from_iter([(INPUT.into(), item.or_default::<String>("input")?.into())]);
                    ToolCall::new(item.required_text("name")?, input)
                };
                (call.id, call.name) = (id, qualified(namespace.as_deref(), &call.name));
                self.turn().tool_calls.push(call);
            }
            "function_call_output" | "custom_tool_call_output" => {
                let result = self.messages.push_mut(content(Role::Tool, item.or_default("output")?, self.tally)?);
                result.tool_call_id = item.text("call_id")?;
            }
            "additional_tools" | "tool_search_output" => toolbox.add(item.or_default("tools")?)?,
            // These only record that a hosted tool ran. What came of it is in the items that follow.
            "web_search_call" | "tool_search_call" => {}
            kind @ ("item_reference" | "compaction") => {
                return Err(Failure::bad_request(format!("an item of type {kind:?} is not supported: {STATELESS}")));
            }
            kind => return Err(Failure::bad_request(format!("an item of type {kind:?} is not supported"))),
        }
        Ok(())
    }
}
