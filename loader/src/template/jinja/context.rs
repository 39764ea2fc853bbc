//! A conversation as a template's variables, and the work that rendering it may take.

use std::collections::HashSet;

use minijinja::Value;
use serde_json::{Map, Value as Json};

use super::json::Digits;
use crate::template::budget::Budget;
use crate::template::message::spaced;
use crate::template::{ChatOptions, Convention, Message, Role, Thinking, ToolCall};

pub struct Context {
    pub variables: Value,
    pub budget: Budget,
}

impl Context {
    /// With `part_fields`, a message's content is a list of one part, which also has the variables of those names.
    /// `is_phi` is for a template that has no fields for tools and calls.
    pub fn new(
        messages: &[Message],
        options: &ChatOptions,
        part_fields: Option<&HashSet<String>>,
        is_phi: bool,
    ) -> Self {
        let (mut builder, tools) = (Builder { part: None, budget: Budget::BASE }, &options.tools);
        let mut variables = vec![("documents", Value::from(()))];
        if let Some(thinking) = options.thinking {
            variables.push((Thinking::SWITCH, Value::from(thinking != Thinking::Off)));
            variables.extend(thinking.effort().map(|effort| (Thinking::EFFORT, Value::from(effort))));
        }
        let given = Vec::from_iter(options.variables.iter().map(|(name, value)| (name.as_str(), builder.json(value))));
        variables.extend(given.iter().cloned());
        builder.part = part_fields.map(|names| given.into_iter().filter(|(name, _)| names.contains(*name)).collect());
        let messages = match is_phi {
            true => builder.messages_for_phi(messages, tools),
            false => messages.iter().map(|message| builder.message(message)).collect(),
        };
        variables.extend([
            ("messages", messages),
            ("tools", Value::from((!tools.is_empty()).then(|| builder.list(tools)))),
            ("add_generation_prompt", Value::from(options.generation_prompt)),
        ]);
        Self { variables: Value::from_pairs(variables), budget: builder.budget }
    }
}

struct Builder<'a> {
    /// Where content is in parts, the further fields of each. A translator's template reads its languages there.
    part: Option<Vec<(&'a str, Value)>>,
    budget: Budget,
}

impl Builder<'_> {
    fn message(&mut self, message: &Message) -> Value {
        let mut fields = vec![("role", Value::from(message.role.name())), ("content", self.content(message))];
        // Templates ask whether these keys are present.
        if !message.reasoning.is_empty() {
            let reasoning = self.text(&message.reasoning);
            fields.extend([("reasoning_content", reasoning.clone()), ("thinking", reasoning)]);
        }
        if !message.tool_calls.is_empty() {
            fields.push(("tool_calls", message.tool_calls.iter().map(|call| self.call(call)).collect()));
        }
        fields.extend(message.tool_call_id.as_ref().map(|id| ("tool_call_id", self.text(id))));
        fields.extend(message.tool_name.as_ref().map(|name| ("name", self.text(name))));
        Value::from_pairs(fields)
    }

    /// Phi-4 mini's template takes the tools as JSON text on the system message, and calls as part of the content.
    fn messages_for_phi(&mut self, messages: &[Message], tools: &[Json]) -> Value {
        let lacks_system = !tools.is_empty() && messages.first().is_none_or(|first| first.role != Role::System);
        let system = lacks_system.then(|| Message::system("You are a helpful assistant with some tools."));
        let functions = Json::from_iter(tools.iter().map(|tool| tool["function"].clone()));
        let mut tools = (!tools.is_empty()).then(|| self.text(&spaced(&functions)));
        let message = |message: &Message| {
            let mut content = self.text(&message.content);
            if !message.tool_calls.is_empty() {
                let calls = self.text(&spaced(&message.tool_calls.iter().map(ToolCall::to_json).collect()));
                content = Value::from(format!("{content}{}{calls}{}", Convention::PHI_OPEN, Convention::PHI_CLOSE));
            }
            let fields = [("role", Value::from(message.role.name())), ("content", content)];
            Value::from_pairs(fields.into_iter().chain(tools.take().map(|tools| ("tools", tools))))
        };
        system.iter().chain(messages).map(message).collect()
    }

    fn call(&mut self, call: &ToolCall) -> Value {
        let function = Value::from_pairs([("name", self.text(&call.name)), ("arguments", self.map(&call.arguments))]);
        let id = call.id.as_ref().map(|id| ("id", self.text(id)));
        Value::from_pairs(id.into_iter().chain([("type", Value::from("function")), ("function", function)]))
    }

    fn map(&mut self, map: &Map<String, Json>) -> Value {
        Value::from_pairs(map.iter().map(|(key, value)| (self.text(key), self.json(value))))
    }

    fn content(&mut self, message: &Message) -> Value {
        let text = self.text(&message.content);
        let Some(further) = &self.part else { return text };
        let fields = further.iter().cloned().chain([("type", "text".into()), ("text", text)]);
        Value::from(vec![Value::from_pairs(fields)])
    }

    fn text(&mut self, text: &str) -> Value {
        self.budget.allow(text);
        Value::from(text)
    }

    fn list(&mut self, items: &[Json]) -> Value {
        items.iter().map(|item| self.json(item)).collect()
    }

    fn json(&mut self, json: &Json) -> Value {
        match json {
            Json::Null => Value::from(()),
            Json::Bool(truth) => Value::from(*truth),
            Json::Number(number) => match (number.as_i128(), number.as_f64(), number.to_string()) {
                (Some(whole), ..) => Value::from(whole),
                (_, Some(fraction), digits) if digits.contains(['.', 'e', 'E']) => Value::from(fraction),
                (.., digits) => {
                    self.budget.allow(&digits);
                    Value::from_object(Digits(digits))
                }
            },
            Json::String(text) => self.text(text),
            Json::Array(items) => self.list(items),
            Json::Object(map) => self.map(map),
        }
    }
}
