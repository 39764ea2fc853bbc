//! A conversation as the structs that Ollama gives a template, and the work that rendering it may take.

use std::sync::Arc;

use gotmpl::Value;
use serde_json::{Map, Value as Json};

use super::printing::{json, object};
use crate::template::budget::Budget;
use crate::template::{Message, Role, ToolCall};

/// A struct is a map with a function under this key that writes its JSON. No template can name it as a field.
pub const JSON: &str = "\0json";
/// A property's method, and the field that holds its result here.
pub const TYPESCRIPT: &str = "ToTypeScriptType";

pub type Fields = Vec<(&'static str, Value)>;

/// Whether a struct's JSON has a field that is empty.
#[derive(Clone, Copy, PartialEq)]
enum Empty {
    Written,
    Omitted,
}

use Empty::{Omitted, Written};

/// A struct's field: its name in Go, its name in JSON, and its value.
type Field = (&'static str, &'static str, Empty, Value);

pub fn string(text: &str) -> Value {
    Value::String(text.into())
}

pub fn map<'a>(fields: impl IntoIterator<Item = (&'a str, Value)>) -> Value {
    Value::Map(Arc::new(fields.into_iter().map(|(key, value)| (key.into(), value)).collect()))
}

fn list(items: impl Iterator<Item = Value>) -> Value {
    Value::List(items.collect())
}

fn structure(fields: impl IntoIterator<Item = Field>) -> Value {
    structure_with(Vec::from_iter(fields), Vec::new(), Vec::new())
}

/// `methods` are fields that its JSON lacks, and `extras` are in its JSON alone.
fn structure_with(fields: Vec<Field>, methods: Fields, extras: Vec<(String, Value)>) -> Value {
    let written = fields.iter().filter(|(.., empty, value)| *empty == Written || value.is_truthy());
    let written = Vec::from_iter(written.map(|(_, name, _, value)| match value {
        // A property's one type is written without its list.
        Value::List(types) if *name == "type" && types.len() == 1 => (*name, types[0].clone()),
        _ => (*name, value.clone()),
    }));
    let write = move |_: &[Value]| {
        let all = written.iter().map(|(name, value)| (*name, value));
        let all = all.chain(extras.iter().map(|(name, value)| (name.as_str(), value)));
        Ok(string(&object(all.map(|(name, value)| (name, json(value))))))
    };
    let fields = fields.into_iter().map(|(name, .., value)| (name, value));
    map(fields.chain(methods).chain([(JSON, Value::Function(Arc::new(write)))]))
}

pub struct Builder {
    pub budget: Budget,
}

impl Builder {
    pub fn new() -> Self {
        Self { budget: Budget::BASE }
    }

    pub fn texts(&mut self, texts: [(&'static str, &str); 3]) -> Fields {
        texts.into_iter().map(|(name, text)| (name, self.text(text))).collect()
    }

    pub fn chat(&mut self, messages: &[Message], tools: &[Json]) -> Fields {
        let system = messages.iter().filter(|message| message.role == Role::System).map(|message| &*message.content);
        vec![
            ("System", self.text(&Vec::from_iter(system).join("\n\n"))),
            ("Messages", list(messages.iter().map(|message| self.message(message)))),
            ("Tools", list(tools.iter().map(|tool| self.tool(tool)))),
            ("Response", string("")),
        ]
    }

    fn message(&mut self, message: &Message) -> Value {
        let calls = list(message.tool_calls.iter().enumerate().map(|(index, call)| self.call(index, call)));
        let fields = [
            ("Role", string(message.role.name())),
            ("Content", self.text(&message.content)),
            ("Thinking", self.text(&message.reasoning)),
            ("Images", list([].into_iter())),
            ("ToolCalls", calls),
            ("ToolName", self.text(message.tool_name.as_deref().unwrap_or_default())),
            ("ToolCallID", self.text(message.tool_call_id.as_deref().unwrap_or_default())),
        ];
        map(fields)
    }

    fn call(&mut self, index: usize, call: &ToolCall) -> Value {
        let function = [
            ("Index", "index", Omitted, Value::Int(index as i64)),
            ("Name", "name", Written, self.text(&call.name)),
            ("Arguments", "arguments", Written, self.object(&call.arguments)),
        ];
        let id = self.text(call.id.as_deref().unwrap_or_default());
        let function = structure(function);
        structure([("ID", "id", Omitted, id), ("Function", "function", Written, function)])
    }

    fn tool(&mut self, tool: &Json) -> Value {
        let (function, schema) = (&tool["function"], &tool["function"]["parameters"]);
        let parameters = [
            ("Type", "type", Written, self.text_in(&schema["type"])),
            ("Defs", "$defs", Omitted, self.json(&schema["$defs"])),
            ("Items", "items", Omitted, self.json(&schema["items"])),
            ("Required", "required", Omitted, self.list(&schema["required"])),
            ("Properties", "properties", Written, self.properties(schema)),
        ];
        let function = [
            ("Name", "name", Written, self.text_in(&function["name"])),
            ("Description", "description", Written, self.text_in(&function["description"])),
            ("Parameters", "parameters", Written, self.schema(schema, parameters.into(), Vec::new())),
        ];
        let kind = self.text(tool["type"].as_str().unwrap_or("function"));
        let function = structure(function);
        structure([("Type", "type", Written, kind), ("Function", "function", Written, function)])
    }

    fn properties(&mut self, schema: &Json) -> Value {
        let properties = schema["properties"].as_object().into_iter().flatten();
        map(properties.map(|(name, property)| {
            self.budget.allow(name);
            (name.as_str(), self.property(property))
        }))
    }

    fn property(&mut self, schema: &Json) -> Value {
        let fields = [
            ("AnyOf", "anyOf", Omitted, list(items(&schema["anyOf"]).iter().map(|each| self.property(each)))),
            ("Type", "type", Omitted, self.list(&schema["type"])),
            ("Items", "items", Omitted, self.json(&schema["items"])),
            ("Description", "description", Omitted, self.text_in(&schema["description"])),
            ("Enum", "enum", Omitted, self.list(&schema["enum"])),
            ("Properties", "properties", Omitted, self.properties(schema)),
            ("Required", "required", Omitted, self.list(&schema["required"])),
        ];
        self.schema(schema, fields.into(), vec![(TYPESCRIPT, string(&typescript(schema)))])
    }

    /// Ollama drops the keywords that are not among `fields`, such as the `$ref` of a pydantic enum. Here they follow.
    fn schema(&mut self, schema: &Json, fields: Vec<Field>, methods: Fields) -> Value {
        let keywords = schema.as_object().into_iter().flatten();
        let extras = keywords.filter(|(keyword, _)| fields.iter().all(|(_, name, ..)| name != keyword));
        let extras = Vec::from_iter(extras.map(|(keyword, value)| {
            self.budget.allow(keyword);
            (keyword.clone(), self.json(value))
        }));
        structure_with(fields, methods, extras)
    }

    fn text(&mut self, text: &str) -> Value {
        self.budget.allow(text);
        string(text)
    }

    fn text_in(&mut self, json: &Json) -> Value {
        self.text(json.as_str().unwrap_or_default())
    }

    fn list(&mut self, json: &Json) -> Value {
        list(items(json).iter().map(|item| self.json(item)))
    }

    fn object(&mut self, fields: &Map<String, Json>) -> Value {
        map(fields.iter().map(|(key, value)| {
            self.budget.allow(key);
            (key.as_str(), self.json(value))
        }))
    }

    fn json(&mut self, json: &Json) -> Value {
        match json {
            Json::Null => Value::Nil,
            Json::Bool(truth) => Value::Bool(*truth),
            Json::Number(number) => {
                self.budget.allow("");
                number.as_i64().map(Value::Int).or(number.as_f64().map(Value::Float)).unwrap_or(Value::Nil)
            }
            Json::String(text) => self.text(text),
            Json::Array(_) => self.list(json),
            Json::Object(fields) => self.object(fields),
        }
    }
}

/// One value stands for a list of it.
fn items(json: &Json) -> &[Json] {
    match json {
        Json::Null => &[],
        Json::Array(items) => items,
        _ => std::slice::from_ref(json),
    }
}

fn typescript(schema: &Json) -> String {
    let name = |kind: &Json| match kind.as_str().unwrap_or_default() {
        same @ ("string" | "number" | "boolean" | "null") => same.to_owned(),
        "integer" => "number".to_owned(),
        "array" => "any[]".to_owned(),
        "object" => "Record<string, any>".to_owned(),
        _ => "any".to_owned(),
    };
    match (items(&schema["anyOf"]), items(&schema["type"])) {
        ([], []) => "any".to_owned(),
        ([], kinds) => Vec::from_iter(kinds.iter().map(name)).join(" | "),
        (choices, _) => Vec::from_iter(choices.iter().map(typescript)).join(" | "),
    }
}
