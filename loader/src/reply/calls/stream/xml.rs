//! Streams arguments that are [Qwen's tags](crate::reply::calls::xml) or [GLM's](glm). Text goes out as it comes, and any
//! other value at its end.

use std::mem::take;

use serde_json::{Value, json};

use super::escape;
use crate::reply::calls::glm;
use crate::reply::calls::tools::Tools;
use crate::reply::calls::xml::{self, CALL_END, FUNCTION, FUNCTION_END, MAX_NAME, PARAMETER, PARAMETER_END};

/// The length of the longest word that is a value: `false`.
const MAX_LITERAL: usize = 5;
/// A value that may be of several types is told to be text within this many bytes, or else at its end.
const MAX_UNDECIDED: usize = 64;

/// How a convention writes a parameter.
#[derive(Debug)]
pub struct Tags {
    opener: &'static str,
    /// The part of the first parameter that has come by the time that the call is known to be one.
    begun: &'static str,
    /// Reads the key that follows the opener, once the value begins.
    key: fn(&str) -> Option<(&str, &str)>,
    closer: &'static str,
    /// The marks that leave the end of a value in doubt.
    doubtful: &'static [&'static str],
    /// Whether a value may be on lines of its own, and may be closed by `</key>`.
    is_loose: bool,
}

impl Tags {
    pub const QWEN: Self = Self {
        opener: PARAMETER,
        begun: "",
        key: xml::named,
        closer: PARAMETER_END,
        doubtful: &[PARAMETER, FUNCTION, FUNCTION_END, CALL_END],
        is_loose: true,
    };
    pub const GLM: Self = Self {
        opener: glm::KEY,
        begun: glm::KEY,
        key: glm::keyed,
        closer: glm::VALUE_END,
        doubtful: &[],
        is_loose: false,
    };

    /// `value` without a line end that is markup.
    fn trim_end<'a>(&self, value: &'a str) -> &'a str {
        value.strip_suffix('\n').filter(|_| self.is_loose).unwrap_or(value)
    }
}

#[derive(Debug, Clone)]
pub struct XmlStream {
    tool: String,
    tags: &'static Tags,
    last: Option<Parameter>,
    /// The tag so far, while no value is open.
    tag: Option<String>,
}

#[derive(Debug, Clone)]
struct Parameter {
    key: String,
    /// `</key>`, which a model may write in the place of `</parameter>`.
    own_closer: Option<String>,
    /// What has not been given out of its value.
    held: String,
    /// Whether it has had no character yet. In Qwen's tags, a line end at either end of a value is markup.
    is_fresh: bool,
    /// Whether it is known to be a string, whose quote has been given out.
    is_text: bool,
}

impl XmlStream {
    pub fn new(tool: &str, tags: &'static Tags) -> Self {
        Self { tool: tool.to_owned(), tags, last: None, tag: Some(tags.begun.to_owned()) }
    }

    /// `None` where the stream stalls: at any tag but the one that opens the next parameter.
    pub fn push(&mut self, character: char, tools: &Tools, json: &mut String) -> Option<()> {
        let Some(tag) = &mut self.tag else { return self.push_value(character, json) };
        tag.extend((!tag.is_empty() || !character.is_whitespace()).then_some(character));
        let &Tags { opener, is_loose, .. } = self.tags;
        let Some(rest) = tag.strip_prefix(opener) else { return opener.starts_with(&**tag).then_some(()) };
        let Some((key, _)) = (self.tags.key)(rest) else { return (rest.len() < MAX_NAME).then_some(()) };
        if let Some(Parameter { key, held, is_text, .. }) = &self.last {
            let text = self.tags.trim_end(held);
            if *is_text {
                escape(text, json);
                json.push('"');
            } else {
                json.push_str(&xml::typed(text, |value| tools.allows(&self.tool, key, value)).to_string());
            }
            json.push(',');
        }
        let others = [json!(null), json!(true), json!(0), json!([]), json!({})];
        let is_text = !others.iter().any(|value| tools.allows(&self.tool, key, value));
        json.extend([&*Value::from(key).to_string(), if is_text { ":\"" } else { ":" }]);
        let (key, own_closer) = (key.to_owned(), is_loose.then(|| format!("</{key}>")));
        (self.last, self.tag) =
            (Some(Parameter { key, own_closer, held: String::new(), is_fresh: is_loose, is_text }), None);
        Some(())
    }

    fn push_value(&mut self, character: char, json: &mut String) -> Option<()> {
        let Parameter { own_closer, held, is_fresh, is_text, .. } = self.last.as_mut()?;
        held.extend((!take(is_fresh) || character != '\n').then_some(character));
        let marks = [&self.tags.closer].into_iter().chain(self.tags.doubtful).copied().chain(own_closer.as_deref());
        if let Some(value) = held.strip_suffix(self.tags.closer) {
            held.truncate(value.len());
            self.tag = Some(String::new());
            return Some(());
        }
        if marks.clone().any(|mark| held.ends_with(mark)) {
            return None;
        }
        let may_be_mark = |at: &usize| marks.clone().any(|mark| mark.starts_with(&held[*at..]));
        if !*is_text && held.len() > MAX_UNDECIDED {
            return Some(());
        }
        let value = &held[..held.rfind('<').filter(may_be_mark).unwrap_or(held.len())];
        let opens_value = |first: char| first.is_ascii_digit() || "{[-".contains(first);
        if !*is_text && value.trim().len() > MAX_LITERAL && !value.trim_start().starts_with(opens_value) {
            json.push('"');
            *is_text = true;
        }
        if *is_text {
            let certain = self.tags.trim_end(value).len();
            escape(held.drain(..certain).as_str(), json);
        }
        Some(())
    }
}
