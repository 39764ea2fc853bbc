//! A conversation as a template's variables, and the work that rendering it may take.

use std::borrow::Cow;

use minijinja::Value;
use serde_json::{Map, Value as Json, json};

use super::budget::Budget;
use super::json::Digits;
use super::{ChatOptions, ChatTemplate, Convention, Message, Role, Thinking, ToolCall, exchange};

pub struct Context {
    pub variables: Value,
    pub budget: Budget,
}

/// Where one of the caller's strings comes from.
#[derive(Clone, Copy)]
pub enum Author {
    /// The system, the user or the assistant, who may write tags such as `<think>` on purpose.
    Speaker,
    /// A tool's description, arguments or result, any of which may quote a stranger's page.
    Tool,
}

impl Context {
    /// Builds the variables. Every string of the caller's goes through `prepare`.
    pub fn new(
        template: &ChatTemplate,
        messages: &[Message],
        options: &ChatOptions,
        prepare: &dyn Fn(&str, Author) -> String,
    ) -> Self {
        let messages = match template.convention {
            Some(convention) => Cow::Owned(exchange::arrange(messages, convention)),
            None => Cow::Borrowed(messages),
        };
        let mut tools = Cow::Borrowed(&options.tools[..]);
        if template.convention == Some(Convention::Harmony) {
            // Its template fails without one.
            for function in tools.to_mut().iter_mut().filter_map(|tool| tool.get_mut("function")?.as_object_mut()) {
                function.entry("description").or_insert("".into());
            }
        }
        let mut builder = Builder { prepare, budget: Budget::BASE };
        let mut variables = vec![("documents", Value::from(()))];
        if let Some(thinking) = options.thinking {
            variables.push((Thinking::SWITCH, Value::from(thinking != Thinking::Off)));
            variables.extend(thinking.effort().map(|effort| (Thinking::EFFORT, Value::from(effort))));
        }
        variables.extend(options.variables.iter().map(|(name, value)| (name.as_str(), builder.json(value))));
        let messages = match template.convention {
            Some(Convention::Phi) if !template.writes_calls => builder.messages_for_phi(&messages, &tools),
            _ => messages.iter().map(|message| builder.message(message)).collect(),
        };
        variables.extend([
            ("messages", messages),
            ("tools", Value::from((!tools.is_empty()).then(|| builder.list(&tools)))),
            ("add_generation_prompt", Value::from(options.generation_prompt)),
        ]);
        Self { variables: Value::from_pairs(variables), budget: builder.budget }
    }
}

struct Builder<'a> {
    prepare: &'a dyn Fn(&str, Author) -> String,
    budget: Budget,
}

impl Builder<'_> {
    fn message(&mut self, message: &Message) -> Value {
        let mut fields = vec![("role", Value::from(message.role.name())), ("content", self.content(message))];
        // Templates ask whether these keys are present.
        if !message.reasoning.is_empty() {
            let reasoning = self.written(&message.reasoning, Author::Speaker);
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
            let mut content = self.content(message);
            if !message.tool_calls.is_empty() {
                let calls =
                    message.tool_calls.iter().map(|call| json!({"name": call.name, "arguments": call.arguments}));
                let calls = self.text(&spaced(&calls.collect()));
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
        self.written(&message.content, if message.role == Role::Tool { Author::Tool } else { Author::Speaker })
    }

    fn text(&mut self, text: &str) -> Value {
        self.written(text, Author::Tool)
    }

    fn written(&mut self, text: &str, author: Author) -> Value {
        let text = (self.prepare)(text, author);
        self.budget.allow(&text);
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

/// JSON on one line, with the spaces that Python writes.
fn spaced(json: &Json) -> String {
    let field = |(key, value): (&String, &Json)| format!("{}: {}", Json::from(key.as_str()), spaced(value));
    match json {
        Json::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(spaced)).join(", ")),
        Json::Object(fields) => format!("{{{}}}", Vec::from_iter(fields.iter().map(field)).join(", ")),
        _ => json.to_string(),
    }
}
