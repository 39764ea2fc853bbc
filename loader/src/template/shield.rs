//! Keeps the caller's text from becoming control tokens, whatever a template does with it.
//!
//! While the template runs, invisible marks travel with the text. A *seal* follows each control spelling that the
//! template has whole, and a *break* follows the first character of each one in the caller's strings. A spelling with
//! neither was put together from pieces. Phi's template does that with `'<|' + role + '|>'`, and so does one that cuts
//! the middle out of a message: `ChatTemplate::render_marked` tells the two apart.

use std::borrow::Cow;
use std::collections::BTreeSet;

use serde_json::{Map, Value};

use super::characters::{BREAK, ESCAPE, ESCAPES, IMAGE, SEAL, is_space};
use super::{ChatOptions, Message, Role, ToolCall};
use crate::image::cut_at;
use crate::tokenizer::{Literals, Marks};
use crate::{Error, Result, TokenId, Tokenizer};

/// Gives the replacement for a text of the template's own, if it is to have one.
pub type Rewrite<'a> = dyn Fn(&str) -> Option<String> + 'a;

/// Where one of the caller's strings comes from.
#[derive(Clone, Copy)]
pub enum Author {
    /// The system, the user or the assistant, who may write tags such as `<think>` on purpose.
    Speaker,
    /// A tool's description, arguments or result, any of which may quote a stranger's page.
    Tool,
}

/// A conversation in which every string has gone through `mark`, and each image has become a numbered place in its text.
pub fn marked(
    messages: &[Message],
    options: &ChatOptions,
    mark: &dyn Fn(&str, Author) -> String,
) -> (Vec<Message>, ChatOptions) {
    let text = |text: &str| mark(text, Author::Tool);
    let call = |call: &ToolCall| ToolCall {
        id: call.id.as_deref().map(text),
        name: text(&call.name),
        arguments: marked_object(&call.arguments, &text),
    };
    let mut numbers = 0..;
    let mut content = |message: &Message| {
        let author = if message.role == Role::Tool { Author::Tool } else { Author::Speaker };
        let parts = cut_at(&message.content, &message.images).0;
        let later = parts[1..].iter().zip(&mut numbers);
        let later = later.map(|(part, number)| format!("{IMAGE}{number}{BREAK}{}", mark(part, author)));
        [mark(parts[0], author)].into_iter().chain(later).collect()
    };
    let message = |message: &Message| Message {
        role: message.role,
        content: content(message),
        images: Vec::new(),
        reasoning: mark(&message.reasoning, Author::Speaker),
        tool_calls: message.tool_calls.iter().map(call).collect(),
        tool_call_id: message.tool_call_id.as_deref().map(text),
        tool_name: message.tool_name.as_deref().map(text),
    };
    let tools = options.tools.iter().map(|tool| marked_json(tool, &text)).collect();
    let variables = options.variables.iter().map(|(name, value)| (name.clone(), marked_json(value, &text))).collect();
    (messages.iter().map(message).collect(), ChatOptions { tools, variables, ..*options })
}

/// The tokens of a `prompt` that has been rendered from `messages` after they were [`marked`].
pub fn encode(tokenizer: &Tokenizer, prompt: &str, trust: Trust, messages: &[Message]) -> Result<Vec<TokenId>> {
    let all = Vec::from_iter(messages.iter().flat_map(|message| cut_at(&message.content, &message.images).1));
    let (mut parts, mut numbers) = (Vec::from_iter(prompt.split(IMAGE)), Vec::new());
    let lost = || Error::TemplateRefused("it leaves out an image".into());
    for part in &mut parts[1..] {
        let number;
        (number, *part) = part.split_once(BREAK).ok_or_else(lost)?;
        numbers.push(number.parse().ok().filter(|&number| number < all.len()).ok_or_else(lost)?);
    }
    if BTreeSet::<&usize>::from_iter(&numbers).len() < all.len() {
        return Err(lost());
    }
    tokenizer.encode_around(&parts, &Vec::from_iter(numbers.iter().map(|&number| all[number])), &trust)
}

fn marked_json(json: &Value, mark: &dyn Fn(&str) -> String) -> Value {
    match json {
        Value::String(text) => mark(text).into(),
        Value::Array(items) => items.iter().map(|item| marked_json(item, mark)).collect(),
        Value::Object(fields) => marked_object(fields, mark).into(),
        _ => json.clone(),
    }
}

fn marked_object(fields: &Map<String, Value>, mark: &dyn Fn(&str) -> String) -> Map<String, Value> {
    fields.iter().map(|(key, value)| (mark(key), marked_json(value, mark))).collect()
}

/// Breaks every spelling of the tokens in `kept_as_text`.
pub fn shield(kept_as_text: &[&Literals], text: &str) -> String {
    let mut breaks = Vec::new();
    for tokens in kept_as_text {
        // Each search resumes one character on, since spellings may overlap.
        let after = |start: usize| text.ceil_char_boundary(start + 1);
        let next = |&from: &usize| tokens.find(&text[from..]).map(|start| after(from + start));
        breaks.extend(std::iter::successors(next(&0), next));
        // An unfinished spelling at the end, trimmed or not, could be completed by whatever the template puts next.
        let endings = [text, text.trim_end_matches(is_space)];
        breaks.extend(endings.into_iter().flat_map(|text| tokens.unfinished(text)).map(after));
    }
    breaks.sort_unstable();
    with_breaks(text, |end, _| breaks.binary_search(&end).is_ok())
}

/// Breaks `text` after every character but white space, so that no piece of it can be part of any spelling.
pub fn shatter(text: &str) -> String {
    with_breaks(text, |_, character| !is_space(character))
}

/// `breaks_after` is given each character's end, and the character.
fn with_breaks(text: &str, breaks_after: impl Fn(usize, char) -> bool) -> String {
    let mut marked = String::with_capacity(text.len());
    for (at, character) in text.char_indices() {
        match ESCAPES.iter().find(|(mark, _)| *mark == character) {
            Some(&(_, code)) => marked.extend([ESCAPE, code]),
            None => marked.push(character),
        }
        marked.extend(breaks_after(at + character.len_utf8(), character).then_some(BREAK));
    }
    marked
}

/// Seals every control spelling in a text of the template's own.
pub fn seal<'a>(controls: &Literals, text: &'a str) -> Cow<'a, str> {
    let (mut sealed, mut copied) = (String::new(), 0);
    for end in controls.ends(text) {
        sealed.push_str(&text[std::mem::replace(&mut copied, end)..end]);
        sealed.push(SEAL);
    }
    if copied == 0 { text.into() } else { (sealed + &text[copied..]).into() }
}

/// The control tokens whose spellings in `text` were put together from pieces. One of a single character has its break
/// after it.
pub fn assembled(controls: &Literals, text: &str) -> Vec<TokenId> {
    controls.split(text, |rest| !rest.starts_with([SEAL, BREAK])).filter_map(|(_, token)| token).collect()
}

/// The spellings in a rendered prompt that are control tokens.
#[derive(Debug, Clone, Copy)]
pub enum Trust {
    Sealed,
    SealedAndAssembled,
}

impl Marks for Trust {
    fn is_control(&self, rest: &str) -> bool {
        match self {
            Self::Sealed => rest.starts_with(SEAL),
            Self::SealedAndAssembled => !rest.starts_with(BREAK),
        }
    }

    fn remove<'a>(&self, text: &'a str) -> Cow<'a, str> {
        restore(text)
    }
}

pub fn restore(marked: &str) -> Cow<'_, str> {
    if !marked.contains([BREAK, SEAL, ESCAPE]) {
        return Cow::Borrowed(marked);
    }
    let mut characters = marked.chars().filter(|&character| character != BREAK && character != SEAL);
    let next = || match characters.next()? {
        ESCAPE => characters.next().map(|next| ESCAPES.iter().find(|(_, code)| *code == next).map_or(next, |e| e.0)),
        other => Some(other),
    };
    Cow::Owned(std::iter::from_fn(next).collect())
}
