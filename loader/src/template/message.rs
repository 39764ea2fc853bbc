//! What a chat template is given.

use std::time::SystemTime;

use serde_json::{Map, Value, json};

use crate::Image;

/// What most models write around their reasoning.
pub const OPEN_TAG: &str = "<think>";
pub const CLOSE_TAG: &str = "</think>";

/// Who a message is from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Role {
    /// Instructions for the whole conversation.
    System,
    /// The person asking.
    User,
    /// The model.
    Assistant,
    /// The result of a tool that the model called.
    Tool,
}

impl Role {
    /// The role's name as templates spell it, such as `user`.
    pub fn name(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
        }
    }
}

/// One message of a conversation.
///
/// A tool's result follows the message that called it. It is matched to its call by id, by name or else in order.
///
/// ```
/// # use onecopy_loader::{Message, Role, ToolCall};
/// let mut caller = Message::assistant("");
/// caller.tool_calls.push(ToolCall::new("now", Default::default()));
/// let mut result = Message::new(Role::Tool, "12:30");
/// result.tool_name = Some("now".into());
/// let conversation = [Message::user("What time is it?"), caller, result];
/// ```
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Message {
    /// Who it is from.
    pub role: Role,
    /// The message's text.
    pub content: String,
    /// Its pictures, for a model that sees. They come before the text, unless [placed in it](Image::at).
    pub images: Vec<Image>,
    /// What an assistant thought before it answered. Most templates leave it out of earlier turns.
    pub reasoning: String,
    /// The calls that an assistant made.
    pub tool_calls: Vec<ToolCall>,
    /// The [`ToolCall::id`] of the call that a tool's message answers.
    pub tool_call_id: Option<String>,
    /// The tool that a tool's message is from.
    pub tool_name: Option<String>,
}

impl Message {
    /// A message of text alone.
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self {
            role,
            content: content.into(),
            images: Vec::new(),
            reasoning: String::new(),
            tool_calls: Vec::new(),
            tool_call_id: None,
            tool_name: None,
        }
    }

    /// Instructions for the whole conversation.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new(Role::System, content)
    }

    /// What a person said.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new(Role::User, content)
    }

    /// What the model said.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new(Role::Assistant, content)
    }

    /// Adds a `separator`, and then the text and the images of `other`.
    #[doc(hidden)]
    pub fn append(&mut self, separator: &str, other: &Self) {
        self.content.push_str(separator);
        let start = self.content.len();
        self.images.extend(other.images.iter().map(|image| image.clone().at(start.saturating_add(image.offset()))));
        self.content.push_str(&other.content);
    }

    /// If its content opens with reasoning in tags: that reasoning, and the answer unless the tag is still open.
    pub(super) fn tagged_reasoning(&self) -> Option<(&str, Option<&str>)> {
        let rest = self.content.trim_start().strip_prefix(OPEN_TAG)?;
        Some(rest.split_once(CLOSE_TAG).map_or((rest, None), |(own, answer)| (own, Some(answer.trim_start()))))
    }
}

/// A model's request to run a tool.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct ToolCall {
    /// The id by which its result refers to the call. Most models write none, and a template that needs one is given
    /// one.
    pub id: Option<String>,
    /// The tool's name.
    pub name: String,
    /// The arguments, by name. They are not checked against the tool's schema.
    pub arguments: Map<String, Value>,
}

impl ToolCall {
    /// A call with no id.
    pub fn new(name: impl Into<String>, arguments: Map<String, Value>) -> Self {
        Self { id: None, name: name.into(), arguments }
    }

    pub(super) fn to_json(&self) -> Value {
        json!({"name": self.name, "arguments": self.arguments})
    }
}

/// Whether a model reasons before it answers, and how hard. A template that lacks a level gets the nearest that it has.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Thinking {
    /// It answers at once.
    Off,
    /// It reasons, with the template's usual effort.
    On,
    /// It reasons briefly.
    Low,
    /// It reasons at moderate length.
    Medium,
    /// It reasons at length.
    High,
    /// It reasons less than at [`Self::Low`].
    Minimal,
    /// It reasons more than at [`Self::High`].
    ExtraHigh,
    /// It reasons as much as it can.
    Max,
}

impl Thinking {
    /// The variables that templates read it from.
    pub(super) const SWITCH: &str = "enable_thinking";
    pub(super) const EFFORT: &str = "reasoning_effort";

    /// The levels from the least to the most, each with its name in templates and in OpenAI's API.
    pub(super) const LEVELS: [(Self, &str); 6] = [
        (Self::Minimal, "minimal"),
        (Self::Low, "low"),
        (Self::Medium, "medium"),
        (Self::High, "high"),
        (Self::ExtraHigh, "xhigh"),
        (Self::Max, "max"),
    ];

    /// The level that has this name, such as `xhigh`.
    #[doc(hidden)]
    pub fn level(name: &str) -> Option<Self> {
        Self::LEVELS.into_iter().find_map(|(level, own)| (own == name).then_some(level))
    }

    pub(super) fn effort(self) -> Option<&'static str> {
        Self::LEVELS.into_iter().find_map(|(level, name)| (level == self).then_some(name))
    }
}

/// Everything besides the messages that shapes a prompt.
///
/// ```
/// # use onecopy_loader::{ChatOptions, Thinking};
/// let mut options = ChatOptions::default();
/// options.thinking = Some(Thinking::Off);
/// options.tools.push(serde_json::json!({"type": "function", "function": {
///     "name": "weather",
///     "description": "Today's weather in a city",
///     "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
/// }}));
/// ```
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct ChatOptions {
    /// Whether to end the prompt with the opening of the assistant's turn. On by default.
    pub generation_prompt: bool,
    /// The tools on offer: `{"type": "function", "function": {"name": …, "description": …, "parameters": {…}}}`.
    pub tools: Vec<Value>,
    /// Whether and how hard to reason. `None` leaves it to the template. Not every template can obey: see
    /// [`super::ChatTemplate::obeys`].
    pub thinking: Option<Thinking>,
    /// Further variables that a template reads, such as `model_identity`.
    pub variables: Map<String, Value>,
    /// The time that a template prints, or `None` for now. A fixed one keeps a conversation's start unchanged.
    pub time: Option<SystemTime>,
}

impl Default for ChatOptions {
    fn default() -> Self {
        Self { generation_prompt: true, tools: Vec::new(), thinking: None, variables: Map::new(), time: None }
    }
}

/// JSON on one line, with the spaces that Python writes.
pub fn spaced(json: &Value) -> String {
    let field = |(key, value): (&String, &Value)| format!("{}: {}", Value::from(key.as_str()), spaced(value));
    match json {
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(spaced)).join(", ")),
        Value::Object(fields) => format!("{{{}}}", Vec::from_iter(fields.iter().map(field)).join(", ")),
        _ => json.to_string(),
    }
}
