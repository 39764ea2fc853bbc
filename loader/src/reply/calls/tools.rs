//! The tools on offer, as far as reading a call depends on them.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::Value;

use crate::ToolCall;

/// The most schemas that are looked at for one parameter's types, since references may go round in a circle.
const MAX_SCHEMAS: usize = 64;
/// What models put before a tool's name, as OpenAI's and Google's prompts do.
const NAMESPACES: [&str; 3] = ["functions.", "default_api.", "default_api:"];
/// The levels of lists and objects in a call's arguments, which count as one. Templates can write this many back.
const MAX_DEPTH: usize = 24;

/// The JSON schema of each tool's parameters, by the tool's name.
#[derive(Debug, Clone)]
pub struct Tools(Arc<HashMap<String, Value>>);

impl Tools {
    pub fn new(tools: &[Value]) -> Self {
        let entry = |function: &Value| Some((function["name"].as_str()?.to_owned(), function["parameters"].clone()));
        Self(Arc::new(tools.iter().filter_map(|tool| entry(&tool["function"])).collect()))
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.0.keys()
    }

    /// The name of the tool on offer that `written` means.
    pub fn find<'a>(&self, written: &'a str) -> Option<&'a str> {
        let unqualified = NAMESPACES.iter().filter_map(|namespace| written.strip_prefix(namespace));
        [written].into_iter().chain(unqualified).find(|name| self.0.contains_key(*name))
    }

    /// The call, if its tool is on offer and its arguments are not nested too deeply.
    pub fn accept(&self, call: ToolCall) -> Option<ToolCall> {
        let name = self.find(&call.name)?.to_owned();
        call.arguments.values().all(|value| depth(value) < MAX_DEPTH).then_some(ToolCall { name, ..call })
    }

    pub fn has_parameter(&self, tool: &str, parameter: &str) -> bool {
        self.0.get(tool).is_some_and(|schema| schema["properties"].get(parameter).is_some())
    }

    /// Whether a parameter may have `value`'s type. Any is allowed where the schema names none.
    pub fn allows(&self, tool: &str, parameter: &str, value: &Value) -> bool {
        let Some(root) = self.0.get(tool) else { return true };
        let (mut schemas, mut types) = (vec![&root["properties"][parameter]], Vec::new());
        for _ in 0..MAX_SCHEMAS {
            let Some(schema) = schemas.pop() else { break };
            let list = |key: &str| schema[key].as_array().into_iter().flatten().take(MAX_SCHEMAS);
            types.extend(list("type").chain([&schema["type"]]).filter_map(Value::as_str));
            types.extend(list("enum").chain(schema.get("const")).map(type_of));
            schemas.extend(["anyOf", "oneOf", "allOf"].into_iter().flat_map(list));
            schemas.extend(schema["$ref"].as_str().and_then(|path| root.pointer(path.strip_prefix('#')?)));
            if value.is_null() && schema["nullable"] == true {
                return true;
            }
        }
        types.is_empty() || types.iter().any(|&name| name == type_of(value) || name == "integer" && value.is_number())
    }
}

fn type_of(value: &Value) -> &str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

/// How deeply `value` is nested. The parsers have already bounded that, and so this recursion.
fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}
