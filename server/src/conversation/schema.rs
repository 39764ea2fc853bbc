//! The JSON schema that a tool call is held to.

use onecopy::frontend::each_subschema;
use serde_json::{Value, json};

/// The schema of an object with the `name` of one of `tools`, and its `arguments`.
pub fn of_call(tools: &[Value]) -> Value {
    let call = |(index, tool): (usize, &Value)| {
        let parameters = Some(&tool["function"]["parameters"]).filter(|schema| schema.is_object());
        let mut arguments = parameters.cloned().unwrap_or_else(|| json!({ "properties": {} }));
        arguments["type"] = "object".into();
        // Its references to its own parts must hold in its new place.
        each_subschema(&mut arguments, &mut |keywords| match keywords.get_mut("$ref") {
            Some(Value::String(path)) if path.starts_with('#') => {
                path.insert_str(1, &format!("/anyOf/{index}/properties/arguments"));
            }
            _ => {}
        });
        let properties = json!({ "name": { "const": tool["function"]["name"] }, "arguments": arguments });
        json!({ "type": "object", "properties": properties, "required": ["name", "arguments"], "additionalProperties": false })
    };
    json!({ "anyOf": tools.iter().enumerate().map(call).collect::<Value>() })
}

/// The same, but a tool that is not `strict` takes any arguments. It is `None` if no tool is.
pub fn of_strict_call(tools: &[Value]) -> Option<Value> {
    let is_strict = |tool: &Value| tool["function"]["strict"] == true;
    let loose = |tool: &Value| json!({ "function": { "name": tool["function"]["name"], "parameters": {} } });
    let held = || Vec::from_iter(tools.iter().map(|tool| if is_strict(tool) { tool.clone() } else { loose(tool) }));
    tools.iter().any(is_strict).then(|| of_call(&held()))
}
