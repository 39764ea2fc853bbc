//! How each convention marks its calls.

use super::values::GEMMA_QUOTE;
use super::{glm, json, xml};
use crate::template::Convention;

/// Markdown's fence, in which a model may put a call after its opener, and the ways to open one.
pub const FENCE: &str = "```";
pub const FENCE_OPENERS: [&str; 3] = ["```json", "```xml", FENCE];
pub const GEMMA_CLOSER: &str = "<tool_call|>";

/// `text` without the white space and the fence that it may begin with.
pub fn unfenced(text: &str) -> &str {
    let text = text.trim_start();
    FENCE_OPENERS.iter().find_map(|fence| text.strip_prefix(fence)).unwrap_or(text).trim_start()
}

#[derive(Debug, Clone, Copy)]
pub struct Marks {
    pub openers: &'static [&'static str],
    /// How a call itself begins, should its opener be left out.
    pub starts: &'static [&'static str],
    /// Whether JSON that [starts as a call does](json::is_start) is such a start too.
    pub has_json_start: bool,
    /// The mark that ends a call, which a model may leave out.
    pub closer: Option<&'static str>,
    pub inner: &'static [&'static str],
    /// Whether any JSON may be a call, if no text has come since the start or the last call.
    pub may_be_bare: bool,
    /// Whether the tool's name may stand before the brackets.
    pub has_name: bool,
}

impl Marks {
    pub fn of(convention: Convention) -> Self {
        let none = Self {
            openers: &[],
            starts: &[],
            closer: None,
            has_json_start: false,
            inner: &[],
            may_be_bare: false,
            has_name: false,
        };
        match convention {
            // Qwen's models have learnt both forms, and may write either.
            Convention::Hermes | Convention::Xml => Self {
                openers: &[xml::CALL],
                starts: &[xml::FUNCTION],
                has_json_start: true,
                closer: Some(xml::CALL_END),
                ..none
            },
            Convention::Glm => Self {
                openers: &[xml::CALL],
                closer: Some(xml::CALL_END),
                inner: &[glm::KEY, glm::KEY_END, glm::VALUE, glm::VALUE_END],
                ..none
            },
            Convention::Llama => Self { openers: &["<|python_tag|>"], may_be_bare: true, ..none },
            Convention::Mistral => Self {
                openers: &["[TOOL_CALLS]"],
                has_json_start: true,
                inner: &[json::ID, json::ARGUMENTS],
                has_name: true,
                ..none
            },
            Convention::Gemma => Self {
                openers: &["<|tool_call>"],
                starts: &[json::CALL],
                closer: Some(GEMMA_CLOSER),
                inner: &[GEMMA_QUOTE],
                has_name: true,
                ..none
            },
            Convention::Phi => Self {
                openers: &[Convention::PHI_OPEN, "functools"],
                closer: Some(Convention::PHI_CLOSE),
                may_be_bare: true,
                ..none
            },
            // Harmony's calls are messages of their own: see `CallReader::addressed`.
            Convention::Harmony => none,
        }
    }

    pub fn has_pairs(&self) -> bool {
        self.inner.contains(&glm::KEY)
    }

    pub fn has_xml(&self) -> bool {
        self.starts.contains(&xml::FUNCTION)
    }
}
