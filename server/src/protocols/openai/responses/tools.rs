//! The tools of a response. A model knows only functions with plain names, so the other kinds are dressed as those.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use crate::failure::{Failure, Outcome};
use crate::http::fields::Fields;
use crate::protocols::messages::append;
use crate::protocols::tools::function;

/// The one parameter of the function that stands for a custom tool.
pub const INPUT: &str = "input";
/// What that function's arguments begin with, as they are streamed.
const INPUT_START: &str = r#"{"input":""#;
/// A namespace's name is repeated for each of its tools.
const MAX_NAMESPACE_BYTES: usize = 256;

/// A tool as the client knows it.
#[derive(Clone, Default, PartialEq)]
pub struct Tool {
    pub name: String,
    pub namespace: Option<String>,
    /// Whether it takes raw text, and not JSON.
    pub is_custom: bool,
}

#[derive(Default)]
pub struct Toolbox {
    /// What the model is shown.
    pub functions: Vec<Value>,
    /// Each tool, by the name that the model calls it by.
    known: HashMap<String, Tool>,
}

/// The name that the model knows a tool by. Models are trained on names of letters, digits and underscores.
pub fn qualified(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.into(), |namespace| format!("{}__{name}", namespace.trim_end_matches('_')))
}

impl Toolbox {
    pub fn add(&mut self, tools: Vec<Fields>) -> Outcome<()> {
        let add = |(index, tool)| self.add_one(tool, None, &mut None).map_err(|failure| failure.within("tools", index));
        tools.into_iter().enumerate().try_for_each(add)
    }

    /// The first tool of a `namespace` takes what that says `about` itself.
    fn add_one(&mut self, mut given: Fields, namespace: Option<&str>, about: &mut Option<String>) -> Outcome<()> {
        let kind = given.required_text("type")?;
        if kind == "namespace" && namespace.is_none() {
            let (name, mut about) = (given.required_text("name")?, given.text("description")?);
            if name.len() > MAX_NAMESPACE_BYTES {
                return Err(Failure::bad_request(format!("a namespace's name may have {MAX_NAMESPACE_BYTES} bytes")));
            }
            let tools: Vec<Fields> = given.or_default("tools")?;
            return tools.into_iter().try_for_each(|tool| self.add_one(tool, Some(&name), &mut about));
        }
        // Any other tool is one that only OpenAI runs, or that only its models know.
        if kind != "function" && kind != "custom" {
            return Ok(());
        }
        let tool = Tool {
            name: given.required_text("name")?,
            namespace: namespace.map(Into::into),
            is_custom: kind == "custom",
        };
        let mut description = about.take().unwrap_or_default();
        append(&mut description, &given.or_default::<String>("description")?);
        let parameters =
            if tool.is_custom { raw_text(given.or_default("format")?)? } else { given.or_default("parameters")? };
        let (name, description) = (qualified(namespace, &tool.name), Some(description).filter(|text| !text.is_empty()));
        match self.known.insert(name.clone(), tool.clone()) {
            None => self.functions.push(function(&name, description, parameters, given.or_default("strict")?)),
            Some(earlier) if earlier == tool => {}
            Some(_) => return Err(Failure::bad_request(format!("two tools would have the name {name}"))),
        }
        Ok(())
    }

    /// The model's name for the tool that `tool_choice` names, where the namespace may be left out.
    pub fn chosen(&self, choice: &Value) -> Option<String> {
        let name = qualified(choice["namespace"].as_str(), choice["name"].as_str().or(choice["type"].as_str())?);
        let within = || self.known.iter().filter(|(_, tool)| tool.name == name).map(|(own, _)| own).min().cloned();
        Some((!self.known.contains_key(&name)).then(within).flatten().unwrap_or(name))
    }

    pub fn called(&self, name: &str) -> Tool {
        self.known.get(name).cloned().unwrap_or_else(|| Tool { name: name.into(), ..Tool::default() })
    }
}

/// The parameters that stand for a custom tool's text, whose `format` the model is told of.
fn raw_text(mut format: Fields) -> Outcome<Value> {
    let mut description = "The tool's whole input, as plain text.".to_owned();
    if let Some(grammar) = format.text("definition")? {
        description += &format!(" It must match this {} grammar:\n{grammar}", format.required_text("syntax")?);
    }
    Ok(
        json!({ "type": "object", "properties": { INPUT: { "type": "string", "description": description } }, "required": [INPUT] }),
    )
}

/// A custom tool's text. A model may give its one parameter another name, and the tool's error tells it of any worse slip.
pub fn input_in(arguments: Map<String, Value>) -> String {
    let only = arguments.get(INPUT).or(arguments.values().next().filter(|_| arguments.len() == 1));
    only.and_then(Value::as_str).map(str::to_owned).unwrap_or_else(|| Value::from(arguments).to_string())
}

/// Takes a custom tool's text out of its arguments while they are streamed.
#[derive(Default)]
pub struct InputStream {
    /// How much of [`INPUT_START`] has come.
    matched: usize,
    /// Whether the text is over, or the arguments have begun otherwise.
    is_over: bool,
}

impl InputStream {
    /// The text in `json`, which splits no escape.
    pub fn push(&mut self, json: &str) -> String {
        let expected = &INPUT_START[self.matched..];
        let Some(rest) = json.strip_prefix(expected).filter(|_| !self.is_over) else {
            self.is_over |= !expected.starts_with(json);
            self.matched += if self.is_over { 0 } else { json.len() };
            return String::new();
        };
        self.matched = INPUT_START.len();
        let quoted = format!("\"{rest}\"");
        let mut strings = serde_json::Deserializer::from_str(&quoted).into_iter::<String>();
        let text = strings.next().and_then(Result::ok).unwrap_or_default();
        self.is_over = strings.byte_offset() != quoted.len();
        text
    }
}
