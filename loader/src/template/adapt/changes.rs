//! The ways in which a conversation can be changed for a template. None of them loses any text.

use std::mem::take;

use serde_json::{Map, Value, json};

use crate::template::message::spaced;
use crate::template::{Message, Role};

/// The changes, in the order in which they are made.
#[derive(Clone, Copy)]
pub enum Change {
    /// A tool gets the parameters that it lacks, and it and each of them get a description and one type.
    CompleteTools,
    /// Calls become JSON in the assistant's text.
    CallsAsText,
    /// Text beside a call becomes a message of its own, and mere white space goes.
    TextBeforeCalls,
    /// Every tool's result becomes a message of the user's.
    ResultsAsUser,
    /// So does a result that answers no call.
    StrayResultsAsUser,
    /// The opening system messages become part of the user's first.
    OpeningSystemAsUser,
    /// A later one becomes part of the user's message beside it, or of the result before it, or else a message of the
    /// user's own. It stays in its place, so that the prompt's start is the same as in the turn before.
    LaterSystemAsUser,
    /// Neighbouring messages of one role become one.
    Join,
    /// An empty message of the user's comes first if no other does.
    OpenWithUser,
    /// An empty turn parts two of the same speaker that have calls or results between them.
    Alternate,
    /// An empty message becomes a space.
    FillEmpty,
}

use Change::*;

impl Change {
    pub const ALL: [Self; 11] = [
        CompleteTools,
        CallsAsText,
        TextBeforeCalls,
        ResultsAsUser,
        StrayResultsAsUser,
        OpeningSystemAsUser,
        LaterSystemAsUser,
        Join,
        OpenWithUser,
        Alternate,
        FillEmpty,
    ];

    /// The order in which they are taken back. Of two that would each do, the earlier one goes.
    pub const WORST_FIRST: [Self; Self::ALL.len()] = [
        CallsAsText,
        ResultsAsUser,
        OpeningSystemAsUser,
        TextBeforeCalls,
        LaterSystemAsUser,
        StrayResultsAsUser,
        OpenWithUser,
        Alternate,
        Join,
        FillEmpty,
        CompleteTools,
    ];

    pub fn apply(self, mut messages: Vec<Message>, tools: &mut [Value]) -> Vec<Message> {
        let opening = messages.iter().take_while(|message| message.role == Role::System).count();
        match self {
            CompleteTools => tools.iter_mut().for_each(complete),
            CallsAsText => messages.iter_mut().for_each(write_calls),
            TextBeforeCalls => return messages.into_iter().flat_map(part_text_from_calls).flatten().collect(),
            ResultsAsUser => messages.iter_mut().filter(|message| message.role == Role::Tool).for_each(quote_result),
            StrayResultsAsUser => quote_stray_results(&mut messages),
            OpeningSystemAsUser => return system_as_user(messages, |place| place < opening),
            LaterSystemAsUser => return system_as_user(messages, |place| place >= opening),
            Join => messages.dedup_by(|next, last| can_join(last, next).then(|| join(last, next)).is_some()),
            OpenWithUser if messages.get(opening).is_some_and(|first| first.role == Role::User) => {}
            OpenWithUser => messages.insert(opening, Message::user("")),
            Alternate => return alternate(messages),
            FillEmpty => {
                let is_empty = |message: &&mut Message| message.content.is_empty() && message.tool_calls.is_empty();
                messages.iter_mut().filter(is_empty).for_each(|message| message.content.push(' '));
            }
        }
        messages
    }
}

/// The whole conversation as one message of the user's, with a paragraph for each speaker.
pub fn transcript(messages: Vec<Message>) -> Message {
    let mut text = String::new();
    for mut message in messages {
        write_calls(&mut message);
        append(&mut text, &format!("{}: {}", message.role.name(), message.content));
    }
    Message::user(text)
}

fn complete(tool: &mut Value) {
    let Some(tool) = tool.as_object_mut() else { return };
    tool.entry("type").or_insert("function".into());
    let Some(function) = tool.get_mut("function").and_then(Value::as_object_mut) else { return };
    function.entry("description").or_insert("".into());
    if let Some(parameters) = function.entry("parameters").or_insert(json!({})).as_object_mut() {
        parameters.entry("type").or_insert("object".into());
        parameters.entry("properties").or_insert(json!({}));
        complete_properties(parameters);
    }
}

fn complete_properties(schema: &mut Map<String, Value>) {
    let properties = schema.get_mut("properties").and_then(Value::as_object_mut);
    for property in properties.into_iter().flat_map(Map::values_mut) {
        let kind = Value::from(main_type(property));
        let mut keywords = property.as_object_mut().map(take).unwrap_or_default();
        keywords.insert("type".into(), kind);
        keywords.entry("description").or_insert("".into());
        complete_properties(&mut keywords);
        *property = keywords.into();
    }
}

/// A property that may be of several types is said to be of the first, and one that may be of any is said to be text.
fn main_type(property: &Value) -> &str {
    let items = |keyword| property[keyword].as_array().into_iter().flatten();
    let choices = items("anyOf").chain(items("oneOf")).map(|choice| &choice["type"]);
    let mut types = [&property["type"]].into_iter().chain(items("type")).chain(choices).filter_map(Value::as_str);
    types.find(|&kind| kind != "null").unwrap_or(if property["$ref"].is_null() { "string" } else { "object" })
}

/// Adds `more` as a paragraph.
fn append(text: &mut String, more: &str) {
    text.extend([if text.is_empty() || more.is_empty() { "" } else { "\n\n" }, more]);
}

fn can_join(last: &Message, next: &Message) -> bool {
    last.role == next.role && last.role != Role::Tool && last.tool_calls.is_empty() && next.tool_calls.is_empty()
}

fn join(last: &mut Message, next: &Message) {
    append(&mut last.content, &next.content);
    append(&mut last.reasoning, &next.reasoning);
}

fn write_calls(message: &mut Message) {
    for call in take(&mut message.tool_calls) {
        append(&mut message.content, &spaced(&call.to_json()));
    }
}

fn part_text_from_calls(mut message: Message) -> [Option<Message>; 2] {
    let text = if message.tool_calls.is_empty() { String::new() } else { take(&mut message.content) };
    [(!text.trim().is_empty()).then(|| Message::new(message.role, text)), Some(message)]
}

fn quote_result(result: &mut Message) {
    let name = result.tool_name.as_deref().unwrap_or("a tool");
    *result = Message::user(format!("Result of {name}:\n{}", result.content));
}

/// Results follow their calls in order, and those that answer none come last.
fn quote_stray_results(messages: &mut [Message]) {
    for exchange in messages.chunk_by_mut(|_, next| next.role == Role::Tool) {
        let calls = take(&mut exchange[0].tool_calls);
        let mut open = calls.iter();
        for result in exchange.iter_mut().filter(|message| message.role == Role::Tool) {
            if !open.any(|call| call.id == result.tool_call_id) {
                quote_result(result);
            }
        }
        exchange[0].tool_calls = calls;
    }
}

/// Gives the user each system message whose place `is_chosen`, in one turn with what the user says next to it.
fn system_as_user(messages: Vec<Message>, is_chosen: impl Fn(usize) -> bool) -> Vec<Message> {
    let (mut changed, mut was_system) = (Vec::<Message>::with_capacity(messages.len()), false);
    let mut messages = messages.into_iter().enumerate().peekable();
    while let Some((place, mut message)) = messages.next() {
        let is_system = message.role == Role::System && is_chosen(place);
        if is_system {
            message.role = Role::User;
        }
        let is_before_user = messages.peek().is_some_and(|(_, next)| next.role == Role::User);
        match changed.last_mut() {
            // At a new turn of the user's, templates drop earlier reasoning or move the tools, which changes the start.
            Some(last) if is_system && last.role == Role::Tool && !is_before_user => join(last, &message),
            Some(last) if (is_system || was_system) && can_join(last, &message) => join(last, &message),
            _ => changed.push(message),
        }
        was_system = is_system;
    }
    changed
}

/// Templates that count turns count the user's, and the assistant's that have no calls.
fn alternate(messages: Vec<Message>) -> Vec<Message> {
    let (mut changed, mut last_turn) = (Vec::<Message>::with_capacity(messages.len()), None::<usize>);
    for message in messages {
        if matches!(message.role, Role::User | Role::Assistant) && message.tool_calls.is_empty() {
            match last_turn.filter(|&last| changed[last].role == message.role && last + 1 < changed.len()) {
                Some(_) if message.role == Role::User => changed.push(Message::assistant("")),
                Some(last) => changed.insert(last + 1, Message::user("")),
                None => {}
            }
            last_turn = Some(changed.len());
        }
        changed.push(message);
    }
    changed
}
