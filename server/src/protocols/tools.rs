//! The tools that a request offers, and what it demands of their use.

use std::collections::HashSet;

use onecopy::frontend::Form;
use serde_json::{Value, json};

use super::nulls::without_nulls;
use crate::conversation::{Answer, schema};
use crate::failure::{Failure, Outcome};
use crate::http::fields::Fields;

/// Reads `tools` as Ollama's and OpenAI's chats have them, which is how templates take them.
pub fn functions(request: &mut Fields) -> Outcome<Vec<Value>> {
    let tools: Vec<Value> = request.or_default("tools")?;
    match tools.iter().position(|tool| tool["function"]["name"].as_str().is_none_or(str::is_empty)) {
        Some(index) => Err(Failure::bad_request(format!("tools[{index}] should have a function with a name"))),
        None => Ok(tools.into_iter().map(without_nulls).collect()),
    }
}

/// Another protocol's tool in that form.
pub fn function(name: &str, description: Option<String>, parameters: Value, is_strict: bool) -> Value {
    let strict = is_strict.then_some(true);
    let function = json!({ "name": name, "description": description, "parameters": parameters, "strict": strict });
    without_nulls(json!({ "type": "function", "function": function }))
}

/// The default leaves it to the model.
#[derive(Default)]
pub struct ToolChoice {
    /// The names of the only tools that it may call.
    pub only: Option<Vec<String>>,
    pub is_required: bool,
}

impl ToolChoice {
    pub const NONE: Self = Self { only: Some(Vec::new()), is_required: false };
    pub const REQUIRED: Self = Self { only: None, is_required: true };

    pub fn named(name: String) -> Self {
        Self { only: Some(vec![name]), is_required: true }
    }

    /// Reads OpenAI's `tool_choice`. `name` finds a tool's name in it, and `allowed` has the `mode` and `tools` of a subset.
    pub fn openai(choice: &Value, allowed: &Value, name: impl Fn(&Value) -> Option<String>) -> Outcome<Self> {
        Ok(match (choice.as_str(), allowed["tools"].as_array()) {
            _ if choice.is_null() || choice == "auto" => Self::default(),
            (Some("none"), _) => Self::NONE,
            (Some("required"), _) => Self::REQUIRED,
            (_, Some(tools)) => {
                Self { only: Some(tools.iter().filter_map(name).collect()), is_required: allowed["mode"] == "required" }
            }
            _ => Self::named(name(choice).ok_or_else(|| {
                Failure::bad_request("tool_choice should be auto, none, required, a function or allowed_tools")
            })?),
        })
    }

    /// Leaves the `tools` that may be called, and says what the answer must be, if text must have this `form`.
    pub fn answer(self, tools: &mut Vec<Value>, form: Option<Form>) -> Outcome<Answer> {
        if let Some(only) = self.only.map(HashSet::<String>::from_iter) {
            tools.retain(|tool| tool["function"]["name"].as_str().is_some_and(|name| only.contains(name)));
        }
        match form {
            _ if !self.is_required => Ok(form.map_or(Answer::Anything, Answer::Text)),
            _ if tools.is_empty() => Err(Failure::bad_request(
                "tool_choice asks for a tool that is not in tools, or that only its maker can run",
            )),
            Some(Form::Grammar(_)) => Err(Failure::bad_request(
                "an answer cannot both follow a grammar and be the call that tool_choice requires",
            )),
            _ => Ok(Answer::Call(schema::of_call(tools))),
        }
    }
}
